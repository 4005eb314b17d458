"""Runs a kernel on stored trees, and has the blocks that it read pass the gate before its result is used."""

from collections.abc import Callable, Sequence

import numpy as np

from kdstore.kernels.arguments import GATED_ARRAYS, Tree, Trust
from kdstore.kernels.calls import Call
from kdstore.store.groups import Group

_NO_FLAGS = np.empty(0, np.uint8)
TRUSTED = Trust(_NO_FLAGS, _NO_FLAGS, np.empty(0, np.int64), _NO_FLAGS, _NO_FLAGS)


class TreeGate:
    """A segment's gate, as kernels see it."""

    def __init__(self, group: Group) -> None:
        self._gate = group.gate
        self._nodes = np.zeros(len(group.arrays["links"]), np.uint8)
        blocks = [self._gate.blocks[name] for name in GATED_ARRAYS]
        self._layout = np.array([[own.numbers.start, group.arrays[own.name].strides[0], own.shift] for own in blocks])
        self._blocks = max(own.numbers.stop for own in blocks)

    @property
    def is_open(self) -> bool:
        return all(map(self._gate.is_trusted, GATED_ARRAYS))

    def watched(self, tree: Tree, unsure: np.ndarray) -> Tree:
        """Return a tree on which one thread's kernel notes what it reads."""
        if self.is_open:
            return tree
        wanted = np.zeros(self._blocks, np.uint8)
        return tree._replace(trust=Trust(self._nodes, self._gate.trusted, self._layout, wanted, unsure))

    def admit(self, tree: Tree) -> None:
        numbers = tree.trust.wanted.view(bool).nonzero()[0]
        self._gate.admit(numbers.tolist())
        tree.trust.wanted[numbers] = 0


class GatedCall:
    """A kernel's call, for one thread. `bind` makes the bare one, given the trees to use."""

    def __init__(self, gates: Sequence[TreeGate], trees: Sequence[Tree], bind: Callable[[list[Tree]], Call]) -> None:
        self.unsure, self._gates = bytearray(1), gates
        flag = np.frombuffer(self.unsure, np.uint8)
        self._trees = [gate.watched(tree, flag) for gate, tree in zip(gates, trees, strict=True)]
        self.unchecked = bind(self._trees)

    def __call__(self, start: int, stop: int) -> int:
        outcome = self.unchecked(start, stop)
        if self.unsure[0]:
            self.admit()
        return outcome

    def admit(self) -> None:
        """Check the blocks that `unchecked` has read, or raise."""
        for gate, tree in zip(self._gates, self._trees, strict=True):
            gate.admit(tree)
        self.unsure[0] = 0
