"""Tiny language models with LoRA on a quantised base, as their libraries load them and on the meta device."""

import peft
import torch
import transformers as hf
from language_models import build
from oracle import pipeline

METHODS = ["nf4", "fp4", "int8", "torchao"]


def settings(method):
    if method == "torchao":
        from torchao.quantization import Int8WeightOnlyConfig

        return hf.TorchAoConfig(Int8WeightOnlyConfig())
    if method == "int8":  # without outliers, whose columns would depend on the other rows of a microbatch
        return hf.BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0)
    return hf.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=method, bnb_4bit_use_double_quant=method == "nf4"
    )


def save_base(folder, family="qwen2", seed=0, **sizes):
    torch.manual_seed(seed)
    model = build(family, **{"num_hidden_layers": 2, "use_cache": False} | sizes)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(folder)
    return folder


def loaded(folder, method=None, **options):
    """Without a method, the folder's own counts."""
    torch.set_default_dtype(torch.float32)
    options |= {"quantization_config": settings(method)} if method else {}
    model = hf.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", **options).train()
    for module in model.modules():  # that kernel rounds the scales, and spoils the model for training
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def on_meta(folder, method=None):
    """Build the model as docs/models.md says."""
    torch.set_default_dtype(torch.float32)
    config = hf.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(config)
    quantizer = hf.quantizers.AutoHfQuantizer.from_config(settings(method) if method else config.quantization_config)
    quantizer.preprocess_model(model, device_map=None)
    quantizer.postprocess_model(model)
    return model


def with_lora(model, random=True, **options):
    """With `random`, both matrices have values, so that both get a gradient."""
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=not random, **options)
    return peft.get_peft_model(model, config).train()


def piped(model, schedule="1f1b", **options):
    return pipeline(model, schedule, **{"loss_fn": None, "microbatches": 2} | options)


def parts(tensor):
    """Return the plain tensors within one of torchao's, or else the tensor's data."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor.data.cpu()]
    return [part for name in tensor.__tensor_flatten__()[0] for part in parts(getattr(tensor, name))]


def assert_same_bits(*states):
    got, expected = ({(key, type(value)): parts(value) for key, value in state.items()} for state in states)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
