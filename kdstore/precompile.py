"""`compile`, which does small examples of ordinary work, so that their kernels are in the cache when needed."""

import functools
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from kdstore.answers.aggregates import FOLDS
from kdstore.changes.calls import Callback
from kdstore.errors import InputError
from kdstore.index import Index, Path, build, open
from kdstore.kernels.toolchain import native
from kdstore.system import disk
from kdstore.tree.build.budget import Progress

POINTS = 70_000  # enough that the index has page checksums, and that a batch is put in order
BATCH = 5_000
CLASSES_OF_K = (1, 5, 12, 30)  # one from each range that has code of its own


class _Kind(NamedTuple):
    """What decides which code an index needs."""

    space: str
    names: tuple[str, ...]
    dtype: str = "float64"
    is_periodic: bool = False
    is_scaled: bool = False


_USUAL = (_Kind("flat", ("x", "y")), _Kind("flat", ("x", "y", "z")), _Kind("earth", ("lat", "lon")))


def compile(*indexes: Index | Path, progress: Callback = None) -> None:
    """Compile the ordinary kinds of work now, so that later processes with this cache and processor needn't wait.

    It covers the spaces of `indexes`, which are open ones or paths, or else flat 2-D, flat 3-D and earth.
    They are not changed. `progress` is called with a `Progress` before each step.
    """
    if progress is not None and not callable(progress):
        raise InputError(f"progress must be a function, not {type(progress).__name__}")
    kinds = list(dict.fromkeys(map(_kind_of, indexes))) or _USUAL
    native.require_cache()
    with disk.explained("make examples in the temporary folder"):
        folder = tempfile.TemporaryDirectory(prefix="kdstore-")
    with folder:
        for number, kind in enumerate(kinds):
            steps = list(_Example(kind, os.path.join(folder.name, f"{number}.h5")).steps())
            for done, step in enumerate(steps):
                if progress:
                    progress(Progress(f"{len(kind.names)}-D {kind.space}", done, len(steps)))
                step()


def _kind_of(index: Index | Path) -> _Kind:
    if not isinstance(index, Index):
        with open(index) as opened:
            return _kind_of(opened)
    facts = index.info()
    space = facts["space"]
    names = [f"c{axis}" for axis in range(index.dim)] if space == "flat" else facts["coords"]
    return _Kind(space, tuple(names), facts["dtype"], bool(facts["period"]), bool(facts["scale"]))


class _Example:
    """An index of one kind, and the work to do on it."""

    def __init__(self, kind: _Kind, path: str) -> None:
        self._kind, self._path = kind, path
        # Points near a line, so that searches are quick in any dimension.
        rng = np.random.default_rng(0)
        spread = rng.random((POINTS, 1)) * 50 + rng.random((POINTS, len(kind.names))) / 100
        self._points = spread.astype(np.float32).astype(float)

    def steps(self) -> Iterator[Callable[[], object]]:
        yield self._build
        for k in CLASSES_OF_K:
            yield functools.partial(self._nearest, k)
        yield from (self._ranges, self._columns, self._joins, self._answers, self._change)

    def _rows(self, rows: int | slice, shift: float = 0) -> dict[str, Any]:
        return dict(zip(self._kind.names, self._points[rows].T + shift, strict=True))

    def _values(self, count: int) -> dict[str, Any]:
        numbers = np.arange(count)
        return {"number": numbers, "size": numbers / 2, "label": np.array(["oak", "elm"])[numbers % 2]}

    def _build(self) -> None:
        kind = self._kind
        build(
            self._path,
            self._rows(slice(None)),
            coords=kind.names,
            values=self._values(POINTS),
            space=kind.space,
            dtype=kind.dtype,
            period=100 if kind.is_periodic else None,
            scale=[2] * len(kind.names) if kind.is_scaled else None,
        ).close()

    def _nearest(self, k: int) -> None:
        with open(self._path) as index:
            index.nearest(self._rows(0), k)
            index.nearest(self._rows(slice(BATCH)), k)
            index.self_nearest(k)

    def _ranges(self) -> None:
        with open(self._path) as index:
            for rows in (0, slice(BATCH)):
                points, high = self._rows(rows), self._rows(rows, shift=0.001)
                index.count_within(points, 0.001)
                index.count_in_box(points, high)
                for sort in (False, True):
                    index.within(points, 0.001, sort=sort)
                    index.in_box(points, high, sort=sort)
            for sort in (False, True):
                index.pairs(0.001, sort=sort)

    def _columns(self) -> None:
        with open(self._path) as index:
            for rows in (0, slice(BATCH)):
                found = index.nearest(self._rows(rows), 5, where="number > 9")
                _ = found.points, *(found[name] for name in index.columns)
                index.classify(self._rows(rows), "label")
                index.regress(self._rows(rows), "size")
            _ = index.get([0, 1]).points, index.bounds
            index.verify()

    def _joins(self) -> None:
        with open(self._path) as index:
            for rows in (slice(1), slice(BATCH)):
                points = self._rows(rows)
                index.nearest(points, max_distance=0.001, unique=True)
                for name in ("number", "size"):
                    self._join(index, points | {name: self._values(BATCH)[name][rows]}, where=f"{name} >= @{name}")
                if self._kind.space == "flat" and index.dim > 1:
                    axes = list(self._kind.names[: min(index.dim - 1, 2)])
                    self._join(index, {axis: points[axis] for axis in axes}, axes=axes)

    def _join(self, index: Index, queries: dict[str, Any], **options: Any) -> None:
        for k in CLASSES_OF_K:
            index.nearest(queries, k, **options)
        index.within(queries, 0.001, **options)
        index.count_within(queries, 0.001, **options)

    def _answers(self) -> None:
        neighbourhoods: list[dict[str, Any]] = [{"radius": 0.001}, *({"k": k} for k in CLASSES_OF_K)]
        with open(self._path) as index:
            for points in (self._rows(0), self._rows(slice(BATCH)), None):
                for near in neighbourhoods:
                    index.aggregate(points, "distance", "mean", **near)
                    if index.dim in (2, 3):
                        index.local_shape(points, **near)
            batch = self._rows(slice(BATCH))
            for points, near in itertools.product((self._rows(0), batch), neighbourhoods[:2]):
                for how in FOLDS:
                    index.aggregate(points, "size", how, **near)
                index.aggregate(points, "size", "mean", weights="distance", **near)
            for weights in (None, "size"):
                index.density(batch, 0.001, weights=weights)
                index.count_pairs([0, 0.0005, 0.001], weights=weights)
            spacing = float(np.median(index.nearest(batch, 3).distances[:, -1]))  # so that clusters have borders
            for min_points in (1, 3):
                index.cluster(spacing, min_points)
            index.thin(spacing)

    def _change(self) -> None:
        with open(self._path, "r+") as index:
            index.append(self._rows(slice(BATCH)), values=self._values(BATCH))
            index.delete([0, 1])
            index.delete(where="number == 2")
            index.update({"size": 1.0, "label": "ash"}, ids=[3, 4])
            index.cluster(0.001, store="cluster")
        self._nearest(1)
        self._ranges()
        with open(self._path, "r+") as index:
            index.rebalance()
