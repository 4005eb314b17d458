"""The tuples and constants that kernels share with their callers.

Inside a kernel an array is a bare pointer to its first element, and an empty array is a null pointer.
docs/format.md describes the arrays of a tree.
"""

from typing import Any, NamedTuple

Array = Any  # a C-contiguous numpy array outside a kernel, a pointer inside

FANOUT_BITS, LEAF_BITS = 3, 5
FANOUT = 1 << FANOUT_BITS  # children of a node
LEAF_SIZE = 1 << LEAF_BITS  # slots of a leaf
MAX_DIM = 64
MAX_SQUAD = 32  # queries that a nearest-neighbour search moves in step
TEAM = LEAF_SIZE  # consecutive regions of a range search that share a walk
WALL_FIELDS = 8  # that describe a box of latitude and longitude
MOST_LANES = 16  # queries in a packet
MAX_PACKET_K = 128
PLACES = 2048  # slots of the leaves that a packet can draw its neighbours from
KEPT_STRIDE = PLACES + 40  # so that a point's coordinates don't compete for one set of the cache
ZOOMED_EXTENT = 2.0**30  # the middle of what float32 can square
MAX_DEPTH = 16  # levels of nodes; a tree of 2**32 slots has fewer

# The fields of one row of `Tree.links`.
FIRST_CHILD, LEAF_START, LEAF_STOP, COUNT = range(4)
LINK_FIELDS = 4
TWIG = 2**32 - 1  # in FIRST_CHILD: this node's children are leaves
NO_ID = 2**32 - 1  # in `Tree.lowest`: the child is absent, or its lowest id is at least this

NO_SLOT = 2**32 - 1  # among numbered slots
MISSING = 2**63 - 1
DAMAGED = -1  # a kernel's result when it meets a link that can't be right
UNUSUAL = 1  # its result when it gives up on unchecked queries, or when a hit is too near a wall to be sure of

# Values of `Metric.norm`. TINY is Euclidean, safe for coordinates whose squares underflow. SPHERE is the
# great-circle distance between unit vectors. BOX measures nothing: it tells a range search to use corners.
MANHATTAN, EUCLIDEAN, CHEBYSHEV, GENERAL, TINY, SPHERE, BOX = range(7)

# Values of `Terms.weighting`, `Terms.source` and `Terms.fold`.
UNIFORM, INVERSE, GAUSSIAN, EXPONENTIAL, EPANECHNIKOV, LINEAR, COSINE = range(7)
ONES, STORED, DISTANCES = range(3)
ADD, LEAST, GREATEST = range(3)
MOMENT_FIELDS = 10  # the count; the sums of x, y and z; and those of xx, xy, yy, xz, yz and zz
BIN_COPIES = 4

LARGEST_COORDINATE = 1e150  # squared distances stay finite
SMALLEST_ORDINARY = 1e-130  # differences between larger values have squares that don't underflow

# Bits in the result of `rows.inspect`.
HAS_INVALID, HAS_TINY, HAS_WIDE = 1, 2, 4


class Fixed(int):
    """An int that is compiled into the kernel as a constant. Each value gets its own machine code."""


PAGE_BITS = 12
PAGE = 1 << PAGE_BITS  # bytes of an array that are trusted together
# The arrays that kernels read, in the order of `Trust.layout`. Those before POINTS have a row for each node.
GATED_ARRAYS = ("boxes", "lowest", "links", "points", "ids", "by_id")
BOXES, LOWEST, LINKS, POINTS, IDS, BY_ID = range(6)


class Trust(NamedTuple):
    """Which of a tree's pages have been checked, and where a kernel notes the others that it reads.

    All are empty if every page has been.
    """

    nodes: Array  # 1 for a node if all of its rows are trusted
    leaves: Array  # the same for a leaf
    pages: Array  # 1 for each trusted page
    layout: Array  # for each of GATED_ARRAYS: its first page, and the bytes in a row
    wanted: Array  # set to 1 for each page that was read, but isn't trusted
    unsure: Array  # its one entry is set to 1 if any was


