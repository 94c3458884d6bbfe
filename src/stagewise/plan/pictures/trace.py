"""Export steps in Chrome's trace-event format, which Perfetto opens. Each step is a process, and each rank a thread."""

import json
from collections.abc import Iterator
from typing import Any

from stagewise.plan.pictures.sheet import MEANINGS, Sheet, kind_of, printable
from stagewise.plan.step import Step


def trace(sheet: Sheet, captions: dict[str, str]) -> str:
    """Return the trace as JSON. `captions` has longer names for some steps, since a viewer shows no other text."""
    events = [
        json.dumps(event)
        for index, (caption, step) in enumerate(sheet.steps.items())
        for event in _events(printable(captions.get(caption, caption)), step, 1 + index * (sheet.ranks + 1))
    ]
    about = json.dumps({"format": "stagewise trace", "version": 1, "plan": sheet.title, "facts": sheet.facts})
    return '{"traceEvents": [\n' + ",\n".join(events) + f'\n],\n"displayTimeUnit": "ms",\n"otherData": {about}}}\n'


def _events(caption: str, step: Step, process: int) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": caption}}
    for rank, spans in enumerate(step.spans):
        track = {"pid": process, "tid": process + 1 + rank}
        yield {"ph": "M", "name": "thread_name", **track, "args": {"name": f"rank {rank}"}}
        for span in spans:
            # Times are whole microseconds, since fractions may round to an overlap, which viewers reject.
            start, end = round(1e6 * span.start), round(1e6 * span.end)
            meaning = MEANINGS[kind_of(span)]
            name, args = (repr(span.action), span.action._asdict()) if span.action else (meaning, {})
            yield {"ph": "X", "name": name, "cat": meaning, "ts": start, "dur": end - start, "args": args, **track}
