"""Unmodified architectures of transformers, against the plain model. benchmarks/sweep.py tries all the others."""

import pytest

pytest.importorskip("transformers")

from architectures import Mismatch, build, compare

FAMILIES = {
    "causal": "gpt2 llama gemma2 qwen3 phi3 opt bloom falcon gpt_neox gptj",
    "masked": "bert roberta albert distilbert deberta-v2 modernbert modernvbert",
    "seq2seq": "t5 bart pegasus marian m2m_100",
    "image": "vit swin convnext resnet",
    "speech-seq2seq": "whisper speech_to_text",
    "ctc": "wav2vec2 hubert",
}
EXPERTS = ["mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "gpt_oss"]
STATE_SPACE = ["mamba", "mamba2", "falcon_mamba", "jamba"]
VISION_LANGUAGE = [
    ("llava", "image-text"),
    ("paligemma", "image-text"),
    ("gemma3", "image-text"),
    ("qwen2_vl", "image-text"),
    ("glm4v", "image-text"),
    ("clip", "base"),
]


@pytest.mark.parametrize(("name", "head"), [(name, head) for head, names in FAMILIES.items() for name in names.split()])
def test_architecture(name, head):
    case = build(name, head)
    assert case.batch_norm == (name == "resnet")
    compare(case)


@pytest.mark.parametrize("name", EXPERTS)
def test_mixture_of_experts_with_router_loss(name):
    case = build(name, "causal")
    assert case.model(**case.batches[0]).aux_loss > 0, "the balance loss is off"
    compare(case)


@pytest.mark.parametrize("name", STATE_SPACE)
def test_state_space(name):
    compare(build(name, "causal"))


@pytest.mark.parametrize(("name", "head"), VISION_LANGUAGE)
def test_vision_language(name, head):
    case = build(name, head)
    assert {"input_ids", "pixel_values"} <= case.batches[0].keys(), case.passed_over
    compare(case)


@pytest.mark.parametrize(("name", "head"), [("llama", "causal"), ("mixtral", "causal"), ("t5", "seq2seq")])
def test_in_processes_with_split_backward_and_recomputation(name, head):
    compare(build(name, head), launch="local", schedule="zb_v", recompute="always", ranks=2)


def test_the_comparison_notices_microbatches_weighted_by_rows():
    with pytest.raises(Mismatch, match="the loss"):
        compare(build("llama"), loss_weight=len)


def test_the_comparison_notices_a_gradient_that_is_slightly_off_or_extra():
    case = build("llama")
    gradients, name = case.expected[1].gradients, "model.layers.1.self_attn.q_proj.weight"
    gradients[name] *= 1.001
    with pytest.raises(Mismatch, match=f"batch 1, the gradient of {name}"):
        compare(case)
    del gradients[name]
    with pytest.raises(Mismatch, match="extra"):
        compare(case)
