"""Implement `weights=`: match the tensors in a file or a Hugging Face folder to a model, and read them one by one."""

import copy
import logging
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.checkpoint import adapters, libraries, quantizing
from stagewise.errors import ConfigError, listing, refuse_faults
from stagewise.model import huggingface, randomness
from stagewise.model.state import quantized
from stagewise.model.state.tensors import Tensors
from stagewise.private.transformers import Conversion
from stagewise.utils.saved_adapters import loaded_names
from stagewise.utils.weight_files import StoredTensors, warn_of_extra

logger = logging.getLogger(__name__)

_EXPERT = re.compile(r"experts\.(\d+)\.")

Share = tuple[range, int]
"""Some of a layer's experts, and the number of all."""


class WeightFiles:
    """The weights at `path`, matched to the model `root`.

    The constructor reads only the files' headers. It raises `ConfigError` unless the stored tensors fit the model, and
    include every tensor of the state dict that is among `needed`.

    A *key* names a tensor in the files, and a *name* is the first name that a tensor has in the model. A conversion
    turns stored tensors into the model's layout, since files keep the names and layouts of older releases.

    A quantised weight is read packed. The files may have it quantised, or else it is quantised as it is read.
    """

    def __init__(self, path: str, root: nn.Module, needed: Collection[str]) -> None:
        tensors = Tensors(root)
        state, base = root.state_dict(keep_vars=True), huggingface.unwrapped(root)
        library = libraries.library_of(base)
        self._stored = StoredTensors(Path(path), library.file_names) if library else StoredTensors(Path(path))
        self.path, self.stamps = path, self._stored.stamps
        self._root, self._layers, self._forms = root, tensors.layers, tensors.forms()
        self._companions = quantizing.companions(self._stored.shapes)
        further_keys = {key for keys in self._companions.values() for key in keys}
        keys = [key for key in self._stored.shapes if key not in further_keys]
        base_names, from_adapter = adapters.base_names(root, list(tensors.names)), loaded_names(root)
        self._targets: dict[str, set[str]] = {}
        """For each converted key, the names of the tensors that it fills. Those from a saved adapter are left out."""
        for alias, name in tensors.names.items():
            for key in (alias, base_names[alias]):
                self._targets.setdefault(key, set()).update({name} - from_adapter)
        if library:
            expected = state | {base_names[alias]: value for alias, value in state.items() if alias in base_names}
            conversions = library.conversions(base, keys, expected)
        else:
            conversions = [libraries.renaming(key, key) for key in keys]
        self._conversions: list[tuple[Conversion, set[str]]] = []
        """Each conversion, with the names of the tensors that it fills."""
        self.extra: list[str] = []
        """The keys of the stored tensors that the model has no place for."""
        self.stored_quantized: dict[str, str] = {}
        """The key of each weight that the files have quantised, by its name."""
        misshapen = []
        for conversion in conversions:
            try:
                converted = conversion.convert(lambda key: torch.empty(self._stored.shapes[key], device="meta"))
            except Exception as error:  # transformers' converters may raise anything for shapes that they cannot join.
                logger.info("Cannot convert %s in %s to the model's layout: %r", conversion.keys, path, error)
                misshapen += conversion.keys
                continue
            self.extra += [
                key
                for key in converted
                if key not in self._targets and not (library and library.is_obsolete(base, key))
            ]
            key_of = {name: key for key in converted for name in self._targets.get(key, ())}
            shapes = {key: self._plain_shape(name, tensors[name]) for name, key in key_of.items()}
            if key_of and not self._companions.keys().isdisjoint(conversion.keys):
                self._note_quantized(conversion, list(key_of))
                shapes = {}  # they follow from the weight's form, which is checked by itself
            misshapen += [
                f"{key} ({list(converted[key].shape)} for {list(shape)})"
                for key, shape in shapes.items()
                if converted[key].shape != shape
            ]
            self._conversions.append((conversion, set(key_of)))
        self.names = {name for _, names in self._conversions for name in names}
        """The names of the model's tensors that the files have."""
        in_state_dict = dict.fromkeys(tensors.names[alias] for alias in state if alias in tensors.names)
        missing = [name for name in in_state_dict if name not in self.names and name in needed]
        # Like the libraries, accept extra tensors for their models: a folder may also have a value head, for example.
        if missing or misshapen or (self.extra and not library):
            refuse_faults(
                f"The weights in {path} do not fit the model. Build it as it was when they were saved.",
                {"missing": missing, "not in the model": self.extra, "of another shape": misshapen},
                limit=30,
            )

    def read(
        self, wanted: Collection[str], device: torch.device | str = "cpu", shares: Mapping[str, Share] | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        """Read and yield each `wanted` name with its tensor. A tied tensor that is stored twice comes twice.

        The tensors are on the CPU, but are quantised on `device`, as their library would do. Of the experts'
        parameters in `shares`, only those experts are read if the files' layout allows it.
        """
        for conversion, names in self._conversions:
            if not names.isdisjoint(wanted):
                share = (shares or {}).get(min(names))
                converted = self._read_share(conversion, *share) if share else None
                for key, tensor in (converted or conversion.convert(self._read_key)).items():
                    for count, name in enumerate(self._targets.get(key, set()).intersection(wanted)):
                        if name in self._forms:
                            yield name, self._packed(name, tensor, device)
                        else:
                            yield name, (tensor.clone() if count else tensor).contiguous()

    def stored_form(self, name: str) -> quantized.Form:
        """Return the form of a weight in `stored_quantized`, or raise `ConfigError` if its layer cannot take that."""
        key, own = self.stored_quantized[name], self._forms[name]
        form = quantized.form_of(quantizing.stored_weight(key, self._companions[key], self._stored.outline))
        assert form is not None
        if fault := quantizing.mismatch(form, own):
            raise ConfigError(f"The stored {key} does not fit the model, since {fault}.")
        return form

    def _read_share(self, conversion: Conversion, experts: range, total: int) -> dict[str, Tensor] | None:
        """Convert only some experts, which are stored either each by itself or stacked. Otherwise return None."""
        numbers = {key: int(match[1]) for key in conversion.keys if (match := _EXPERT.search(key))}
        is_stacked = all(self._stored.shapes[key][:1] == [total] for key in conversion.keys)
        if len(numbers) == len(conversion.keys) and set(numbers.values()) == set(range(total)):
            converted = conversion.convert(lambda key: self._stored.read(key) if numbers[key] in experts else None)
        elif is_stacked and not numbers:
            converted = conversion.convert(lambda key: self._stored.read(key, slice(experts.start, experts.stop)))
        else:
            return None
        return converted if all(len(tensor) == len(experts) for tensor in converted.values()) else None

    def _read_key(self, key: str) -> Tensor:
        return quantizing.stored_weight(key, self._companions.get(key, []), self._stored.read)

    def _packed(self, name: str, tensor: Tensor, device: torch.device | str) -> Tensor:
        if not quantized.is_quantized(tensor):
            tensor = quantizing.quantize(name, tensor.to(device), self._forms[name], self._layers[name], self._root)
        return quantized.checked_pack(name, self._forms[name], tensor)

    def _plain_shape(self, name: str, tensor: Tensor) -> torch.Size:
        return quantizing.plain_shape(self._forms[name], self._layers[name]) if name in self._forms else tensor.shape

    def _note_quantized(self, conversion: Conversion, names: list[str]) -> None:
        """Record that the tensors `names` are stored quantised, or raise `ConfigError` if they cannot be read so."""
        key = conversion.keys[0]
        if any(name not in self._forms for name in names):
            raise ConfigError(
                f"{key} in {self.path} is quantised, but the model's layer is not. Build the model with the folder's "
                "quantization_config, or give the weights that it was made from."
            )
        stand_in = torch.empty(self._stored.shapes[key], device="meta")
        if len(conversion.keys) > 1 or any(
            new is not stand_in for new in conversion.convert(lambda _: stand_in).values()
        ):
            raise ConfigError(
                f"{key} in {self.path} is quantised in a layout that the model no longer has. Give the weights that it "
                "was made from."
            )
        self.stored_quantized |= dict.fromkeys(names, key)


def check_weight_files(path: str, root: nn.Module) -> tuple[set[str], dict[str, Tensor]]:
    """Check the weights at `path` against the model, and decide where each tensor's values come from.

    Return the names of the tensors to read from the files, and the values of the meta tensors that no file has: rebuilt
    buffers and new LoRA matrices. If the model is on the meta device, the files may lack a tensor that the user has
    created on a real device, such as a new head.
    """
    tensors = Tensors(root)
    lora_names = set(adapters.uninitialized(root))
    on_meta = {name for name, tensor in tensors.items() if tensor.is_meta}
    for name in on_meta:
        quantized.expect(tensors[name], None)
    files = WeightFiles(path, root, needed=(on_meta or set(tensors)) - lora_names)
    for name in on_meta.intersection(files.stored_quantized):  # as in transformers, the files' settings count
        quantized.expect(tensors[name], files.stored_form(name))
    if files.extra:
        warn_of_extra(path, files.extra)
    # In a model on the meta device, a real tensor in `modules_to_save` has the user's values, and keeps them.
    stored = {name for name in files.names if not (on_meta and name not in on_meta and private.peft.is_copy(name))}
    return stored, _rebuilt_buffers(root, stored | lora_names) | _new_adapters(root, lora_names - stored)


def _new_adapters(root: nn.Module, names: set[str]) -> dict[str, Tensor]:
    """Return initial values for the LoRA matrices `names`. The model and torch's generator stay as they are."""
    if not names:
        return {}
    model = _meta_copy(root)
    with randomness.preserved([torch.device("cpu")]):
        adapters.initialize(model)
    return {name: tensor for name, tensor in Tensors(model).items() if name in names}


def _rebuilt_buffers(root: nn.Module, provided: Collection[str]) -> dict[str, Tensor]:
    """Return values from the modules' own initialisers for the meta buffers that are not among `provided`.

    Raise `ConfigError` if no initialiser fills such a buffer, or if a plain attribute holds a meta tensor.
    """
    names = [name for name, tensor in Tensors(root).items() if tensor.is_meta and name not in provided]
    unknown = list(_meta_attributes(root))
    # A buffer that the initialisers leave alone keeps its fill value, and so differs between the two trials.
    first, second = (_run_initializers(root, names, fill_value) for fill_value in (0, 1))
    unknown += [name for name in names if first[name].is_meta or not torch.equal(first[name], second[name])]
    if unknown:
        raise ConfigError(
            f"These tensors are on the meta device and in no file, so their values are unknown: {listing(unknown)}. "
            'Make them with device="cpu", save them with the weights, or fill them in reset_parameters(). Or build the '
            "model under accelerate's init_empty_weights(), which puts only the parameters on the meta device."
        )
    return first


def _meta_attributes(root: nn.Module) -> Iterator[str]:
    """Yield the names of the plain attributes that hold a meta tensor, by itself or in a list or a tuple."""
    registered = {id(tensor) for tensor in Tensors(root).values()}  # An LSTM keeps its weights in a list too.
    for prefix, module in root.named_modules():
        for key, value in vars(module).items():
            items = [value]
            if isinstance(value, list | tuple):
                items = [item for item in value if id(item) not in registered]
            if any(isinstance(item, Tensor) and item.is_meta and item.grad_fn is None for item in items):
                yield f"{prefix}.{key}".lstrip(".")


def _run_initializers(root: nn.Module, names: list[str], fill_value: int) -> dict[str, Tensor]:
    """In a copy of the model, fill the buffers `names` with `fill_value`, run the initialisers, and return them."""
    if not names:
        return {}
    model = _meta_copy(root)
    tensors = Tensors(model)
    for name in names:
        for table, key in tensors.places[name]:
            table[key] = torch.full_like(tensors[name], fill_value, device="cpu")
    with torch.no_grad(), randomness.preserved([torch.device("cpu")]):
        torch.default_generator.manual_seed(0)
        for module in model.modules():
            if hasattr(module, "reset_parameters") and any(not b.is_meta for b in module.buffers(recurse=False)):
                module.reset_parameters()  # type: ignore[operator]
        for library in libraries.LIBRARIES:
            library.initialize(model)
    return {name: tensors[name] for name in names}


def _meta_copy(root: nn.Module) -> nn.Module:
    """Return a deep copy of the model whose parameters are all on the meta device."""

    def on_meta(weight: Tensor) -> Tensor:
        if form := quantized.form_of(weight, layers[id(weight)]):
            return nn.Parameter(torch.empty(form.shape, dtype=form.dtype, device="meta"), requires_grad=False)
        return type(weight)(weight.detach().to("meta"))

    layers = {id(weight): module for module in root.modules() for weight in module.parameters(recurse=False)}
    return copy.deepcopy(root, {id(weight): on_meta(weight) for weight in root.parameters()})
