"""What Stagewise knows about transformers as a library. Nothing here knows any particular model."""

import copy
import inspect
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from stagewise import private


def is_pretrained(module: nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def is_peft(module: nn.Module) -> bool:
    library = sys.modules.get("peft")
    return library is not None and isinstance(module, library.PeftModel)


def unwrapped(root: Any) -> nn.Module:
    return root.get_base_model() if is_peft(root) else root


def without_cache(output: Any) -> Any:
    """Of which no worker has all."""
    if (cache := getattr(output, "past_key_values", None)) is None:
        return output
    return type(output)(**{key: value for key, value in output.items() if value is not cache})


def prompt_of(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments for one forward, from those for `generate`."""
    if not (is_pretrained(model) or is_peft(model)):
        return args[:1], {}
    given = kwargs | dict(zip(["inputs"], args, strict=False))
    found = {model.main_input_name if key == "inputs" else key: own for key, own in given.items()}
    named = inspect.signature(unwrapped(model).forward).parameters  # a PEFT wrapper's may name none
    taken = named.keys() - ({"input_ids"} if "inputs_embeds" in found else set())
    found = {key: own for key, own in found.items() if isinstance(own, Tensor) and key in taken}
    if found and model.config.is_encoder_decoder:
        first = next(iter(found.values()))
        found.setdefault("decoder_input_ids", first.new_zeros(len(first), 1).long())
    return (), found


def register(root: nn.Module) -> None:
    """A model's constructor notes, for the whole process, which outputs it can collect; a copy skips that.

    Without the note a worker would collect no router logits, and lose the balance loss without a sound.
    """
    for model in filter(is_pretrained, root.modules()):
        private.transformers.register_outputs(model)


def is_output_hook(hook: Any) -> bool:
    """Return whether this is a hook that a model gives itself when it is first asked for its hidden states."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def remove_call_hooks(tables: Iterable[dict[int, Any]]) -> None:
    """Remove the hooks that PEFT sets for one forward, as for `adapter_names`. It leaves them if that is cut short."""
    for table in filter(None, tables):
        for handle, hook in list(table.items()):
            function: Any = getattr(hook, "func", None)
            if getattr(function, "__module__", "").startswith("peft.") and "_pre_forward_hook" in function.__name__:
                del table[handle]


def initialize(root: nn.Module) -> None:
    """Run the initialisers, which is how transformers itself rebuilds the buffers that it does not save."""
    for model in filter(is_pretrained, root.modules()):
        for module in model.modules():
            private.transformers.mark_uninitialized(module)
        model.initialize_weights()  # type: ignore[operator]


def is_obsolete(model: Any, key: str) -> bool:
    """Whether transformers would pass over this stored tensor in silence."""
    patterns = [*private.transformers.ignored_on_load(model), r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$"]
    return any(re.search(pattern, key) for pattern in patterns)


def saved_keys(model: Any, names: Mapping[str, str | None]) -> dict[str, str]:
    """The key to save each tensor under. Of tied ones, `from_pretrained` wants only the source."""
    tied, keys = private.transformers.tied_keys(model), {}
    for key, name in names.items():
        if name and not (key in tied and names.get(tied[key]) == name):
            keys[key] = name
    return keys


def save_configuration(model: Any, folder: str) -> None:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
