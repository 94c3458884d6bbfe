"""A rank's side of `save` and `load`.

Neither has start-up's long allowance. `timeout` applies to each file, so a large checkpoint may take as long as
it needs, and a rank that stops in the middle of one is still noticed in time.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from stagewise.checkpoint import folders, rotation
from stagewise.checkpoint.encoding import Encoder
from stagewise.checkpoint.manifest import Checkpoint, Sections
from stagewise.checkpoint.writing import Turn, Writing, saving_to
from stagewise.errors import ConfigError, PipelineError, RankLost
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
    def __init__(self, rank: RankState) -> None:
        self._rank, self._context, self._model = rank, rank.context, SavedModel(rank)
        self._writing: Writing | None = None
        self._branch = rotation.Branch()

    def save(self, request: Request) -> None:
        rank, context = self._rank, self._context
        self.wait()

        def survey() -> tuple[Any, ...]:
            check_keep(request.keep)
            summary = {"path": str(request.path), "background": str(bool(request.background))}
            return summary, self._model.claims(), saved_optimizer.groups(rank), nonfinite.find(rank.model)

        summaries, claims, groups, unsound = map(list, zip(*context.all_gather("save", survey), strict=True))
        context.check_same("the checkpoint", summaries, "Give each the same.")
        mark = self._branch.next_mark(request.keep is None, set().union(*unsound))
        own = context.run_on_all(
            "collecting state", lambda: self._model.sections(claims) | saved_optimizer.sections(rank, groups)
        )
        with context.activity.unhurried():
            own |= {key: rank.model.param_placement.tensor_parallel.whole(own[key]) for key in _BY_TENSOR if key in own}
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

    def load(self, path: Path, model_only: bool, resume: Callable[[dict[str, Any]], None]) -> Loaded:
        """Nothing changes until every rank has found all that it needs to fit and to be whole."""
        rank, context = self._rank, self._context
        self.wait()

        def check() -> tuple[Checkpoint, dict[str, Any], dict[str, Any]]:
            checkpoint = Checkpoint(folder, self._progress("reading a checkpoint"))
            self._model.check(checkpoint, gradients_too=not model_only)
            if not model_only:
                saved_optimizer.check(rank, checkpoint)
            return checkpoint, checkpoint.section("training"), checkpoint.section("caller")

        def take() -> None:
            self._model.load(checkpoint)
            if not model_only:
                self._model.load_gradients(checkpoint)
                saved_optimizer.load(rank, checkpoint)
                resume(training)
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
                lock = held.enter_context(locks.for_save(path, self._rank.options.timeout, progress))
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
        """Return the "training" section, from which `Worker` resumes."""
        training, options = self._rank.training, self._rank.options
        section = {
            "steps": training.steps,
            "training_calls": training.calls,
            "generations": training.generations,
            "seed": options.seed,
            "microbatches": self._rank.microbatches,
            "microbatches_given": options.microbatches_given,
            "loss": training.last_result.loss,
            "metrics": training.last_result.metrics,
        }
        if training.scaler:
            section["loss_scale"] = training.scaler.state()
        if training.pending:
            section["pending"] = training.pending
        return section

    def _progress(self, task: str) -> functools.partial[None]:
        """Starts the task's `timeout` again."""
        return functools.partial(self._context.activity.begin, task)
