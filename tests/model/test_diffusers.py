"""diffusers: training, loading and saving, with adapters and without."""

import copy
import functools
import json
import runpy
import sys

import accelerate
import diffusers
import peft
import pytest
import torch
from diffusers.loaders.lora_base import LORA_WEIGHT_NAME_SAFE
from diffusion_models import MODELS, flux, flux_batch, held_weights, lora, loss_fn, unet
from oracle import assert_matches, assert_same, pipeline, sgd
from processes import TESTS
from safetensors.torch import load_file, save_file

import stagewise as sw
from stagewise.runtime.surveying.remote_weights import RemoteWeights
from stagewise.utils.weight_files import StoredTensors

pytestmark = pytest.mark.filterwarnings("error:The model has no place", "error:save_pretrained writes only")
piped = functools.partial(pipeline, loss_fn=loss_fn, microbatches=2)
SINGLE = "diffusion_pytorch_model.safetensors"


def on_meta(model, context=lambda: torch.device("meta")):
    with context():
        return type(model).from_config(model.config)


def loaded(model, folder):
    """The library's own reading of the folder, which must fit exactly."""
    result, report = type(model).from_pretrained(folder, torch_dtype=model.dtype, output_loading_info=True)
    assert not any(report.values())
    return result


def assert_loads(model, path):
    with piped(on_meta(model), weights=path) as pipe:
        assert_same(pipe.state_dict(), model.state_dict(), exact=True)


def assert_trains_as(pipe, model, inputs, target):
    assert_matches(pipe, model, loss_fn(model(**inputs), target), **inputs, target=target)


def assert_same_output(first, second, inputs):
    torch.testing.assert_close(first(**inputs).sample, second(**inputs).sample, rtol=1e-9, atol=1e-12)


def with_lora_by_a_pipeline(model, folder):
    if isinstance(model, diffusers.UNet2DConditionModel):
        absent = dict.fromkeys(["vae", "text_encoder", "tokenizer", "scheduler", "safety_checker", "feature_extractor"])
        whole = diffusers.StableDiffusionPipeline(unet=model, requires_safety_checker=False, **absent)
    else:
        absent = dict.fromkeys(["vae", "text_encoder", "tokenizer", "scheduler", "text_encoder_2", "tokenizer_2"])
        whole = diffusers.FluxPipeline(transformer=model, **absent)
    whole.load_lora_weights(str(folder), weight_name=LORA_WEIGHT_NAME_SAFE)  # older releases need it offline
    return model


def with_lora_by_itself(model, folder):
    prefix = {"prefix": "unet"} if isinstance(model, diffusers.UNet2DConditionModel) else {}
    model.load_lora_adapter(str(folder), weight_name=LORA_WEIGHT_NAME_SAFE, **prefix)
    return model


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("adapter", "checkpointing", "schedule", "ranks"),
    [(False, False, "zb_v", 2), (False, True, "1f1b", 3), (True, False, "1f1b", 3), (True, True, "zb_v", 2)],
)
def test_the_loss_and_every_gradient(name, adapter, checkpointing, schedule, ranks):
    build, batch = MODELS[name]
    model = build()
    if adapter:
        model.add_adapter(lora(init_lora_weights=False))
    if checkpointing:
        model.enable_gradient_checkpointing()
    with piped(model, schedule, ranks) as pipe:
        assert_trains_as(pipe, model, *batch())


def test_as_many_rows_as_positions():
    model, (inputs, target) = flux(), flux_batch(rows=4, patches=4, words=4)
    whole = {key: sw.Whole(inputs[key]) for key in ("img_ids", "txt_ids")}
    with piped(model) as pipe:
        assert_matches(pipe, model, loss_fn(model(**inputs), target), **inputs | whole, target=target)


