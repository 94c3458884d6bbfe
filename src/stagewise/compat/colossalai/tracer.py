"""An fx tracer that follows each value on the meta device, so that the model may branch and loop on shapes."""

import builtins
import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn
from torch.fx.proxy import Attribute, TraceError

import stagewise as sw
from stagewise.compat.pipelining.microbatch import leaves, map_leaves
from stagewise.compat.pipelining.tracing import is_cache

_VARIADIC = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
_OF_SIZES = "empty", "ones", "rand", "randn", "zeros"
_FACTORIES = *_OF_SIZES, "eye", "full", "randint", "tensor"
"""These parse their arguments before a proxy has its say."""


class ColoTracer(fx.Tracer):
    """Checkpointed regions are traced through, whatever `trace_act_ckpt` is."""

    proxy_buffer_attributes = True

    def __init__(self, trace_act_ckpt: bool = False, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.trace_act_ckpt = trace_act_ckpt
        self._evaluating = False

    def trace(  # type: ignore[override]
        self,
        root: nn.Module,
        concrete_args: Mapping[str, Any] | None = None,
        meta_args: Mapping[str, Any] | None = None,
    ) -> fx.Graph:
        """The graph's inputs are `meta_args`, and the arguments that have neither a default nor a concrete value."""
        self._concrete, self._meta = dict(concrete_args or {}), dict(meta_args or {})
        self._parameters = inspect.signature(root.forward).parameters
        for name, value in [*self._concrete.items(), *self._meta.items()]:
            if name not in self._parameters:
                raise KeyError(f"{type(root).__name__}.forward has no argument {name}. It has {[*self._parameters]}.")
            if (isinstance(value, Tensor) and value.is_meta) != (name in self._meta):
                raise AssertionError(f"{name} is misplaced: meta tensors go in meta_args, all else in concrete_args.")
        self._values: dict[fx.Node, Any] = {}
        self._registered = set(root.modules())
        with contextlib.ExitStack() as patches:
            for name in _FACTORIES:
                patches.enter_context(mock.patch.object(torch, name, self._recorded(getattr(torch, name))))
            for name in ("finfo", "iinfo"):
                patches.enter_context(mock.patch.object(torch, name, self._of_known_dtype(getattr(torch, name))))
            return super().trace(root)

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        given = dict(self._concrete)
        for name, parameter in self._parameters.items():
            required = parameter.default is parameter.empty and parameter.kind not in _VARIADIC
            if name in self._meta or (required and name not in given):
                given[name] = self.create_proxy("placeholder", name, (), {})
        return lambda: _plain(root_fn(self.root, **given)), []

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: dict[str, Any]) -> Any:
        return attr_val if self._evaluating else super().getattr(attr, attr_val, parameter_proxy_cache)

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._evaluating or m not in self._registered:
            return forward(*args, **kwargs)
        return super().call_module(m, forward, args, kwargs)

    def to_bool(self, obj: fx.Proxy) -> bool:
        return self.fixed(obj, bool)

    def iter(self, obj: fx.Proxy) -> Iterator[Any]:
        return (obj[index] for index in range(self.fixed(obj, len)))  # type: ignore[index]

    def fixed(self, proxy: fx.Proxy, convert: Callable[[Any], Any]) -> Any:
        """A plain value for the model's code. The graph checks it, because a microbatch is not like the example."""
        value = self.known(proxy, convert)
        self.create_node("call_function", _expect, (proxy.node, convert.__name__, value), {})
        return value

    def known(self, proxy: fx.Proxy, convert: Callable[[Any], Any]) -> Any:
        wanted, self._evaluating = proxy.node, True  # an attribute gets its node only now
        try:
            with torch.device("meta"), torch.no_grad():
                for node in list(self.graph.nodes)[len(self._values) :]:
                    self._values[node] = self._evaluated(node)
            if isinstance(value := self._values[wanted], Exception):
                raise value
            return convert(value)
        except Exception as error:
            raise TraceError(
                f"The model's code depends on {wanted.name}, which meta_args do not settle: {error}. "
                "stagewise.Pipeline(model) does not trace, and allows any control flow."
            ) from error
        finally:
            self._evaluating = False

    def _recorded(self, factory: Callable[..., Tensor]) -> Callable[..., Any]:
        @functools.wraps(factory)
        def call(*args: Any, **kwargs: Any) -> Any:
            if any(isinstance(leaf, fx.Proxy) for leaf in leaves((args, kwargs))):
                sizes_only = args[1:] and factory.__name__ in _OF_SIZES
                return self.create_proxy("call_function", factory, (args,) if sizes_only else args, kwargs)
            return factory(*args, **kwargs)

        return call

    def _of_known_dtype(self, limits: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: limits(*(self.known(a, lambda own: own) if isinstance(a, fx.Proxy) else a for a in args))

    def _evaluated(self, node: fx.Node) -> Any:
        """The node's value; or the error, which matters only if the model's code asks for the value."""
        if errors := [value for read in node.all_input_nodes if isinstance(value := self._values[read], Exception)]:
            return errors[0]
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._values.__getitem__)
        try:
            return map_leaves(_on_meta, self._function(node)(*args, **kwargs))
        except Exception as error:
            return error

    def _function(self, node: fx.Node) -> Callable[..., Any]:
        if not isinstance(target := node.target, str):
            return target
        if node.op == "placeholder":
            return lambda: self._meta[target]
        if node.op == "call_method":
            return lambda own, *args, **kwargs: getattr(own, target)(*args, **kwargs)
        found = operator.attrgetter(target)(self.root)
        if node.op == "get_attr":
            return lambda: found
        tensors = {name: _on_meta(tensor) for name, tensor in (*found.named_parameters(), *found.named_buffers())}
        return lambda *args, **kwargs: torch.func.functional_call(found, tensors, args, kwargs)


