"""What CUDA's graphs do, on the CPU: operations are recorded on their very memory, and replayed without Python."""

import contextlib
import functools

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from stagewise import private


def tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class Recorder(private.DispatchMode):
    replays, drawing = 0, contextlib.nullcontext

    def __init__(self, device):
        super().__init__()
        self.graph, self.count, self.next = None, 0, 0
        self.before, self.made = {}, {}

    @staticmethod
    def suits(device):
        return True

    @contextlib.contextmanager
    def ready(self):
        """The operations must run, to have results. Afterwards their writes are undone, and their results spoilt."""
        try:
            with self:
                yield
        finally:
            for storage, copy in self.before.values():
                storage.copy_(copy)
            for tensor in self.made.values():
                tensor.untyped_storage().fill_(255 if tensor.is_floating_point() else 0)

    def begin(self):
        assert self.graph is None
        self.graph, self.seed = [], torch.initial_seed()

    def end(self):
        graph, self.graph, self.count = self.graph, None, self.count + 1
        if self.seed != torch.initial_seed():
            raise RuntimeError("A generator cannot be reseeded during a capture.")
        return functools.partial(self.replay, self.count - 1, graph)

    def replay(self, position, graph):
        assert position in (0, self.next), "Graphs that share a pool must be replayed in order."
        self.next, Recorder.replays = position + 1, Recorder.replays + 1
        with torch.no_grad():
            for function, args, kwargs, results in graph:
                for old, new in zip(results, tensors(function(*args, **kwargs)), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert self.graph is not None or function.is_view, f"{function} ran between two graphs."
        if function is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("The host cannot wait for the device during a capture.")
        given = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors((args, kwargs))}
        for address in given.keys() - self.before.keys() - self.made.keys():
            self.before[address] = given[address], given[address].clone()
        fixed = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
        result = function(*args, **(kwargs or {}))
        if not (function.is_view or torch.Tag.inplace_view in function.tags):
            results = [tensor.detach() for tensor in tensors(result)]
            self.graph.append((function, *fixed, results))
            self.made |= {at: tensor for tensor in results if (at := tensor.untyped_storage().data_ptr()) not in given}
        return result
