"""Runs kernels on stored trees, and has the pages that they read pass the gate before their results are used.

A remote tree reads as zeros where it hasn't been fetched. A search that meets such a page is run again.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence

import numpy as np

from kdstore.kernels.arguments import BY_ID, GATED_ARRAYS, Tree, Trust
from kdstore.kernels.calls import Call, Forest
from kdstore.store.groups import Group

SEARCHED_ARRAYS = GATED_ARRAYS[:BY_ID]
MOSTLY = 3 / 4  # with this share trusted, checking the rest costs little, and then kernels needn't watch what they read
MOST_ATTEMPTS = 24  # at a search of remote trees. Fetching all of them is then the quicker way
_NO_FLAGS = np.empty(0, np.uint8)
TRUSTED = Trust(_NO_FLAGS, _NO_FLAGS, _NO_FLAGS, np.empty(0, np.int64), _NO_FLAGS, _NO_FLAGS)


class TreeGate:
    """A segment's gate, as it is seen by kernels that read the arrays `names`."""

    def __init__(self, group: Group, names: Sequence[str]) -> None:
        self.gate, self._names, pages = group.gate, names, group.gate.pages
        self._nodes, self._leaves = (np.zeros(len(group.arrays[name]), np.uint8) for name in ("links", "points"))
        self._layout = np.array([[pages[name].start, group.arrays[name].strides[0]] for name in GATED_ARRAYS])
        self._flags = self.gate.trusted[: max(pages[name].stop for name in names)]
        self.is_open = all(map(self.gate.is_trusted, names))

    def watched(self, tree: Tree, unsure: np.ndarray) -> Tree:
        """Return a tree on which one thread's kernel notes what it reads."""
        if self.is_open:
            return tree
        # A kernel may read a row before it looks at the flag. It must not see one that another thread set meanwhile.
        flags = self._flags.copy() if self.gate.is_remote else self._flags
        trust = Trust(self._nodes, self._leaves, flags, self._layout, np.zeros_like(self._flags), unsure)
        return tree._replace(trust=trust)

    def admit(self, wanted: np.ndarray) -> None:
        self.gate.admit(numbers := _taken(wanted))
        if len(numbers):
            self.open_if_mostly_trusted()

    def open_if_mostly_trusted(self) -> None:
        if not self.is_open and np.count_nonzero(self._flags) > MOSTLY * len(self._flags):
            self.open()

    def open(self) -> None:
        """Have all of the arrays trusted."""
        if not self.is_open:
            pages = [np.arange(self.gate.pages[name].start, self.gate.pages[name].stop) for name in self._names]
            numbers = np.sort(np.concatenate(pages))
            self.gate.admit(numbers[self._flags[numbers] == 0])
            self.is_open = True


def _taken(wanted: np.ndarray) -> np.ndarray:
    """Return the pages that a kernel has noted, and clear its notes."""
    numbers = wanted.view(bool).nonzero()[0]
    wanted[numbers] = 0
    return numbers


class Watch:
    """Some trees, and the notes of what one thread's kernels read in them."""

    def __init__(self, gates: Sequence[TreeGate], trees: Sequence[Tree]) -> None:
        self.unsure, self._gates = bytearray(1), gates
        self.closed_gates = [gate for gate in gates if not gate.is_open]
        self.is_partial = any(gate.gate.is_remote for gate in self.closed_gates)
        self._arrivals = [gate.gate.arrivals for gate in gates]
        flag = np.frombuffer(self.unsure, np.uint8)
        self.forest = Forest(gate.watched(tree, flag) for gate, tree in zip(gates, trees, strict=True))

    def checked(self, call: Call) -> Call:
        """Return a call that is bound to `forest` as one that raises if it reads a damaged page."""

        def checked(start: int, stop: int) -> int:
            outcome = call(start, stop)
            if self.unsure[0]:
                self.admit()
            return outcome

        return checked if self.closed_gates else call

    def admit(self) -> None:
        for gate, tree in zip(self._gates, self.forest.items, strict=True):
            gate.admit(tree.trust.wanted)
        self.unsure[0] = 0

    def take_lacking(self) -> list[np.ndarray]:
        """Return the pages of each remote tree that were read before they had come."""
        self.unsure[0] = 0
        return [_taken(tree.trust.wanted) for tree in self.forest.items]

    def catch_up(self) -> None:
        """Let the kernels know of the pages that have been fetched since this was last called."""
        if (arrivals := [gate.gate.arrivals for gate in self._gates]) != self._arrivals:
            self._arrivals = arrivals
            for gate, tree in zip(self._gates, self.forest.items, strict=True):
                tree.trust.pages[:] = gate.gate.trusted[: len(tree.trust.pages)]


