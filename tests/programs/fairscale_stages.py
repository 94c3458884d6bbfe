"""Test FairScale's `MultiProcessPipe` and `AsyncPipe` in four processes."""

import copy
import functools
import itertools
import os
import random
import sys
import warnings
from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
from fairscale.experimental.nn.ampnet_pipe.pipe import AMPnetPipe
from fairscale.nn import model_parallel
from fairscale.nn.pipe import AsyncPipe, LazyModule, MultiProcessPipe, is_checkpointing, is_recomputing
from fairscale.nn.pipe.skip import Namespace, pop, skippable, stash
from fairscale.optim import GradScaler
from fairscale.utils.testing import get_worker_map, set_random_seed
from torch import nn
from torch.testing import assert_close

RANK = int(os.environ["RANK"])
EXACT = {"rtol": 0, "atol": 0}
OldAsyncPipe = functools.partial(MultiProcessPipe, style=MultiProcessPipe.AsyncSchedule)


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@skippable(stash=["long", "nothing"])
class Down(nn.Linear):
    def forward(self, x):
        yield stash("long", hidden := super().forward(x))
        yield stash("nothing", None)
        return hidden.tanh()


@skippable(pop=["long", "nothing"])
class Up(nn.Module):
    def forward(self, x):
        assert (yield pop("nothing")) is None
        return x * (yield pop("long"))


def backward(pipe, x, loss_of=lambda output: output.square().mean()):
    output = pipe(x)
    if pipe.final_stage:
        loss_of(output).backward()
        return output
    assert isinstance(output, list) if len(pipe) else output is x
    return pipe.back_helper(output)


def trains_alike(layers, make, x, **tolerance):
    """Train the pipe `make(layers)` and the plain model, and compare outputs, gradients, weights and buffers.

    Unless a tolerance is given, the last step accumulates the gradients of two batches.
    """
    whole = layers if isinstance(layers, nn.Sequential) else nn.Sequential(*layers)
    plain, pipe = copy.deepcopy(whole), make(layers)
    twins = dict(zip(whole.modules(), plain.modules(), strict=True))
    ours, theirs = nn.ModuleList(pipe), nn.ModuleList(twins[layer] for layer in pipe)
    optimizers = [torch.optim.SGD([{"params": m.parameters()}], lr=0.1, momentum=0.9) for m in (pipe, plain)]
    for batches in ([x], [x], [2 * x, x][: 1 if tolerance else 2]):
        for batch in batches:
            output = backward(pipe, batch)
            expected = plain(batch)
            expected.square().mean().backward()
            if pipe.final_stage:
                assert_close(output, expected, **tolerance)
        assert_close([p.grad for p in ours.parameters()], [p.grad for p in theirs.parameters()], **tolerance)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(ours.state_dict(), theirs.state_dict(), **tolerance)
    output = pipe.eval()(x)
    if pipe.final_stage:
        assert_close(output, plain.eval()(x), **tolerance)
    return pipe


def one_chunk_is_exact():
    for kind, mode in ((MultiProcessPipe, "always"), (AsyncPipe, "except_last")):
        layers = [nn.Linear(5, 7), nn.BatchNorm1d(7), nn.ReLU(True), nn.Linear(7, 7), nn.LayerNorm(7), nn.Linear(7, 2)]
        make = functools.partial(kind, balance=[2, 2, 1, 1], worker_map=get_worker_map(), checkpoint=mode)
        trains_alike(nn.Sequential(*layers).float(), make, torch.randn(9, 5).float(), **EXACT)


def reused_layers():
    reused = nn.Linear(10, 10).float()
    layers = [reused, nn.Linear(10, 10).float(), nn.Tanh(), reused, nn.Tanh(), reused, nn.Tanh()]
    with warnings.catch_warnings(record=True, action="always") as caught:
        pipe = trains_alike(layers, lambda model: OldAsyncPipe(model, [3, 1, 1]), torch.rand(10).float(), **EXACT)
    assert [len(pipe), pipe.final_stage, len(caught)] == [[3, 1, 1, 0][RANK], RANK == 2, RANK == 3]
    dist.barrier()
    reused = nn.Linear(3, 3)
    layers = [reused, reused, nn.Linear(3, 3), reused]  # The last layer is not on the final stage.
    trains_alike(layers, lambda model: AsyncPipe(model, [1, 1], chunks=3), torch.randn(7, 3))


