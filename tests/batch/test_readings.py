"""Test the candidate readings of a batch, its form, and cutting and joining under a reading, without a pipeline."""

import pickle

import numpy as np
import pytest
import torch
from torch import randn

import stagewise as sw
from stagewise.batch.arguments import Batch, is_empty, summary
from stagewise.batch.joining import joined
from stagewise.batch.readings import UNCUT, form_and_rows, readings, unchecked
from stagewise.batch.rows import Rows


def form(batch, model):
    return form_and_rows(batch, model)[0]


def call(*args, target=None, **kwargs):
    return Batch(args, kwargs, target)


def rows_of(batch):
    return Rows(batch, unchecked(batch, None), None)


def equal(a, b):
    try:
        torch.testing.assert_close(a[:3], b[:3], rtol=0, atol=0)
    except (AssertionError, TypeError):
        return False
    return True


def pick(tensor, indices, dim=0):
    return tensor.index_select(dim, torch.tensor(indices))


def seeded(*shape):
    """Return the same tensor for the same shape, so that a batch can be rebuilt with some of its rows."""
    return randn(shape, generator=torch.Generator().manual_seed(len(shape) + sum(shape)))


def square_mask(rows, length, i):
    return call(pick(seeded(rows, length, 3), i), seeded(length, length), target=pick(seeded(rows), i))


def class_weights(rows, length, i):
    return call(pick(seeded(rows, 3), i), weights=seeded(length), target=pick(seeded(rows), i))


def lengths(rows, length, i):
    return call(pick(seeded(rows, length), i), [10 + row for row in i])


def setting(rows, length, i):
    return call(pick(seeded(rows, 3), i), [10 + row for row in i], shape=tuple(range(length)))


def time_major(rows, length, i):
    state = pick(seeded(2, rows, 3), i, 1)
    return call(pick(seeded(length, rows, 3), i, 1), (state, -state), target=pick(seeded(rows), i))


def time_major_with_mask(rows, length, i):
    return call(pick(seeded(length, rows, 3), i, 1), seeded(length, length), target=pick(seeded(length, rows), i, 1))


def batch_first_with_state(rows, length, i):
    return call(pick(seeded(rows, 9, 3), i), pick(seeded(length, rows, 3), i, 1))


def detection(rows, length, i):
    return call([seeded(3, length + row, 2) for row in i], [{"boxes": seeded(row + 1, 4)} for row in i])


LAYOUTS = [
    square_mask,
    class_weights,
    lengths,
    setting,
    time_major,
    time_major_with_mask,
    batch_first_with_state,
    detection,
]


