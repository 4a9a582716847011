import itertools
from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import seeded

from redistill import RedistillError, load_rows

Row = namedtuple("Row", "x y")


class Reader:
    def __init__(self, items):
        self.items, self.reads, self.calls = items, 0, []

    def __iter__(self):
        for item in self.items:
            self.reads += 1
            yield item

    def stop(self):
        self.calls.append("stop")

    def join(self):
        self.calls.append("join")


@seeded
@given(st.lists(st.integers(0, 5), min_size=1).filter(sum), st.integers(1, 20), st.booleans())
def test_batches_are_cut_at_the_capacity_and_never_read_past_it(sizes, capacity, as_tuples):
    ends = np.cumsum(sizes)
    parts = np.split(np.arange(ends[-1]), ends[:-1])
    batches = [Row(part, np.stack([part, -part], axis=1)) for part in parts]
    reader = Reader(batches if as_tuples else [batch._asdict() for batch in batches])
    loaded = load_rows(reader, capacity, batched=True)
    kept = list(range(min(capacity, ends[-1])))
    assert loaded["x"].tolist() == kept and loaded["y"].tolist() == [[n, -n] for n in kept]
    assert reader.reads == min(len(sizes), np.searchsorted(ends, capacity) + 1)
    assert reader.calls == ["stop", "join"]


@seeded
@given(st.integers(1, 30))
def test_an_endless_reader_of_single_rows_is_safe(capacity):
    reader = Reader({"x": number} for number in itertools.count())
    assert load_rows(reader, capacity, lambda row: {"y": row["x"] * 2})["y"].tolist() == list(range(0, 2 * capacity, 2))
    assert reader.reads == capacity


@pytest.mark.parametrize(
    ("given_type", "promoted"),
    [("u1", torch.uint8), ("u2", torch.int32), (">u2", torch.int32), ("u4", torch.int64), ("u8", torch.int64)],
)
def test_types_that_torch_cannot_compute_with_are_promoted(given_type, promoted):
    largest = min(np.iinfo(given_type).max, 2**63 - 1)
    loaded = load_rows([{"x": np.array([largest], given_type)}], 2)["x"]
    assert loaded.dtype == promoted and loaded.tolist() == [[largest]]


def test_a_later_fraction_is_not_truncated():
    assert load_rows([{"x": 1}, {"x": 1.5}], 2)["x"].tolist() == [1, 1.5]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([], "empty"),
        ([{"x": [1]}, {"x": [1, 2]}], r"'x' changes shape at row 1, from \(1,\) to \(2,\)"),
        ([{"x": 1}, {"y": 1}], "fields"),
        ([{"x": "text"}], "not numbers"),
        ([{"x": np.uint64(2**63)}], "too large"),
        ([(1, 2)], "named tuple"),
    ],
)
def test_errors_are_clear_and_still_stop_the_reader(rows, cause):
    reader = Reader(rows)
    with pytest.raises(RedistillError, match=cause):
        load_rows(reader, 5)
    assert reader.calls == ["stop", "join"]


def test_a_generator_is_closed():
    reader = ({"x": number} for number in itertools.count())
    load_rows(reader, 2)
    assert list(itertools.islice(reader, 1)) == []
