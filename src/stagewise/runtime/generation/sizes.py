"""Choose the groups of prompts: enough to keep all ranks at work, and small enough for their caches to fit."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from stagewise import private
from stagewise.runtime.generation.prompts import Prompts
from stagewise.runtime.rank import RankState
from stagewise.runtime.surveying import calibration

LEAST_ROWS = 2
"""The fewest rows of a group, a part or a forward. Some state-space models ignore the padding of a single row."""

_MOST_PARTS = 4
_LEAST_TOKENS = {"cpu": 128, "cuda": 2048}
"""The fewest tokens in a part of the prompts' forward. With fewer, it would spend much of its time on overhead."""
_LOGITS_COPIES = 4  # as they are computed, sent, processed and sampled from


class Sizes(NamedTuple):
    """How a batch of prompts runs."""

    groups: int
    at_once: int
    """The number of groups in flight. The next one begins when one ends."""
    parts: int
    """The number of parts in which a group's prompts go through the ranks."""


def free_bytes(rank: RankState) -> list[int]:
    """Return the bytes that each pipeline rank has left, on its fullest worker. All workers must call this together."""
    context, held, limits = rank.context, rank.held_bytes(), rank.options.limits()
    limit = limits[context.pp_rank] if limits else calibration.memory_share(context, held)
    by_worker = context.all_gather("generate", lambda: limit - held)
    workers = context.dp_size * context.tp_size
    return [min(by_worker[start : start + workers]) for start in range(0, context.world_size, workers)]


def rounds_in_lap(placement: Sequence[int]) -> int:
    """Return the number of rounds after which a forward's leaders repeat. Each change of the leader takes a round."""
    leaders = [a for a, b in itertools.pairwise([*placement, placement[0]]) if a != b]
    return next((lap for lap in range(1, len(leaders)) if leaders[lap:] + leaders[:lap] == leaders), len(leaders) or 1)


def choose(rank: RankState, prompts: Prompts, free: list[int]) -> Sizes:
    """Return the sizes for a call. If not even one group of the fewest rows fits, such groups are tried one by one."""
    rounds = rounds_in_lap(rank.plan.placement)  # the first rank can begin another group's token in each
    most_groups = max(1, prompts.rows // LEAST_ROWS)
    at_once = min(rounds, most_groups)
    needs = [_row_bytes(rank, prompts, pp_rank) for pp_rank in range(len(free))]
    rooms = [room - _output_bytes(prompts) for room in free]

    def rows_that_fit() -> int:
        return min(room // (at_once * kept + scratch) for room, (kept, scratch) in zip(rooms, needs, strict=True))

    while at_once > 1 and rows_that_fit() < LEAST_ROWS:
        at_once -= 1
    waves = math.ceil(prompts.rows / (at_once * max(rows_that_fit(), LEAST_ROWS)))
    groups = min(waves * at_once, most_groups)

    sequences = prompts.rows // groups * prompts.copies
    parts = min(
        _MOST_PARTS, sequences // LEAST_ROWS, sequences * prompts.length // _LEAST_TOKENS[rank.context.device.type]
    )
    return Sizes(groups, at_once, max(parts, 1) if rounds > 1 else 1)


def _output_bytes(prompts: Prompts) -> int:
    """Return the most bytes that the scores and logits of all steps take. Every rank keeps them, in float32."""
    config, settings = prompts.model.config.get_text_config(decoder=True), prompts.settings
    tensors = len(prompts.step_outputs) * (settings.max_new_tokens or settings.max_length)
    return tensors * prompts.rows * prompts.copies * _number(config, "vocab_size", 1) * 4


def _row_bytes(rank: RankState, prompts: Prompts, pp_rank: int) -> tuple[int, int]:
    """Estimate the bytes that a prompt keeps on a rank while it is in flight, and those that its forward adds."""
    config, settings = prompts.model.config.get_text_config(decoder=True), prompts.settings
    hidden = _number(config, "hidden_size", 0)
    heads = _number(config, "num_attention_heads", 1)
    head_size = max(_number(config, "head_dim", hidden // heads), _number(config, "qk_head_dim", 0))
    width = 2 * _number(config, "num_key_value_heads", heads) * head_size // rank.context.tp_size
    layers = sum(place == pp_rank and unit[-1].isdigit() for unit, place in rank.plan.unit_ranks.items())
    tokens = prompts.length + (settings.max_new_tokens or settings.max_length)
    itemsize = prompts.model.dtype.itemsize
    kept = layers * tokens * width * itemsize + _LOGITS_COPIES * 4 * _number(config, "vocab_size", 1)

    masks = heads if private.transformers.has_eager_attention(prompts.model) else 1
    activations = 4 * hidden + 3 * _number(config, "intermediate_size", 4 * hidden) + masks * prompts.length
    return prompts.copies * kept, prompts.copies * prompts.length * activations * itemsize


def _number(config: Any, name: str, default: int) -> int:
    """Return a size from a model's configuration. Of a list with one for each layer, the largest counts."""
    value = vars(config).get(config.attribute_map.get(name, name)) or default  # `getattr` raises if layers differ
    return max(value) if isinstance(value, list | tuple) else value
