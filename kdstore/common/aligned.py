"""Arrays that start on a cache line, so that no vector straddles two."""

import numpy as np

CACHE_LINE = 64  # bytes


def aligned_empty(length: int, dtype: type = np.uint8) -> np.ndarray:
    size = length * np.dtype(dtype).itemsize
    room = np.empty(size + CACHE_LINE, np.uint8)
    return room[-room.ctypes.data % CACHE_LINE :][:size].view(dtype)
