"""The elementwise ops by their definitions, in arithmetic of thousands of bits.

Finite differences in float64 cannot see a slope of 1e-40 beside a value of 1. These can.
"""

import functools
import math
import operator

import mpmath
import scipy.special
from mpmath import mp


def _erfc(x):
    return mp.erfc(x) if abs(x) < 30 else mp.mpf(2 * (x < 0))  # beyond, it is flat to 1e-390


def _softplus(x):
    return mp.log1p(mp.exp(x))


def _erfcx(x):
    if x < -27:
        return mp.nan  # far beyond any dtype
    return mp.erfc(x) * mp.exp(x * x) if x < 30 else mp.hyperu(0.5, 0.5, x * x) / mp.sqrt(mp.pi)


def _ndtri(p):
    """Newton's method, from SciPy's answer. Each step doubles the digits."""
    if not 0 < p < 1:
        return mp.nan
    x = mp.mpf(scipy.special.ndtri(float(p)))
    for _ in range(3):
        x -= (mp.ncdf(x) - p) / mp.npdf(x)
    return x


def _unless_pole(function):
    return lambda x: mp.nan if x <= 0 and mp.isint(x) else function(x)


def _power(x, y):
    return x**y if abs(y * mp.log(abs(x) or 1)) < 1e4 else mp.nan  # far beyond any dtype


# An op that is not listed goes by mpmath's function of the same name, if there is one.
DEFINITIONS = {
    "add": operator.add,
    "sub": operator.sub,
    "neg": operator.neg,
    "mul": operator.mul,
    "div": operator.truediv,
    "abs": abs,
    "pow": _power,
    "remainder": lambda x, y: x - y * mp.floor(x / y),
    "floor_divide": lambda x, y: mp.floor(x / y),
    "round": mp.nint,
    "log2": lambda x: mp.log(x, 2),
    "erf": lambda x: 1 - _erfc(x) if abs(x) >= 30 else mp.erf(x),
    "erfc": _erfc,
    "erfcx": _erfcx,
    "ndtri": _ndtri,
    "lgamma": _unless_pole(lambda x: mp.re(mp.loggamma(x))),
    "digamma": _unless_pole(mp.digamma),
    "copysign": lambda x, y: abs(x) if y >= 0 else -abs(x),
    "sigmoid": lambda x: 1 / (1 + mp.exp(-x)),
    "softplus": _softplus,
    "logaddexp": lambda x, y: mp.log(mp.exp(x) + mp.exp(y)),
    "logit_cross_entropy": lambda x, t: t * _softplus(-x) + (1 - t) * _softplus(x),
    "relu": lambda x: max(x, 0),
    "maximum": max,
    "minimum": min,
    "clamp_min": max,
    "clamp_max": min,
}


# These are slow, and their slopes are never exponentially small, so fewer bits do.
_SLOW = {DEFINITIONS[name] for name in ("erfcx", "ndtri", "lgamma", "digamma")} | {mp.erfinv}


def definition(op):
    if op.family == "elementwise" and not op.settings:
        return DEFINITIONS.get(op.name) or getattr(mpmath, op.name, None)


def _real(function, point):
    try:
        value = function(*point)
    except ZeroDivisionError:
        return mp.nan
    return mp.nan if mp.im(value) else mp.mpf(value)


@functools.cache
def value_and_slopes(function, point):
    """The function at a point, and its slope in each coordinate. NaN where they are not real."""
    spread = sum(abs(math.frexp(x)[1]) if x else 500 for x in point)
    step = mp.ldexp(1, -(spread + 120))
    bits = 2 * spread + 120 + 1100  # enough to see float64's smallest slope beside 1
    if function in _SLOW:
        step, bits = mp.ldexp(abs(point[0]) or 1, -100), 200 + spread * (abs(point[0]) < 1)
    with mp.workprec(bits):
        point = [mp.mpf(x) for x in point]
        found = [_real(function, point)]
        for i, x in enumerate(point):
            above, below = ([*point[:i], x + h, *point[i + 1 :]] for h in (step, -step))
            found.append((_real(function, above) - _real(function, below)) / (2 * step))
    return [float(x) for x in found]
