"""The gamma function, its derivatives, and the distribution that is named after it.

All are computed in float64, but for the quadrature behind a float32 draw. But for the quantile,
none branches on a value.
"""

import functools
import math
from typing import Any

import numpy as np

from tinygrad_mlp.ops.elementwise import NONZERO, POSITIVE, detach, elementwise
from tinygrad_mlp.ops.erf import erfinv, polynomial
from tinygrad_mlp.ops.logic import masked
from tinygrad_mlp.ops.op import Array, Op

# Bernoulli's numbers by their index, from the highest.
# fmt: off
_BERNOULLI = {
    16: -3617 / 510, 14: 7 / 6, 12: -691 / 2730, 10: 5 / 66,
    8: -1 / 30, 6: 1 / 42, 4: -1 / 30, 2: 1 / 6,
}
# fmt: on
_STIRLING = tuple(number / (k * (k - 1)) for k, number in _BERNOULLI.items())


def _stirling_error(z: Array) -> Array:
    """What Stirling's formula lacks of log Γ(z), for z of at least 8."""
    return polynomial(_STIRLING, 1 / (z * z)) / z


def _positive_lgamma(x: Array) -> Array:
    """Below 8, the recurrence Γ(x + 1) = x Γ(x) takes eight steps up."""
    z, q = np.where(x < 8, x + 8, x), x * (x + 7)
    steps = np.where(x < 8, np.log(q * (q + 6) * (q + 10) * (q + 12)), 0)
    value = (z - 0.5) * (np.log(z) - 1) + (math.log(2 * math.pi) - 1) / 2 + _stirling_error(z)
    return np.where((x == 1) | (x == 2), 0, value - steps)


def _lgamma(x: Array) -> Array:
    """Below 0, by the reflection Γ(x) Γ(-x) = -π / (x sin πx)."""
    size = np.abs(x.astype(np.float64))
    value = _positive_lgamma(size)
    sine = np.abs(np.sin(math.pi * (size - np.rint(size)))) / math.pi
    reflected = -np.log(sine) - np.log(size) - value
    return np.where((x < 0) & (size < np.inf), reflected, value).astype(x.dtype)


def _positive_polygamma(x: Array, n: int) -> Array:
    """The recurrence takes enough steps up for the asymptotic series to hold."""
    steps = 10 + n
    z = x + steps
    series = tuple(b * math.comb(k + n, k) / (k + n) for k, b in _BERNOULLI.items())
    tail = (polynomial(series, 1 / (z * z)) / z + 0.5) * _inverse_power(z, n + 1)
    total = tail + (_inverse_power(z, n) / n if n else -np.log(z))
    for k in reversed(range(steps)):
        total = total + _inverse_power(x + k if k else x, n + 1)  # -0 keeps its sign
    return total * float((-1) ** (n + 1) * math.factorial(n))


def _inverse_power(x: Array, n: int) -> Array:
    return 1 / x if n == 1 else (1 / x) ** n


def _cotangent_slope(x: Array, n: int) -> Array:
    """The ``n``-th derivative of π cot πx, which is a polynomial in the cotangent."""
    terms = [0.0, math.pi]  # from the lowest power
    for _ in range(n):
        slope = [-math.pi * k * term for k, term in enumerate(terms)][1:]
        terms = [a + b for a, b in zip([*slope, 0, 0], [0, 0, *slope], strict=True)]
    r = x - np.rint(x)
    return polynomial(tuple(terms[::-1]), np.sin(math.pi * (0.5 - np.abs(r))) / np.sin(math.pi * r))


def _polygamma(x: Array, n: int) -> Array:
    """Below 0, by the reflection ψ(1 - x) - ψ(x) = π cot πx, differentiated ``n`` times."""
    wide = x.astype(np.float64)
    value = _positive_polygamma(np.where(x < 0, 1 - wide, wide), n)
    reflected = (-1) ** n * value - _cotangent_slope(wide, n)
    if not n:  # the two sides of a pole differ in sign
        reflected = np.where(wide == np.rint(wide), np.nan, reflected)
    return np.where(x < 0, reflected, value).astype(x.dtype)


