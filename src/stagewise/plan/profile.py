"""A measured step, beside what the plan predicted."""

from dataclasses import dataclass

from stagewise.plan.pictures import Pictured
from stagewise.plan.pictures.sheet import Sheet
from stagewise.plan.pictures.trace import trace
from stagewise.plan.plan import Plan
from stagewise.plan.step import Step
from stagewise.plan.summary import ESTIMATED, plan_sheet


@dataclass(frozen=True, repr=False)
class Profile(Pictured):
    """The result of `Pipeline.profile`: one measured training step, beside the step that the plan predicted.

    Print it to see both steps on one time scale. `save("trace.json")` writes a trace for Perfetto, and
    `save("profile.html")` writes a page.

    Args:
        plan: The plan that the step ran under.
        measured: The step as it ran. Its `seconds` is the step's time, `idle` the fraction spent waiting, `busy` each
            rank's seconds of work, `spans` each rank's timed actions, and `memory` each rank's peak bytes.
    """

    plan: Plan
    measured: Step

    @property
    def predicted(self) -> Step | None:
        """The step that the plan predicted, or None if the plan was made without costs."""
        return self.plan.predicted

    def to_json(self) -> str:
        """Export the measured and the predicted step for a trace viewer.

        Returns:
            JSON in Chrome's trace-event format, which Perfetto opens. Each step is a process, and each rank a thread.
        """
        assumed = self.plan.machine.assumed if self.plan.machine else ""
        return trace(self._sheet(), {ESTIMATED: f"{ESTIMATED} for {assumed}"})

    def _sheet(self) -> Sheet:
        return plan_sheet(self.plan, self.predicted, self.measured)
