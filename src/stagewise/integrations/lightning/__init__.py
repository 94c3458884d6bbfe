"""A Lightning strategy that runs a `LightningModule` on a pipeline. See docs/trainers.md."""

from stagewise.integrations.lightning.strategy import PipelineStrategy

__all__ = ["PipelineStrategy"]
