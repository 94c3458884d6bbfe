"""Generate text: every rank runs the model's own `generate`, and the ranks take turns within each forward.

One rank at a time, the *leader*, computes its units. It then sends its journal to all others, which replay it. For a
model with the units a and b, one token takes:

    rank 0   compute a   | wait                  | replay b   choose a token
    rank 1   wait        | replay a   compute b  |            choose a token
                     handover                handover

So each rank's KV cache has real tensors for its own layers, and stand-ins of the right length for the rest. All ranks
end with the same logits, from which they choose the same token.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from stagewise import private
from stagewise.batch.arguments import Batch
from stagewise.errors import ConfigError, PipelineError, RankLost
from stagewise.model import huggingface, randomness
from stagewise.model.module.front import ModuleFrontEnd
from stagewise.model.module.run import Handover, JournalledForward
from stagewise.model.overrides import Overrides
from stagewise.model.randomness import RngKey
from stagewise.model.scope import AbsentTensorUsed, Call, Scope
from stagewise.parallel import replicas
from stagewise.runtime.engine.executor import Unplanned, failure_of
from stagewise.runtime.model_state import tensor_parallel_checks
from stagewise.runtime.rank import RankState
from stagewise.runtime.steps import passes
from stagewise.runtime.steps.intake import LocalBatch
from stagewise.values.nested import tensors_in

_TOPIC = "generate"


class _SharedFailure(BaseException):
    """Carries an error that all ranks already know of out through the model's code, which must not catch it.

    The argument is a list with the error. The handler pops it, so that no reference cycle keeps the frames alive.
    """


def generate(rank: RankState, local_batch: LocalBatch) -> Any:
    """Return the result of the model's own `generate`, or None on a replica that was given no rows."""
    return passes.until_supplied(rank, lambda: _attempt(rank, local_batch))


def _attempt(rank: RankState, local_batch: LocalBatch) -> Any:
    """Generate from the start. Return an `Unplanned` if a stage lacks a tensor that planning did not see it use."""
    context, front, batch = rank.context, rank.model.front, local_batch.given
    if not isinstance(front, ModuleFrontEnd) or not hasattr(front.root, "generate"):
        raise ConfigError("generate needs a model that has a generate method, as transformers' language models do.")
    key = rank.rng_key(
        None if rank.options.batch_per_replica else 0
    ).key  # replicas with the same prompt must sample alike
    relay = _Relay(rank, front, RngKey((*key, "generate", rank.training.generations), context.device))
    kwargs = {name: value for name, value in batch.kwargs.items() if name != "streamer"}
    call = Batch(batch.args, kwargs).call(context.device)
    # A streamer is not copied like the other arguments. Where all workers serve one caller, only the first feeds it.
    if "streamer" in batch.kwargs and (context.global_rank == 0 or rank.options.launch == "torchrun"):
        call.kwargs["streamer"] = batch.kwargs["streamer"]
    try:
        with replicas.gathered(rank.model.param_placement, context):
            if local_batch.microbatches and context.dp_size == 1:
                return relay.generate(call)
            # The replicas may need different numbers of forwards, so they meet only at the end.
            return context.run_on_all(_TOPIC, lambda: relay.generate(call) if local_batch.microbatches else None)
    except Unplanned as unplanned:
        return Unplanned(*unplanned.args)  # without the traceback, which would keep the KV cache


