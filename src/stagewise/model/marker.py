"""`sw.cut()`, which marks a place in `forward` where a stage is to begin."""

import torch

from stagewise.model import scope


def cut() -> None:
    """Begin a new stage at this point of the model's `forward`.

    Call it between two of the model's blocks. The markers decide the cuts under `split="auto"`, the default, and they
    survive `torch.export`. Outside a pipeline the call does nothing.

    Raises:
        ConfigError: During planning, if the call is within a block or a layer. To cut there, name the module that
            follows the call in `split=`.

    Example:
        def forward(self, x):
            x = self.encoder(x)
            sw.cut()
            return self.decoder(x)
    """
    if torch.compiler.is_exporting():
        torch.ops.stagewise.cut()
    elif current_scope := scope.current():
        current_scope.mark()


# An exported graph holds only operators, so the marker is registered as one.
_library = torch.library.Library("stagewise", "DEF")
_library.define("cut() -> ()")
_library.impl("cut", lambda: None, "CompositeExplicitAutograd")
torch.fx.node.has_side_effect(torch.ops.stagewise.cut.default)  # or it would be removed as dead code
