"""The commands, run in this process and compared with brute force."""

import csv
import io
import json
import shlex
from pathlib import Path

import brute
import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import kdstore
from kdstore.cli import main, queries

TOWNS = "name,lat,lon,people\nEast,0,179.9,10\nWest,0,-179,500\nParis,48.85,2.35,2000\n"


def attempt(command, stdin=None):
    return CliRunner().invoke(main, shlex.split(command), input=stdin, catch_exceptions=False)


def run(command, stdin=None):
    result = attempt(command, stdin)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def table(command, stdin=None):
    header, *rows = csv.reader(io.StringIO(run(command, stdin)))
    return {name: [row[number] for row in rows] for number, name in enumerate(header)}


def numbers(cells):
    return [float(cell) for cell in cells]


def save(name, **columns):
    with open(name, "w", newline="") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(queries, "CHUNK_BYTES", 1000)  # so that small query files span many chunks


@pytest.fixture
def points(rng):
    """The points of cloud.h5, which has a text label and a number for each."""
    points = rng.uniform(-5, 5, (300, 2))
    labels = np.where(points[:, 0] > 0, "right", "left")
    kdstore.build("cloud.h5", {"x": points[:, 0], "y": points[:, 1], "side": labels, "height": points.sum(axis=1)})
    return points


@pytest.fixture
def asked(rng):
    """The points of asked.csv."""
    asked = rng.uniform(-5, 5, (60, 2))
    sides = np.where(asked[:, 0] > 1, "right", "left")
    save("asked.csv", y=asked[:, 1], x=asked[:, 0], side=sides, height=asked.sum(axis=1), big=2**62 + np.arange(60))
    return asked


@pytest.fixture
def towns():
    run("build towns.h5 -", TOWNS)


def test_version():
    assert run("--version") == f"kdstore {kdstore.__version__}\n"


def test_an_index_is_built_grown_pruned_and_rebalanced():
    save("a.csv", x=[0, 1], y=[0, 0], zip=[10115, 80331], junk=["p", "q"])
    save("b.csv", y=[0], x=[2], zip=["007"])

    assert run("build i.h5 a.csv --keep zip --types zip=text") == "built i.h5: 2 points, 2-D flat\n"
    assert run("append i.h5 b.csv --no-rebalance") == "appended 1 point (id 2); i.h5 has 3\n"
    assert run("delete i.h5 --ids 0 --no-rebalance") == "deleted 1 point; i.h5 has 2\n"
    facts = json.loads(run("info i.h5 --json"))
    assert (facts["points"], facts["segments"], facts["deleted"], facts["columns"]) == (2, 2, 1, {"zip": "text"})
    assert "rebalance    would help" in run("info i.h5")
    assert run("rebalance i.h5 -q") == ""
    assert "rebalance    not needed" in run("info i.h5")
    assert run("delete i.h5 --where 'x < 2'") == "deleted 1 point; i.h5 has 1\n"
    assert run("verify i.h5") == "i.h5 is ok: 1 point\n"
    assert run("export i.h5") == 'id,x,y,zip\n2,2,0,"007"\n'


def test_build_takes_a_period_a_dtype_and_an_encoding():
    Path("a.csv").write_bytes("a;b;name\n0,25;0;Zürich\n0,5;0;Genève\n".encode("cp1252"))
    run("build i.h5 a.csv --coords a:b --period 1,inf --dtype float32 --encoding cp1252 --memory 50MB --workers 1")

    assert run("nearest i.h5 --point 1,0 --columns name") == 'query,id,distance,name\n0,0,0.25,"Zürich"\n'


@pytest.mark.parametrize("p", [1, 2, 3, np.inf])
def test_nearest_matches_brute_force(points, asked, p):
    distances, ids = brute.nearest(points, asked, 3, p=p)
    found = table(f"nearest cloud.h5 --from asked.csv -k 3 --norm {p}")

    assert list(found) == ["query", "id", "distance", "x", "y", "side", "height"]
    assert numbers(found["query"]) == np.repeat(range(60), 3).tolist()
    assert numbers(found["id"]) == ids.ravel().tolist()
    assert numbers(found["distance"]) == pytest.approx(distances.ravel(), rel=1e-12)
    assert numbers(found["x"]) == points[ids.ravel(), 0].tolist()


