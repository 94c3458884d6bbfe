"""Read a model's weights from a file, or from a Hugging Face folder, sharded or not."""

import copy
from collections.abc import Collection, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.checkpoint import adapters
from stagewise.checkpoint.weight_files import StoredTensors, warn_of_extra
from stagewise.errors import ConfigError, listing
from stagewise.model import huggingface, randomness
from stagewise.model.state.tensors import Tensors
from stagewise.private.transformers import Conversion


class WeightFiles:
    """Checks from the files' headers alone that they fit the model, and have every saved tensor among `needed`."""

    def __init__(self, path: str, root: nn.Module, needed: Collection[str]) -> None:
        self._tensors, self._stored = Tensors(root), StoredTensors(Path(path))
        shapes, state, base = self._stored.shapes, root.state_dict(keep_vars=True), huggingface.unwrapped(root)
        self._targets: dict[str, set[str]] = {}
        """The tensors that a stored one goes to."""
        base_names, from_adapter = adapters.base_names(root, list(self._tensors.names)), adapters.loaded(root)
        for key, name in self._tensors.names.items():
            for stored_key in (key, base_names[key]):
                self._targets.setdefault(stored_key, set()).update({name} - from_adapter)
        if pretrained := huggingface.is_pretrained(base):
            known = state | {base_names[key]: value for key, value in state.items() if key in base_names}
            conversions = private.transformers.conversions(base, shapes, known)
        else:
            conversions = [Conversion([key], lambda read, key=key: {key: read(key)}) for key in shapes]  # type: ignore[misc]
        self._conversions: list[tuple[Conversion, set[str]]] = []
        extra, misshapen = [], []
        for conversion in conversions:
            try:
                made = conversion.convert(lambda key: torch.empty(shapes[key], device="meta"))
            except Exception:
                misshapen += conversion.keys
                continue
            extra += [
                k for k in made if k not in self._targets and not (pretrained and huggingface.is_obsolete(base, k))
            ]
            filled = {name: key for key in made for name in self._targets.get(key, ())}
            wrong = {key: self._tensors[name].shape for name, key in filled.items()}
            misshapen += [
                f"{key} ({list(made[key].shape)} for {list(s)})" for key, s in wrong.items() if made[key].shape != s
            ]
            self._conversions.append((conversion, set(filled)))
        self.names = {name for _, names in self._conversions for name in names}
        """The tensors that the files have."""
        saved = dict.fromkeys(self._tensors.names[key] for key in state if key in self._tensors.names)
        missing = [name for name in saved if name not in self.names and name in needed]
        faults = {"missing": missing, "not in the model": extra, "of another shape": misshapen}
        self.extra = extra
        """The stored tensors that the model has no place for."""
        # As for transformers itself, those alone are no fault: a folder may also have a value head, for example.
        if missing or misshapen or (extra and not pretrained):
            found = [f"{what}: {listing(keys, 30)}" for what, keys in faults.items() if keys]
            advice = f"The weights in {path} do not fit the model. Build it as it was when they were saved."
            raise ConfigError("\n  ".join([advice, *found]))

    def read(self, wanted: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        """One at a time. A tied tensor that is stored twice comes twice."""
        for conversion, names in self._conversions:
            if not names.isdisjoint(wanted):
                for key, tensor in conversion.convert(self._read).items():
                    for count, name in enumerate(self._targets.get(key, set()).intersection(wanted)):
                        yield name, (tensor.clone() if count else tensor).contiguous()

    def _read(self, key: str) -> Tensor:
        return self._stored.read(key)


def survey_files(path: str, root: nn.Module) -> tuple[set[str], dict[str, Tensor]]:
    """The tensors to read from the files, and those that had to be rebuilt.

    In a model on the meta device, what the user has made for real, such as a new head, need not be in the files.
    """
    tensors, unmade = Tensors(root), adapters.unmade(root)
    hollow = {name for name, tensor in tensors.items() if tensor.is_meta}
    files = WeightFiles(path, root, (hollow or set(tensors)) - unmade)
    if files.extra:
        warn_of_extra(path, files.extra)
    stored = {name for name in files.names if not (hollow and name not in hollow and private.peft.is_copy(name))}
    return stored, _rebuilt_buffers(root, stored | unmade) | _new_adapters(root, unmade - stored)


def _new_adapters(root: nn.Module, names: set[str]) -> dict[str, Tensor]:
    if not names:
        return {}
    model = _hollow_copy(root)
    with randomness.preserved([torch.device("cpu")]):
        adapters.make(model)
    return {name: tensor for name, tensor in Tensors(model).items() if name in names}


def _rebuilt_buffers(root: nn.Module, stored: Collection[str]) -> dict[str, Tensor]:
    """The buffers on the meta device that no file has, as the modules' own initialisers make them."""
    names = [name for name, tensor in Tensors(root).items() if tensor.is_meta and name not in stored]
    strays = [
        f"{prefix}.{key}".lstrip(".")
        for prefix, module in root.named_modules()
        for key, value in vars(module).items()
        if isinstance(value, Tensor) and value.is_meta and value.grad_fn is None
    ]
    # What an initialiser leaves alone keeps its filling, and so differs between the two.
    first, second = (_initialized(root, names, filling) for filling in (0, 1)) if names else ({}, {})
    if lost := strays + [name for name in names if first[name].is_meta or not torch.equal(first[name], second[name])]:
        raise ConfigError(
            f"These tensors are on the meta device and in no file, so their values are unknown: {listing(lost)}. "
            'Make them with device="cpu", save them with the weights, or fill them in reset_parameters().'
        )
    return first


def _initialized(root: nn.Module, names: list[str], filling: int) -> dict[str, Tensor]:
    model = _hollow_copy(root)
    tensors = Tensors(model)
    for name in names:
        for table, key in tensors.places[name]:
            table[key] = torch.full_like(tensors[name], filling, device="cpu")
    with torch.no_grad(), randomness.preserved([torch.device("cpu")]):
        torch.default_generator.manual_seed(0)
        for module in model.modules():
            if hasattr(module, "reset_parameters") and any(not b.is_meta for b in module.buffers(recurse=False)):
                module.reset_parameters()  # type: ignore[operator]
        huggingface.initialize(model)
    return {name: tensors[name] for name in names}


def _hollow_copy(root: nn.Module) -> nn.Module:
    return copy.deepcopy(root, {id(t): type(t)(t.detach().to("meta")) for t in root.parameters()})
