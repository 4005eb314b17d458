"""The commands that answer about neighbourhoods, compared with brute force."""

# ruff: noqa: F811  (the fixtures are imported)
from contextlib import nullcontext
from pathlib import Path

import brute
import numpy as np
import pyarrow.json
import pyarrow.parquet as pq
import pytest
from test_cli import asked, attempt, folder, numbers, points, run, save, table, towns  # noqa: F401

import kdstore
from kdstore.cli import answering, delivering


def floats(cells):
    return np.array([float(cell or "nan") for cell in cells])


def aggregates(points, queries, how, power=0, **options):
    near = brute.neighbourhoods(points, queries, **options)
    return [brute.aggregate(points.sum(axis=1)[rows], found, how, power) for rows, found in near]


@pytest.mark.parametrize("words", ["height mean", "--column height --how mean", "height --how mean"])
def test_queries_are_aggregated_across_chunks_with_their_columns(points, asked, words):
    found = table(f"aggregate cloud.h5 {words} --from asked.csv --radius 0.4 -p 1 --carry big")

    assert list(found) == ["query", "mean_height", "query_big"] and "" in found["mean_height"]
    assert [int(cell) - 2**62 for cell in found["query_big"]] == numbers(found["query"]) == list(range(60))
    np.testing.assert_allclose(floats(found["mean_height"]), aggregates(points, asked, "mean", radius=0.4, p=1))


def test_stored_points_are_answered_in_id_order_and_stored_alike(points):
    run("delete cloud.h5 --ids 0,7")
    ids = np.delete(np.arange(300), [0, 7])
    command = "aggregate cloud.h5 height sum -k 4 --exclude-self --weights distance --power 2"
    expected = aggregates(points[ids], points[ids], "sum", 2, k=4, ids=ids, own=ids, include_self=False)

    found = table(f"{command} --self --columns side")
    assert list(found) == ["id", "side", "sum_height"] and numbers(found["id"]) == ids.tolist()
    np.testing.assert_allclose(floats(found["sum_height"]), expected)
    assert run(f"{command} --store total --memory 1MB") == "stored total for 298 points of cloud.h5\n"
    np.testing.assert_allclose(kdstore.open("cloud.h5").get(ids)["total"], expected)


def test_a_count_needs_no_column_and_takes_axes_and_a_filter(points):
    found = table("aggregate cloud.h5 count --point 1 --axes y --radius 2 --where 'x > 0'")

    assert found == {"query": ["0"], "count": [str(((abs(points[:, 1] - 1) <= 2) & (points[:, 0] > 0)).sum())]}


def test_density(points, asked):
    found = table("density cloud.h5 --from asked.csv --bandwidth 2 --kernel tophat")

    expected = (brute.distances(points, asked) < 2).mean(axis=1) / (4 * np.pi)
    np.testing.assert_allclose(floats(found["density"]), expected)


def test_shapes_are_written_and_stored(points):
    near = brute.neighbourhoods(points, points, k=6)
    expected = [np.linalg.eigvalsh(np.cov(points[rows].T, bias=True))[-1] for rows, _ in near]

    found = table("shape cloud.h5 --self -k 6 --features eigenvalues,counts")
    assert list(found) == ["id", "eigenvalue_1", "eigenvalue_2", "counts"]
    np.testing.assert_allclose(floats(found["eigenvalue_1"]), expected)
    run("shape cloud.h5 -k 6 --store eigenvalues,normals")
    np.testing.assert_allclose(floats(table("export cloud.h5")["eigenvalue_1"]), expected)
    assert list(table("shape cloud.h5 --point 0,0 -k 6"))[-1] == "verticality"