class _Proxy(fx.Proxy):
    tracer: ColoTracer

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Attribute(self, name)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.tracer.create_proxy("call_function", operator.setitem, (self, key, value), {})

    # fx would take `a += b` for `a = a + b`, which another name of the same tensor misses.
    def __iadd__(self, other: Any) -> Any:
        return _in_place("iadd", self, other)

    def __isub__(self, other: Any) -> Any:
        return _in_place("isub", self, other)

    def __imul__(self, other: Any) -> Any:
        return _in_place("imul", self, other)

    def __itruediv__(self, other: Any) -> Any:
        return _in_place("itruediv", self, other)

    def __iter__(self) -> Iterator[Any]:
        try:
            return self.tracer.iter(self)
        except TraceError:
            return super().__iter__()  # which sees how many targets an assignment has

    def __len__(self) -> int:
        return self.tracer.fixed(self, len)

    def __index__(self) -> int:
        return self.tracer.fixed(self, int)

    def __float__(self) -> float:
        return self.tracer.fixed(self, float)


class _Attribute(_Proxy, Attribute):
    __init__ = Attribute.__init__
    __call__ = Attribute.__call__


def _expect(value: Any, conversion: str, traced: Any) -> None:
    if isinstance(value, fx.Proxy):  # unpickling a graph traces it again
        value.tracer.create_proxy("call_function", _expect, (value, conversion, traced), {})
    elif (found := getattr(builtins, conversion)(value)) != traced:
        raise sw.ConfigError(
            f"Tracing fixed a {conversion}() in the model as {traced}, but it is {found} now. "
            "Give meta_args the shapes of one microbatch, or use stagewise.Pipeline(model), which does not trace."
        )


def _in_place(name: str, value: Any, other: Any) -> Any:
    """Not the operator itself, for which fx writes code that changes a number under its other names too."""
    for proxy in (own for own in (value, other) if isinstance(own, fx.Proxy)):
        return proxy.tracer.create_proxy("call_function", _in_place, (name, value, other), {})
    return getattr(operator, name)(value, other)


def _on_meta(value: Any) -> Any:
    return value.detach().to("meta") if isinstance(value, Tensor) else value


def _plain(output: Any) -> Any:
    """A graph cannot make transformers' output classes, or its caches."""
    if isinstance(output, dict):
        return {key: value for key, value in output.items() if not is_cache(value)}
    return tuple(value for value in output if not is_cache(value)) if type(output) is tuple else output
