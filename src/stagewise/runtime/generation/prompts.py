"""Tell whether a call of transformers' `generate` treats each row by itself, and if so, cut and join its rows.

Only the arguments and settings that are known to keep the rows apart are listed here. A call that uses any other,
such as one that transformers adds later, runs as one group.
"""

import sys
from collections import deque
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stagewise import private
from stagewise.model import huggingface
from stagewise.model.scope import Call

_BY_TOKEN = {"inputs", "input_ids", "attention_mask", "position_ids", "token_type_ids"}
"""The arguments that have a value for each token of each row."""
_BY_ROW = {
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "stop_strings", "early_stopping", "num_beams"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("repetition_penalty", "length_penalty", "no_repeat_ngram_size", "bad_words_ids", "sequence_bias"),
    *("suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"),
    *("renormalize_logits", "remove_invalid_values", "num_return_sequences", "return_dict_in_generate"),
    *("output_scores", "output_logits"),
    *("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"),
    *("use_cache", "cache_implementation", "disable_compile", "transformers_version"),
}
"""The settings under which a row's tokens do not depend on the other rows, except as `_obstacle_in_settings` says."""


class Prompts(NamedTuple):
    """A call of `generate` whose rows may run in groups, provided that the model's forward keeps them apart."""

    model: Any
    """The transformers model, without a PEFT wrapper."""
    settings: Any
    """The `GenerationConfig` that holds for the call."""
    rows: int
    length: int

    @property
    def copies(self) -> int:
        """The number of sequences that the model runs for each prompt."""
        return max(self.settings.num_beams, self.settings.num_return_sequences)

    @property
    def step_outputs(self) -> list[str]:
        """The fields of the output that have a tensor for each step, with values even for the finished rows."""
        if not self.settings.return_dict_in_generate:
            return []
        return [name for name in ("scores", "logits") if getattr(self.settings, f"output_{name}")]

    def take(self, call: Call, rows: range) -> Call:
        """Return the call for some of its rows."""
        cut = slice(rows.start, rows.stop)
        by_token = {name: value[cut] for name, value in call.kwargs.items() if name in _BY_TOKEN and value is not None}
        return Call(tuple(value[cut] for value in call.args), call.kwargs | by_token)

    def join(self, outputs: list[Any]) -> Any:
        """Join the groups' outputs, and pad the shorter ones as `generate` pads the rows that finish early.

        The outputs give up each step's tensors as those are joined, since together they may fill much of the memory.
        """
        sequences = [getattr(output, "sequences", output) for output in outputs]
        longest = max(part.shape[1] for part in sequences)
        for index, part in enumerate(sequences):
            if part.shape[1] < longest:
                sequences[index] = F.pad(part, (0, longest - part.shape[1]), value=self._padding())
        if isinstance(outputs[0], Tensor):
            return torch.cat(sequences)
        fields = {}
        for name in self.step_outputs:
            steps = deque(zip(*(output[name] for output in outputs), strict=True))
            for output in outputs:
                output[name] = ()
            fields[name] = tuple(torch.cat(steps.popleft()) for _ in range(len(steps)))
        return type(outputs[0])(sequences=torch.cat(sequences), **fields)

    def early_stops(self, call: Call) -> Any:
        """Return the stopping criteria by which a row can leave before the others, or None if none can."""
        library, settings = sys.modules["transformers.generation.stopping_criteria"], self.settings
        if settings.eos_token_id is None or settings.num_beams > 1 or self.step_outputs:
            return None
        criteria = [library.EosTokenCriteria(settings.eos_token_id)]
        if settings.stop_strings and call.kwargs.get("tokenizer") is not None:
            criteria.append(library.StopStringCriteria(call.kwargs["tokenizer"], settings.stop_strings))
        return library.StoppingCriteriaList(criteria)

    def _padding(self) -> int:
        pad = self.settings.pad_token_id
        if pad is None or (self.settings.num_beams > 1 and pad == 0):  # beam search takes 0 for no padding token
            pad = self.settings.eos_token_id
        return int(torch.as_tensor(pad, device="cpu").flatten()[0])


def read(root: nn.Module, call: Call) -> Prompts | str:
    """Return the call's prompts, or the reason why it must run as one group."""
    if why := _obstacle_in_model(root):
        return why
    model, arguments = huggingface.unwrapped(root), {k: v for k, v in call.kwargs.items() if v is not None}
    tensors = [*call.args, *(arguments.pop(name) for name in _BY_TOKEN if name in arguments)]
    shapes = {tensor.shape if isinstance(tensor, Tensor) else () for tensor in tensors}
    if len(shapes) != 1 or len(shape := shapes.pop()) != 2 or any(tensor.is_floating_point() for tensor in tensors[:1]):
        return "its inputs are not token ids and masks of one shape"
    settings_given = {name: value for name, value in call.kwargs.items() if name not in {*_BY_TOKEN, "tokenizer"}}
    try:
        settings, others = private.transformers.generation_settings(root, model, settings_given)
    except Exception as error:  # the real call will report it
        return f"transformers refuses its settings: {error}"
    if unknown := [name for name, value in others.items() if value is not None]:
        return f"it is given {unknown[0]}"
    return _obstacle_in_settings(settings) or Prompts(model, settings, *shape)


def _obstacle_in_model(root: Any) -> str:
    model = huggingface.unwrapped(root)
    if not huggingface.has_standard_generate(model) or model.main_input_name != "input_ids":
        return "the model has its own way to generate"
    if not private.transformers.takes_standard_cache(model):  # RWKV's, which the probe does not see, mixes the rows
        return "the model has its own kind of cache"
    for adapter in root.peft_config.values() if huggingface.is_peft(root) else ():
        if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None):
            return "an adapter adds inputs of its own"
    for module in model.modules():
        kinds = str(vars(module).get("rope_type"))  # it may be a dict, by the type of layer
        if "dynamic" in kinds or "longrope" in kinds:
            return "the rotary embedding depends on the batch's largest position"
    return ""


def _obstacle_in_settings(settings: Any) -> str:
    defaults = private.transformers.default_generation_settings(settings)
    for name, value in vars(settings).items():
        if name in _BY_ROW or name.startswith("_") or value is None or value is False:
            continue
        if not isinstance(value, int | float | str) or value != defaults.get(name):
            return f"{name} is set"
    if settings.cache_implementation not in (None, "dynamic"):
        return f"the cache is {settings.cache_implementation}"
    if not isinstance(settings.decoder_start_token_id, int | None):
        return "each row has a decoder_start_token_id"
    if settings.num_beams > 1 and (settings.do_sample or settings.stop_strings or settings.return_dict_in_generate):
        return "beam search samples, has stop strings, or returns more than the tokens"
    if settings.stop_strings and settings.eos_token_id is None:
        return "without an eos_token_id, a row goes on after its stop string"
    return ""