def test_points_may_be_negative_named_and_repeated(points):
    found = table("nearest cloud.h5 --point -1,2 --point y=-3,x=-4")

    assert numbers(found["id"]) == brute.nearest(points, [[-1, 2], [-4, -3]], 1)[1].ravel().tolist()


@pytest.mark.parametrize("sort", ["", "--sort"])
def test_self_neighbours_exclude_the_point_itself(points, sort):
    found = table(f"nearest cloud.h5 --self {sort}")
    ids = brute.nearest(points, points, 1, exclude=np.arange(300))[1]

    assert sorted(zip(numbers(found["query"]), numbers(found["id"]), strict=True)) == list(enumerate(ids.ravel()))


def test_earth_takes_units_and_says_how_many_matched(towns):
    result = attempt("nearest towns.h5 --point lon=-179.9,lat=0 --point lat=-50,lon=0 --max-distance 25km")
    _, hit, miss = csv.reader(io.StringIO(result.stdout))

    assert (hit[5], round(float(hit[2]))) == ("East", 22239)
    assert miss == ["1", "", "inf", "", "", "", ""]
    assert result.stderr.endswith("kdstore: 1 of 2 queries matched\n")
    assert table("nearest towns.h5 --point lat=0,lon=-179.9 --where 'people > 100'")["name"] == ["West"]


def test_the_detected_layout_is_reported_unless_quiet(points, asked):
    assert "asked.csv: text separated by commas" in attempt("nearest cloud.h5 --from asked.csv").stderr
    assert attempt("nearest cloud.h5 --from asked.csv --max-distance 1 --quiet").stderr == ""


def test_carried_columns_follow_their_query_and_keep_every_digit(points, asked):
    run("within cloud.h5 --from asked.csv --radius 0.5 --carry big,x,side -o out.parquet")
    found = pq.read_table("out.parquet").to_pydict()

    assert list(found)[-3:] == ["query_big", "query_x", "query_side"]
    assert found["query_big"] == [2**62 + query for query in found["query"]]
    assert found["query_x"] == asked[found["query"], 0].tolist()


def test_a_carried_column_is_typed_by_the_whole_file_but_is_text_from_a_pipe(points):
    save("late.csv", x=[0] * 200, y=[0] * 200, value=[1] * 199 + [0.5])
    command, text = "nearest cloud.h5 --carry '*' -o out.parquet --from", Path("late.csv").read_text()

    for source, last in [("late.csv", 0.5), ("-", "0.5"), ("- --types value=float", 0.5)]:
        run(f"{command} {source}", text)
        assert pq.read_table("out.parquet")["query_value"][-1].as_py() == last


def test_within_and_its_counts_match_brute_force(points, asked):
    offsets, ids, _ = brute.within(points, asked, 0.7)
    found = table("within cloud.h5 --from asked.csv --radius 0.7 --sort")
    counts = table("within cloud.h5 --from asked.csv --radius 0.7 --count")

    assert numbers(found["id"]) == ids.tolist()
    assert numbers(found["query"]) == np.repeat(range(60), np.diff(offsets)).tolist()
    assert (numbers(counts["query"]), numbers(counts["count"])) == (list(range(60)), np.diff(offsets).tolist())


def test_sort_holds_for_a_query_with_more_hits_than_one_piece(rng):
    line = rng.permutation(1_500_000).astype(float)
    index = kdstore.build("line.h5", line[:, None])
    assert len(list(index.iter_within([0], np.inf))) > 1

    run("within line.h5 --point 0 --point -3e6 --point -2e6 --radius 2e6 --sort --columns '' -o out.npz")
    with np.load("out.npz") as found:
        assert np.array_equal(found["id"], [*line.argsort(), line.argmin()])