@pytest.mark.parametrize(
    ("options", "edges"),
    [("0,0.5,2", [0, 0.5, 2]), ("0,0.4 --bins 4", [0, 0.1, 0.2, 0.3, 0.4]), ("0.1,10 --bins 2 --log", [0.1, 1, 10])],
)
def test_pairs_are_counted_in_bins(points, options, edges):
    found = table(f"count-pairs cloud.h5 --edges {options}")

    assert (numbers(found["low"]), numbers(found["high"])) == (edges[:-1], edges[1:])
    distances = brute.distances(points, points)[np.triu_indices(300, 1)]
    assert numbers(found["count"]) == np.histogram(distances, edges)[0].tolist()


def test_pairs_with_a_file_are_weighed(points, asked):
    found = table("count-pairs cloud.h5 asked.csv --edges -1,1 --weights x --other-weights height")

    expected = asked.sum(axis=1) @ (brute.distances(points, asked) <= 1) @ points[:, 0]
    np.testing.assert_allclose(floats(found["weight"]), [expected])


def test_clusters_are_written_and_stored(points):
    expected = brute.cluster(points, 0.5, 4).tolist()

    run("cluster cloud.h5 --radius 0.5 --min-points 4 --store cluster")
    found = table("cluster cloud.h5 --self --radius 0.5 --min-points 4 --columns '*'")
    assert list(found) == ["id", "x", "y", "side", "height", "stored_cluster", "cluster"]
    assert numbers(found["cluster"]) == numbers(found["stored_cluster"]) == expected


def test_a_file_of_points_stands_for_the_index(points):
    save("odd.csv", a=points[:, 0], b=points[:, 1])

    assert numbers(table("thin odd.csv --coords a,b --radius 1")["id"]) == brute.thin(points, 1).tolist()
    assert numbers(table("cluster odd.csv --coords a,b --radius 0.5")["cluster"]) == list(brute.cluster(points, 0.5, 1))
    assert numbers(table("aggregate odd.csv count --coords a,b --self -k 3")["count"]) == [3] * 300
    assert "--store needs an index" in attempt("cluster odd.csv --radius 1 --store c").stderr


def test_distances_take_units(towns):
    assert table("cluster towns.h5 --radius 200km")["cluster"] == ["0", "0", "1"]
    assert table("thin towns.h5 --radius 200km")["name"] == ["East", "Paris"]
    assert table("count-pairs towns.h5 --edges 0,200km --bins 2") == {
        "low": ["0", "100000"],
        "high": ["100000", "200000"],
        "count": ["0", "1"],
    }


@pytest.mark.parametrize("extension", ["csv", "jsonl", "parquet", "geoparquet", "gpkg", "npz", "laz", "fits"])
@pytest.mark.parametrize("whom", ["--self --columns x,y", "--from grid.csv --carry x,y"])
def test_every_format_holds_the_answers(extension, whom):
    save("grid.csv", x=[0.5, 1.5, 9.5], y=[0.5, 0.5, 0.5], height=[1.0, 2.0, 4.0])
    run(f"aggregate grid.csv height sum {whom} --radius 1 -o out.{extension}")

    written, is_plain = f"out.{extension}", "--from" in whom and extension not in ("geoparquet", "gpkg", "laz")
    if extension in ("jsonl", "npz"):  # which kdstore doesn't read
        written = dict(np.load(written)) if extension == "npz" else pyarrow.json.read_json(written)
    rows = kdstore.build(None, written, coords=["query_x", "query_y"] if is_plain else None).get([0, 1, 2])
    assert rows["sum_height"].tolist() == [3, 3, 4] and rows.points[:, 0].tolist() == [0.5, 1.5, 9.5]


def test_a_skipped_query_has_no_answer_and_no_place(points):
    Path("holes.csv").write_text("x,y\n,1\n0,0\n")
    run("aggregate cloud.h5 height max -k 1 --from holes.csv --skip-invalid -o out.geoparquet")

    written = pq.read_table("out.geoparquet").to_pydict()
    assert [[cell is None for cell in written[name]] for name in ("geometry", "max_height")] == [[True, False]] * 2


