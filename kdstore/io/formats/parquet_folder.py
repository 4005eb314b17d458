"""A folder of Parquet files as one table, as Spark, Dask, DuckDB and pyarrow write them."""

import contextlib
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from urllib.parse import unquote

from kdstore.common.messages import listing, show
from kdstore.errors import InputError
from kdstore.io.formats.parquet import file_part
from kdstore.io.model import RawChunk, ReadRequest, TablePart
from kdstore.io.systems import common_system

_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_LOGS = re.compile(r"_delta_log|\.hoodie|.*\.metadata\.json")  # of Delta Lake, Hudi and Iceberg


def read_folder(folder: str, request: ReadRequest) -> TablePart:
    parts = {}
    for name in files_in(folder):
        with _naming(name):
            parts[name] = file_part(os.path.join(folder, name), request, _partition_keys(name))
    if not parts:
        raise InputError("it is a folder with no Parquet files; for other formats, name the files")
    # An empty file may lack the metadata or the columns of the others.
    filled = {name: part for name, part in parts.items() if part.rows} or dict([next(iter(parts.items()))])
    first_name, first = next(iter(filled.items()))
    crs = None
    for name, part in filled.items():
        with _naming(name):
            crs = common_system(crs, part.crs)
            if odd := sorted(set(part.names) ^ set(first.names)):
                raise InputError(f"only one of it and {show(first_name)} has {listing(odd)}; give all the same columns")
            if _declarations(part) != _declarations(first):
                raise InputError(f"its coordinates or units differ from those of {show(first_name)}; name the files")

    def batches(coordinates: Sequence[str], others: Sequence[str]) -> Iterator[RawChunk]:
        for name, part in filled.items():
            with _naming(name):
                yield from (batch._replace(member=name) for batch in part.batches(coordinates, others))

    rows = sum(part.rows or 0 for part in filled.values())
    return first._replace(batches=batches, rows=rows, note=f"a folder of Parquet, {rows:,} rows", crs=crs)


def _declarations(part: TablePart) -> tuple[object, ...]:
    return part.declared, dict(part.units), part.period, part.scale


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.args = (f"{name}: {error}",)
        raise


def files_in(folder: str, inner: str = "") -> Iterator[str]:
    """Yield the Parquet files under `inner`, by their paths from `folder`. part.2 comes before part.10."""
    for name in sorted(os.listdir(os.path.join(folder, inner)), key=_natural):
        if _LOGS.fullmatch(name):
            raise InputError(
                f"{show(name)} shows that this table keeps a log, so its files may hold deleted rows; "
                "read it with its own library, and pass the Arrow stream"
            )
        path = os.path.join(folder, inner, name)
        if name.startswith(".") or (name.startswith("_") and "=" not in name):
            continue
        if os.path.isdir(path):
            yield from files_in(folder, posixpath.join(inner, name))
        elif name.lower().endswith(("parquet", ".pq", ".parq")) or _starts_as_parquet(path):
            yield posixpath.join(inner, name)


def _starts_as_parquet(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(4) == b"PAR1"


def _natural(name: str) -> tuple[list[int | str], str]:
    return [int(piece) if piece.isdecimal() else piece for piece in re.split(r"(\d+)", name)], name


def _partition_keys(name: str) -> dict[str, str | None]:
    """Return the columns that folders such as year=2024 stand for."""
    pairs = [folder.split("=", 1) for folder in name.split("/")[:-1] if "=" in folder]
    return {unquote(key): None if value == _NO_VALUE else unquote(value) for key, value in pairs}
