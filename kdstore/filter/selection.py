"""The points that `where` lets through, and the cheapest way for a search to keep to them."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from kdstore.common.labels import aligned
from kdstore.common.messages import show
from kdstore.common.names import find
from kdstore.errors import InputError
from kdstore.store.groups import Group
from kdstore.system.threads import in_order
from kdstore.tree.build.budget import Budget
from kdstore.tree.build.pipeline import draft_segment
from kdstore.tree.build.spool import Spool
from kdstore.tree.masks import count_open, leaves_of
from kdstore.tree.search.scope import Scope
from kdstore.tree.segment import Segment
from kdstore.view import View

if TYPE_CHECKING:
    import pyarrow as pa

    from kdstore.filter.expressions import Column, Expression

Where = str | np.ndarray | None
ID = "\0id"  # the index's own ids, under a name that no column has
SLAB_BYTES = 16 << 20  # of rows that one thread tests at a time
OWN_TREE_BYTES = 32 << 20  # the most coordinates to copy into a tree of their own
OWN_TREE_MEMORY = 8 * OWN_TREE_BYTES  # room for their ids and the build's working copies, so that nothing spills
SPARSE_ONE_IN = 4  # where more points than this pass, the stored boxes are nearly as tight as new ones
# Both costs are rough. A hit is looked up by id and read from anywhere, whereas a scan reads rows in order.
SCANNED_ROWS_PER_HIT = 256
SCANNED_ROWS_PER_COPY = 64  # with this, a tree of their own for the rows that pass costs about what the scan did
COPIES_PER_QUERY = 4  # points that can be copied into a tree in the time that it saves one query
SETUP_HITS = 64  # what starting a lookup costs. It keeps small indexes to the scan, whose result is kept.
KEPT_FILTERS, KEPT_BYTES = 16, 64 << 20  # for each commit, beside the filter that was used last
PARSED_BYTES = 32  # roughly, for each character of an expression


@dataclass
class _Selected:
    """What has been worked out for one filter on one commit. `text` and `expression` are None for a bool array."""

    text: str | None = None
    expression: "Expression | None" = None
    masks: list[np.ndarray] | None = None
    masked_trees: Scope | None = None
    own_tree: Scope | None = None
    tested: int = 0  # hits that were tested one by one, for want of masks
    served: int = 0  # queries

    @property
    def nbytes(self) -> int:
        arrays = list(self.masks or ())
        for tree in self.masked_trees.trees if self.masked_trees else ():
            arrays += [tree.node_masks, tree.open_before]
        own_bytes = self.own_tree.segments[0].group.nbytes if self.own_tree else 0
        return PARSED_BYTES * len(self.text or "") + sum(array.nbytes for array in arrays) + own_bytes


class Selection:
    """`where` is None, an expression, or a bool for each id below `next_id`."""

    def __init__(self, view: View, where: Any, workers: int) -> None:
        self._view, self._workers = view, workers
        self.is_everything = where is None
        self._selected = _Selected()
        if isinstance(where, str):
            self._selected = _selected_by(where, view)
        elif where is not None:
            self._allowed = _bool_array(where, view.state.next_id)

    def _test(self, ids: Callable[[], np.ndarray], column: Callable[[str], "pa.Array"]) -> np.ndarray:
        """Return whether each of some rows passes. Only what the filter needs of them is asked for."""
        expression = self._selected.expression
        if expression is None:
            return self._allowed.take(ids(), mode="clip")
        from kdstore.common.arrow import from_numpy

        return expression.matches(
            {name: from_numpy(ids()) if name == ID else column(name) for name in expression.names}
        )

    def test_ids(self, ids: np.ndarray) -> np.ndarray:
        held = self._view.locate(ids, self._workers) if self._selected.expression else []
        return self._test(lambda: ids, lambda name: self._view.gather(name, held, len(ids)))

    def is_cheaper_afterwards(self, hits: int) -> bool:
        """Return whether testing this many hits of a plain search beats testing every stored row.

        Earlier calls with the filter count too, so a loop of small ones soon pays for the scan, whose result is kept.
        """
        if self.is_everything or self._selected.masks is not None:
            return False
        self._selected.tested += hits + SETUP_HITS
        return self._selected.tested * SCANNED_ROWS_PER_HIT < self._view.live

    def lasting_scope(self) -> Scope | None:
        """Return the trees for any number of later queries, unless the filter has yet to repay a scan."""
        if not self.is_everything and self._selected.masks is None:
            return None
        return self.scope(max(self._view.live // SCANNED_ROWS_PER_COPY, 1))

    def masks(self) -> list[np.ndarray]:
        """Return, for each segment, the leaf masks of the live slots that pass."""
        if self.is_everything:
            return [segment.live_masks for segment in self._view.segments]
        if self._selected.masks is None:
            self._selected.masks = [self._test_segment(segment) for segment in self._view.segments]
        return self._selected.masks

    def _test_segment(self, segment: Segment) -> np.ndarray:
        masks = segment.live_masks.copy()

        def test_slab(slab: slice) -> None:
            passed = self._test(lambda: segment.ids_at(slab), lambda name: self._view.values(segment, name, slab))
            masks[leaves_of(slab)] &= np.packbits(passed, bitorder="little").view("<u4")

        keys = self._view.keys_of(self._selected.expression.names if self._selected.expression else ())
        list(in_order(test_slab, segment.slabs(SLAB_BYTES, keys), self._workers))
        return masks

    def scope(self, queries: int = 0) -> Scope:
        """Return trees that yield just the selected points. With no `queries`, one for each segment."""
        if self.is_everything:
            return self._view.scope
        view, selected, masks = self._view, self._selected, self.masks()
        if queries and selected.own_tree is not None:
            return selected.own_tree
        count = selected.masked_trees.points if selected.masked_trees else sum(map(count_open, masks))
        selected.served += queries
        # Where few points pass, the stored boxes are loose around them. Enough queries repay a tight tree.
        most_copied = OWN_TREE_BYTES // (np.float64().itemsize * view.space.dim)
        if queries and 0 < count < min(view.live // SPARSE_ONE_IN, selected.served * COPIES_PER_QUERY, most_copied):
            selected.own_tree = self._own_tree(masks)
            return selected.own_tree
        if selected.masked_trees is None:
            selected.masked_trees = Scope(view.segments, list(map(Segment.masked_tree, view.segments, masks)), count)
        return selected.masked_trees

    def _own_tree(self, masks: list[np.ndarray]) -> Scope:
        segments = self._view.segments
        with Spool(Budget(OWN_TREE_MEMORY, self._workers, folder=None)) as spool:
            for segment, selected in zip(segments, masks, strict=True):
                for rows in segment.rows(selected, {}, SLAB_BYTES):
                    spool.add(rows)
            draft = draft_segment("selection", spool, self._view.space.dtype, any(s.tiny for s in segments))
            return Scope.live([Segment(Group.in_memory(draft), [])])


def _selected_by(text: str, view: View) -> _Selected:
    """Parse an expression. The last few are kept with what they selected, since callers repeat theirs."""
    recent: tuple[_Selected, ...] = view.cache.get("where", ())  # newest first; replaced whole, for other threads' sake
    if recent and recent[0].text == text:
        return recent[0]
    selected = next((own for own in recent if own.text == text), None)
    if selected is None:
        from kdstore.filter.expressions import Expression

        selected = _Selected(text, Expression(text, _lookup_in(view)))
    others = [own for own in recent if own is not selected]
    totals = itertools.accumulate(own.nbytes for own in others[:KEPT_FILTERS])
    kept = sum(total <= KEPT_BYTES for total in totals)
    view.cache["where"] = (selected, *others[:kept])
    if any(own.masks for own in others[kept:]):
        view.probes.clear()  # some may hold on to those masks
    return selected


def _bool_array(where: Any, count: int) -> np.ndarray:
    """Return a bool for each of `count` ids. A missing one is False."""
    where = aligned(where, None, "where", to="the ids")
    if np.ma.isMA(where):
        where = where.filled(False)
    elif getattr(getattr(where, "dtype", None), "name", None) == "boolean":  # pandas's nullable type
        where = where.to_numpy(bool, na_value=False)
    try:
        allowed = np.asarray(where)
    except ValueError:  # ragged
        allowed = np.array(None)
    if allowed.dtype != bool or allowed.shape != (count,):
        raise InputError(
            f"where must be an expression, or a bool array with one entry for each of the {count:,} ids, "
            f"not {allowed.dtype} of shape {allowed.shape}"
        )
    return allowed


def _lookup_in(view: View) -> Callable[[str], "Column"]:
    import pyarrow as pa

    from kdstore.filter.expressions import Column

    names = [*view.space.axes, *view.columns]

    def lookup(name: str) -> Column:
        if name == "id" and name in names:
            raise InputError(
                f"{show(name)} is ambiguous, since the index has a column of that name; "
                "write stored_id for the column, or index_id for the ids that kdstore gave"
            )
        if name in ("id", "index_id") and name not in names:
            return Column(ID, pa.int64())
        found = view.resolve(name if find(name, names) else name.removeprefix("stored_"))
        return Column(found, view.type_of(found))

    return lookup
