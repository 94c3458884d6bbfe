"""What decides a run's result. It is stored with the run, so that `--resume` goes on with the very same."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from stagewise.errors import ConfigError

ROWS, LORA_RANK = 8, 16
_ENDS = ("steps", "epochs")


@dataclass(frozen=True)
class Recipe:
    model: str
    data: str
    """Its size and checksum."""
    lr: float
    steps: int | None = None
    epochs: int | None = None
    batch_size: int = ROWS
    max_length: int | None = None
    warmup: int = 0
    lora: bool = False
    lora_rank: int = LORA_RANK
    seed: int = 0
    precision: str | None = None
    schedule: str | None = None
    """If it is asynchronous."""


def recipe_for(given: dict[str, Any], saved: Recipe | None) -> Recipe:
    """None stands for an option that was left out. Of a saved recipe, only the end can change."""
    own = {name: value for name, value in given.items() if value is not None}
    if saved is None:
        own.setdefault("lr", 2e-4 if own.get("lora") else 5e-5)
        return Recipe(**own)
    if changed := [name for name, value in own.items() if name not in _ENDS and value != getattr(saved, name)]:
        found = "; ".join(
            f"{_flag(name)} was {_shown(getattr(saved, name))} and is {_shown(own[name])}" for name in changed
        )
        raise ConfigError(
            f"--resume goes on with the same run, but {found}. "
            "Give the same, or start a new run from this one's model, with another --output."
        )
    if own.keys().isdisjoint(_ENDS):
        return saved
    return dataclasses.replace(saved, steps=own.get("steps"), epochs=own.get("epochs"))


def _flag(name: str) -> str:
    return f"the {name}" if name in ("model", "data") else f"--{name.replace('_', '-')}"


def _shown(value: object) -> object:
    return ("given" if value else "left out") if value is None or isinstance(value, bool) else value
