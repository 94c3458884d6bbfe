"""Make and resize storages on the device, which a CPU build of torch refuses to do."""

import torch

from simulated_cuda import native


def install():
    """Replace the two methods of `torch.UntypedStorage` that have no CUDA branch in this build."""
    torch.UntypedStorage.__new__ = staticmethod(_new)
    torch.UntypedStorage.resize_ = _resize


def _new(cls, *arguments, **options):
    device = options.get("device")
    if device is None or torch.device(device).type != "cuda":
        return torch._C.StorageBase.__new__(cls, *arguments, **options)
    contents = arguments[0] if arguments else 0
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        if isinstance(contents, int):
            return torch.empty(contents, dtype=torch.uint8, device=device).untyped_storage()
        return torch.tensor(contents, dtype=torch.uint8, device=device).untyped_storage()


def _resize(storage, size):
    if storage.device.type != "cuda":
        return torch._C.StorageBase.resize_(storage, size)
    native.library().resize_storage(storage._cdata, size)
    return storage