def skips_and_ties():
    inner, outer = Namespace(), Namespace()
    layers = OrderedDict(a=Down(3, 3).isolate(outer), b=Down(3, 3).isolate(inner), c=nn.Linear(3, 3))
    layers |= {"d": Up().isolate(inner), "e": nn.Linear(3, 3), "f": Up().isolate(outer)}
    layers["e"].weight = layers["a"].module.weight
    make = functools.partial(MultiProcessPipe, balance=[1, 3, 1, 1], chunks=4)
    pipe = trains_alike(nn.Sequential(layers), make, torch.randn(5, 3))  # Five rows make three microbatches.
    names = [["a.module"], ["b.module", "c"], ["e"], []][RANK]
    assert list(pipe.state_dict()) == [f"0.{name}.{kind}" for name in names for kind in ("weight", "bias")]
    pipe.load_state_dict(pipe.state_dict() | pipe.partition.state_dict(prefix="partition."))
    blocks = [nn.Sequential(Down(3, 3), Up()) for _ in range(3)]  # No skip connection leaves its block.
    trains_alike(nn.Sequential(*blocks), lambda model: AsyncPipe(model, [2, 1], chunks=2), torch.randn(4, 3))


def ties_between_later_stages():
    """The first process has no part in these ties, so the value that it has built must not count."""

    def make(model):
        if RANK == 0:
            nn.init.zeros_(model[1].weight)
        return MultiProcessPipe(model, [1, 1, 1, 1])

    for tied_layers, tolerance in (([1, 3], EXACT), ([1, 2, 3], {})):
        model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(4)))
        for index in tied_layers:
            model[index].weight = model[1].weight
        trains_alike(model, make, torch.randn(5, 3), **tolerance)


def lazy_layers_and_tuples():
    """Run two pipelines of two stages side by side, on different data. Only the first stages have the real input."""
    model_parallel.destroy_model_parallel()
    model_parallel.initialize_model_parallel(1, 2)
    replica, stage = divmod(RANK, 2)
    assert model_parallel.get_pipeline_parallel_ranks() == [2 * replica, 2 * replica + 1]
    layers, built = [Calls(lambda p: p[0] * p[1]), nn.Linear(3, 3), nn.Linear(3, 3), Calls(lambda x: (x, x > 0))], []
    plain = copy.deepcopy(nn.Sequential(*layers))
    lazy = [LazyModule(lambda layer=layer: built.append(layer) or layer) for layer in layers]
    pipe = MultiProcessPipe(lazy, [2, 2], chunks=2)
    assert built == list(pipe) == [pipe[0], pipe[-1]] == layers[2 * stage :][:2]
    x, y = torch.randn(2, 2, 4, 3)[replica].requires_grad_(), torch.randn(4, 3)
    output = backward(pipe, torch.empty(1) if stage else (x[0].exp(), y), lambda output: output[0].sum())
    expected = plain((x[0].exp(), y))
    if stage:
        assert_close(output, expected)
    else:
        assert_close(x.grad, torch.autograd.grad(expected[0].sum(), x)[0])


