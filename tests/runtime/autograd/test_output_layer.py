"""The output layer and its cross-entropy run in chunks where they can, and equal the unsplit model's in any case."""

import copy

import language_models
import pytest
import torch
from grids import adam, assert_near
from logit_cases import CHUNKED, CLASSES, WHOLE, Head, chunk_small_heads, flat, tokens, ways_of
from oracle import assert_matches, assert_same, gradients_of, pipeline
from torch import nn

import stagewise as sw
from stagewise.estimate.operations import OperationCounter
from stagewise.runtime.autograd import offload, output_layer
from stagewise.runtime.engine.executor import Executor

PLAIN = CHUNKED["plain"]


@pytest.fixture(autouse=True)
def _small_heads(monkeypatch):
    chunk_small_heads(monkeypatch)


def ways_when_exact(model, x, labels, *layout, **options):
    """Compare two steps with the unsplit model, and return how the second has computed its loss."""
    reference = copy.deepcopy(model)
    with pipeline(model, *layout, **{"loss_fn": None, "microbatches": 2} | options) as pipe:
        assert_matches(pipe, reference, reference(x, labels), x, labels)
        return ways_of(lambda: assert_matches(pipe, reference, reference(x, labels), x, labels))


def layers(*last):
    return nn.Sequential(nn.Linear(6, 6), nn.Tanh(), *last)


@pytest.mark.parametrize(("width", "way"), [(3, "in blocks"), (20, "in place")])
@pytest.mark.parametrize("name", CHUNKED)
def test_a_cross_entropy_is_chunked(name, width, way):
    ways = ways_when_exact(Head(CHUNKED[name], width), *tokens(), "zb_h1")
    assert ways and ("in place" if name == "masked mean" else way) in ways


@pytest.mark.parametrize("name", WHOLE)
def test_any_other_use_gets_whole_logits(name):
    assert not ways_when_exact(Head(WHOLE[name]), *tokens(), microbatches=1)


@pytest.mark.parametrize("name", ["plain", "masked mean"])
@pytest.mark.parametrize("trained", [(), ("head.bias",), ("head.weight",)], ids=str)
@pytest.mark.parametrize("rest_is_trained", [False, True])
def test_frozen_parameters_get_no_gradient(name, trained, rest_is_trained):
    model = Head(CHUNKED[name]).requires_grad_(rest_is_trained)
    for key, parameter in model.head.named_parameters("head"):
        parameter.requires_grad_(key in trained)
    if trained or rest_is_trained:
        in_place = trained and name == "masked mean"
        assert ways_when_exact(model, *tokens()) == {"in place" if in_place else "in blocks"}


@pytest.mark.parametrize("width", [3, 20])
@pytest.mark.parametrize(
    "options",
    [
        {"schedule": "gpipe", "recompute": "always"},
        {"schedule": "gpipe", "recompute": "offload"},
        {"replicas": 2, "shard": "parameters", "optimizer": adam},
        {"schedule": "gpipe", "loss_weight": lambda _: 1},
    ],
    ids=lambda options: ", ".join(options),
)
def test_with_other_features(monkeypatch, options, width):
    monkeypatch.setattr(offload, "SMALLEST", 0)
    x, labels = tokens(8)
    assert ways_when_exact(Head(PLAIN, width, bias=False), x, labels.clamp(min=0), **options)


def test_a_microbatch_without_labels_adds_nothing():
    x, labels = tokens()
    labels[:2] = -100
    assert ways_when_exact(Head(PLAIN), x, labels) == {"in blocks"}


def test_hooks_see_what_they_would():
    model = Head(PLAIN)
    model.head.register_forward_hook(lambda module, args, logits: logits * 2)
    assert not ways_when_exact(model, *tokens())
    model, (x, labels) = Head(PLAIN), tokens()
    model.head.weight.register_hook(lambda gradient: 2 * gradient)
    with pipeline(model, loss_fn=None, microbatches=2) as pipe:
        assert ways_of(lambda: assert_matches(pipe, model, model(x, labels), x, labels)) == {"in blocks"}


class Changing(Head):
    def forward(self, x, labels):
        hidden = self.body(self.first(x))
        logits = self.head(hidden)
        self.loss(self, hidden)
        return flat(logits, labels)


def test_the_input_may_change_after_the_call():
    model = Changing(lambda module, hidden: hidden.zero_())
    model.head.requires_grad_(False)
    assert ways_when_exact(model, *tokens())


