"""`stagewise train --preview`, which shows the first batch as the model will see it."""

import itertools
from typing import Any

from stagewise.cli.data.batches import Batches
from stagewise.cli.data.rows import IGNORED
from stagewise.cli.terminal import say


def show(batches: Batches, tokenizer: Any) -> None:
    """Print each row of the first batch, with brackets round the tokens that are learnt."""
    batch = next(iter(batches))
    say("The first step's rows. What stands between [[ and ]] is learnt.")
    rows = zip(batch["input_ids"].tolist(), batch["labels"].tolist(), batch["attention_mask"].sum(1), strict=True)
    for number, (ids, labels, length) in enumerate(rows, start=1):
        is_learnt = [label != IGNORED for label in labels[:length]]
        say(f"\nRow {number}: {length} tokens, of which {sum(is_learnt)} are learnt")
        text, shown, end = "", 0, 0
        for learnt, run in itertools.groupby(is_learnt):
            end += len(list(run))
            # A token's spelling may depend on those before it, so the row is decoded from its start each time.
            decoded = tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)
            text += f"[[{decoded[shown:]}]]" if learnt else decoded[shown:]
            shown = len(decoded)
        say(text)
