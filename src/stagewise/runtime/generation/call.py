"""One call of `generate` on a worker: cut the prompts into groups, run those, and check that the ranks agree."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch

from stagewise import private
from stagewise.batch.arguments import Batch
from stagewise.errors import ConfigError, PipelineError, RankLost
from stagewise.model import huggingface
from stagewise.model.module.front import ModuleFrontEnd
from stagewise.model.randomness import RngKey
from stagewise.model.scope import AbsentTensorUsed, Call
from stagewise.parallel import replicas
from stagewise.runtime.engine.executor import Unplanned, failure_of
from stagewise.runtime.generation import sizes
from stagewise.runtime.generation.group import DrawsRandomNumbers, Group, SeparableGroup, Wave, even_ranges, relaying
from stagewise.runtime.generation.prompts import Prompts, read
from stagewise.runtime.generation.relay import DIVERGED, TOPIC, Relay, SharedFailure
from stagewise.runtime.generation.tasks import Tasks
from stagewise.runtime.model_state import tensor_parallel_checks
from stagewise.runtime.model_state.tensor_parallel_checks import WrongPlan
from stagewise.runtime.rank import RankState
from stagewise.runtime.steps import passes
from stagewise.runtime.steps.intake import LocalBatch
from stagewise.values.nested import tensors_in

logger = logging.getLogger(__name__)

_ONE_GROUP = "The prompts run as one group, so the ranks take turns, because %s."
_TRIAL_SHAPE = 5, 8
"""The rows and tokens of the batch that shows whether the model mixes rows."""


def generate(rank: RankState, local_batch: LocalBatch, probe: Callable[[Batch], LocalBatch]) -> Any:
    """Return the result of the model's own `generate`, or None on a replica that was given no rows.

    `probe` probes a batch for a forward and plans with it, unless that has been done for one like it.
    """
    front, batch = rank.model.front, local_batch.given
    if not isinstance(front, ModuleFrontEnd) or not hasattr(front.root, "generate"):
        raise ConfigError("generate needs a model that has a generate method, as transformers' language models do.")
    if rank.model.param_placement.one_model:
        raise ConfigError('generate needs a model for each rank. Use copy=True with launch="inline".')
    prompts = rank.context.run_on_all(TOPIC, lambda: read(front.root, Call(batch.args, batch.kwargs)))
    has_rows = isinstance(prompts, Prompts) and prompts.rows > 1
    may_cut = any(rank.context.all_gather(TOPIC, lambda: has_rows))  # replicas may have been given different rows
    if may_cut and (why := _why_rows_mix(rank, probe)):
        prompts, may_cut = why, False
    if isinstance(prompts, str):
        logger.info(_ONE_GROUP, prompts)
    separable = prompts if has_rows and isinstance(prompts, Prompts) else None
    try:
        return passes.until_supplied(rank, lambda: _attempt(rank, front, local_batch, separable, may_cut))
    except DrawsRandomNumbers:  # the probe makes torch's draws constant, so it has not seen them
        logger.info(_ONE_GROUP, "the model draws random numbers")
    return passes.until_supplied(rank, lambda: _attempt(rank, front, local_batch, None, False))


def try_tensor_plan(rank: RankState, batch: Batch, probe: Callable[[Batch], LocalBatch]) -> None:
    """Check the tensor-parallel plan on the prompt, which is only a guess at what `forward` takes."""
    try:
        probe(Batch(*huggingface.prompt_of(rank.model.front.root, batch.args, batch.kwargs)))
    except (WrongPlan, RankLost):
        raise
    except PipelineError as error:
        logger.info("The model refuses the prompt, so a later call checks the tensor-parallel plan: %s", error)


def _why_rows_mix(rank: RankState, probe: Callable[[Batch], LocalBatch]) -> str:
    """Return why the model's forward needs all rows together, or "" if it does not.

    The prompts would not serve for the probe: they may be too long for it, or all the same.
    """
    model: Any = huggingface.unwrapped(rank.model.front.root)
    config = model.config.get_text_config(decoder=True)
    # Only low token ids are drawn, since special tokens, such as an image's placeholder, have high ones.
    vocabulary = min(getattr(config, "vocab_size", 2), 256)
    ids = torch.randint(vocabulary, _TRIAL_SHAPE, generator=torch.Generator().manual_seed(0), device="cpu")
    try:
        decision = probe(Batch(*huggingface.prompt_of(rank.model.front.root, (ids,), {}))).decision
    except (WrongPlan, RankLost):
        raise
    except PipelineError as error:
        return f"the model fails on a trial batch: {error}"
    if decision.group > 1 or decision.least_rows > 1 or decision.unsteady:
        return "the model needs its rows together, or draws random numbers"
    return decision.obstacle or decision.state or decision.failure


def _attempt(
    rank: RankState, front: ModuleFrontEnd, local_batch: LocalBatch, prompts: Prompts | None, may_cut: bool
) -> Any:
    """Generate from the start. Return an `Unplanned` if a stage lacks a tensor that planning did not see it use."""
    context, batch = rank.context, local_batch.given
    kwargs = {name: value for name, value in batch.kwargs.items() if name != "streamer"}
    call = Batch(batch.args, kwargs).call(context.device)
    # A streamer is not copied like the other arguments. Where all workers serve one caller, only the first feeds it.
    if "streamer" in batch.kwargs and (context.global_rank == 0 or rank.options.launch == "torchrun"):
        call.kwargs["streamer"] = batch.kwargs["streamer"]
    rank.model.param_placement.settle_offloaded()
    try:
        with replicas.gathered(rank.model.param_placement, context):
            free = sizes.free_bytes(rank) if may_cut else []

            def run() -> Any:
                with rank.model.experts.serving(until_finished=True):
                    return _run(rank, front, call, prompts, free) if local_batch.microbatches else None

            if local_batch.microbatches and context.dp_size == 1:
                return run()
            # The replicas may need different numbers of forwards, so they meet only at the end.
            return context.run_on_all(TOPIC, run)
    except Unplanned as unplanned:
        return Unplanned(*unplanned.args)  # without the traceback, which would keep the KV cache


def _run(rank: RankState, front: ModuleFrontEnd, call: Call, prompts: Prompts | None, free: list[int]) -> Any:
    """Generate on this replica, and return the output or raise the error that all its ranks raise."""
    placement, context = rank.model.param_placement, rank.context
    inside_blocks = {module for block in front.blocks for module in block.modules[1:]}
    outer = [module for module in front.root.modules() if module not in inside_blocks]
    for model in filter(huggingface.is_pretrained, outer):
        private.transformers.forget_static_cache(model)  # it has stand-ins, which cannot be reset
    output = relay = None
    # The error is popped when it is raised. In a variable, it would form a reference cycle with its frames.
    failures: list[PipelineError] = []
    try:
        chosen = sizes.choose(rank, prompts, free) if prompts else sizes.Sizes(1, 1, 1)
        with torch.no_grad(), placement.guarded(), rank.options.autocast(context.device):
            with front.intercepting(), relaying(outer), huggingface.uncompiled_generation(front.root):
                relay = Relay(rank, front, is_alone=chosen.groups == 1)
                with relay.tasks:
                    output = _in_groups(rank, relay, call, prompts, chosen)
        relay.finish()
    except SharedFailure as shared:
        raise shared.args[0].pop() from None
    except (Exception, AbsentTensorUsed) as error:
        stage = rank.partition.stages[0].index
        failures.append(failure_of(error, context, TOPIC, stage, relay.scope if relay else None))
        placement.tensor_parallel.abandon()
    _check(rank, output, failures)
    return output


def _in_groups(rank: RankState, relay: Relay, call: Call, prompts: Prompts | None, chosen: sizes.Sizes) -> Any:
    """Return the output for all prompts. A single group runs on the calling thread."""
    root = rank.model.front.root
    key = rank.rng_key(None if rank.options.batch_per_replica else 0)  # replicas with the same prompt must sample alike
    key = RngKey((*key.key, "generate", rank.training.generations), key.device, key.seeds_python_rng or not prompts)
    if prompts is None:
        return Group(relay, key).generate(root, call)
    logger.info("The prompts run in %d groups, %d at a time, and in %d parts for their first forward.", *chosen)
    has_state = any(unit.stateful for unit in rank.plan.units)  # it may be laid out by rows
    ranges = even_ranges(prompts.rows, chosen.groups)

    def run_group(index: int, wave: Wave | None = None) -> Any:
        place = relay, key, index, ranges[index].start * prompts.copies
        group = Group(*place) if has_state else SeparableGroup(*place, prompts, chosen.parts)
        group.wave = wave
        return group.generate(root, prompts.take(call, ranges[index]))

    if chosen.groups == 1:
        return run_group(0)
    if prompts.step_outputs:
        return prompts.join(_in_waves(relay.tasks, run_group, chosen))
    functions = [functools.partial(run_group, index) for index in range(chosen.groups)]
    return prompts.join(relay.tasks.map(functions, chosen.at_once))


def _in_waves(tasks: Tasks, run_group: Callable[[int, Wave], Any], chosen: sizes.Sizes) -> list[Any]:
    """Return the groups' outputs, all with the same number of steps.

    A wave cannot know that a later one will be longer, and its caches must make room. So in that case it runs again,
    which gives the same tokens. To run each wave up to the length limit instead could take any number of times as long.
    """
    waves = [range(chosen.groups)[start : start + chosen.at_once] for start in range(0, chosen.groups, chosen.at_once)]
    outputs: dict[range, list[Any]] = {}
    steps: dict[range, int] = {}
    for groups in waves * 2:
        longest = max(steps.values(), default=0)
        if steps.get(groups) != longest:
            outputs[groups] = []
            wave = Wave(tasks, groups, longest)
            outputs[groups] = tasks.map([functools.partial(run_group, index, wave) for index in groups], len(groups))
            steps[groups] = wave.steps
    return [output for groups in waves for output in outputs[groups]]


def _check(rank: RankState, output: Any, failures: list[PipelineError]) -> None:
    """Raise on all ranks if one has failed, or if they have not all chosen the same tokens.

    The all-gather has the same topic as a round's, so a rank that has failed reaches the others at their next one.
    """

    def tokens() -> Any:
        with rank.model.experts.serving():  # as at the end of a round
            if failures:
                raise failures.pop()
        rank.model.param_placement.offloaded.check_writes()
        return [tensor.tolist() for tensor in tensors_in(getattr(output, "sequences", output))[:1]]

    context = rank.context
    rank.model.param_placement.tensor_parallel.end_action()
    chosen = context.all_gather_pp(TOPIC, tokens, apart=True)
    if any(other != chosen[0] for other in chosen):
        raise ConfigError(DIVERGED)
    if context.tp_size > 1:
        context.all_gather_pp(
            TOPIC, lambda: tensor_parallel_checks.check_whole(rank.model, output, tokens()), apart=True
        )
