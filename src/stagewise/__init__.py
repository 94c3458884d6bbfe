"""Pipeline parallelism for PyTorch, with the unsplit model's results."""

from stagewise.errors import ConfigError, PipelineError, RankError
from stagewise.model.front import Lazy
from stagewise.model.scope import add_loss, log_metric
from stagewise.pipeline import Pipeline
from stagewise.plan.schedule import Schedule
from stagewise.runtime.batch import Microbatches, Whole

__all__ = [
    "ConfigError",
    "Lazy",
    "Microbatches",
    "Pipeline",
    "PipelineError",
    "RankError",
    "Schedule",
    "Whole",
    "add_loss",
    "log_metric",
]
