"""PEFT's adapter switches, and transformers' configurations, reach the pipeline."""

import peft
import pytest
import torch
import transformers as hf
from oracle import assert_same, gradients_of, pipeline, sgd

import stagewise as sw

pytestmark = pytest.mark.filterwarnings("error::UserWarning:test_changes_huggingface")


def llama():
    torch.set_default_dtype(torch.float32)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=50, initializer_range=0.5, **sizes))


def with_two_adapters():
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(llama(), config)
    model.add_adapter("other", config)
    return model


def infers(pipe, model, **arguments):
    ids = torch.randint(50, (4, 5))
    with torch.no_grad():
        expected = model.eval()(input_ids=ids, **arguments).logits
    torch.testing.assert_close(pipe(input_ids=ids, **arguments).logits, expected, rtol=1e-4, atol=1e-4)


def trains(pipe, model):
    ids = torch.randint(50, (4, 5))
    pipe.zero_grad()
    pipe.forward_backward(input_ids=ids, labels=ids)
    expected = gradients_of(model.train(), model(input_ids=ids, labels=ids).loss)
    torch.testing.assert_close(pipe.gradients(), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("launch", ["inline", "local"])
def test_adapter_switches(launch):
    model = with_two_adapters()
    with pipeline(model, launch=launch, loss_fn=None, optimizer=sgd, microbatches=2) as pipe:
        trains(pipe, model)
        with model.disable_adapter():
            infers(pipe, model)
            with pytest.raises(sw.ConfigError, match="nothing would be trained"):
                trains(pipe, model)
        trains(pipe, model)
        model.set_adapter("other")
        trains(pipe, model)
        with peft.helpers.rescale_adapter_scale(model, 0.5):
            infers(pipe, model)
        infers(pipe, model)


@pytest.mark.parametrize("microbatches", [1, 2])
def test_adapter_names_hold_for_one_call(microbatches):
    model = with_two_adapters()
    with pipeline(model, loss_fn=None, microbatches=microbatches) as pipe:
        infers(pipe, model, adapter_names=["__base__", "other", "other", "default"])
        infers(pipe, model)


def test_a_prompt_adapter_that_is_switched_off():
    model = peft.get_peft_model(llama(), peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"))
    with pipeline(model, loss_fn=None, microbatches=2) as pipe:
        infers(pipe, model)
        with model.disable_adapter():
            infers(pipe, model)
        infers(pipe, model)


def test_configurations(tmp_path):
    model, ids = llama().eval(), torch.tensor([[1, 3, 4]])
    with pipeline(model, launch="local", loss_fn=None) as pipe:
        model.generation_config.max_new_tokens = 2
        assert torch.equal(pipe.generate(ids), model.generate(ids))
        model.generation_config = hf.GenerationConfig(max_new_tokens=4, repetition_penalty=5.0)
        assert torch.equal(pipe.generate(ids), model.generate(ids))
        model.generation_config.max_new_tokens, model.config.note = 3, "tuned"
        pipe.save_pretrained(tmp_path)
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert (loaded.generation_config.max_new_tokens, loaded.config.note) == (3, "tuned")
    assert_same(loaded.state_dict(), model.state_dict())


def test_what_the_original_does_to_itself_is_not_followed():
    model, ids = llama().eval(), torch.randint(50, (4, 5))
    with pipeline(model, loss_fn=None) as pipe:
        expected = model(input_ids=ids, output_hidden_states=True).hidden_states  # the model gives itself hooks
        actual = pipe(input_ids=ids, output_hidden_states=True).hidden_states
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_gradient_checkpointing_that_is_switched_on_later():
    model = llama()
    model.config.use_cache = False
    with pipeline(model, loss_fn=None) as pipe:
        trains(pipe, model)
        model.gradient_checkpointing_enable()
        with pytest.warns(UserWarning, match="hooks of model.model.embed_tokens"):
            trains(pipe, model)
        assert pipe.on_ranks(lambda modules, _: modules.is_gradient_checkpointing) == [True, True]
