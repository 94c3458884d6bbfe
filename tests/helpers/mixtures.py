"""Mixtures of experts, and cases for expert parallelism that run under any launch. `make` is like `oracle.pipeline`."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from oracle import assert_matches, gradients_of, rows
from torch import nn

import stagewise as sw

SIZES = {
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
}
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.1}
DEEPSEEK = {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "kv_lora_rank": 8, "q_lora_rank": 8}
FAMILIES = {
    "mixtral": {"num_local_experts": 4} | BALANCED,
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 8, "head_dim": 8} | BALANCED,
    "deepseek_v3": {"n_routed_experts": 8, "moe_intermediate_size": 8, "qk_rope_head_dim": 4} | DEEPSEEK,
    "gpt_oss": {"num_local_experts": 4, "head_dim": 8, "sliding_window": 4} | BALANCED,
}


def language_model(family, **settings):
    """It is in float32, since grouped products have no kernel for float64."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | settings)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def text(count=6, length=7):
    ids = torch.randint(1, 64, (count, length), generator=torch.Generator().manual_seed(count))
    mask = (torch.arange(length) < length - torch.arange(count)[:, None] % 3).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask > 0, -100), "use_cache": False}


def assert_close(got, expected):
    """Compare in float32, each tensor relative to its largest element."""
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        tolerance = 2e-5 * value.abs().max().item() + 1e-9
        torch.testing.assert_close(got[name], value, rtol=0, atol=tolerance, msg=lambda text, n=name: f"{n}: {text}")


def assert_like_unsplit(pipe, model, batch):
    pipe.zero_grad()
    loss = model(**batch).loss
    assert pipe.forward_backward(**batch).loss == pytest.approx(loss.item(), rel=1e-5)
    assert_close(pipe.gradients(), gradients_of(model, loss))


def transformers_mixture(make, family):
    model = language_model(family)
    with make(model, "zb_v", loss_fn=None, replicas=2, expert_parallel=2, microbatches=2) as pipe:
        for count in (6, 1, 3):  # With one row, the second replica has none.
            assert_like_unsplit(pipe, model, text(count))
        shapes = pipe.on_ranks(lambda modules, _: {name: p.shape for name, p in modules.named_parameters()})
    whole = dict(model.named_parameters())
    for name, shape in (item for on_worker in shapes for item in on_worker.items()):
        assert shape[0] == len(whole[name]) // (2 if ".experts." in name else 1)


class Mlps(sw.Experts):
    def __init__(self, count=4, width=6):
        super().__init__(count)
        self.up, self.down = (nn.Parameter(torch.randn(count, width, width) / 2) for _ in range(2))
        self.bias = nn.Parameter(torch.randn(count, width))

    def compute(self, tokens, counts):
        parts = zip(tokens.split(counts.tolist()), self.up, self.bias, self.down, strict=True)
        return torch.cat([(part @ up + bias).tanh() @ down for part, up, bias, down in parts])


class Mixture(nn.Module):
    """A block with a shared expert and a count of each expert's tokens. Only the first `reachable` experts get any."""

    def __init__(self, count=4, reachable=4, experts=None):
        super().__init__()
        self.router, self.shared, self.experts = nn.Linear(6, reachable), nn.Linear(6, 6), experts or Mlps(count)
        self.register_buffer("load", torch.zeros(count, dtype=torch.long))

    def forward(self, x):
        weights, index = self.router(x).softmax(-1).topk(2)
        self.load += torch.bincount(index.flatten(), minlength=len(self.load))
        return self.shared(x) + self.experts(x, index, weights)


def mixtures(count=4, **settings):
    return nn.Sequential(*(Mixture(**settings) for _ in range(count)))


def own_layers_train(make, **options):
    """Take clipped steps with momentum, on batches that leave some replicas without rows."""

    def optimizer(parameters):
        return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)

    model = nn.Sequential(Mixture(), Mixture(reachable=2), Mixture(), Mixture(reachable=3))
    plain = copy.deepcopy(model)
    updater = optimizer(plain.parameters())
    with make(model, optimizer=optimizer, clip_norm=0.5, microbatches=2, **options) as pipe:
        for count in (9, 1, 5):
            x, y = rows(count)
            F.mse_loss(plain(x), y).backward()
            pipe.forward_backward(x, target=y)
            torch.testing.assert_close(pipe.gradients(), {name: p.grad for name, p in plain.named_parameters()})
            norm = nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
            assert pipe.optimizer_step().grad_norm == pytest.approx(norm.item(), rel=1e-9)
            updater.step()
            updater.zero_grad()
        torch.testing.assert_close(pipe.state_dict(), plain.state_dict())
        torch.testing.assert_close(pipe(x), plain(x))


class Fragile(Mlps):
    """Fails on a token that is marked, in the forward or in the backward."""

    def compute(self, tokens, counts):
        def fail(_):
            raise ValueError("the expert's backward is broken")

        if (tokens == 101).any():
            raise ValueError("the expert's forward is broken")
        results = super().compute(tokens, counts)
        if (tokens == 102).any():
            results.register_hook(fail)
        return results


class FailingMixture(Mixture):
    def forward(self, x):
        if (x == 103).any():
            raise ValueError("the router is broken")
        return super().forward(x)


def failures_are_named(make):
    """With one row, the failing experts may be those of a replica that only serves."""
    model = nn.Sequential(FailingMixture(experts=Fragile()), *mixtures(3))
    with make(model, "zb_v", replicas=2, expert_parallel=2, microbatches=2) as pipe:
        x, y = rows()
        assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)
        for mark, message in (101, "expert's forward"), (102, "expert's backward"), (103, "router"):
            for row, count in (0, 8), (7, 8), (0, 1):
                marked = x[:count].clone()
                marked[row, row % 6] = mark
                with pytest.raises(sw.RankError, match=f"the {message} is broken"):
                    pipe.forward_backward(marked, target=y[:count])
            assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)
