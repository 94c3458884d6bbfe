"""A rank's side of `save` and `load`. `stagewise.checkpoint` has the format and the files.

Each tensor is stored under its name and in its shape in the unsplit model, so a checkpoint loads under any plan and
grid. Every worker writes its own part of it, and reads only the slices that it needs.

Writing and reading do not get start-up's long timeout. Instead, `timeout` starts again whenever a file makes progress.
So a large checkpoint may take as long as it needs, and a rank that stops in the middle is still noticed in time.
"""

import contextlib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from stagewise.checkpoint import folders, rotation
from stagewise.checkpoint.encoding import Encoder
from stagewise.checkpoint.manifest import BASE, Checkpoint, Sections
from stagewise.checkpoint.writing import CheckpointWriter, saving_to
from stagewise.errors import ConfigError, PipelineError, RankLost
from stagewise.runtime.rank import RankState
from stagewise.runtime.saving import nonfinite, saved_optimizer, shadows
from stagewise.runtime.saving.saved_base import SavedBase
from stagewise.runtime.saving.saved_model import SavedModel
from stagewise.runtime.saving.state_dict import on_cpu
from stagewise.utils import locks
from stagewise.values.regions import Region

_BY_TENSOR = ("model", "gradients", "requires_grad", "optimizer_state", "average", "masters")
"""The sections with an entry for each tensor, of which a worker may have only a part."""


class SaveRequest(NamedTuple):
    """The arguments of one save."""

    path: Path
    caller: dict[str, Any]
    """The caller's state, which `load` returns: the user's `extra` and `fit`'s position. Only process 0's is saved."""
    keep: int | None = 1
    background: bool = False


class Loaded(NamedTuple):
    """What a load tells the caller about the checkpoint."""

    folder: Path
    caller: dict[str, Any]
    """The `SaveRequest.caller` that was saved."""
    steps: int
    weights: int
    """The checksum of the model's tensors."""


def check_keep(keep: object) -> None:
    """Refuse a `keep=` that is neither a positive integer nor None."""
    if keep is not None and not (type(keep) is int and keep > 0):
        raise ConfigError(f"keep={keep!r} is not a count. Give a whole number from 1 up, or None to keep all.")