def test_box_matches_brute_force(points, towns):
    ids = brute.in_box(points, [-2, -np.inf], [1, 3])

    assert numbers(table("box cloud.h5 --low -2,-inf --high 1,3 --sort")["id"]) == ids.tolist()
    assert run("box cloud.h5 --low -2,-inf --high 1,3 --count") == f"query,count\n0,{len(ids)}\n"
    assert table("box towns.h5 --low lat=-1,lon=170 --high lat=1,lon=-170 --sort")["name"] == ["East", "West"]


def test_pairs_match_brute_force(points, asked):
    left, right, _ = brute.pairs(points, 0.3)
    found = table("pairs cloud.h5 --radius 0.3")
    assert sorted(zip(numbers(found["left"]), numbers(found["right"]), strict=True)) == list(
        zip(left, right, strict=True)
    )

    run("build asked.h5 asked.csv")
    left, right, _ = brute.pairs(points, 0.3, asked)
    found = table("pairs cloud.h5 asked.h5 --radius 0.3 --sort --columns x --other-columns big")
    assert numbers(found["left_x"]) == points[left, 0].tolist()
    assert found["right_big"] == [str(2**62 + row) for row in right]


def test_votes_their_probabilities_and_their_score(points, asked):
    labels = brute.classify(points, np.where(points[:, 0] > 0, "right", "left"), asked, 5)
    shares = (points[brute.nearest(points, asked, 5)[1], 0] > 0).mean(axis=1)
    accuracy = np.mean(labels == np.where(asked[:, 0] > 1, "right", "left"))
    found = table("predict cloud.h5 --from asked.csv --column side --probabilities")

    assert found["side"] == labels
    assert numbers(found["probability_right"]) == pytest.approx(shares)
    assert run("predict cloud.h5 --from asked.csv --column side --score") == f"accuracy {accuracy:.6f}\n"


def test_means_and_their_score(points, asked):
    means, truth = np.array(brute.regress(points, points.sum(axis=1), asked, 5, "distance")), asked.sum(axis=1)
    score = 1 - np.mean((truth - means) ** 2) / truth.var()
    command = "predict cloud.h5 --from asked.csv --column height --regress --weights distance --score -o out.npz"

    assert run(command) == f"R^2 {score:.6f}\n"
    with np.load("out.npz") as found:
        assert found["height"] == pytest.approx(means)


def test_a_score_reads_cells_as_labels_skips_empty_ones_and_counts_no_vote_as_wrong():
    kdstore.build("i.h5", {"x": [0, 10], "y": [0, 0], "kind": np.array([2, 6], np.uint8)})
    rows = "x,y,kind\n0,0,2\n10,0,6.0\n0,0,300\n0,0,\n5,0,2\n"

    assert run("predict i.h5 --from - --column kind -k 1 --max-distance 1 --score", rows) == "accuracy 0.500000\n"


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_an_export_builds_the_same_index_again(points, name):
    run(f"export cloud.h5 --no-ids -o {name}")
    run(f"build again.h5 {name}")

    assert run("export again.h5") == run("export cloud.h5")


def test_tree_shows_splits_boxes_and_counts():
    kdstore.build("line.h5", np.arange(64.0)[:, None])

    assert run("tree line.h5").splitlines() == [
        "split x at 31.5: 64 points in [0, 63]",
        "  leaf: 32 points in [0, 31]",
        "  leaf: 32 points in [32, 63]",
    ]
    assert len(run("tree line.h5 --depth 0").splitlines()) == 1


