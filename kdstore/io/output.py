"""Tables out: the choice of format, and a file that appears whole or not at all."""

import gzip
import itertools
import os
import secrets
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from kdstore.common.messages import show
from kdstore.errors import InputError, from_os_error

_TEXT_FORMATS = (".csv", ".tsv", ".jsonl", ".ndjson")
_ROW_GROUP_BYTES = 32 << 20
_BATCH_ROWS = 8192
_MAX_THREADS = 8


def write(tables: Iterable[pa.Table], target: str | os.PathLike[str] | None) -> int:
    """Write tables that share a schema, and return the number of rows. None or "-" is CSV on stdout."""
    rows = 0

    def counted() -> Iterator[pa.Table]:
        nonlocal rows
        for table in tables:
            rows += table.num_rows
            yield table

    if target is None or target == "-":
        _write_stdout(counted())
        return rows
    path = Path(target)
    compressed = path.suffix.lower() == ".gz"
    extension = (Path(path.stem) if compressed else path).suffix.lower()
    if extension not in _TEXT_FORMATS and (compressed or extension not in (".parquet", ".npz")):
        raise InputError(
            f"can't tell which format to write from the name {show(path.name)}; "
            "end it in .csv, .tsv or .jsonl (each also with .gz), .parquet or .npz"
        )
    try:
        with _replacing(path) as file:
            if extension == ".parquet":
                _write_parquet(counted(), file)
            elif extension == ".npz":
                from kdstore.io.formats.npy import write_npz

                write_npz(counted(), file, path.parent)
            elif compressed:
                with gzip.GzipFile(path.stem, "wb", compresslevel=4, fileobj=file, mtime=0) as packed:
                    _write_text(counted(), packed.write, extension)
            else:
                _write_text(counted(), file.write, extension)
    except BrokenPipeError:
        raise
    except OSError as error:
        ours = from_os_error(error, f"write {path}")
        if ours is error:
            raise
        raise ours from error
    return rows


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    path = Path(os.path.realpath(path))
    if path.exists() and not path.is_file():  # a named pipe is written to, and a folder fails at once
        with path.open("wb") as file:
            yield file
        return
    draft = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("xb") as file:
            if path.exists():
                draft.chmod(path.stat().st_mode & 0o777)
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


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

    # Formatting numbers is the slow part, and Arrow does it outside the GIL.
    threads = min(pa.cpu_count(), _MAX_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        for number, table in enumerate(tables):
            if delimiter and number == 0:
                emit(csv_header(table.column_names, delimiter, terminal))
            batches = [batch for batch in table.to_batches(max_chunksize=_BATCH_ROWS) if batch.num_rows]
            for start in range(0, len(batches), 4 * threads):
                for rendered in pool.map(render, batches[start : start + 4 * threads]):
                    emit(rendered)


def _write_parquet(tables: Iterator[pa.Table], file: IO[bytes]) -> None:
    import pyarrow.parquet as pq

    first = next(tables)
    # Measured floats rarely repeat, and trying a dictionary on them is most of the time to write them.
    repeating = [field.name for field in first.schema if not pa.types.is_floating(field.type)]
    with pq.ParquetWriter(file, first.schema, use_dictionary=repeating) as writer:
        group, size = [], 0
        for table in itertools.chain([first], tables):
            group.append(table)
            size += table.nbytes
            if size >= _ROW_GROUP_BYTES:
                writer.write_table(pa.concat_tables(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.concat_tables(group))
