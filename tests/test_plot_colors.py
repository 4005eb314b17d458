"""Pictures whose points are coloured by a column."""

import matplotlib
import numpy as np
import pytest
from test_cli import attempt, folder, run  # noqa: F401
from test_plot import artists, drawn, splits, spots

import kdstore
from kdstore.plot import save


def line(values):
    return kdstore.build(None, {"x": np.arange(len(values)), "y": np.zeros(len(values)), "v": values})


def legend(ax):
    return [text.get_text() for key in artists(ax, "categories") for text in key.get_texts()]


def test_numbers_get_a_colour_bar_and_the_missing_are_grey():
    ax = drawn(line([1.5, None, -1.0, np.nan, 4.0]), color="V")

    [dots] = artists(ax, "points")
    assert dots.get_array().tolist() == [1.5, -1, 4] and dots.colorbar.ax.get_ylabel() == "v"
    assert spots(ax, "grey")[:, 0].tolist() == [1, 3] and not legend(ax) and not splits(ax)


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        (["oak", "elm", None, "oak"], ["elm", "oak", "missing"]),
        ([True, False, None, True], ["False", "True", "missing"]),
        ([5, 0, -1, 5], ["0", "5", "noise (-1)"]),
    ],
)
def test_each_category_has_the_colour_that_the_legend_shows(values, labels):
    ax = drawn(line(values), 2 * [0], color="v")

    [key], [dots] = artists(ax, "categories"), artists(ax, "points")
    shown = {label: tuple(mark.get_color()) for label, mark in zip(labels[:2], key.legend_handles, strict=False)}
    assert legend(ax) == labels and spots(ax, "grey")[:, 0].tolist() == [2] and len(set(shown.values())) == 2
    assert list(map(tuple, dots.get_facecolor())) == [shown[str(values[int(x)])] for x in spots(ax, "points")[:, 0]]
    assert ax.get_legend().get_texts()[0].get_text() == "query"


def test_many_whole_numbers_are_categories_only_if_they_are_labels_or_said_to_be():
    index = line(np.arange(40) * 100)
    index.cluster(0.5, store="group")

    assert not legend(drawn(index, color="v")) and not legend(drawn(index, color="group", categorical=False))
    assert len(legend(drawn(index, color="group"))) == len(legend(drawn(index, color="v", categorical=True))) == 12


def test_text_stays_text(tmp_path):
    names = [r"$\nonsense$", "_hidden", "<b>"]
    index = kdstore.build(None, [[0], [1], [2]], values={"$a^$": names, "$b^$": [0.5, 1, 2]})

    with matplotlib.rc_context({"svg.fonttype": "none"}):
        for name, expected in [("$a^$", ["$a^$", *names[:2], "&lt;b&gt;"]), ("$b^$", ["$b^$"])]:
            save(index, tmp_path / "text.svg", color=name)
            assert all(f">{text}</text>" in (tmp_path / "text.svg").read_text("utf-8") for text in expected)


def test_times_coordinates_and_an_empty_index_are_drawn(tmp_path):
    index = line(np.array(["2020-01-01", "NaT", "2024-01-01"], "M8[s]"))
    save(index, tmp_path / "times.png", color="v")

    assert np.ptp(artists(drawn(index, color="v"), "points")[0].get_array()) == 1461
    assert artists(drawn(index, color="x"), "points")[0].get_array().tolist() == [0, 1, 2]
    index.delete([0, 1, 2])
    for categorical in (False, True):
        assert len(spots(drawn(index, color="v", categorical=categorical), "points")) == 0


def test_the_command_colours_and_refuses():
    line(["a", "b"]).save("line.h5")

    assert run("plot line.h5 --color v -o v.png") == "wrote v.png\n"
    assert "there is no column 'w'" in attempt("plot line.h5 --color w -o w.png").stderr
    assert "'v' holds text" in attempt("plot line.h5 --color v --continuous -o w.png").stderr
    assert "works only with --color" in attempt("plot line.h5 --categorical -o w.png").stderr
