"""`thin`: points taken in id order, none near another. Each choice rests on those before, so it takes one thread."""

import functools
from typing import Any

import numpy as np

from kdstore.answers.clusters import slab_slots
from kdstore.answers.delivery import Tell
from kdstore.common import options
from kdstore.filter.projection import flattened
from kdstore.filter.selection import Selection
from kdstore.kernels import calls
from kdstore.system.limits import require_room
from kdstore.system.threads import share_out
from kdstore.tree.build.budget import Progress
from kdstore.tree.masks import count_open
from kdstore.tree.search.ranges import regions_of
from kdstore.tree.search.scope import Scope
from kdstore.tree.segment import Segment
from kdstore.view import View


def thin(view: View, radius: Any, p: Any, where: Any, workers: Any, tell: Tell) -> np.ndarray:
    space, step = view.space, slab_slots(view)
    metric, centre = space.metric(space.exponent(p), view.scope.tiny), np.empty((1, space.tree_dim))
    ball = regions_of(centre, centre, np.array([space.distance("radius", radius)]))
    # The kernel closes slots in these as it goes, and leaves just those that are kept.
    masks = [own.copy() for own in Selection(view, where, options.worker_count(workers)).masks()]
    whole = flattened(view, Scope(view.segments, list(map(Segment.tree, view.segments, masks, strict=True)), view.live))
    whole.expect(view.live, 0)
    onwards = {segment: whole.only(range(number, len(masks))) for number, segment in enumerate(view.segments)}
    done = 0
    for segment, _, slots in view.by_id(step):
        bind = functools.partial(calls.thin_slots, metric, ball=ball, slots=slots)
        if share_out(functools.partial(onwards[segment].gated.call, bind), len(slots), workers=1, grain=256):
            raise whole.damaged()
        done += len(slots)
        tell(Progress("thinning", done, view.live))

    count = sum(map(count_open, masks))
    require_room(8 * count, f"{count:,} ids", "a larger radius")
    ids, done = np.empty(count, np.int64), 0
    for segment, kept in zip(view.segments, masks, strict=True):
        first = done
        for slab in segment.slabs_of(step):
            own = segment.ids_at(segment.open_slots(kept, slab))
            ids[done : done + len(own)] = own
            done += len(own)
        ids[first:done].sort()
    return ids
