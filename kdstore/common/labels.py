"""The one rule for pandas objects: their rows are matched by label or refused, and never taken by position.

Nothing here imports pandas. If nobody else has, no value can be one of its objects.
"""

import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from kdstore.common.messages import show
from kdstore.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

type Labels = pd.Index
_NEVER_PANDAS = frozenset([np.ndarray, dict, list, tuple, float, int, str, type(None)])


def is_pandas(value: object, *kinds: str) -> bool:
    """Tell whether `value` is of one of the classes of pandas that `kinds` names."""
    pandas = sys.modules.get("pandas")
    if pandas is None or type(value) in _NEVER_PANDAS:
        return False
    return any(isinstance(value, getattr(pandas, kind, ())) for kind in kinds)


def labels_of(value: Any) -> "Labels | None":
    """Return the row labels of a Series or a DataFrame, and None for anything else."""
    return value.index if is_pandas(value, "Series", "DataFrame") else None


def are_positions(labels: Labels, start: int = 0) -> bool:
    """Tell whether the labels count up from `start`, so that going by label and by position are the same."""
    if is_pandas(labels, "RangeIndex"):
        return range(labels.start, labels.stop, labels.step) == range(start, start + len(labels))
    is_whole = labels.inferred_type == "integer" and not labels.hasnans
    return not len(labels) or (is_whole and np.array_equal(labels, np.arange(start, start + len(labels))))


def aligned[Value](value: Value, labels: "Labels | None", what: str, to: str = "the points") -> Value:
    """Return `value` with its rows in the order of `labels`. What has no labels of its own is returned as it is.

    `labels` is None if the other side has none. Errors call the two sides `what` and, in the plural, `to`.
    """
    own = labels_of(value)
    if own is None:
        return value
    if labels is None:
        if are_positions(own):
            return value
        raise InputError(
            f"{what} has the pandas labels {_some(own)}, but {to} have none to match them with; pass its "
            f".to_numpy() if its rows are in the order of {to}, or its .sort_index() if its labels count them from 0"
        )
    if own.equals(labels):
        return value
    if len(own) == len(labels) and own.nlevels == labels.nlevels and own.is_unique and labels.is_unique:
        order = own.get_indexer_for(labels)
        if len(order) == len(own) and (order >= 0).all():
            return value.take(order)  # type: ignore[attr-defined]
    raise InputError(
        f"{what} has the pandas labels {_some(own)}, which don't pair off with those of {to}, {_some(labels)}; "
        "select the same rows of both, or pass its .to_numpy() to match them by position"
    )


def _some(labels: Labels) -> str:
    first = ", ".join(map(show, labels[:3]))
    return f"[{first}, ... {len(labels):,} in all]" if len(labels) > 3 else f"[{first}]"
