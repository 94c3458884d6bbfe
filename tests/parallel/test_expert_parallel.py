"""Expert parallelism, inline, against the unsplit model."""

import dataclasses
import functools

import mixtures
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from mixtures import FAMILIES, Mixture, Mlps, assert_close, assert_like_unsplit, language_model, text
from oracle import assert_matches, assert_same, gradients_of, mlp, pipeline, rows, sgd
from torch import nn
from torch.utils.checkpoint import checkpoint

import stagewise as sw
from stagewise.parallel.experts import ExpertExchange
from stagewise.plan.planner.spreading import with_heaviest_spread
from stagewise.plan.units import Cost
from stagewise.transport.collectives.base import Collectives
from stagewise.utils.weight_files import StoredTensors

divided = functools.partial(pipeline, replicas=2, expert_parallel=2, microbatches=2)


def check(model, x, y, *layout, **options):
    with divided(model, *layout, **options) as pipe:
        assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_mixtures(family):
    mixtures.transformers_mixture(pipeline, family)


@pytest.mark.parametrize("shard", [None, "optimizer", "gradients", "parameters"])
@pytest.mark.parametrize(("replicas", "count"), [(2, 2), (4, 2), (4, 4)])
def test_a_users_own_experts_train(replicas, count, shard):
    mixtures.own_layers_train(pipeline, schedule="zb_v", replicas=replicas, expert_parallel=count, shard=shard)


@pytest.mark.parametrize("schedule", ["auto", "gpipe", "1f1b", "dualpipe_v"])
@pytest.mark.parametrize("recompute", ["never", "always", "offload"])
def test_schedules_and_recomputation(schedule, recompute):
    mixtures.own_layers_train(pipeline, schedule=schedule, replicas=2, expert_parallel=2, recompute=recompute)


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_models_own_checkpointing(reentrant):
    model = language_model("mixtral", output_router_logits=False)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with divided(model.train(), "zb_h1", loss_fn=None) as pipe:
        for count in (5, 1):
            assert_like_unsplit(pipe, model, text(count))


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("with_bias", [False, True])
def test_a_reentrant_checkpoint_in_experts_whose_tokens_need_no_gradient(with_bias):
    class Checkpointed(Mlps):
        def compute(self, tokens, counts):
            results = checkpoint(super().compute, tokens, counts, use_reentrant=True)
            return results + self.bias.repeat_interleave(counts, 0) if with_bias else results

    class Fixed(Mixture):
        def forward(self, x):
            weights, index = x.detach()[:, :4].softmax(-1).topk(2)
            return self.experts(x, index, weights)

    model = nn.Sequential(Fixed(experts=Checkpointed()), Fixed(experts=Checkpointed()), Mixture())
    x, y = rows()
    without = {"0.experts.up"} if with_bias else {"0.experts.up", "1.experts.up"}
    assert {"0.experts.up", "1.experts.up"} - gradients_of(model, F.mse_loss(model(x), y)).keys() == without
    check(model, x, y)
    check(model, *rows(1))


def test_graphs_are_freed_with_their_tickets(monkeypatch):
    def noting(exchange, *args):
        end(exchange, *args)
        kept.append(len(exchange._served))

    class Checkpointed(Mixture):
        def forward(self, x):
            weights, index = self.router(x).softmax(-1).topk(2)
            return checkpoint(self.experts, x, index, weights, use_reentrant=False)

    end = ExpertExchange.end
    monkeypatch.setattr(ExpertExchange, "end", noting)
    for block, recompute, most in (Mixture, "never", 4), (Mixture, "always", 0), (Checkpointed, "never", 0):
        kept = []
        check(nn.Sequential(*(block() for _ in range(4))), *rows(), "gpipe", recompute=recompute)
        assert (max(kept), kept[-1]) == (most, 0)


def test_replicas_that_take_other_branches():
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Mixture(), Mixture()

        def forward(self, x):
            result = x.clone()
            for block, chosen in (self.first, x[:, 0] > 0), (self.second, x[:, 1] > 0):
                if chosen.any():
                    result[chosen] += block(x[chosen])
            return result

    model = nn.Sequential(Branching(), Branching())
    with divided(model, example=rows(16)) as pipe:
        for _ in range(6):
            x, y = rows(4)
            assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)


