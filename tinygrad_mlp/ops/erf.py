"""The error function and its relatives, which NumPy lacks, from operations that it has.

No formula branches on a value, so each is its own expansion.
"""

import math

import numpy as np

from tinygrad_mlp.ops.elementwise import UNIT, elementwise
from tinygrad_mlp.ops.op import Array, Op
from tinygrad_mlp.ops.tuned import LARGE

SLOPE_AT_0 = 2 / math.sqrt(math.pi)

# Highest power first. tests/ops/fit_erf.py derives them.
# fmt: off
_ERF_SINGLE = (
    1.418746466295661e-07, -5.667756307366995e-06, 8.762579964220884e-05, -0.0006197343894523579,
    -0.00019191204876174782, 0.10276910102632043, 1.1283792686330691,
)
_ERF_DOUBLE = (
    728.2425783835723, -3182.4144694923225, 6169.024276704193, -6843.129616196848,
    4652.270334843644, -1904.6886234035887, 443.47767027317656, -93.24919228611144,
    47.59324489568932, -3.6703958242893986, -9.334608354440373, -0.5417359884284257,
    3.59652233443992, 1.2138906917153731, -0.5784463319207059, 0.15329054364820563,
    1.203147211381479, 1.2332712396234902, 1.1283791670955123,
)
_ERFC_SINGLE = (
    -0.16415181931173423, 0.6172974255964004, -0.597327444327263, -0.5856494709344301,
    1.0055996972824066, 2.1536446022133164, -7.399057884749984, 9.689175862542937,
    -7.155411811883288, 2.9999999907178307,
)
_ERFC_DOUBLE = (
    -0.007181077540324581, 0.07318340445369241, -0.3347180485887629, 0.9092971323492206,
    -1.645415754522109, 2.1272517722595268, -2.073139637284308, 1.5635475121449782,
    -0.894156845506818, 0.40895894271352873, -0.2049074602427758, 0.013629099352600598,
    0.11413134563109102, 0.1928211215658977, -0.2804729819790973, -0.7234145490560133,
    1.041275696514292, 2.1484499595087985, -7.3987125366514, 9.689174992309733, -7.155412503859789,
    3.0,
)
_ERFINV_SINGLE = (
    22.903954024636956, 26.74288723067159, -10.365879435511072, -17.279469191479684,
    6.772710381309869, 7.527088673436706, -2.8403723507102425, -0.04561397856392229,
    3.096397762107227, 0.7791458312198112, 1.4415162902289214, 3.5951263956368025,
    2.2864244804099227,
)
_ERFINV_DOUBLE = (
    -4011.5794021541055, 11588.466732325782, -1922.4665874600296, -24853.41442437943,
    19804.4829017831, 21963.85593504396, -30773.475774800063, -7771.287697034717, 26352.59913958641,
    -3248.382887206515, -14905.433644306248, 6303.935466039751, 5658.223785720418,
    -4780.705852187418, -1066.6215983242696, 2492.657142772665, -366.991886355488,
    -959.7509057912391, 485.09868586819454, 240.18269139315544, -287.1620029701195,
    7.523837613639418, 121.62329755524563, -51.80146171730611, -34.7915448172583,
    39.187740071150984, 4.3425089478846015, -17.968761333899078, 4.934350536314457,
    7.470465477663995, -2.725853704485972, -0.03868982505148083, 3.0930563653970164,
    0.7789417201034059, 1.4415527513333442, 3.59512785349409, 2.2864244149050355,
)
# fmt: on
_ASYMPTOTIC = (-135135.0, 10395.0, -945.0, 105.0, -15.0, 3.0, -1.0, 1.0)  # in 1 / (2 x²)


def polynomial(coefficients: tuple[float, ...], x: Array) -> Array:
    """Horner's scheme, with the highest power first."""
    value = coefficients[0] * x
    for coefficient in coefficients[1:-1]:
        if type(value) is np.ndarray:  # with no new arrays, this takes two thirds of the time
            value += coefficient
            value *= x
        else:
            value = (value + coefficient) * x
    return value + coefficients[-1]


def _erf(x: Array) -> Array:
    """tanh has nearly the right shape, and a polynomial corrects its argument."""
    if x.dtype.itemsize < 4:
        return _erf(x.astype(np.float32)).astype(x.dtype)
    if x.dtype.itemsize == 4:
        return np.tanh(x * polynomial(_ERF_SINGLE, np.minimum(x * x, 16)))
    square = np.minimum(x * x, 36)
    return np.tanh(x * polynomial(_ERF_DOUBLE, square / (square + 12)))


def _scaled_tail(x: Array) -> Array:
    """exp(x²) erfc(x), from 0 to where erfc underflows. It is 1 / x times something smooth."""
    shifted = x + 3
    return (
        polynomial(_ERFC_SINGLE if x.dtype.itemsize == 4 else _ERFC_DOUBLE, x / shifted) / shifted
    )


