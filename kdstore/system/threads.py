"""Spreads work over threads. They are made per call, so nothing is left over to break a fork."""

import collections
import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor

Call = Callable[[int, int], int]

LONGEST_PIECE = 0.02  # seconds in one kernel call, so that Ctrl-C is heard
SHORTEST_PIECE = 1e-4
WORTH_THREADS = 4e-4  # seconds of work left
COLD_SLOWDOWN = 20  # how much slower than the rest a first piece can be, on cold caches
GROWTH = 16  # the most that a piece exceeds the last, whose time may have misled

_in_pool = threading.local()  # on the threads of `in_order`: `abandoned`, which has an entry once no result is wanted


class _Share:
    """A range that threads take pieces of, each sized by how long its last one took."""

    def __init__(self, taken: int, total: int, workers: int, grain: int) -> None:
        self.taken, self.total, self._workers, self._grain = taken, total, workers, grain
        self.outcome = 0
        self.errors: list[BaseException] = []
        self._lock = threading.Lock()

    def work(self, call: Call, size: int) -> None:
        """Run pieces while there are any."""
        while True:
            with self._lock:
                start = self.taken
                stop = self.taken = min(start + size, self.total)
            if start == stop:
                return
            result, rate = _timed(call, start, stop)
            with self._lock:
                self.outcome |= result
            size = _next_size(size, rate, self.total - self.taken, self._workers, self._grain)

    def help(self, make_call: Callable[[], Call], size: int) -> None:
        """Run pieces on a thread of its own, and keep any error for the caller."""
        try:
            self.work(make_call(), size)
        except BaseException as error:
            self.errors.append(error)
            self.stop()

    def stop(self) -> None:
        with self._lock:
            self.taken = self.total


def _timed(call: Call, start: int, stop: int) -> tuple[int, float]:
    """Run a piece, and return its result and the items done in a second."""
    if getattr(_in_pool, "abandoned", None):
        raise CancelledError
    began = time.perf_counter()
    return call(start, stop), (stop - start) / (time.perf_counter() - began + 1e-9)


def _next_size(size: int, rate: float, left: int, workers: int, grain: int) -> int:
    fair = max(left / (2 * workers), rate * SHORTEST_PIECE) if workers > 1 else left
    return (int(min(GROWTH * size, rate * LONGEST_PIECE, fair)) // grain + 1) * grain


def share_out(make_call: Callable[[], Call], total: int, workers: int, grain: int) -> int:
    """Run a kernel over `range(total)` in multiples of `grain`, and return the bitwise or of its results.

    Each thread gets its own call from `make_call`. The caller's starts alone, and is joined only if enough
    work remains. The first piece, which runs on cold caches, isn't trusted to tell unless it was long.
    """
    call = make_call()
    if total <= grain:
        return call(0, total)
    done, size, outcome, worthwhile = 0, grain, 0, WORTH_THREADS * COLD_SLOWDOWN
    while done + size < total:
        result, rate = _timed(call, done, done + size)
        done, outcome = done + size, outcome | result
        size = _next_size(size, rate, total - done, workers, grain)
        if (total - done) / rate > worthwhile and not _is_alone(workers):
            helpers = min(workers - 1, (total - done) // grain)
            return outcome | _with_helpers(_Share(done, total, workers, grain), call, make_call, size, helpers)
        worthwhile = WORTH_THREADS
    return outcome | call(done, total)


def _with_helpers(share: _Share, call: Call, make_call: Callable[[], Call], size: int, count: int) -> int:
    helpers: list[threading.Thread] = []
    try:
        for _ in range(count):
            helper = threading.Thread(target=share.help, args=[make_call, size])
            with contextlib.suppress(RuntimeError):  # past the system's limit, fewer do the work
                helper.start()
                helpers.append(helper)
        share.work(call, size)
    finally:
        share.stop()
        for helper in helpers:
            helper.join()
    if share.errors:
        raise share.errors[0]
    return share.outcome


def _is_alone(workers: int) -> bool:
    return workers == 1 or not threading.main_thread().is_alive()  # no pool can start while Python exits


def in_order[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Generator[Result]:
    """Like `map`, on threads, working at most `workers + 1` items ahead of the consumer."""
    items = iter(items)
    head = list(itertools.islice(items, 2))
    items = itertools.chain(head, items)
    if _is_alone(workers) or len(head) < 2:
        yield from map(function, items)
        return
    pending: collections.deque[Future[Result]] = collections.deque()
    abandoned: list[bool] = []
    pool = ThreadPoolExecutor(workers, initializer=lambda: setattr(_in_pool, "abandoned", abandoned))
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > workers + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:  # after Ctrl-C or an error, kernels stop at the end of their piece
        abandoned.append(True)
        pool.shutdown(cancel_futures=True)
