"""Times contenders side by side, and records the outcome."""

import gc
import json
import re
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil

import kdstore

KDSTORE = [sys.executable, "-m", "kdstore"]


def timed(job):
    """Return how long `job` took, and its result. Freeing the result isn't counted, for anyone."""
    start = time.perf_counter()
    result = job()
    return time.perf_counter() - start, result


def run_process(*command):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout


def run_script(source, *arguments):
    return run_process(sys.executable, "-c", source, *arguments)


class HeapWatch:
    """Samples the process's anonymous memory, which leaves out mapped files. `peak` is in MB."""

    def __enter__(self):
        self.peak, self._done = 0, threading.Event()
        self._thread = threading.Thread(target=self._watch)
        self._thread.start()
        return self

    @staticmethod
    def now():
        usage = psutil.Process().memory_info()
        return (usage.rss - usage.shared) / 1e6

    def _watch(self):
        while not self._done.wait(0.01):
            self.peak = max(self.peak, self.now())

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()


_CONVERSION = """
import sys, kdstore
from benchmarks.harness import HeapWatch
source, target, memory = sys.argv[1:]
with HeapWatch() as heap:
    if target.endswith(".h5"):
        kdstore.build(target, source, memory=memory, overwrite=True).close()
    else:
        kdstore.open(source, memory=memory).export(target)
print(heap.peak)
"""


@dataclass
class Bench:
    folder: Path  # scratch space, on a real disk
    data: Path | None  # real files, if there are any
    quick: bool
    threads: list[int]
    only: str
    suffix: str = ""  # for the name of each group
    results: list[dict] = field(default_factory=list)

    def wants(self, case):
        return re.search(self.only, case) is not None

    def size(self, count):
        return max(count // 10, min(count, 1000)) if self.quick else count

    def stored(self, points, name="index.h5", **options):
        """Build an index, and open its file afresh."""
        kdstore.build(self.folder / name, points, overwrite=True, **options).close()
        return kdstore.open(self.folder / name, "r+")

    def race(self, group, case, threads, ours, peers, check, trials=None, tidy=lambda: None, seconds=0.5):
        """Time `ours` against the fastest of `peers`, in turns, keeping each one's best time.

        `check(our result, the peer's name, its result)` raises if they disagree. `trials` are the peers
        on a small part of the job; they only serve to leave out those that are far too slow to win.
        `tidy` runs, untimed, before each further run of ours. Turns go on for about `seconds`.
        """
        if trials:
            tried = {name: min(timed(trial)[0] for _ in range(2)) for name, trial in trials.items()}
            peers = {name: job for name, job in peers.items() if tried[name] < 1.6 * min(tried.values())}
        our_result, best = ours(), {}
        for name, job in peers.items():
            best[name], result = timed(job)
            check(our_result, name, result)
        del our_result, result
        contenders = {name: job for name, job in peers.items() if best[name] < 1.5 * min(best.values())}
        ours_best, deadline = float("inf"), time.perf_counter() + seconds / (5 if self.quick else 1)
        gc.collect()
        for turn in range(50):
            for _ in range(2):
                tidy()
                ours_best = min(ours_best, timed(ours)[0])
            if turn >= 1 and time.perf_counter() > deadline:
                break
            for name, job in contenders.items():
                best[name] = min(best[name], timed(job)[0])
        peer = min(best, key=best.get)
        self.ratio(group, case, threads, ours_best, peer, best[peer])

    def ratio(self, group, case, threads, ours, peer, theirs):
        group += self.suffix
        self.results.append(
            {"group": group, "case": case, "threads": threads, "ours": ours, "peer": peer, "theirs": theirs}
        )
        times = f"{ours * 1e3:.4g} ms; {peer} {theirs * 1e3:.4g} ms"
        print(f"{theirs / ours:7.2f}x  {group}: {case}, {threads} thread(s)  ({times})", flush=True)

    def figure(self, name, value, unit):
        name += self.suffix
        self.results.append({"figure": name, "value": value, "unit": unit})
        print(f"{value:8.4g}  {unit}: {name}", flush=True)

    def heap_of_conversion(self, what, source, target, memory="128MB"):
        """Build or export in a new process, since this one would reuse memory that it has freed."""
        run_script(_CONVERSION, source, target, memory)  # this may compile
        doing = "building from" if target.suffix == ".h5" else "exporting"
        self.figure(
            f"heap {doing} {what}, memory={memory}", float(run_script(_CONVERSION, source, target, memory)), "MB"
        )

    def save(self, path):
        path.write_text("".join(json.dumps(result) + "\n" for result in self.results))
