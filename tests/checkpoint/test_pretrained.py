"""Real checkpoints, read into a model on the meta device; one of them by worker processes."""

import pytest
import torch
import transformers as hf
from huggingface_hub import snapshot_download
from oracle import assert_same

import stagewise as sw

pytestmark = [pytest.mark.download, pytest.mark.timeout(600)]


def text(length):
    ids, mask = torch.randint(100, 9000, (4, length)), torch.arange(length) < torch.tensor([[length], [3], [5], [4]])
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def images(length):
    return {"pixel_values": torch.randn(4, 3, 8 * length, 8 * length), "labels": torch.randint(1000, (4,))}


@pytest.mark.parametrize(
    ("name", "kind", "batch", "settings", "parts"),
    [
        (
            "distilbert/distilgpt2",
            hf.AutoModelForCausalLM,
            text,
            {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
            1,
        ),
        ("google-t5/t5-small", hf.AutoModelForSeq2SeqLM, text, {"dropout_rate": 0.0}, 1),
        ("microsoft/resnet-50", hf.AutoModelForImageClassification, images, {}, 2),  # batch norm sees microbatches
    ],
    ids=["distilgpt2", "t5-small", "resnet-50"],
)
def test_it_follows_the_plain_model_and_loads_again(tmp_path, name, kind, batch, settings, parts):
    def sgd(parameters):
        return torch.optim.SGD(parameters, lr=1e-4)

    torch.set_default_dtype(torch.float32)
    folder = snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    model = kind.from_pretrained(folder, **settings).train()
    with torch.device("meta"):
        empty = kind.from_config(model.config)
    optimizer = sgd(model.parameters())
    options = {"split": "parameters", "schedule": "1f1b", "launch": "local" if "t5" in name else "inline"}
    with sw.Pipeline(empty, weights=folder, microbatches=2, optimizer=sgd, device="cpu", **options) as pipe:
        for length in (6, 7, 6):
            inputs = batch(length)
            loss = sum(
                model(**{key: value.chunk(parts)[i] for key, value in inputs.items()}).loss for i in range(parts)
            )
            (loss / parts).backward(), optimizer.step(), optimizer.zero_grad()
            assert pipe.train_step(**inputs).loss == pytest.approx(loss.item() / parts, rel=1e-4)
        pipe.save_pretrained(tmp_path)
        loaded = kind.from_pretrained(tmp_path)
        assert_same(pipe.state_dict(), loaded.state_dict(), exact=True)
        assert pipe.eval_step(**inputs) == pytest.approx(loaded(**inputs).loss.item(), rel=1e-4)
