"""The pipeline of `stagewise train`, which spends no time on padding."""

from typing import Any

import torch

import stagewise as sw
from stagewise.cli.data import packing
from stagewise.cli.data.rows import Row
from stagewise.errors import ConfigError

_TRIED_TOKENS = 8
_NOISE = {"fp32": 0.002, "bf16": 0.1, "fp16": 0.05}
"""How far rounding may move the logits, as a share of how far it moves them to attend to another document."""


class DealingPipeline(sw.Pipeline):
    """Deals the rows of each padded batch into microbatches of even work, each padded to its own length.

    `fit` still sees the padded batch, so a run recognises its data again under any number of microbatches. An
    asynchronous schedule gets the batch as it is, since its result depends on which rows share a microbatch.
    """

    def __init__(self, model: Any, example: dict[str, Any], **options: Any) -> None:
        super().__init__(model, example=packing.keywords(example), **options)
        self._microbatches, self._replicas = self.plan.microbatches, options.get("replicas", 1)
        self._deals = not sw.make_schedule(options["schedule"], 1, 1).asynchronous

    def train_step(self, /, *args: Any, **batch: Any) -> Any:
        return super().train_step(*args, **self._arguments(batch))

    def eval_step(self, /, *args: Any, **batch: Any) -> Any:
        return super().eval_step(*args, **self._arguments(batch))

    def check_packing(self, row: Row, name: str, precision: str) -> None:
        """Refuse --pack unless a document gets the same logits after another one as at the start of a row."""
        document = row.ids[:_TRIED_TOKENS]
        other, count = [*document[1:], document[0] ^ 1][::-1], len(document)
        ids = torch.tensor([document + other, other + document, other + document])
        positions = torch.tensor([[*range(count)] * 2, [*range(count)] * 2, [*range(2 * count)]])
        why = "the documents of a row would affect each other"
        try:
            logits = self(input_ids=sw.Microbatches([ids]), position_ids=sw.Microbatches([positions]), use_cache=False)
        except sw.RankError as error:
            why = f"it fails on packed rows ({str(error).splitlines()[0]})"
        else:
            logits = (logits.parts[0] if isinstance(logits, sw.Microbatches) else logits).logits.float()
            packed, joined = (logits[1:, count:] - logits[0, :count]).abs().amax((1, 2))
            if packed <= _NOISE[precision] * joined:
                return
        raise ConfigError(f"--pack does not work for {name}, since {why}. Leave it out.")

    def _arguments(self, batch: dict[str, Any]) -> dict[str, Any]:
        if not self._deals:
            return packing.keywords(batch)
        return packing.dealt(batch, self._microbatches, self._replicas)