class _Relay:
    """Runs one call of `generate` on this rank, and passes the lead between the pipeline ranks of its replica."""

    def __init__(self, rank: RankState, front: ModuleFrontEnd, rng_key: RngKey) -> None:
        self._rank, self._model, self._context, self._front = rank, rank.model, rank.context, front
        self._scope = Scope(rng_key)
        self._forward_numbers = itertools.count()
        self._run: JournalledForward | None = None
        """The forward that is under way."""
        self._leader = 0
        """The pipeline rank that is computing."""

    def generate(self, call: Call) -> Any:
        """Call the model's `generate`, with each call of a module that is not inside a block going to `_forward`."""
        root, placement = self._front.root, self._model.param_placement
        if placement.one_model:
            raise ConfigError('generate needs a model for each rank. Use copy=True with launch="inline".')
        inside_blocks = {module for block in self._front.blocks for module in block.modules[1:]}
        overrides = Overrides(
            (module, private.CALL, functools.partial(self._forward, module, private.call_of(module)))
            for module in root.modules()
            if module not in inside_blocks
        )
        output = None
        # The error is popped when it is raised. In a variable, it would form a reference cycle with its frames.
        failures: list[PipelineError] = []
        try:
            self._scope.rng_key.reseed("start")
            autocast = self._rank.options.autocast(self._context.device)
            with overrides, self._scope, torch.no_grad(), placement.guarded(), autocast:
                with huggingface.uncompiled_generation(root):
                    output = root.generate(*call.args, **call.kwargs)  # type: ignore[operator]
        except _SharedFailure as shared:
            raise shared.args[0].pop() from None
        except (Exception, AbsentTensorUsed) as error:
            failures.append(failure_of(error, self._context, _TOPIC, self._rank.partition.stages[0].index, self._scope))
            placement.tensor_parallel.abandon()
        return self._finish(output, failures)

    def _finish(self, output: Any, failures: list[PipelineError]) -> Any:
        """Check that all ranks have chosen the same tokens, and return the output without its KV cache.

        The all-gather has the same topic as a handover, so a rank that has failed reaches the others at their next one.
        """

        def tokens() -> Any:
            if failures:
                raise failures.pop()
            return [tensor.tolist() for tensor in tensors_in(getattr(output, "sequences", output))[:1]]

        self._model.param_placement.tensor_parallel.end_action()
        if any(chosen != tokens() for chosen in self._context.all_gather_pp(_TOPIC, tokens, apart=True)):
            raise ConfigError("The ranks chose different tokens. To sample, give all ranks the same kind of device.")
        output = huggingface.without_cache(output)
        if self._context.tp_size > 1:
            self._context.all_gather_pp(
                _TOPIC, lambda: tensor_parallel_checks.check_whole(self._model, output, tokens()), apart=True
            )
        return output

    def _forward(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run an outermost call of the model, or of a part such as its encoder, on all ranks in turn."""
        if self._run:  # an enclosing module's call is already being relayed
            return forward(*args, **kwargs)
        self._run = run = self._front.start(self._scope, self._before_unit, caching=True)
        try:
            self._leader = self._rank.plan.placement[0]
            if self._leader != self._context.pp_rank:
                self._hand_over(run, None)
            with self._model.sliced_layers.in_forward(logits_unit=None):
                output = run.call(module, Call(args, kwargs))
            if self._leader == self._context.pp_rank:
                self._hand_over(run, (self._leader, run.make_handover("", self._front.wanted)))
        finally:
            self._run = None
            run.close()
        self._scope.rng_key.reseed(next(self._forward_numbers))  # all ranks must sample with the same numbers
        return output

    def _before_unit(self, unit: str) -> None:
        """Pass the lead on if the unit is another rank's. A rank that does not lead waits for the next journal."""
        assert self._run is not None
        pp_rank, unit_ranks = self._context.pp_rank, self._rank.plan.unit_ranks
        # A module's later calls have numbers. If the plan lacks one, it runs where the first call does.
        unit_rank = unit_ranks.get(unit, unit_ranks.get(unit.partition("#")[0], self._leader))
        if self._leader == pp_rank and unit_rank != pp_rank:
            self._hand_over(self._run, (unit_rank, self._run.make_handover(unit, self._front.wanted)))
        if self._leader != pp_rank:
            self._hand_over(self._run, None)

    def _hand_over(self, run: JournalledForward, outgoing: tuple[int, Handover] | None) -> None:
        """Broadcast the next leader and the journal. The current leader passes both, and the other ranks pass None."""
        try:
            with randomness.preserved([self._context.device]):  # inline ranks share the generators
                self._model.param_placement.tensor_parallel.end_action()
                incoming = self._context.all_gather_pp(_TOPIC, lambda: outgoing, apart=True)[self._leader]
            if not isinstance(incoming, tuple):  # the leader has sent its tokens, from `_finish`
                leader = self._context.pp_group.members[self._leader]
                raise RankLost(leader, f"Rank {leader} ended its generation before rank {self._context.global_rank}.")
        except PipelineError as error:
            raise _SharedFailure([error]) from None
        self._context.activity.begin(_TOPIC)
        self._leader, handover = incoming
        if outgoing is None:
            run.start_replay(handover)
