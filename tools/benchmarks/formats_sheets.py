"""Spreadsheets, and angles written as text."""

import functools

import numpy as np

import kdstore


def _check(ours, _, theirs):
    assert len(ours) == len(theirs)
    np.testing.assert_allclose(*(index.get(range(len(ours))).points.tolist() for index in (ours, theirs)), atol=1e-9)


def _by_calamine(path):
    from python_calamine import CalamineWorkbook

    names, *rows = CalamineWorkbook.from_path(path).get_sheet_by_index(0, load_merged_cells=False).to_python()
    return kdstore.build(None, dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True)))


def excel(bench):
    if not bench.wants("Excel"):
        return
    import openpyxl

    for count in (1000, bench.size(100_000)):
        path, book = bench.folder / "sites.xlsx", openpyxl.Workbook(write_only=True)
        sheet = book.create_sheet()
        sheet.append(["name", "x", "y", "floor"])
        for row, (x, y) in enumerate(np.random.default_rng(0).random((count, 2)).tolist()):
            sheet.append([f"site {row}", x, y, row % 40])
        book.save(path)
        ours, peers = functools.partial(kdstore.build, None, path), {"calamine": functools.partial(_by_calamine, path)}
        bench.race("reading formats", f"Excel, {count:,} rows", 1, ours, peers, _check)


def _by_astropy(table):
    from astropy.coordinates import Angle

    return kdstore.build(None, {"ra": Angle(table["ra"], "hourangle").deg, "dec": Angle(table["dec"], "deg").deg})


def angles(bench):
    if not bench.wants("angles"):
        return
    count = bench.size(20_000)
    parts = np.random.default_rng(0).integers([24, 60, 60], size=(count, 3)).tolist()
    table = {name: [f"{sign}{a:02}:{b:02}:{c:02}.5" for a, b, c in parts] for name, sign in (("ra", ""), ("dec", "-"))}
    ours, peers = functools.partial(kdstore.build, None, table), {"astropy": functools.partial(_by_astropy, table)}
    bench.race("reading formats", f"angles as text, {count:,} rows", 1, ours, peers, _check)


SUITES = {"formats": [excel, angles]}
