import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from source_checks import load, saved

from kdstore.common.arrow import from_numpy, to_numpy
from kdstore.errors import InputError
from kdstore.io import conform, parse_type, read, type_name

DAY = datetime.datetime(2024, 2, 29)


def with_cells(folder, cells):
    return saved(folder, "x,y,v\n" + "".join(f"1,2,{cell}\n" for cell in cells))


def with_values(values):
    return {"x": np.zeros(len(values)), "y": np.zeros(len(values)), "v": values}


@pytest.mark.parametrize("chunk_bytes", [1, 1 << 20])
@pytest.mark.parametrize(
    ("cells", "kind", "values"),
    [
        (["1", "", "-20", " 0 "], "int64", [1, None, -20, 0]),
        (["9007199254740993", "1"], "int64", [2**53 + 1, 1]),
        (["18446744073709551615", "1"], "uint64", [2**64 - 1, 1]),
        (["1", "2.5", "1e-05"], "float64", [1, 2.5, 1e-5]),
        (["1E2", "+3", "0.5", "inf"], "float64", [100, 3, 0.5, np.inf]),
        (["True", "FALSE", ""], "bool", [True, False, None]),
        (["2024-02-29", "2024-02-29T00:00"], "datetime[us]", [DAY, DAY]),
        (["2024-02-29T01:00:00+01:00"], "datetime[us, UTC]", [DAY.replace(tzinfo=datetime.UTC)]),
        (["", '""'], "text", [None, ""]),
        (["1", '""'], "int64", [1, None]),
        (["1", "NA"], "int64", [1, None]),
        (["NA", "true"], "bool", [None, True]),
        *[
            (cells, "text", cells)
            for cells in (
                ["NA", "None", "null"],
                ["1", "NA", "DE"],
                ["-007", "0.5"],
                ["1E2", "100"],
                ["NAN", "Nan"],
                ["007", "8"],
                ["007", "0.5"],
                ["0x10"],
                ["1", "-"],
                ["+4412345"],
                ["9007199254740993", "0.5"],
                ["18446744073709551615", "-1"],
                ["123456789012345678901234567890"],
                ["2023-02-29"],
                ["01/02/2024"],
                ["true", "1"],
            )
        ],
    ],
)
@pytest.mark.filterwarnings("ignore:.*is kept as text")
def test_cells_get_the_type_that_loses_nothing(tmp_path, cells, kind, values, chunk_bytes):
    loaded = load(with_cells(tmp_path, cells), chunk_bytes=chunk_bytes)
    assert (loaded.types, loaded.columns) == ({"v": kind}, {"v": values})


@pytest.mark.parametrize(("last", "value"), [("0.5", 0.5), ("007", "007"), ("1-2", "1-2")])
def test_the_last_of_many_cells_counts(tmp_path, last, value):
    assert load(with_cells(tmp_path, ["1"] * 150_000 + [last])).columns["v"][-1] == value


@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        (pd.Categorical(["a", None]), "text", ["a", None]),
        (pd.Series([2**62 + 1, None], dtype="Int64"), "int64", [2**62 + 1, None]),
        (pd.Series([0.5, np.nan]), "float64", [0.5, None]),
        (pd.Series([True, None]), "bool", [True, None]),
        (np.ma.masked_equal(np.array([1, 2], ">i2"), 2), "int16", [1, None]),
        (np.array([0.5], "f2"), "float32", [0.5]),
        (np.array([b"ab"]), "text", ["ab"]),
        (np.array(["2024-02-29", "NaT"], "M8[D]"), "datetime[s]", [DAY, None]),
        ([DAY.date()], "datetime[s]", [DAY]),
        ([2**64 - 1, None], "uint64", [2**64 - 1, None]),
        ([Decimal("1.50")], "float64", [1.5]),
        ([None], "text", [None]),
    ],
)
def test_typed_columns_are_normalised(values, kind, expected):
    loaded = load(with_values(values))
    assert (loaded.types, loaded.columns) == ({"v": kind}, {"v": expected})


@pytest.mark.parametrize(
    ("first", "second", "kind"),
    [
        (np.array([1], "i1"), [2**40], "int64"),
        ([1], np.array([0.5], "f4"), "float64"),
        (pd.Series([np.nan]), ["a"], "text"),
        (np.array([2**63], "u8"), [1], "uint64"),
        ([2**53 + 1], [0.5], None),
        ([1], ["a"], None),
    ],
)
def test_one_type_suits_all_chunks(first, second, kind):
    chunks = [with_values(first), with_values(second)]
    if kind:
        assert load(chunks).types == {"v": kind}
    else:
        with pytest.raises(InputError, match="column 'v' comes as"):
            load(chunks)


@pytest.mark.parametrize(("kind", "values"), [("int", [7, 1]), ("text", ["007", "1"]), (np.float32, [7, 1])])
def test_types_overrides(tmp_path, kind, values):
    assert load(with_cells(tmp_path, ["007", "1"]), types={"v": kind}).columns == {"v": values}


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([1, 2.5], "int64"),
        ([1, 300], "uint8"),
        ([1, -1], "uint64"),
        ([1, 2**53 + 1], "float64"),
        ([0.5, 0.123456789012], "float32"),
        ([1, 2], "bool"),
        ([None, "007"], "int64"),
        ([None, "007"], "float64"),
        ([DAY, DAY.replace(microsecond=5)], "datetime[s]"),
    ],
)
def test_lossy_values_are_refused_by_row(tmp_path, values, kind):
    cells = [str(value or "").removesuffix(" 00:00:00") for value in values]
    for points in with_values(values), with_cells(tmp_path, cells):
        [chunk] = read(points)
        with pytest.raises(InputError, match="row 1 .*column 'v'"):
            conform(chunk.columns, pa.schema({"v": parse_type(kind)}), chunk.name_row)


def test_conform_matches_names_and_takes_exact_values():
    schema = pa.schema({"town name": parse_type("text"), "n": pa.uint8()})
    table = pa.table({"N": [3.0, None], " Town  Name": ["a", "b"]})
    assert conform(table, schema).equals(pa.table({"town name": ["a", "b"], "n": [3, None]}, schema))
    with pytest.raises(InputError, match="lack the columns 'n'.*unknown columns 'm'"):
        conform(table.rename_columns(["m", "town name"]), schema)


@pytest.mark.parametrize("name", ["bool", "uint16", "float32", "text", "datetime[us]", "datetime[ns, Europe/Paris]"])
def test_type_names_round_trip(name):
    assert type_name(parse_type(name)) == name


@pytest.mark.parametrize("dtype", ["?", "i8", "f4", "M8[ms]", "U2"])
def test_numpy_round_trip_keeps_values_and_gaps(dtype):
    values, missing = (np.arange(20) % 3).astype(dtype), np.arange(20) % 7 == 0
    assert to_numpy(from_numpy(values, missing)[9:]).tolist() == np.ma.MaskedArray(values, missing)[9:].tolist()
    assert type(to_numpy(from_numpy(values))) is np.ndarray