class Checkpoints:
    """Saves and loads a worker's state. All workers call its methods together."""

    def __init__(self, rank: RankState) -> None:
        self._rank, self._context = rank, rank.context
        self._saved_model = SavedModel(rank)
        self.base = SavedBase(rank)
        self._writing: CheckpointWriter | None = None
        """The save that is under way."""
        self._branch = rotation.Branch()

    def save(self, request: SaveRequest) -> None:
        """Write a checkpoint. A background save copies the state to the CPU and returns, and `wait` completes it."""
        model, context, optimization = self._rank.model, self._context, self._rank.training.optimization
        self.wait()

        def describe() -> tuple[Any, ...]:
            check_keep(request.keep)
            summary = {"path": str(request.path), "background": str(bool(request.background))}
            groups = saved_optimizer.groups(model, optimization) if optimization else []
            return summary, sorted(self._saved_model.claims()), groups, nonfinite.find(model)

        summaries, claims, groups, findings = zip(*context.all_gather("save", describe), strict=True)
        context.check_same("the checkpoint", summaries, "Give each the same.")
        base = self.base.unchanged()
        mark = self._branch.next_mark(request.keep is None, set().union(*findings))

        def collect() -> Sections:
            sections = self._saved_model.sections(claims, left_out=base.digests)
            if base.digests and context.global_rank == 0:
                sections[BASE] = base._asdict()
            if optimization:
                sections |= saved_optimizer.sections(model, optimization, groups)
                sections |= shadows.sections(model, optimization)
            if context.global_rank == 0:
                sections |= {"training": self._training(), "caller": request.caller, "rotation": vars(mark)}
            return sections

        encoded = context.run_on_all("collecting state", lambda: self._encode(collect(), request.background))
        self._writing = self._begin(request, mark)
        self._writing.start(*encoded)
        if not request.background:
            self.wait()

    def wait(self) -> None:
        """Complete the save that is under way, if any. If it has failed, remove its files and raise its error."""
        writing, self._writing = self._writing, None
        if writing is None:
            return
        try:
            self._context.all_gather_pp(
                "writing a checkpoint", lambda: writing.wait(self._progress("writing a checkpoint"))
            )
            self._context.all_gather_pp("completing a checkpoint", writing.finish)
        except PipelineError as error:
            if not isinstance(error, RankLost):
                self._context.all_gather_pp("removing a failed checkpoint", writing.abandon)
            raise
        finally:
            writing.release()

    def load(self, path: Path, model_only: bool, resume: Callable[[dict[str, Any]], None]) -> Loaded:
        """Load the latest checkpoint at `path`, and pass its "training" section to `resume` unless `model_only`.

        Nothing changes until every worker has checked that its entries fit the pipeline and match their checksums.
        """
        model, context, optimization = self._rank.model, self._context, self._rank.training.optimization
        self.wait()

        def check() -> tuple[Checkpoint, dict[str, Any], dict[str, Any]]:
            checkpoint = Checkpoint(folder, self._progress("reading a checkpoint"))
            self._saved_model.check(checkpoint, gradients_too=not model_only)
            if optimization and not model_only:
                saved_optimizer.check(model, optimization, checkpoint)
            if optimization:
                shadows.check(model, optimization, checkpoint, resuming=not model_only)
            return checkpoint, checkpoint.section("training"), checkpoint.section("caller")

        def apply() -> None:
            if base:
                self.base.load(checkpoint, base)
            self._saved_model.load(checkpoint)
            if optimization:
                shadows.load(model, optimization, checkpoint)
            if not model_only:
                self._saved_model.load_gradients(checkpoint)
                if optimization:
                    saved_optimizer.load(model, optimization, checkpoint)
                resume(training)
                self._branch = rotation.Branch(checkpoint)

        summaries = context.all_gather("load", lambda: {"path": str(path), "model_only": str(bool(model_only))})
        context.check_same("the checkpoint", summaries, "Give each the same.")
        with contextlib.ExitStack() as stack:  # global rank 0 keeps other jobs from removing the checkpoint meanwhile
            folder = context.broadcast(
                "finding a checkpoint", lambda: stack.enter_context(folders.reading_latest(path))
            )
            checkpoint, training, caller = context.run_on_all("checking a checkpoint", check)
            base = self.base.check(checkpoint)
            context.all_gather_pp("loading a checkpoint", apply)
        return Loaded(folder, caller, training["steps"], checkpoint.checksum("model"))

    def _begin(self, request: SaveRequest, mark: rotation.Mark) -> CheckpointWriter:
        """On global rank 0, wait for the lock on the path and make the new checkpoint's folder."""
        context, path = self._context, request.path
        lock = None

        def begin() -> Path:
            nonlocal lock
            with saving_to(path):
                progress = self._progress("waiting for another job's save")
                lock = stack.enter_context(locks.for_save(path, self._rank.options.timeout, progress))
                # `fit` needs no warning, since it has already looked at the folder and chosen what to resume from.
                displaced = None if "fit" in request.caller else rotation.displaced(path, mark)
                if displaced:
                    warnings.warn(
                        f"{displaced} is not known to belong to this run, so it stays, but loading {path} will now "
                        "give this run's checkpoint. Remove it if it is not needed, or give each run a folder of its "
                        "own.",
                        stacklevel=1,
                    )
                return folders.begin(path, alone=lock.effective)

        with contextlib.ExitStack() as stack:
            folder = context.broadcast("starting a checkpoint", begin)
            stack.pop_all()  # from here on, `CheckpointWriter` releases the lock
        return CheckpointWriter(folder, context.global_rank, context.world_size, lock, mark, request.keep)

    def _encode(self, sections: Sections, background: bool) -> tuple[Sections, dict[str, Tensor], dict[str, Region]]:
        """Split this worker's sections into their JSON state, their tensors, and the regions of partial tensors."""
        state: Sections = {section: {} for section in sections}
        tensors: dict[str, Tensor] = {}
        regions: dict[str, Region] = {}
        for section, entries in sections.items():
            for name, value in entries.items():
                region, writes_rest = self._share_of(name) if section in _BY_TENSOR else (None, True)
                encoder = Encoder()
                data = encoder.encode(value, (section, name))
                if writes_rest:
                    state[section][name] = data
                for key, tensor in encoder.tensors.items():
                    if region and tensor.shape == region.shape:
                        regions[key] = region
                    if writes_rest or key in regions:  # training goes on during a background save
                        tensors[key] = on_cpu(tensor) if background else tensor
        return state, tensors, regions

    def _share_of(self, name: str) -> tuple[Region | None, bool]:
        """Return the region of an `owned` tensor that this worker writes, and whether it writes what is not divided."""
        placement = self._rank.model.param_placement
        if self._context.tp_rank > 0 and name not in placement.tensor_parallel.cuts:
            return None, False
        region = placement.region(name)
        return region, region is None or not any(region.offset)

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

    def _progress(self, task: str) -> Callable[[], None]:
        """Return a callback that restarts the task's `timeout`."""
        return lambda: self._context.activity.begin(task)
