"""transformers and PEFT: checkpointing, adapters, loading, saving and generation."""

import copy
import functools

import peft
import pytest
import torch
import transformers as hf
from oracle import assert_same, gradients_of, pipeline, sgd

import stagewise as sw

piped = functools.partial(pipeline, loss_fn=None, ranks=3, microbatches=2)
SIZES = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 4, "pad_token_id": 0}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.5}
CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**SIZES, **HEADS, tie_word_embeddings=True),
    "mistral": lambda: hf.MistralConfig(**SIZES, **HEADS, sliding_window=4),
    "mixtral": lambda: hf.MixtralConfig(**SIZES, **HEADS, num_local_experts=3),
    "gpt2": lambda: hf.GPT2Config(vocab_size=50, n_embd=16, n_layer=4, n_head=2, initializer_range=0.5, pad_token_id=0),
    "mamba": lambda: hf.MambaConfig(**SIZES, initializer_range=0.5, tie_word_embeddings=False),
    "t5": lambda: hf.T5Config(
        vocab_size=50,
        d_model=16,
        d_kv=8,
        d_ff=24,
        num_layers=3,
        num_heads=2,
        decoder_start_token_id=0,
        initializer_factor=4.0,
    ),
}


@pytest.fixture(autouse=True)
def _single_precision():
    torch.set_default_dtype(torch.float32)


def auto(config):
    return hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM


def build(name):
    return auto(config := CONFIGS[name]()).from_config(config)


def prompts(left=True):
    ids, mask = torch.randint(3, 50, (3, 6)), torch.arange(6) >= torch.tensor([0, 4, 2])[:, None]
    mask = mask if left else mask.flip(1)
    return {"input_ids": ids * mask, "attention_mask": mask.long()}