@pytest.mark.parametrize("length", [5, 7], ids=["as long as the rows", "longer"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_right_reading_is_among_the_candidates(layout, length):
    batch = layout(5, length, [0, 1, 2, 3, 4])
    candidates = readings(batch, None)
    assert len(set(candidates)) == len(candidates) <= 10
    assert pickle.loads(pickle.dumps(candidates)) == candidates
    assert all(reading.guessed for reading in candidates[1:])
    assert candidates[0].guessed == bool(candidates[0].doubt)

    def is_right(reading):
        rows = Rows(batch, reading, None)
        return rows.count == 5 and equal(rows.take([4, 0, 4]), layout(5, length, [4, 0, 4]))

    (reading,) = filter(is_right, candidates)
    rows = Rows(batch, reading, None)
    microbatches = rows.cut_for(0, 2, 2) + rows.cut_for(1, 2, 4)
    for microbatch, indices in zip(microbatches, [[0, 1], [2], [3], [4]], strict=True):
        assert equal(microbatch, layout(5, length, indices)) and microbatch.rows == len(indices)
    assert equal(joined(microbatches, reading, None), batch)
    assert rows.cut_for(5, 6, 2) == []


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_form_does_not_change_with_the_rows_or_the_length(layout):
    forms = [form(layout(rows, length, list(range(rows))), None) for rows, length in [(5, 7), (6, 11), (8, 4)]]
    assert len(set(pickle.loads(pickle.dumps(forms)))) == 1


def test_the_form_tells_apart_what_may_be_read_differently():
    x = randn(4, 6)
    others = [randn(4), randn(5), randn(4, 2), torch.arange(4), [1] * 4, [1] * 5, None, True, False]
    others += [sw.Whole(randn(4)), sw.Along(randn(2, 4), 1), sw.Microbatches([randn(4)]), {"a": randn(4)}]
    batches = [call(x, other) for other in others] + [call(x, other=randn(4)), call(x, target=randn(4))]
    assert len({form(batch, None) for batch in batches}) == len(batches)


def test_the_usual_reading_cuts_lists_and_arrays_with_an_entry_for_each_row():
    batch = call(randn(3, 2), {"names": ("a", "b", "c")}, np.arange(3), [1, 2], size=torch.Size([1, 2, 3]))
    last = rows_of(batch).cut(2)[1]
    assert last.args[1] == {"names": ("c",)} and last.args[2].tolist() == [2]
    assert last.args[3] == [1, 2] and last.kwargs["size"] == (1, 2, 3)


def test_a_reading_names_what_is_unusual():
    x = randn(4, 6)
    assert str(unchecked(call(x, mask=x, scale=2), None)) == ""
    reading = unchecked(call(sw.Along(x.T, -1), mask=sw.Whole(x), target=x), None)
    assert str(reading) == "Microbatches get argument 0 cut along dimension 1; mask whole."


def test_no_candidate_contradicts_a_wrapper():
    x = randn(4, 4, 4)
    batch = call(x, sw.Whole(x), sw.Along({"h": x}, -1), x, [1, 2, 3, 4])
    candidates = readings(batch, None)
    assert len(candidates) > 3
    for reading in candidates:
        part = Rows(batch, reading, None).take([1])
        assert part.args[1] is x and torch.equal(part.args[2]["h"], x[..., 1:2])
        assert Rows(part, reading, None).take([0, 0]).args[2]["h"].shape == (4, 4, 2)


def test_arguments_that_disagree_are_refused_unless_a_guess_is_confirmed():
    with pytest.raises(sw.ConfigError, match=r"argument 0 has 4, target has 5.*sw\.Along"):
        readings(call(randn(4, 3), target=randn(5)), None)
    with pytest.raises(sw.ConfigError, match="argument 0 has 4, mask has 5"):
        unchecked(call(randn(4, 5), mask=randn(5, 5)), None)
    with pytest.raises(sw.ConfigError, match="argument 0 has no rows"):
        readings(call(sw.Along(randn(3, 0), 1)), None)
    assert is_empty(call(sw.Along(randn(3, 0), 1)))


def test_any_batch_is_one_row_when_it_is_not_cut():
    x, y = randn(4, 3), randn(5)
    (only,) = Rows(call(sw.Along(x, 1), [sw.Whole(y)], target=y), UNCUT, None).cut(8)
    assert equal(only, call(x, [y], target=y)) and only.rows == 1


def test_the_summary_looks_into_wrappers():
    assert summary(call(sw.Along(randn(3, 2), 1))) != summary(call(sw.Along(randn(3, 2), 1)))


@pytest.mark.parametrize(
    ("x", "dim", "message"),
    [
        (randn(2, 3), 2, "dim=2.*from -2 to 1"),
        ((randn(2, 3), randn(2)), -2, r"shape \[2\]"),
        (randn(2, 3), 1.0, "an integer"),
        ([1, 2], 0, "no tensor"),
        (sw.Whole(randn(2)), 0, "cannot hold an sw.Whole"),
    ],
)
def test_along_refuses(x, dim, message):
    with pytest.raises(sw.ConfigError, match=message):
        sw.Along(x, dim)


def test_only_the_main_inputs_parts_say_how_the_other_arguments_are_cut():
    x, uneven = randn(4, 2), sw.Microbatches([randn(3, 2), randn(1, 2)])
    assert [len(part.target) for part in rows_of(call(uneven, target=x)).cut(8)] == [3, 1]
    assert [len(part.args[0]) for part in rows_of(call(x, uneven)).cut(8)] == [2, 2]
    assert [len(part.kwargs["input_ids"]) for part in rows_of(call(patches=uneven, input_ids=x)).cut(8)] == [2, 2]
    with pytest.raises(sw.ConfigError, match="parts of target have 3, 1 entries"):
        rows_of(call(x, target=uneven))


def test_given_parts_are_joined_with_what_their_wrappers_said():
    x, table = randn(5, 4), randn(2, 2)
    parts = [(sw.Along(x[:, :2], 1), sw.Whole(table), [7, 8]), (sw.Along(x[:, 2:], 1), sw.Whole(table), [7, 8])]
    batch = call(sw.Microbatches(parts))
    reading = unchecked(batch, None)
    assert equal(joined(Rows(batch, reading, None).cut(1), reading, None), call((x, table, [7, 8, 7, 8])))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([randn(2, 3), randn(2, 4)], r"argument 0: its shapes \[2, 3\], \[2, 4\]"),
        ([{"ids": randn(7), "offsets": randn(2)}] * 2, r"argument 0\['offsets'\]: it has 2, 2 rows"),
        ([(randn(2), 0.5), (randn(2), 0.7)], r"argument 0\[1\]: it has no rows, and differs"),
    ],
)
def test_parts_that_are_not_one_batch_are_not_joined(parts, message):
    batch = call(sw.Microbatches(parts))
    with pytest.raises(sw.ConfigError, match=message):
        joined(rows_of(batch).cut(1), unchecked(batch, None), None)
