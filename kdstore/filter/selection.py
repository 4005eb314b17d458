"""The points that `where` lets through, and the cheapest way for a search to keep to them."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from kdstore.common.labels import aligned
from kdstore.errors import InputError
from kdstore.filter.lookup import ID, lookup_in
from kdstore.filter.projection import flattened, ignored_axes, masked_scope, narrowed, without_ignored
from kdstore.kernels.arguments import Metric, Wanted
from kdstore.store.groups import Group
from kdstore.system.threads import in_order
from kdstore.tree.build.budget import Budget
from kdstore.tree.build.pipeline import draft_segment
from kdstore.tree.build.spool import Spool
from kdstore.tree.masks import count_open, leaves_of, pack_masks
from kdstore.tree.rows import Rows
from kdstore.tree.search import nearest
from kdstore.tree.search.scope import Scope
from kdstore.tree.segment import Segment
from kdstore.view import View

if TYPE_CHECKING:
    import pyarrow as pa

    from kdstore.filter.expressions import Expression
    from kdstore.filter.parser import Term

Where = str | np.ndarray | None
SLAB_BYTES = 16 << 20  # of rows that one thread tests at a time
OWN_TREE_BYTES = 32 << 20  # the most coordinates to copy into a tree of their own
PROJECTED_BYTES = 128 << 20  # the same, for a search along some of the axes
WORKING_COPIES = 8  # times as much is room for their ids and the build, so that nothing spills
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
    is_part: bool = False  # of the text
    masks: list[np.ndarray] | None = None
    masked_trees: Scope | None = None
    own_trees: dict[bool, Scope] = field(default_factory=dict)  # by whether they lack the ignored axes
    tested: int = 0  # hits that were tested one by one, for want of masks
    served: int = 0  # queries

    @property
    def nbytes(self) -> int:
        arrays = list(self.masks or ())
        for tree in self.masked_trees.trees if self.masked_trees else ():
            arrays += [tree.node_masks, tree.open_before]
        own_bytes = sum(scope.segments[0].group.nbytes for scope in list(self.own_trees.values()))
        return PARSED_BYTES * len(self.text or "") + sum(array.nbytes for array in arrays) + own_bytes


class Selection:
    """`where` is None, an expression, or a bool for each id below `next_id`.

    If it `is_shared_part`, this keeps to just those conditions of the expression that have no `@name`.
    """

    def __init__(self, view: View, where: Any, workers: int, is_shared_part: bool = False) -> None:
        self._view, self._workers = view, workers
        part = _shared_part(where) if is_shared_part else None
        where = None if is_shared_part and part is None else where
        self.is_everything = where is None
        self._selected = _Selected()
        if where is None and ignored_axes(view):
            self._selected = view.cache.setdefault("everything", self._selected)
        elif isinstance(where, str):
            self._selected = _selected_by(where, view, part)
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
            masks[leaves_of(slab)] &= pack_masks(passed)

        keys = self._view.keys_of(self._selected.expression.names if self._selected.expression else ())
        list(in_order(test_slab, segment.slabs(SLAB_BYTES, keys), self._workers))
        return masks

    def scope(self, queries: int = 0, narrow: bool = False) -> Scope:
        """Return trees that yield just the selected points. With no `queries`, one for each segment.

        With `narrow`, a tree of their own lacks the ignored axes.
        """
        view, selected, ignored = self._view, self._selected, ignored_axes(self._view)
        narrow = narrow and bool(ignored)
        if queries and (own := selected.own_trees.get(narrow)):
            return own
        if self.is_everything and not (queries and ignored):
            return view.scope
        masks, stored = self.masks(), view.scope if self.is_everything else selected.masked_trees
        count = stored.points if stored else sum(map(count_open, masks))
        selected.served += queries
        # Where few points pass, the stored boxes are loose around them. Enough queries repay a tight tree.
        # So they do where axes are ignored, since the stored boxes then overlap.
        row_bytes = np.float64().itemsize * view.space.dim
        most = PROJECTED_BYTES // row_bytes if ignored else min(view.live // SPARSE_ONE_IN, OWN_TREE_BYTES // row_bytes)
        if queries and 0 < count < min(most, selected.served * COPIES_PER_QUERY):
            memory = WORKING_COPIES * (PROJECTED_BYTES if ignored else OWN_TREE_BYTES)
            segment = loose_segment(self.rows(narrow), view.space.dtype, view.scope.tiny, memory, self._workers)
            own = Scope.live([segment]) if narrow else flattened(view, Scope.live([segment]))
            selected.own_trees[narrow] = own
            return own
        if stored is None:
            stored = selected.masked_trees = masked_scope(view, masks)
        return stored

    def rows(self, narrow: bool) -> Iterator[Rows]:
        """Yield the selected points and their ids. The ignored axes are 0, or if it is `narrow`, left out."""
        for segment, masks in zip(self._view.segments, self.masks(), strict=True):
            for rows in segment.rows(masks, {}, SLAB_BYTES):
                if narrow:
                    yield rows._replace(points=without_ignored(self._view, rows.points))
                else:
                    rows.points[:, ignored_axes(self._view)] = 0
                    yield rows

    def nearest(self, metric: Metric, wanted: Wanted, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances and ids of the selected points that are nearest to some placed queries."""
        scope = self.scope(len(queries) * math.isqrt(wanted.k), narrow=True)
        if scope.segments and scope.segments[0].dim < queries.shape[1]:
            metric, queries = narrowed(self._view, metric, queries)
        return nearest.search(scope, metric, wanted, queries, self._workers)


def loose_segment(chunks: Iterable[Rows], dtype: str, tiny: bool, memory: int, workers: int) -> Segment:
    """Return a tree of some rows that belongs to no index."""
    with Spool(Budget(memory, workers, folder=None)) as spool:
        for rows in chunks:
            spool.add(rows)
        return Segment(Group.in_memory(draft_segment("selection", spool, dtype, tiny)), [])


def _shared_part(text: str) -> "Term | None":
    from kdstore.filter.parser import AllOf, conjuncts, names_in, parse

    terms = [term for term in conjuncts(parse(text)) if not any(name.is_own for name in names_in(term))]
    return AllOf(tuple(terms)) if terms else None


def _selected_by(text: str, view: View, part: "Term | None") -> _Selected:
    """Parse an expression. The last few are kept with what they selected, since callers repeat theirs."""
    recent: tuple[_Selected, ...] = view.cache.get("where", ())  # newest first; replaced whole, for other threads' sake
    is_part = part is not None
    if recent and recent[0].text == text and recent[0].is_part == is_part:
        return recent[0]
    selected = next((own for own in recent if own.text == text and own.is_part == is_part), None)
    if selected is None:
        from kdstore.filter.expressions import Expression

        selected = _Selected(text, Expression(text, lookup_in(view), part), is_part)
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