def _erfc(x: Array) -> Array:
    """The tail is found as a product, so it keeps its digits however small."""
    if x.dtype.itemsize < 4:
        return _erfc(x.astype(np.float32)).astype(x.dtype)
    size = np.minimum(np.abs(x), 28)
    tail = np.exp(-size * size) * _scaled_tail(size)
    return (x < 0).astype(x.dtype) * (2 - 2 * tail) + tail


def _tuned_erfc(x: Array) -> Array:
    """The same arithmetic, in place."""
    if x.size < LARGE or x.dtype.itemsize < 4:
        return _erfc(x)
    size = np.abs(x)
    tail = _scaled_tail(size.clip(0, 28, size))
    size *= size
    tail *= np.exp(np.negative(size, size), size)
    mirrored = np.multiply(tail, -2, size)
    mirrored += 2
    mirrored *= x < 0
    tail += mirrored
    return tail


def _erfcx(x: Array) -> Array:
    size = np.abs(x.astype(np.float64))
    far = polynomial(_ASYMPTOTIC, 0.5 / size / size) * (SLOPE_AT_0 / 2) / size
    tail = np.where(size < 28, _scaled_tail(size), far)
    return np.where(x < 0, 2 * np.exp(size * size) - tail, tail).astype(x.dtype)


def _erfinv(y: Array) -> Array:
    """It is y times something that is smooth in log(1 - y²), as Giles (2010) found."""
    if y.dtype.itemsize < 4:
        return _erfinv(y.astype(np.float32)).astype(y.dtype)
    rest = (1 - y) * (1 + y)
    t = 1 - 18 / (12 - np.log(rest))
    factor = polynomial(_ERFINV_SINGLE if y.dtype.itemsize == 4 else _ERFINV_DOUBLE, t)
    return y * np.where(rest == 0, np.inf, factor)


def _solved(log_tail: Array, rounds: int) -> Array:
    """The x with log(erfc(x)) = ``log_tail``: Winitzki's estimate, improved by Halley's method."""
    w = -log_tail - np.log1p(-np.expm1(log_tail))  # -log(1 - erf(x)²)
    a = 4.33 - w / 2
    x = np.sqrt(np.maximum(np.sqrt(a * a + w / 0.147) - a, 0))
    x = np.where(log_tail > -1e-4, log_tail / -SLOPE_AT_0, x)
    for _ in range(rounds):  # each cubes the error, which starts below 0.002
        scaled = _scaled_tail(x)
        reached = np.where(x < 0.5, np.log1p(-_erf(x)), np.log(scaled) - x * x)
        rate = SLOPE_AT_0 / scaled
        step = (reached - log_tail) / rate
        x = x + step / (1 + step * (rate / 2 - x))
    return np.where(log_tail == -np.inf, np.inf, x)


def _ndtri(p: Array) -> Array:
    wide = p.astype(np.float64)
    x = _solved(np.log(2 * np.minimum(wide, 1 - wide)), p.dtype.itemsize // 8 + 1) * math.sqrt(2)
    return np.where(p < 0.5, -x, x).astype(p.dtype)


def erfcx_slope(x: Array) -> Array:
    """2 x erfcx(x) - 2 / √π. Far out these cancel, and leave the rest of the asymptotic series."""
    wide = x.astype(np.float64)
    t = 0.5 / np.maximum(wide, 28) ** 2
    far = SLOPE_AT_0 * t * polynomial(_ASYMPTOTIC[:-1], t)
    return np.where(x < 28, 2 * wide * erfcx(wide) - SLOPE_AT_0, far)


def _ndtri_rule(g: Array, out: Array, p: Array) -> Array:
    # One over the density, from the nearer tail: exp(out² / 2) would magnify the rounding of out.
    distance, tail = np.where(p < 0.5, -out, out), np.where(p < 0.5, p, 1 - p)
    return g * math.sqrt(math.pi / 2) * erfcx(distance * math.sqrt(0.5)) / tail


erf = elementwise("erf", _erf, lambda g, out, x: g * SLOPE_AT_0 * np.exp(-x * x), composed=True)
erfc = elementwise(
    "erfc", _tuned_erfc, lambda g, out, x: g * -SLOPE_AT_0 * np.exp(-x * x), expansion=_erfc
)
erfcx: Op = elementwise(
    "erfcx", _erfcx, lambda g, out, x: g * erfcx_slope(x), composed=True, public=()
)
erfinv = elementwise(
    "erfinv",
    _erfinv,
    lambda g, out, y: g * np.exp(out * out) / SLOPE_AT_0,
    domain=(UNIT,),
    composed=True,
)
# The quantile function of the standard normal distribution.
ndtri = elementwise("ndtri", _ndtri, _ndtri_rule, domain=((0.0, 1.0),), composed=True, public=())
