"""The commands with `--quantize`, and with folders that are stored quantised."""

import json
import shutil

import peft
import pytest
import torch
import transformers as hf
from commands import metrics, save_model, tokenizer
from quantized_models import loaded
from safetensors.torch import load_file
from test_command import PAIRS, stagewise, train  # noqa: F401

from stagewise.cli.terminal import say

pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.usefixtures("stagewise")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), hidden_size=64, intermediate_size=64, initializer_range=0.2)


@pytest.fixture(scope="module")
def stored(model, tmp_path_factory):
    loaded(model, "nf4").save_pretrained(folder := tmp_path_factory.mktemp("stored"))
    tokenizer().save_pretrained(folder)
    return folder


def whole_batch():
    words = tokenizer()
    words.pad_token = words.eos_token
    batch = words([f"{pair['prompt']}{pair['completion']}</s>" for pair in PAIRS], padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    for row, pair in zip(labels, PAIRS, strict=True):
        row[: len(words(pair["prompt"]).input_ids)] = -100
    return {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask, "labels": labels}


def continued(model):
    ids = model.eval().generate(input_ids=tokenizer()("1 and", return_tensors="pt").input_ids, max_new_tokens=8)
    return tokenizer().decode(ids[0], skip_special_tokens=True)


def test_it_trains_resumes_and_generates(stagewise, train, model, stored, tmp_path, capsys):  # noqa: F811
    settings = ["--lr", 0.01, "--lora-rank", 2]
    assert "parameters in nf4, of which" in train(model, "--quantize", "NF4", "--steps", 2, *settings).out
    tuned = peft.PeftModel.from_pretrained(loaded(model, "nf4"), tmp_path / "out")
    train(model, "--resume", "--steps", 3)
    losses = [entry["loss"] for entry in metrics(tmp_path / "out")]
    assert losses[0] == pytest.approx(loaded(model, "nf4")(**whole_batch()).loss.item(), rel=1e-5)
    assert losses[2] == pytest.approx(tuned(**whole_batch()).loss.item(), rel=1e-5) and losses[2] < losses[0]
    (manifest,) = (tmp_path / "out").glob("checkpoints/*/stagewise.json")
    assert not any("base_layer" in name for name in json.loads(manifest.read_text())["tensors"])

    train(stored, "--steps", 3, *settings, output="second")
    adapters = [load_file(tmp_path / name / "adapter_model.safetensors") for name in ("out", "second")]
    torch.testing.assert_close(*adapters)

    expected = continued(peft.PeftModel.from_pretrained(loaded(model, "nf4"), tmp_path / "out"))
    capsys.readouterr()
    say(expected)  # it escapes control characters
    printed = capsys.readouterr().out
    for arguments in (["out", "--quantize", "nf4"], ["second"]):
        outcome = stagewise("generate", arguments[0], "1 and", *arguments[1:], "--max-new-tokens", 8)
        assert outcome.out == printed, outcome.err
    assert expected != continued(peft.PeftModel.from_pretrained(loaded(model), tmp_path / "out"))


def test_the_record_of_a_run_has_the_flag_and_resumes_from_format_2(train, model, tmp_path):  # noqa: F811
    record = tmp_path / "out" / "stagewise-run.json"
    train(model, "--steps", 1, "--lora", "--ranks", 1)
    assert "--quantize was left out and is nf4" in train(model, "--resume", "--quantize", "nf4", status=1).err
    train(model, "--overwrite", "--steps", 1, "--quantize", "nf4", "--ranks", 1, "--precision", "bf16")
    recipe = dict(list(json.loads(record.read_text())["recipe"].items())[:14])
    assert list(recipe.items())[-1] == ("quantize", "nf4")
    record.write_text(json.dumps({"format": 2, "recipe": recipe}))
    assert "step 2/2" in train(model, "--resume", "--steps", 2, "--ranks", 1).out
    assert json.loads(record.read_text()) == {"format": 2, "recipe": recipe | {"steps": 2}}


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({}, [], "only an adapter can be trained. Add --lora"),
        ({}, ["--lora", "--tensor-parallel", 2], "neither --tensor-parallel nor"),
        ({"bnb_4bit_quant_type": "fp4"}, ["--quantize", "nf4"], "is stored in fp4, and not in nf4"),
        ({"bnb_4bit_quant_type": "NF4"}, ["--lora"], "is 'NF4', and not nf4 or fp4"),
        ({"quant_method": "gptq"}, ["--lora"], "not by bitsandbytes"),
        ({"bnb_4bit_compute_dtype": 3}, ["--lora"], "Correct its config.json"),
    ],
)
def test_mistakes(train, stored, tmp_path, changes, flags, message):  # noqa: F811
    file = shutil.copytree(stored, tmp_path / "copy") / "config.json"
    config = json.loads(file.read_text())
    config["quantization_config"] |= changes
    file.write_text(json.dumps(config))
    assert message in " ".join(train(file.parent, *flags, status=1).err.split())
    assert not (tmp_path / "out").exists()


def test_plan_counts_four_bits(stagewise, tmp_path):  # noqa: F811
    """The layers take 2.3 GiB in bfloat16."""
    sizes = {"hidden_size": 8192, "intermediate_size": 14336, "num_attention_heads": 64, "num_hidden_layers": 2}
    hf.LlamaConfig(vocab_size=256, dtype="bfloat16", **sizes).save_pretrained(tmp_path / "large")
    flags = ["--lora", "--max-length", 16, "--memory-limit", "2GiB", "--ranks", 1, "--schedule", "1f1b"]
    assert "No plan fits" in stagewise("plan", "large", *flags).err
    assert "It fits on 1 x" in stagewise("plan", "large", *flags, "--quantize", "nf4").out
