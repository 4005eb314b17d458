"""Rows as the bytes of CSV and JSON Lines, a column at a time."""

import json
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.csv

from kdstore.common.arrow import from_numpy, from_strings, is_text, null_mask, raw_bytes, raw_values
from kdstore.io.text.exported import escaped, header_line

_TEXT = pa.large_string()
_CONTROL = r"[\x00-\x1f\x7f-\x9f\x{202a}-\x{202e}\x{2066}-\x{2069}]"


def _scalar(text: str) -> pa.Scalar:
    return from_strings([text])[0]


def _join(*pieces: str | pa.Array) -> pa.Array:
    import pyarrow.compute as pc

    return pc.binary_join_element_wise(*(_scalar(p) if isinstance(p, str) else p for p in (*pieces, "")))


def _harmless(text: pa.Array, terminal: bool) -> pa.Array:
    """Escape what a spreadsheet would run, and hide what a terminal would obey."""
    if not terminal:
        return escaped(text)
    import pyarrow.compute as pc

    return pc.replace_substring_regex(escaped(text), _CONTROL, "\N{REPLACEMENT CHARACTER}")


def csv_header(names: Sequence[str], delimiter: str, terminal: bool) -> bytes:
    return header_line(_harmless(from_strings(names), terminal).to_pylist(), delimiter)


def csv_rows(batch: pa.RecordBatch, delimiter: str, terminal: bool) -> pa.Buffer:
    columns = [_harmless(column, terminal) if is_text(column.type) else column for column in batch.columns]
    sink = pa.BufferOutputStream()
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=delimiter, batch_size=4096)
    pyarrow.csv.write_csv(pa.RecordBatch.from_arrays(columns, names=batch.schema.names), sink, options)
    return sink.getvalue()


def json_rows(batch: pa.RecordBatch) -> memoryview:
    import pyarrow.compute as pc

    pieces: list[str | pa.Array] = []
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        pieces.append(("," if pieces else "{") + json.dumps(name, ensure_ascii=False) + ":")
        pieces.append(pc.coalesce(_json_values(column), _scalar("null")))
    offsets, data = raw_bytes(_join(*pieces, "}\n"))
    return data[offsets[0] : offsets[-1]].data


def _json_values(column: pa.Array) -> pa.Array:
    import pyarrow.compute as pc

    if pa.types.is_floating(column.type):  # JSON has no infinity and no NaN
        numbers = raw_values(column)
        column = from_numpy(numbers, null_mask(column) | ~np.isfinite(numbers))
    text = column.cast(_TEXT)
    if pa.types.is_timestamp(column.type):
        text = pc.replace_substring_regex(text, r"([+-]\d\d)(\d\d)$", r"\1:\2")
        return _join('"', pc.replace_substring(text, " ", "T"), '"')
    if not is_text(column.type):
        return text
    offsets, data = raw_bytes(text)
    present = np.bincount(data[offsets[0] : offsets[-1]], minlength=256)
    for code in (ord("\\"), ord('"'), *range(32)):  # the backslash first, as the others add more
        if present[code]:
            text = pc.replace_substring(text, chr(code), json.dumps(chr(code))[1:-1])
    return _join('"', text, '"')
