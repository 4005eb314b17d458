"""Whatever pandas has labelled is matched by label, or refused."""

import numpy as np
import pandas as pd
import pytest

import kdstore

FRAME = pd.DataFrame({"x": [0.0, 1, 2, 3], "y": [0.0, 10, 20, 30], "size": [2, 0, 3, 1]})
SORTED = FRAME.sort_values("size")
XY = FRAME[["x", "y"]]


def rows(index):
    return index.get(range(len(index))).to_pandas()[["x", "y", "size"]].to_numpy().tolist()


def test_where_takes_a_series_only_if_its_labels_are_the_ids_in_order():
    index = kdstore.build(None, FRAME)
    with pytest.raises(kdstore.InputError, match=r"where has the pandas labels \[1, 3, 0, .*to_numpy.*sort_index"):
        index.delete(where=SORTED["size"] > 1)

    assert index.delete(where=(SORTED["size"] > 1).sort_index()) == 2
    assert index.within([0, 0], 99, where=FRAME["x"] >= 0, sort=True).ids.tolist() == [1, 3]


@pytest.mark.parametrize("labels", [range(4), list("abcd"), pd.MultiIndex.from_product([[1, 2], ["a", "b"]])])
@pytest.mark.parametrize("as_values", [lambda size: {"size": size}, pd.Series.to_frame, pd.Series.copy])
@pytest.mark.parametrize("as_points", [pd.DataFrame.copy, dict, lambda frame: [frame[:1], frame[1:]]])
def test_values_are_aligned_with_labelled_points(labels, as_values, as_points):
    frame = FRAME.set_axis(labels)
    points, values = as_points(frame[["x", "y"]]), as_values(frame["size"].sort_values())

    index = kdstore.build(None, points, values=values)
    index.append(points, values=values)
    assert rows(index) == FRAME.to_numpy().tolist() * 2


def test_the_series_of_a_dict_are_aligned_with_its_first_coordinate():
    points = {"size": FRAME["size"], "x": SORTED["x"], "y": FRAME["y"]}
    index = kdstore.build(None, points)

    assert rows(index) == SORTED.to_numpy().tolist()
    assert index.nearest(points).distances.ravel().tolist() == [0] * 4


def test_identical_labels_may_repeat_and_plain_arrays_go_by_position():
    frame = SORTED.set_axis([7, 7, 5, 5])

    for size in (frame["size"], frame["size"].to_numpy()):
        assert rows(kdstore.build(None, frame[["x", "y"]], values={"size": size})) == SORTED.to_numpy().tolist()


@pytest.mark.parametrize(
    ("points", "size"),
    [
        (XY.to_numpy(), SORTED["size"]),
        (XY.to_numpy(), FRAME["size"].set_axis(list("abcd"))),
        (XY, FRAME["size"].set_axis([1, 2, 3, 4])),
        (XY, FRAME["size"].set_axis(list("abcd"))),
        (XY.set_axis([0, 0, 1, 1]), FRAME["size"].set_axis([0, 1, 0, 1])),
        (iter([XY[:2], XY[:1:-1]]), FRAME["size"]),
        ({"x": FRAME["x"].to_numpy(), "y": SORTED["y"]}, 1),
        ({"x": range(4), "y": range(4), "other": SORTED["y"]}, 1),
    ],
)
def test_labels_that_cannot_be_matched_are_refused(path, points, size):
    with pytest.raises(kdstore.InputError, match="pandas labels.*to_numpy"):
        kdstore.build(path, points, values={"size": size})
    assert not path.exists()


def test_a_row_of_a_frame_is_the_values_of_one_point_only():
    index = kdstore.build(None, FRAME)
    index.append(FRAME.loc[2, ["x", "y"]], values=FRAME.loc[2, ["size"]])
    assert rows(index)[-1] == [2, 20, 3]

    with pytest.raises(kdstore.InputError, match="must map names to columns"):
        kdstore.build(None, np.zeros((2, 2)), values=pd.Series({"paris": 1, "rome": 2}))


def test_radii_are_aligned_with_labelled_queries_and_refused_with_plain_ones():
    index, radii = kdstore.build(None, FRAME), SORTED["size"] * 11
    wanted = index.count_within(XY.to_numpy(), radii.sort_index().to_numpy()).tolist()

    assert index.count_within(XY, radii).tolist() == index.within(XY, radii).counts.tolist() == wanted
    assert next(index.iter_within(dict(XY), radii)).counts.tolist() == wanted
    with pytest.raises(kdstore.InputError, match="radius has the pandas labels"):
        index.within(XY.to_numpy(), radii)
    with pytest.raises(kdstore.InputError, match="iterator.*to_numpy"):
        index.within(iter([SORTED]), radii.sort_index())


@pytest.mark.parametrize(
    "form", [pd.DataFrame.copy, dict, lambda frame: [frame[:1], frame[1:]], lambda frame: iter([frame])]
)
def test_high_corners_are_aligned_with_labelled_low_ones_and_refused_with_plain_ones(form):
    index, high = kdstore.build(None, FRAME), form(SORTED[["x", "y"]] + 100)
    low, exact = XY, form(SORTED[["x", "y"]])

    assert index.in_box(low, exact).ids.tolist() == [0, 1, 2, 3]
    assert index.in_box(form(SORTED[["x", "y"]]), XY).ids.tolist() == SORTED.index.tolist()
    with pytest.raises(kdstore.InputError, match="high has the pandas labels"):
        index.count_in_box(low.to_numpy(), high)


@pytest.mark.parametrize("points", [FRAME, XY.to_numpy()], ids=["named", "plain"])
def test_the_axes_of_one_box_are_matched_by_label(points):
    low, high = pd.Series({"x": 0, "y": 0}), pd.Series({"y": 25, "x": 2.5})

    assert kdstore.build(None, points).in_box(low, high, sort=True).ids.tolist() == [0, 1, 2]


def test_one_point_with_its_axes_out_of_order_is_refused():
    with pytest.raises(kdstore.InputError, match="out of order"):
        kdstore.build(None, [[3, 30]]).nearest(pd.Series([30, 3], index=[1, 0]))
