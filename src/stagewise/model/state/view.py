"""The view of one rank's modules that `Pipeline.on_ranks` passes to the user's function."""

from typing import Any

from torch import nn

from stagewise import private


class RankModules(nn.ModuleDict):
    """Holds one rank's modules under their original names. Any other attribute is read from, or set on, the model."""

    def __init__(self, root: nn.Module) -> None:
        super().__init__()
        vars(self)["_root"] = root

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            root = vars(self).get("_root")
            # A parameter of the root itself was found above if this rank holds it. Otherwise it has no data here.
            if root is None or name.startswith("__") or name in private.parameter_table(root):
                raise
            return getattr(root, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or "_root" not in vars(self):
            super().__setattr__(name, value)
        else:
            setattr(vars(self)["_root"], name, value)
