"""A table of a VOTable file, which astropy reads whole."""

from collections.abc import Mapping
from typing import IO, Any
from xml.parsers import expat

from kdstore.common.messages import show
from kdstore.common.urls import without_secrets
from kdstore.errors import InputError, import_extra
from kdstore.io.formats import catalogue
from kdstore.io.formats.frames import Frame, frame_of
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
        frames = _frames(document, dict(zip(table.colnames, found[number].fields, strict=True)))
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


def _frames(document: Any, fields: Mapping[str, Any]) -> dict[str, Frame]:
    """Return the frame of each column that isn't in ICRS. A lone COOSYS that no field refers to holds for all."""
    systems = {system.ID: frame_of(system.system, system.equinox) for system in document.iter_coosys()}
    is_referred_to = any(field.ref in systems for field in fields.values() if field.ref)
    usual = next(iter(systems.values())) if len(set(systems.values())) == 1 and not is_referred_to else None
    return {name: frame for name, field in fields.items() if (frame := systems.get(field.ref, usual))}
