"""`skip_invalid`: marks the rows whose coordinates are missing or impossible, and reports how many there were."""

import warnings
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from kdstore.common.messages import counted
from kdstore.errors import SkippedRowsWarning
from kdstore.io import Chunk


def screened(chunks: Iterable[Chunk], is_valid: Callable[[np.ndarray], np.ndarray]) -> Iterator[Chunk]:
    skipped, first = 0, ""
    for chunk in chunks:
        if (valid := is_valid(chunk.points)).all():
            yield chunk
            continue
        invalid = np.logical_not(valid.all(axis=1))
        skipped, first = skipped + int(np.count_nonzero(invalid)), first or chunk.name_row(int(invalid.argmax()))
        yield chunk._replace(invalid=invalid)
    report_skipped(skipped, first)


def report_skipped(count: int, first: str = "") -> None:
    if count:
        message = f"skipped {counted(count, 'row')} with a missing or impossible coordinate"
        warnings.warn(
            SkippedRowsWarning(f"{message}, the first being {first}" if first else message, count), stacklevel=3
        )
