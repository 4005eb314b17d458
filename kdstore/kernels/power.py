"""Powers of whole vectors, for the general Minkowski distance and for weights. The C library is scalar."""

import math

import numpy as np

from kdstore.kernels.toolchain.compiler import kernel
from kdstore.kernels.toolchain.simd import Lanes, maximum, reinterpret, where

ROOT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
ROUNDER = 1.5 * 2.0**52  # adding this leaves a number's nearest integer in the low bits
ROUNDER_BITS = int(np.float64(ROUNDER).view(np.int64))
# Series in descending order, long enough for float64 on the reduced ranges below.
LOG2_SERIES = tuple(2 / math.log(2) / odd for odd in range(19, 0, -2))
EXP2_SERIES = tuple(math.log(2) ** n / math.factorial(n) for n in range(12, -1, -1))


@kernel
def polynomial(x: Lanes, coefficients: tuple[float, ...]) -> Lanes:
    total = x * coefficients[0] + coefficients[1]
    for term in range(2, len(coefficients)):
        total = total * x + coefficients[term]
    return total


@kernel
def power_of_two(exponent: Lanes) -> Lanes:
    """Return `2 ** exponent` for exponents up to 1000, and 0 for those below -1000."""
    exponent = maximum(exponent, -1001.0)
    rounded = exponent + ROUNDER
    result = polynomial(exponent - (rounded - ROUNDER), EXP2_SERIES)
    scaled = reinterpret(result, np.int64) + (reinterpret(rounded, np.int64) << 52)
    return where(exponent < -1000.0, 0.0, reinterpret(scaled, np.float64))


@kernel
def power(base: Lanes, exponent: float) -> Lanes:
    """Return `base ** exponent` to about 1e-15, for finite bases from 0 up and results below 2**1000.

    A base of 1 gives exactly 1. Results below 2**-1000 may come out as 0.
    """
    if exponent <= 16 and exponent == math.floor(exponent):
        product = base
        for _ in range(int(exponent) - 1):
            product = product * base
        return product

    # base = fraction * 2**scale, with the fraction between sqrt(1/2) and sqrt(2).
    raw = reinterpret(base, np.int64)
    scale = (raw - ROOT_HALF_BITS) >> 52
    fraction = reinterpret(raw - (scale << 52), np.float64)
    ratio = (fraction - 1.0) / (fraction + 1.0)
    whole = reinterpret(scale + ROUNDER_BITS, np.float64) - ROUNDER
    return where(base == 0.0, 0.0, power_of_two((whole + ratio * polynomial(ratio * ratio, LOG2_SERIES)) * exponent))