def test_experts_that_are_a_unit_or_have_hooks():
    class Flat(nn.Module):
        def __init__(self):
            super().__init__()
            self.router, self.experts, self.head = nn.Linear(6, 4), Mlps(), nn.Linear(6, 6)

        def forward(self, x):
            weights, index = self.router(x).softmax(-1).topk(2)
            return self.head(self.experts(x, top_k_weights=weights, top_k_index=index))

    model = Flat()
    check(model, *rows())
    model.experts.register_forward_hook(lambda _, args, output: output * args[0])
    check(model, *rows(3))


def test_tied_experts():
    model = mixtures.mixtures()
    model[3].experts = model[0].experts
    for options in {}, {"shard": "optimizer"}, {"replicas": 4}, {"replicas": 4, "shard": "gradients"}:
        check(model, *rows(9), **options)


@pytest.mark.parametrize("options", [{}, {"replicas": 4, "shard": "optimizer"}], ids=str)
def test_a_stage_with_experts_that_is_spread_over_ranks(options):
    class Stateless(Mixture):
        def forward(self, x):
            weights, index = self.router(x).softmax(-1).topk(2)
            return self.experts(x, index, weights) + self.shared(x)

    model, (x, y) = nn.Sequential(*(Stateless() for _ in range(4))), rows(16)
    with pipeline(model, microbatches=4, example=(x, y)) as pipe:
        units = [dataclasses.replace(unit, cost=Cost(0.1, 0.1, 0.1, 0.2)) for unit in pipe.plan.units]
        units[-1] = dataclasses.replace(units[-1], cost=Cost(1.0, 1.0, 1.0, 2.0))
        plan = next(with_heaviest_spread(dataclasses.replace(pipe.plan, units=tuple(units))))
    assert any(len(ranks) > 1 for ranks in plan.stage_ranks)
    check(model, x, y, "auto", plan=plan, microbatches=4, **options)


def test_a_loss_on_the_whole_batch_and_a_step_that_pauses():
    def contrastive(output, target):
        return F.cross_entropy(output @ target.T, torch.arange(len(output)))

    model, (x, y) = mixtures.mixtures(), rows()
    with divided(model, loss_fn=contrastive) as pipe:
        assert_matches(pipe, model, contrastive(model(x), y), x, target=y)
        assert pipe.verify(x, target=y).gradients == len(list(model.parameters()))
        pipe.zero_grad()
        step = pipe.forward(x)
        contrastive(step.output, y).backward()
        step.backward()
        assert_same(pipe.gradients(), gradients_of(model, contrastive(model(x), y)))


def test_lora_on_the_rest_and_its_checkpoint(tmp_path):
    def adapted(base):
        torch.manual_seed(1)
        return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))

    language_model("qwen3_moe").save_pretrained(tmp_path / "base")
    model = adapted(language_model("qwen3_moe"))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.1)
    with divided(model, loss_fn=None) as pipe:
        assert_like_unsplit(pipe, model, text())
    with torch.device("meta"):
        empty = adapted(language_model("qwen3_moe"))
    options = {"loss_fn": None, "optimizer": sgd, "weights": tmp_path / "base"}
    with divided(empty, **options) as pipe, pipeline(empty, **options) as other:
        pipe.train_step(**text())
        pipe.save(tmp_path / "saved")
        other.load(tmp_path / "saved")
        assert_same(other.state_dict(), pipe.state_dict(), exact=True)
    stored = sum(file.stat().st_size for file in (tmp_path / "saved").rglob("*.safetensors"))
    assert 0 < stored < sum(p.nbytes for name, p in model.named_parameters() if "experts" in name) / 2


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_files_know_no_layout(tmp_path, family):
    model, batch = language_model(family), text()
    model.save_pretrained(tmp_path / "base")
    with torch.device("meta"):
        empty = language_model(family)
    options = {"loss_fn": None, "optimizer": sgd, "ema": 0.5, "microbatches": 2}
    with pipeline(
        empty, weights=tmp_path / "base", replicas=4, expert_parallel=2, shard="optimizer", **options
    ) as pipe:
        assert_same(pipe.state_dict(), model.state_dict(), exact=True)
        pipe.train_step(**batch)
        pipe.save(tmp_path / "checkpoint")
        pipe.train_step(**batch)
        pipe.save_pretrained(tmp_path / "trained")
        expected = pipe.state_dict()
        with pipe.averaged():
            average = pipe.state_dict()
    trained = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "trained")
    assert_same(trained.state_dict(), expected, exact=True)
    for layout in {"ranks": 3}, {"ranks": 1, "replicas": 4, "expert_parallel": 4}:
        with pipeline(model, **layout, **options) as pipe:
            pipe.load(tmp_path / "checkpoint")
            pipe.train_step(**batch)
            assert_close(pipe.state_dict(), expected)
            with pipe.averaged():
                assert_close(pipe.state_dict(), average)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"], ids=["each by itself", "stacked"])