def replicas_in_ddp():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), torch.randn(2, 6, 3)
    plain, pipe = copy.deepcopy(model), AsyncPipe(model, [1, 1], chunks=3)
    wrapper = nn.parallel.DistributedDataParallel(pipe, process_group=model_parallel.get_data_parallel_group())
    output = wrapper(x[RANK // 2])
    if pipe.final_stage:
        output.square().mean().backward()
    else:
        pipe.back_helper(output)
    plain(x).square().mean().backward()
    assert_close([p.grad for p in pipe.parameters()], [p.grad for p in plain[RANK % 2].parameters()])


def checkpoint_modes():
    def note(x):
        if is_checkpointing():
            seen.append("first")
        elif is_recomputing():
            seen.append("again")
        else:
            seen.append("once")
        return x

    for mode, checkpoints in (("never", 0), ("except_last", 2), ("always", 3)):
        model = nn.Sequential(nn.Linear(2, 2), Calls(note), nn.Linear(2, 2), Calls(note))
        pipe = MultiProcessPipe(model, [2, 2], chunks=3, checkpoint=mode)
        for training, count in ((True, checkpoints), (False, 0)):
            seen = []
            backward(pipe.train(training), torch.randn(3, 2))
            assert seen == ["first"] * count + ["once"] * (3 - count) + ["again"] * count


def modes_and_generators_stay_the_users():
    """Check that a pipe leaves the layers' modes and the generators alone, with a different seed in each process."""
    set_random_seed(RANK)
    noise = Calls(lambda x: x * random.random())
    model = nn.Sequential(nn.Dropout(), nn.Dropout(1).eval(), noise, nn.Dropout(), nn.Dropout(1).eval())
    before, x, gradients = (torch.get_rng_state(), random.getstate()), torch.ones(2, 99, requires_grad=True), []
    pipe = AsyncPipe(model, [3, 2], chunks=2, checkpoint="always")
    for _ in range(2):
        x.grad = None
        output, pair = backward(pipe, x, torch.sum), [None, None]
        dist.all_gather_object(pair, output.detach() if pipe.final_stage else x.grad, pipe.group)
        assert_close(*pair)
        gradients.append(pair[0].max())
    assert 0 < gradients[0] != gradients[1] and [layer.training for layer in pipe][:2] == [True, False]
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]
    with torch.no_grad():
        output = pipe(x)  # This would hang if the first stage waited for a backward.
    assert not (pipe.final_stage and output.requires_grad)
    set_random_seed(0)


def deferred_batch_norm():
    norms, x = [nn.BatchNorm2d(3), nn.BatchNorm2d(3, momentum=None)], torch.randn(6, 3, 2, 2)
    layers = [nn.Sequential(norms[0]), LazyModule(lambda: norms[1])]
    pipe = AsyncPipe(layers, [1, 1], chunks=3, checkpoint="always", deferred_batch_norm=True)
    backward(pipe, x)
    if pipe.final_stage:
        x = torch.cat([nn.functional.batch_norm(part, None, None, training=True) for part in x.chunk(3)])
    norm, weight = (norms[1], 1) if pipe.final_stage else (norms[0], 0.1)
    assert_close(norm.running_mean, weight * x.mean((0, 2, 3)))
    assert_close(norm.running_var, 1 - weight + weight * x.var((0, 2, 3), correction=0))
    assert norm.num_batches_tracked == 1 and norm.weight.grad is not None and next(pipe.parameters()) is norm.weight


def autocast_and_a_scaler():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).float(), torch.randn(4, 4).float()
    plain, pipe = copy.deepcopy(model), MultiProcessPipe(model, [1, 1], checkpoint="always")
    scaler, optimizer = GradScaler(init_scale=8.0, device="cpu"), torch.optim.SGD(pipe.parameters(), lr=0)
    with torch.autocast("cpu", torch.bfloat16):
        output, expected = pipe(x), plain(x)
    loss = scaler.scale(output.sum() if pipe.final_stage else torch.zeros(()))
    if pipe.final_stage:
        loss.backward()
    else:
        pipe.back_helper(output)
    scaler.step(optimizer)
    expected.sum().backward()
    assert_close(pipe[0].weight.grad, plain[RANK % 2].weight.grad, **EXACT)


def failures():
    pipe = MultiProcessPipe(nn.Sequential(nn.Linear(2, 2), Calls(lambda x: x if len(x) > 1 else {}["key"])), [1, 1])
    with pytest.raises(KeyError if pipe.final_stage else Exception, match="key"):
        pipe(torch.ones(1, 2))
    with pytest.raises(TypeError):
        pipe("text")
    output = pipe(torch.ones(2, 2))
    if pipe.final_stage:
        with pytest.raises(ValueError, match="non-final"):
            pipe.back_helper(output)
    start = (lambda: output.sum().backward()) if pipe.final_stage else lambda: pipe.back_helper(output)
    start()
    with pytest.raises(RuntimeError, match="one backward"):
        start()
    with pytest.raises(IndexError, match="too few ranks"):
        AsyncPipe([nn.ReLU(), nn.ReLU(), nn.ReLU()], [1, 1, 1])
    lazy = [LazyModule(lambda: Down(2, 2)), LazyModule(nn.ReLU)]
    if pipe.final_stage:
        assert len(AsyncPipe(lazy, [1, 1])) == 1
    else:
        with pytest.raises(
            ValueError, match="Can't use Skippable layers with multi-process pipe and lazy construction"
        ):
            AsyncPipe(lazy, [1, 1])


def gradients_match(pipe, plain, x):
    """Run one batch through a pipe whose stages each have one block of `plain`, and compare the gradients."""
    pipe.zero_grad()
    plain.zero_grad()
    backward(pipe, x)
    plain(x).square().mean().backward()
    assert_close([p.grad for p in pipe.parameters()], [p.grad for p in plain[RANK % 2].parameters()])


def stages_with_their_own_settings():
    """Each process's pipe has its own mode and options. None of that may leave the other process waiting."""
    x = torch.randn(6, 4)
    for in_eval, steps_before in itertools.product(range(2), range(2)):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Dropout(stage == in_eval)) for stage in range(2)))
        plain, pipe = copy.deepcopy(model), MultiProcessPipe(model, [1, 1], chunks=2)
        for _ in range(steps_before):
            backward(pipe, x)
        pipe.train(in_eval != RANK % 2)
        gradients_match(pipe, plain.eval(), x)
    sizes = []
    pipe[0].register_forward_hook(lambda _, args, output: sizes.append((len(output), is_recomputing())))
    pipe.chunks, pipe.checkpoint = (5, "never") if pipe.final_stage else (3, "always")
    gradients_match(pipe, plain, x)
    assert sizes == [(2, False)] * 3 + [(2, True)] * 3

    pipe = AsyncPipe(model.train(), [1, 1], chunks=2).train(in_eval != RANK % 2)
    with pytest.raises(ValueError, match=r"Only the stages \[0\] are in train mode.*pipe\.partition\.eval"):
        pipe(x)
    pipe.train()
    with pytest.raises(ValueError, match=r"Only the stages \[1\]"), torch.set_grad_enabled(pipe.final_stage):
        pipe(x)
    pipe.partition.train(in_eval != RANK % 2)
    pipe.requires_grad_(pipe.final_stage)
    plain[0].requires_grad_(False)
    gradients_match(pipe, plain, x)


