"""One rank's CUDA graphs: when they are captured, when they may be replayed, and when they are thrown away.

Graphs are captured for each signature of a stage's inputs (see `slot.signature_of`) that comes in more than one step:

    step 1   runs eagerly, and its signatures are noted
    step 2   runs eagerly, and the signatures that have come again are captured after it
    step 3   is replayed
"""

import contextlib
import gc
import logging
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.errors import listing
from stagewise.model.randomness import RngKey
from stagewise.model.scope import AbsentTensorUsed
from stagewise.runtime.cuda_graphs import recorder
from stagewise.runtime.cuda_graphs.audit import Uncapturable
from stagewise.runtime.cuda_graphs.capture import Capture, MakeStageRun, Sample
from stagewise.runtime.cuda_graphs.replay import Replayer, StageGraphs
from stagewise.runtime.cuda_graphs.slot import Slot
from stagewise.runtime.cuda_graphs.state import CapturedState
from stagewise.runtime.engine.stage import Stage, StageRun
from stagewise.runtime.engine.step import StepInputs, StepOutputs
from stagewise.runtime.local_model import LocalModel
from stagewise.runtime.model_state.rollback import Rollback

logger = logging.getLogger(__name__)

_MAX_CAPTURED = 4
"""How many signatures a stage captures, or tries to. Each keeps the memory of its activations for good."""
_MAX_SEEN = 4096
"""How many signatures a stage remembers before it starts afresh."""
_WHOLE_LOSS = "the loss needs figures of the whole batch; if it is a mean, give loss_weight="


