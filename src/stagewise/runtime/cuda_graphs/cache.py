"""One rank's graphs: when they are captured, when they may be replayed, and when they are thrown away.

step 1   eager; its forms of input are noted
step 2   eager; the forms that came again are captured afterwards
step 3   replayed
"""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.errors import listing
from stagewise.model.randomness import RngKey
from stagewise.model.scope import Missing
from stagewise.runtime.cuda_graphs import recorder
from stagewise.runtime.cuda_graphs.audit import Uncapturable
from stagewise.runtime.cuda_graphs.capture import Capture, MakeStage, Sample
from stagewise.runtime.cuda_graphs.slot import Slot
from stagewise.runtime.cuda_graphs.stage import ReplayingStage, Store
from stagewise.runtime.cuda_graphs.state import State
from stagewise.runtime.engine.stage import Stage
from stagewise.runtime.engine.step import StepInputs, StepOutputs
from stagewise.runtime.local_model import LocalModel
from stagewise.runtime.model_state.rollback import Rollback, gradients_set_aside

_FORMS = 4
"""That a stage captures, or tries to. Each keeps its activations' memory for good."""
_WHOLE_LOSS = "the loss needs figures of the whole batch; if it is a mean, give loss_weight="
_REMEMBERED = 4096  # forms


class CudaGraphCache:
    """It lasts as long as the plan."""

    def __init__(self, model: LocalModel, stages: list[Stage], make: MakeStage) -> None:
        self._model, self._stages, self._make = model, stages, make
        self._options, self._context, self._param_placement = model.options, model.context, model.param_placement
        self._stores = {stage.index: Store() for stage in stages}
        self._sums: dict[Tensor, Tensor] = {}
        self._state: State | None = None
        self._changing = ""
        self._obstacles = {stage.index: self._obstacle(stage) for stage in stages}

    def wrap(self, runs: dict[int, Any], step_inputs: StepInputs, step_outputs: StepOutputs) -> dict[int, Any]:
        """Before a training pass, and before the pending gradients are set aside."""
        for parameter, total in self._sums.items():
            if parameter.grad is total:
                parameter.grad = total.clone()
        microbatches = range(step_inputs.first, step_inputs.first + len(step_inputs.microbatches))
        for stage in self._stages:
            replays = not microbatches or any(step_inputs.objective.can_replay(stage.last, own) for own in microbatches)
            self._obstacles[stage.index] = self._obstacle(stage) or ("" if replays else _WHOLE_LOSS)
        if not all(self._obstacles.values()):
            self._check_state()
        return {
            index: run
            if self._obstacles[index]
            else ReplayingStage(run, self._stores[index], step_inputs, step_outputs)
            for index, run in runs.items()
        }

    def capture(self, runs: dict[int, Any], rng_key: RngKey) -> None:
        """After a pass that has succeeded."""
        due = []
        for stage in (stage for stage in self._stages if not self._obstacles[stage.index]):
            store, samples = self._stores[stage.index], runs[stage.index].samples
            again = [(stage, store, form, sample) for form, sample in samples.items() if hash(form) in store.seen]
            due += again[: max(_FORMS - len(store.slots) - len(store.barred), 0)]
            store.seen = (store.seen if len(store.seen) < _REMEMBERED else set()) | set(map(hash, samples))
        if due and self._check_state():
            self._changing = ""
            with self._between_steps():
                for stage, store, form, sample in due:
                    try:
                        store.slots[form] = self._slots(stage, sample, rng_key)
                    except Uncapturable as reason:
                        store.barred[form] = str(reason)
                    except (Exception, Missing) as error:
                        store.barred[form] = f"capturing failed with {type(error).__name__}: {error}".splitlines()[0]

    def remarks(self, after: Callable[[], None] = lambda: None) -> list[str]:
        """Why stages of any rank run eagerly, for all their inputs or some. Every rank must call it."""

        def reasons() -> list[tuple[int, str]]:
            after()
            return self._reasons()

        runs: dict[str, list[int]] = {}
        for run, why in sorted(
            {reason for own in self._context.all_gather_pp("capturing graphs", reasons) for reason in own}
        ):
            runs.setdefault(why, []).append(run)
        return [
            f"stages {listing(own)} run eagerly: {why}." if own[1:] else f"stage {own[0]} runs eagerly: {why}."
            for why, own in runs.items()
        ]

    def _reasons(self) -> list[tuple[int, str]]:
        found = []
        for index, store in self._stores.items():
            tried, reasons = len(store.slots) + len(store.barred), list(store.barred.values())
            if always := self._obstacles[index] or self._changing:
                reasons = [always]
            elif not tried:
                reasons = ["no shape of input has recurred yet"]
            elif _FORMS <= tried < len(store.seen):
                reasons.append(f"only the first {_FORMS} shapes that recur are captured")
            found += [(index, why) for why in reasons]
        return found

    def _check_state(self) -> bool:
        """Whether all is as it was. If not, the graphs are out of date."""
        if self._state and not (change := self._state.change()):
            return True
        if self._state:
            self._changing = f"{change} has changed, which a replay would miss"
        for store in self._stores.values():
            store.slots, store.seen, store.barred = {}, set(), {}
        self._sums = {}
        self._state = State(
            self._stages[0].front, self._options.loss_fn, self._param_placement.tensors, self._param_placement.held
        )
        return False

    def _slots(self, stage: Stage, sample: Sample, rng_key: RngKey) -> list[Slot]:
        sums = {p: self._sums[p] if p in self._sums else torch.empty_like(p) for p in stage.trained_parameters()}
        # A second capture shows up state that cannot be looked into, such as an iterator's.
        captures = [Capture(stage, self._make, sample, rng_key, sums) for _ in range(max(sample.slots, 2))]
        slots = [capture.run() for capture in captures]
        if any(capture.audit.trace != captures[0].audit.trace for capture in captures):
            raise Uncapturable("it runs other operations each time")
        if self._state and (change := self._state.change()):
            raise Uncapturable(f"it changes {change}")
        self._sums |= dict(slots[0].sums)
        return slots[: sample.slots]

    @contextlib.contextmanager
    def _between_steps(self) -> Iterator[None]:
        activity, parameters = self._context.activity, self._param_placement.tensors.parameters
        with contextlib.ExitStack() as stack:
            stack.enter_context(activity.unhurried())
            stack.callback(activity.end)
            gc.collect()  # the nodes of an old autograd graph would draw their stream into the capture
            stack.callback(Rollback(self._model).restore)
            stack.enter_context(gradients_set_aside(parameters))
            stack.enter_context(self._param_placement.guarded())
            if self._options.compile:  # tuning a kernel would wait for the device
                stack.enter_context(torch.compiler.set_stance("fail_on_recompile"))
            yield

    def _obstacle(self, stage: Stage) -> str:
        device, options = self._context.device, self._options
        if not recorder.Recorder.suits(device):
            return "there is no GPU"
        modules = [*(stage.front.root.modules() if stage.front.has_outer_code else stage.modules)]
        modules += options.loss_fn.modules() if stage.last and isinstance(options.loss_fn, nn.Module) else ()
        with private.plain_tensors():  # the weights may be yet to come
            hooks = any(map(private.has_hooks, modules)) or any(
                any(private.gradient_hooks(p)) for p in stage.trained_parameters()
            )
        obstacles = {
            "a slot would keep the activations that are to be recomputed or offloaded": (
                stage.plan.recompute[stage.index] != "never"
            ),
            "slices, or replicas that shard gradients, meet within an action": (
                self._context.tp_size > 1 or self._param_placement.shard in ("gradients", "parameters")
            ),
            "a replay would skip hooks": hooks or private.has_global_hooks(),
            "batch statistics are deferred": (
                options.batch_norm == "deferred" and any(getattr(m, "track_running_stats", False) for m in modules)
            ),
            "the call is made under autocast, whose cache a graph would outlive": torch.is_autocast_enabled(
                device.type
            ),
            "inline ranks share the model's gradients under copy=False": self._param_placement.one_model
            and options.ranks > 1,
        }
        return next((why for why, holds in obstacles.items() if holds), "")
