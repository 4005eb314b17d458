"""Holds back Ctrl-C over the short stretches where an exception from nowhere would do harm."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM)  # those whose handlers tend to raise


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Run Python's signal handlers after the block, rather than in it."""
    is_main = threading.current_thread() is threading.main_thread()  # no other thread runs them
    handlers: dict[int, Any] = {
        number: handler for number in _SIGNALS if is_main and callable(handler := signal.getsignal(number))
    }
    arrived: dict[int, Any] = {}
    is_over = False

    def stand_in(number: int, frame: Any) -> None:
        if is_over:  # one handler can raise before another has been put back
            handlers[number](number, frame)
        else:
            arrived[number] = frame

    try:
        for number in handlers:
            signal.signal(number, stand_in)
        yield
    finally:
        is_over = True
        for number, handler in handlers.items():
            signal.signal(number, handler)
        while arrived:
            stand_in(*arrived.popitem())
