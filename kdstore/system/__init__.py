"""What kdstore asks of the operating system: files, locks, signals, threads and limits. Knows nothing of indexes."""

import sys

# All that differs between systems is in `host`.
if sys.platform == "win32":
    from kdstore.system import windows as host
else:
    from kdstore.system import posix as host

__all__ = ["host"]
