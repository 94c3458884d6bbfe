"""If a new transformers, diffusers, PEFT or Ray changes one of the private names, the test of that name says so."""

import copy
import inspect
import pkgutil

import diffusers
import peft
import pytest
import torch
import transformers as hf
from oracle import mlp, pipeline
from safetensors.torch import load_file

import stagewise as sw
from stagewise import private
from stagewise.private.diffusers import current_keys, ignored_on_load

SIZES = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def llama(**settings):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, **settings))


def test_register_outputs():
    model, ids = llama(attn_implementation="eager").model, torch.ones(1, 2, dtype=torch.long)
    model._can_record_outputs = {"attentions": type(model.layers[0].self_attn)}  # and no longer hidden states
    private.transformers.register_outputs(model)
    output = model(ids, output_attentions=True, output_hidden_states=True)
    assert len(output.attentions) == 1 and output.hidden_states is None


def test_mark_uninitialized():
    model = llama()
    (table := model.model.rotary_emb.inv_freq).zero_()
    model.initialize_weights()
    assert not table.any()
    for module in model.modules():
        private.transformers.mark_uninitialized(module)
    model.initialize_weights()
    assert table.all()


def test_ignored_on_load():
    model = hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=20, d_model=8, d_kv=2, d_ff=8, num_layers=1))
    assert any("relative_attention_bias" in pattern for pattern in private.transformers.ignored_on_load(model))


def test_tied_keys():
    tied = private.transformers.tied_keys(llama(tie_word_embeddings=True))
    assert tied == {"lm_head.weight": "model.embed_tokens.weight"}


def test_tensor_parallel_plan():
    assert private.transformers.tensor_parallel_plan(llama())["model.layers.*.mlp.up_proj"] == "colwise"


def test_has_eager_attention():
    assert private.transformers.has_eager_attention(llama(attn_implementation="eager"))
    assert not private.transformers.has_eager_attention(llama(attn_implementation="sdpa"))


def test_takes_standard_cache():
    assert private.transformers.takes_standard_cache(llama())
    assert not private.transformers.takes_standard_cache(hf.RwkvForCausalLM)


def test_forget_static_cache():
    model = llama()
    model.generate(torch.ones(1, 2, dtype=torch.long), max_new_tokens=2, cache_implementation="static")
    private.transformers.forget_static_cache(model)
    assert not any(isinstance(value, hf.Cache) for value in vars(model).values())
    model._cache = "the user's"
    private.transformers.forget_static_cache(model)
    assert model._cache == "the user's"


def test_loop_condition():
    model, answers = llama(pad_token_id=0), iter([True, True, True, False])
    setattr(model, private.transformers.LOOP_CONDITION, lambda *_, **__: next(answers))
    settings = {"eos_token_id": list(range(20)), "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(torch.ones(1, 2, dtype=torch.long), max_new_tokens=9, **settings)
    assert len(output.logits) == 3 and output.sequences[0, 3:].tolist() == [0, 0]


def test_generation_settings():
    model = llama()
    root = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    root.generation_config = hf.GenerationConfig(num_beams=3, max_new_tokens=2)
    settings, others = private.transformers.generation_settings(root, model, {"max_new_tokens": 4, "pixel_values": 1})
    assert (settings.num_beams, settings.max_new_tokens, others) == (3, 4, {"pixel_values": 1})
    assert model.generation_config.num_beams is None


def test_default_generation_settings():
    assert private.transformers.default_generation_settings(hf.GenerationConfig())["num_assistant_tokens"] == 20


def test_conversions(tmp_path):
    model = hf.MixtralForCausalLM(hf.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=2))
    model.save_pretrained(tmp_path)
    stored, state, converted = load_file(tmp_path / "model.safetensors"), model.state_dict(), {}
    assert stored.keys() != state.keys()
    for conversion in private.transformers.conversions(model, stored, state):
        converted |= conversion.convert(stored.__getitem__)
    torch.testing.assert_close(converted, dict(state), rtol=0, atol=0)


def test_the_names_within_pefts_wrappers():
    base = llama()
    settings = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"], trainable_token_indices=[1])
    model = peft.get_peft_model(copy.deepcopy(base), settings).get_base_model()
    names = list(model.state_dict())
    originals = {private.peft.unwrapped_name(name) for name in names if name.endswith("weight") and "lora_" not in name}
    assert originals == set(base.state_dict())
    assert list(filter(private.peft.is_copy, names)) == ["lm_head.modules_to_save.default.weight"]
    assert sum(private.peft.is_for_unmerging(name) for name, _ in model.named_buffers()) == 1


def test_adapter_layers():
    model = llama()
    assert not private.peft.adapter_layers(model)
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]), "mine")
    assert private.peft.adapter_layers(model) == [model.model.layers[0].self_attn.q_proj]
    assert private.peft.adapter_layers(model)[0].active_adapters == ["mine"]


def test_lora_matrices_and_reset_lora():
    model = peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj", "embed_tokens"]))
    filled = []
    for module in model.modules():
        if matrices := private.peft.lora_matrices(module, "default"):
            for matrix in matrices:
                matrix.data.fill_(torch.nan)
            private.peft.reset_lora(module, "default", True)
            filled += matrices
    assert set(filled) == {parameter for parameter in model.parameters() if parameter.requires_grad}
    assert len(filled) == 4 and all(matrix.isfinite().all() for matrix in filled)


def test_the_current_keys_of_a_diffusers_model():
    model, block = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2), "encoder.mid_block.attentions.0"
    renamed = current_keys(model, [f"{block}.proj_attn.bias", "other.query.bias"])
    assert renamed == {f"{block}.to_out.0.bias": f"{block}.proj_attn.bias", "other.query.bias": "other.query.bias"}


def test_what_diffusers_ignores_on_load():
    assert ignored_on_load(diffusers.WanTransformer3DModel) == ["norm_added_q"]
    assert ignored_on_load(diffusers.AutoencoderKL) == []


def test_rays_names():
    ray = pytest.importorskip("ray")
    assert not private.ray.missing_names()
    assert all(
        f"self.{name.rpartition('.')[2]}(" in inspect.getsource(ray._private.node) for name in private.ray.STARTERS
    )
    assert all(f'"{name}"' in inspect.getsource(ray.init) for name in private.ray.folder_option("folder"))
    assert "ENABLE_RAY_CLUSTER" in inspect.getsource(ray._private.services.get_node_ip_address)
    with private.ray.on_loopback():
        assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER
    assert private.ray.local_environment()["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"


@pytest.mark.parametrize("name", ["node.Node.start_api_server", "ray_constants.ENABLE_RAY_CLUSTER"])
def test_no_local_cluster_starts_without_a_name(monkeypatch, name):
    pytest.importorskip("ray")
    owner, _, attribute = f"ray._private.{name}".rpartition(".")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.delattr(pkgutil.resolve_name(owner), attribute)
    monkeypatch.setattr(
        "stagewise.launch.ray.cluster.subprocess.Popen", lambda *_, **__: pytest.fail("A process was started.")
    )
    with pytest.raises(sw.ConfigError, match=f"has no .*{attribute}.*might reach the network"):
        pipeline(mlp(), launch="ray")


def test_make_window_sizes_on_device():
    from transformers.cache_utils import DynamicSlidingWindowLayer

    private.transformers.make_window_sizes_on_device()
    layer, keys = DynamicSlidingWindowLayer(sliding_window=3), torch.ones(1, 1, 2, 4)
    on_host = layer._sliding_window_tensor
    layer.update(keys, keys)
    assert layer._sliding_window_tensor is not on_host and torch.equal(layer._sliding_window_tensor, on_host)
