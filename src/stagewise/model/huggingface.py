"""What Stagewise knows about the transformers and PEFT libraries. Nothing here depends on a particular model."""

import copy
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn

from stagewise import private
from stagewise.utils.overrides import Overrides


def is_pretrained(module: nn.Module) -> bool:
    """Return whether the module is a transformers model, without importing transformers."""
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def is_peft(module: nn.Module) -> bool:
    """Return whether the module is a PEFT wrapper, without importing PEFT."""
    library = sys.modules.get("peft")
    return library is not None and isinstance(module, library.PeftModel)


def adapter_configs(root: Any) -> Mapping[str, Any]:
    """Return the configuration of each adapter by its name, whether PEFT has wrapped the model or added to it."""
    if is_peft(root) or private.peft.adapter_layers(root):  # A model may keep the configuration of a merged adapter.
        return getattr(root, "peft_config", {})
    return {}


def unwrapped(root: Any) -> nn.Module:
    """Return the model within a PEFT wrapper, or else `root` itself."""
    return root.get_base_model() if is_peft(root) else root


def has_standard_generate(model: Any) -> bool:
    """Return whether this is a transformers model whose `generate` is the library's, and not one of its own."""
    library = sys.modules.get("transformers.generation.utils")
    function = getattr(getattr(model, "generate", None), "__func__", None)
    return library is not None and is_pretrained(model) and function is library.GenerationMixin.generate


def without_cache(output: Any) -> Any:
    """Drop `past_key_values` from a model's output, since each rank has only its own layers' cache."""
    if (cache := getattr(output, "past_key_values", None)) is None:
        return output
    return type(output)(**{key: value for key, value in output.items() if value is not cache})


def prompt_of(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments for one forward of the model, given the arguments for its `generate`."""
    if not (is_pretrained(model) or is_peft(model)):
        return args[:1], {}
    arguments = kwargs | dict(zip(["inputs"], args, strict=False))
    inputs = {model.main_input_name if key == "inputs" else key: value for key, value in arguments.items()}
    parameters = inspect.signature(unwrapped(model).forward).parameters  # a PEFT wrapper's forward may name none
    accepted = parameters.keys() - ({"input_ids"} if "inputs_embeds" in inputs else set())
    inputs = {key: value for key, value in inputs.items() if isinstance(value, Tensor) and key in accepted}
    if inputs and model.config.is_encoder_decoder:
        first = next(iter(inputs.values()))
        inputs.setdefault("decoder_input_ids", first.new_zeros(len(first), 1).long())
    return (), inputs


def uncompiled_generation(root: nn.Module) -> Overrides:
    """Return a context in which `generate` does not compile the forward, as it does with a static cache on a GPU.

    The compiler would go through the journal and the ranks' handovers. `disable_compile=True` would do too, but
    transformers warns of it if the user gives a `generation_config`.
    """
    models = filter(is_pretrained, root.modules())
    return Overrides((model, "get_compiled_call", lambda *_, model=model, **__: model) for model in models)


def masks_as_in_eager_mode(is_known: Callable[[Tensor], bool]) -> Overrides:
    """Return a context in which transformers looks at a mask during a capture, provided that it `is_known` on the host.

    Otherwise it builds a full attention mask whenever a graph is captured, and so loses flash attention.
    """
    if (masking := sys.modules.get("transformers.masking_utils")) is None:
        return Overrides(())
    return Overrides([(masking, "is_tracing", lambda tensor=None: tensor is not None and not is_known(tensor))])


def register(root: nn.Module) -> None:
    """Tell transformers, in this process, which outputs each model within `root` can collect.

    A model's constructor does so, but a copy skips the constructor. A worker would then collect no router logits, and
    silently lose the load-balancing loss.
    """
    for model in filter(is_pretrained, root.modules()):
        private.transformers.register_outputs(model)


def avoid_waits() -> None:
    """Keep transformers, in this process, from making the host wait for the GPU in every layer of a model."""
    if "transformers.cache_utils" in sys.modules:
        private.transformers.make_window_sizes_on_device()


def is_input_grad_hook(hook: Any) -> bool:
    """Return whether this is the hook of gradient checkpointing that makes the embeddings require a gradient."""
    library = getattr(hook, "__module__", "").partition(".")[0]
    return library in ("transformers", "peft") and getattr(hook, "__name__", "").startswith("make_inputs_require_grad")


def is_output_hook(hook: Any) -> bool:
    """Return whether this is a hook that a model gives itself when it is first asked for its hidden states."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def remove_call_hooks(tables: Iterable[dict[int, Any]]) -> None:
    """Remove the hooks that PEFT sets for one forward, as for `adapter_names`, and leaves if the forward ends early."""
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
    """Return whether transformers would silently ignore this key of a checkpoint."""
    patterns = [*private.transformers.ignored_on_load(model), r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$"]
    return any(re.search(pattern, key) for pattern in patterns)


def saved_keys(model: Any, names: Mapping[str, str | None]) -> dict[str, str]:
    """Return the entries of `names` to save. It maps each key of the state dict to its tensor's name, or to None.

    A tied weight is left out, since `from_pretrained` wants only the weight that it is tied to.
    """
    tied = private.transformers.tied_keys(model)
    return {key: name for key, name in names.items() if name and not (key in tied and names.get(tied[key]) == name)}


def save_configuration(model: Any, folder: str) -> None:
    """Write the model's configuration, and its generation configuration if it has one, as `save_pretrained` does."""
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def save_adapter(model: Any, config: Any, tensors: dict[str, Tensor], folder: Path) -> None:
    """Write an adapter from `add_adapter` as `save_pretrained` does: with the keys of a PEFT wrapper's adapter."""
    prefixed = {f"base_model.model.{key}": tensor for key, tensor in tensors.items()}
    save_file(prefixed, folder / "adapter_model.safetensors", {"format": "pt"})
    config.save_pretrained(str(folder))
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
