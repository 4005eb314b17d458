"""Writes points as LAS or LAZ."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import IO, Any

import numpy as np
import pyarrow as pa

from kdstore.common.arrow import from_numpy, null_mask, raw_values, whole
from kdstore.common.messages import show
from kdstore.common.names import find
from kdstore.errors import InputError, import_extra
from kdstore.io.formats.las_fields import Field, check_types, coordinate_field, fields_for
from kdstore.io.formats.las_grids import GridSurvey
from kdstore.io.formats.las_header import declare_no_data, new_header
from kdstore.io.formats.las_library import load_laspy
from kdstore.io.las_facts import Facts
from kdstore.io.layout import plane_axes
from kdstore.io.model import About, OutputFile
from kdstore.system import host

_note = logging.getLogger("kdstore.files").info
_DEGREE_DECIMALS, _LENGTH_DECIMALS = 7, 3  # the least that a new grid has: about a centimetre, and a millimetre
_BLOCK_ROWS = 16384  # records are filled a field at a time, so in blocks that stay in the cache


def write(tables: Iterable[pa.Table], output: OutputFile) -> None:
    assert output.about is not None
    about, compress = output.about, output.path.suffix.lower() == ".laz"
    laspy, backend = load_laspy()
    if compress:
        import_extra("lazrs", "las")
    names = [name for name in output.schema.names if name != about.source_column]
    check_types(output.schema, names)
    facts, axes = about.meaning.header.get("las") or _new_facts(names), _axes(about, names)
    others = [name for name in names if name not in axes]
    fields = fields_for(output.schema, others, laspy.PointFormat(facts["point_format"]), facts["by_column"])
    if about.source_column in output.schema.names:
        _note(f"{output.path}: the source column {show(about.source_column)} is left out, since LAS holds no text")
    if len(axes) == 2:
        _note(f"{output.path}: there is no column z, so every height is 0")

    with ExitStack() as stack:
        tables, grids = _found(tables, axes[0], output), facts["grids"]
        if None in grids:
            spool = stack.enter_context(host.temporary_file(output.path.parent))
            chosen, tables = _surveyed(tables, axes, about.layout.space == "earth", spool, output.schema)
            grids = [own or new for own, new in zip(grids, chosen, strict=True)]
        for axis, column in enumerate(axes):
            fields.append(coordinate_field(column, "xyz"[axis], grids[axis], is_own_grid=bool(facts["grids"][axis])))
        grids = grids if len(axes) == 3 else [*grids[:2], [grids[2][0], 0.0]]
        header = new_header(facts, about, grids, fields)
        writer = laspy.LasWriter(output.file, header, compress, backend, closefd=False)
        batches = (_records(laspy, table, header.point_format, fields) for table in tables)
        for records in _of_one_channel(batches) if compress and header.point_format.id >= 9 else batches:
            writer.write_points(records)
        declare_no_data(writer.header, fields)
        writer.close()


def _new_facts(names: Sequence[str]) -> Facts:
    """Return the facts for points that didn't come from LAS."""
    has_colour = all(find(name, names) for name in ("red", "green", "blue"))
    return {
        "version": "1.4",
        "point_format": 6 if not has_colour else 8 if find("nir", names) else 7,
        "global_encoding": 0,
        "grids": [None] * 3,
        "extents": [None] * 3,
        "records": [],
        "identity": {},
        "by_column": {},
    }


def _axes(about: About, names: Sequence[str]) -> list[str]:
    """Return the columns that become x, y and, if there is one, z."""
    layout, is_from_las = about.layout, "las" in about.meaning.header
    if layout.space == "sky" or layout.dim < 2:
        kind = "on the sky" if layout.space == "sky" else "1-D"
        raise InputError(f"LAS holds points with an x and a y, but these are {kind}; write .parquet")
    axes = [(layout.names or ())[axis] for axis in plane_axes(layout)]
    if is_from_las and {"x", "y"} <= set(names):
        axes = ["x", "y"]  # whichever fields were indexed
    height = find("z", [name for name in names if name not in axes])
    return [*axes, height] if height and len(axes) == 2 else axes


def _found(tables: Iterable[pa.Table], axis: str, output: OutputFile) -> Iterator[pa.Table]:
    """Leave out the rows of queries that found nothing, which are no points."""
    empty = 0
    for table in tables:
        empty += table[axis].null_count
        yield table.filter(from_numpy(~null_mask(whole(table[axis])))) if table[axis].null_count else table
    if empty:
        _note(f"{output.path}: {empty:,} of the rows are left out, since their queries found nothing")


def _surveyed(
    tables: Iterable[pa.Table], axes: Sequence[str], on_earth: bool, spool: IO[bytes], schema: pa.Schema
) -> tuple[list[list[float]], Iterator[pa.Table]]:
    """Return a grid for x, y and z, and the tables again. They wait in `spool`, since the last may decide it."""
    surveys = [GridSurvey(2, _DEGREE_DECIMALS), GridSurvey(1, _LENGTH_DECIMALS)]
    surveys = surveys if on_earth else [GridSurvey(3, _LENGTH_DECIMALS)]
    places = [(surveys[0], 0), (surveys[0], 1), (surveys[-1], 0 if on_earth else 2)]
    with pa.ipc.new_stream(spool, schema) as stream:
        for table in tables:
            stream.write_table(table)
            for (survey, axis), name in zip(places, axes, strict=False):
                survey.see(axis, raw_values(whole(table[name])).astype(np.float64, copy=False))
    spool.seek(0)
    again = (pa.Table.from_batches([batch]) for batch in pa.ipc.open_stream(spool))
    return [grid for survey in surveys for grid in survey.grids()], again


def _of_one_channel(batches: Iterable[Any]) -> Iterator[Any]:
    """In point formats 9 and 10, lazrs doesn't give back the wave packets that it took once the channel changes."""
    channels: set[int] = set()
    for records in batches:
        channels.update(np.unique(records["scanner_channel"]).tolist())
        if len(channels) > 1:
            raise InputError("compressing would damage the wave packets of several scanner channels; write .las")
        yield records


def _records(laspy: Any, table: pa.Table, point_format: Any, fields: Sequence[Field]) -> Any:
    values = {(field.name, field.item): field.encoded(whole(table[field.column])) for field in fields}
    for name in ("return_number", "number_of_returns"):  # LAS counts these from 1
        values.setdefault((name, 0), np.ones(len(table), np.uint8))
    for byte, parts in laspy.point.dims.COMPOSED_FIELDS[point_format.id].items():
        packed = values[byte, 0] = np.zeros(len(table), np.uint8)
        for name, mask in parts:
            if (name, 0) in values:
                packed |= values.pop((name, 0)) * np.uint8(mask & -mask)
    records = laspy.PackedPointRecord.zeros(len(table), point_format)
    for start in range(0, len(table), _BLOCK_ROWS):
        block = records.array[start : start + _BLOCK_ROWS]
        for (name, item), numbers in values.items():
            block[name].reshape(len(block), -1)[:, item] = numbers[start : start + _BLOCK_ROWS]
    return records