def test_plot_writes_a_picture(points):
    run("plot cloud.h5 -o picture.png --point -1,2 -k 3 --axes y,0 --depth 2")

    assert Path("picture.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("command", "header"),
    [
        ("nearest cloud.h5 --from - --columns side --carry tag", "query,id,distance,side,query_tag"),
        ("nearest empty.h5 --self", "query,id,distance,x,y"),
        ("within cloud.h5 --from - --radius 1 --sort --columns ''", "query,id,distance"),
        ("within cloud.h5 --from - --radius 1 --count", "query,count"),
        ("within empty.h5 --point 0,0 --radius 1", "query,id,distance,x,y"),
        ("box cloud.h5 --low 8,8 --high 9,9 --columns x", "query,id,x"),
        ("pairs cloud.h5 --radius 0 --columns side", "left,right,distance,left_side,right_side"),
        ("predict cloud.h5 --from - --column side", "query,side"),
        ("export empty.h5", "id,x,y"),
    ],
)
def test_no_rows_still_have_a_header(points, command, header):
    kdstore.build("empty.h5", np.empty((0, 2)))

    assert run(command, "x,y,tag\n") == header + "\n"


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        ("frobnicate", 2, "No such command"),
        ("--frobnicate", 2, "No such option"),
        ("nearest --cache kept cloud.h5 --point 1,2", 2, "--cache goes before the command's name"),
        ("nearest cloud.h5 asked.csv", 2, "(asked.csv); name a file with --from"),
        ("delete cloud.h5 --where x == 1", 2, "(== 1); put quotes around"),
        ("nearest cloud.h5", 2, "exactly one of --point, --from and --self"),
        ("nearest cloud.h5 --point 1,two", 2, "numbers between commas"),
        ("nearest cloud.h5 --point x=1,x=2", 2, "numbers between commas"),
        ("nearest cloud.h5 --point 1,2 --carry a", 2, "only with --from"),
        ("nearest cloud.h5 --point 1,2,3", 1, "has 3 coordinates, but the index has 2"),
        ("nearest cloud.h5 --point 1,nan", 1, "missing"),
        ("nearest cloud.h5 --point 1,2 -k 0", 1, "-k must be"),
        ("nearest cloud.h5 --point 1,2 -k 100000000000000", 1, "free; lower -k"),
        ("nearest cloud.h5 --point 1,2 --norm 0.5", 1, "error: --norm must be a number from 1 up"),
        ("nearest towns.h5 --point lat=1,lon=2 -p 1", 1, "error: --norm must be 2, not 1"),
        ("nearest cloud.h5 --point 1,2 --max-distance -1", 1, "error: --max-distance must be"),
        ("nearest cloud.h5 --point a=1,b=2", 1, "--point has 'a', 'b', but the index has 'x', 'y'"),
        ("pairs cloud.h5 --radius 1 --other-where 'x > 0'", 2, "--other-where works only with OTHER"),
        ("append cloud.h5 towns.h5", 1, "towns.h5: no columns match"),
        ("build new.h5 asked.csv --dtype float32", 1, "--dtype float64"),
        ("build new.h5 asked.csv --memory 1", 1, "--memory"),
        ("nearest cloud.h5 --point 1,2 --columns nope", 1, "no column 'nope'"),
        ("nearest cloud.h5 --point 1,2 --where x==FR", 1, "put quotes around it"),
        ("nearest cloud.h5 --point 1,2 --where 'x >'", 1, "where"),
        ("nearest cloud.h5 --point 1,2 -o out.xlsx", 1, "which format"),
        ("nearest cloud.h5 --point 1,2 -o nowhere/out.csv", 1, str(Path("nowhere/out.csv"))),
        ("nearest cloud.h5 --from bad.csv -o out.csv", 1, "row 150 (bad.csv, line 152)"),
        ("nearest cloud.h5 --from asked.csv -o ./asked.csv", 1, "also read"),
        ("nearest towns.h5 --point 1,2", 1, "--point lat=...,lon=..."),
        ("within cloud.h5 --point 1,2 --radius 3km", 1, "no unit"),
        ("box cloud.h5 --low 2,2 --high 1,1", 1, "low can't be above high"),
        ("pairs cloud.h5 towns.h5 --radius 1", 1, "same space"),
        ("predict cloud.h5 --from asked.csv --column side --regress", 1, "regress needs numbers"),
        ("predict cloud.h5 --from bad.csv --column side --score", 1, "--column names 'side'"),
        ("nearest cloud.h5 --from asked.csv --carry nope", 1, "--carry names 'nope'"),
        ("export cloud.h5 -o link.csv", 1, "also read"),
        ("info absent.h5", 1, "absent.h5"),
        ("info asked.csv", 1, "asked.csv is not a kdstore index; if it holds points, run kdstore build"),
        ("build cloud.h5 asked.csv", 1, "--overwrite"),
        ("build bad.csv asked.csv --overwrite", 2, "name the index first"),
        ("build - asked.csv", 2, "name the index first"),
        ("build new.h5 asked.csv bare.csv", 1, "from row 60 (bare.csv, line 2) lack the columns 'side'"),
        ("append cloud.h5 asked.csv --keep ''", 1, "from row 0 (asked.csv, line 2) lack the columns"),
        ("build new.h5 bad.csv", 1, "line 152"),
        ("build new.h5 asked.csv --space moon", 2, "'moon' is not one of"),
        ("delete cloud.h5", 2, "exactly one"),
        ("delete cloud.h5 --ids 300", 1, "never issued"),
        ("tree cloud.h5 --depth -1", 1, "depth must be"),
        ("plot cloud.h5 -o picture.nope", 1, "nope"),
    ],
)
def test_bad_input_gives_one_line_and_changes_nothing(points, asked, towns, command, status, words):
    save("bad.csv", x=[0] * 150 + ["inf"], y=[0] * 151)
    save("bare.csv", x=[0], y=[0])
    Path("link.csv").symlink_to("cloud.h5")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = attempt(command)
    [line] = [line for line in result.stderr.splitlines() if "compiling" not in line]

    assert (result.exit_code, line.startswith("kdstore: error: ")) == (status, True)
    assert words in line
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("name", ["scan.h5", "scan.dat"])
def test_a_file_of_points_in_the_place_of_the_index_survives_overwrite(asked, name):
    with h5py.File("scan.h5", "w") as file:
        file["points"] = asked
    Path("scan.dat").write_text("x y\n1 2\n")
    before = Path(name).read_bytes()

    assert "name the index first" in attempt(f"build {name} asked.csv --overwrite").stderr
    assert Path(name).read_bytes() == before


