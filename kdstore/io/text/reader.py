"""Opens delimited text as a table."""

import functools
import itertools
import re
from typing import IO

from kdstore.io.layout import choose, conventional_sets
from kdstore.io.model import Layout, ReadRequest, TablePart
from kdstore.io.text.decoding import count_lines, line_blocks, skip_lines
from kdstore.io.text.dialect import Dialect, sniff, with_mark
from kdstore.io.text.parser import text_batches

_CLOUD_EXTENSIONS = (".xyz", ".pts")  # whose first three columns are the coordinates
_LABEL = re.compile(r"c0|n(o|r|um|umber|ame)\.?|#|p|.*(point|pt|pnt|id|index|station|label)[ _]?(id|no|nr|name)?", re.I)
_HEIGHT = re.compile(r"(z|h|up|rl|elev|elevation|height|alt|altitude|depth|level)([\W_].*)?", re.IGNORECASE)


def open_text(file: IO[bytes], extension: str, request: ReadRequest, label: str = "") -> TablePart:
    """`label` is what notes call the text, if it was made from something else."""
    blocks = line_blocks(file, request)
    head, skip = next(blocks, b""), request.text.skip_rows or 0
    while skip and head and (lines := count_lines(head)) <= skip:
        head, skip = next(blocks, b""), skip - lines
    head = skip_lines(head, skip) + (next(blocks, b"") if skip else b"")
    is_cloud = extension in _CLOUD_EXTENSIONS
    dialect = sniff(head, is_cloud, request)
    head = skip_lines(head, dialect.skip - (request.text.skip_rows or 0))

    names = [name for name in dialect.names if name not in dialect.unused]
    # Surveyors put the number of the point first, and then the first three columns are the wrong ones.
    is_numbered = len(names) > 3 and (_LABEL.fullmatch(names[0]) or _HEIGHT.fullmatch(names[3]))
    declared = None
    if is_cloud and len(names) >= 3 and not conventional_sets(names) and not is_numbered:
        declared = Layout("flat", 3, tuple(names[:3]))
    is_nameless = dialect.header_line is None or names == [str(column) for column in range(len(names))]
    part = TablePart(names, lambda *_: iter(()), declared=declared, headerless=is_nameless, units=dialect.units)
    dialect = with_mark(dialect, head, choose(part, request).names or ())
    batches = functools.partial(text_batches, itertools.chain([head], blocks), dialect, request)
    return part._replace(batches=batches, note=_describe(dialect, label))


def _describe(dialect: Dialect, label: str) -> str:
    facts = [label or f"text {dialect.syntax.describe()}"]
    if dialect.mark == ",":
        facts.append("decimal commas")
    facts.append(f"header on line {dialect.header_line}" if dialect.header_line else "no header")
    if dialect.skip != dialect.header_line:
        facts.append(f"rows from line {dialect.skip + 1}")
    return ", ".join(facts)
