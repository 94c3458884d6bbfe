"""Give a model on the meta device the quantised layers that `--quantize` or its own configuration calls for."""

from typing import Any

import torch

from stagewise.cli.extras import require
from stagewise.errors import ConfigError

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def settle(config: Any, name: str, method: str | None) -> None:
    """Check how the model `name` is stored, and add to its configuration the `method` that `--quantize` gives."""
    import transformers as hf

    stored = getattr(config, "quantization_config", None)
    if not (stored or method):
        return
    if stored:
        uses_library = isinstance(stored, dict) and (stored.get("load_in_4bit") or stored.get("load_in_8bit"))
        if not uses_library or stored.get("quant_method", "bitsandbytes") != "bitsandbytes":
            raise ConfigError(f"{name} is quantised, but not by bitsandbytes. Give the model that it was made from.")
    require("bitsandbytes", "A quantised model")
    if not stored:
        options = {"bnb_4bit_quant_type": method, "bnb_4bit_use_double_quant": True}
        config.quantization_config = hf.BitsAndBytesConfig(load_in_4bit=True, **options)
        compute_in(config, config.dtype or torch.float32)
        return
    try:
        config.quantization_config = hf.BitsAndBytesConfig.from_dict(stored)
        if method_of(config) not in ("nf4", "fp4", "int8"):
            raise ValueError(f"bnb_4bit_quant_type is {method_of(config)!r}, and not nf4 or fp4")
    except (ValueError, TypeError, AttributeError) as error:
        raise ConfigError(f"The quantization_config of {name} is wrong: {error}. Correct its config.json.") from None
    if method and method != method_of(config):
        raise ConfigError(f"{name} is stored in {method_of(config)}, and not in {method}. Leave --quantize out.")


def method_of(config: Any) -> str | None:
    """Return "nf4", "fp4" or "int8" for a configuration that `settle` has seen, or None if it is not quantised."""
    if not (settings := getattr(config, "quantization_config", None)):
        return None
    return settings.bnb_4bit_quant_type if settings.load_in_4bit else "int8"


def prepare_training(config: Any, name: str, precision: str, lora: bool, layout: dict[str, Any]) -> None:
    """If the model is quantised, refuse flags that cannot work with that, and let its layers use the `precision`."""
    if not method_of(config):
        return
    if not lora:
        raise ConfigError(f"{name} is quantised, so only an adapter can be trained. Add --lora.")
    if "tensor_parallel" in layout or (layout.get("shard") == "parameters" and "replicas" in layout):
        raise ConfigError("A quantised model takes neither --tensor-parallel nor --shard parameters. Use more --ranks.")
    compute_in(config, _DTYPES[precision])


def compute_in(config: Any, dtype: torch.dtype) -> None:
    """Set the dtype in which the 4-bit layers multiply."""
    config.quantization_config.bnb_4bit_compute_dtype = dtype


def replace_layers(model: Any) -> None:
    """Put quantised layers where `from_pretrained` would, which cannot do all of that on the meta device."""
    from transformers.quantizers import AutoHfQuantizer

    if not method_of(model.config):
        return
    quantizer = AutoHfQuantizer.from_config(model.config.quantization_config, pre_quantized=False)
    default = torch.get_default_dtype()
    torch.set_default_dtype(model.dtype)  # the new layers take it
    try:
        quantizer.preprocess_model(model, device_map=None)
    finally:
        torch.set_default_dtype(default)
    quantizer.postprocess_model(model)
