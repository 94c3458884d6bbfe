"""Which modules are in train mode while a pipeline trains."""

import copy

import peft
import pytest
import torch
import torch.nn.functional as F
from oracle import as_graph, assert_matches, dense, mlp, pipeline, plain, rows
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

import stagewise as sw


def gpt(dropout):
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"vocab_size": 32, "n_embd": 16, "n_head": 2, "n_layer": 2, "initializer_range": 0.2}
    return GPT2LMHeadModel(GPT2Config(**sizes, **rates, use_cache=False, bos_token_id=0, eos_token_id=0))


class Distillation(nn.Module):
    def __init__(self, teacher, student):
        super().__init__()
        self.teacher, self.student = teacher, student

    def forward(self, ids):
        with torch.no_grad():
            wanted = self.teacher(ids).logits
        return F.kl_div(self.student(ids).logits.log_softmax(-1), wanted.softmax(-1), reduction="batchmean")


def modes_in(pipe):
    by_rank = pipe.on_ranks(lambda modules, _: {name: part.training for name, part in modules.named_modules() if name})
    return {name: mode for modes in by_rank for name, mode in modes.items()}


@pytest.mark.parametrize("launch", ["inline", "local"])
def test_a_frozen_teacher_stays_in_eval_mode(launch):
    model, ids = Distillation(gpt(0.1).requires_grad_(False).eval(), gpt(0.0)), torch.randint(32, (8, 5))
    with pipeline(model, loss_fn=None, launch=launch) as pipe:
        assert_matches(pipe, model, model(ids), ids)
        pipe.eval_step(ids)
        assert_matches(pipe, model, model(ids), ids)
        pipe.verify(ids)


@pytest.mark.parametrize(
    "form",
    [list, plain, as_graph, lambda layers: [sw.Lazy(lambda layer=layer: copy.deepcopy(layer)) for layer in layers]],
)
def test_layers_in_eval_mode_stay_so_after_evaluation(form):
    layers, (x, y) = [dense(), nn.BatchNorm1d(6).eval(), nn.Sequential(dense(), nn.Dropout().eval()), dense()], rows()
    model = plain(copy.deepcopy(layers))
    with pipeline(form(layers)) as pipe:
        pipe.load_state_dict(model.state_dict())
        pipe(x)
        assert not any(modes_in(pipe).values())
        assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)
        assert {name for name, training in modes_in(pipe).items() if not training} == {"1", "2.1"}


def test_a_module_in_train_mode_within_one_in_eval_mode():
    block, (x, y) = nn.Sequential(dense(), nn.Dropout()).eval(), rows()
    block[1].train()
    with pipeline([block, dense()]) as pipe:
        pipe.eval_step(x, target=y), pipe.forward_backward(x, target=y)
        assert [modes_in(pipe)[name] for name in ("0", "0.0", "0.1")] == [False, False, True]


def test_a_root_in_eval_mode_trains_in_train_mode():
    x, y = rows()
    with pipeline(plain([nn.Dropout(), *mlp(2)]).eval()) as pipe:
        pipe.forward_backward(x, target=y)
        assert all(modes_in(pipe).values())


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))


@pytest.mark.parametrize("wrap", [lambda model: model, with_lora])
def test_a_pretrained_model_with_trainable_weights_trains_in_train_mode(wrap):
    model = Distillation(gpt(0.1).requires_grad_(False).eval(), wrap(gpt(0.1).eval()))
    with pipeline(model, loss_fn=None) as pipe:
        pipe.forward_backward(torch.randint(32, (4, 5)))
        assert {(name.split(".")[0], mode) for name, mode in modes_in(pipe).items()} == {
            ("teacher", False),
            ("student", True),
        }


def test_eval_mode_within_a_pretrained_model_that_is_in_train_mode_survives_generation():
    model, ids = gpt(0.1), torch.randint(32, (4, 5))
    model.transformer.h[0].eval()
    with pipeline(model, loss_fn=None) as pipe:
        pipe.generate(ids, max_new_tokens=1, pad_token_id=0)
        pipe.forward_backward(input_ids=ids, labels=ids)
        assert [modes_in(pipe)[f"transformer.h.{index}.mlp"] for index in (0, 1)] == [False, True]


def test_a_model_that_is_trained_in_place_follows_later_changes():
    model, (x, y) = plain([dense(), nn.Dropout(), dense()]), rows()
    reference = copy.deepcopy(model).eval()
    with pipeline(model, copy=False) as pipe:
        pipe.forward_backward(x, target=y)
        model[1].eval()
        pipe.eval_step(x, target=y)
        assert_matches(pipe, reference, F.mse_loss(reference(x), y), x, target=y)
        model.train()
        pipe.forward_backward(x, target=y)
        assert model[1].training


def test_a_mode_that_on_ranks_sets_holds_on_every_rank():
    model, (x, y) = plain([*mlp(3), nn.Dropout()]), rows()
    with pipeline(model) as pipe:
        pipe.on_ranks(lambda modules, _: "3" in modules and modules["3"].eval() and None)
        model[3].eval()
        assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)
        pipe.verify(x, target=y)


class Wary(nn.Module):
    def forward(self, x):
        assert not self.training
        return x


def test_make_plan_leaves_eval_mode():
    plan = sw.make_plan([dense(), Wary().eval(), dense()], example=rows(), loss_fn=F.mse_loss, ranks=2, hardware="h100")
    assert len(plan.units) == 3