def test_each_expert_is_read_once(tmp_path, monkeypatch, family):
    def counting(stored, key, *rows):
        tensor = read(stored, key, *rows)
        sizes.append(tensor.nbytes * ("experts" in key))
        return tensor

    model, sizes, read = language_model(family), [], StoredTensors.read
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(StoredTensors, "read", counting)
    with torch.device("meta"):
        empty = language_model(family)
    with pipeline(empty, weights=tmp_path, loss_fn=None, replicas=4, expert_parallel=4) as pipe:
        assert_same(pipe.state_dict(), model.state_dict(), exact=True)
    assert sum(sizes) == sum(p.nbytes for name, p in model.named_parameters() if "experts" in name)


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
@pytest.mark.parametrize("settings", [{}, {"num_beams": 2}], ids=["greedy", "beams"])
def test_generation(family, settings):
    model, batch = language_model(family, output_router_logits=False).eval(), text(8)
    prompts = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"].flip(1)}
    settings = settings | {"max_new_tokens": 6, "do_sample": False, "eos_token_id": list(range(1, 12))}
    with divided(model, loss_fn=None) as pipe:
        assert torch.equal(pipe.generate(**prompts, **settings), model.generate(**prompts, **settings))


def test_mixed_precision_with_masters():
    model, batch = language_model("mixtral", output_router_logits=False).bfloat16(), text()
    options = {"loss_fn": None, "precision": "bf16", "optimizer": sgd, "replicas": 2, "microbatches": 2}
    with pipeline(model, expert_parallel=2, **options) as pipe, pipeline(model, **options) as whole:
        assert pipe.forward_backward(**batch).loss == pytest.approx(whole.forward_backward(**batch).loss, rel=1e-6)
        for name, gradient in whole.gradients().items():
            assert (pipe.gradients()[name] - gradient).norm() <= 0.02 * gradient.norm(), name
        assert pipe.optimizer_step().grad_norm == pytest.approx(whole.optimizer_step().grad_norm, rel=0.01)


def test_weight_gradients_fill_the_wait_for_an_exchange(monkeypatch):
    done = []
    monkeypatch.setattr(Collectives, "overlap", lambda _, work: done.append(work()))
    mixtures.transformers_mixture(pipeline, "mixtral")
    assert any(done) and not all(done)


@pytest.mark.parametrize("shard", ["optimizer", "parameters"])
def test_a_new_plan_moves_weights_between_replicas(shard):
    model, (x, y) = mixtures.mixtures(), rows()
    with divided(model, split="auto", shard=shard, schedule="auto") as pipe:
        assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)


def test_a_steps_all_gather_with_replicas_that_skip_the_experts_or_fail():
    class Skipping(mixtures.FailingMixture):
        def forward(self, x):
            return self.shared(x) if x[0, 0] == 3 else super().forward(x)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Skipping(), Mixture()

        def forward(self, x, gather=id):
            x = self.first(x)
            gather(x.sum())
            return self.second(x).square().mean()

    def step(model, x, context):
        return model(x, context.all_gather), None

    model, batches = Net(), [rows(3)[0] for _ in range(4)]
    with divided(model, loss_fn=None) as pipe:
        for position, mark in (0, 0), (0, 3), (1, 103), (2, 103), (3, 3):
            marked = [x.clone() for x in batches]
            marked[position][0, 0] = mark
            pipe.zero_grad()
            if mark == 103:
                with pytest.raises(sw.RankError, match="the router is broken"):
                    pipe.run(step, marked)
            else:
                pipe.run(step, marked)
                assert_same(pipe.gradients(), gradients_of(model, sum(map(model, marked)) / 2))


def test_a_layer_that_gets_no_tokens_on_any_replica():
    class Idle(Mixture):
        def forward(self, x):
            return self.shared(x).index_add(0, torch.arange(0), super().forward(x[:0]))

    check(nn.Sequential(Mixture(), Idle()), *rows())