@pytest.mark.parametrize(
    ("last", "loss_fn", "is_chunked"),
    [
        (lambda: [nn.Linear(6, CLASSES)], flat, True),
        (lambda: [nn.Sequential(nn.LayerNorm(6), nn.Linear(6, CLASSES))], flat, True),
        (lambda: [nn.Linear(6, CLASSES)], lambda logits, labels: logits.sin().mean(), False),
        (lambda: [nn.Linear(6, CLASSES), nn.LogSoftmax(-1)], flat, False),
    ],
    ids=["bare", "nested", "another loss", "not last"],
)
def test_with_a_loss_function(last, loss_fn, is_chunked):
    model, (x, labels) = layers(*last()), tokens()
    with pipeline(model, loss_fn=loss_fn, microbatches=2) as pipe:
        assert_matches(pipe, model, loss_fn(model(x), labels), x, target=labels)
        assert bool(ways_of(lambda: pipe.forward_backward(x, target=labels))) == is_chunked
        assert pipe.eval_step(x, target=labels) == pytest.approx(loss_fn(model(x), labels).item(), rel=1e-9)
        assert bool(ways_of(lambda: pipe.eval_step(x, target=labels))) == is_chunked
        torch.testing.assert_close(pipe(x), model(x))


def test_a_compiled_loss_gets_whole_logits():
    loss_fn = torch.compile(lambda logits, labels: flat(logits, labels), backend="eager", fullgraph=True)
    model, (x, labels) = layers(nn.Linear(6, CLASSES)), tokens()
    with pipeline(model, loss_fn=loss_fn, microbatches=1) as pipe:
        assert not ways_of(lambda: assert_matches(pipe, model, flat(model(x), labels), x, target=labels))


def test_reading_the_logits_in_evaluation_does_not_cost_training_its_chunks():
    def loss(module, logits, labels):
        result = flat(logits, labels)
        if not module.training:
            sw.log_metric("largest", logits.max())
        return result

    model, (x, labels) = Head(loss), tokens()
    with pipeline(model, loss_fn=None, microbatches=1) as pipe:
        assert pipe.eval_step(x, labels) == pytest.approx(model(x, labels).item(), rel=1e-9)
        assert not ways_of(lambda: pipe.eval_step(x, labels))
        pipe.forward_backward(x, labels)
        assert ways_of(lambda: pipe.forward_backward(x, labels))


def test_a_label_beyond_the_classes_raises():
    x, labels = tokens()
    with pipeline(Head(PLAIN), loss_fn=None, microbatches=1) as pipe:
        assert ways_of(lambda: pipe.forward_backward(x, labels))
        with pytest.raises(sw.RankError, match="out of bounds"):
            pipe.forward_backward(x, torch.full_like(labels, CLASSES))


def test_a_small_head_runs_as_it_is(monkeypatch):
    monkeypatch.setattr(output_layer, "SMALLEST", 2 * 11 * CLASSES + 1)
    assert not ways_when_exact(Head(PLAIN), *tokens())


@pytest.mark.parametrize(
    ("name", "width", "recompute"),
    [("soft-capped", 3, "never"), ("plain", 20, "never"), ("masked mean", 3, "never"), ("plain", 3, "always")],
)
def test_the_matrix_products_are_those_of_whole_logits(monkeypatch, name, width, recompute):
    counter, run = OperationCounter(), Executor.run

    def counted(*arguments):
        with counter:
            return run(*arguments)

    def flops(is_chunked):
        with pipeline(model, ranks=1, loss_fn=None, microbatches=1, recompute=recompute) as pipe:
            counter.take()
            assert bool(ways_of(lambda: pipe.forward_backward(x, labels))) == is_chunked
        return sum(operation.flops * count for operation, count in counter.take()[0].items())

    model, (x, labels) = Head(CHUNKED[name], width), tokens(2)
    monkeypatch.setattr(Executor, "run", counted)
    chunked = flops(True)
    monkeypatch.setattr(output_layer, "SMALLEST", float("inf"))
    assert chunked == flops(False) > 0


def test_an_index_may_change_before_the_logits_are_read():
    def loss(_, logits, labels):
        positions = torch.arange(3)
        picked = logits[:, positions]
        positions.zero_()
        return picked.logsumexp(-1).mean()

    model, (x, labels) = Head(loss), tokens()
    with pipeline(model, loss_fn=None, microbatches=1) as pipe:
        assert pipe.eval_step(x, labels) == pytest.approx(model(x, labels).item(), rel=1e-9)


@pytest.mark.parametrize("family", ["qwen2", "gemma2"])
def test_unmodified_language_models_with_tied_weights(family):
    settings = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 128}
    model = language_models.build(family, tie_word_embeddings=True, **settings)
    assert family != "gemma2" or model.config.final_logit_softcapping
    batch = language_models.batch(8)
    with pipeline(model, loss_fn=None, microbatches=2) as pipe:
        language_models.assert_matches_unsplit(pipe, model, batch)
        assert ways_of(lambda: language_models.assert_matches_unsplit(pipe, model, batch)) == {"in blocks"}


