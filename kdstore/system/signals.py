"""When Python's signal handlers run: not in the short stretches where that would do harm, but never not at all."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

from kdstore.system import host

Handler = Callable[[int, Any], object]
STOPS = host.STOPS
_RAISING = (*STOPS, *host.ALARMS)  # those whose handlers tend to raise
_REPEAT_SECONDS = 0.01  # long enough to have left the callback that lost a signal


def _handlers(numbers: Iterable[int]) -> dict[int, Any]:
    """Return the present handlers, or none in another thread than the main one, which alone runs them."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    return {number: signal.getsignal(number) for number in numbers}


@contextlib.contextmanager
def _replaced(handlers: dict[int, Any], stand_in: Handler) -> Iterator[None]:
    try:
        for number in handlers:
            signal.signal(number, stand_in)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Run Python's signal handlers after the block, rather than in it."""
    handlers = {number: handler for number, handler in _handlers(_RAISING).items() if callable(handler)}
    arrived: dict[int, Any] = {}
    is_over = False

    def stand_in(number: int, frame: Any) -> None:
        if is_over:  # one handler can raise before another has been put back
            handlers[number](number, frame)
        else:
            arrived[number] = frame

    try:
        with _replaced(handlers, stand_in):
            yield
    finally:
        is_over = True
        while arrived:
            stand_in(*arrived.popitem())


@contextlib.contextmanager
def unwinding(numbers: Iterable[int]) -> Iterator[None]:
    """Have these signals stop the block with an exception, unless the program ignores or handles them itself.

    Python drops an exception that is raised in a finaliser or in a callback from C, and the compiler has many
    of those. So a signal whose exception is dropped is sent again, and is raised at the end in any case.
    """
    usual = (signal.SIG_DFL, signal.default_int_handler)
    handlers = {number: handler for number, handler in _handlers(numbers).items() if handler in usual}
    if not handlers:
        yield
        return
    heard: list[int] = []
    timers: list[threading.Timer] = []
    usual_hook = sys.unraisablehook

    def stop(number: int, _: Any = None) -> NoReturn:
        heard.append(number)
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def repeat(lost: Any) -> None:
        if heard and lost.exc_type in (KeyboardInterrupt, SystemExit):
            timers.append(threading.Timer(_REPEAT_SECONDS, host.signal_self, [heard[-1]]))
            timers[-1].start()
        else:
            usual_hook(lost)

    try:
        sys.unraisablehook = repeat
        with _replaced(handlers, stop):
            yield
    finally:
        sys.unraisablehook = usual_hook
        for timer in timers:
            timer.cancel()
        if heard and not isinstance(sys.exception(), KeyboardInterrupt | SystemExit):
            stop(heard[-1])
