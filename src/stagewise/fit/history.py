"""What has been done to a pipeline outside `fit`, from which `fit` tells where the user means it to go on."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from stagewise.runtime.saving.checkpoints import Loaded


class Ending(NamedTuple):
    """How a call of `fit` left the pipeline."""

    steps: int | None
    """The pipeline's, or None if its workers were lost."""
    checkpoint: Path | None
    """The one that has the pipeline's state. After an exception, none has."""


@dataclass
class History:
    endings: dict[Path, Ending] = field(default_factory=dict)
    """For each folder that `fit` has used since the user's last load, how its last call ended."""
    loaded: Loaded | None = None
    """What the user has loaded since the last call of `fit` with a folder. The fields below count from there too."""
    model_only: bool = False
    lr: float | None = None
    """The rate that the user has set."""
    new_weights: bool = False
    """Whether the user has called `load_state_dict`."""

    @property
    def edited(self) -> bool:
        return self.lr is not None or self.new_weights

    def note_load(self, loaded: Loaded, model_only: bool) -> None:
        if model_only or "fit" not in loaded.caller:  # `extra` may be large, and fit will not need it
            loaded = loaded._replace(caller={})
        self.endings.clear()
        self.loaded, self.model_only, self.new_weights = loaded, model_only, False
        if not model_only:
            self.lr = None

    def note_fit(self, path: Path, ending: Ending) -> None:
        self.endings[path.resolve()] = ending
        self.loaded, self.model_only, self.lr, self.new_weights = None, False, None, False
