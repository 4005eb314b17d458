"""`skip_invalid`: marks the rows whose coordinates are missing or impossible, and reports how many there were."""

import warnings
from collections.abc import Callable, Iterator

import numpy as np

from kdstore.common.messages import counted
from kdstore.errors import SkippedRowsWarning
from kdstore.io import Chunk


def screened(chunks: Iterator[Chunk], is_valid: Callable[[np.ndarray], np.ndarray]) -> Iterator[Chunk]:
    skipped, first = 0, ""
    for chunk in chunks:
        if (valid := is_valid(chunk.points)).all():
            yield chunk
            continue
        invalid = np.logical_not(valid.all(axis=1))
        skipped, first = skipped + int(np.count_nonzero(invalid)), first or chunk.name_row(int(invalid.argmax()))
        yield chunk._replace(invalid=invalid)
    if skipped:
        message = f"skipped {counted(skipped, 'row')} with a missing or impossible coordinate, the first being {first}"
        warnings.warn(SkippedRowsWarning(message, skipped), stacklevel=2)
