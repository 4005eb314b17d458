"""How good predictions are, added up a chunk at a time. Rows with no true value don't count."""

import numpy as np
import pyarrow as pa

from kdstore import InputError, io
from kdstore.common.arrow import null_mask, raw_values, to_numpy, whole
from kdstore.io.columns.conversion import forced_field
from kdstore.io.model import RowNamer


def _truth(column: pa.Table, kind: pa.DataType, name_row: RowNamer) -> pa.Array:
    """Return a file's one column as `kind`, so that the cell `2` equals the label 2."""
    schema = pa.schema([forced_field(column.column_names[0], kind)])
    return whole(io.conform(column, schema, name_row).column(0))


def _require_rows(rows: int) -> None:
    if not rows:
        raise InputError("there is nothing to score: no row has both a prediction and a value of its own")


class Accuracy:
    """The share of rows that got their own label. A row with no prediction is wrong."""

    name = "accuracy"

    def __init__(self, stored: pa.DataType) -> None:
        # The file may hold a class that the index has never seen, and that its narrow integers can't hold.
        self._kind = pa.int64() if pa.types.is_integer(stored) and stored != pa.uint64() else stored
        self.rows = self._right = 0

    def add(self, predicted: pa.Array, column: pa.Table, name_row: RowNamer) -> None:
        import pyarrow.compute as pc

        truth = _truth(column, self._kind, name_row)
        is_nan = np.isnan(raw_values(truth)) if pa.types.is_floating(truth.type) else False
        self.rows += int(np.count_nonzero(~(null_mask(truth) | is_nan)))
        self._right += pc.equal(truth, predicted.cast(self._kind)).true_count

    def value(self) -> float:
        _require_rows(self.rows)
        return self._right / self.rows


class RSquared:
    """The coefficient of determination, over the rows that have a prediction."""

    name = "R^2"

    def __init__(self) -> None:
        self.rows, self._mean, self._spread, self._error = 0, 0.0, 0.0, 0.0

    def add(self, predicted: pa.Array, column: pa.Table, name_row: RowNamer) -> None:
        truth, means = (np.ma.filled(to_numpy(a), np.nan) for a in (_truth(column, pa.float64(), name_row), predicted))
        counts = ~(np.isnan(truth) | np.isnan(means))
        truth, means = truth[counts], means[counts]
        if not len(truth):
            return
        # Chan's update. A plain sum of squares would cancel on values far from zero.
        shift, rows = truth.mean() - self._mean, self.rows + len(truth)
        self._spread += truth.var() * len(truth) + shift**2 * self.rows * len(truth) / rows
        self._mean += shift * (len(truth) / rows)
        self._error += np.square(truth - means).sum()
        self.rows = rows

    def value(self) -> float:
        _require_rows(self.rows)
        return 1 - self._error / self._spread if self._spread else float(self._error == 0)
