"""Switch a model between train and eval mode, and leave in eval mode what the user has put there.

`root.train()` alone would switch on the dropout of a frozen teacher. The modes cannot simply be left alone either,
since evaluation changes them, and since `from_pretrained` returns in eval mode a model that is about to be trained.
"""

from collections.abc import Iterable

from torch import nn

from stagewise.model import huggingface


class Modes:
    """The modes of a model's modules. `keep_eval` names further modules that stay in eval mode."""

    def __init__(self, root: nn.Module, keep_eval: Iterable[str] = ()) -> None:
        self._root = root
        self._named = {module for name in keep_eval for module in root.get_submodule(name).modules()}
        self._chosen: set[nn.Module] = set()
        self._training: bool | None = None
        self._applied: list[tuple[nn.Module, bool]] = []

    def set(self, training: bool) -> None:
        """Put the model into that mode. What the user has changed since the last call counts as their choice."""
        if self._is_stale():
            self._note_choices()
        elif training == self._training:
            return
        self._root.train(training)
        kept = self._chosen | self._named
        wanted = {module: module.training and module not in kept for module in self._root.modules()}
        # Parents come first, since train() also sets the children. A module may override it, so it is called.
        for _, module in self._root.named_modules(remove_duplicate=False):
            if module.training != wanted[module]:
                module.train(wanted[module])
        self._training = training
        self._applied = [(module, module.training) for module in wanted]

    def kept_in_eval(self) -> frozenset[str]:
        """Return the names of the modules that the user has chosen to leave in eval mode."""
        if self._is_stale():
            self._note_choices()
        return frozenset(name for name, module in self._root.named_modules() if module in self._chosen)

    def _is_stale(self) -> bool:
        return self._training is None or any(module.training != mode for module, mode in self._applied)

    def _note_choices(self) -> None:
        if not self._root.training:  # then eval mode is no choice for any one module
            self._chosen = {module for module in self._chosen if not module.training}
            return
        self._chosen = {module for module in self._root.modules() if not module.training}
        for module in self._root.modules():
            if _is_loaded_for_training(module):
                self._chosen.difference_update(module.modules())


def _is_loaded_for_training(module: nn.Module) -> bool:
    """Return whether this is a transformers model with trainable weights, in the mode that `from_pretrained` left."""
    model = huggingface.unwrapped(module)
    if model.training or not huggingface.is_pretrained(model):
        return False
    return any(parameter.requires_grad for parameter in module.parameters())
