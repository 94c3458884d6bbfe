"""The options that decide a run's result. They are stored with the run, so that `--resume` uses the same ones."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from stagewise.errors import ConfigError

ROWS = 8
"""The default batch size."""
LORA_RANK = 16
_ENDS = ("steps", "epochs")
"""The options that say when a run ends. Only these may change on resuming."""


@dataclass(frozen=True)
class Recipe:
    """The options of a run. stagewise-run.json stores them under these fields' names."""

    model: str
    data: str
    """The size and the checksum of the training data."""
    lr: float
    steps: int | None = None
    epochs: int | None = None
    batch_size: int = ROWS
    max_length: int | None = None
    warmup: float = 0
    """A number of steps, or a share of all steps if it is below 1."""
    lora: bool = False
    lora_rank: int = LORA_RANK
    seed: int = 0
    precision: str | None = None
    schedule: str | None = None
    """The schedule's name if it is asynchronous. The synchronous ones all give the same result."""
    quantize: str | None = None
    """Format 2 has added this field, and format 3 those that follow."""
    decay: str = "none"
    weight_decay: float = 0.0
    clip_norm: float | None = None
    """It is 0 for no clipping, and None for the default."""
    lora_alpha: float | None = None
    lora_dropout: float = 0.0
    lora_targets: str | None = None
    """The names of the layers, sorted and joined by commas."""
    pack: bool = False
    eval_share: float | None = None

    @property
    def needs_total_steps(self) -> bool:
        """Whether the learning rate depends on the length of the whole run."""
        return self.decay != "none" or 0 < self.warmup < 1


def recipe_for(options: dict[str, Any], saved: Recipe | None) -> Recipe:
    """Return the recipe for the command's `options`, in which None stands for an option that was left out.

    A resumed run keeps its `saved` recipe, and an option that contradicts it is refused, except for steps and epochs.
    """
    explicit = {name: value for name, value in options.items() if value is not None}
    if saved is None:
        explicit.setdefault("lr", 2e-4 if explicit.get("lora") else 5e-5)
        return Recipe(**explicit)
    changed = [name for name, value in explicit.items() if name not in _ENDS and value != getattr(saved, name)]
    if changed:
        differences = "; ".join(
            f"{_flag(name)} was {_shown(getattr(saved, name))} and is {_shown(explicit[name])}" for name in changed
        )
        raise ConfigError(
            f"--resume goes on with the same run, but {differences}. "
            "Give the same, or start a new run from this one's model, with another --output."
        )
    if explicit.keys().isdisjoint(_ENDS):
        return saved
    recipe = dataclasses.replace(saved, steps=explicit.get("steps"), epochs=explicit.get("epochs"))
    if recipe != saved and saved.needs_total_steps:
        raise ConfigError(
            "This run's learning rate follows from its length, through --decay or a share for --warmup, so --steps and "
            "--epochs must stay. Leave them out, or start a new run from this one's model, with another --output."
        )
    return recipe


def _flag(name: str) -> str:
    """Return what a message calls the recipe's field `name`."""
    if name in ("model", "data"):
        return f"the {name}"
    return "--eval's share" if name == "eval_share" else f"--{name.replace('_', '-')}"


def _shown(value: object) -> object:
    """Return how a message shows an option's value."""
    if value is None or value is False:
        return "left out"
    if value is True:
        return "given"
    return value
