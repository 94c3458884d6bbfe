"""What `on_ranks` shows of the model."""

from typing import Any

from torch import nn

from stagewise import private


class RankModules(nn.ModuleDict):
    """One rank's modules, under their original names. Its other attributes are those of the model's root."""

    def __init__(self, root: nn.Module) -> None:
        super().__init__()
        vars(self)["_root"] = root

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            root = vars(self).get("_root")
            # The root's own weights are among this dict's if the rank holds them, and else have no data here.
            if root is None or name.startswith("__") or name in private.parameter_table(root):
                raise
            return getattr(root, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or "_root" not in vars(self):
            super().__setattr__(name, value)
        else:
            setattr(vars(self)["_root"], name, value)
