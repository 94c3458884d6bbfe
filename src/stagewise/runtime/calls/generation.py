"""Text generation: every rank runs the model's own `generate`, and they pass each forward round between them.

Within a forward, one rank at a time computes and the others replay its journal. So each rank's cache has real
tensors for its own layers and stand-ins of the right length for the rest, and all end with the same logits,
from which they make the same choice.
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
from stagewise.model.module.front import AnyModule
from stagewise.model.module.run import Handover, Run
from stagewise.model.overrides import Overrides
from stagewise.model.randomness import RngKey
from stagewise.model.scope import Call, Missing, Scope
from stagewise.parallel import replicas
from stagewise.runtime.engine.executor import Unplanned, failure_of
from stagewise.runtime.model_state import tensor_parallel_checks
from stagewise.runtime.rank import RankState
from stagewise.runtime.steps import passes
from stagewise.runtime.steps.intake import LocalBatch
from stagewise.values.nested import tensors_in

_TOPIC = "generate"


class _Agreed(BaseException):
    """Carries an error that all ranks know of out through the model's code, in a list from which it is taken."""


def generate(rank: RankState, local_batch: LocalBatch) -> Any:
    """Return what the model's own `generate` does, or None on a replica that was given no rows."""
    while isinstance(output := _attempt(rank, local_batch), Unplanned):
        passes.supply(rank, output)
    return output


def _attempt(rank: RankState, local_batch: LocalBatch) -> Any:
    context, front, batch = rank.context, rank.model.front, local_batch.given
    if not isinstance(front, AnyModule) or not hasattr(front.root, "generate"):
        raise ConfigError("generate needs a model that has a generate method, as transformers' language models do.")
    key = rank.rng_key(None if rank.options.own_shares else 0).key
    relay = _Relay(rank, front, RngKey((*key, "generate", rank.training.generations), context.device))
    kwargs = {name: value for name, value in batch.kwargs.items() if name != "streamer"}
    call = Batch(batch.args, kwargs).call(context.device)
    # A streamer is not copied, and where the ranks share one caller, only the first feeds it.
    if "streamer" in batch.kwargs and (context.global_rank == 0 or rank.options.launch == "torchrun"):
        call = Call(call.args, call.kwargs | {"streamer": batch.kwargs["streamer"]})
    try:
        with replicas.gathered(rank.model.param_placement, context):
            if local_batch.microbatches and context.dp_size == 1:
                return relay.generate(call)
            # Each replica may take its own number of turns.
            return context.run_on_all(_TOPIC, lambda: relay.generate(call) if local_batch.microbatches else None)
    except Unplanned as unplanned:
        return Unplanned(*unplanned.args)  # without the traceback, which would keep the cache


class _Relay:
    def __init__(self, rank: RankState, front: AnyModule, rng_key: RngKey) -> None:
        self._rank, self._front, self._context = rank, front, rank.context
        self._scope, self._rounds = Scope(rng_key), itertools.count()
        self._run: Run | None = None
        self._leader = 0

    def generate(self, call: Call) -> Any:
        if self._rank.model.param_placement.one_model:
            raise ConfigError('generate needs a model for each rank. Use copy=True with launch="inline".')
        # The raise empties this list, or the error would be in a cycle with its frames.
        failures: list[PipelineError | None] = []
        inner, output = {module for block in self._front.blocks for module in block.modules[1:]}, None
        outer = [module for module in self._front.root.modules() if module not in inner]
        rounds = Overrides((m, private.CALL, functools.partial(self._round, m, private.call_of(m))) for m in outer)
        try:
            self._scope.rng_key.reseed("start")
            autocast = self._rank.options.autocast(self._context.device)
            with rounds, self._scope, torch.no_grad(), self._rank.model.param_placement.guarded(), autocast:
                output = self._front.root.generate(*call.args, **call.kwargs)  # type: ignore[operator]
        except _Agreed as agreed:
            raise agreed.args[0].pop() from None
        except (Exception, Missing) as error:
            failures.append(failure_of(error, self._context, _TOPIC, self._rank.partition.stages[0].index, self._scope))
        return self._finish(output, failures)

    def _finish(self, output: Any, failures: list[PipelineError | None]) -> Any:
        """A rank that has failed meets the others here, at whichever handover they have come to."""

        def tokens() -> Any:
            if any(failures):
                raise failures.pop()  # type: ignore[misc]
            return [tensor.tolist() for tensor in tensors_in(getattr(output, "sequences", output))[:1]]

        self._rank.model.param_placement.tensor_parallel.settle()
        if any(other != tokens() for other in self._context.all_gather_pp(_TOPIC, tokens, apart=True)):
            raise ConfigError("The ranks chose different tokens. To sample, give all ranks the same kind of device.")
        output = huggingface.without_cache(output)
        if self._context.tp_size > 1:
            self._context.all_gather_pp(
                _TOPIC, lambda: tensor_parallel_checks.check_whole(self._rank.model, output, tokens()), apart=True
            )
        return output

    def _round(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """One outermost call of the model or of a part of it, such as its encoder."""
        if self._run:
            return forward(*args, **kwargs)
        self._run = run = self._front.start(self._scope, self._arrive, caching=True)
        try:
            self._leader = self._rank.plan.placement[0]
            if self._leader != self._context.pp_rank:
                self._hand_over(None)
            output = run.call(self._front.blocks, module, Call(args, kwargs))
            if self._leader == self._context.pp_rank:
                self._hand_over((self._leader, run.give("", self._front.wanted)))
        finally:
            self._run = None
            run.close()
        self._scope.rng_key.reseed(next(self._rounds))
        return output

    def _arrive(self, unit: str) -> None:
        assert self._run is not None
        ranks = self._rank.plan.unit_ranks
        rank = ranks.get(unit, ranks.get(unit.partition("#")[0], self._leader))
        if self._leader == self._context.pp_rank != rank:
            self._hand_over((rank, self._run.give(unit, self._front.wanted)))
        if self._leader != self._context.pp_rank:
            self._hand_over(None)

    def _hand_over(self, given: tuple[int, Handover] | None) -> None:
        """The leader tells all what it has done, and who leads next."""
        assert self._run is not None
        try:
            with randomness.preserved([self._context.device]):  # inline ranks share the generators
                self._rank.model.param_placement.tensor_parallel.settle()
                news = self._context.all_gather_pp(_TOPIC, lambda: given, apart=True)[self._leader]
            if not isinstance(news, tuple):
                leader = self._context.pp_group.members[self._leader]
                raise RankLost(leader, f"Rank {leader} ended its generation before rank {self._context.global_rank}.")
        except PipelineError as error:
            raise _Agreed([error]) from None
        self._context.activity.begin(_TOPIC)
        self._leader = news[0]
        if given is None:
            self._run.take(news[1])
