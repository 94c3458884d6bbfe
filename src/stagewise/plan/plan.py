"""A plan: the partition, placement, schedule and recomputation for one model on one set of ranks."""

import functools
from dataclasses import dataclass, fields, replace

from stagewise.plan import lowered
from stagewise.plan.forecast import Forecast
from stagewise.plan.pictures import Pictured
from stagewise.plan.pictures.sheet import Sheet
from stagewise.plan.programs.lowering import Program
from stagewise.plan.spec import PlanSpec
from stagewise.plan.step import Step
from stagewise.plan.stored import Stored
from stagewise.plan.summary import plan_sheet
from stagewise.plan.validation import validate


@dataclass(frozen=True, repr=False)
class Plan(PlanSpec, Stored, Pictured):
    """How a model is split into stages, which rank runs each stage, and in what order.

    Get a plan from `pipe.plan`, `sw.make_plan` or `Plan.load`, and pass it to `sw.Pipeline(plan=...)` to run it again.
    Print it to see what was chosen and why. A plan is immutable. The constructor checks nothing, whereas loading and
    saving as JSON raise `ConfigError` for fields that contradict each other.

    Args:
        units: The model's indivisible pieces in the order in which they run, with their tensors and costs.
        split: The number of units in each stage.
        placement: The rank of each stage. For a stage that is spread over ranks, this rank updates its weights.
        schedule: The name of a schedule, or a `Schedule`.
        microbatches: The number of microbatches that the plan was made for.
        recompute: Each stage's activation recomputation: "never", "always", "except_last" or "offload".
        tuned: Each rank's actions, reordered to fit the costs. They replace `schedule` for a batch of exactly
            `microbatches`, and may spread one stage's microbatches over several ranks.
        machine: The ranks' speeds, memory limits and links. It is None until the units' costs are known.
        reason: The planner's explanation of its choice.
        remarks: Further sentences to print, such as how the batch is cut.
        grid: The data parallelism, tensor parallelism and precision that the prediction assumes.
        update_every: For an asynchronous schedule, the microbatches between updates, or None for its default.
        reshard: Under ZeRO-2 and ZeRO-3, 0 keeps gradients and weights whole for the step, so that they travel once.
            Any other number cuts each stage into at most that many parts, which are whole only while they run.
            Offloaded frozen weights come to the device in those parts too, and with 0 a stage at a time.
        offload: What waits in host memory: "never", "optimizer", "frozen" or "all".

    Example:
        >>> pipe.plan.save("plan.json")
        >>> plan = sw.Plan.load("plan.json")
        >>> plan.split, plan.placement
        ((3, 3), (0, 1))
    """

    _kind = "plan"

    @functools.cached_property
    def predicted(self) -> Step | None:
        """The expected `seconds`, `idle` fraction and `memory` of a training step, or None while costs are unknown.

        It holds for a batch like the one that the plan was made with.
        """
        return self.forecast.step() if self.machine else None

    @functools.cached_property
    def forecast(self) -> Forecast:
        """The cost model behind `predicted`."""
        return Forecast(self)

    def with_split(self, split: tuple[int, ...]) -> "Plan":
        """Copy the plan with another partition, without checking it.

        Args:
            split: The number of units in each stage. The number of stages must stay the same.

        Returns:
            A new plan, whose other fields are unchanged.
        """
        return self._share_cache(replace(self, split=split))

    def with_recompute(self, ways: tuple[str, ...]) -> "Plan":
        """Copy the plan with other activation recomputation, without checking it.

        Args:
            ways: For each stage, "never", "always", "except_last" or "offload".

        Returns:
            A new plan, whose other fields are unchanged.
        """
        return self._share_cache(replace(self, recompute=ways), "holders", "owners", "rank_stages", "parts")

    def _share_cache(self, variant: "Plan", *properties: str) -> "Plan":
        """Give `variant` the cached properties that still hold for it, because the planner tries hundreds of plans."""
        cached = {name: vars(self)[name] for name in properties if name in vars(self)}
        vars(variant).update(cached, tp_units=self.tp_units)
        return variant

    def programs(self, microbatches: int, backward: bool = True) -> list[Program]:
        """Lower the plan to the instructions that each rank executes for one batch, and check them.

        Args:
            microbatches: The number of microbatches in the batch.
            backward: False to run only forwards, as for inference.

        Returns:
            For each rank, its instructions in order: actions, transfers and collectives.

        Raises:
            PipelineError: The programs would deadlock, or would not do each piece of work exactly once.
        """
        return lowered.programs(self, self.forecast, microbatches, backward)

    def _sheet(self) -> Sheet:
        return plan_sheet(self, self.predicted)

    def _validate(self) -> None:
        validate(self)

    def __getstate__(self) -> dict[str, object]:
        """Pickle the fields without the cached properties."""
        return {field.name: getattr(self, field.name) for field in fields(self)}
