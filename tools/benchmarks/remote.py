"""An index at a URL: the rounds, requests and bytes that queries cost, from a server that adds 30 ms to each."""

import asyncio
import contextlib
import logging
import threading
import time

import numpy as np

import kdstore

DELAY = 0.03
GROUP = "From a URL"


@contextlib.contextmanager
def serving(folder):
    """Serve a folder on loopback, and yield its URL."""
    from aiohttp import web

    @web.middleware
    async def delayed(request, handler):
        await asyncio.sleep(DELAY)
        return await handler(request)

    app, loop = web.Application(middlewares=[delayed]), asyncio.new_event_loop()
    app.router.add_static("/", folder)
    runner = web.AppRunner(app, access_log=None)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()


class Traffic(logging.Handler):
    """Adds up what kdstore logs of each round."""

    def __enter__(self):
        self.rounds = self.requests = self.bytes = 0
        self._logger = logging.getLogger("kdstore.remote")
        self._logger.setLevel(logging.DEBUG)
        self._logger.addHandler(self)
        return self

    def emit(self, record):
        self.rounds, self.requests, self.bytes = (
            self.rounds + 1,
            self.requests + record.requests,
            self.bytes + record.bytes,
        )

    def __exit__(self, *_):
        self._logger.removeHandler(self)
        self._logger.setLevel(logging.NOTSET)


def from_a_url(bench):
    rng, count = np.random.default_rng(0), bench.size(10_000_000)
    one, scattered, low = rng.random(3), rng.random((1000, 3)), np.full(3, 0.3)

    def box(index, points):
        found = index.in_box(low, low + 0.01 ** (1 / 3), sort=True)
        return found.ids, found["height"], *([found.points] if points else [])

    cases = {
        "open and one query, k=10": lambda index: tuple(index.nearest(one, 10)),
        "1,000 scattered queries, k=1": lambda index: tuple(index.nearest(scattered)),
        "1,000 scattered queries, k=10": lambda index: tuple(index.nearest(scattered, 10)),
        "a box of 1%: ids and a column": lambda index: box(index, points=False),
        "a box of 1%: ids, points and a column": lambda index: box(index, points=True),
    }
    if not (cases := {case: ask for case, ask in cases.items() if bench.wants(f"URL, {case}")}):
        return
    local = bench.stored(rng.random((count, 3)), values={"height": rng.random(count)})
    with serving(bench.folder) as url:
        for case, ask in cases.items():
            measure(bench, f"URL, 10M points, {case}", ask, f"{url}/index.h5", local)


def measure(bench, case, ask, url, local):
    expected = ask(local)  # which also loads the kernels
    with Traffic() as cold:
        start, remote = time.perf_counter(), kdstore.open(url)
        answer, seconds = ask(remote), time.perf_counter() - start
    np.testing.assert_equal(answer, expected)
    bench.figure(f"{case}: from cold", seconds, "s")
    bench.figure(f"{case}: rounds", cold.rounds, "rounds")
    bench.figure(f"{case}: requests", cold.requests, "requests")
    bench.figure(f"{case}: fetched", cold.bytes / 1e6, "MB")
    if "box" in case:
        bench.figure(f"{case}: fetched for each byte returned", cold.bytes / sum(part.nbytes for part in answer), "x")
    else:
        bench.figure(f"{case}: share of the file", 100 * cold.bytes / local.info()["file_bytes"], "%")
    with Traffic() as warm:
        peers = {"a local file": lambda: ask(local)}
        bench.race(
            GROUP,
            f"{case}, again",
            1,
            lambda: ask(remote),
            peers,
            lambda ours, _, theirs: np.testing.assert_equal(ours, theirs),
        )
    bench.figure(f"{case}, again: requests", warm.requests, "requests")


SUITES = {"remote": [from_a_url]}
