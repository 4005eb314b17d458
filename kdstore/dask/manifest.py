"""A set of shards on disk.

    manifest.json                     which shards are the set; written last, and replaced atomically
    shard-<generation>-<number>.h5    ordinary indexes. Each build is a new generation
    runs-<generation>/                shuffled rows, only during a build
    .kdstore-building                 empty, and locked by the build that is under way

A shard holds its rows in ascending global order, so its own ids break ties as the global ones would.
"""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from kdstore import index, io
from kdstore.errors import CorruptIndexError, FormatError, MissingFileError, StaleIndexError
from kdstore.remote.address import Address
from kdstore.remote.protocols import ByteRange
from kdstore.remote.transport import Transport
from kdstore.space import space_of
from kdstore.space.meaning import meaning_in
from kdstore.store.manifest import Schema
from kdstore.system import disk, files

FORMAT, VERSION = "kdstore shards", 2
MANIFEST = "manifest.json"
LARGEST_MANIFEST = 1 << 30  # bytes
BUILDING = ".kdstore-building"
GLOBAL_ID = "kdstore_id"  # the column of a shard that holds each row's global id
_OURS = re.compile(r"\.?(?:shard|runs)-([0-9a-f]{32})(?:-\d+\.h5(\..+)?)?")


class Shard(NamedTuple):
    points: int
    revision: str
    box: list[list[float]] | None  # low and high corners in the tree's coordinates; None if it is empty


class ShardSet(NamedTuple):
    folder: str
    generation: str
    schema: Schema  # its columns leave out the coordinates and the global id
    shards: list[Shard]
    address: Address | None = None  # of the folder, if that is a URL

    def _file_name(self, number: int) -> str:
        return f"shard-{self.generation}-{number:05}.h5"

    def path(self, number: int) -> str:
        name = self._file_name(number)
        return self.address.child(name).name if self.address else os.path.join(self.folder, name)

    @property
    def runs_folder(self) -> str:
        return os.path.join(self.folder, f"runs-{self.generation}")

    @property
    def row_schema(self) -> pa.Schema:
        """What a shard is built from: the coordinates as they arrived, the columns, and the global id."""
        kinds = dict.fromkeys(space_of(self.schema).axes, "float64") | self.schema.columns | {GLOBAL_ID: "int64"}
        return pa.schema([(name, io.parse_type(kind)) for name, kind in kinds.items()])

    def index_rows(self, path: str | None, tables: Iterable[pa.Table], **options: Any) -> index.Index:
        """Build a shard from tables in `row_schema`."""
        space = space_of(self.schema)
        source = io.read(tables, coords=space.coords, space=space.name)
        return index.build(
            path,
            io.Source(source.layout, source, meaning=lambda: meaning_in(self.schema)),
            types=self.schema.columns,
            period=space.period if len(space.period) else None,
            scale=self.schema.scale,
            dtype=space.dtype,
            **options,
        )

    def empty_shard(self) -> index.Index:
        """Return a shard in memory with no rows: the core can check arguments on it without touching a file."""
        return self.index_rows(None, [self.row_schema.empty_table()])

    def open_shard(self, number: int) -> index.Index:
        """Open a shard, provided that it is still the one that the manifest listed."""
        try:
            if self.address:
                shard = index.open_address(self.address.child(self._file_name(number)))
            else:
                shard = index.open(self.path(number))
        except MissingFileError:
            with contextlib.suppress(MissingFileError):
                if read(self.address or self.folder).generation != self.generation:
                    raise StaleIndexError(f"the shards in {self.folder} have been rebuilt; open them again") from None
            raise
        if shard._view.state.revision != self.shards[number].revision:
            raise StaleIndexError(f"{shard.path} has changed since its manifest was written; build the set again")
        return shard

    def publish(self) -> None:
        """Make this the folder's set. The caller has sole use of the folder."""
        document = {
            "format": FORMAT,
            "version": VERSION,
            "generation": self.generation,
            "schema": self.schema._asdict(),
            "shards": [shard._asdict() for shard in self.shards],
        }
        with files.writing(os.path.join(self.folder, MANIFEST)) as file:
            file.write(json.dumps(document).encode())


def summarise(shard: index.Index) -> Shard:
    view = shard._view
    return Shard(view.live, view.state.revision, view.segments[0].bounds.tolist() if view.segments else None)


def _manifest_in(place: str | Address) -> tuple[str, bytes]:
    """Return the manifest's name and contents."""
    if isinstance(place, Address):
        address = place.child(MANIFEST)
        return address.name, Transport(address, index.TIMEOUT).fetch([ByteRange(0, LARGEST_MANIFEST)])[0].data
    path = os.path.join(place, MANIFEST)
    with disk.explained(f"read {path}, which a finished build writes"), open(path, "rb") as file:
        return path, file.read()


def read(place: str | Address) -> ShardSet:
    folder, address = (place.name, place) if isinstance(place, Address) else (place, None)
    path, data = _manifest_in(place)
    try:
        document = json.loads(data)
        if document["format"] != FORMAT or document["version"] > VERSION:
            raise FormatError(
                f"{path} is {document['format']!r} version {document['version']}, "
                f"but this kdstore reads {FORMAT!r} up to version {VERSION}; upgrade kdstore"
            )
        shards = [Shard(**shard) for shard in document["shards"]]
        found = ShardSet(folder, document["generation"], Schema(**document["schema"]), shards, address)
        width = space_of(found.schema).tree_dim
        has_boxes = all(np.array(shard.box, float).shape == ((2, width) if shard.points else ()) for shard in shards)
        if not (shards and has_boxes and _OURS.fullmatch(f"runs-{found.generation}")):
            raise ValueError("its list of shards makes no sense")
    except FormatError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise CorruptIndexError(f"{path} is damaged, or isn't a kdstore manifest: {error}") from None
    return found


def sweep(folder: str, keep: Callable[[str], bool]) -> None:
    """Remove all runs, and the shards of generations not to `keep`. What can't go now, a later build removes."""
    for entry in list(os.scandir(folder)):
        if not (ours := _OURS.fullmatch(entry.name)):
            continue
        if entry.is_dir():
            shutil.rmtree(entry, ignore_errors=True)
        elif ours[2] or not keep(ours[1]):  # a suffix marks what a killed writer left
            with contextlib.suppress(OSError):
                os.unlink(entry)
