"""Runs kernels on stored trees, and has the pages that they read pass the gate before their results are used."""

import threading
from collections.abc import Callable, Sequence

import numpy as np

from kdstore.kernels.arguments import BY_ID, GATED_ARRAYS, Tree, Trust
from kdstore.kernels.calls import Call, Forest
from kdstore.store.groups import Group

SEARCHED_ARRAYS = GATED_ARRAYS[:BY_ID]
MOSTLY = 3 / 4  # with this share trusted, checking the rest costs little, and then kernels needn't watch what they read
_NO_FLAGS = np.empty(0, np.uint8)
TRUSTED = Trust(_NO_FLAGS, _NO_FLAGS, np.empty(0, np.int64), _NO_FLAGS, _NO_FLAGS)


class TreeGate:
    """A segment's gate, as it is seen by kernels that read the arrays `names`."""

    def __init__(self, group: Group, names: Sequence[str]) -> None:
        self._gate, self._names, pages = group.gate, names, group.gate.pages
        self._nodes = np.zeros(len(group.arrays["links"]), np.uint8)
        self._layout = np.array([[pages[name].start, group.arrays[name].strides[0]] for name in GATED_ARRAYS])
        self._flags = self._gate.trusted[: max(pages[name].stop for name in names)]
        self.is_open = all(map(self._gate.is_trusted, names))

    def watched(self, tree: Tree, unsure: np.ndarray) -> Tree:
        """Return a tree on which one thread's kernel notes what it reads."""
        if self.is_open:
            return tree
        return tree._replace(trust=Trust(self._nodes, self._flags, self._layout, np.zeros_like(self._flags), unsure))

    def admit(self, wanted: np.ndarray) -> None:
        numbers = wanted.view(bool).nonzero()[0]
        wanted[numbers] = 0
        self._gate.admit(numbers)
        if len(numbers) and not self.is_open and np.count_nonzero(self._flags) > MOSTLY * len(self._flags):
            for name in self._names:
                self._gate.read(name)
            self.is_open = True


class Watch:
    """Some trees, and the notes of what one thread's kernels read in them."""

    def __init__(self, gates: Sequence[TreeGate], trees: Sequence[Tree]) -> None:
        self.unsure, self._gates = bytearray(1), gates
        self.closed_gates = [gate for gate in gates if not gate.is_open]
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


class GatedTrees:
    """Trees that kernels can be run on, by any thread."""

    def __init__(self, gates: Sequence[TreeGate], trees: Sequence[Tree]) -> None:
        self._gates, self._trees, self._threads = gates, trees, threading.local()

    def new_watch(self) -> Watch:
        return Watch(self._gates, self._trees)

    def call(self, bind: Callable[[Forest], Call]) -> Call:
        """Return a kernel's call for this thread. `bind` makes the bare one, given the trees to use."""
        watch: Watch | None = getattr(self._threads, "watch", None)
        if watch is None or any(gate.is_open for gate in watch.closed_gates):
            watch = self._threads.watch = self.new_watch()
        return watch.checked(bind(watch.forest))
