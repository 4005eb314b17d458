"""Writes the samples in tests/data, which every later release must be able to open.

Run it once for each released format. It leaves existing samples alone: their value is that they are old.
"""

import pickle
import sys
from pathlib import Path

import dask.dataframe as dd
import joblib
import pyarrow as pa

import kdstore
from kdstore.store.manifest import FORMAT_VERSION

TESTS = Path(__file__).resolve().parent.parent / "tests"
sys.path.insert(0, str(TESTS))

import samples  # noqa: E402
from storage_checks import labelled  # noqa: E402


def grown(path, make, commits, options):
    index = kdstore.build(path, make(commits[0]), **options)
    if path is not None:
        index = kdstore.open(path, "r+", auto_rebalance=False)
    for ids in commits[1:]:
        index.append(make(ids))
    index.delete(samples.DELETES)
    return index


def updated(path):
    samples.update_survey(grown(path, samples.survey, samples.SURVEY_IDS, {"crs": samples.SURVEY_SYSTEM}))


def pickled_index(path):
    index = grown(None, labelled, samples.PICKLED_IDS, {})
    results = [index.get([1, 2]), index.nearest([5, 5], 3), index.within([5, 5], 2, sort=True), index.pairs(0.6)]
    path.write_bytes(pickle.dumps([index, *results], protocol=4))


def dumped_estimator(path):
    joblib.dump(kdstore.sklearn.KNeighborsClassifier(3).fit(*samples.training_set()), path)


def dask_set(path):
    frame = dd.from_pandas(pa.table(samples.on_earth(samples.SHARDED_IDS)).to_pandas(), npartitions=2)
    kdstore.dask.build(path, frame, shards=3)


def main():
    makers = {f"{name}.h5": lambda path, how=how: grown(path, *how) for name, how in samples.INDEXES.items()}
    makers |= {"index.pickle": pickled_index, "estimator.joblib": dumped_estimator, "shards": dask_set}
    makers["updated.h5"] = updated
    for name, make in makers.items():
        path = TESTS / "data" / f"format{FORMAT_VERSION}_{name}"
        if not path.exists():
            make(path)
            print(f"wrote {path}")


if __name__ == "__main__":
    main()
