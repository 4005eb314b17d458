"""What the files in tests/data were made from. They stand for users' stored work, so this must never change."""

import numpy as np
from storage_checks import every_type, labelled

PERIOD = [16.0, np.inf]
DELETES = [0, 13, 70]


def on_earth(ids):
    """Return `labelled`, spread over the globe."""
    table = labelled(ids)
    return {"lat": table.pop("x") * 7.2 - 90, "lon": table.pop("y") * 13.7 - 180} | table


def wrapped(ids):
    """Return `labelled`, inside `PERIOD`."""
    table = labelled(ids)
    return table | {"x": table["x"] % PERIOD[0]}


# For each sample index: what makes its rows, the ids of each commit, and the options of its build.
INDEXES = {
    "flat": (every_type, [range(64), range(64, 97)], {}),
    "earth": (on_earth, [range(600), range(600, 660), range(660, 661)], {}),
    "periodic": (wrapped, [range(300), range(300, 330)], {"period": PERIOD, "dtype": "float32"}),
}
PICKLED_IDS = [range(300), range(300, 330)]  # of `labelled`, less `DELETES`
SHARDED_IDS = range(200)  # of `on_earth`


def training_set():
    """Return features, and a label for each row."""
    table = labelled(range(120))
    return np.column_stack([table["x"], table["y"]]), np.array(["oak", "ash", "elm"])[table["number"] % 3]
