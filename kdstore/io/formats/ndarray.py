"""An array that a file holds, as a part."""

from typing import Any

from kdstore.io.model import ArrayPart, Part, ReadRequest
from kdstore.io.tables import structured_part


def array_part(array: Any, kind: str, request: ReadRequest) -> Part:
    """Return records as a table, and anything else as bare coordinates. `kind` starts the note."""
    note = f"{kind} of shape {array.shape}"
    if array.dtype.names is not None:
        return structured_part(array, request.chunk_bytes, note)
    return ArrayPart(array, note)