class Tree(NamedTuple):
    """One segment, or one subtree of it, ready to search."""

    boxes: Array  # (nodes, dim, 2, FANOUT): each child's low and high bounds
    lowest: Array  # (nodes, FANOUT): each child's lowest id, less `id_base`
    links: Array  # (nodes, LINK_FIELDS)
    points: Array  # (leaves, dim, LEAF_SIZE), NaN in unused slots
    ids: Array  # (leaves, LEAF_SIZE) of uint32, less `id_base`; two words each if `wide_ids`
    leaf_masks: Array  # per leaf, a bit for each slot that may be returned; empty if all may
    node_masks: Array  # per node, a bit for each child that has such a slot; empty if unknown
    open_before: Array  # with `leaf_masks`: for each leaf, and for the end, how many such slots come before it
    root: int
    leaves: int
    id_base: int
    wide_ids: int
    trust: Trust
    # In *numbered* trees, the leaves of all and then the nodes of all are counted through, from these for this one.
    leaf_base: int = 0
    node_base: int = 0


class Nodes(NamedTuple):
    """Node arrays under construction."""

    boxes: Array
    lowest: Array
    links: Array
    base: int  # the number that row 0 will have in the segment


class Metric(NamedTuple):
    """How to measure distances."""

    dim: int
    norm: int
    periodic: int
    period: Array  # a length for each axis, if `periodic`
    scaled: int
    scale: Array  # a factor for each axis's offsets, if `scaled`
    p: float  # the exponent, if GENERAL
    radius: float  # the distance that one radian covers, if SPHERE


class Ids(NamedTuple):
    """The ids of some rows: those listed, or if none are, a count from `first`."""

    listed: Array
    first: int


class Splits(NamedTuple):
    """The top of a tree, as a complete binary one. Node 1 is the root, and node `i` has the children `2i`, `2i + 1`."""

    levels: int
    axes: Array
    values: Array
    weights: Array  # of each axis in a row's blend
    tie_blends: Array  # a row that lies on the split goes right from this blend and id up
    tie_ids: Array


class Grid(NamedTuple):
    """Cells on a Z-order curve."""

    steps: int  # along each axis
    low: Array
    scale: Array  # steps to a unit
    codes: Array  # (dim, steps): each axis's share of a cell's bits


class BucketRows(NamedTuple):
    """The rows that buckets are built from."""

    points: Array
    ids: Ids
    order: Array  # row numbers, bucket by bucket
    slots: Array  # receives each row's slot


class BucketPlace(NamedTuple):
    """Where one bucket lies in its segment."""

    first_leaf: int
    leaves: int
    copies: int  # slots that each point takes
    id_base: int


class BucketRoom(NamedTuple):
    """One thread's working arrays, large enough for any bucket."""

    coordinates: Array
    rows: Array
    blocks: Array
    spare: Array
    order: Array


class Leaves(NamedTuple):
    """A bucket's leaves under construction."""

    points: Array
    ids: Array
    rows: Array  # the row in each slot, or -1


class Pile(NamedTuple):
    """(key, id) pairs, and as much room again to sort them in."""

    keys: Array
    ids: Array
    spare_keys: Array
    spare_ids: Array


class Wanted(NamedTuple):
    """What a nearest-neighbour search asks for."""

    k: int
    lanes: int  # the length of the sorted list that holds the best so far, or 0 for a pool
    max_distance: float
    shrink: float  # 1 / (1 + eps)
    patience: int  # leaves that a query may visit alone before it joins a sweep; 0 for no sweeps


class Batch(NamedTuple):
    """Queries for a nearest-neighbour search, and where their answers go."""

    queries: Array  # (m, dim)
    order: Array  # the queries in the order to search them; empty for 0, 1, 2, ...
    rows: Array  # each query's row in the results; empty for its own number
    own_leaf: int  # if not negative, the queries are the first tree's slots, starting with this leaf
    distances: Array  # (rows, k)
    ids: Array  # (rows, k)
    unchecked: int = 0  # 1 if the search is to give up on invalid or tiny coordinates; needs an empty `order`


class Pools(NamedTuple):
    """One thread's room for the candidates of a squad of queries."""

    keys: Array  # (squad + 1, capacity); the last row is spare room for sorting
    ids: Array
    squad: int
    capacity: int


