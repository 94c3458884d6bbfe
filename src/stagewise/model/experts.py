"""Layers of experts: the base class for a user's own, and how to find those that expert parallelism can divide."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.errors import ConfigError
from stagewise.model.state.tensors import Tensors
from stagewise.utils.overrides import Overrides

Route = Callable[[Any, Tensor, Tensor, Tensor], Tensor]
"""Takes the place of a layer's `forward`. It gets the layer, the tokens, their experts and those experts' weights."""


class Experts(nn.Module):
    """A base class for the experts of a mixture, which `expert_parallel=` can divide. Implement `compute`.

    Every parameter must have one entry for each expert along dimension 0. The router and any shared experts belong in
    the module around this one.

    Example:
        class Mlps(sw.Experts):
            def __init__(self):
                super().__init__(num_experts=8)
                self.weight = torch.nn.Parameter(torch.randn(8, 16, 16))

            def compute(self, tokens, counts):
                return torch.nn.functional.grouped_mm(tokens, self.weight, offs=counts.cumsum(0).int()).relu()

    Args:
        num_experts: The number of experts.
    """

    def __init__(self, num_experts: int) -> None:
        super().__init__()
        self.num_experts = num_experts

    def compute(self, tokens: Tensor, counts: Tensor) -> Tensor:
        """Apply each expert to its tokens. The parameters may have only some of the experts, as many as `counts` has.

        Args:
            tokens: A matrix with the first expert's tokens, then the second's, and so on.
            counts: Each expert's number of tokens, which may be 0.

        Returns:
            A matrix of the same shape, in which each row depends only on that token and on its expert's parameters.
        """
        raise NotImplementedError(f"{type(self).__name__} is an sw.Experts. Give it a method compute(tokens, counts).")

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Send each token through its experts, and add up their results.

        Args:
            hidden_states: The tokens, with their features in the last dimension.
            top_k_index: The k experts of each token, in the last dimension.
            top_k_weights: The factor for each of those experts' results.

        Returns:
            The weighted sums, in the shape and the dtype of `hidden_states`.
        """
        return mixed(hidden_states, top_k_index, top_k_weights, self.num_experts, self.compute)


def mixed(
    hidden: Tensor, index: Tensor, weights: Tensor, experts: int, compute: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Sort the tokens by expert for `compute`, and return each token's weighted sum of the results."""
    top_k, width = index.shape[-1], hidden.shape[-1]
    choices, order = index.reshape(-1).long().sort(stable=True)
    counts = choices.new_zeros(experts).scatter_add_(0, choices, torch.ones_like(choices))
    results = compute(hidden.reshape(-1, width)[order // top_k], counts)
    results = torch.empty_like(results).index_copy_(0, order, results).view(-1, top_k, width)
    return (results * weights.reshape(-1, top_k, 1)).sum(1).to(hidden.dtype).view(hidden.shape)


def is_experts(module: nn.Module) -> bool:
    """Return whether a module is an `Experts`, or follows transformers' common interface, which has the same call."""
    return isinstance(module, Experts) or {"num_experts", "has_gate", "is_transposed"} <= vars(module).keys()


def layers(root: nn.Module) -> dict[str, Any]:
    """Return the layers of experts by name."""
    return {name: module for name, module in root.named_modules() if is_experts(module)}


def divided_names(root: nn.Module, count: int) -> list[str]:
    """Return the names of the parameters that `count` replicas divide. Raise `ConfigError` if that is impossible."""
    if count == 1:
        return []
    found, tensors = layers(root), Tensors(root)
    if not found:
        raise ConfigError(
            f"expert_parallel={count} finds no experts in the {type(root).__name__}. It divides those that follow "
            "transformers' common interface, and subclasses of sw.Experts. Use one of those, or leave the option out."
        )
    for name, layer in found.items():
        if fault := _fault(name, layer, tensors, count):
            raise ConfigError(f"expert_parallel={count} cannot divide {name}, since {fault}.")
    return list(dict.fromkeys(name for layer in found.values() for name in tensors.within(layer)))


def _fault(name: str, layer: Any, tensors: Tensors, count: int) -> str:
    """Return why a layer cannot be divided, and the remedy, or "" if it can."""
    if layer.num_experts % count:
        return f"it has {layer.num_experts} experts. Give a number that divides that"
    if isinstance(layer, Experts) and type(layer).forward is not Experts.forward:
        return "it overrides forward. Implement compute instead"
    if name.endswith(".base_layer"):
        return "it has an adapter. Put the adapter on the other layers only, by naming its target_modules"
    tables = {id(private.parameter_table(module)) for module in layer.modules()}
    for own in tensors.within(layer):
        if own not in tensors.parameters:
            return f"it has the buffer {own}. Move that to the module around it"
        if own in tensors.forms():
            return f"{own} is quantised. Leave the experts unquantised"
        if tensors[own].shape[:1] != (layer.num_experts,):
            return f"{own} has no entry for each of its {layer.num_experts} experts. Move it to the module around it"
        if any(id(table) not in tables for table, _ in tensors.places[own]):
            return f"another layer has {own} too. Untie the two"
    return ""


def routed_by(layer: nn.Module, route: Route) -> Callable[..., Any]:
    """Return a value for the layer's `private.CALL`, under which its hooks run as usual, and `route` between them."""
    call, signature = private.call_of(layer), inspect.signature(type(layer).forward)

    def routed(*args: Any, **kwargs: Any) -> Any:
        own_forward = layer.forward

        def forward(*args: Any, **kwargs: Any) -> Tensor:
            with Overrides([(layer, "forward", own_forward)]):
                return route(*signature.bind(layer, *args, **kwargs).args)

        with Overrides([(layer, "forward", forward)]):
            return call(*args, **kwargs)

    return routed


@contextlib.contextmanager
def as_one_share(unit: object, count: int, sent: list[int]) -> Iterator[None]:
    """Let a unit's experts do the work of one of `count` replicas, for measuring it. The results mean nothing.

    Each call of a layer adds the bytes of its tokens' copies to `sent`.
    """

    def route(layer: Any, hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        sent.append(hidden.numel() * hidden.itemsize * index.shape[-1])
        return layer.forward(hidden, index % layer.num_experts, weights)

    with contextlib.ExitStack() as stack:
        for layer in layers(unit).values() if count > 1 and isinstance(unit, nn.Module) else ():
            share = layer.num_experts // count
            changes = (layer, "num_experts", share), (layer, private.CALL, routed_by(layer, route))
            stack.enter_context(Overrides(changes))
            for parameter in layer.parameters():
                stack.callback(setattr, parameter, "data", parameter.data)
                parameter.data = parameter.data[:share]
        yield
