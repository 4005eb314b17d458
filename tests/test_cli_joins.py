"""Joins on the command line, compared with brute force."""

from pathlib import Path

import brute
import h5py
import numpy as np
import pytest
from test_cli import attempt, folder, numbers, run, save, table  # noqa: F401


def ids_in(found):
    return [int(cell) if cell else brute.MISSING for cell in found["id"]]


@pytest.fixture
def files(rng):
    """Stored points and queries, each with a kind. The queries span several chunks."""
    points, queries = rng.random((300, 3)), rng.random((200, 2))
    kinds, asked, far = rng.choice(["a", "NA", "007"], 300), rng.choice(["a", "NA", "007"], 200), rng.random(200) / 5
    save("points.csv", x=points[:, 0], y=points[:, 1], z=points[:, 2], kind=kinds)
    save("queries.csv", x=queries[:, 0], y=queries[:, 1], kind=asked, far=far, row=range(200))
    run("build points.h5 points.csv")
    return points[:, :2], queries, far, asked[:, None] == kinds


@pytest.mark.parametrize("index", ["points.h5", "points.csv"])
def test_a_join_takes_every_option_at_once(files, index):
    points, queries, far, allowed = files
    join = f"{index} --from queries.csv --axes x,y --where 'kind == @kind' --carry row"

    found = table(f"nearest {join} --max-distance @far")
    assert ids_in(found) == brute.nearest(points, queries, 1, max_distance=far, allowed=allowed)[1][:, 0].tolist()
    found = table(f"nearest {join} --max-distance @far --unique")
    assert ids_in(found) == brute.one_to_one(points, queries, far, allowed=allowed)
    assert numbers(found["query_row"]) == numbers(found["query"]) == list(range(200))
    assert list(found) == ["query", "id", "distance", "x", "y", "z", "kind", "query_row"]
    found = table(f"within {join} --radius @far --sort")
    assert ids_in(found) == brute.within(points, queries, far, allowed=allowed)[1].tolist()


def test_every_search_takes_a_file_of_points_and_axes(files):
    before = set(Path().iterdir())
    for command in [
        "nearest {} --point 0.5,0.5 -k 3",
        "nearest {} --self --where 'kind != @kind'",
        "within {} --point x=0.5,y=0.5 --radius 0.2 --sort",
        "box {} --low 0,0 --high 0.3,0.3,-9 --sort",
        "pairs {0} {0} --radius 0.02 --sort",
        "predict {} --from queries.csv --column kind --where 'kind != @kind' -k 1,3",
    ]:
        from_file, from_index = (run(f"{command.format(name)} --axes x,y") for name in ("points.csv", "points.h5"))
        assert from_file == from_index and from_file.count("\n") > 3
    assert set(Path().iterdir()) == before


def test_options_about_a_file_reach_the_one_in_place_of_the_index():
    Path("odd.csv").write_text("e,n\n0,0\n,1\n5,5\n")
    Path("plain.csv").write_text("x,y\n0,0\n5,5\n")
    with h5py.File("array.h5", "w") as file:
        file["points"] = [[0.0, 0], [5, 5]]

    assert table("nearest odd.csv --point 4,4 --coords e,n --skip-invalid")["id"] == ["2"]
    assert table("nearest odd.csv --from odd.csv --coords e,n --skip-invalid")["id"] == ["0", "", "2"]
    assert table("nearest plain.csv --from odd.csv --coords e,n --skip-invalid")["id"] == ["0", "", "1"]
    assert table("nearest - --point 4,4", stdin="x,y\n0,0\n5,5\n")["id"] == ["1"]
    assert table("nearest array.h5 --point 4,4")["id"] == table("nearest array.h5:/points --point 4,4")["id"] == ["1"]


@pytest.mark.parametrize(
    "command, message",
    [
        ("nearest points.h5 --self --unique --max-distance 1", "only with --point or --from"),
        ("nearest points.h5 --point 0,0,0 --unique", "--unique needs a max_distance"),
        ("nearest points.h5 --point 0,0,0 --where 'kind == @kind'", "the queries have only"),
        ("nearest points.h5 --from points.csv --max-distance @absent", "absent"),
        ("nearest points.h5 --point 0 --axes x,y", "--axes has 2"),
        ("nearest points.csv --self -o points.csv", "also read as input"),
        ("nearest - --from -", "standard input"),
        ("predict points.h5 --self --column kind -k 1,2 --probabilities", "one value of -k"),
        ("predict points.h5 --self --column kind -k 0,2", "-k must be"),
    ],
)
def test_a_join_that_makes_no_sense_is_refused(files, command, message):
    result = attempt(command)

    assert result.exit_code and message in result.stderr


def test_leave_one_out_tries_each_k(rng):
    points = rng.random((200, 2))
    labels, own = (points.sum(axis=1) * 2 + rng.random(200)).astype(int), np.arange(200)
    save("points.csv", x=points[:, 0], y=points[:, 1], label=labels)
    expected = {k: brute.classify(points, labels, points, k, exclude=own) for k in (1, 7)}

    found = table("predict points.csv --self --column label -k 1,7")
    assert [numbers(found[name]) for name in ("query", "label_k1", "label_k7")] == [own.tolist(), *expected.values()]
    lines = run("predict points.csv --self --column label -k 1,7 --score").splitlines()
    assert lines == [f"k={k} accuracy {np.mean(labels == votes):.6f}" for k, votes in expected.items()]
    means = numbers(table("predict points.csv --self --column label --regress")["label"])
    np.testing.assert_allclose(means, brute.regress(points, labels, points, 5, exclude=own))


@pytest.mark.parametrize(
    "stretch, built, asked, is_advised",
    [(300, "", "", True), (30, "", "", False), (300, "--scale standard", "", False), (300, "", "--axes x,z", False)],
)
def test_uneven_axes_get_a_remark(rng, stretch, built, asked, is_advised):
    save("points.csv", x=rng.random(99), y=rng.random(99) * stretch, z=[0.1] * 99, label=[1] * 99)
    run(f"build points.h5 points.csv {built}")

    assert ("--scale standard" in attempt(f"predict points.h5 --self --column label {asked}").stderr) == is_advised
