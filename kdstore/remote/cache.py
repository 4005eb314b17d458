"""Keeps checked pieces of remote files between processes, in one SQLite database.

SQLite lets processes take turns, and undoes what a killed one left half done. Nothing maps the database, so a piece can
be dropped at any time. A piece is known by its commit and its offset, so no URL is stored. Trouble with the cache is
logged, and costs only requests.
"""

import contextlib
import logging
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping

from xxhash import xxh3_64_digest

from kdstore.remote.address import Caching
from kdstore.system import access, disk
from kdstore.system.files import Place

FILE_NAME = "kdstore-cache-1.sqlite"
PATIENCE = 10.0  # seconds to wait for another process
DATABASE_PAGE = 32768
ROOM_PER_BYTE = 1.25  # more than the database takes for each byte of a piece, with its index and unfilled pages
ROW_BYTES = 128
_SCHEMA = f"""
    PRAGMA page_size = {DATABASE_PAGE};
    PRAGMA auto_vacuum = FULL;
    CREATE TABLE IF NOT EXISTS pieces (owner BLOB, start INTEGER, checksum BLOB, data BLOB, UNIQUE (owner, start));
"""
_log = logging.getLogger("kdstore.remote")


def _create_privately(path: str) -> None:
    if not os.path.exists(path):
        with Place(path) as place, contextlib.suppress(FileExistsError):
            os.close(access.create(place.descriptor, place.name, None, [access.PRIVATE]))


class Cache:
    """The pieces of the commit `owner`."""

    def __init__(self, caching: Caching, owner: bytes) -> None:
        self._path, self._size, self._owner = os.path.join(caching.folder, FILE_NAME), caching.size, owner
        with disk.explained(f"use {caching.folder} as a cache"):
            os.makedirs(caching.folder, exist_ok=True)

    @contextlib.contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            _log.warning(f"passing over the cache {self._path}: {error}")
            if type(error) is sqlite3.DatabaseError:  # it is damaged, rather than busy or full
                with contextlib.suppress(OSError):
                    os.unlink(self._path)

    @contextlib.contextmanager
    def _connected(self, begin: str) -> Iterator[sqlite3.Connection]:
        """Run a transaction. A connection that was kept could cross a fork."""
        _create_privately(self._path)
        with contextlib.closing(sqlite3.connect(self._path, timeout=PATIENCE, isolation_level=None)) as database:
            if not database.execute("SELECT 1 FROM sqlite_master").fetchall():
                database.executescript(_SCHEMA)
            # On Windows, a journal that SQLite made would be as open as its folder. So it keeps using ours.
            _create_privately(f"{self._path}-journal")
            database.execute("PRAGMA journal_mode = TRUNCATE")
            database.execute("PRAGMA synchronous = OFF")  # what a power cut spoils fails its checksum
            database.execute(begin)
            yield database
            database.execute("COMMIT")

    def _checksum(self, start: int, data: bytes | memoryview) -> bytes:
        return xxh3_64_digest(self._owner + xxh3_64_digest(data), seed=start)

    def get(self, starts: Iterable[int]) -> dict[int, bytes]:
        found, select = {}, "SELECT checksum, data FROM pieces WHERE owner = ? AND start = ?"
        with self._reported(), self._connected("BEGIN") as database:
            for start in starts:
                row = database.execute(select, (self._owner, start)).fetchone()
                if row and isinstance(row[1], bytes) and row[0] == self._checksum(start, row[1]):
                    found[start] = row[1]
        return found

    def put(self, pieces: Mapping[int, memoryview]) -> None:
        """Add as many pieces as fit, in place of the oldest."""
        rows, needed = [], 4.0 * DATABASE_PAGE
        for start, data in pieces.items():
            if needed + (room := ROOM_PER_BYTE * len(data) + ROW_BYTES) <= self._size:
                rows.append((self._owner, start, self._checksum(start, data), data))
                needed += room
        with self._reported(), self._connected("BEGIN IMMEDIATE") as database:
            self._shrink(database, self._size - needed)
            database.executemany("INSERT OR REPLACE INTO pieces VALUES (?, ?, ?, ?)", rows)
            self._shrink(database, self._size)

    def forget(self) -> None:
        with self._reported(), self._connected("BEGIN IMMEDIATE") as database:
            database.execute("DELETE FROM pieces WHERE owner = ?", (self._owner,))

    @staticmethod
    def _shrink(database: sqlite3.Connection, size: float) -> None:
        used = f"SELECT (page_count - freelist_count) * {DATABASE_PAGE} FROM pragma_page_count, pragma_freelist_count"
        drop = "DELETE FROM pieces WHERE rowid IN (SELECT rowid FROM pieces ORDER BY rowid LIMIT 16)"
        while database.execute(used).fetchone()[0] > size and database.execute(drop).rowcount:
            pass
