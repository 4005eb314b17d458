"""Every error that kdstore raises. Each also derives from the built-in that a caller would catch."""

import importlib
from types import ModuleType
from typing import Any


class KDStoreError(Exception):
    """The base of all kdstore errors."""


class InputError(KDStoreError, ValueError):
    """Points, a file or an argument can't be used as given."""


class ArgumentError(InputError):
    """A plain argument is out of its range. The command line puts its own name for the argument before the `rule`."""

    def __init__(self, argument: str, rule: str) -> None:
        super().__init__(argument, rule)
        self.argument, self.rule = argument, rule

    def __str__(self) -> str:
        return f"{self.argument} {self.rule}"


class UnknownKeyError(KDStoreError, KeyError, ValueError):
    """An id or a column isn't in the index."""

    __str__ = Exception.__str__  # KeyError would print the message in quotes


class MissingFileError(KDStoreError, FileNotFoundError):
    """A file or a folder doesn't exist."""


class IndexExistsError(KDStoreError, FileExistsError):
    """The path is taken, and overwriting wasn't asked for."""


class StorageError(KDStoreError, OSError):
    """The operating system refused a read or a write: a full disk, say. `errno` tells which."""


class AccessError(StorageError, PermissionError):
    """The user may not read or write the file."""


class FormatError(KDStoreError, ValueError):
    """The file isn't an index that this release can use."""


class CorruptIndexError(FormatError):
    """The file is an index, but it is damaged."""


class IndexStateError(KDStoreError, ValueError):
    """The index is closed, read-only or inside a failed transaction."""


class StaleIndexError(KDStoreError, RuntimeError):
    """The path no longer holds the index, or the commit, that this object refers to."""


class IndexLockedError(KDStoreError, TimeoutError):
    """Another writer held the lock for longer than `timeout`."""


class ResultTooLargeError(KDStoreError, MemoryError, ValueError):
    """A collected result wouldn't fit in memory. Its streaming form would."""

    def __init__(self, shortfall: str, instead: str = "less at a time") -> None:
        super().__init__(shortfall, instead)
        self.shortfall, self._instead = shortfall, instead

    def __str__(self) -> str:
        return f"{self.shortfall}; use {self._instead}"


class MissingExtraError(KDStoreError, ImportError):
    """An optional dependency isn't installed."""


class RebalanceWarning(UserWarning):
    """A commit succeeded, but the automatic rebalance after it didn't."""


class SkippedRowsWarning(UserWarning):
    """`skip_invalid` passed over some rows. `count` tells how many."""

    def __init__(self, message: str, count: int = 0) -> None:
        super().__init__(message)
        self.count = count


def from_os_error(error: OSError, doing: str) -> KDStoreError:
    """Return `error` as one of ours. `doing` completes the sentence "could not ..."."""
    if isinstance(error, KDStoreError):
        return error
    kinds: dict[type[OSError], Any] = {
        FileNotFoundError: MissingFileError,
        FileExistsError: IndexExistsError,
        PermissionError: AccessError,
    }
    ours = kinds.get(type(error), StorageError)(f"could not {doing}: {error.strerror or error}")
    ours.errno = error.errno
    return ours


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"this needs {module}, which comes with the extra kdstore[{extra}]; "
            f'run pip install ".[{extra}]" in a checkout of kdstore'
        ) from error
