"""The contexts of ZeRO-3 that programs enter whatever their stage is. Pipelines never shard their parameters."""

import contextlib
from typing import Any

from stagewise.compat.deepspeed.errors import NotCoveredError


def Init(*args: Any, enabled: bool = True, **kwargs: Any) -> contextlib.AbstractContextManager[None]:
    """Return a context that does nothing, as DeepSpeed's does with `enabled=False`. Refuse an enabled one."""
    if enabled:
        raise NotCoveredError(
            "deepspeed.zero.Init shards the parameters, which DeepSpeed's pipelines cannot train. Give it "
            'enabled=False and use LayerSpec, or use stagewise.Pipeline with shard="parameters".'
        )
    return contextlib.nullcontext()


def GatheredParameters(*args: Any, **kwargs: Any) -> contextlib.AbstractContextManager[None]:
    """Return a context that does nothing, since every parameter is whole."""
    return contextlib.nullcontext()
