"""Memory for results."""

import numpy as np


def empty_arrays(shape: tuple[int, ...], *dtypes: type) -> list[np.ndarray]:
    """Return an array for each 8-byte type, all in one block.

    The C allocator keeps one freed block for the next call. Two it gives back to the system, and faulting
    their pages in again can cost as much as the search.
    """
    return [part.view(dtype) for part, dtype in zip(np.empty((len(dtypes), *shape)), dtypes, strict=True)]
