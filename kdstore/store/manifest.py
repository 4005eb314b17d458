"""The manifest: a JSON document that says what one commit holds."""

import json
from typing import Any, NamedTuple

from kdstore.errors import FormatError
from kdstore.kernels.arguments import LEAF_SIZE

FORMAT_VERSION = 1
MANIFEST = "manifest"


class Schema(NamedTuple):
    """What never changes after a build."""

    space: str
    dim: int  # as the user counts: 2 on earth and sky
    coords: list[str] | None  # None if the points came as a bare array
    period: list[float | None] | None  # None for an open axis
    dtype: str
    columns: dict[str, str]  # name to type. On earth and sky, the first two hold the coordinates
    dropped: list[str]  # columns that `keep` left out, and that appends ignore


class State(NamedTuple):
    """Everything in the manifest but the groups."""

    uuid: str  # the same for the life of the index
    commit: int
    revision: str  # new whenever the live points change; a rebalance keeps it
    next_id: int
    schema: Schema

    @property
    def segment_name(self) -> str:
        """The name for a segment that this commit adds."""
        return f"segment_{self.commit}"


class Entry(NamedTuple):
    """A group as the manifest lists it."""

    facts: dict[str, Any]
    arrays: dict[str, list[Any]]  # name to [dtype, shape, offset in the file]


def encode(state: State, groups: dict[str, Entry]) -> bytes:
    document = {
        "format": "kdstore",
        "version": FORMAT_VERSION,
        "requires": [],
        "leaf_size": LEAF_SIZE,
        **state._asdict(),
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
    if document["requires"] or document["leaf_size"] != LEAF_SIZE:
        needs = ", ".join(document["requires"]) or f"leaves of {document['leaf_size']} points"
        raise FormatError(f"{path} needs features that this kdstore lacks ({needs}); upgrade kdstore")
    document["schema"] = Schema(*(document["schema"][field] for field in Schema._fields))
    groups = {name: Entry(entry["facts"], entry["arrays"]) for name, entry in document["groups"].items()}
    return State(*(document[field] for field in State._fields)), groups
