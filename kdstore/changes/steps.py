"""One step of a transaction: what it does to the groups of the view that it was made on."""

from collections.abc import Sequence
from typing import NamedTuple

from kdstore.store.drafts import Draft
from kdstore.store.groups import Group
from kdstore.store.manifest import Schema


class Step(NamedTuple):
    schema: Schema
    removed: Sequence[Group] = ()
    drafts: Sequence[Draft] = ()
    rows: int = 0  # that it deletes or updates
