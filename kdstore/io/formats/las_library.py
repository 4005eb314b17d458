"""Loads laspy, and lazrs with or without its threads."""

import os
import sys
from typing import Any

from kdstore.errors import import_extra
from kdstore.system.limits import is_forked

_lazrs_loaded_in: int | None = None  # the process, if it was this module that loaded it


def load_laspy() -> tuple[Any, Any]:
    """Return laspy, and the `laz_backend` to give it: None, its own choice, if lazrs can work in parallel.

    lazrs starts one pool of threads for good. A fork copies the pool without the threads, and work for it waits for
    ever. Any code in the parent may have started it, so a forked process trusts only a lazrs that it loaded itself.
    """
    global _lazrs_loaded_in
    if "lazrs" not in sys.modules:
        _lazrs_loaded_in = os.getpid()
    laspy = import_extra("laspy", "las")
    return laspy, None if _lazrs_loaded_in == os.getpid() or not is_forked() else laspy.LazBackend.Lazrs
