"""One array in a .npy file, mapped."""

import numpy as np

from kdstore.io.formats.damage import damage_reported
from kdstore.io.formats.ndarray import array_part
from kdstore.io.model import OpenFile, Part

_PAST_THE_END = 8  # "not enough memory", which is what Windows says of a map that is longer than its file


def read(opened: OpenFile) -> Part:
    with damage_reported("pickle-free .npy"):
        try:
            array = np.lib.format.open_memmap(opened.path, mode="r")  # which refuses pickled objects
        except OSError as error:
            if getattr(error, "winerror", None) != _PAST_THE_END:
                raise
            raise ValueError("the file is shorter than its header says") from error
    return array_part(array, "NumPy array", opened.request)