# These three also have a pole at each negative whole number.
lgamma = elementwise(
    "lgamma", _lgamma, lambda g, out, x: g * digamma(x), domain=(NONZERO,), composed=True
)
digamma: Op = elementwise(
    "digamma",
    lambda x: _polygamma(x, 0),
    lambda g, out, x: g * polygamma(x, n=1),
    domain=(NONZERO,),
    composed=True,
)
polygamma: Op = elementwise(
    "polygamma",
    _polygamma,
    lambda g, out, x, n: g * polygamma(x, n=n + 1),
    domain=(NONZERO,),
    settings={"n": [1, 2]},
    composed=True,
    public=(),
)


def log_peak(a: Array) -> Array:
    """log(aᵃ exp(-a) / Γ(a)). For a large ``a`` the terms cancel, so use Stirling's formula."""
    large = np.log(a / (2 * math.pi)) / 2 - _stirling_error(np.maximum(a, 8))
    return np.where(a < 8, a * np.log(a) - a - lgamma(a), large)


def log_density(a: Array, s: Array) -> Array:
    """The log density, at ``s``, of the logarithm of a gamma variable with concentration ``a``."""
    return log_peak(a) - _below_peak(a, s)


def _below_peak(a: Array, s: Array) -> Array:
    d = s - np.log(a)
    return np.where(d < 1, a * (np.expm1(d) - d), np.exp(s) - a * (1 + d))


