"""Load a model's configuration and tokenizer, and build it on the meta device. Code that comes with it never runs."""

import contextlib
import copy
import logging
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from stagewise import private
from stagewise.cli import quantization
from stagewise.cli.extras import require
from stagewise.cli.source import Source
from stagewise.cli.terminal import warn
from stagewise.errors import ConfigError, PipelineError, unknown
from stagewise.utils import saved_adapters
from stagewise.utils.weight_files import StoredTensors

logger = logging.getLogger(__name__)

_DEFAULT_LENGTH = 1024
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
"""The values of PEFT's `init_lora_weights` that leave the base model's weights alone. PiSSA, for one, changes them."""


def configuration(source: Source, quantize: str | None = None) -> Any:
    """Return the base model's configuration, with the method to `quantize` by. It must be a causal language model."""
    require("transformers", "Loading a model")
    import transformers as hf

    with _loading("configuration", source.base):
        config = hf.AutoConfig.from_pretrained(source.base.folder, trust_remote_code=False)
    kind = type(config)
    name = source.base.name
    is_encoder = kind in hf.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if kind not in hf.MODEL_FOR_CAUSAL_LM_MAPPING or kind in hf.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING or is_encoder:
        raise ConfigError(
            f"{name} is a {config.model_type}, not a causal language model. Give one, or use sw.Pipeline."
        )
    quantization.settle(config, name, quantize)
    if source.is_adapter:
        _fit_vocabulary(config, source)
    return config


