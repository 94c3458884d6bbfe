"""A model on the meta device, and its tokenizer. No code that comes with a model is ever run."""

import contextlib
import copy
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from stagewise import private
from stagewise.checkpoint import adapters
from stagewise.checkpoint.weight_files import StoredTensors
from stagewise.cli.extras import require
from stagewise.cli.source import Source
from stagewise.cli.terminal import warn
from stagewise.errors import ConfigError, PipelineError

_USUAL_LENGTH = 1024
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # others, such as PiSSA, also change the base's weights


def configuration(source: Source) -> Any:
    require("transformers", "Loading a model")
    import transformers as hf

    with _loading("configuration", source.base):
        config = hf.AutoConfig.from_pretrained(source.base.folder, trust_remote_code=False)
    kind, name = type(config), source.base.name
    encoder = kind in hf.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if kind not in hf.MODEL_FOR_CAUSAL_LM_MAPPING or kind in hf.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING or encoder:
        raise ConfigError(
            f"{name} is a {config.model_type}, not a causal language model. Give one, or use sw.Pipeline."
        )
    if getattr(config, "quantization_config", None):
        raise ConfigError(f"{name} is quantised. Give the model that it was made from.")
    if source.is_adapter:
        _fit_vocabulary(config, source)
    return config


def tokenizer_of(source: Source) -> Any:
    import transformers as hf

    if source.folder.is_file():
        raise ConfigError(f"{source.name} is only a configuration, which serves `plan`. Give the model's folder.")
    owner = source if (source.folder / "tokenizer_config.json").exists() else source.base
    with _loading("tokenizer", owner):
        tokenizer = hf.AutoTokenizer.from_pretrained(owner.folder, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # without its files, it is made empty
        raise ConfigError(f"{owner.name} has no tokenizer. Save one there, with tokenizer.save_pretrained.")
    return tokenizer


def positions(config: Any) -> int | None:
    """How many tokens the model takes, if it says."""
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 0 else None


def vocabulary(config: Any) -> int | None:
    return getattr(config.get_text_config(), "vocab_size", None)


def row_length(config: Any, wanted: int | None) -> int:
    limit = positions(config)
    if wanted and limit and wanted > limit:
        warn(f"--max-length is {wanted}, but the model takes {limit} tokens, so rows have that.")
    return min(filter(None, [wanted or _USUAL_LENGTH, limit]))


def empty_model(source: Source, config: Any, dtype: torch.dtype | None, lora_rank: int | None = None) -> Any:
    """With the source's adapter if it has one, or else with a new one of that rank."""
    import transformers as hf

    model = _hollow(source, config, dtype)
    model.name_or_path = source.base.name  # by which an adapter finds its base again
    with contextlib.suppress(OSError, ValueError):
        model.generation_config = _savable(hf.GenerationConfig.from_pretrained(source.base.folder))
    if source.is_adapter:
        return _with_saved_adapter(model, source)
    return _with_new_adapter(model, source, lora_rank) if lora_rank else model


def described(model: Any) -> str:
    total, trained = (sum(p.numel() for p in model.parameters() if p.requires_grad or all_) for all_ in (True, False))
    return f"{total:,} parameters" + (f", of which {trained:,} are trained" if trained < total else "")


def _hollow(source: Source, config: Any, dtype: torch.dtype | None) -> Any:
    import transformers as hf

    with _loading("model", source.base), torch.device("meta"):
        # A configuration may name kernels, which would be downloaded and run.
        own = {"attn_implementation": None, "experts_implementation": None, "trust_remote_code": False}
        return hf.AutoModelForCausalLM.from_config(config, dtype=dtype or config.dtype, **own)


def _savable(settings: Any) -> Any:
    """transformers loads settings that contradict each other, but would refuse to save them, after all the training."""
    try:
        settings.validate(strict=True)
    except ValueError:
        return type(settings)(
            **{key: getattr(settings, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
        )
    return settings


def _with_new_adapter(model: Any, source: Source, rank: int) -> Any:
    require("peft", "--lora")
    import peft

    settings = peft.LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    with _loading("adapter", source), warnings.catch_warnings(action="ignore"):  # of settings that it mends itself
        with torch.device("meta"):  # or PEFT would draw the whole adapter here, only to drop it
            return peft.get_peft_model(model, settings)


def _fit_vocabulary(config: Any, source: Source) -> None:
    """An adapter that was trained with added tokens carries the larger embeddings."""
    model = _hollow(source, copy.deepcopy(config), None)
    embedding = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
    for key, shape in StoredTensors(source.adapter_file()).shapes.items():
        if private.peft.unwrapped_name(key).endswith(f".{embedding}.weight"):
            config.get_text_config().vocab_size = shape[0]


def _with_saved_adapter(model: Any, source: Source) -> Any:
    require("peft", "A LoRA adapter")
    import peft

    with _loading("adapter", source):
        with warnings.catch_warnings(action="ignore"):  # of settings that it mends itself
            settings = peft.PeftConfig.from_pretrained(source.folder)
            if settings.is_prompt_learning or getattr(settings, "init_lora_weights", True) not in _PLAIN_STARTS:
                raise ConfigError(
                    f"{source.name} is not a plain LoRA adapter of {source.base.name}. Merge it with PEFT first."
                )
            settings.inference_mode = False
            model = peft.get_peft_model(model, settings)
        stored = StoredTensors(source.adapter_file())
        adapters.load(model, {key: stored.read(key) for key in stored.shapes}, source.name)
    return model


@contextlib.contextmanager
def _loading(what: str, source: Source) -> Iterator[None]:
    try:
        yield
    except PipelineError:
        raise
    except Exception as error:  # a damaged file may cause any kind
        if "trust_remote_code" in str(error):
            remedy = "This command never runs such code. If you trust it, build the model in Python, for sw.Pipeline."
            raise ConfigError(f"The {what} of {source.name} needs custom code of its own. {remedy}") from None
        cause = " ".join(str(error).strip().partition("\n\n")[0].split())
        raise ConfigError(f"Cannot load the {what} of {source.name}: {cause}") from None