def test_experts_with_a_parametrization():
    model = mixtures.mixtures(2)
    nn.utils.parametrizations.weight_norm(model[0].experts, "up", dim=0)
    check(model, *rows())


def test_code_around_the_experts_sees_their_whole_shape():
    class Scaled(Mixture):
        def forward(self, x):
            up = self.experts.up
            return super().forward(x / len(up)) * (up.shape[0] + up.size(0)) / up.numel()

    check(nn.Sequential(Scaled(), Scaled()), *rows())


def test_a_failure_is_named():
    mixtures.failures_are_named(pipeline)


class Noisy(Mlps):
    def compute(self, tokens, counts):
        return F.dropout(super().compute(tokens, counts), 0.5, self.training)


class Regularized(Mixture):
    def forward(self, x):
        return super().forward(x) * self.experts.up.norm()


@pytest.mark.parametrize(
    ("block", "message"),
    [(lambda: Mixture(experts=Noisy()), "0.experts draws random numbers"), (Regularized, "reads 0.experts.up other")],
)
def test_what_would_be_wrong_is_refused_with_the_first_batch(block, message):
    x, y = rows()
    with divided(nn.Sequential(block(), Mixture())) as pipe, pytest.raises(sw.ConfigError, match=message):
        pipe.forward_backward(x, target=y)


def changed(change):
    model = mixtures.mixtures(2)
    change(model)
    return model


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (mlp, {}, "finds no experts"),
        (lambda: mixtures.mixtures(2, reachable=3, experts=Mlps(3)), {}, "cannot divide 0.experts, since it has 3"),
        (lambda: changed(lambda m: m[1].experts.register_buffer("seen", torch.ones(4))), {}, "buffer 1.experts.seen"),
        (lambda: changed(lambda m: m[1].experts.add_module("norm", nn.LayerNorm(6))), {}, "norm.weight has no entry"),
        (lambda: changed(lambda m: setattr(m[0], "other", m[1].experts.up)), {}, "another layer has"),
        (mixtures.mixtures, {"replicas": 3}, "must divide replicas=3"),
        (mixtures.mixtures, {"expert_parallel": 0}, "not a count"),
        (mixtures.mixtures, {"cuda_graphs": True}, "does not go with cuda_graphs"),
        (mixtures.mixtures, {"tensor_parallel": 2}, "does not go with tensor_parallel"),
        (mixtures.mixtures, {"offload": "frozen"}, "does not go with expert_parallel"),
        (mixtures.mixtures, {"optimizer": torch.optim.Adafactor}, "of which expert_parallel gives"),
    ],
)
def test_what_cannot_be_divided_is_refused_at_set_up(model, options, message):
    with pytest.raises(sw.ConfigError, match=message):
        divided(model(), **options)


def test_an_adapter_on_the_experts_is_refused():
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"])
    with pytest.raises(sw.ConfigError, match="it has an adapter"):
        divided(peft.get_peft_model(language_model("mixtral"), config), loss_fn=None)


def test_the_planner_counts_the_experts_share_and_the_exchange():
    with torch.device("meta"):
        model = language_model("mixtral", hidden_size=256, intermediate_size=1024, output_router_logits=False)
    ids = torch.zeros(16, 64, dtype=torch.long)
    estimate = functools.partial(
        sw.make_plan, model, {"input_ids": ids, "labels": ids}, ranks=1, replicas=4, microbatches=2, schedule="1f1b"
    )
    experts = sum(p.nbytes for name, p in model.named_parameters() if "experts" in name)
    whole, quarter = (estimate(hardware="H100", expert_parallel=count) for count in (1, 4))
    assert whole.predicted.memory[0].weights - quarter.predicted.memory[0].weights == experts * 3 // 4
    assert {unit.routed for unit in quarter.units} == {0, 2 * 64 * 2 * 256 * 4}
    slow = dataclasses.replace(quarter, machine=dataclasses.replace(quarter.machine, expert_link=1e6))
    sent = 2 * 4 * sum(unit.routed for unit in quarter.units) * 3 / 4  # in 2 microbatches of 4 all-to-alls
    assert slow.predicted.seconds == pytest.approx(sent / 1e6, rel=0.02)
    assert sw.Plan.from_json(quarter.to_json()) == quarter and '"version": 7' in quarter.to_json()
