"""What the files in tests/data were made from. They stand for users' stored work, so this must never change."""

import numpy as np
import pyarrow as pa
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


SURVEY_IDS, SURVEY_SYSTEM = [range(9000), range(9000, 9040)], "EPSG:32633"  # enough for page checksums


def survey(ids):
    """Return `labelled` without its names, in map coordinates, and with columns that are stored in compact forms."""
    table, ids = labelled(ids), np.asarray(ids)
    place = {"x": table["x"] + 500_000, "y": table["y"] + 5_000_000}
    return place | {"number": table["number"], "tile": np.array(["a", "b"])[ids % 2], "spare": np.zeros(len(ids), "u1")}


def update_survey(index):
    """Leave a patch, a column that is replaced whole, a new one, and a dropped one."""
    index.update({"tile": "patched"}, [5, 9001])
    index.update({"number": -np.delete(np.arange(9040), DELETES)})
    index.update({"height": 1.5}, where="id < 100")
    index.drop_columns("spare")


def updated_survey(ids):
    table, ids = survey(ids), np.asarray(ids)
    del table["spare"]
    tiles = np.where(np.isin(ids, [5, 9001]), "patched", table["tile"])
    return table | {"number": -ids, "tile": tiles, "height": pa.array(np.full(len(ids), 1.5), mask=ids >= 100)}
