"""A stand-in for CUDA graphs on the CPU. It records operations, and replays them on the same memory."""

import contextlib
import functools

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from stagewise import private


def tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class Recorder(private.DispatchMode):
    """Takes the place of `cuda_graphs.recorder.Recorder`, and counts all replays in `replays`."""

    replays = 0
    allowing_sync = contextlib.nullcontext

    def __init__(self, device):
        super().__init__()
        self.graph = None  # the operations of the graph that is being recorded
        self.count = 0
        self.next = 0  # the position of the graph that is to be replayed next
        self.before = {}  # by address, each storage that the capture has used, with a copy from before
        self.allocated = {}  # by address, the tensors that the capture has allocated

    @staticmethod
    def supports(device):
        return True

    @contextlib.contextmanager
    def capturing(self):
        """Let the operations run, but then undo their writes and spoil their results, since CUDA would run none."""
        try:
            with self:
                yield
        finally:
            for storage, copy in self.before.values():
                storage.copy_(copy)
            for tensor in self.allocated.values():
                tensor.untyped_storage().fill_(255 if tensor.is_floating_point() else 0)

    def begin(self):
        assert self.graph is None
        self.graph = []
        self.seed = torch.initial_seed()

    def end(self):
        graph, self.graph = self.graph, None
        self.count += 1
        if self.seed != torch.initial_seed():
            raise RuntimeError("A generator cannot be reseeded during a capture.")
        return functools.partial(self.replay, self.count - 1, graph)

    def replay(self, position, graph):
        assert position in (0, self.next), "Graphs that share a pool must be replayed in order."
        self.next = position + 1
        Recorder.replays += 1
        with torch.no_grad():
            for function, args, kwargs, results in graph:
                for old, new in zip(results, tensors(function(*args, **kwargs)), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert self.graph is not None or function.is_view, f"{function} ran between two graphs."
        if function is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("The host cannot wait for the device during a capture.")
        inputs = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors((args, kwargs))}
        for address in inputs.keys() - self.before.keys() - self.allocated.keys():
            self.before[address] = inputs[address], inputs[address].clone()
        detached = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
        result = function(*args, **(kwargs or {}))
        if not (function.is_view or torch.Tag.inplace_view in function.tags):
            results = [tensor.detach() for tensor in tensors(result)]
            self.graph.append((function, *detached, results))
            by_address = {tensor.untyped_storage().data_ptr(): tensor for tensor in results}
            self.allocated |= {address: tensor for address, tensor in by_address.items() if address not in inputs}
        return result
