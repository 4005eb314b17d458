import sys
from xml.etree import ElementTree

import brute
import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure

import kdstore
from kdstore.plot import plot, save, scene

TEXTBOOK = np.array([(3, 2), (7, 3), (4, 6), (5, 7), (8, 9), (11, 5), (12, 8), (13, 1), (14, 4), (14, 10)])


def drawn(index, *arguments, **options):
    return plot(index, *arguments, ax=Figure().add_subplot(), **options)


def artists(ax, gid):
    return [artist for artist in ax.get_children() if artist.get_gid() == gid]


def spots(ax, gid):
    return np.asarray(artists(ax, gid)[0].get_offsets())


def splits(ax):
    return artists(ax, "splits")[0].get_segments()


def rim(ax):
    curve = artists(ax, "ball")[0].get_xydata()
    return curve[~np.isnan(curve[:, 0])]


@pytest.mark.parametrize("p", [1, 2, 3, 200, np.inf])
def test_the_ball_has_the_shape_of_the_norm_and_holds_the_neighbours(p):
    ax = drawn(kdstore.build(None, TEXTBOOK), (9, 6), k=3, p=p)
    [distances], [ids] = brute.nearest(TEXTBOOK, (9, 6), 3, p=p)

    assert spots(ax, "points").tolist() == TEXTBOOK.tolist()
    assert spots(ax, "neighbors").tolist() == TEXTBOOK[ids].tolist()
    np.testing.assert_allclose(brute.distances(rim(ax), (9, 6), p=p), distances[-1])
    assert ax.get_aspect() == 1


def test_a_tiny_set_shows_each_split_across_its_own_cell():
    ax = drawn(kdstore.build(None, TEXTBOOK))
    (left, right), (bottom, top) = ax.get_xlim(), ax.get_ylim()

    assert [line.tolist() for line in splits(ax)] == [
        [[7.5, bottom], [7.5, top]],
        [[left, 4.5], [7.5, 4.5]],
        [[7.5, 4.5], [right, 4.5]],
        [[11.5, 4.5], [11.5, top]],
    ]
    assert len(splits(drawn(kdstore.build(None, TEXTBOOK), depth=0))) == 1


def test_a_large_index_is_drawn_from_a_sample_and_its_upper_nodes(rng, monkeypatch):
    monkeypatch.setattr(scene, "SAMPLE", 1000)
    monkeypatch.setattr(scene, "MOST_NODES", 1000)
    index = kdstore.build(None, rng.random((2**16, 2)))
    ax = drawn(index)

    assert len(spots(ax, "points")) == pytest.approx(1000, rel=0.1)
    assert len(splits(ax)) == 127
    with pytest.raises(kdstore.InputError, match="smaller depth"):
        drawn(index, depth=30)


def test_a_small_ball_is_zoomed_in_on_with_every_point_and_split_around_it(rng):
    points = rng.random((100_000, 2))
    ax = drawn(kdstore.build(None, points), (0.3, 0.6), k=3)
    low, high = np.transpose([ax.get_xlim(), ax.get_ylim()])

    assert 0.09 < np.ptp(rim(ax)[:, 0]) / (high - low)[0] < 1
    assert sorted(spots(ax, "points").tolist()) == sorted(points[brute.in_box(points, low, high)].tolist())
    assert len(splits(ax)) >= 3


def test_axes_are_chosen_by_name_or_number_and_names_stay_plain_text(rng, tmp_path):
    table = {name: rng.random(50) for name in ["a", r"$\oops{$", "c"]}
    index = kdstore.build(None, table, coords=list(table))
    ax = drawn(index, axes=(2, r"$\oops{$"))

    assert (ax.get_xlabel(), ax.get_ylabel()) == ("c", r"$\oops{$")
    assert spots(ax, "points")[:, 0].tolist() == table["c"].tolist()
    save(index, tmp_path / "plain.png")  # as mathtext, the name would fail to parse


def test_one_dimension_is_a_line_with_an_interval_for_a_ball():
    ax = drawn(kdstore.build(None, [[1], [2], [4], [8]]), [3], k=3)

    assert spots(ax, "points").tolist() == [[1, 0], [2, 0], [4, 0], [8, 0]]
    assert sorted(line[0, 0] for line in splits(ax)) == [1.5, 3, 6]
    assert set(rim(ax)[:, 0]) == {1, 5}


def test_each_segment_has_its_own_colour(rng):
    index = kdstore.build(None, rng.random((3000, 2)))
    index.append(rng.random((100, 2)))

    assert len(np.unique(artists(drawn(index), "splits")[0].get_colors(), axis=0)) == 2


