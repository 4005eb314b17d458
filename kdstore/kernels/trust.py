"""Notes the pages that a kernel reads and that aren't yet trusted. Its caller checks them before it uses the result.

Until then a kernel may be working on damaged bytes, which is safe, since it checks each link that it follows. What it
does depends only on what it reads, so if all of that proves sound, so is the result.
"""

from kdstore.kernels.arguments import BOXES, BY_ID, PAGE_BITS, POINTS, Array, Tree, Trust
from kdstore.kernels.toolchain.compiler import kernel
from kdstore.kernels.toolchain.memory import present, unlikely


@kernel
def note_pages(trust: Trust, array: int, row: int) -> bool:
    """Return whether a row of one of GATED_ARRAYS is trusted, and note the pages that aren't."""
    first, row_bytes = trust.layout[2 * array], trust.layout[2 * array + 1]
    page, is_trusted = row * row_bytes >> PAGE_BITS, True
    while page << PAGE_BITS < (row + 1) * row_bytes:
        if unlikely(trust.pages[first + page] == 0):
            trust.wanted[first + page] = trust.unsure[0] = 1
            is_trusted = False
        page += 1
    return is_trusted


@kernel
def note_row(tree: Tree, array: int, row: int) -> None:
    if present(tree.trust.pages):
        note_pages(tree.trust, array, row)


@kernel
def note_visit(trust: Trust, flags: Array, array: int, stop: int, row: int) -> None:
    """Note a row in each of GATED_ARRAYS from `array` up to `stop`, and set its flag if all are trusted."""
    is_trusted = True
    while array < stop:
        is_trusted &= note_pages(trust, array, row)
        array += 1
    if is_trusted:
        flags[row] = 1


@kernel
def note_node(tree: Tree, node: int) -> None:
    if present(tree.trust.nodes) and unlikely(tree.trust.nodes[node] == 0):
        note_visit(tree.trust, tree.trust.nodes, BOXES, POINTS, node)


@kernel
def note_leaf(tree: Tree, leaf: int) -> None:
    if present(tree.trust.leaves) and unlikely(tree.trust.leaves[leaf] == 0):
        note_visit(tree.trust, tree.trust.leaves, POINTS, BY_ID, leaf)
