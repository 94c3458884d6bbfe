"""Put a rank back as it was, after a pass or an update that has failed or was only a trial."""

import contextlib
from collections.abc import Iterator

from torch import Tensor

from stagewise.model.state import gradients
from stagewise.runtime.local_model import LocalModel
from stagewise.runtime.optim.optimizer import Optimization
from stagewise.runtime.tracking.attributes import stores_of
from stagewise.runtime.tracking.snapshot import Snapshot
from stagewise.values import mutable
from stagewise.values.nested import tensors_in


class Rollback:
    """Restores what forwards may change: the buffers, the generators, and the containers that `attributes` watches."""

    def __init__(self, model: LocalModel, attributes: mutable.Watch | None = None) -> None:
        self.snapshot = Snapshot(model.tensors, model.param_placement.held)
        self.attributes = mutable.Watch(()) if attributes is None else attributes

    def restore(self) -> None:
        self.attributes.revert()
        self.snapshot.restore()


class Backup(Rollback):
    """Also restores each parameter's `.grad` and, if given an optimizer, all that its step changes.

    `copy_gradients` is needed if the gradients may be changed in place. The copies wait in host memory.
    """

    def __init__(self, model: LocalModel, optimization: Optimization | None, copy_gradients: bool) -> None:
        placement, stores = model.param_placement, stores_of(model.front.root.modules())
        self._gradients = [(parameter, parameter.grad) for parameter in placement.local.values()]
        tensors = [gradient for _, gradient in self._gradients if gradient is not None and copy_gradients]
        if optimization:
            stores += [*optimization.stores(), *optimization.param_groups]
            stores += [entry for optimizer in optimization.optimizers for entry in optimizer.state.values()]
            stores += map(vars, [*optimization.optimizers, *optimization.schedulers])
            present = [placement.parameters[name] for name, _ in placement.present(placement.parameters)]
            tensors += [parameter for parameter in present if parameter.requires_grad]
            tensors += [
                shard for name, shard in placement.stored_shards().items() if placement.parameters[name].requires_grad
            ]
            tensors += tensors_in(list(optimization.state().values()))
        super().__init__(model, mutable.Watch(stores))
        self._copies = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in tensors]

    def restore(self) -> None:
        super().restore()
        for tensor, copy in self._copies:
            (tensor if tensor.is_sparse else tensor.data).copy_(copy)
        for parameter, gradient in self._gradients:
            parameter.grad = gradient


@contextlib.contextmanager
def fresh_gradients(parameters: dict[str, Tensor]) -> Iterator[None]:
    """Run a block with empty `.grad`s that add up in 32 bits or more, and then put the earlier ones back."""
    earlier = gradients.pop_all(parameters)
    try:
        with gradients.adding_wide(parameters.values()):
            try:
                yield
            finally:
                gradients.pop_all(parameters)
    finally:
        for name, gradient in earlier.items():
            parameters[name].grad = gradient
