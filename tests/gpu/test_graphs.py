"""`cuda_graphs=True`: replays give what eager runs give, and the plan says which stages are not replayed."""

import contextlib
import functools

import language_models
import pytest
import simulated_cuda
import torch
import torch.nn.functional as F
from graph_cases import GRAPH_CASES, compare_with_eager, eager_stages, follow, steps
from language_models import FAMILIES, assert_matches_unsplit, assert_replays_as_eager, batch, on_gpus
from mastered import Mastered, masters_of
from oracle import SCHEDULES, assert_matches, assert_same, mlp, pipeline, rows, sgd
from torch import nn

from stagewise.runtime.cuda_graphs.replay import MAX_CAPTURED
from stagewise.runtime.cuda_graphs.slot import Slot
from stagewise.utils import accelerator

graphed = functools.partial(pipeline, device="cuda", cuda_graphs=True, microbatches=4)


@pytest.fixture
def replayed(monkeypatch):
    """Collect the slot of each forward that is replayed in this process."""
    slots = []

    def forward(slot, *arguments, replay=Slot.forward):
        slots.append(slot)
        return replay(slot, *arguments)

    monkeypatch.setattr(Slot, "forward", forward)
    return slots


@pytest.mark.parametrize("name", GRAPH_CASES)
@pytest.mark.parametrize("schedule", ["1f1b", "zb_v"])
def test_case(name, schedule):
    GRAPH_CASES[name](functools.partial(graphed, schedule=schedule))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_schedule_replays_every_action(replayed, schedule):
    with graphed(layers := mlp(), schedule) as pipe:
        follow(pipe, layers, steps(3))
        assert len(replayed) == 4 * len(pipe.plan.stages) and not eager_stages(pipe)
    assert all(len(graphs) == 1 for slot in replayed for graphs in slot.graphs.values())


@pytest.mark.parametrize("schedule", ["1f1b", "zb_v"])
def test_replays_add_up_16_bit_gradients_in_float32_for_the_masters(replayed, schedule):
    def masters_after_training(cuda_graphs):
        options = {"device": "cuda", "microbatches": 4, "cuda_graphs": cuda_graphs}
        with loop.pipeline(schedule=schedule, **options) as pipe:
            for x, y in batches:
                pipe.train_step(x.bfloat16(), target=y)
            assert not eager_stages(pipe)
            return masters_of(pipe)

    loop, batches = Mastered([*mlp(4), nn.LayerNorm(6)], sgd), [rows(256) for _ in range(4)]
    assert_same(masters_after_training(True), masters_after_training(False), exact=True)
    assert replayed and {grad.dtype for slot in replayed for _, grad in slot.static_grads} == {torch.float32}


def test_only_a_few_shapes_are_captured_and_they_share_their_memory(replayed):
    with graphed(layers := mlp(2), ranks=1, microbatches=1) as pipe:
        follow(pipe, layers, [rows(count) for count in range(1, MAX_CAPTURED + 3)] * 3)
        assert eager_stages(pipe) == ["stage 0 runs eagerly: only the first 8 kinds of input that recur are captured."]
    assert len(replayed) == MAX_CAPTURED and len({slot.pool for slot in replayed}) == 1


def test_a_further_shape_is_captured_only_if_there_is_room(replayed, monkeypatch):
    with graphed(layers := mlp(2), ranks=1, microbatches=1) as pipe:
        follow(pipe, layers, [rows(4)] * 2)
        monkeypatch.setattr(accelerator, "free_memory", lambda device: 0)
        follow(pipe, layers, [rows(8), rows(8), rows(8), rows(4)])
        assert eager_stages(pipe) == ["stage 0 runs eagerly: there is no memory for the graphs of more kinds of input."]
    assert len(replayed) == 1


def test_compiled_units(replayed):
    with graphed(layers := [nn.Linear(6, 6), *mlp()], "zb_v", compile=True) as pipe:
        follow(pipe, layers, steps())
        assert not eager_stages(pipe) and len(replayed) == 2 * 16


class Querying(nn.Module):
    """It spoils a capture in a way that only CUDA notices."""

    def forward(self, x):
        torch.cuda.current_stream().query()
        return x


def test_all_goes_on_after_a_capture_that_cuda_refuses():
    (remark,) = compare_with_eager(graphed, [nn.Dropout(), *mlp(6), Querying()], steps())
    assert remark.startswith("stage 1 runs eagerly: capturing failed")


def test_a_switch_of_torch_is_not_missed(replayed):
    with graphed(layers := mlp()) as pipe:
        follow(pipe, layers, steps(3))
        replayed.clear()
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            follow(pipe, layers, steps(1))
        assert not replayed
        follow(pipe, layers, steps(1))
        assert len(replayed) == 8


