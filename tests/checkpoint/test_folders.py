"""Folders that transformers or PEFT load give the same model here."""

import functools
import json
import shutil

import peft
import pytest
import torch
import transformers as hf
from commands import TEMPLATE, lines_of, loaded, run_here, save_model, tokenizer
from huggingface_hub.utils import filter_repo_objects
from oracle import assert_same
from safetensors.torch import load_file, save_file

import stagewise as sw
from stagewise.cli import model as cli_model
from stagewise.cli import options
from stagewise.cli.source import Source

IDS = torch.tensor([[5, 257, 9, 30]])


@pytest.fixture(autouse=True)
def _single_precision():
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def stagewise(capsys, monkeypatch):
    monkeypatch.setattr(options, "launch_for", lambda layout: "inline")
    return functools.partial(run_here, capsys)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Let the folder `tmp_path / name` stand for the repository `us/name`, and return the folder of downloads."""

    def download(name, **patterns):
        remote, cached = tmp_path / name.removeprefix("us/"), tmp_path / "cache" / name
        files = [str(file.relative_to(remote)) for file in remote.rglob("*") if file.is_file()]
        for file in filter_repo_objects(files, **patterns):
            (cached / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(remote / file, cached / file)
        return cached

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    return tmp_path / "cache" / "us"


def opened(name):
    """Return a pipeline of the model as the command reads it."""
    source = Source(str(name))
    empty = cli_model.empty_model(source, cli_model.configuration(source), None)
    return sw.Pipeline(empty, weights=source.base.weights(), launch="inline")


def assert_logits(name, model, save_to=None):
    with opened(name) as pipe:
        torch.testing.assert_close(pipe(input_ids=IDS).logits, model.eval()(input_ids=IDS).logits.detach())
        if save_to:
            pipe.save_pretrained(save_to)


def add_tensors(file, tensors):
    save_file(load_file(file) | tensors, file, {"format": "pt"})


def test_an_extra_tensor_is_named_in_a_warning(stagewise, tmp_path):
    add_tensors(save_model(tmp_path) / "model.safetensors", {"v_head.summary.weight": torch.ones(1, 16)})
    with pytest.warns(UserWarning, match=r"no place for .*: v_head.summary.weight") as caught:
        assert_logits(tmp_path, loaded(tmp_path))
    assert [warning.filename for warning in caught if "v_head" in str(warning.message)] == [__file__]
    status, _, err = stagewise("generate", tmp_path, "a", "--max-new-tokens", 1)
    assert status == 0 and err.count("v_head.summary.weight") == 1


def sharded(folder, state, index, names, save):
    places = {key: names[number % len(names)] for number, key in enumerate(state)}
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        save({key: tensor for key, tensor in state.items() if places[key] == name}, folder / name)
    (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": places}))


@pytest.mark.parametrize(
    "form", ["other names", "named in the configuration", "pickle", "old pickle", "pickled shards"]
)
def test_weights_in_other_files(hub, tmp_path, form):
    folder = save_model(tmp_path / "model")
    state = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    if form == "other names":
        sharded(folder, state, "model.safetensors.index.json", ["part[1].safetensors", "b/2.safetensors"], save_file)
    elif form == "named in the configuration":
        save_file(state, folder / "tuned.safetensors")
        save_file({key: torch.zeros_like(tensor) for key, tensor in state.items()}, folder / "model.safetensors")
        settings = json.loads((folder / "config.json").read_text()) | {"transformers_weights": "tuned.safetensors"}
        (folder / "config.json").write_text(json.dumps(settings))
    elif form == "pickled shards":
        sharded(folder, state, "pytorch_model.bin.index.json", ["a.bin", "b.bin"], torch.save)
    else:
        torch.save(state, folder / "pytorch_model.bin", _use_new_zipfile_serialization=form == "pickle")
    (folder / "consolidated.safetensors").write_text("the same weights again, for another runtime")
    assert_logits("us/model", loaded(folder), tmp_path / "again")
    assert_same(loaded(tmp_path / "again").state_dict(), loaded(folder).state_dict(), exact=True)
    assert not (hub / "model" / "consolidated.safetensors").exists()


def test_code_in_pickled_weights_is_not_run(tmp_path):
    class Planted:
        def __reduce__(self):
            return (tmp_path / "run").touch, ()

    (save_model(tmp_path) / "model.safetensors").unlink()
    torch.save({"lm_head.weight": Planted()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(sw.ConfigError, match="cannot be read as a state dict of plain tensors"):
        opened(tmp_path)
    assert not (tmp_path / "run").exists()


def test_additional_chat_templates_are_fetched_and_replaced(hub, stagewise, tmp_path):
    templates = {"default": TEMPLATE, "tool_use": f"tools: {TEMPLATE}"}
    tokenizer(templates).save_pretrained(save_model(tmp_path / "model"))
    save_model(tmp_path / "plain")
    (data := tmp_path / "data.jsonl").write_text(lines_of([{"text": "a b"}]))
    for name, expected in ("us/model", templates), ("us/plain", TEMPLATE):
        assert stagewise("train", name, data, "-o", tmp_path / "out", "--overwrite", "--ranks", 1).status == 0
        assert hf.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == expected


ADAPTERS = {
    "head": {"target_modules": ["lm_head", "q_proj"]},
    "embeddings": {"target_modules": ["embed_tokens"]},
    "both, tied": {"target_modules": ["embed_tokens", "lm_head"]},
    "both, added tokens": {"target_modules": ["embed_tokens", "lm_head"]},
    "whole, added tokens": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "added tokens": {},
    "changed embeddings": {},
    "single tokens": {"trainable_token_indices": [5, 9]},
    "dora": {"use_dora": True},
    "pickle": {},
}


@pytest.mark.filterwarnings("ignore::UserWarning:peft", "error:The model has no place")
@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_is_read_and_saved_again(tmp_path, name):
    def base():
        model = loaded(tmp_path / "base")
        if "added" in name:
            model.resize_token_embeddings(260, mean_resizing=False)
        return model

    save_model(tmp_path / "base", tie_word_embeddings="tied" in name)
    model = peft.get_peft_model(base(), peft.LoraConfig(task_type="CAUSAL_LM", **ADAPTERS[name]))
    for key, parameter in model.named_parameters():
        if parameter.requires_grad or (name == "changed embeddings" and "embed_tokens" in key):
            parameter.data += 0.1 * torch.randn_like(parameter)
    embeddings = name == "changed embeddings" or "auto"
    model.save_pretrained(tmp_path / "adapter", safe_serialization=name != "pickle", save_embedding_layers=embeddings)
    assert_logits(tmp_path / "adapter", model, tmp_path / "again")
    again = peft.PeftModel.from_pretrained(base(), tmp_path / "again")
    torch.testing.assert_close(again(input_ids=IDS).logits, model(input_ids=IDS).logits)


def test_an_adapter_with_more_or_less_than_it_should_have(tmp_path):
    model = peft.get_peft_model(loaded(save_model(tmp_path / "base")), peft.LoraConfig(init_lora_weights=False))
    model.save_pretrained(folder := tmp_path / "adapter")
    saved = load_file(file := folder / "adapter_model.safetensors")
    add_tensors(file, {"v_head.weight": torch.ones(1)})
    with pytest.warns(UserWarning, match=r"no place for .*v_head.weight"):
        assert_logits(folder, model)
    save_file({key: tensor.clone() for key, tensor in list(saved.items())[1:]}, file)
    with pytest.raises(sw.ConfigError, match=r"lacks weights .*q_proj.lora_A"):
        opened(folder)
    peft.LoraConfig(init_lora_weights="pissa", base_model_name_or_path=str(tmp_path / "base")).save_pretrained(folder)
    with pytest.raises(sw.ConfigError, match="Merge it"):
        opened(folder)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("tied", [False, True])
def test_a_new_adapter_on_embeddings_and_head(tmp_path, tied):
    def wrapped(base):
        return peft.get_peft_model(base, peft.LoraConfig(target_modules=["embed_tokens", "lm_head"]))

    config = hf.AutoConfig.from_pretrained(save_model(tmp_path, tie_word_embeddings=tied))
    with torch.device("meta"):
        empty = hf.AutoModelForCausalLM.from_config(config)
    with sw.Pipeline(wrapped(empty), weights=tmp_path, launch="inline") as pipe:
        state, expected = pipe.state_dict(), wrapped(loaded(tmp_path)).state_dict()
    drawn = [(state.pop(key), expected.pop(key)) for key in list(expected) if "lora_A" in key or "embedding_B" in key]
    assert_same(state, expected, exact=True)
    assert len(drawn) == 2 and all(0.7 < ours.std() / theirs.std() < 1.4 for ours, theirs in drawn)
