"""Tables out: to a file in the format of its extension, or to standard output."""

import gzip
import importlib
import itertools
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from kdstore.common.messages import listing, show
from kdstore.errors import InputError
from kdstore.io.layout import AXES, usual_axis
from kdstore.io.model import MARKS, About, Layout, OutputFile
from kdstore.system import files
from kdstore.system.access import Access
from kdstore.system.limits import usable_cores
from kdstore.system.threads import in_order

_note = logging.getLogger("kdstore.files").info
_BATCH_ROWS, _BATCH_BYTES = 8192, 1 << 20  # rendered at a time: enough to repay a call, and in the cache
_MAX_THREADS = 8


class OutputFormat(NamedTuple):
    extensions: tuple[str, ...]
    writer: str | None  # the module of `formats/` with its `write(tables, output)`; None for text
    needs_points: bool = False  # so the coordinates are written, whichever columns are asked for
    has_ids: bool = True  # whether an export leads with them
    marks: Sequence[str] = ()  # columns that are written too, since the file would otherwise say that they are false


_TEXT = OutputFormat((".csv", ".tsv", ".jsonl", ".ndjson"), None)
_FORMATS = (
    _TEXT,
    OutputFormat((".parquet",), "parquet"),
    OutputFormat((".geoparquet",), "parquet", needs_points=True),
    OutputFormat((".gpkg",), "geopackage", needs_points=True),
    OutputFormat((".npz",), "npz"),
    OutputFormat((".las", ".laz"), "las_writer", needs_points=True, has_ids=False, marks=MARKS),
    OutputFormat((".fits", ".fit"), "fits"),
)


def output_format(target: str | os.PathLike[str] | None) -> OutputFormat:
    if target is None or target == "-":
        return _TEXT
    extension, compressed = _extension(Path(target))
    for some in [_TEXT] if compressed else _FORMATS:
        if extension in some.extensions:
            return some
    others = ", ".join(extension for some in _FORMATS[1:] for extension in some.extensions)
    raise InputError(
        f"can't tell which format to write from the name {show(Path(target).name)}; "
        f"end it in .csv, .tsv or .jsonl (each also with .gz), {others}"
    )


def _extension(path: Path) -> tuple[str, bool]:
    """Return the extension of the contents, and whether they are to be compressed."""
    compressed = path.suffix.lower() == ".gz"
    return (Path(path.stem) if compressed else path).suffix.lower(), compressed


def columns_for(target: str | None, names: Sequence[str], axes: Sequence[str], stored: Sequence[str]) -> list[str]:
    """Return the columns to write, given those that were asked for."""
    chosen = output_format(target)
    marks = [name for name in chosen.marks if name in stored]
    return list(dict.fromkeys([*axes, *names, *marks] if chosen.needs_points else names))


def write(
    tables: Iterable[pa.Table],
    target: str | os.PathLike[str] | None,
    sources: Sequence[Access] = (),
    about: About | None = None,
) -> None:
    """Write tables that share a schema. None or "-" is CSV on stdout. A file allows nobody more than `sources` do."""
    tables, chosen = iter(tables), output_format(target)
    if target is None or target == "-":
        _write_stdout(tables)
        return
    path = Path(target)
    extension, compressed = _extension(path)
    with files.writing(path, sources) as file:
        first = next(tables)
        has_points = about is not None and set(about.layout.names or ()) <= set(first.column_names)
        if chosen.needs_points and not has_points:
            raise InputError(
                f"a {extension} file holds points, but these rows have no coordinates; write .csv or .parquet"
            )
        tables = itertools.chain([first], tables)
        if chosen.writer:
            output = OutputFile(path, file, first.schema, about, has_points)
            importlib.import_module(f"kdstore.io.formats.{chosen.writer}").write(tables, output)
        elif compressed:
            with gzip.GzipFile(path.stem, "wb", compresslevel=4, fileobj=file, mtime=0) as packed:
                _write_text(tables, packed.write, extension)
        else:
            _write_text(tables, file.write, extension)
    if about and has_points and extension in (".csv", ".tsv"):
        _note_lost_space(path, about.layout)


def _note_lost_space(path: Path, layout: Layout) -> None:
    """Text has only names to tell its space by, and these may say that it is flat."""
    if layout.space != "flat" and {"x", "y"} == set(map(usual_axis, names := layout.names or ())):
        coords = ",".join(f"{axis}={name}" for axis, name in zip(AXES[layout.space], names, strict=True))
        _note(f"{path}: text can't say that {listing(names)} are angles; to read it back, pass coords {show(coords)}")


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