def batch():
    inputs = prompts(left=False)
    return inputs | {"labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)}


def assert_gradients(pipe, model, inputs):
    loss = model(**inputs).loss
    assert pipe.forward_backward(**inputs).loss == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(pipe.gradients(), gradients_of(model, loss), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("lora", [False, True])
def test_gradient_checkpointing_and_lora(reentrant, lora):
    if reentrant and "__call__" in vars(hf.GradientCheckpointingLayer):
        pytest.skip("this transformers checkpoints a layer's whole call, within which no stage can begin")
    model = build("llama")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    with piped(model.train(), "zb_v", split="auto") as pipe:
        assert_gradients(pipe, model, batch())


def test_the_output_is_the_models_own():
    model, inputs = build("llama").eval(), prompts()
    with piped(model) as pipe:
        output, expected = pipe(**inputs, output_hidden_states=True), model(**inputs, output_hidden_states=True)
    assert type(output) is type(expected)
    for field in (lambda o: o.logits, lambda o: o.hidden_states, lambda o: o.past_key_values.layers[0].keys):
        torch.testing.assert_close(field(output), field(expected))


@pytest.mark.parametrize("name", ["llama", "mixtral", "t5"])
def test_from_a_sharded_folder_to_a_folder(tmp_path, name):
    model, inputs = build(name).eval(), batch()
    model.save_pretrained(tmp_path / "base", max_shard_size="8KB")
    model.save_pretrained(tmp_path / "tuned")
    (tmp_path / "tuned" / "notes.txt").write_text("mine")
    with torch.device("meta"):
        empty = build(name)
    with piped(empty, "auto", microbatches=1, weights=tmp_path / "base", optimizer=sgd) as pipe:
        torch.testing.assert_close(pipe(**inputs).logits, torch.no_grad()(model)(**inputs).logits)
        pipe.train_step(**inputs)
        pipe.save_pretrained(tmp_path / "tuned")
        loaded, report = auto(model.config).from_pretrained(tmp_path / "tuned", output_loading_info=True)
        assert not any(report.values())
        assert_same(pipe.state_dict(), loaded.state_dict(), exact=True)
        torch.testing.assert_close(pipe(**inputs).logits, torch.no_grad()(loaded)(**inputs).logits)
    assert not torch.equal(loaded.lm_head.weight, model.lm_head.weight)
    assert (tmp_path / "tuned" / "notes.txt").exists() and not list((tmp_path / "tuned").glob(".*"))
    assert len({file.stat().st_mode for file in (tmp_path / "tuned").iterdir()}) == 1  # whoever may read the notes


def test_an_adapter_is_saved_as_one(tmp_path):
    base, inputs = build("llama"), batch()
    config = peft.LoraConfig(task_type="CAUSAL_LM", modules_to_save=["norm"])
    with piped(peft.get_peft_model(copy.deepcopy(base), config), optimizer=sgd, launch="local", ranks=2) as pipe:
        pipe.train_step(**inputs)
        pipe.save_pretrained(tmp_path)
        before, loaded = base(**inputs).logits, peft.PeftModel.from_pretrained(base, tmp_path)
        torch.testing.assert_close(pipe(**inputs).logits, loaded(**inputs).logits)
        prompt = prompts()
        assert torch.equal(pipe.generate(**prompt, max_new_tokens=4), loaded.generate(**prompt, max_new_tokens=4))
    assert not torch.allclose(before, loaded(**inputs).logits)


def test_an_added_adapter_is_saved_as_transformers_saves_it(tmp_path):
    def adapted(model):
        model.add_adapter(peft.LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj"], modules_to_save=["norm"]))
        return model

    (model := build("llama")).save_pretrained(tmp_path / "base")
    inputs, before = batch(), copy.deepcopy(model)
    with torch.device("meta"):
        empty = adapted(build("llama"))
    with piped(empty, weights=tmp_path / "base", optimizer=sgd) as pipe:
        torch.testing.assert_close(pipe(**inputs).logits, before(**inputs).logits)
        pipe.train_step(**inputs)
        pipe.save_pretrained(ours := tmp_path / "ours")
        pipe.copy_to(adapted(model))
    model.save_pretrained(theirs := tmp_path / "theirs")
    assert sorted(file.name for file in ours.iterdir()) == sorted(file.name for file in theirs.iterdir())
    assert all(file.read_bytes() == (ours / file.name).read_bytes() for file in theirs.iterdir())
    assert not torch.allclose(before(**inputs).logits, model(**inputs).logits)
    loaded = peft.PeftModel.from_pretrained(before, ours)
    torch.testing.assert_close(loaded(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("schedule", ["1f1b", "zb_v"])
def test_generation_between_training_steps(name, schedule):
    model = build(name).eval()
    inputs = prompts(left=not model.config.is_encoder_decoder) | {"max_new_tokens": 8, "min_new_tokens": 8}
    with piped(model, schedule, optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.01)) as pipe:
        for _ in range(2):
            for options in ({}, {"num_beams": 3}, {"use_cache": False}):
                assert torch.equal(pipe.generate(**inputs, **options), model.generate(**inputs, **options))
            pipe.train_step(**batch())
            pipe.copy_to(model)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("schedule", ["1f1b", "zb_v"])
def test_a_static_cache_gives_the_plain_models_logits(name, schedule):
    """Its length is a tensor, which one rank changes in place and all read."""
    model = build(name).eval()
    inputs = prompts(left=not model.config.is_encoder_decoder) | {"max_new_tokens": 5, "min_new_tokens": 5}
    inputs |= {"cache_implementation": "static", "return_dict_in_generate": True, "output_logits": True}
    with piped(model, schedule) as pipe:
        for _ in range(2):
            torch.testing.assert_close(pipe.generate(**inputs).logits, model.generate(**inputs).logits)


def test_each_stage_keeps_its_own_cache():
    model, lengths = build("llama"), []
    for layer in model.model.layers:
        layer.register_forward_hook(lambda module, args, _: lengths.append(args[0].shape[1]))
    with piped(model) as pipe:
        output = pipe.generate(
            **prompts(), max_new_tokens=5, min_new_tokens=5, return_dict_in_generate=True, output_scores=True
        )
        assert not any(worker._front.wanted for worker in pipe._launch._workers)  # no cache was sent
    assert lengths == [6] * 12 + [1] * 48  # each rank sees each layer's hook
    assert (len(output.scores), output.past_key_values) == (5, None)


def test_sampling_depends_on_the_seed_alone():
    model, inputs, samples = build("gpt2"), prompts() | {"max_new_tokens": 8, "do_sample": True, "temperature": 5.0}, []
    for ranks in (1, 3):
        with piped(model, ranks=ranks, seed=1) as pipe:
            samples.append([pipe.generate(**inputs).tolist() for _ in range(2)])
    assert samples[0] == samples[1] and samples[0][0] != samples[0][1]


def test_a_failed_generation_leaves_the_pipeline_usable():
    model, inputs = build("llama").eval(), prompts()
    with piped(model) as pipe:
        with pytest.raises(sw.RankError, match="index out of range") as caught:
            pipe.generate(inputs["input_ids"] + 100, max_new_tokens=2)
        assert caught.value.rank == 0
        with pytest.raises(sw.RankError, match="num_bems"):
            pipe.generate(**inputs, num_bems=2)
        assert torch.equal(pipe.generate(**inputs, max_new_tokens=2), model.generate(**inputs, max_new_tokens=2))


def test_other_models_cannot_generate_or_be_saved(tmp_path):
    with pipeline([torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)]) as pipe:
        with pytest.raises(sw.ConfigError, match="generate method"):
            pipe.generate(torch.ones(1, 2))
        with pytest.raises(sw.ConfigError, match="state_dict"):
            pipe.save_pretrained(tmp_path)