def a_tied_weight_is_one_weight():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(2, 6, 4)
    model[1].weight = model[0].weight
    plain, pipe = copy.deepcopy(model), MultiProcessPipe(model, [1, 1], chunks=2)
    if pipe.final_stage:
        nn.init.zeros_(pipe[0].weight)  # The first stage's value counts.
    for trained in (False, True, False, True):
        for weight in (pipe[0].weight, plain[0].weight):
            weight.requires_grad_(trained)
        gradients_match(pipe, plain, x[0])
    for output in [pipe(x[0]), pipe(x[1])]:  # Both outputs are open at once.
        if pipe.final_stage:
            output.square().mean().backward()
        else:
            pipe.back_helper(output)
    for batch in x:
        plain(batch).square().mean().backward()
    assert_close(pipe[0].weight.grad, plain[0].weight.grad)
    with pytest.raises(ValueError, match=r"copies of a tied weight differ.*requires_grad=False"):
        MultiProcessPipe(model, [1, 1]).requires_grad_(pipe.final_stage)(x[0])


def changes_are_followed_or_refused():
    class Own(MultiProcessPipe):
        def __init__(self, *args):
            super().__init__(*args)
            self._route = self._ties = self._processes = self._device = self._start_pipeline = "the subclass's"
            self.balance = [1, 1]

    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(6, 4)
    plain, pipe = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), Own(model, [1, 1])
    backward(pipe, x)
    pipe.partition[0] = copy.deepcopy(plain[RANK % 2])
    gradients_match(pipe, plain, x)
    names = "partition", "partitions", "pipeline", "group", "final_stage", "create_pipeline", "lock"
    for kind, name in itertools.product((MultiProcessPipe, AsyncPipe), names):
        setattr(pipe := kind(model, [1, 1]), name, nn.Sequential())
        with pytest.raises(ValueError, match=rf"replaced MultiProcessPipe\.{name},"):
            pipe(x)
    (pipe := AsyncPipe(model, [1, 1])).partitions[0] = nn.Sequential()
    with pytest.raises(ValueError, match=r"MultiProcessPipe\.partitions.*stagewise\.Pipeline"):
        pipe(x)
    (pipe := AMPnetPipe(module=model, balance=[1, 1])).pipeline.checkpoint_stop = 0
    with pytest.raises(ValueError, match=r"checkpoint_stop.*stagewise\.Pipeline"):
        pipe.interleave([], None, None, None)
    with pytest.raises(ValueError, match=r"instantiate_partition.*stagewise\.Pipeline"):
        type("Own", (AsyncPipe,), {"instantiate_partition": print})(model, [1, 1])


def shards_are_neighbours():
    model_parallel.destroy_model_parallel()
    model_parallel.initialize_model_parallel(2, 2)
    assert model_parallel.get_pipeline_parallel_ranks() == [RANK % 2, RANK % 2 + 2]

    def summed(x):
        x = x.clone()
        dist.all_reduce(x, group=model_parallel.get_model_parallel_group())
        return x

    with torch.no_grad():
        output = MultiProcessPipe([Calls(summed), Calls(summed)], [1, 1], chunks=2)(torch.full((2,), RANK + 1.0))
    assert RANK < 2 or output.tolist() == [6, 6]


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    warnings.filterwarnings("ignore", "More ranks than partitions")
    dist.init_process_group("gloo", f"file://{sys.argv[1]}/meeting", rank=RANK, world_size=4)
    model_parallel.initialize_model_parallel(1, 4)
    set_random_seed(0)
    one_chunk_is_exact()
    reused_layers()
    skips_and_ties()
    ties_between_later_stages()
    lazy_layers_and_tuples()
    replicas_in_ddp()
    checkpoint_modes()
    modes_and_generators_stay_the_users()
    deferred_batch_norm()
    autocast_and_a_scaler()
    failures()
    set_random_seed(0)
    stages_with_their_own_settings()
    a_tied_weight_is_one_weight()
    changes_are_followed_or_refused()
    shards_are_neighbours()
    dist.barrier()
    print("all alike")
    dist.destroy_process_group()