@pytest.mark.timeout(180)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("adapter", [False, True])
def test_from_a_folder_to_a_folder_in_processes(tmp_path, name, adapter):
    build, batch = MODELS[name]
    base, (inputs, target) = build(), batch()
    base.save_pretrained(tmp_path / "base", max_shard_size="50KB")
    model, empty = copy.deepcopy(base), on_meta(base)
    if adapter:
        model.add_adapter(lora())
        empty.add_adapter(lora())
    if adapter == (name == "flux"):
        empty.enable_gradient_checkpointing()
    with piped(empty, weights=tmp_path / "base", optimizer=sgd, launch="local") as pipe:
        assert_same_output(pipe, base, inputs)
        pipe.train_step(**inputs, target=target)
        pipe.copy_to(model)
        assert_trains_as(pipe, model, inputs, target)
        pipe.save_pretrained(tuned := tmp_path / "tuned")
        first, second = pipe.on_ranks(held_weights)
    assert all(weight.is_meta for weight in empty.parameters())
    assert first and second and sorted(first + second) == sorted(model.state_dict())
    assert not torch.allclose(model(**inputs).sample, base(**inputs).sample)
    if adapter:
        assert_same_output(with_lora_by_a_pipeline(copy.deepcopy(base), tuned), model, inputs)
        assert_same_output(with_lora_by_itself(base, tuned), model, inputs)
    else:
        assert_same(loaded(model, tuned).state_dict(), model.state_dict(), exact=True)
        assert [set(load_file(file)) for file in sorted(tuned.glob("*.safetensors"))] == [set(first), set(second)]


def test_each_weight_is_read_once_and_only_the_adapter_is_collected(tmp_path, monkeypatch):
    (base := flux()).save_pretrained(tmp_path)
    (empty := on_meta(base)).add_adapter(lora())
    keys, names, read, take = [], [], StoredTensors.read, RemoteWeights.take
    monkeypatch.setattr(StoredTensors, "read", lambda self, key: (keys.append(key), read(self, key))[1])
    monkeypatch.setattr(RemoteWeights, "take", lambda self, name: (names.append(name), take(self, name))[1])
    with piped(empty, ranks=3, weights=tmp_path) as pipe:
        pipe.save_pretrained(tmp_path / "tuned")
    assert sorted(keys) == sorted(base.state_dict())
    assert set(names) == {name for name in empty.state_dict() if "lora_" in name}


@pytest.mark.parametrize(
    "settings",
    [
        {"safe_serialization": False},
        {"safe_serialization": False, "max_shard_size": "50KB"},
        {"variant": "fp16"},
        {"variant": "fp16", "max_shard_size": "50KB"},
        {"variant": "fp16", "safe_serialization": False},
    ],
    ids=str,
)
def test_the_files_that_diffusers_writes(tmp_path, settings):
    (model := flux()).save_pretrained(tmp_path, **settings)
    save_file({"other": torch.ones(1)}, tmp_path / "pytorch_lora_weights.safetensors")
    assert_loads(model, tmp_path)


def test_among_several_files_the_one_that_diffusers_reads(tmp_path):
    flux().save_pretrained(tmp_path, variant="non_ema")
    (half := flux()).save_pretrained(tmp_path, variant="fp16", max_shard_size="50KB")
    with pytest.raises(sw.ConfigError, match=r"several .*: \S+index.fp16.json, \S+non_ema.safetensors. Give the path"):
        assert_loads(half, tmp_path)
    assert_loads(half, tmp_path / f"{SINGLE}.index.fp16.json")
    (model := flux()).save_pretrained(tmp_path, max_shard_size="50KB")
    save_file(flux().state_dict(), tmp_path / SINGLE)
    assert_same(loaded(model, tmp_path).state_dict(), model.state_dict(), exact=True)
    assert_loads(model, tmp_path)


def test_the_folder_of_a_whole_pipeline(tmp_path):
    (model := unet()).save_pretrained(tmp_path / "unet")
    model.save_config(tmp_path / "vae")
    diffusers.DDPMScheduler().save_pretrained(tmp_path / "scheduler")
    (tmp_path / "model_index.json").write_text("{}")
    save_file({"all": torch.ones(1)}, tmp_path / "all_in_one.safetensors")
    with pytest.raises(sw.ConfigError, match=r"whole diffusion pipeline.*It has: unet, vae\.$"):
        assert_loads(model, tmp_path)