def mixed_batches(count):
    """In each, some microbatches have padding and some have none, for which transformers takes another path."""
    return [batch(padded=padded) for padded in (4, 2, 6, 4, 8, 0)[:count]]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_language_model_with_padding_matches_the_unsplit_one(replayed, family):
    model = language_models.build(family)
    with on_gpus(model, cuda_graphs=True) as pipe:
        for arguments in mixed_batches(6):
            assert_matches_unsplit(pipe, model, arguments)
        assert_matches_unsplit(pipe, model, {name: value.cuda() for name, value in batch(padded=3).items()})
        assert not eager_stages(pipe) and len(replayed) == 5 * 16


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_language_model_with_dropout_draws_as_in_an_eager_run(replayed, family, checkpointing):
    assert_replays_as_eager(language_models.build(family, 0.2, checkpointing), mixed_batches(4))
    assert len(replayed) == 2 * 16


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_language_model_in_mixed_precision(replayed, family):
    """Another draw anywhere would change the gradients by far more than the tolerance."""
    assert_replays_as_eager(language_models.build(family, 0.2, True), mixed_batches(4), 1e-2, precision="bf16")
    assert len(replayed) == 2 * 16


@pytest.mark.timeout(400)
@pytest.mark.parametrize(("family", "checkpointing"), [("llama", False), ("gpt2", True)])
def test_a_compiled_language_model(replayed, family, checkpointing):
    model = language_models.build(family, 0.2, checkpointing, num_hidden_layers=2, use_cache=False)
    assert_replays_as_eager(model, mixed_batches(4), schedule="1f1b", compile=True)
    assert len(replayed) == 2 * 8


@pytest.mark.parametrize("use_cache", [False, True])
def test_a_language_model_without_a_mask(replayed, use_cache):
    batches = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 64, (3, 8, 16))]
    assert_replays_as_eager(language_models.build("gpt2", 0.2, use_cache=use_cache), batches)
    assert len(replayed) == 16


def test_a_batch_without_padding_keeps_flash_attention_under_capture(monkeypatch):
    masks = []

    def attention(*args, attend=F.scaled_dot_product_attention, **kwargs):
        masks.append((torch.cuda.is_current_stream_capturing(), kwargs["attn_mask"]))
        return attend(*args, **kwargs)

    model = language_models.build("llama")
    with on_gpus(model, cuda_graphs=True) as pipe:
        pipe.forward_backward(**batch(padded=0))
        monkeypatch.setattr(F, "scaled_dot_product_attention", attention)
        pipe.forward_backward(**batch(padded=0))
    assert {(capturing, mask is None) for capturing, mask in masks} == {(False, True), (True, True)}


def test_a_capture_does_not_read_the_generator(replayed):
    """In torch 2.14, that waits for the device."""
    with simulated_cuda.lazy_generator_state() if simulated_cuda.is_active() else contextlib.nullcontext():
        assert_replays_as_eager(language_models.build("gpt2", 0.2, checkpointing=True), mixed_batches(3))
    assert len(replayed) == 16


def test_a_replay_checks_the_count_that_was_predicted(replayed):
    """The probe has seen no NaN, and so takes the count for the number of elements."""

    def loss_fn(output, target):
        return ((output - target.nan_to_num()).square() + 0 * target).nanmean()

    batches = steps(5)
    for _, y in batches[3:]:
        y[0, :4] = torch.nan
    with graphed(layers := mlp(), loss_fn=loss_fn) as pipe:
        follow(pipe, layers, batches[:3], loss_fn)
        assert len(replayed) == 8
        follow(pipe, layers, batches[3:], loss_fn)


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.randn(1000, 6)

    def forward(self, x):
        return x + self.table.mean(0)


@pytest.mark.parametrize("change", ["class weights in place", "class weights", "a large plain tensor"])
def test_a_tensor_that_the_caller_changes_is_not_missed(change):
    model, loss_fn = nn.Sequential(*mlp(3), Shifted()).cuda(), nn.CrossEntropyLoss(torch.ones(6, device="cuda"))
    model[3].table = model[3].table.cuda()
    with graphed(model, loss_fn=loss_fn, device="cuda:0") as pipe:
        for step in range(7):
            if step == 3 and change == "class weights":
                loss_fn.weight = torch.rand(6, device="cuda")
            elif step == 3:
                (model[3].table if "large" in change else loss_fn.weight).uniform_()
            x, labels = rows()[0].cuda(), torch.randint(6, (8,), device="cuda")
            assert_matches(pipe, model, loss_fn(model(x), labels), x, target=labels)
