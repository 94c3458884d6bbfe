"""Compare what a program has recorded on DeepSpeed and on the adapter."""

import json

import pytest
from processes import TESTS

ORIGINAL = json.loads((TESTS / "data/deepspeed-0.20.3.json").read_text())
"""What programs/deepspeed_habits.py records on the original."""
REFUSED = {
    "a_clipping_method_that_is_patched": r"PipelineEngine\.clip_fp32_gradients, .*stagewise\.Pipeline",
    "an_engine_with_a_schedule_of_its_own": r"PipelineEngine\._exec_schedule, .*sw\.Schedule",
}
"""The habits that the adapter refuses, with its message."""


def flat(value, path=""):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {at: leaf for key, item in items for at, leaf in flat(item, f"{path}/{key}").items()}


def assert_same_record(actual, expected, tolerance=1e-5):
    actual, expected = flat(actual), flat(expected)
    close = {at: pytest.approx(x, tolerance, tolerance / 10) for at, x in expected.items() if isinstance(x, float)}
    assert expected and actual == expected | close
