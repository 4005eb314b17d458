"""What an HDF5 file says of its numbers is applied, or the file is refused."""

import h5py
import numpy as np
import pandas as pd
import pytest

import kdstore
from kdstore import InputError

pytestmark = pytest.mark.filterwarnings("ignore:skipped 1 row")


def saved(folder, array, **attributes):
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("points", data=array).attrs.update(attributes)
    return folder / "a.h5"


def test_scales_offsets_and_units_are_applied(tmp_path, path):
    source = saved(tmp_path, np.array([[2, 4]], ">i2"), scale_factor=0.5, add_offset=[10, 20], units=np.bytes_("km"))

    with h5py.File(source) as file:
        for points in source, file["points"]:
            index = kdstore.build(path, points, overwrite=True)
            assert (index.get([0]).points.tolist(), index.info()["unit"]) == ([[11, 22]], "km")


@pytest.mark.parametrize("attribute", [{"_FillValue": -999.9}, {"missing_value": [7, -999.9]}, {"valid_range": [0, 9]}])
def test_fill_values_are_missing(tmp_path, path, attribute):
    source = saved(tmp_path, np.array([[1, 2], [3, -999.9]], "f4"), scale_factor=2, **attribute)

    with pytest.raises(InputError, match="row 1.*skip.invalid"):
        kdstore.build(path, source)
    assert len(kdstore.build(path, source, skip_invalid=True)) == 1


def test_datasets_that_are_columns_are_decoded_too(tmp_path, path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"], file["y"], file["heat"] = [1, 2], [3, 4], np.array([-2, -1], "i1")
        file["heat"].attrs.update(_Unsigned="true", _FillValue=np.int8(-1), scale_factor=0.5, units="K")
        index = kdstore.build(path, file)

    assert (index.get([0, 1])["heat"].tolist(), index.info()["column_units"]) == ([127, None], {"heat": "K"})


@pytest.mark.parametrize(
    ("array", "attribute"),
    [
        (np.zeros(2, [("x", "f8"), ("y", "f8")]), {"scale_factor": 2}),
        (np.zeros((2, 2)), {"scale_factor": "2"}),
        (np.zeros((2, 2)), {"add_offset": [1, 2, 3]}),
    ],
)
def test_attributes_that_cannot_be_applied_are_refused(tmp_path, path, array, attribute):
    with pytest.raises(InputError, match=next(iter(attribute))):
        kdstore.build(path, saved(tmp_path, array, **attribute))


@pytest.mark.parametrize("layout", ["fixed", "table"])
def test_a_file_from_pandas_is_refused_with_the_way_out(tmp_path, path, layout):
    pytest.importorskip("tables")
    pd.DataFrame({"x": [1.0], "y": [2.0], "weight": [3.0]}).to_hdf(tmp_path / "a.h5", key="frame", format=layout)

    for source in tmp_path / "a.h5", f"{tmp_path}/a.h5:/frame":
        with pytest.raises(InputError, match="read_hdf"):
            kdstore.build(path, source)