@pytest.mark.parametrize(("adapted", "ways"), [("q_proj", {"in blocks"}), ("lm_head", set())])
def test_lora(adapted, ways):
    import peft

    base = language_models.build("llama", num_hidden_layers=2, vocab_size=128)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=[adapted], init_lora_weights=False))
    batch = language_models.batch(4)
    with pipeline(model, loss_fn=None, microbatches=2) as pipe:
        language_models.assert_matches_unsplit(pipe, model, batch)
        assert ways_of(lambda: language_models.assert_matches_unsplit(pipe, model, batch)) == ways


@pytest.mark.parametrize("reads", [False, True])
def test_a_step_function_may_read_the_logits(reads):
    def step(model, batch, context):
        logits = model(batch[0])
        return flat(logits, batch[1]), logits.argmax(-1) if reads else None

    class Model(Head):
        def forward(self, x):
            return self.head(self.body(self.first(x)))

    model, (x, labels) = Model(None), tokens()
    with pipeline(model, loss_fn=None) as pipe:
        values = pipe.run(step, [(x, labels)])
        assert not reads or torch.equal(values.values[0], model(x).argmax(-1))
        assert_same(pipe.gradients(), gradients_of(model, flat(model(x), labels)))
        assert bool(ways_of(lambda: pipe.run(step, [(x, labels)]))) != reads


@pytest.mark.parametrize(
    ("options", "frozen", "way"),
    [
        ({"precision": "bf16"}, False, "in place"),
        ({"precision": "bf16"}, True, "in blocks"),
        ({"precision": "fp16"}, True, "in place"),
        ({"precision": "bf16", "replicas": 2, "shard": "parameters", "optimizer": adam}, False, "in place"),
    ],
    ids=["bf16", "bf16, frozen", "fp16, frozen", "bf16, ZeRO-3"],
)
def test_under_autocast(options, frozen, way):
    model, (x, labels) = Head(lambda _, logits, labels: flat(logits.float(), labels)).float(), tokens(8)
    model.head.requires_grad_(not frozen)
    x, dtype = x.float(), torch.bfloat16 if options["precision"] == "bf16" else torch.float16
    with torch.autocast("cpu", dtype):
        loss = model(x, labels)
    with pipeline(model, loss_fn=None, microbatches=2, **options) as pipe:
        assert pipe.forward_backward(x, labels).loss == pytest.approx(loss.item(), rel=1e-5)
        assert_near(pipe.gradients(), gradients_of(model, loss), 2 * torch.finfo(dtype).eps)
        assert ways_of(lambda: pipe.forward_backward(x, labels)) == {way}


def hooked(model):
    model.head.register_forward_hook(lambda module, args, logits: logits)
    return model


@pytest.mark.parametrize(
    "build",
    [lambda: Head(WHOLE["read before"]), lambda: Head(WHOLE["read after"]), lambda: hooked(Head(PLAIN))],
    ids=["read before", "read after", "hooked"],
)
def test_a_plan_for_whole_logits_has_the_memory_and_the_arithmetic_of_the_plain_layer(monkeypatch, build):
    def last_unit():
        example = dict(zip(("x", "labels"), tokens(), strict=True))
        return sw.make_plan(build(), example=example, ranks=1, microbatches=1, hardware="A100").units[-1]

    put_off = last_unit()
    monkeypatch.setattr(output_layer, "SMALLEST", float("inf"))
    plain = last_unit()
    assert all(ours >= theirs for ours, theirs in zip(put_off.footprint, plain.footprint, strict=True))
    assert sum(put_off.footprint) < 1.2 * sum(plain.footprint)
    assert put_off.cost.W == plain.cost.W > 0


def test_an_estimate_counts_the_chunks_and_their_arithmetic(monkeypatch):
    def last_unit():
        ids = torch.zeros(1, 2048, dtype=torch.long)
        example = {"input_ids": ids, "labels": ids}
        return sw.make_plan(model, example=example, ranks=1, microbatches=1, hardware="A100").units[-1]

    monkeypatch.undo()
    with torch.device("meta"):
        model = language_models.build("qwen2", hidden_size=896, vocab_size=151936, num_hidden_layers=1)
    logits, chunked = 4 * 2048 * 151936, last_unit()
    monkeypatch.setattr(output_layer, "SMALLEST", float("inf"))
    whole = last_unit()
    assert 0.55 * logits < chunked.footprint.saved + chunked.footprint.scratch < 0.75 * logits
    assert whole.footprint.saved + whole.footprint.scratch > 2.9 * logits
    assert pytest.approx(whole.cost.F + whole.cost.BW, rel=0.1) == chunked.cost.F + chunked.cost.BW
    assert chunked.cost.BW / chunked.cost.F < 0.1, "all three products are made in the forward"
