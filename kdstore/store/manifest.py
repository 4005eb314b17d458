"""The manifest: a JSON document that says what one commit holds.

Pickled indexes hold these tuples, so they keep their names, and a new field comes last and has a default.
"""

import json
import math
import uuid
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from kdstore.errors import FormatError
from kdstore.kernels.arguments import LEAF_SIZE

FORMAT_VERSION = 2
MANIFEST = "manifest"
FEATURES: frozenset[str] = frozenset({"scale"})  # that a manifest may list under "requires"


class Schema(NamedTuple):
    """What the points and their columns mean."""

    space: str
    dim: int  # as the user counts: 2 on earth and sky
    coords: list[str] | None  # None if the points came as a bare array
    period: list[float | None] | None  # None for an open axis
    dtype: str
    columns: dict[str, str]  # name to type. On earth and sky, the first two hold the coordinates
    dropped: list[str]  # columns that were left out or dropped, and that appends ignore
    retired: Sequence[int] = ()  # the numbers of dropped columns, which are never used again
    optional: Sequence[str] = ()  # columns that an append may lack
    source_column: str | None = None  # the column that holds each row's file name
    crs: dict[str, Any] | None = None  # the reference system: its WKT, its name and its units
    scale: list[float] | None = None  # a factor for each axis, applied when distances are measured
    header: dict[str, Any] | None = None  # by format, what the input's header declared
    units: list[str | None] | None = None  # of each coordinate, in flat space
    column_units: dict[str, str] | None = None

    @property
    def numbers(self) -> dict[str, int]:
        """Each column's number, which names its arrays."""
        unused = (number for number in range(len(self.columns) + len(self.retired)) if number not in self.retired)
        return dict(zip(self.columns, unused, strict=True))

    def with_columns(self, added: dict[str, str]) -> Schema:
        dropped = [name for name in self.dropped if name not in added]
        return self._replace(columns=self.columns | added, optional=[*self.optional, *added], dropped=dropped)

    def without_columns(self, names: Collection[str]) -> Schema:
        numbers = self.numbers
        return self._replace(
            columns={name: kind for name, kind in self.columns.items() if name not in names},
            dropped=[*self.dropped, *names],
            retired=sorted([*self.retired, *(numbers[name] for name in names)]),
            optional=[name for name in self.optional if name not in names],
            column_units={name: unit for name, unit in (self.column_units or {}).items() if name not in names} or None,
            source_column=None if self.source_column in names else self.source_column,
        )


class State(NamedTuple):
    """Everything in the manifest but the groups."""

    uuid: str  # the same for the life of the index
    commit: int
    revision: str  # new whenever the live rows change; a rebalance keeps it
    next_id: int
    schema: Schema
    version: int = 1  # of the format

    @classmethod
    def first(cls, next_id: int, schema: Schema) -> State:
        return cls(uuid.uuid4().hex, 0, uuid.uuid4().hex, next_id, schema, FORMAT_VERSION)

    def next_commit(self) -> State:
        return self._replace(commit=self.commit + 1, version=FORMAT_VERSION)

    def next_revision(self) -> State:
        return self.next_commit()._replace(revision=uuid.uuid4().hex)


class Shape(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return np.dtype(self.dtype).itemsize * math.prod(self.shape)

    def blocks(self, size: int) -> int:
        return -(-self.nbytes // size)

    def place(self, offset: int) -> list[Any]:
        """Return the manifest's description of such an array at `offset` in the file."""
        return [self.dtype, list(self.shape), offset]


class Entry(NamedTuple):
    """A group as the manifest lists it."""

    facts: dict[str, Any]
    arrays: dict[str, list[Any]]  # name to [dtype, shape, offset in the file]

    def shape(self, name: str) -> Shape:
        dtype, shape, _ = self.arrays[name]
        return Shape(dtype, tuple(shape))

    def offset(self, name: str) -> int:
        return self.arrays[name][2]


def encode(state: State, groups: dict[str, Entry]) -> bytes:
    document = {
        "format": "kdstore",
        **state._asdict(),
        "version": FORMAT_VERSION,
        "requires": ["scale"] if state.schema.scale else [],  # a reader that ignored it would give wrong distances
        "leaf_size": LEAF_SIZE,
        "schema": state.schema._asdict(),
        "groups": {name: entry._asdict() for name, entry in groups.items()},
    }
    return json.dumps(document, separators=(",", ":")).encode()


def decode(data: bytes, path: str) -> tuple[State, dict[str, Entry]]:
    document = json.loads(data)
    if document["version"] > FORMAT_VERSION:
        raise FormatError(
            f"{path} uses format {document['version']}, but this kdstore reads up to {FORMAT_VERSION}; upgrade kdstore"
        )
    unknown = [feature for feature in document["requires"] if feature not in FEATURES]
    if unknown or document["leaf_size"] != LEAF_SIZE:
        needs = ", ".join(unknown) or f"leaves of {document['leaf_size']} points"
        raise FormatError(f"{path} needs features that this kdstore lacks ({needs}); upgrade kdstore")
    document["schema"] = Schema(**{key: value for key, value in document["schema"].items() if key in Schema._fields})
    groups = {name: Entry(entry["facts"], entry["arrays"]) for name, entry in document["groups"].items()}
    return State(*(document[field] for field in State._fields)), groups
