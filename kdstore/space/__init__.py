"""From the user's coordinates and distances to the tree's, with a class for each kind of space."""

from kdstore.space.base import Space
from kdstore.space.flat import Flat
from kdstore.space.periodic import Periodic
from kdstore.space.schema import new_schema
from kdstore.space.sphere import EARTH_RADIUS, Earth, Sky, Sphere
from kdstore.store.manifest import Schema

__all__ = ["EARTH_RADIUS", "Earth", "Flat", "Periodic", "Sky", "Space", "Sphere", "new_schema", "space_of"]


def space_of(schema: Schema) -> Space:
    kinds: dict[str, type[Space]] = {"flat": Periodic if schema.period else Flat, "earth": Earth, "sky": Sky}
    return kinds[schema.space](schema)
