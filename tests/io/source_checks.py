"""Reading an input as a build does: every chunk, typed for the whole."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from kdstore import io
from kdstore.space.base import check_finite


class Loaded(NamedTuple):
    layout: io.Layout
    points: list
    columns: dict
    types: dict


def load(points, types=None, **options):
    source = io.read(points, **options)
    chunks = list(source)
    for chunk in chunks:
        check_finite(chunk, workers=1)
    survey = io.Survey(types)
    for chunk in chunks:
        survey.see(chunk.columns)
    schema = survey.schema()
    table = pa.concat_tables([io.conform(chunk.columns, schema, chunk.name_row) for chunk in chunks])
    return Loaded(
        source.layout,
        np.concatenate([chunk.points for chunk in chunks]).tolist(),
        table.to_pydict(),
        {field.name: io.type_name(field.type) for field in schema},
    )


def saved(folder, content, name="points.csv"):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
