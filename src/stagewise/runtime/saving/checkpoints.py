"""A rank's side of `save` and `load`.

Neither has start-up's long allowance. `timeout` applies to each file, so a large checkpoint may take as long as
it needs, and a rank that stops in the middle of one is still noticed in time.
"""

import contextlib
import dataclasses
import functools
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from stagewise.checkpoint import folders, rotation
from stagewise.checkpoint.encoding import Encoder
from stagewise.checkpoint.manifest import Checkpoint, Sections
from stagewise.checkpoint.writing import Turn, Writing, saving_to
from stagewise.errors import ConfigError, PipelineError, RankLost
from stagewise.results import StepResult
from stagewise.runtime.rank import RankState
from stagewise.runtime.saving import nonfinite, saved_optimizer
from stagewise.runtime.saving.saved_model import SavedModel
from stagewise.runtime.saving.state_dict import on_cpu
from stagewise.utils import locks

_BY_TENSOR = ("model", "gradients", "requires_grad", "optimizer_state")
"""The sections whose entries slices divide among them."""


class Request(NamedTuple):
    path: Path
    caller: dict[str, Any]
    """What `load` gives back: the user's `extra`, and where `fit` was. Process 0's counts."""
    keep: int | None = 1
    background: bool = False


class Loaded(NamedTuple):
    folder: Path
    caller: dict[str, Any]
    """What the `Request` had."""
    steps: int
    weights: int
    """The checksum of the model's tensors."""


def check_keep(keep: object) -> None:
    if keep is not None and not (type(keep) is int and keep > 0):
        raise ConfigError(f"keep={keep!r} is not a count. Give a whole number from 1 up, or None to keep all.")


