"""The standard deviation of each coordinate, gathered a chunk at a time."""

from typing import NamedTuple

import numpy as np

from kdstore.space.schema import SCALES


class Spread(NamedTuple):
    """`origin` is one of the points. Measured from it, a constant axis has exactly no spread."""

    rows: int
    origin: np.ndarray
    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def of(cls, points: np.ndarray) -> Spread:
        origin = points[0].copy() if len(points) else np.zeros(points.shape[1])
        offsets = points - origin if len(points) else origin[None]
        mean = offsets.mean(axis=0)
        offsets = (offsets - mean) / np.sqrt(len(offsets))  # so that the sum of squares can't overflow
        return cls(len(points), origin, mean, np.einsum("ij,ij->j", offsets, offsets))

    def joined(self, other: Spread) -> Spread:
        if not (self.rows and other.rows):
            return self if self.rows else other
        share, gap = other.rows / (self.rows + other.rows), other.origin - self.origin + other.mean - self.mean
        variance = (1 - share) * self.variance + share * other.variance + share * (1 - share) * gap * gap
        return Spread(self.rows + other.rows, self.origin, self.mean + share * gap, variance)

    def standard_scale(self) -> list[float]:
        """Return one over each deviation. An axis with none keeps the factor 1."""
        return np.clip(1 / np.sqrt(np.where(self.variance > 0, self.variance, 1)), *SCALES).tolist()
