"""`build`: survey the input, shuffle it into runs, index each shard's runs, and publish the manifest.

Every task may run twice, even at the same time: each file takes its name only when it is complete, and the
first shard to take a name stays.
"""

import contextlib
import functools
import itertools
import os
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
from dask.delayed import delayed

from kdstore import index, io
from kdstore.changes.intake import valid_rows
from kdstore.common import options
from kdstore.dask import manifest
from kdstore.dask.blocks import Block, blocks_of, no_rows, read_block, shared
from kdstore.dask.manifest import BUILDING, GLOBAL_ID, MANIFEST, Shard, ShardSet
from kdstore.dask.plan import Plan, choose_plan
from kdstore.dask.sharded import ShardedIndex, folder_path
from kdstore.errors import IndexExistsError, InputError
from kdstore.space import new_schema, space_of
from kdstore.space.meaning import meaning_in, with_meaning
from kdstore.space.screening import report_skipped
from kdstore.space.spread import Spread
from kdstore.store.manifest import Schema
from kdstore.system import disk, files
from kdstore.tree.rows import Rows

SAMPLE_PER_RUN = 1024  # so that sizes differ by a few percent
SAMPLE_VALUES = 1 << 25  # the most coordinates to bring to the client
BATCH_BYTES = 1 << 20


class _Reading(NamedTuple):
    """How every block is read."""

    schema: Schema
    options: dict[str, Any]
    types: Any

    def chunks(self, data: Any, start: int, stop: int) -> Iterator[tuple[io.Chunk, Rows]]:
        """Yield each chunk as it arrived, and as the tree will hold it."""
        space, done = space_of(self.schema), start
        for chunk in read_block(data, start, stop, known=meaning_in(self.schema), **self.options):
            ids: np.ndarray | range = range(done, done := done + len(chunk.points))
            if self.options["skip_invalid"]:
                chunk, ids = valid_rows(chunk, np.flatnonzero(space.is_valid(chunk.points).all(axis=1)), ids)
            yield chunk, Rows(space.place(chunk, storing=True).points, ids, None)


def build(
    folder: index.Path,
    points: Any,
    *,
    shards: int | None = None,
    coords: Any = None,
    keep: Any = None,
    types: Any = None,
    space: str | None = None,
    period: Any = None,
    scale: Any = None,
    crs: Any = None,
    skip_invalid: bool = False,
    dtype: Any = "float64",
    memory: str | int = "1GB",
    workers: int | None = 1,
    overwrite: bool = False,
) -> ShardedIndex:
    """Divide a Dask array or DataFrame in space, and have Dask's workers each write shards of it in `folder`.

    Ids are global row numbers. `shards` is by default the number of partitions, and never more than the points.
    `memory` and `workers` (threads) are for each shard's task. The rest is as in `kdstore.build`.
    The input is read more than once, and must give the same rows in the same order each time.
    """
    folder = folder_path(folder)
    budget = {"memory": options.memory_bytes(memory), "workers": workers}
    options.worker_count(workers)
    wanted = None if shards is None else options.whole_number("shards", shards, 1)
    reader = {
        "coords": coords,
        "keep": keep,
        "space": space,
        "crs": crs,
        "skip_invalid": options.flag("skip_invalid", skip_invalid),
    }
    empty = io.read(no_rows(points), **reader)
    reading = _Reading(with_meaning(new_schema(empty.layout, period, dtype, scale), empty.meaning), reader, types)

    with disk.explained(f"make the folder {folder}"):
        os.makedirs(folder, exist_ok=True)
    with files.sole_use(os.path.join(folder, BUILDING), f"another build is writing {folder}; wait until it ends"):
        if os.path.exists(os.path.join(folder, MANIFEST)) and not overwrite:
            raise IndexExistsError(f"{folder} already holds a set of shards; pass overwrite=True to replace it")
        blocks = blocks_of(points)
        plan, columns, spread = _survey(blocks, reading, wanted or len(blocks))
        kinds = {field.name: io.type_name(field.type) for field in columns}
        factors = spread.standard_scale() if isinstance(scale, str) else reading.schema.scale
        target = ShardSet(folder, uuid.uuid4().hex, reading.schema._replace(columns=kinds, scale=factors), [])
        try:
            with disk.explained(f"make the folder {target.runs_folder}"):
                os.mkdir(target.runs_folder)
            target = target._replace(shards=_write_shards(blocks, reading, plan, columns, target, budget))
            if (stored := sum(shard.points for shard in target.shards)) != spread.rows:
                raise InputError(
                    f"the shards got {stored:,} of {spread.rows:,} rows; persist the input, and build again"
                )
        except BaseException:
            manifest.sweep(folder, keep=lambda generation: generation != target.generation)
            raise
        target.publish()
        manifest.sweep(folder, keep=lambda generation: generation == target.generation)
    report_skipped(blocks[-1].stop - spread.rows)
    return ShardedIndex(target)


