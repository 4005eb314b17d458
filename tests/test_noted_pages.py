"""An answer depends on no page of points or ids but those that its kernels noted, and so had checked."""

import numpy as np
import pytest

import kdstore
from kdstore.kernels.arguments import PAGE
from kdstore.tree.trust import TreeGate

CALLS = {
    "one nearest": lambda index, queries: index.nearest(queries[0], 40).ids,
    "nearest": lambda index, queries: index.nearest(queries[:300], 3).ids,
    "packets": lambda index, queries: index.nearest(queries, 3).ids,
    "masked": lambda index, queries: index.nearest(queries[:9], 3, where=np.arange(index.next_id) % 2 == 0).distances,
    "within": lambda index, queries: index.within(queries[:300], 0.02, sort=True).ids,
    "count": lambda index, queries: index.count_within(queries[:9], 0.2),
    "box": lambda index, queries: index.in_box(queries[0] - 0.1, queries[0] + 0.1, sort=True).ids,
    "aggregate": lambda index, queries: index.aggregate(queries[:9], "distance", "sum", radius=0.1),
    "density": lambda index, queries: index.density(queries[:9], 0.1, kernel="linear"),
    "local_shape": lambda index, queries: index.local_shape(queries[:9], radius=0.1).eigenvalues,
}


@pytest.fixture(autouse=True)
def nothing_checked_in_advance(monkeypatch):
    monkeypatch.setattr("kdstore.tree.trust.MOSTLY", 1)
    monkeypatch.setattr("kdstore.store.gate.CROWDED", 1000)


def answers_before_and_after_zeroing(path, rng, call):
    """Return the answer, and what it is once every page of the leaves that it left unchecked is zeros."""
    kdstore.build(path, rng.random((60_000, 3))).close()
    queries, index = 0.4 + 0.1 * rng.random((1100, 3)), kdstore.open(path)
    before, group, data = call(index, queries), index._view.segments[0].group, bytearray(path.read_bytes())
    for name in ("points", "ids"):
        start, pages = group.gate._entry.offset(name), group.gate.pages[name]
        array = np.frombuffer(data, np.uint8, group.arrays[name].nbytes, start)
        array *= np.repeat(group.gate.trusted[pages.start : pages.stop], PAGE)[: len(array)]
    assert data != path.read_bytes()
    (zeroed := path.with_name("zeroed.h5")).write_bytes(data)
    return before, call(kdstore.open(zeroed), queries)


@pytest.mark.parametrize("name", CALLS)
def test_an_answer_is_the_same_without_the_leaves_that_were_not_checked(path, rng, name):
    np.testing.assert_array_equal(*answers_before_and_after_zeroing(path, rng, CALLS[name]))


@pytest.mark.parametrize("name", CALLS)
def test_the_answer_would_differ_if_leaves_went_unnoted(path, rng, name, monkeypatch):
    watched = TreeGate.watched

    def with_leaves_taken_as_trusted(gate, tree, unsure):
        gate._leaves[:] = 1
        return watched(gate, tree, unsure)

    monkeypatch.setattr(TreeGate, "watched", with_leaves_taken_as_trusted)

    assert not np.array_equal(*answers_before_and_after_zeroing(path, rng, CALLS[name]))
