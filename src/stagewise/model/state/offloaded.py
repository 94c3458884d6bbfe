"""Frozen weights that wait in host memory, and are on the device only while they are used.

    between calls      the parameter's data is a pinned CPU tensor, which is saved, loaded and moved like any other
    during a call      the parameter is absent, and reports the device
    while it is lent   the parameter's data is a copy on the device

A forward may write to a frozen weight, as a codebook's update does. Such a weight stays on the device if planning has
seen that. Otherwise a copy that may have changed is copied back. A kernel that writes through a raw pointer leaves no
sign of a change. Checksums on the device reveal such a write once the pass is over, and it is then refused. To copy
every weight back instead would double the traffic.
"""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.errors import ConfigError, listing
from stagewise.model.state import absent, gradients
from stagewise.model.state.checksums import checksum
from stagewise.model.state.tensors import Tensors
from stagewise.utils import accelerator


class _Loan(NamedTuple):
    data: Tensor
    version: int


class OffloadedWeights:
    """One worker's offloaded weights. Until it is `enabled`, every tensor belongs on the device."""

    def __init__(self, tensors: Tensors, device: torch.device) -> None:
        self._parameters, self._rewritten, self._device = tensors.parameters, tensors.rewritten, device
        self.enabled = self._has_been_enabled = False
        self._names: list[str] = []
        self.on_host: dict[str, Tensor] = {}
        """During a call, the data of each offloaded weight."""
        self.loans: dict[str, _Loan] = {}
        self._copies: list[tuple[str, weakref.ref[torch.UntypedStorage]]] = []
        """The copies that have been lent. One outlives its loan if a module has kept a view of its weight."""
        self._checksums: dict[str, Tensor] = {}
        """Within `away`, the checksum of each weight as it was lent.

        A one-dimensional weight has none, since it is always copied back to the host.
        """
        self._has_lost_write: dict[str, Tensor] = {}
        """For each matrix, a flag on the device that says whether a copy was changed and not copied back."""

    def belongs_on_host(self, tensor: Tensor) -> bool:
        if not self.enabled or absent.true_class(tensor) is not nn.Parameter:
            return False
        if any(self._parameters[name] is tensor for name in self._rewritten):
            return False
        return tensor.layout == torch.strided and not tensor.requires_grad and tensor.grad is None

    def device_for(self, tensor: Tensor) -> torch.device:
        """Return the device on which a parameter or buffer has its data between calls."""
        return torch.device("cpu") if self.belongs_on_host(tensor) else self._device

    def placed(self, tensor: Tensor, data: Tensor) -> Tensor:
        """Return `data` in the memory and the dtype in which the tensor is to keep it."""
        if self.belongs_on_host(tensor):
            return accelerator.pinned(data.to(tensor.dtype), self._device)
        return data.to(self._device, tensor.dtype)

    def settle(self, held: Mapping[str, Tensor]) -> bool:
        """Move the weights that have been frozen or unfrozen, and return whether there were any.

        `held` has this worker's parameters, or their shards if those keep the gradients.
        """
        self._has_been_enabled |= self.enabled
        if not self._has_been_enabled:
            return False
        self._names, has_moved = [], False
        for name, local in held.items():
            parameter = self._parameters[name]
            if self.belongs_on_host(parameter) and local.grad is None:
                self._names.append(name)
                if not (absent.is_absent(parameter) or accelerator.is_pinned(parameter, self._device)):
                    parameter.data, has_moved = accelerator.pinned(parameter.data, self._device), True
            elif not absent.is_absent(parameter) and parameter.device.type != self._device.type:
                gradients.set_data(parameter, parameter.data.to(self._device))
                has_moved = True
        return has_moved

    @contextlib.contextmanager
    def away(self) -> Iterator[None]:
        """Within the block, the offloaded weights are absent unless they are lent."""
        for name in self._names:
            self.on_host[name] = self._parameters[name].data
            absent.empty(self._parameters[name], name, self._device)
        self._refresh_kept_copies()
        self._has_lost_write = {}
        try:
            yield
        finally:
            for name in list(self.loans):
                self.take_back(name)
            for name, data in self.on_host.items():
                absent.fill(self._parameters[name], data)
            if self.on_host and (stream := accelerator.current_stream(self._device)):
                stream.synchronize()  # for the copies that `take_back` has started
            self.on_host, self._checksums = {}, {}

    def fetch(self, name: str) -> accelerator.Copy:
        """Start to copy a weight to the device."""
        with private.no_modes():
            return accelerator.Copy(self.on_host[name], torch.empty_like(self.on_host[name], device=self._device))

    def lend(self, name: str, copy: accelerator.Copy) -> None:
        """Give a parameter what `fetch` has returned, until `take_back`."""
        parameter = self._parameters[name]
        with private.no_modes():
            absent.fill(parameter, copy.result())
            self.loans[name] = _Loan(copy.target, private.version(parameter))
            self._copies.append((name, weakref.ref(copy.target.untyped_storage())))
            if parameter.ndim != 1 and name not in self._checksums:
                self._checksums[name] = checksum(copy.target)
        parameter.__class__ = absent.WatchedParameter

    def take_back(self, name: str) -> None:
        """Make a lent parameter absent again. Its copy is freed once nothing else refers to it."""
        parameter, loan = self._parameters[name], self.loans.pop(name)
        parameter.__class__ = nn.Parameter
        with private.no_modes():
            if vars(parameter).pop(absent.DATA_USED, False) or private.version(parameter) != loan.version:
                self._checksums.pop(name, None)
                if parameter.shape == loan.data.shape:
                    self.on_host[name].copy_(parameter.data)
                else:
                    self.on_host[name] = accelerator.pinned(parameter.data, self._device)
            elif parameter.ndim == 1:  # batch norm's kernels update their statistics without counting a version
                self.on_host[name].copy_(loan.data, non_blocking=True)
            else:
                differs = (checksum(loan.data) != self._checksums[name]).any()
                self._has_lost_write[name] = differs | self._has_lost_write.get(name, False)
            absent.empty(parameter, name, self._device)

    def check_writes(self) -> None:
        """After `away`, raise if a write to a lent weight was lost. The host waits for the device once."""
        flags, self._has_lost_write = self._has_lost_write, {}
        if flags and torch.stack(list(flags.values())).any():
            lost = [name for name, flag in flags.items() if flag]
            raise ConfigError(
                f"A kernel writes to {listing(lost, 3)} without telling torch, so the write is lost when that frozen "
                "weight goes back to host memory. Call torch.autograd.graph.increment_version on the weight after the "
                'write, or give offload="never" or "optimizer".'
            )

    def _refresh_kept_copies(self) -> None:
        """Give the copies that are still alive their weights' present values, as a view of a weight would have."""
        self._copies = [(name, reference) for name, reference in self._copies if reference() is not None]
        for name, reference in self._copies:
            data, storage = self.on_host.get(name, self._parameters[name]), reference()
            if storage is not None and not absent.is_absent(data) and storage.nbytes() == data.nbytes:
                stride = torch.empty_like(data, device="meta").stride()
                view = torch.empty(0, dtype=data.dtype, device=self._device).set_(storage, 0, data.shape, stride)
                view.copy_(data.detach())
