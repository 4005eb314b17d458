"""What an index declares stays with its points, through appends and exports."""

import pytest

import kdstore
from kdstore import InputError

POINTS = {"x": [0.25, 0.5], "y": [0.5, 0.75]}


@pytest.mark.parametrize("what", ["period", "scale"])
@pytest.mark.parametrize("own", [None, [3, 2]])
def test_another_period_or_scale_is_refused(tmp_path, what, own):
    index, other = kdstore.build(None, POINTS, **{what: own}), kdstore.build(None, POINTS, **{what: [2, 3]})
    other.export(exported := tmp_path / "other.parquet", ids=False)
    for points in (other, other.get([0]), exported, [POINTS, other], [index, other]):
        with pytest.raises(InputError, match=rf"with the {what} \[2.0, 3.0\]"):
            index.append(points)
    with pytest.raises(InputError, match=what):
        kdstore.build(None, [index, other])
    assert len(index) == 2


@pytest.mark.parametrize("what", ["period", "scale"])
def test_the_same_period_or_scale_is_taken_in_any_order_of_the_axes(what):
    index = kdstore.build(None, POINTS, **{what: [2, 3]})
    turned = kdstore.build(None, POINTS, coords=["y", "x"], **{what: [3, 2]})
    assert index.append([POINTS, turned, kdstore.build(None, POINTS)]) == range(2, 8)
    assert kdstore.build(None, [index, turned], **{what: 5}).info()[what] == [5, 5]
    with pytest.raises(InputError, match=what):
        index.append(kdstore.build(None, POINTS, coords=["y", "x"], **{what: [2, 3]}))


def test_periods_and_scales_are_compared_in_the_index_s_units():
    index = kdstore.build(None, {"x (m)": [1.0], "y (m)": [1.0]}, period=[2000, 5])
    other = kdstore.build(None, {"x (km)": [1.0], "y (m)": [1.0]}, period=[2, 5])
    assert index.get(index.append(other)).points.tolist() == [[1000, 1]]


@pytest.mark.parametrize("extension", ["parquet", "gpkg", "fits"])
def test_keep_never_drops_withheld_from_an_export(tmp_path, extension):
    import laspy

    cloud = laspy.create(point_format=6)
    cloud.x, cloud.y, cloud.z, cloud.withheld = [0, 1], [0, 1], [0, 1], [0, 1]
    index = kdstore.build(None, cloud)
    for turn in range(2):
        index.export(exported := tmp_path / f"{turn}.{extension}", ids=False)
        index = kdstore.build(None, exported, keep=["intensity"])
        assert index.get([0, 1])["withheld"].tolist() == [False, True]


@pytest.mark.parametrize("extension", ["parquet", "fits"])
def test_a_plain_column_called_withheld_can_be_left_out(tmp_path, extension):
    kdstore.build(None, POINTS, values={"withheld": True}).export(exported := tmp_path / f"a.{extension}")
    assert kdstore.build(None, exported, keep=[]).info()["columns"] == {}
