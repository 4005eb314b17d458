"""Astronomers' files and packed HDF5, against astropy and h5py. A peer builds on the arrays that it read."""

import functools

import h5py
import numpy as np
from astropy.table import MaskedColumn, Table

import kdstore

READERS = {  # astropy's name for each format, and the rows of its large case
    "fits": ("fits", 1_000_000),
    "vot": ("votable", 20_000),
    "ecsv": ("ascii.ecsv", 50_000),
    "tbl": ("ascii.ipac", 20_000),
}


def _stars(count):
    rng = np.random.default_rng(0)
    table = Table({"ra": rng.uniform(0, 360, count), "dec": rng.uniform(-90, 90, count)}, units=["deg", "deg"])
    table["source_id"], table["name"] = np.arange(count) + 2**60, np.arange(count).astype("S8")
    table["flux"] = MaskedColumn(rng.random(count, np.float32), mask=rng.random(count) < 0.1, unit="mJy")
    return table


def _built(bench, points):
    with kdstore.build(bench.folder / "astro.h5", points, overwrite=True) as index:
        return len(index)


def _by_astropy(bench, path, kind):
    return _built(bench, {name: column.data for name, column in Table.read(path, format=kind).columns.items()})


def _same(ours, _, theirs):
    assert ours == theirs


def reading(bench):
    for extension, (kind, large) in READERS.items():
        for count in (1000, bench.size(large)):
            if bench.wants(case := f"{kind.removeprefix('ascii.').upper()}, {count:,} rows"):
                path = bench.folder / f"stars.{extension}"
                _stars(count).write(path, format=kind, overwrite=True)
                ours, peer = functools.partial(_built, bench, path), functools.partial(_by_astropy, bench, path, kind)
                bench.race("reading formats", case, 1, ours, {"astropy": peer}, _same)
                if count > 1000 and kind != "votable":
                    bench.heap_of_conversion(case, path, bench.folder / "astro.h5")


def packed_hdf5(bench):
    path = bench.folder / "packed.h5"

    def by_h5py():
        with h5py.File(path) as file:
            stored = file["points"][:]
            return _built(bench, np.where(stored == -1, np.nan, stored * 0.01))

    for count in (1000, bench.size(1_000_000)):
        if bench.wants(case := f"packed HDF5, {count:,} rows"):
            with h5py.File(path, "w") as file:
                file["points"] = np.random.default_rng(0).integers(10**6, size=(count, 3), dtype="i4")
                file["points"].attrs.update(scale_factor=0.01, _FillValue=-1)
            bench.race("reading formats", case, 1, lambda: _built(bench, path), {"h5py": by_h5py}, _same)


def writing(bench):
    """The peer also reads the rows from the index, and holds them all."""
    ours, theirs = bench.folder / "ours.fits", bench.folder / "theirs.fits"

    def by_astropy(index):
        rows = index.get(np.arange(len(index)))
        columns = {name: rows[name] for name in ("ra", "dec", "source_id", "flux")}
        Table({"id": rows.ids, **columns, "name": rows["name"].astype("S")}, copy=False).write(theirs, overwrite=True)

    def check(*_):
        assert Table.read(ours)["flux"].count() == Table.read(theirs)["flux"].count()

    for count in (1000, bench.size(1_000_000)):
        if bench.wants(case := f"FITS, {count:,} rows"):
            with bench.stored(_stars(count)) as index:
                export, peer = functools.partial(index.export, ours), functools.partial(by_astropy, index)
                bench.race("writing formats", case, 1, export, {"astropy": peer}, check)
                if count > 1000:
                    bench.heap_of_conversion(case, index.path, ours)


SUITES = {"formats": [reading, packed_hdf5, writing]}
