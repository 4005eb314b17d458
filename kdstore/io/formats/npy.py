"""One array in a .npy file, mapped."""

import numpy as np

from kdstore.io.formats.damage import damage_reported
from kdstore.io.formats.ndarray import array_part
from kdstore.io.model import OpenFile, Part


def read(opened: OpenFile) -> Part:
    with damage_reported("pickle-free .npy"):
        array = np.lib.format.open_memmap(opened.path, mode="r")  # which refuses pickled objects
    return array_part(array, "NumPy array", opened.request)
