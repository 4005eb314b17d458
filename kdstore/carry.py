"""`carry`: which columns of the queries go into a table of results, and under what names."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from kdstore.common.labels import aligned, is_pandas
from kdstore.common.messages import show
from kdstore.common.names import unclashed
from kdstore.errors import InputError
from kdstore.io.tables import is_table

if TYPE_CHECKING:
    import pyarrow as pa


class QueryRows(Protocol):
    """The queries that a result answers."""

    labels: Any  # if they came from pandas

    def read(self, names: Sequence[str] | None) -> "pa.Table":
        """Return some of their columns, or all."""


def carried_names(carry: Any) -> list[str] | None:
    """Return the names in `carry`, or None for all."""
    names = [carry] if isinstance(carry, str) or not isinstance(carry, Iterable) else list(carry)
    if not all(isinstance(name, str) for name in names):
        raise InputError(f'carry must be names of the queries\' columns, "*" or a table, not {show(carry)}')
    return None if names == ["*"] else names


def carried_table(carry: Any, queries: QueryRows | None, least: int) -> "pa.Table":
    """Return the columns that `carry` names or holds, with a row for each query, of which there are `least` or more."""
    import pyarrow as pa

    if not is_table(carry):
        if queries is None:
            raise InputError("carry names columns, but the queries had none; give it a table with a row for each query")
        return queries.read(carried_names(carry))
    carry = aligned(carry, queries and queries.labels, "carry", "the queries")
    table = pa.Table.from_pandas(carry, preserve_index=False) if is_pandas(carry, "DataFrame") else pa.table(carry)
    if len(table) < least:
        raise InputError(f"carry has {len(table):,} rows, but needs one for each query")
    return table


def extended(table: "pa.Table", more: "pa.Table", prefix: str) -> "pa.Table":
    """Add the columns of `more`, each with `prefix`, which is repeated where a name would clash."""
    for name, column in zip(more.column_names, more.columns, strict=True):
        table = table.append_column(unclashed(prefix + name, table.column_names, prefix), column)
    return table
