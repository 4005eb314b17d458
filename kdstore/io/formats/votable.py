"""A table of a VOTable file, which astropy reads whole."""

from collections.abc import Sequence
from typing import IO, Any
from xml.parsers import expat

from kdstore.common.messages import show
from kdstore.common.urls import without_secrets
from kdstore.errors import InputError, import_extra
from kdstore.io.formats import catalogue
from kdstore.io.formats.frames import Frame, frame_of, only_frame
from kdstore.io.model import OpenFile, Part


def read(opened: OpenFile) -> Part:
    votable = import_extra("astropy.io.votable", "astro")
    with catalogue.parsing("valid VOTable"):
        _refuse_links(opened.file)
        opened.file.seek(0)
        document = votable.parse(opened.file.read, verify="ignore")
        found = dict(enumerate(document.iter_tables(), 1))
        number = catalogue.chosen_table({place: some.name or "" for place, some in found.items()}, opened.dataset)
        table = found[number].to_table(use_names_over_ids=True)
        frames = _frames(document, found[number], table.colnames)
    return catalogue.table_part(table, opened.request, f"VOTable, {len(table):,} rows", frames)


def _refuse_links(file: IO[bytes]) -> None:
    """Astropy would fetch whatever a STREAM points to, and has no option not to."""

    def check(tag: str, attributes: dict[str, str]) -> None:
        if attributes and tag.endswith("STREAM"):
            for link in (value for name, value in attributes.items() if name.endswith("href")):
                place = show(without_secrets(link))
                raise InputError(f"its rows are kept elsewhere, at {place}; get that file, and pass it instead")

    parser = expat.ParserCreate()
    parser.StartElementHandler = check
    parser.ParseFile(file)


def _frames(document: Any, table: Any, names: Sequence[str]) -> dict[str, Frame]:
    """Return the frame of each column that isn't in ICRS. If none refers to a COOSYS, the nearest holds for all."""
    systems = {system.ID: frame_of(system.system, system.equinox) for system in document.iter_coosys()}
    groups = (group for group in table.iter_groups() if group.ref and group.ref in systems)
    by_group = {entry.ref: group.ref for group in groups for entry in group.entries if entry.ref}
    refs = [field.ref if field.ref in systems else by_group.get(field.ID) for field in table.fields]
    if any(refs):
        frames = [systems[ref] if ref else None for ref in refs]
    else:
        nearest = _systems_around(table, document) or document.iter_coosys()
        frames = [only_frame([frame_of(system.system, system.equinox) for system in nearest])] * len(names)
    return {name: frame for name, frame in zip(names, frames, strict=True) if frame}


def _systems_around(table: Any, holder: Any) -> Sequence[Any]:
    """Return the COOSYS elements of the innermost part of `holder` that has the table, and has any."""
    for resource in holder.resources:
        if any(some is table for some in resource.iter_tables()):
            return _systems_around(table, resource) or holder.coordinate_systems
    return holder.coordinate_systems
