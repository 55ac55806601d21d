"""The polynomial behind every back end's normal distribution function.

With Φ that function and φ its density, (x + PIVOT) Φ(-x) / φ(x) is nearly a polynomial of (x - PIVOT) / (x + PIVOT).
"""

import math

import numpy as np

PIVOT = 4.0


def _fit(terms: int, limit: float) -> tuple[float, ...]:
    """The coefficients, the constant first, for x from 0 to `limit`, past which φ underflows."""

    def scaled_ratio(u: float) -> float:
        x = PIVOT * (1 + u) / (1 - u)
        return (x + PIVOT) * math.erfc(x / math.sqrt(2)) * math.exp(x * x / 2) * math.sqrt(math.pi / 2)

    domain = -1, (limit - PIVOT) / (limit + PIVOT)
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(scaled_ratio), terms - 1, domain)
    return tuple(map(float, fit.convert(kind=np.polynomial.Polynomial).coef))


#: By the bits of the float type. They are within 7e-7 and 3e-13.
SERIES = {32: _fit(8, 14), 64: _fit(20, 37)}