def test_the_old_names_of_attention_under_an_adapter(tmp_path):
    model = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2)
    state, inputs = model.state_dict(), {"sample": torch.randn(4, 3, 8, 8)}
    for new, old in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
        state = {key.replace(new, old): tensor for key, tensor in state.items()}
    assert state.keys() != model.state_dict().keys()
    save_file(state, tmp_path / SINGLE)
    assert_loads(model, tmp_path)
    with piped(peft.get_peft_model(on_meta(model), lora()), weights=tmp_path) as pipe:
        assert_same_output(pipe, model, inputs)


def wan(kind=diffusers.WanTransformer3DModel, **settings):
    """Its rotary tables are buffers that are not saved."""
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 8, "freq_dim": 8, "ffn_dim": 8}
    return kind(in_channels=4, out_channels=4, num_layers=2, **sizes | {"rope_max_seq_len": 8} | settings)


@pytest.mark.parametrize("context", [lambda: torch.device("meta"), accelerate.init_empty_weights], ids=["all", "some"])
def test_buffers_that_are_not_saved(tmp_path, context):
    torch.set_default_dtype(torch.float32)  # Wan computes its norms in float32
    (model := wan()).save_pretrained(tmp_path)
    inputs = {"hidden_states": torch.randn(2, 4, 2, 4, 4), "encoder_hidden_states": torch.randn(2, 5, 8)}
    inputs["timestep"] = torch.tensor([3, 500])
    (empty := on_meta(model, context)).add_adapter(lora())
    generator = torch.get_rng_state()
    with piped(empty, weights=tmp_path, microbatches=1, seed=0) as pipe:
        assert torch.equal(torch.get_rng_state(), generator)
        torch.testing.assert_close(pipe(**inputs).sample, model(**inputs).sample)


def test_rebuilding_buffers_makes_no_weights(tmp_path):
    devices = []

    class Watched(diffusers.WanTransformer3DModel):
        @classmethod
        def from_config(cls, config):
            model = wan(cls)
            devices.extend(weight.device.type for weight in model.parameters())
            return model

    (model := wan(Watched)).save_pretrained(tmp_path)
    with torch.device("meta"):
        empty = wan(Watched)
    with piped(empty, weights=tmp_path) as pipe:
        assert_same(pipe.state_dict(), model.state_dict(), exact=True)
    assert set(devices) == {"meta"} and not torch.nn.Linear(1, 1).weight.is_meta


@pytest.mark.parametrize("fault", ["fails", "ignores the configuration"])
def test_buffers_that_a_constructor_cannot_rebuild(tmp_path, fault):
    class Odd(diffusers.WanTransformer3DModel):
        @classmethod
        def from_config(cls, config):
            if fault == "fails":
                raise TypeError("It needs another argument.")
            return wan(cls, eps=0.1)

    wan().save_pretrained(tmp_path)
    with torch.device("meta"):
        empty = wan(Odd)
    with pytest.raises(sw.ConfigError, match=r"unknown: rope.freqs_cos, rope.freqs_sin.*init_empty_weights"):
        piped(empty, weights=tmp_path)


def test_tensors_that_the_model_has_no_place_for(tmp_path):
    model = wan()
    save_file(model.state_dict() | {"norm_added_q.weight": torch.ones(1), "head": torch.ones(1)}, tmp_path / SINGLE)
    with pytest.warns(UserWarning, match=r"no place for .*: head\.$"):
        assert_loads(model, tmp_path)


