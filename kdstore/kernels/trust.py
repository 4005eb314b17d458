"""Notes the pages that a kernel reads and that aren't yet trusted. Its caller checks them before it uses the result.

Until then a kernel may be working on damaged bytes, which is safe, since it checks each link that it follows. What it
does depends only on what it reads, so if all of that proves sound, so is the result.
"""

from kdstore.kernels.access import link
from kdstore.kernels.arguments import BY_ID, FANOUT, FIRST_CHILD, LEAF_START, PAGE_BITS, POINTS, TWIG, Tree, Trust
from kdstore.kernels.toolchain.compiler import kernel
from kdstore.kernels.toolchain.memory import present, unlikely


@kernel
def note_rows(trust: Trust, array: int, start: int, stop: int) -> bool:
    """Return whether some rows of one of GATED_ARRAYS are trusted, and note the pages that aren't."""
    first, row_bytes = trust.layout[2 * array], trust.layout[2 * array + 1]
    page, is_trusted = start * row_bytes >> PAGE_BITS, True
    while page << PAGE_BITS < stop * row_bytes:
        if unlikely(trust.pages[first + page] == 0):
            trust.wanted[first + page] = trust.unsure[0] = 1
            is_trusted = False
        page += 1
    return is_trusted


@kernel
def note_row(tree: Tree, array: int, row: int) -> None:
    if present(tree.trust.pages):
        note_rows(tree.trust, array, row, row + 1)


@kernel
def note_node(tree: Tree, node: int) -> None:
    """Note a visit to a node, which reads its rows, and those of its leaves if it is a twig."""
    if present(tree.trust.nodes) and unlikely(tree.trust.nodes[node] == 0):
        leaf, is_trusted = min(link(tree.links, node, LEAF_START), tree.leaves), True
        array, stop = 0, BY_ID if link(tree.links, node, FIRST_CHILD) == TWIG else POINTS
        while array < stop:
            first, last = (node, node + 1) if array < POINTS else (leaf, min(leaf + FANOUT, tree.leaves))
            is_trusted &= note_rows(tree.trust, array, first, last)
            array += 1
        if is_trusted:
            tree.trust.nodes[node] = 1
