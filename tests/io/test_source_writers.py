import csv
import datetime
import gzip
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kdstore.errors import InputError, MissingFileError
from kdstore.io import write

NAMES = ['é "a",\\\n\x01', None, "b"]
TABLE = pa.table(
    {
        "id": [2**63 - 1, None, 3],
        "distance": [0.1 + 0.2, np.inf, 5e-324],
        "name": pa.array(NAMES, pa.large_string()),
        "when": [datetime.datetime(2024, 2, 29, 1, 2, 3), None, None],
    }
)
PIECES = [TABLE[:0], TABLE[:1], TABLE[1:]]


@pytest.mark.parametrize(("name", "delimiter"), [("out.CSV", ","), ("out.tsv.gz", "\t")])
def test_csv_is_exact(tmp_path, name, delimiter):
    write(PIECES, tmp_path / name)
    with (gzip.open if name.endswith("gz") else open)(tmp_path / name, "rt", encoding="utf-8") as file:
        assert next(file) == delimiter.join(TABLE.column_names) + "\n"
        ids, distances, names, _ = zip(*csv.reader(file, delimiter=delimiter), strict=True)
    assert ids == (str(2**63 - 1), "", "3")
    assert list(map(float, distances)) == TABLE["distance"].to_pylist()
    assert names == (NAMES[0], "", "b")


def test_json_lines_are_strict_json(tmp_path):
    write(PIECES, tmp_path / "out.jsonl")
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_bytes().splitlines()]
    assert rows[0] == {"id": 2**63 - 1, "distance": 0.1 + 0.2, "name": NAMES[0], "when": "2024-02-29T01:02:03.000000"}
    assert rows[1] == dict.fromkeys(TABLE.column_names)


def test_parquet_round_trips(tmp_path):
    write(PIECES, tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet").equals(TABLE)


def test_npz_needs_no_pickles(tmp_path):
    write(PIECES, tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as arrays:
        assert arrays["id"].tolist() == [2**63 - 1, 0, 3]
        assert arrays["id_missing"].tolist() == [False, True, False]
        assert arrays["name"].tolist() == [NAMES[0], "", "b"]
        assert arrays["when"].tolist() == TABLE["when"].to_pylist()


@pytest.mark.parametrize(
    ("names", "members"),
    [
        (["a/b", "a_b", "a\\b"], ["stored_a_b", "a_b", "stored_stored_a_b"]),
        (["a\0b", "a\0c"], ["a_b", "a_c"]),
        (["a", "a.npy"], ["a", "stored_a.npy"]),
        (["a.npy", "a"], ["a.npy", "stored_a"]),
    ],
)
def test_npz_keeps_columns_whose_names_clash(tmp_path, names, members):
    write([pa.table({name: [number] for number, name in enumerate(names)})], tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as arrays:
        assert [(name, arrays[name].item()) for name in arrays] == [(name, i) for i, name in enumerate(members)]


def test_an_npz_mask_gives_way_to_a_column(tmp_path):
    write([pa.table({"a": [1, None], "a/missing": [7, 8]})], tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as arrays:
        assert (arrays["a_missing"].tolist(), arrays["mask_a_missing"].tolist()) == ([7, 8], [False, True])


@pytest.mark.parametrize(("rows", "columns"), [(20_000, 1), (200, 20)])
def test_npz_refuses_text_that_would_be_mostly_padding(tmp_path, rows, columns):
    table = pa.table({f"note{number}": ["a" * 10_000] + ["b"] * rows for number in range(columns)})
    with pytest.raises(InputError, match="'note0' has 10,000 characters.*Parquet"):
        write([table], tmp_path / "out.npz")
    assert not list(tmp_path.iterdir())


def test_npz_takes_text_that_is_long_throughout(tmp_path):
    notes = [f"{number:>10000}" for number in range(1000)]
    write([pa.table({"note": notes})], tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as arrays:
        assert arrays["note"].tolist() == notes


def test_a_kill_leaves_nothing_of_the_tables_that_wait_for_an_npz(tmp_path):
    code = """if True:
        import os, signal, sys, pyarrow
        from kdstore.io import write
        def tables():
            yield pyarrow.table({"a": [1]})
            os.kill(os.getpid(), signal.SIGKILL)
        write(tables(), sys.argv[1] + "/out.npz")"""
    assert subprocess.run([sys.executable, "-c", code, tmp_path]).returncode == -signal.SIGKILL
    assert not list(tmp_path.iterdir())


def test_formulas_stay_text(capsys):
    write([pa.table({"=h": ["=1+1", "@SUM(A1)", " -A1", "-1.5", "-", "a=b", None], "n": [-1.5] * 7})], None)
    cells, numbers = zip(*csv.reader(capsys.readouterr().out.splitlines()), strict=True)
    assert cells == ("'=h", "'=1+1", "'@SUM(A1)", "' -A1", "-1.5", "-", "a=b", "")
    assert set(numbers[1:]) == {"-1.5"}


def test_a_terminal_gets_no_control_characters(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    write([pa.table({"a\x07": ["\x1b[2Jb\x9b"]})], "-")
    assert capsys.readouterr().out == 'a\ufffd\n"\ufffd[2Jb\ufffd"\n'


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.parquet", "out.npz"])
def test_a_failure_leaves_the_older_file(tmp_path, name):
    def failing():
        yield TABLE
        raise KeyboardInterrupt

    write([TABLE[:0]], tmp_path / name)
    before = (tmp_path / name).read_bytes()
    with pytest.raises(KeyboardInterrupt):
        write(failing(), tmp_path / name)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {name: before}


@pytest.mark.parametrize(("name", "error"), [("out.xlsx", InputError), ("absent/out.csv", MissingFileError)])
def test_a_bad_target_is_refused_before_any_work(tmp_path, name, error):
    tables = iter([TABLE])
    with pytest.raises(error, match=re.escape(str(Path(name)))):
        write(tables, tmp_path / name)
    assert next(tables) is TABLE
