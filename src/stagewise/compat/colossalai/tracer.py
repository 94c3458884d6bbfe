"""An fx tracer that follows each value on the meta device, so that the model may branch and loop on shapes."""

import builtins
import contextlib
import dis
import functools
import inspect
import logging
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn
from torch.fx.proxy import Attribute, TraceError

import stagewise as sw
from stagewise.compat.nested import leaves, map_leaves
from stagewise.compat.overrides import Guard
from stagewise.compat.pipelining.tracing import is_cache

logger = logging.getLogger(__name__)

_VARIADIC = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
_SIZE_FACTORIES = "empty", "ones", "rand", "randn", "zeros"
"""The factories that also take their sizes as separate arguments."""
_FACTORIES = *_SIZE_FACTORIES, "eye", "full", "randint", "tensor"
"""These torch functions parse their arguments before a proxy can intercept the call, so tracing patches them."""


class ColoTracer(fx.Tracer):
    """Traces a model into an fx graph, and computes a node on the meta device when the model needs its value.

    Regions under activation recomputation are traced through, whatever `trace_act_ckpt` is.
    """

    proxy_buffer_attributes = True

    def __init__(self, trace_act_ckpt: bool = False, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.trace_act_ckpt = trace_act_ckpt
        self.__evaluating = False

    def trace(  # type: ignore[override]
        self,
        root: nn.Module,
        concrete_args: Mapping[str, Any] | None = None,
        meta_args: Mapping[str, Any] | None = None,
    ) -> fx.Graph:
        """Return the graph of `root.forward`.

        `concrete_args` are fixed in the graph. Its inputs are `meta_args`, which are example tensors on the meta
        device, and the arguments that have neither a default nor a concrete value.
        """
        _GUARD.check(self)
        self.__concrete = dict(concrete_args or {})
        self.__meta = dict(meta_args or {})
        self.__parameters = inspect.signature(root.forward).parameters
        for name, value in [*self.__concrete.items(), *self.__meta.items()]:
            if name not in self.__parameters:
                raise KeyError(f"{type(root).__name__}.forward has no argument {name}. It has {[*self.__parameters]}.")
            if (isinstance(value, Tensor) and value.is_meta) != (name in self.__meta):
                raise AssertionError(f"{name} is misplaced: meta tensors go in meta_args, all else in concrete_args.")
        self.__values: dict[fx.Node, Any] = {}
        self.__registered = set(root.modules())
        with contextlib.ExitStack() as patches:
            for name in _FACTORIES:
                patches.enter_context(mock.patch.object(torch, name, self.__recording(getattr(torch, name))))
            for name in ("finfo", "iinfo"):
                patches.enter_context(mock.patch.object(torch, name, self.__resolving_dtype(getattr(torch, name))))
            return super().trace(root)

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        arguments = dict(self.__concrete)
        for name, parameter in self.__parameters.items():
            required = parameter.default is parameter.empty and parameter.kind not in _VARIADIC
            if name in self.__meta or (required and name not in arguments):
                arguments[name] = self.create_proxy("placeholder", name, (), {})
        return lambda: _plain_output(root_fn(self.root, **arguments)), []

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: dict[str, Any]) -> Any:
        return attr_val if self.__evaluating else super().getattr(attr, attr_val, parameter_proxy_cache)

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.__evaluating or m not in self.__registered:
            return forward(*args, **kwargs)
        return super().call_module(m, forward, args, kwargs)

    def to_bool(self, obj: fx.Proxy) -> bool:
        return self.specialize(obj, bool)

    def iter(self, obj: fx.Proxy) -> Iterator[Any]:
        return (obj[index] for index in range(self.specialize(obj, len)))  # type: ignore[index]

    def specialize(self, proxy: fx.Proxy, convert: Callable[[Any], Any]) -> Any:
        """Return `convert(value)` for the model's code, and add a node that checks it whenever the graph runs.

        The check is needed because a microbatch's shapes may differ from the example's.
        """
        value = self.__meta_value(proxy, convert)
        self.create_node("call_function", _expect, (proxy.node, convert.__name__, value), {})
        return value

    def __meta_value(self, proxy: fx.Proxy, convert: Callable[[Any], Any]) -> Any:
        """Evaluate all new nodes on the meta device, and return `convert` of the proxy's value."""
        wanted = proxy.node  # An attribute's proxy creates its node on this access, which must come first.
        self.__evaluating = True
        try:
            with torch.device("meta"), torch.no_grad():
                for node in list(self.graph.nodes)[len(self.__values) :]:
                    self.__values[node] = self.__evaluate(node)
            value = self.__values[wanted]
            if isinstance(value, Exception):
                raise value
            return convert(value)
        except Exception as error:
            raise TraceError(
                f"The model's code depends on {wanted.name}, which meta_args do not settle: {error}. "
                "stagewise.Pipeline(model) does not trace, and allows any control flow."
            ) from error
        finally:
            self.__evaluating = False

    def __recording(self, factory: Callable[..., Tensor]) -> Callable[..., Any]:
        """Wrap a tensor factory, so that a call with a proxy among its arguments becomes a node."""

        @functools.wraps(factory)
        def call(*args: Any, **kwargs: Any) -> Any:
            if any(isinstance(leaf, fx.Proxy) for leaf in leaves((args, kwargs))):
                if len(args) > 1 and factory.__name__ in _SIZE_FACTORIES:
                    args = (args,)
                return self.create_proxy("call_function", factory, args, kwargs)
            return factory(*args, **kwargs)

        return call

    def __resolving_dtype(self, limits: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `torch.finfo` or `torch.iinfo`, so that it also takes the proxy of a dtype."""

        def resolve(argument: Any) -> Any:
            return self.__meta_value(argument, lambda dtype: dtype) if isinstance(argument, fx.Proxy) else argument

        return lambda *args: limits(*map(resolve, args))

    def __evaluate(self, node: fx.Node) -> Any:
        """Return the node's value, or else the error, which is raised only if the model's code asks for the value."""
        for source in node.all_input_nodes:
            if isinstance(self.__values[source], Exception):
                return self.__values[source]
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.__values.__getitem__)
        try:
            return map_leaves(_on_meta, self.__function(node)(*args, **kwargs))
        except Exception as error:
            logger.debug("The node %s has no value on the meta device: %s", node.name, error)
            return error

    def __function(self, node: fx.Node) -> Callable[..., Any]:
        """Return a function that computes `node` on the meta device from the values of its arguments."""
        target = node.target
        if not isinstance(target, str):
            return target
        if node.op == "placeholder":
            return lambda: self.__meta[target]
        if node.op == "call_method":
            return lambda receiver, *args, **kwargs: getattr(receiver, target)(*args, **kwargs)
        member = operator.attrgetter(target)(self.root)
        if node.op == "get_attr":
            return lambda: member
        tensors = {name: _on_meta(tensor) for name, tensor in (*member.named_parameters(), *member.named_buffers())}
        return lambda *args, **kwargs: torch.func.functional_call(member, tensors, args, kwargs)


_GUARD = Guard(
    ColoTracer,
    unused={
        """proxy_cls trace_activation_checkpoint _TORCH_METHODS_TO_PATCH _configure_tracer_type _meta_data_computing
        _module_getattr""": (
            "Override the methods of fx.Tracer, or use stagewise.Pipeline(model), which does not trace."
        )
    },
)


def _in_place(value: Any, operand: Any, name: str) -> Any:
    """Apply an in-place operator such as "iadd", or record the call if an operand is a proxy.

    The graph calls this function and not the operator. For the operator, fx writes code that would also change a
    number under its other names.
    """
    for side in (value, operand):
        if isinstance(side, fx.Proxy):
            return side.tracer.create_proxy("call_function", _in_place, (value, operand, name), {})
    return getattr(operator, name)(value, operand)


class _Proxy(fx.Proxy):
    """A proxy that records in-place writes, and can be used as a length, an index or a number."""

    tracer: ColoTracer

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Attribute(self, name)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.tracer.create_proxy("call_function", operator.setitem, (self, key, value), {})

    # fx would record `a += b` as `a = a + b`, so other references to the tensor would miss the change.
    __iadd__ = functools.partialmethod(_in_place, name="iadd")
    __isub__ = functools.partialmethod(_in_place, name="isub")
    __imul__ = functools.partialmethod(_in_place, name="imul")
    __itruediv__ = functools.partialmethod(_in_place, name="itruediv")

    def __iter__(self) -> Iterator[Any]:
        try:
            return self.tracer.iter(self)
        except TraceError as error:
            # In `a, b = proxy`, the caller's bytecode gives the length. fx's own `__iter__` reads that too, but from
            # its direct caller, which would be this method.
            caller = inspect.stack(context=0)[1].frame
            instruction = next(i for i in dis.get_instructions(caller.f_code) if i.offset >= caller.f_lasti)
            if instruction.opname != "UNPACK_SEQUENCE":
                raise
            logger.debug("Taking the length of %s from its assignment: %s", self.node.name, error)
            return (self[index] for index in range(instruction.argval))  # type: ignore[index]

    def __len__(self) -> int:
        return self.tracer.specialize(self, len)

    def __index__(self) -> int:
        return self.tracer.specialize(self, int)

    def __float__(self) -> float:
        return self.tracer.specialize(self, float)


class _Attribute(_Proxy, Attribute):
    """A proxy's attribute or method, with the abilities of `_Proxy`."""

    __init__ = Attribute.__init__
    __call__ = Attribute.__call__


def _expect(value: Any, conversion: str, traced: Any) -> None:
    """Check, when the graph runs, that a conversion such as `bool(value)` gives what it gave in tracing."""
    if isinstance(value, fx.Proxy):  # Unpickling a graph traces it again.
        value.tracer.create_proxy("call_function", _expect, (value, conversion, traced), {})
        return
    actual = getattr(builtins, conversion)(value)
    if actual != traced:
        raise sw.ConfigError(
            f"Tracing fixed a {conversion}() in the model as {traced}, but it is {actual} now. "
            "Give meta_args the shapes of one microbatch, or use stagewise.Pipeline(model), which does not trace."
        )


def _on_meta(value: Any) -> Any:
    return value.detach().to("meta") if isinstance(value, Tensor) else value


def _plain_output(output: Any) -> Any:
    """Turn a transformers output into a plain dict and drop its caches, since a graph can construct neither."""
    if isinstance(output, dict):
        return {key: value for key, value in output.items() if not is_cache(value)}
    if type(output) is tuple:
        return tuple(value for value in output if not is_cache(value))
    return output