def _survey(blocks: list[Block], reading: _Reading, shards: int) -> tuple[Plan, pa.Schema, Spread]:
    """Check every row before anything is written. Return the plan, types that suit all columns, and the spread."""
    total, common = blocks[-1].stop, shared(reading)
    shards = max(min(shards, total), 1)
    runs_each = -(-len(blocks) // shards)
    size = min(SAMPLE_PER_RUN * max(shards * runs_each, 16), SAMPLE_VALUES // reading.schema.dim)
    rate = max(size, shards) / max(total, 1)
    results = dask.compute(*(delayed(_survey_block)(*block, common, rate) for block in blocks))
    points, ids, surveys, spreads = zip(*results, strict=True)
    survey = io.Survey(reading.types)
    for other in surveys:
        survey.merge(other)
    columns = survey.schema()
    if GLOBAL_ID in [*columns.names, *space_of(reading.schema).axes]:
        raise InputError(f"shards keep global ids in a column {GLOBAL_ID!r}; rename yours, or leave it out with keep")
    sample = np.concatenate(points)
    plan = choose_plan(sample, np.concatenate(ids), max(min(shards, len(sample)), 1), runs_each)
    return plan, columns, functools.reduce(Spread.joined, spreads)


def _survey_block(
    data: Any, start: int, stop: int, reading: _Reading, rate: float
) -> tuple[np.ndarray, np.ndarray, io.Survey, Spread]:
    survey, random, points, ids = io.Survey(reading.types), np.random.default_rng(start), [], []
    spread = Spread.of(np.empty((0, space_of(reading.schema).tree_dim)))
    for chunk, rows in reading.chunks(data, start, stop):
        survey.see(chunk.columns)
        spread = spread.joined(Spread.of(rows.points))
        picked = random.choice(rows.size, min(int(np.ceil(rate * rows.size)), rows.size), replace=False)
        points.append(rows.points[picked])
        ids.append(rows.id_array()[picked])
    return np.concatenate(points), np.concatenate(ids), survey, spread


def _write_shards(
    blocks: list[Block], reading: _Reading, plan: Plan, columns: pa.Schema, target: ShardSet, budget: dict[str, Any]
) -> list[Shard]:
    routing, common, first_runs = [shared(part) for part in (reading, plan, columns)], shared(target), plan.first_runs
    parcels = dd.from_delayed(
        [delayed(_pack_block)(*block, *routing, common) for block in blocks], _parcels([]), verify_meta=False
    )
    runs = parcels.set_index("run", divisions=list(range(first_runs[-1] + 1))).to_delayed()
    paths = [delayed(_write_run)(run, number, common) for number, run in enumerate(runs)]
    tasks = [
        delayed(_write_shard)(paths[start:stop], number, common, budget)
        for number, (start, stop) in enumerate(itertools.pairwise(first_runs))
    ]
    return list(dask.compute(*tasks))


def _parcels(parcels: list[tuple[int, int, bytes]]) -> pd.DataFrame:
    """Return what Dask shuffles. Rows travel as Arrow bytes, so that pandas can't change a column's type."""
    runs, first_ids, batches = zip(*parcels, strict=True) if parcels else ((), (), ())
    rows = pd.arrays.ArrowExtensionArray(pa.array(batches, pa.large_binary()))
    return pd.DataFrame({"run": np.array(runs, np.int64), "first_id": np.array(first_ids, np.int64), "rows": rows})


def _pack_block(
    data: Any, start: int, stop: int, reading: _Reading, plan: Plan, columns: pa.Schema, target: ShardSet
) -> pd.DataFrame:
    parcels, row_schema = [], target.row_schema
    for chunk, rows in reading.chunks(data, start, stop) if stop > start else ():
        stored = io.conform(chunk.columns, columns, chunk.name_row).columns if columns else []
        ids, (order, starts) = rows.id_array(), plan.divide(rows)
        table = pa.Table.from_arrays([*chunk.points.T, *stored, ids], schema=row_schema).take(order)
        step = max(BATCH_BYTES * len(table) // max(table.nbytes, 1), 1)
        for run in np.flatnonzero(np.diff(starts)).tolist():
            for first in range(starts[run], starts[run + 1], step):
                [batch] = table[first : min(first + step, starts[run + 1])].combine_chunks().to_batches()
                parcels.append((run, ids[order[first]], batch.serialize().to_pybytes()))
    return _parcels(parcels)


def _write_run(parcels: pd.DataFrame, number: int, target: ShardSet) -> str:
    """Put a run on disk in id order, as an Arrow stream, from which its shard can be built in bounded memory."""
    path = os.path.join(target.runs_folder, f"{number}.arrows")
    batches = (parcels["rows"].iloc[row] for row in parcels["first_id"].to_numpy().argsort())
    with files.writing(path) as file:
        file.write(target.row_schema.serialize())
        file.writelines(batches)
    return path


def _write_shard(runs: list[str], number: int, target: ShardSet, budget: dict[str, Any]) -> Shard:
    def tables() -> Iterator[pa.Table]:
        yield target.row_schema.empty_table()
        for run in runs:
            with disk.explained(f"read {run}"), pa.OSFile(run) as file:
                yield from (pa.Table.from_batches([batch]) for batch in pa.ipc.open_stream(file))

    with contextlib.suppress(IndexExistsError):  # another attempt at this task has finished
        target.index_rows(target.path(number), tables(), **budget).close()
    with index.open(target.path(number)) as shard:
        return manifest.summarise(shard)
