"""Feather, which is Arrow's own format, as a file or as a saved stream."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from kdstore.io.formats.arrow import Batch, Columns, arrow_part, pieces
from kdstore.io.formats.damage import damage_reported
from kdstore.io.model import OpenFile, TablePart


def read(opened: OpenFile) -> TablePart:
    is_file = opened.file.read(6) == b"ARROW1"
    open_reader = pa.ipc.open_file if is_file else pa.ipc.open_stream
    with damage_reported("Feather"), pa.memory_map(opened.path) as source:
        schema = open_reader(source).schema

    def batches(names: Sequence[str], chunk_bytes: int) -> Iterator[Batch]:
        options = pa.ipc.IpcReadOptions(included_fields=[schema.get_field_index(name) for name in names])
        # Mapped, since a file may be a single batch that is larger than memory.
        with damage_reported("Feather"), pa.memory_map(opened.path) as source:
            reader = open_reader(source, options=options)
            for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
                batch.validate(full=True)  # reading checks no offsets
                yield from pieces([batch], names, chunk_bytes)

    return arrow_part(Columns(schema, batches, "Feather"), opened.request)
