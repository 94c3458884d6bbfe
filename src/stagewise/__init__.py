"""Pipeline parallelism for PyTorch that gives the unsplit model's results. Start with `help(stagewise.Pipeline)`.

Names are imported when they are first used, so that the command's help and its launcher do not wait for torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stagewise.batch.arguments import Along as Along
    from stagewise.batch.arguments import Microbatches as Microbatches
    from stagewise.batch.arguments import Whole as Whole
    from stagewise.checkpoint.merging import merge_adapter as merge_adapter
    from stagewise.errors import ConfigError as ConfigError
    from stagewise.errors import PipelineError as PipelineError
    from stagewise.errors import RankError as RankError
    from stagewise.estimate.hardware import Hardware as Hardware
    from stagewise.estimate.make import make_plan as make_plan
    from stagewise.model.experts import Experts as Experts
    from stagewise.model.front import Lazy as Lazy
    from stagewise.model.graph import Graph as Graph
    from stagewise.model.marker import cut as cut
    from stagewise.model.module.step import StepContext as StepContext
    from stagewise.model.scope import add_loss as add_loss
    from stagewise.model.scope import log_metric as log_metric
    from stagewise.model.scope import pop as pop
    from stagewise.model.scope import stash as stash
    from stagewise.options.loss_scale import LossScale as LossScale
    from stagewise.pipeline import Pipeline as Pipeline
    from stagewise.plan.make import make_schedule as make_schedule
    from stagewise.plan.plan import Plan as Plan
    from stagewise.plan.schedule import Schedule as Schedule

_MODULES = {
    "Along": "batch.arguments",
    "ConfigError": "errors",
    "Experts": "model.experts",
    "Graph": "model.graph",
    "Hardware": "estimate.hardware",
    "Lazy": "model.front",
    "LossScale": "options.loss_scale",
    "Microbatches": "batch.arguments",
    "Pipeline": "pipeline",
    "PipelineError": "errors",
    "Plan": "plan.plan",
    "RankError": "errors",
    "Schedule": "plan.schedule",
    "StepContext": "model.module.step",
    "Whole": "batch.arguments",
    "add_loss": "model.scope",
    "cut": "model.marker",
    "log_metric": "model.scope",
    "make_plan": "estimate.make",
    "make_schedule": "plan.make",
    "merge_adapter": "checkpoint.merging",
    "pop": "model.scope",
    "stash": "model.scope",
}
__all__ = list(_MODULES)

if not TYPE_CHECKING:  # a type checker that saw `__getattr__` would accept any name

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'stagewise' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"stagewise.{_MODULES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULES})