class CudaGraphCache:
    """The graphs of one rank's stages under one plan."""

    def __init__(self, model: LocalModel, stages: list[Stage], make_run: MakeStageRun) -> None:
        self._model, self._stages, self._make_run = model, stages, make_run
        self._graphs = {stage.index: StageGraphs() for stage in stages}
        self._static_grads: dict[Tensor, Tensor] = {}
        """For each parameter, the tensor to which all graphs add its gradient."""
        self._state: CapturedState | None = None
        self._invalidated = ""
        """Why the graphs were thrown away, until new ones are captured."""
        self._obstacles = {stage.index: self._obstacle(stage) for stage in stages}
        """Why each stage runs eagerly whatever its inputs are, or "" if it need not."""

    def apply(
        self, runs: dict[int, StageRun], step_inputs: StepInputs, step_outputs: StepOutputs
    ) -> dict[int, Replayer]:
        """Let each stage of a training pass that has no obstacle replay its graphs, and return those stages' replayers.

        Call this before the pass sets the accumulated gradients aside.
        """
        for parameter, static_grad in self._static_grads.items():
            if parameter.grad is static_grad:  # a replay would overwrite it
                parameter.grad = static_grad.clone()
        microbatches = range(step_inputs.first, step_inputs.first + len(step_inputs.microbatches))
        for stage in self._stages:
            replays = not microbatches or any(step_inputs.objective.can_replay(stage.last, m) for m in microbatches)
            self._obstacles[stage.index] = self._obstacle(stage) or ("" if replays else _WHOLE_LOSS)
        if not all(self._obstacles.values()):
            self._validate()
        return {
            index: Replayer(run, self._graphs[index], step_inputs, step_outputs)
            for index, run in runs.items()
            if not self._obstacles[index]
        }

    def capture(self, replayers: dict[int, Replayer], rng_key: RngKey) -> None:
        """After a pass has succeeded, capture the signatures that have recurred."""
        due = []
        for stage in self._stages:
            if not self._obstacles[stage.index]:
                graphs, samples = self._graphs[stage.index], replayers[stage.index].samples
                recurring = [signature for signature in samples if hash(signature) in graphs.seen]
                room = max(_MAX_CAPTURED - len(graphs.slots) - len(graphs.eager), 0)
                due += [(stage, graphs, signature, samples[signature]) for signature in recurring[:room]]
                if len(graphs.seen) >= _MAX_SEEN:
                    graphs.seen.clear()
                graphs.seen.update(map(hash, samples))
        if due and self._validate():
            self._invalidated = ""
            with self._between_steps():
                for stage, graphs, signature, sample in due:
                    try:
                        graphs.slots[signature] = self._capture_slots(stage, sample, rng_key)
                    except Uncapturable as reason:
                        graphs.eager[signature] = str(reason)
                    except (Exception, AbsentTensorUsed) as error:
                        first_line = str(error).partition("\n")[0]
                        graphs.eager[signature] = f"capturing failed with {type(error).__name__}: {first_line}"
                    logger.info("Tried to capture stage %d: %s.", stage.index, graphs.eager.get(signature, "done"))

    def remarks(self, after: Callable[[], None] = lambda: None) -> list[str]:
        """Return the plan's remarks on which stages run eagerly, and why. All workers must call this.

        `after` is called first, within the same collective, so that a failure in it is raised on all workers.
        """

        def local_reasons() -> list[tuple[int, str]]:
            after()
            return [(index, why) for index in self._graphs for why in self._eager_reasons(index)]

        by_rank = self._model.context.all_gather_pp("capturing graphs", local_reasons)
        by_reason: dict[str, list[int]] = {}
        for index, why in sorted({reason for reasons in by_rank for reason in reasons}):
            by_reason.setdefault(why, []).append(index)
        return [
            f"stages {listing(stages)} run eagerly: {why}."
            if len(stages) > 1
            else f"stage {stages[0]} runs eagerly: {why}."
            for why, stages in by_reason.items()
        ]

    def _eager_reasons(self, index: int) -> list[str]:
        """Return why one of this rank's stages runs eagerly, for all its inputs or for some."""
        if obstacle := self._obstacles[index] or self._invalidated:
            return [obstacle]
        graphs = self._graphs[index]
        tried = len(graphs.slots) + len(graphs.eager)
        if _MAX_CAPTURED <= tried < len(graphs.seen):
            return [*graphs.eager.values(), f"only the first {_MAX_CAPTURED} shapes that recur are captured"]
        return list(graphs.eager.values()) if tried else ["no shape of input has recurred yet"]

    def _validate(self) -> bool:
        """Return True if the state that graphs depend on is unchanged. Otherwise drop them, and note the new state."""
        if self._state:
            change = self._state.change()
            if not change:
                return True
            self._invalidated = f"{change} has changed, which a replay would miss"
        self._graphs = {index: StageGraphs() for index in self._graphs}
        self._static_grads = {}
        self._state = CapturedState(self._model)
        return False

    def _capture_slots(self, stage: Stage, sample: Sample, rng_key: RngKey) -> list[Slot]:
        """Return as many slots as the sample needs, or raise `Uncapturable`."""
        known = self._static_grads
        static_grads = {p: known[p] if p in known else torch.empty_like(p) for p in stage.trained_parameters()}
        # A second capture reveals state that cannot be inspected, such as an iterator's.
        captures = [Capture(stage, self._make_run, sample, rng_key, static_grads) for _ in range(max(sample.slots, 2))]
        slots = [capture.run() for capture in captures]
        if any(capture.audit.trace != captures[0].audit.trace for capture in captures):
            raise Uncapturable("it runs other operations each time")
        if self._state and (change := self._state.change()):
            raise Uncapturable(f"it changes {change}")
        self._static_grads.update(slots[0].static_grads)
        return slots[: sample.slots]

    @contextlib.contextmanager
    def _between_steps(self) -> Iterator[None]:
        """Run captures without a timeout, and afterwards put back the buffers and generators."""
        activity = self._model.context.activity
        with activity.long_timeout(), contextlib.ExitStack() as stack:
            stack.callback(activity.end)
            gc.collect()  # the nodes of an old autograd graph would draw their stream into the capture
            stack.callback(Rollback(self._model).restore)
            stack.enter_context(self._model.param_placement.guarded())
            if self._model.options.compile:  # tuning a kernel would wait for the device
                stack.enter_context(torch.compiler.set_stance("fail_on_recompile"))
            yield

    def _obstacle(self, stage: Stage) -> str:
        """Return why the stage cannot be captured whatever its inputs are, or "" if nothing is known to prevent it."""
        context, options, placement = self._model.context, self._model.options, self._model.param_placement
        if not recorder.Recorder.supports(context.device):
            return "there is no GPU"
        modules = list(stage.front.root.modules() if stage.front.has_outer_code else stage.modules)
        if stage.last and isinstance(options.loss_fn, nn.Module):
            modules += options.loss_fn.modules()
        with private.plain_tensors():  # the weights may not have been loaded yet
            has_gradient_hooks = any(any(private.gradient_hooks(p)) for p in stage.trained_parameters())
        obstacles = {
            "a graph would keep the activations that are to be recomputed or offloaded": (
                stage.plan.recompute[stage.index] != "never"
            ),
            "tensor parallelism, ZeRO-2 and ZeRO-3 communicate within an action": (
                context.tp_size > 1 or placement.shard in ("gradients", "parameters")
            ),
            "a replay would skip hooks": (
                has_gradient_hooks or any(map(private.has_hooks, modules)) or private.has_global_hooks()
            ),
            "batch statistics are deferred": (
                options.batch_norm == "deferred" and any(getattr(m, "track_running_stats", False) for m in modules)
            ),
            "the call is made under autocast, whose cache a graph would outlive": (
                torch.is_autocast_enabled(context.device.type)
            ),
            "inline ranks share the model's gradients under copy=False": placement.one_model and options.ranks > 1,
        }
        return next((why for why, applies in obstacles.items() if applies), "")
