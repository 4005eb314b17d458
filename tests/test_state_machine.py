"""Any history of changes gives the answers of a plain dict of rows."""

import shutil
import tempfile
from pathlib import Path

import brute
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from storage_checks import beside, contents, expected, labelled, plain_contents

import kdstore
from kdstore.system import host

FILTERS = {
    "number >= 0": lambda i, x, y, number, name, *_: True,
    "x < 3": lambda i, x, y, number, name, *_: x < 3,
    "id > 20 and y >= 20": lambda i, x, y, number, name, *_: i > 20 and y >= 20,
    "name != 'né 1' and x > 20": lambda i, x, y, number, name, *_: name not in (None, "né 1") and x > 20,
    "number in [0, 1, 33, 34]": lambda i, x, y, number, name, *_: number in (0, 1, 33, 34),
}
steps = st.one_of(
    st.tuples(st.just("append"), st.sampled_from([1, 1, 0, 2, 31, 33, 300])),
    st.tuples(st.just("delete"), st.lists(st.integers(0, 10**6), max_size=12)),
    st.tuples(st.sampled_from(["where", "replace", "mark"]), st.sampled_from(list(FILTERS))),
    st.tuples(st.just("update"), st.lists(st.integers(0, 10**6), max_size=12)),
    st.tuples(st.just("drop"), st.none()),
)


class AbandonedError(Exception):
    pass


class History(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.path = Path(tempfile.mkdtemp()) / "index.h5"

    def teardown(self):
        self.index = self.reader = None
        shutil.rmtree(self.path.parent, ignore_errors=host.PINS_MAPPED_FILES)  # a traceback may hold the file

    @initialize(count=st.sampled_from([0, 1, 40, 700]), on_disk=st.sampled_from([True, True, False]))
    def build(self, count, on_disk):
        self.index = kdstore.build(self.path if on_disk else None, labelled(range(count)))
        self.rows, self.next_id, self.has_mark, self.reader = expected(range(count)), count, False, None

    def apply(self, kind, argument):
        getattr(self, f"apply_{kind}")(argument)

    def apply_append(self, count, replace=None):
        ids = range(self.next_id, self.next_id + count)
        assert self.index.append(labelled(ids), replace=replace) == ids
        self.rows = self.rows | {i: (*row, None) if self.has_mark else row for i, row in expected(ids).items()}
        self.next_id = ids.stop

    def apply_replace(self, where):
        self.forget(self.matching(where))
        self.apply_append(3, where)

    def apply_delete(self, numbers):
        ids = [number % self.next_id for number in numbers if self.next_id]
        assert self.index.delete(ids) == self.forget(ids)

    def apply_where(self, where):
        assert self.index.delete(where=where) == self.forget(self.matching(where))

    def forget(self, ids):
        before, self.rows = self.rows, {i: self.rows[i] for i in self.rows.keys() - ids}
        return len(before) - len(self.rows)

    def apply_update(self, numbers):
        live = sorted(self.rows)
        new = {live[n % len(live)]: (n % 40, [None, "né 1", str(n)][n % 3]) for n in numbers if live}
        values = {"number": [number for number, _ in new.values()], "name": [name for _, name in new.values()]}
        assert self.index.update(values, list(new)) == len(new)
        self.rows = self.rows | {i: self.rows[i][:2] + pair + self.rows[i][4:] for i, pair in new.items()}

    def apply_mark(self, where):
        ids = self.matching(where)
        assert self.index.update({"mark": where}, where=where) == len(ids)
        rows = self.rows if self.has_mark else {i: (*row, None) for i, row in self.rows.items()}
        self.rows, self.has_mark = rows | {i: (*rows[i][:4], where) for i in ids}, True

    def apply_drop(self, _):
        if self.has_mark:
            self.index.drop_columns("mark")
            self.rows, self.has_mark = {i: row[:4] for i, row in self.rows.items()}, False

    def matching(self, where):
        return sorted(i for i, row in self.rows.items() if where is None or FILTERS[where](i, *row))

    @rule(step=steps)
    def change(self, step):
        self.apply(*step)

    @rule(many=st.lists(steps, max_size=5), abandon=st.booleans())
    def transaction(self, many, abandon):
        before = self.rows, self.next_id, self.has_mark
        try:
            with self.index.transaction():
                for step in many:
                    self.apply(*step)
                assert contents(self.index) == before[0]
                if abandon:
                    raise AbandonedError
        except AbandonedError:
            self.rows, self.next_id, self.has_mark = before

    @rule()
    def rebalance(self):
        self.index.rebalance()
        info = self.index.info()
        assert (info["segments"], info["deleted"]) == (min(len(self.rows), 1), 0)
        if not (host.PINS_MAPPED_FILES and self.reader):  # who keeps the old contents in the file
            assert (info["dead_bytes"], info["rebalance_would_help"]) == (0, False)

    @rule(auto=st.booleans(), memory=st.sampled_from([16_000, "1GB"]))
    def reopen(self, auto, memory):
        if self.index.path is None:
            self.index.save(self.path)
        self.index.close()
        self.index = kdstore.open(self.path, "r+", auto_rebalance=auto, memory=memory)
        assert plain_contents(self.path) == self.rows

    @precondition(lambda self: self.path.exists())
    @rule()
    def move_a_reader_on(self):
        if self.reader:
            reader, rows = self.reader
            assert contents(reader) == rows
            reader.verify()
            reader.refresh()
            assert contents(reader) == self.rows
        self.reader = kdstore.open(self.path), self.rows

    @rule(where=st.sampled_from([None, *FILTERS]), k=st.sampled_from([1, 3, 40]), seed=st.integers(0, 99))
    def query(self, where, k, seed):
        ids, queries = self.matching(where), np.random.default_rng(seed).integers(50, size=(6, 2)) / 2
        points = np.reshape([self.rows[i][:2] for i in ids], (-1, 2))
        found = self.index.nearest(queries, k, where=where)
        distances, wanted = brute.nearest(points, queries, k, ids=ids)
        assert found.ids.tolist() == wanted.tolist() and found.distances == pytest.approx(distances, rel=1e-12)
        matches = self.index.within(queries, 2.5, where=where, sort=True)
        offsets, wanted, _ = brute.within(points, queries, 2.5, ids=ids)
        assert (matches.offsets.tolist(), matches.ids.tolist()) == (offsets.tolist(), wanted.tolist())

    @invariant()
    def holds_just_the_rows(self):
        assert contents(self.index) == self.rows and self.index.next_id == self.next_id
        points = np.reshape([row[:2] for row in self.rows.values()] or [np.nan] * 2, (-1, 2))
        assert np.array_equal(self.index.bounds, [points.min(axis=0), points.max(axis=0)], equal_nan=True)
        self.index.verify()
        assert beside(self.path) == []


TestHistory = History.TestCase
TestHistory.settings = settings(max_examples=50, stateful_step_count=25)