@functools.cache
def _gauss_legendre(count: int, dtype: type) -> tuple[Array, Array]:
    """Nodes and weights for an integral from 0 to 1."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return ((nodes + 1) / 2).astype(dtype), (weights / 2).astype(dtype)


def _quadrature(a: Array, s: Array, coarse: bool) -> tuple[Array, Array, Array]:
    """A tail of the distribution of ``log_density``, sampled from ``s`` outwards.

    Return whether it is the upper tail, and on a new first axis the offsets from ``s`` and their
    weights. These add up to the tail's probability, in units of the density at ``s``. The lower
    tail is that of ``a + 1``, which is never long, and the upper one is taken beyond its peak.
    A ``coarse`` one is as good as float32 needs.
    """
    depth, count, dtype = (16, 16, np.float32) if coarse else (38, 48, np.float64)
    x = np.exp(s)
    upper = x > a + 1
    shape = np.where(upper, a, a + 1)
    # The density falls by exp(-depth) within this reach, by bounds on its exponent.
    gap, edge = detach(np.abs(x - shape)), detach(x)
    reach = 2 * depth / (gap + np.sqrt(gap * gap + 2 * depth * edge))
    above = np.minimum(reach, np.log1p((depth + detach(a) * reach) / edge))
    below = np.minimum(reach + depth / (gap + edge), (depth + edge) / (gap + edge))
    length, shape, x = (v.astype(dtype) for v in (np.where(upper, above, -below), shape, x))
    nodes, weights = (v.reshape(-1, *[1] * length.ndim) for v in _gauss_legendre(count, dtype))
    offsets = length * nodes
    # In float32, NumPy's tanh and exp are vectorised, and its expm1 is not.
    rise = np.tanh(offsets / 2) * (np.exp(offsets) + 1) if coarse else np.expm1(offsets)
    return upper, offsets, np.exp(shape * offsets - x * rise) * (np.abs(length) * weights)


def _tail(a: Array, s: Array, coarse: bool = False) -> tuple[Array, Array]:
    """Whether the nearer tail at ``s`` is the upper, and its probability over the density there."""
    upper, _, weights = _quadrature(a, s, coarse)
    total = weights.sum(0)
    return upper, np.where(upper, total, (1 + np.exp(s) * total) / a)  # P(a + 1) = P(a) - p / a


def quantile_slope(a: Array, s: Array) -> Array:
    """How fast ``s`` must move with ``a`` for the probability below it to stay the same."""
    dtype, a, s = s.dtype, a.astype(np.float64), s.astype(np.float64)
    upper, offsets, weights = _quadrature(a, s, dtype.itemsize < 8)
    score = s - digamma(np.where(upper, a, a + 1))  # the slope in ``a`` of the log density
    moment = score * weights.sum(0) + (weights * offsets).sum(0)
    return np.where(upper, moment, -(score + np.exp(s) * moment) / a).astype(dtype)


def _incomplete_gamma(a: Array, x: Array, upper: bool) -> Array:
    wide, s = a.astype(np.float64), np.log(x.astype(np.float64))
    is_upper, ratio = _tail(wide, s)
    tail = np.minimum(ratio * np.exp(log_density(wide, s)), 1)
    tail = np.where(((x == 0) | (x == np.inf)) & (a > 0), 0, tail)
    tail = np.where((a == 0) & (x > 0), (~is_upper).astype(np.float64), tail)
    tail = np.where((a == np.inf) & (x >= 0) & (x < np.inf), 0, tail)
    return np.where(is_upper if upper else ~is_upper, tail, 1 - tail).astype(x.dtype)


def _incomplete_rules(
    needed: list[bool], g: Array, out: Array, a: Array, x: Array, upper: bool
) -> list[Array]:
    g, inside = -g if upper else g, (x > 0) & (x < np.inf)
    s = np.log(np.where(inside, x, 1).astype(np.float64))
    per_log = masked(g * np.exp(log_density(a.astype(np.float64), s)), inside)
    at_zero = masked(g * 0 ** (a - 1), x == 0)  # where the density is infinite, 1 or 0
    return [
        -per_log * quantile_slope(a, s) if needed[0] else None,
        per_log / np.where(inside, x, 1) + at_zero,
    ]


# The probability that a gamma variable is below ``x``, or above it if ``upper``.
incomplete_gamma = elementwise(
    "incomplete_gamma",
    _incomplete_gamma,
    joint=_incomplete_rules,
    kinds="ff",
    domain=(POSITIVE,),
    settings={"upper": [False, True]},
    composed=True,
    public=(),
)


def _searched(a: Array, p: Array, coarse: bool) -> Array:
    """Halley's method on the logarithm of the smaller tail, which is concave in ``s``."""
    log_a, peak, wanted = np.log(a), log_peak(a), np.log(np.minimum(p, 1 - p))
    # Start from a lower bound that is close for small values, or Wilson and Hilferty's estimate.
    z = math.sqrt(2) * erfinv(np.float32(2 * p - 1).clip(-1 + 1e-7, 1 - 1e-7))
    estimate = log_a + 3 * np.log(1 + z / np.sqrt(9 * a) - 1 / (9 * a))
    s = found = np.fmax((np.log(p) - peak + log_a) / a + log_a - 1, estimate)
    places, wants_upper = np.arange(len(s)), p > 0.5
    for _ in range(60):
        upper, ratio = _tail(a, s, coarse)
        density = peak - _below_peak(a, s)
        tail = density + np.log(ratio)
        tail = np.where(upper == wants_upper, tail, np.log1p(-np.exp(tail)))
        slope = np.where(wants_upper, -1, 1) * np.exp(density - tail)
        step = (wanted - tail) / slope
        bend = step * (a - np.exp(s) - slope) / 2
        move = np.minimum(step / np.maximum(1 + bend, 0.5), 1)
        s = found[places] = np.where(move > -np.inf, s + move, s)
        # Each step cubes the error, so one that is this small has finished the work.
        far = np.abs(step) > (1e-2 if coarse else 1e-6) / np.sqrt(1 + a) + 1e-14 * np.abs(s)
        if not far.any():
            break
        a, s, peak, wanted, wants_upper, places = (
            x[far] for x in (a, s, peak, wanted, wants_upper, places)
        )
    return found


def _log_gamma_quantile(a: Array, p: Array) -> Array:
    operands: Any = [a, p, None]
    flags: Any = ("buffered", "external_loop", "zerosize_ok")
    # In blocks, as the quadrature takes many numbers for each element.
    with np.nditer(operands, flags, op_dtypes=["d"] * 3, buffersize=4096) as blocks:
        for concentrations, probabilities, out in blocks:
            # A small concentration's upper tail is found as 1 - the lower, which takes digits.
            coarse = p.dtype.itemsize < 8 and not (concentrations < 0.04 * probabilities).any()
            out[...] = _searched(concentrations, probabilities, coarse)
        return blocks.operands[2].astype(p.dtype, order="C")


# The logarithm of the value below which a gamma variable falls with probability ``p``. Its slope
# in ``a`` is the implicit reparameterisation gradient (Figurnov, Mohamed and Mnih, 2018).
log_gamma_quantile = elementwise(
    "log_gamma_quantile",
    _log_gamma_quantile,
    lambda g, out, a, p: g * quantile_slope(a, out),
    lambda g, out, a, p: g * np.exp(-log_density(a, out)),
    domain=(POSITIVE, (0.0, 1.0)),
    public=(),
)
