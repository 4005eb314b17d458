"""Arrays, tables and files in, as a stream of chunks; tables out, as files.

`read` is on the path of every query, so nothing here imports pyarrow until a column needs it.
"""

import importlib
from typing import TYPE_CHECKING, Any

from kdstore.io.meaning import Meaning
from kdstore.io.model import About, Chunk, Layout
from kdstore.io.source import Source
from kdstore.io.stream import read
from kdstore.io.text_options import TextOptions

if TYPE_CHECKING:
    from kdstore.io.columns.conversion import conform
    from kdstore.io.columns.survey import Survey
    from kdstore.io.columns.types import parse_type, type_name
    from kdstore.io.output import write

__all__ = [
    "About",
    "Chunk",
    "Layout",
    "Meaning",
    "Source",
    "Survey",
    "TextOptions",
    "conform",
    "parse_type",
    "read",
    "type_name",
    "write",
]

_LAZY = {
    "Survey": "columns.survey",
    "conform": "columns.conversion",
    "parse_type": "columns.types",
    "type_name": "columns.types",
    "write": "output",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