def test_a_periodic_ball_comes_back_in_on_the_other_side():
    ax = drawn(kdstore.build(None, [(0.9, 0.5), (0.5, 0.5)], period=1), (1.1, 0.5))
    centres = [line.get_xydata()[:-1].mean(axis=0).round(6).tolist() for line in artists(ax, "ball")]

    assert ax.get_xlim() == (0, 1)
    assert [0.1, 0.5] in centres and [1.1, 0.5] in centres


@pytest.mark.parametrize(("up", "across", "radius"), [("lat", "lon", brute.EARTH_RADIUS), ("dec", "ra", 180 / np.pi)])
def test_on_a_sphere_the_ball_is_a_true_circle_even_across_the_seam(rng, up, across, radius):
    seam = 180 if up == "lat" else 0
    points = np.column_stack([rng.uniform(40, 70, 90), (rng.uniform(-20, 20, 90) + seam) % 360])
    ax = drawn(kdstore.build(None, {up: points[:, 0], across: points[:, 1]}), {up: 60, across: seam}, k=9)
    [distances], _ = brute.nearest(points, (60, seam), 9, sphere=radius)

    assert (ax.get_xlabel(), ax.get_ylabel()) == (across, up)
    assert np.ptp(ax.get_xlim()) < 50
    assert (len(spots(ax, "points")), len(splits(ax))) == (90, 2)
    np.testing.assert_allclose(brute.distances(rim(ax)[:, ::-1], (60, seam), sphere=radius), distances[-1])


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
@pytest.mark.parametrize("points", [np.empty((0, 2)), [(1, 1)], [(1, 1)] * 300, [(0, 1), (1e140, 1)]])
def test_degenerate_sets_are_drawn(tmp_path, points):
    index = kdstore.build(None, points)

    assert len(spots(drawn(index), "points")) == len(points)
    save(index, tmp_path / "picture.png", point=(1, 1), k=3)


@pytest.mark.parametrize(("name", "start"), [("a.PNG", b"\x89PNG"), ("a.svg", b"<?xml"), ("a.pdf", b"%PDF")])
def test_the_extension_chooses_the_format(tmp_path, name, start):
    save(kdstore.build(None, TEXTBOOK), tmp_path / name)

    assert (tmp_path / name).read_bytes().startswith(start)


def test_without_axes_a_new_figure_is_made():
    matplotlib.use("agg")
    from matplotlib import pyplot

    ax = plot(kdstore.build(None, TEXTBOOK))
    assert ax is pyplot.gca()
    pyplot.close(ax.figure)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.h5", {}, "end it in .png"),
        ("nowhere/a.png", {}, "could not write"),
        ("a.png", {"axes": ("x", "x")}, "two different"),
        ("a.png", {"axes": (0, 2)}, "from 0 to 1"),
        ("a.png", {"axes": ("x", "height")}, "height"),
        ("a.png", {"point": [(1, 2), (3, 4)]}, "one point"),
        ("a.png", {"point": (1, 2), "k": 0}, "k must be"),
        ("a.png", {"depth": -1}, "depth must be"),
    ],
)
def test_bad_arguments_are_explained_and_write_nothing(tmp_path, name, options, message):
    with pytest.raises(kdstore.KDStoreError, match=message):
        save(kdstore.build(None, TEXTBOOK), tmp_path / name, **options)
    assert list(tmp_path.iterdir()) == []


def test_without_matplotlib_the_error_names_the_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)

    with pytest.raises(kdstore.MissingExtraError, match=r"kdstore\[plot\]"):
        save(kdstore.build(None, TEXTBOOK), tmp_path / "a.png")


@pytest.mark.parametrize("odd", ["\x01", "\x1b[2J", "\x0b", "\ufffe", "\uffff", "<&>", "-->"])
@pytest.mark.parametrize("fonttype", ["path", "none"])
@pytest.mark.filterwarnings("ignore:Glyph")
def test_an_svg_is_valid_xml_whatever_the_names(tmp_path, odd, fonttype):
    names = [f"east{odd}", f"{odd}north"]
    index = kdstore.build(None, dict(zip(names, TEXTBOOK.T, strict=True)), coords=names)
    with matplotlib.rc_context({"svg.fonttype": fonttype}):
        save(index, tmp_path / "tree.svg")

    assert ElementTree.parse(tmp_path / "tree.svg").getroot().tag.endswith("svg")