def test_saving_replaces_an_earlier_model_or_leaves_it_whole(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    earlier, model = flux(), flux()
    model.transformer_blocks[1].attn.to_q.weight = model.transformer_blocks[0].attn.to_k.weight
    earlier.save_pretrained(tmp_path, max_shard_size="50KB")
    save_file(earlier.state_dict(), tmp_path / SINGLE)
    (tmp_path / "notes.txt").write_text("mine")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with piped(model, replicas=2) as pipe:
        with monkeypatch.context() as patch, pytest.raises(sw.ConfigError, match="No space left"):
            patch.setattr(type(model), "save_config", full_disk)
            pipe.save_pretrained(tmp_path)
        assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
        pipe.save_pretrained(tmp_path)
        assert_trains_as(pipe, model, *flux_batch(rows=8))
    shards = json.loads((tmp_path / f"{SINGLE}.index.json").read_text())["weight_map"].values()
    assert {file.name for file in tmp_path.iterdir()} == {*shards, f"{SINGLE}.index.json", "config.json", "notes.txt"}
    assert_same(loaded(model, tmp_path).state_dict(), model.state_dict(), exact=True)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "settings",
    [{"rank_pattern": {"to_q": 4}, "alpha_pattern": {"to_v": 1}, "use_rslora": True}, {"use_dora": True}],
    ids=["patterns", "dora"],
)
def test_the_settings_of_an_adapter_are_saved(tmp_path, name, settings):
    build, batch = MODELS[name]
    model = copy.deepcopy(base := build())
    model.add_adapter(lora(init_lora_weights=False), "inactive")
    model.add_adapter(lora(init_lora_weights=False, **settings), "mine")
    with piped(model) as pipe:
        pipe.save_pretrained(tmp_path)
    assert_same_output(with_lora_by_a_pipeline(copy.deepcopy(base), tmp_path), model, batch()[0])
    assert_same_output(with_lora_by_itself(base, tmp_path), model, batch()[0])


def test_a_peft_wrapper_with_convolutions(tmp_path):
    (base := unet()).save_pretrained(tmp_path)
    inputs, target = MODELS["unet"][1]()
    empty = peft.get_peft_model(on_meta(base), lora(target_modules=["to_q", "conv1"], init_lora_weights="gaussian"))
    with piped(empty, weights=tmp_path, optimizer=sgd) as pipe:
        assert_same_output(pipe, base, inputs)
        pipe.train_step(**inputs, target=target)
        pipe.save_pretrained(tmp_path / "tuned")
        model = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "tuned", is_trainable=True)
        assert_trains_as(pipe, model, inputs, target)
    assert not torch.allclose(model(**inputs).sample, base(**inputs).sample)


def test_a_merged_adapter_is_saved_with_the_model(tmp_path):
    model = peft.get_peft_model(flux(), lora(init_lora_weights=False)).merge_and_unload()
    model.peft_config = {"default": lora()}  # as some releases of PEFT leave it
    with piped(model) as pipe:
        pipe.save_pretrained(tmp_path)
    assert_same(loaded(model, tmp_path).state_dict(), model.state_dict(), exact=True)


def test_what_an_adapters_file_cannot_hold(tmp_path):
    def save(model):
        with piped(model) as pipe:
            pipe.save_pretrained(tmp_path)

    (model := flux()).add_adapter(peft.LoHaConfig(target_modules=["to_q"]))
    with pytest.raises(sw.ConfigError, match=r"not for a LoHaConfig.*state_dict"):
        save(model)
    (model := flux()).add_adapter(lora(), "first")
    model.add_adapter(lora(), "second")
    model.set_adapter(["first", "second"])
    with pytest.raises(sw.ConfigError, match=r"2 of the model's are active. It has: first, second"):
        save(model)
    assert not list(tmp_path.iterdir())
    model.set_adapter("first")
    model.x_embedder.bias.requires_grad_()
    with pytest.warns(UserWarning, match=r"leaves out these trained weights: x_embedder.bias\. Keep"):
        save(model)


def test_the_example(tmp_path, monkeypatch, capsys):
    torch.set_default_dtype(torch.float32)
    monkeypatch.setattr(sw, "Pipeline", functools.partial(sw.Pipeline, launch="inline"))
    monkeypatch.setattr(sys, "argv", ["diffusion", str(tmp_path)])
    runpy.run_path(str(TESTS.parent / "examples" / "diffusion.py"), run_name="__main__")
    losses = [float(line.split()[1]) for line in capsys.readouterr().out.splitlines() if line.startswith("loss ")]
    assert losses[-1] < 0.8 * losses[0]
    model = with_lora_by_a_pipeline(diffusers.FluxTransformer2DModel.from_pretrained(tmp_path / "base"), tmp_path)
    assert model.proj_out.lora_B["default_0"].weight.any()