def test_thinned_and_labelled_scans_keep_their_fields_and_header(rng):
    import laspy
    import pyproj

    scan = laspy.create(point_format=6)
    scan.header.add_crs(pyproj.CRS("EPSG:2154"))
    scan.x, scan.y, scan.z = rng.random((3, 400)) * 10
    scan.intensity = np.arange(400)
    scan.write("scan.laz")
    run("thin scan.laz --radius 150cm -o kept.laz")
    run("cluster scan.laz --radius 1 -o labelled.laz")

    kept, labelled = laspy.read("kept.laz"), laspy.read("labelled.laz")
    assert kept.points.array.tolist() == scan.points.array[brute.thin(scan.xyz, 1.5)].tolist()
    assert labelled["cluster"].tolist() == kdstore.build(None, scan).cluster(1).tolist()
    assert labelled.intensity.tolist() == list(range(400))
    assert kept.header.parse_crs().to_epsg() == labelled.header.parse_crs().to_epsg() == 2154


COMMANDS = [
    "aggregate cloud.h5 height mean -k 2 --self",
    "density cloud.h5 --bandwidth 1 --self",
    "shape cloud.h5 -k 4 --self",
    "cluster cloud.h5 --radius 1",
    "thin cloud.h5 --radius 1",
]


@pytest.mark.parametrize("command", COMMANDS)
def test_an_empty_index_gives_a_header(points, command):
    header = list(table(command))
    run("delete cloud.h5 --where 'id >= 0'")

    assert table(command) == {name: [] for name in header}


@pytest.mark.parametrize("command", [*COMMANDS, "count-pairs cloud.h5 --edges 0,1"])
def test_the_work_reports_its_progress(points, command, monkeypatch):
    heard = []
    for module in (answering, delivering):
        monkeypatch.setattr(module, "progress_bars", lambda wanted=True: nullcontext(heard.append))
    run(command)

    assert (300, 300) in [(step.done, step.total) for step in heard]


@pytest.mark.parametrize(
    ("command", "status", "complaint"),
    [
        ("aggregate cloud.h5 height --self -k 1", 2, "give a COLUMN and then one of count"),
        ("aggregate cloud.h5 height mean --self", 2, "give -k, --radius or both"),
        ("aggregate cloud.h5 height mean -k 1", 2, "exactly one of --point, --from and --self"),
        ("aggregate cloud.h5 weight mean -k 1 --self", 1, "there is no column 'weight'"),
        ("aggregate cloud.h5 count -k 1 --point 0,0 --store n", 2, "--store works only with the stored points"),
        ("aggregate cloud.h5 count -k 1 --point 0,0 --exclude-self", 2, "--exclude-self works only with --self"),
        ("density cloud.h5 --bandwidth 1 --store d -o d.csv", 2, "-o works only with a table"),
        ("density cloud.h5 --bandwidth 1km --self", 1, "--bandwidth must be"),
        ("shape cloud.h5 -k 3 --store roundness", 1, "--store must be 'counts' or"),
        ("count-pairs cloud.h5 --edges 0,1 --bins 3 --log", 1, "--edges must be finite and above 0"),
        ("count-pairs cloud.h5 --edges 0,1,2 --bins 3", 2, "--bins works only with two --edges"),
        ("count-pairs cloud.h5 --edges 0,1 -o pairs.laz", 1, "these rows have no coordinates"),
        ("cluster cloud.h5 --radius 1 --coords x,y", 2, "--coords works only with a file of points"),
        ("cluster cloud.h5 --radius 1 --store x", 1, "coordinate"),
        ("thin cloud.h5 --radius 1 -o cloud.h5", 1, "cloud.h5"),
    ],
)
def test_a_mistake_is_one_line_and_changes_nothing(points, command, status, complaint):
    before = Path("cloud.h5").read_bytes()
    result = attempt(command)

    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (status, "", 1)
    assert complaint in result.stderr
    assert Path("cloud.h5").read_bytes() == before and [path.name for path in Path().iterdir()] == ["cloud.h5"]
