import sys

import numpy as np
import posix_only
import pytest
from hypothesis import HealthCheck, settings

# Seeded, and with no deadline: the first example of a run may have to compile a kernel.
settings.register_profile(
    "kdstore", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("kdstore")


def pytest_collection_modifyitems(items):
    for item in items if sys.platform == "win32" else []:
        if reason := posix_only.reason_for(item.path.stem, item.name):
            item.add_marker(pytest.mark.skip(reason=f"POSIX only: {reason}"))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def path(tmp_path):
    """A place for an index, alone in its folder."""
    return tmp_path / "index.h5"