class Checkpoints:
    def __init__(self, part: RankState) -> None:
        self._part, self._context, self._model = part, part.context, SavedModel(part)
        self._writing: Writing | None = None
        self._branch = rotation.Branch()

    def save(self, request: Request) -> None:
        part, context = self._part, self._context
        self.wait()

        def survey() -> tuple[Any, ...]:
            check_keep(request.keep)
            summary = {"path": str(request.path), "background": str(bool(request.background))}
            return summary, self._model.claims(), saved_optimizer.groups(part), nonfinite.find(part)

        summaries, claims, groups, step_outputs = map(list, zip(*context.all_gather("save", survey), strict=True))
        context.check_same("the checkpoint", summaries, "Give each the same.")
        mark = self._branch.next_mark(request.keep is None, set().union(*step_outputs))
        own = context.run_on_all(
            "collecting state", lambda: self._model.sections(claims) | saved_optimizer.sections(part, groups)
        )
        with context.activity.unhurried():
            own |= {key: part.param_placement.tensor_parallel.whole(own[key]) for key in _BY_TENSOR if key in own}
        state, tensors = context.run_on_all("collecting state", lambda: self._encode(request, mark, own))
        self._writing = self._begin(request, mark)
        self._writing.start(state, tensors)
        if not request.background:
            self.wait()

    def wait(self) -> None:
        """Finish the save that is under way, if any, or raise its failure."""
        writing, self._writing, context = self._writing, None, self._context
        if writing is None:
            return
        try:
            context.all_gather_pp("writing a checkpoint", lambda: writing.wait(self._progress("writing a checkpoint")))
            context.all_gather_pp("completing a checkpoint", writing.finish)
        except PipelineError as error:
            if not isinstance(error, RankLost):
                context.all_gather_pp("removing a failed checkpoint", writing.abandon)
            raise
        finally:
            writing.release()

    def load(self, path: Path, model_only: bool) -> Loaded:
        """Nothing changes until every rank has found all that it needs to fit and to be whole."""
        part, context = self._part, self._context
        self.wait()

        def check() -> tuple[Checkpoint, dict[str, Any], dict[str, Any]]:
            checkpoint = Checkpoint(folder, self._progress("reading a checkpoint"))
            self._model.check(checkpoint, gradients_too=not model_only)
            if not model_only:
                saved_optimizer.check(part, checkpoint)
            return checkpoint, checkpoint.section("training"), checkpoint.section("caller")

        def take() -> None:
            self._model.load(checkpoint)
            if not model_only:
                self._model.load_gradients(checkpoint)
                saved_optimizer.load(part, checkpoint)
                self._resume(training)
                self._branch = rotation.Branch(checkpoint)

        summaries = context.all_gather("load", lambda: {"path": str(path), "model_only": str(bool(model_only))})
        context.check_same("the checkpoint", summaries, "Give each the same.")
        with contextlib.ExitStack() as held:
            folder = context.broadcast("finding a checkpoint", lambda: held.enter_context(folders.reading_latest(path)))
            checkpoint, training, caller = context.run_on_all("checking a checkpoint", check)
            context.all_gather_pp("loading a checkpoint", take)
        return Loaded(folder, caller, training["steps"], checkpoint.checksum("model"))

    def _begin(self, request: Request, mark: rotation.Mark) -> Writing:
        """Wait for this job's turn at the folder, and make the new checkpoint's."""
        context, path = self._context, request.path
        turn = None

        def begin() -> Path:
            nonlocal turn
            with saving_to(path):
                progress = self._progress("waiting for another job's save")
                lock = held.enter_context(locks.for_save(path, self._part.options.timeout, progress))
                turn = Turn(lock, mark, request.keep)
                # fit has looked at the folder already, and decided what it goes on from.
                if "fit" not in request.caller and (other := rotation.displaced(path, mark)):
                    warnings.warn(
                        f"{other} is not known to belong to this run, so it stays, but loading {path} will now give "
                        "this run's checkpoint. Remove it if it is not needed, or give each run a folder of its own.",
                        stacklevel=1,
                    )
                return folders.begin(path, alone=lock.effective)

        with contextlib.ExitStack() as held:
            folder = context.broadcast("starting a checkpoint", begin)
            held.pop_all()
        return Writing(folder, context.global_rank, context.world_size, turn)

    def _encode(self, request: Request, mark: rotation.Mark, sections: Sections) -> tuple[Sections, dict[str, Tensor]]:
        if self._context.global_rank == 0:
            sections |= {"training": self._training(), "caller": request.caller, "rotation": vars(mark)}
        encoder = Encoder()
        state = {
            section: {name: encoder.encode(value, (section, name)) for name, value in entries.items()}
            for section, entries in sections.items()
        }
        return state, {name: on_cpu(t) if request.background else t for name, t in encoder.tensors.items()}

    def _training(self) -> dict[str, Any]:
        part = self._part
        counts = {"steps": part.steps, "training_calls": part.training_calls, "generations": part.generations}
        rng_key = {"seed": part.options.seed, "microbatches": part.microbatches}
        rng_key["microbatches_given"] = part.options.microbatches_given
        scale = {"loss_scale": part.scaler.state()} if part.scaler else {}
        return (
            counts
            | rng_key
            | scale
            | ({"pending": part.pending} if part.pending else {})
            | {"loss": part.last.loss, "metrics": part.last.metrics}
        )

    def _resume(self, saved: dict[str, Any]) -> None:
        part = self._part
        part.steps, part.training_calls, part.generations = (
            saved["steps"],
            saved["training_calls"],
            saved["generations"],
        )
        part.options = dataclasses.replace(part.options, seed=saved["seed"])
        if part.options.microbatches == "auto" and part.training_calls and not part.plan.predicted:
            # Random draws depend on the count, as does batch norm if it was given, so planning must keep it.
            given = saved.get("microbatches_given", False)
            part.options = dataclasses.replace(
                part.options, microbatches=saved["microbatches"], microbatches_given=given
            )
        if part.scaler and "loss_scale" in saved:
            part.scaler.resume(saved["loss_scale"])
        part.pending = saved.get("pending", 0)
        part.last = StepResult(saved["loss"], metrics=saved["metrics"])

    def _progress(self, task: str) -> functools.partial[None]:
        """Starts the task's `timeout` again."""
        return functools.partial(self._context.activity.begin, task)