def tokenizer_of(source: Source) -> Any:
    """Return the source's tokenizer. An adapter that was saved without one uses its base model's."""
    import transformers as hf

    if source.folder.is_file():
        raise ConfigError(f"{source.name} is only a configuration, which serves `plan`. Give the model's folder.")
    owner = source if (source.folder / "tokenizer_config.json").exists() else source.base
    with _loading("tokenizer", owner):
        tokenizer = hf.AutoTokenizer.from_pretrained(owner.folder, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # transformers makes an empty one if files are missing.
        raise ConfigError(f"{owner.name} has no tokenizer. Save one there, with tokenizer.save_pretrained.")
    return tokenizer


def positions(config: Any) -> int | None:
    """Return the most tokens that the model takes, or None if its configuration does not say."""
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 0 else None


def vocabulary(config: Any) -> int | None:
    """Return the size of the model's vocabulary, or None if its configuration does not say."""
    return getattr(config.get_text_config(), "vocab_size", None)


def row_length(config: Any, wanted: int | None) -> int:
    """Return the most tokens in a row of a batch: `wanted` or the default, but no more than the model takes."""
    limit = positions(config)
    if wanted and limit and wanted > limit:
        warn(f"--max-length is {wanted}, but the model takes {limit} tokens, so rows have that.")
    length = wanted or _DEFAULT_LENGTH
    return min(length, limit) if limit else length


class Lora(NamedTuple):
    """The settings of a new adapter. Alpha is twice the rank by default, and the targets are all linear layers."""

    rank: int
    alpha: float | None = None
    dropout: float = 0.0
    targets: str | None = None


def empty_model(source: Source, config: Any, dtype: torch.dtype | None, lora: Lora | None = None) -> Any:
    """Return the model on the meta device, for `sw.Pipeline(weights=...)` to fill.

    If the source is an adapter, the model has that adapter, with its values. Otherwise `lora` adds a new one.
    """
    import transformers as hf

    model = _meta_model(source, config, dtype)
    with _loading("model", source.base):
        quantization.replace_layers(model)
    model.name_or_path = source.base.name  # A saved adapter finds its base model by this name.
    try:
        model.generation_config = _savable(hf.GenerationConfig.from_pretrained(source.base.folder))
    except (OSError, ValueError) as error:
        logger.info("Using the default generation settings, since %s gives none: %s", source.base.name, error)
    if source.is_adapter:
        return _with_saved_adapter(model, source)
    if lora:
        return _with_new_adapter(model, source, lora)
    return model


def described(model: Any) -> str:
    """Return a phrase that says how many parameters the model has, and how many are trained."""
    total = sum(parameter.numel() for parameter in model.parameters())
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    phrase = f"{total:,} parameters"
    if method := quantization.method_of(model.config):
        phrase += f" in {method}"
    return f"{phrase}, of which {trained:,} are trained" if trained < total else phrase


def _meta_model(source: Source, config: Any, dtype: torch.dtype | None) -> Any:
    import transformers as hf

    with _loading("model", source.base), torch.device("meta"):
        # A configuration may name kernels, which would be downloaded and run.
        no_custom_code = {"attn_implementation": None, "experts_implementation": None, "trust_remote_code": False}
        return hf.AutoModelForCausalLM.from_config(config, dtype=dtype or config.dtype, **no_custom_code)


def _savable(settings: Any) -> Any:
    """Return the generation settings, or only their special tokens if they contradict each other.

    transformers loads contradictory settings, but would refuse to save them after all the training.
    """
    try:
        settings.validate(strict=True)
    except ValueError as error:
        logger.info("Keeping only the special tokens of the generation settings, which are invalid: %s", error)
        return type(settings)(
            **{key: getattr(settings, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
        )
    return settings


def _with_new_adapter(model: Any, source: Source, lora: Lora) -> Any:
    require("peft", "--lora")
    import peft

    targets = lora.targets.split(",") if lora.targets else []
    paths = [f".{name}" for name, module in model.named_modules() if hasattr(module, "weight")]
    for target in targets:
        if not any(path.endswith(f".{target}") for path in paths):  # PEFT objects only if none of them is found.
            names = dict.fromkeys(path.rpartition(".")[2] for path in paths)
            raise ConfigError(unknown("layer in --lora-targets:", target, names))
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        lora_dropout=lora.dropout,
        target_modules=targets or "all-linear",
    )
    with _loading("adapter", source), warnings.catch_warnings(action="ignore"):  # PEFT warns of what it corrects.
        with torch.device("meta"):  # Otherwise PEFT would initialise the whole adapter here, only to drop the values.
            return peft.get_peft_model(model, settings)


def _fit_vocabulary(config: Any, source: Source) -> None:
    """Set the vocabulary size to that of the adapter's embeddings, if it has any. It may have added tokens."""
    model = _meta_model(source, copy.deepcopy(config), None)
    embedding = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
    for key, shape in StoredTensors(source.adapter_file()).shapes.items():
        if private.peft.unwrapped_name(key).endswith(f".{embedding}.weight"):
            config.get_text_config().vocab_size = shape[0]


def _with_saved_adapter(model: Any, source: Source) -> Any:
    """Wrap the model in the adapter that `source` holds, ready for more training."""
    require("peft", "A LoRA adapter")
    import peft

    with _loading("adapter", source):
        with warnings.catch_warnings(action="ignore"):  # PEFT warns of settings that it corrects itself.
            settings = peft.PeftConfig.from_pretrained(source.folder)
            if settings.is_prompt_learning or getattr(settings, "init_lora_weights", True) not in _PLAIN_INITS:
                raise ConfigError(
                    f"{source.name} is not a plain LoRA adapter of {source.base.name}. Merge it with PEFT first."
                )
            settings.inference_mode = False
            model = peft.get_peft_model(model, settings)
        stored = StoredTensors(source.adapter_file())
        saved_adapters.load(model, {key: stored.read(key) for key in stored.shapes}, source.name)
    return model


@contextlib.contextmanager
def _loading(what: str, source: Source) -> Iterator[None]:
    """Turn a library's failure to load `what` into a `ConfigError` of one line."""
    try:
        yield
    except PipelineError:
        raise
    except Exception as error:  # A damaged file may raise any kind of exception.
        if "trust_remote_code" in str(error):
            remedy = "This command never runs such code. If you trust it, build the model in Python, for sw.Pipeline."
            raise ConfigError(f"The {what} of {source.name} needs custom code of its own. {remedy}") from None
        cause = " ".join(str(error).strip().partition("\n\n")[0].split())
        raise ConfigError(f"Cannot load the {what} of {source.name}: {cause}") from None
