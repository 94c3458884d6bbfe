"""`transformers.Trainer` and its subclasses, such as TRL's, on a pipeline. See docs/trainers.md."""

from typing import Any, TypeVar

import transformers

from stagewise.errors import ConfigError
from stagewise.integrations.model import check_options
from stagewise.integrations.transformers.trainer import PipelinedTrainer
from stagewise.integrations.transformers.trl import PipelinedTRL

__all__ = ["pipelined"]

T = TypeVar("T")


def pipelined(cls: type[T], **options: Any) -> type[T]:
    """Return a subclass of a `Trainer` class that runs its model on a pipeline. It has the same constructor.

    The result is that of the unmodified trainer with the same arguments, in as many processes as there are replicas.
    The accumulation batches are the microbatches. The trainer also gets `pipe`, which is the `sw.Pipeline` once that
    has started, and `close_pipeline()`, which frees the workers.

    Example:
        trainer = pipelined(SFTTrainer)(model=model, args=args, train_dataset=data)
        trainer.train()

    Args:
        cls: `transformers.Trainer` or a subclass.
        **options: Options of `sw.Pipeline`, such as `ranks`, `replicas`, `schedule` or `weights`. The trainer's
            arguments decide the optimizer, the clipping and the precision.

    Returns:
        The subclass. You may subclass it further.

    Raises:
        ConfigError: `cls` is no `Trainer` class, or an option is unknown or is the trainer's to decide. The subclass's
            constructor raises it for arguments that cannot work on a pipeline, such as `deepspeed` and `fsdp`.
    """
    if not (isinstance(cls, type) and issubclass(cls, transformers.Trainer)):
        raise ConfigError(f"pipelined takes a Trainer class, but got {cls!r}. Write pipelined(Trainer)(model, ...).")
    if issubclass(cls, PipelinedTrainer):
        raise ConfigError(f"{cls.__name__} is pipelined already. Give all options to one call of pipelined.")
    check_options(options)
    is_trl = any(base.__module__.startswith("trl.") for base in cls.__mro__)
    attributes = {"pipeline_options": options, "__doc__": cls.__doc__, "__module__": cls.__module__}
    return type(cls.__name__, (PipelinedTRL if is_trl else PipelinedTrainer, cls), attributes)
