"""What training changes on a rank, kept so that it can be put back. Tensors' values wait in host memory."""

from torch import Tensor

from stagewise.runtime.rank import RankState
from stagewise.runtime.tracking.attributes import stores_of
from stagewise.runtime.tracking.snapshot import Snapshot
from stagewise.values import mutable
from stagewise.values.nested import tensors_in


class Backup:
    """`weights`, with the optimizer's state, and `gradients` say which values may be changed in place."""

    def __init__(self, part: RankState, weights: bool, gradients: bool) -> None:
        parameters, stores = part.param_placement.parameters, stores_of(part.front.root.modules())
        self._gradients = {name: parameter.grad for name, parameter in parameters.items()}
        tensors: list[Tensor] = [own for own in self._gradients.values() if own is not None and gradients]
        if part.optimization and weights:
            optimizer, scheduler = part.optimization.optimizer, part.optimization.scheduler
            stores += [vars(optimizer), optimizer.state, *optimizer.state.values(), *optimizer.param_groups]
            stores += [] if scheduler is None else [vars(scheduler)]
            tensors += [
                parameters[name]
                for name, _ in part.param_placement.present(parameters)
                if parameters[name].requires_grad
            ]
            tensors += tensors_in(list(optimizer.state.values()))
        self._part, self._calls = part, part.training_calls
        self._watch, self._buffers = mutable.Watch(stores), Snapshot(part.tensors, part.param_placement.held)
        self._copies = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in tensors]

    def restore(self) -> None:
        self._watch.revert()
        self._buffers.restore()
        self._part.training_calls = self._calls
        for tensor, copy in self._copies:
            (tensor if tensor.is_sparse else tensor.data).copy_(copy)
        for name, parameter in self._part.param_placement.parameters.items():
            parameter.grad = self._gradients.get(name)