@pytest.mark.parametrize("size", [None, 0, 5, 3000])
def test_overwrite_replaces_an_index_however_damaged(points, asked, size):
    Path("old.h5").write_bytes(Path("cloud.h5").read_bytes()[:size])
    run("build old.h5 asked.csv --overwrite")

    assert len(kdstore.open("old.h5")) == len(asked)


def test_an_array_file_goes_on_the_globe_as_its_error_advises():
    np.save("places.npy", [[48.85, 2.35]])

    assert "--coords lat=c0,lon=c1" in attempt("build places.h5 places.npy --space earth").stderr
    run("build places.h5 places.npy --space earth --coords lat=c0,lon=c1")
    assert table("nearest places.h5 --point lat=48.85,lon=2.35")["distance"] == ["0"]


def test_names_and_paths_cannot_control_the_terminal():
    kdstore.build("i.h5", {"a\x1b[2J": [0.0], "b\x9b\n": [1]}, coords=["a\x1b[2J"])

    for command in ["info i.h5", "info i.h5 --json", "tree i.h5", "info '\x1b]0;title\x07'", "info '--\x1b[2J'"]:
        assert CliRunner().invoke(main, shlex.split(command), color=True).output.replace("\n", "").isprintable()
    assert r"a\x1b[2J" in run("info i.h5")


def test_a_failed_automatic_rebalance_is_a_one_line_warning(points, monkeypatch):
    def fail(*_):
        raise OSError("no\nroom")

    monkeypatch.setattr("kdstore.changes.policy.segments_to_keep", fail)
    result = attempt("delete cloud.h5 --ids 1")

    assert result.exit_code == 0
    assert result.stderr.splitlines()[-1].startswith("kdstore: warning: the change is committed")
    assert result.stderr.endswith("no room\n")
