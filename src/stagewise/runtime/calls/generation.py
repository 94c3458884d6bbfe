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
from stagewise.errors import ConfigError, PipelineError, RankLost
from stagewise.model import huggingface, randomness
from stagewise.model.module.front import AnyModule
from stagewise.model.module.run import Handover, Run
from stagewise.model.overrides import Overrides
from stagewise.model.randomness import RngKey
from stagewise.model.scope import Call, Missing, Scope
from stagewise.parallel import replicas
from stagewise.parallel.tensor_parallel import Deserted
from stagewise.runtime.engine.executor import Unplanned
from stagewise.runtime.rank import RankState
from stagewise.runtime.steps import tensor_parallel_checks
from stagewise.values.nested import tensors_in

_TOPIC = "generate"


class _Agreed(BaseException):
    """Carries an error that all ranks know of out through the model's code, in a list from which it is taken."""


def generate(part: RankState, call: Call | None, rng_key: RngKey) -> Any:
    """A replica without rows has no `call`, and gets None."""
    front = part.front
    if not isinstance(front, AnyModule) or not hasattr(front.root, "generate"):
        raise ConfigError("generate needs a model that has a generate method, as transformers' language models do.")
    relay = _Relay(part, front, rng_key)
    with replicas.gathered(part.param_placement, part.context):
        if call and part.context.dp_size == 1:
            return relay.generate(call)
        return part.context.run_on_all(
            _TOPIC, lambda: call and relay.generate(call)
        )  # each may take its own number of turns


class _Relay:
    def __init__(self, part: RankState, front: AnyModule, rng_key: RngKey) -> None:
        self._part, self._front, self._context = part, front, part.context
        self._scope, self._rounds = Scope(rng_key), itertools.count()
        self._run: Run | None = None
        self._leader = 0

    def generate(self, call: Call) -> Any:
        if self._part.param_placement.one_model:
            raise ConfigError('generate needs a model for each rank. Use copy=True with launch="inline".')
        failures: list[PipelineError] = []  # emptied by the raise, or the error would be in a cycle with its frames
        inner, output = {module for block in self._front.blocks for module in block.modules[1:]}, None
        outer = [module for module in self._front.root.modules() if module not in inner]
        rounds = Overrides((m, private.CALL, functools.partial(self._round, m, private.call_of(m))) for m in outer)
        try:
            self._scope.rng_key.reseed("start")
            autocast = self._part.options.autocast(self._context.device)
            with rounds, self._scope, torch.no_grad(), self._part.param_placement.guarded(), autocast:
                output = self._front.root.generate(*call.args, **call.kwargs)  # type: ignore[operator]
        except _Agreed as agreed:
            raise agreed.args[0].pop() from None
        except Deserted:
            pass  # the other slice says why
        except Missing as missing:
            failures.append(Unplanned.of(missing, self._part.pieces[0].index, self._scope))
        except Exception as error:
            failures.append(self._context.report_failure(error, _TOPIC))
        return self._finish(output, failures)

    def _finish(self, output: Any, failures: list[PipelineError]) -> Any:
        """A rank that has failed meets the others here, at whichever handover they have come to."""

        def tokens() -> Any:
            if failures:
                raise failures.pop()
            return [tensor.tolist() for tensor in tensors_in(getattr(output, "sequences", output))[:1]]

        self._part.param_placement.tensor_parallel.settle()
        if any(other != tokens() for other in self._context.all_gather_pp(_TOPIC, tokens, apart=True)):
            raise ConfigError("The ranks chose different tokens. To sample, give all ranks the same kind of device.")
        output = huggingface.without_cache(output)
        if self._context.tp_size > 1:
            self._context.all_gather_pp(
                _TOPIC, lambda: tensor_parallel_checks.check_whole(self._part, output, tokens()), apart=True
            )
        return output

    def _round(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """One outermost call of the model or of a part of it, such as its encoder."""
        if self._run:
            return forward(*args, **kwargs)
        self._run = run = self._front.start(self._scope, self._arrive, caching=True)
        try:
            self._leader = self._part.plan.placement[0]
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
        ranks = self._part.plan.unit_ranks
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
                self._part.param_placement.tensor_parallel.settle()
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