Bind = Callable[[Forest], Call]  # makes a kernel's bare call, given the trees to use
Gated = Callable[[Bind], Call]  # makes one that is safe to run, for the thread that asks


class _Lacking(Exception):
    """A kernel read a page that hasn't been fetched."""


class GatedTrees:
    """Trees that kernels can be run on, by any thread."""

    def __init__(self, gates: Sequence[TreeGate], trees: Sequence[Tree]) -> None:
        self._gates, self._trees, self._threads = gates, trees, threading.local()
        self._is_remote = any(gate.gate.is_remote for gate in gates)

    @property
    def is_partial(self) -> bool:
        """Whether the trees are remote, and some of their pages may not have been fetched."""
        return self._is_remote and not all(gate.is_open for gate in self._gates)

    def new_watch(self) -> Watch:
        return Watch(self._gates, self._trees)

    def _own_watch(self) -> Watch:
        watch: Watch | None = getattr(self._threads, "watch", None)
        if watch is None or any(gate.is_open for gate in watch.closed_gates):
            watch = self._threads.watch = self.new_watch()
        return watch

    def fetch_all(self) -> None:
        for gate in self._gates if self._is_remote else ():
            gate.open()

    def call(self, bind: Bind) -> Call:
        """Return a kernel's call for this thread. Remote trees are fetched whole, which `run` avoids."""
        self.fetch_all()
        watch = self._own_watch()
        return watch.checked(bind(watch.forest))

    def run(
        self, search: Callable[[Gated], int], scout: Callable[[], None] | None = None, sums: Sequence[np.ndarray] = ()
    ) -> int:
        """Run a search that can be run again, and return its outcome. It gets its calls from its argument.

        `scout` fetches what the search is likely to read, and is called only once it has lacked something.
        `sums` are the arrays that the search adds to, which are put back as they were before each new attempt.
        """
        if not self.is_partial:
            return search(self.call)
        before = [array.copy() for array in sums]
        for _ in range(MOST_ATTEMPTS):
            outcome, lacking = self._attempt(search, gives_up=scout is not None)
            if not lacking:
                return outcome
            for array, values in zip(sums, before, strict=True):
                array[:] = values
            if scout:
                scout()
                scout = None
            else:
                pages = [np.unique(np.concatenate(parts)) for parts in zip(*lacking, strict=True)]
                wants = [(gate.gate, numbers) for gate, numbers in zip(self._gates, pages, strict=True)]
                self._gates[0].gate.admit_together(wants)
            for gate in self._gates:
                gate.open_if_mostly_trusted()
        return search(self.call)

    def _attempt(self, search: Callable[[Gated], int], gives_up: bool) -> tuple[int, list[list[np.ndarray]]]:
        """Return a search's outcome, and for each piece of it that lacked pages, those of each tree."""
        lacking = []

        def gated(bind: Bind) -> Call:
            watch = self._own_watch()
            watch.catch_up()
            call = bind(watch.forest)

            def noting(start: int, stop: int) -> int:
                outcome = call(start, stop)
                if watch.unsure[0]:
                    lacking.append(watch.take_lacking())
                    if gives_up:
                        raise _Lacking
                return outcome

            return noting

        with contextlib.suppress(_Lacking):
            return search(gated), lacking
        return 0, lacking