class PacketRoom(NamedTuple):
    """One thread's room for a search in packets."""

    bucket: BucketRoom  # to put a block of queries in order
    log: Array  # (PLACES + MOST_LANES, MOST_LANES) of int32
    kept_points: Array  # (dim, KEPT_STRIDE)
    kept_ids: Array
    rest: Array  # blocks to pass over, and the number to pass over after the next failure


class Packing(NamedTuple):
    """How a batch is searched in packets."""

    block: int  # consecutive queries that are sorted into packets together; a multiple of LEAF_SIZE
    zoom: float  # a power of two, which brings the trees' extent to about ZOOMED_EXTENT
    budget: int  # steps for each packet, past which those of a block cost more than they save
    left: Array  # gets the queries that need the general search, each range's from its own start


class Regions(NamedTuple):
    """Queries for a range search: balls around `low`, or boxes from `low` to `high`."""

    low: Array  # (m, dim)
    high: Array  # `low` again, for balls
    radii: Array
    radius_step: int  # 1 if each query has a radius, 0 if they share one
    order: Array  # the queries in the order to search them; empty for 0, 1, 2, ...
    walls: Array  # (m, WALL_FIELDS), for boxes of latitude and longitude
    # Queries may be stored points, as whole leaves with NaN in the slots to pass over.
    own_base: int = -1  # the `id_base` of their tree, if they are not to find themselves in it
    own_leaf: int = -1  # the leaf that they start with
    finds_later: int = 1  # 0 if they find only the earlier slots of that tree, so that each pair is found once


class Hits(NamedTuple):
    """The results of a range search. With no `ids` it only counts."""

    cursors: Array  # per query, advanced once for each hit
    stops: Array  # per query, the end of its room in `ids` and `distances`
    ids: Array
    distances: Array
    enough: int = 0  # unless this is 0, a count may stop once it is this high


class Totals(NamedTuple):
    """What lies below each leaf and node of numbered trees, with FANOUT spare entries. Empty if it isn't known."""

    counts: Array  # of open slots that have a value
    values: Array  # those values, folded


class Terms(NamedTuple):
    """What to fold over each query's neighbours, and where the answers go."""

    weighting: int
    parameter: float  # the power of an INVERSE weighting, or the bandwidth of those after it
    length: float  # INVERSE weights are powers of this over the distance
    source: int  # of the values
    fold: int  # only ADD takes weights
    values: Array  # if STORED: one for each numbered slot, or for each entry of some lists; NaN is none
    totals: Totals
    centres: Array  # if there are any, one for each query, and a value counts as its offset from that:
    period: float  # the short way round, unless this is 0,
    squares: int  # and squared, if this is set
    weights: Array  # gets each query's sum of weights
    folded: Array


class Moments(NamedTuple):
    latitude_axis: int  # on the sphere, which of x and y is north
    sums: Array  # (m, MOMENT_FIELDS)


class Bins(NamedTuple):
    """Bin `i` is for the measures above `limits[i - 1]` and up to `limits[i]`. Bin 0 is of no interest."""

    edges: int
    limits: Array
    # A measure's *cell* is its bits less the last `shift`, counted from `first_cell`, and kept from 0 to `last_cell`.
    table: Array  # for each cell, the first bin that it meets
    shift: int
    first_cell: int
    last_cell: int
    wide: Array  # the bins that a whole subtree is tried against
    wide_count: int
    weights: Array  # for each numbered slot, or empty for ones; NaN is none
    totals: Array  # `Totals.values` of those
    query_weights: Array


class Histogram(NamedTuple):
    """One thread's sums."""

    recent: Array  # (bins, BIN_COPIES)
    sums: Array
    errors: Array  # what rounding took from `sums`


class Sets(NamedTuple):
    """Disjoint sets of numbered slots."""

    parents: Array  # NO_SLOT for a slot that is in none
    joined: Array  # for each numbered leaf and node, a slot if all those open below it are in its set, or else NO_SLOT
    leaf_base: int  # of the tree that the queries are from
