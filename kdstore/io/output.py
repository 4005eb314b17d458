"""Tables out: to a file in the format of its extension, or to standard output."""

import gzip
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from kdstore.common.messages import show
from kdstore.errors import InputError
from kdstore.system import files
from kdstore.system.access import Access
from kdstore.system.limits import usable_cores
from kdstore.system.threads import in_order

_TEXT_FORMATS = (".csv", ".tsv", ".jsonl", ".ndjson")
_BATCH_ROWS, _BATCH_BYTES = 8192, 1 << 20  # rendered at a time: enough to repay a call, and in the cache
_MAX_THREADS = 8


def write(tables: Iterable[pa.Table], target: str | os.PathLike[str] | None, sources: Sequence[Access] = ()) -> None:
    """Write tables that share a schema. None or "-" is CSV on stdout. A file allows nobody more than `sources` do."""
    tables = iter(tables)
    if target is None or target == "-":
        _write_stdout(tables)
        return
    path = Path(target)
    compressed = path.suffix.lower() == ".gz"
    extension = (Path(path.stem) if compressed else path).suffix.lower()
    if extension not in _TEXT_FORMATS and (compressed or extension not in (".parquet", ".npz")):
        raise InputError(
            f"can't tell which format to write from the name {show(path.name)}; "
            "end it in .csv, .tsv or .jsonl (each also with .gz), .parquet or .npz"
        )
    with files.writing(path, sources) as file:
        if extension == ".parquet":
            from kdstore.io.formats.parquet import write_parquet

            write_parquet(tables, file)
        elif extension == ".npz":
            from kdstore.io.formats.npy import write_npz

            write_npz(tables, file, path.parent)
        elif compressed:
            with gzip.GzipFile(path.stem, "wb", compresslevel=4, fileobj=file, mtime=0) as packed:
                _write_text(tables, packed.write, extension)
        else:
            _write_text(tables, file.write, extension)


def _write_stdout(tables: Iterator[pa.Table]) -> None:
    stdout = sys.stdout
    stdout.flush()

    def emit(data: Any) -> None:
        if not hasattr(stdout, "buffer"):  # a notebook, or redirect_stdout
            stdout.write(bytes(data).decode())
            return
        rest = memoryview(data)
        while rest:  # with python -u the buffer is a raw file, which may take only some
            rest = rest[stdout.buffer.write(rest) :]

    _write_text(tables, emit, ".csv", terminal=stdout.isatty())
    stdout.flush()


def _write_text(
    tables: Iterator[pa.Table], emit: Callable[[Any], object], extension: str, terminal: bool = False
) -> None:
    from kdstore.io.text.render import csv_header, csv_rows, json_rows

    delimiter = {".csv": ",", ".tsv": "\t"}.get(extension)

    def render(batch: pa.RecordBatch) -> Any:
        return csv_rows(batch, delimiter, terminal) if delimiter else json_rows(batch)

    first = next(tables)
    if delimiter:
        emit(csv_header(first.column_names, delimiter, terminal))
    for table in itertools.chain([first], tables):
        step = max(min(_BATCH_ROWS, _BATCH_BYTES * len(table) // max(table.nbytes, 1)), 1)
        batches = (batch for batch in table.to_batches(max_chunksize=step) if batch.num_rows)
        # Formatting numbers is the slow part, and Arrow does it outside the GIL.
        for rendered in in_order(render, batches, min(usable_cores(), _MAX_THREADS)):
            emit(rendered)
