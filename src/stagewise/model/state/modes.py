"""Switch a model between train and eval mode, and leave in eval mode what the user has put there.

`root.train()` alone would switch on the dropout of a frozen teacher. The modes cannot simply be left alone either,
since evaluation changes them, and since `from_pretrained` returns in eval mode a model that is about to be trained.
"""

import contextlib
from collections.abc import Collection, Iterable, Iterator

from torch import nn

from stagewise.model import diffusers, huggingface


class Modes:
    """Switches the modes of a model's modules.

    A module that the user has put in eval mode stays there, and so do the modules named in `keep_eval`.
    """

    def __init__(self, root: nn.Module, keep_eval: Iterable[str] = ()) -> None:
        self._root = root
        self._keep_eval = {module for name in keep_eval for module in root.get_submodule(name).modules()}
        self._user_eval: set[nn.Module] = set()
        self._training: bool | None = None
        self._applied: list[tuple[nn.Module, bool]] = []
        self._is_fixed = False

    def set(self, training: bool) -> None:
        """Put the model into train or eval mode. A mode changed since the last call counts as the user's choice."""
        if self._is_fixed:
            return
        if self._is_stale():
            self._note_choices()
        elif training == self._training:
            return
        self._root.train(training)
        kept = self._user_eval | self._keep_eval
        wanted = {module: module.training and module not in kept for module in self._root.modules()}
        # Call train(), since a module may override it. Parents come first, since train() also sets the children.
        for _, module in self._root.named_modules(remove_duplicate=False):
            if module.training != wanted[module]:
                module.train(wanted[module])
        self._training = training
        self._applied = [(module, module.training) for module in wanted]

    @contextlib.contextmanager
    def fixed(self, in_eval: Collection[str]) -> Iterator[None]:
        """Within the context, just the named modules and those of `keep_eval` are in eval mode, whatever is `set`."""
        flipped = [
            module
            for name, module in self._root.named_modules()
            if module.training == (name in in_eval or module in self._keep_eval)
        ]
        for module in flipped:
            module.training = not module.training
        self._is_fixed = True
        try:
            yield
        finally:
            self._is_fixed = False
            for module in flipped:
                module.training = not module.training

    def kept_in_eval(self) -> frozenset[str]:
        """Return the names of the modules that the user has chosen to leave in eval mode."""
        if self._is_stale():
            self._note_choices()
        return frozenset(name for name, module in self._root.named_modules() if module in self._user_eval)

    def _is_stale(self) -> bool:
        """Return whether `set` has not run yet, or someone else has changed a mode since it did."""
        return self._training is None or any(module.training != mode for module, mode in self._applied)

    def _note_choices(self) -> None:
        """Work out, from the present modes, which modules the user wants in eval mode."""
        if not self._root.training:  # the whole model is in eval mode, which singles out no module
            self._user_eval = {module for module in self._user_eval if not module.training}
            return
        self._user_eval = {module for module in self._root.modules() if not module.training}
        for module in self._root.modules():
            if _is_loaded_for_training(module):
                self._user_eval.difference_update(module.modules())


def _is_loaded_for_training(module: nn.Module) -> bool:
    """Return whether this is a Hugging Face model with trainable weights, in the mode that `from_pretrained` left."""
    model = huggingface.unwrapped(module)
    if model.training or not (huggingface.is_pretrained(model) or diffusers.is_model(model)):
        return False
    return any(parameter.requires_grad for parameter in module.parameters())
