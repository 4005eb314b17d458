"""Results are refused before they fill the memory, and pieces are bounded in bytes rather than in rows."""

import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from storage_checks import finish, start

import kdstore
from kdstore.cli import main

ROWS = 2000
MOST_BYTES = 36 << 20  # of a piece: some 32 MB
LIMIT_MEMORY = """
    import psutil, resource
    def leave_free(nbytes):
        resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + nbytes, -1))
"""
needs_limits = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA to cover every allocation")


@pytest.fixture(scope="module", params=["text", "columns"])
def heavy(request, tmp_path_factory):
    """An index whose rows each have 10 kB of text, or 500 columns."""
    rng = np.random.default_rng(0)
    if request.param == "text":
        values = {"text": pa.array([f"{row:05}" * 2000 for row in range(ROWS)])}
    else:
        values = {f"v{column}": rng.random(ROWS) for column in range(500)}
    return kdstore.build(tmp_path_factory.mktemp("heavy") / "index.h5", rng.random((ROWS, 2)), values=values)


@needs_limits
@pytest.mark.parametrize("read", ['["text"]', '.arrow_column("text")', ".to_arrow()", ".to_pandas()"])
def test_text_that_needs_100_gb_is_refused_before_it_is_read(path, read):
    kdstore.build(path, [[0, 0], [9, 9]], values={"text": ["a" * 1_000_000, "b"]})
    script = f"""
    import pandas
    result = kdstore.open(path).nearest(np.zeros((100_000, 2)))
    leave_free(1 << 30)
    try:
        result{read}
    except kdstore.ResultTooLargeError as error:
        print(error)
    """
    said = finish(start(LIMIT_MEMORY + script, path))

    assert "00.0 GB, but" in said and "pieces()" in said


@needs_limits
def test_memory_that_runs_out_in_a_column_is_not_called_damage(path):
    kdstore.build(path, [[0, 0], [9, 9]], values={"text": ["a" * 1_000_000, "b"]})
    script = """
    pa.set_memory_pool(pa.system_memory_pool())  # the others reserve memory ahead
    index = kdstore.open(path)
    index.get([0])["text"]
    result = index.get([0] * 60)  # too little to be refused beforehand
    leave_free(10 << 20)
    try:
        result.arrow_column("text")
    except kdstore.ResultTooLargeError as error:
        print(error)
    """
    assert "memory ran out for 60 rows of 'text'" in finish(start(LIMIT_MEMORY + script, path))


def test_one_long_value_does_not_get_a_result_of_short_ones_refused():
    index = kdstore.build(None, [[0, 0], [9, 9]], values={"text": ["a", "b" * 10_000_000]})
    result = index.nearest(np.zeros((100_000, 2)))

    assert set(result["text"].ravel()) == {"a"} and len(list(result.pieces())) == 1


@pytest.mark.parametrize(
    ("search", "arguments"),
    [
        ("nearest", (np.random.default_rng(1).random((2000, 2)), 5)),
        ("self_nearest", (5,)),
        ("within", ([[9, 9], *[[0.5, 0.5], [9, 9]] * 5], 1)),
        ("in_box", (np.zeros((5, 2)), np.ones((5, 2)))),
    ],
)
def test_pieces_are_bounded_in_bytes_and_add_up_to_the_whole(heavy, search, arguments):
    def rows(results):
        table = pa.concat_tables(result.to_arrow([]) for result in results)
        return table.sort_by([("query", "ascending"), ("id", "ascending")])

    whole = getattr(heavy, search)(*arguments)
    streamed = list(getattr(heavy, f"iter_{search}")(*arguments))
    assert max(piece.to_arrow().nbytes for piece in streamed) < MOST_BYTES
    assert max(piece.to_arrow().nbytes for piece in whole.pieces()) < MOST_BYTES
    assert rows(streamed) == rows(whole.pieces()) == rows([whole])
    assert list(whole.pieces([])) == [whole]


def test_records_come_in_pieces_bounded_in_bytes_however_uneven_their_text(path):
    lengths = np.where(np.arange(ROWS) < 80, 1_000_000, 4)
    texts = pa.array([f"{row:04}".ljust(length) for row, length in enumerate(lengths)])
    index = kdstore.build(path, np.zeros((ROWS, 2)), values={"text": texts})

    for make in (index.iter_records, lambda: index.get(range(ROWS)).pieces()):
        assert max(piece.to_arrow().nbytes for piece in make()) < MOST_BYTES
        assert np.concatenate([piece.ids for piece in make()]).tolist() == list(range(ROWS))


@pytest.mark.parametrize(
    ("command", "fewest_rows"),
    [
        ("nearest --from queries.npy -k 5", 20_000),
        ("within --from queries.npy --radius 0.03", 20_000),
        ("within --from queries.npy --radius 0.03 --sort", 20_000),
        ("pairs --radius 0.045 --columns *", 10_000),
    ],
)
def test_a_command_holds_only_a_few_pieces_of_its_output(heavy, rng, tmp_path, monkeypatch, command, fewest_rows):
    monkeypatch.chdir(tmp_path)
    np.save("queries.npy", rng.random((4000, 2)))
    sizes, write = [], pq.ParquetWriter.write_table

    def measure(writer, table, *arguments, **options):
        sizes.append((len(table), table.nbytes))
        write(writer, table[:1], *arguments, **options)

    monkeypatch.setattr(pq.ParquetWriter, "write_table", measure)
    name, *options = command.split()
    result = CliRunner().invoke(main, [name, heavy.path, *options, "-o", "out.parquet"])

    assert result.exit_code == 0, result.output
    rows, nbytes = np.transpose(sizes)
    assert rows.sum() >= fewest_rows and nbytes.max() < 2 * MOST_BYTES


def test_the_neighbours_of_one_query_are_written_in_pieces_too(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    kdstore.build(path, {"x": range(100), "y": [0] * 100, "text": [f"{row:04}" * 250_000 for row in range(100)]})
    options = ["--point", "-9,0", "--point", "0,0", "--point", "-999,0", "-k", "120", "--max-distance", "500"]
    assert CliRunner().invoke(main, ["nearest", "index.h5", *options, "-o", "out.parquet"]).exit_code == 0

    file = pq.ParquetFile("out.parquet")
    assert max(file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)) < 70
    assert file.read(["query", "id", "x"]).to_pydict() == {
        "query": [0] * 100 + [1] * 100 + [2],
        "id": [*range(100), *range(100), None],
        "x": [*range(100), *range(100), None],
    }
