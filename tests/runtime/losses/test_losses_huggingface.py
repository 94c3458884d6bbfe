"""Test the losses that people use with transformers' models, written as they would be without a pipeline."""

import copy

import pytest
import torch
import torch.nn.functional as F
from grids import assert_near, gradients_match, llama
from oracle import gradients_of, pipeline

import stagewise as sw

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:The batch runs as one")


def follows(pipe, model, loss_fn, ids, target):
    loss = loss_fn(model(ids), target)
    pipe.zero_grad()
    assert pipe.forward_backward(ids, target=target).loss == pytest.approx(loss.item(), rel=1e-5)
    assert_near(pipe.gradients(), gradients_of(model, loss))


def log_probabilities(output, ids):
    return output.logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]


def grpo(output, target):
    chosen = log_probabilities(output, target["ids"])
    per_token = -(chosen - chosen.detach()).exp() * target["advantage"][:, None]
    return (per_token * target["mask"]).sum() / target["mask"].sum()


def grpo_batch():
    ids = torch.randint(12, (8, 9))
    return ids, {"ids": ids, "advantage": torch.randn(8), "mask": torch.ones(8, 8).tril()}


@pytest.mark.parametrize("launch", ["inline", "local"])
def test_dpo_from_a_model_that_equals_its_reference(launch):
    def dpo(output, target):
        chosen, rejected = (log_probabilities(output, target["ids"]).sum(1) - target["reference"]).chunk(2)
        return -F.logsigmoid(0.1 * (chosen - rejected)).mean()

    model, ids = llama(), torch.randint(12, (8, 6))
    target = {"ids": ids, "reference": log_probabilities(model(ids), ids).sum(1).detach()}
    with pipeline(model, "auto", loss_fn=dpo, launch=launch) as pipe:
        follows(pipe, model, dpo, ids, target)
        assert pipe.plan.microbatches == 8 and pipe.verify(ids, target=target).reference == "the whole batch"


def test_grpo_costs_no_extra_forward():
    model = llama()
    with pipeline(model, loss_fn=grpo) as pipe:
        follows(pipe, model, grpo, *grpo_batch())
        assert not pipe.plan.remarks


@pytest.mark.parametrize("use_cache", [True, False])
def test_verify_sees_a_wrong_weighting_whether_or_not_there_is_a_cache(use_cache):
    ids, target = grpo_batch()
    with pipeline(llama(use_cache=use_cache), loss_fn=grpo, loss_weight=lambda _: 1) as pipe:
        with pytest.raises(sw.PipelineError, match="differs from the unsplit model"):
            pipe.verify(ids, target=target)


@pytest.mark.parametrize("count", [72, torch.tensor(72)])
def test_num_items_in_batch(count):
    model, ids = llama(), torch.randint(12, (8, 10))
    with pipeline(model, loss_fn=None) as pipe:
        for batch in ({"num_items_in_batch": count}, {}):
            pipe.zero_grad()
            gradients_match(pipe, model, input_ids=ids, labels=ids, **batch)
            assert not pipe.plan.remarks


@pytest.mark.parametrize("masked", [False, True])
def test_a_routers_balance_loss(masked):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    config = transformers.MixtralConfig(**sizes, **heads, output_router_logits=True, router_aux_loss_coef=0.5)
    model, ids = transformers.MixtralForCausalLM(config).float(), torch.randint(32, (8, 8))
    mask = {"attention_mask": torch.ones(8, 8).tril().long()} if masked else {}
    with pipeline(model, loss_fn=None) as pipe:
        gradients_match(pipe, model, input_ids=ids, labels=ids, **mask)
        assert pipe.plan.microbatches == 8


@pytest.mark.parametrize("schedule", ["gpipe", "zb_v"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_clips_own_loss_and_its_logit_scale(schedule, checkpointing):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = sizes | {"vocab_size": 50, "eos_token_id": 2, "bos_token_id": 1}
    config = transformers.CLIPConfig(text_config=text, vision_config=sizes | {"image_size": 16, "patch_size": 8})
    model = transformers.CLIPModel(config).float()
    reference = copy.deepcopy(model)
    if checkpointing:
        model.gradient_checkpointing_enable()
    with pipeline(model, schedule, loss_fn=None) as pipe:
        for rows in (8, 11):
            batch = {"input_ids": torch.randint(3, 50, (rows, 6)), "pixel_values": torch.randn(rows, 3, 16, 16).float()}
            pipe.zero_grad()
            gradients_match(pipe, reference, **batch, return_loss=True)
        assert pipe.gradients()["logit_scale"] != 0 and pipe.plan.microbatches == 8
        torch.testing.assert_close(pipe(**batch).logits_per_text, reference(**batch).logits_per_text)
        torch.testing.assert_close(pipe.forward(**batch).output.logits_per_text, reference(**batch).logits_per_text)
