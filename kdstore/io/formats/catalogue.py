"""What astropy's tables declare, whether they are in memory or come from a file."""

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from kdstore.common.messages import listing, show
from kdstore.common.units import is_astropy
from kdstore.errors import InputError
from kdstore.io import tables
from kdstore.io.formats import fits_notes
from kdstore.io.formats.damage import damage_reported
from kdstore.io.formats.frames import Frame, frame_in, with_frames
from kdstore.io.mixins import offline
from kdstore.io.model import Layout, RawChunk, ReadRequest, TablePart

Columns = Mapping[str, Any]
_MAIN_UCDS = (("pos.eq.ra;meta.main", "pos_eq_ra_main"), ("pos.eq.dec;meta.main", "pos_eq_dec_main"))


def table_part(
    table: Any, request: ReadRequest, note: str = "", frames: Mapping[str, Frame] | None = None
) -> TablePart:
    columns = tables.columns_by_name(table)
    part = tables.table_part(columns, request.chunk_bytes)
    return described(part._replace(note=note), columns, table.meta, frames)


def streamed_part(head: Columns, pieces: Callable[[Collection[str]], Iterator[Columns]], note: str) -> TablePart:
    """Return a table that comes in pieces. `head` has its columns; `pieces` is told which plain ones are wanted."""
    plain, units = tables.without_units(head)
    tables.check_names(list(plain))

    def batches(coordinates: Sequence[str], others: Sequence[str]) -> Iterator[RawChunk]:
        wanted = [*coordinates, *others]
        for piece in pieces(wanted):
            columns, _ = tables.without_units(piece)
            yield RawChunk({name: columns[name] for name in wanted})

    return TablePart(list(plain), batches, note=note, units=units, frames=tables.turned_frames(head, plain))


def described(
    part: TablePart, columns: Columns, meta: Mapping[str, Any], frames: Mapping[str, Frame] | None = None
) -> TablePart:
    """Add what a table's own `columns` and keywords declare. `frames` has the frame of a column, over the keywords."""
    # VizieR quotes the units that aren't standard, as "h:m:s".
    units = {name: bare for name, unit in part.units.items() if (bare := unit.strip("\"' ")).strip("-")}
    declared = position_in(part.names, columns) or _main_position(columns)
    part = fits_notes.applied(part._replace(units=units, declared=declared), meta)
    if frames is None:
        frames = dict.fromkeys(columns, frame) if (frame := frame_in(meta)) else {}
    return with_frames(part, {name: frame for name, frame in frames.items() if name in part.names})


def position_in(plain: Collection[str], original: Collection[str]) -> Layout | None:
    """Return the coordinates that came out of a SkyCoord or an EarthLocation, if just one kind did."""
    added = set(plain) - set(original)
    layouts = [Layout("sky", 2, ("ra", "dec")), Layout("earth", 2, ("lat", "lon"))]
    found = [layout for layout in layouts if added.issuperset(layout.names or ())]
    return found[0] if len(found) == 1 else None


def _main_position(columns: Columns) -> Layout | None:
    """Return the coordinates that UCDs mark as a table's main ones."""
    metas = {name: column.info.meta for name, column in columns.items() if is_astropy(column, "BaseColumn", "Quantity")}
    ucds = {name: str(meta.get("ucd")) for name, meta in metas.items() if meta}
    ra, dec = ([name for name, ucd in ucds.items() if ucd.lower().replace(" ", "") in main] for main in _MAIN_UCDS)
    return Layout("sky", 2, (ra[0], dec[0])) if len(ra) == len(dec) == 1 else None


@contextlib.contextmanager
def parsing(kind: str) -> Iterator[None]:
    """Wrap astropy's reading of a file. Its warnings are of breaches of standards, which few real files are without."""
    with damage_reported(kind), offline(), warnings.catch_warnings(action="ignore"):
        yield


def chosen_table(names: Mapping[int, str], wanted: str | None) -> int:
    """Return which of a file's tables to read, given the number and name of each."""
    found = [number for number, name in names.items() if not wanted or wanted.lower() in (str(number), name.lower())]
    if len(found) == 1:
        return found[0]
    if not names:
        raise InputError("it holds no table")
    problem = f"there is no table {show(wanted)}" if not found else "can't tell which table has the points"
    known = listing([f"[{number}] {name}".strip() for number, name in names.items()])
    raise InputError(f"{problem}; the tables are {known}; name one as FILE[number] or FILE:name")
