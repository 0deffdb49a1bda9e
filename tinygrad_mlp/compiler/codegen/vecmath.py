"""Vector forms of exp, log and their relatives, good to a few units in the last place.

Each brings its argument into a small range and sums a Taylor series there.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from tinygrad_mlp.compiler.codegen.builder import F32, F64, I32, I64, Var

_LN2 = 2 * sum(Fraction(1, (2 * k + 1) * 3 ** (2 * k + 1)) for k in range(40))  # 2 atanh(1/3)
_PI = sum(
    Fraction(2 ** (k + 1) * math.factorial(k) ** 2, math.factorial(2 * k + 1)) for k in range(170)
)


def _pieces(number: Fraction | int, bits: int, count: int) -> list[float]:
    """Floats that add up to ``number``. All but the last are short, so they multiply exactly."""
    pieces = []
    for i in range(1, count):
        pieces.append(math.floor(number * 2 ** (bits * i)) / 2 ** (bits * i))
        number -= Fraction(pieces[-1])
    return [*pieces, float(number)]


def _polynomial(x: Var, coefficients: Sequence[float]) -> Var:
    total = x.f.number(coefficients[-1], x.dtype, x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def _integers(x: Var) -> np.dtype:
    return I32 if x.dtype == F32 else I64


def _clamp(x: Var, low: float, high: float) -> Var:
    x = (x < low).select(low, x)  # written so that NaN passes through
    return (x > high).select(high, x)


def _remainder(x: Var, pieces: Sequence[float]) -> tuple[Var, Var]:
    """The integer n nearest to ``x / sum(pieces)``, and what is left of ``x``."""
    magic = x.f.number(1.5 * 2.0 ** np.finfo(x.dtype).nmant, x.dtype)  # adding it rounds
    shifted = x.fma(1 / sum(pieces), magic)
    n = shifted - magic
    for piece in pieces:
        x = n.fma(-piece, x)
    return shifted.view(_integers(x)) - magic.view(_integers(x)), x


def _split_exp(x: Var) -> tuple[Var, Var]:
    """n and p with exp(x) = 2ⁿ (1 + p)."""
    single = x.dtype == F32
    n, r = _remainder(x, _pieces(_LN2, 12 if single else 32, 2))
    series = [1 / math.factorial(k) for k in range(2, 8 if single else 14)]
    return n, (r * r).fma(_polynomial(r, series), r)


def _power_of_two(n: Var, dtype: np.dtype) -> Var:
    info = np.finfo(dtype)
    return ((n + (info.maxexp - 1)) << info.nmant).view(dtype)


def exp(x: Var) -> Var:
    """e to the x."""
    limit = 110 if x.dtype == F32 else 750
    n, p = _split_exp(_clamp(x, -limit, limit))
    half = n >> 1  # in two steps, so that overflow and subnormals come out right
    return (p + 1) * _power_of_two(half, x.dtype) * _power_of_two(n - half, x.dtype)


def expm1(x: Var) -> Var:
    """exp(x) - 1."""
    n, p = _split_exp(_clamp(x, -40, 89 if x.dtype == F32 else 710))
    half = _power_of_two(n - 1, x.dtype)
    return n.eq(0).select(p, half.fma(p, half - 0.5) * 2)


def tanh(x: Var) -> Var:
    """The hyperbolic tangent."""
    size = x.intrinsic("fabs")
    n, p = _split_exp((size > 20).select(20, size) * -2)
    scale = _power_of_two(n, x.dtype)
    t = scale.fma(p, scale - 1)
    return (t / (t + 2)).intrinsic("copysign", x)


def log(x: Var) -> Var:
    """The natural logarithm."""
    info, integers, single = np.finfo(x.dtype), _integers(x), x.dtype == F32
    subnormal = x < info.tiny
    bits = subnormal.select(x * 2.0**60, x).view(integers)
    # x = 2ⁿ (1 + f), with 1 + f between √½ and √2.
    n = (bits - x.dtype.type(math.sqrt(0.5)).view(integers)) >> info.nmant
    f = (bits - (n << info.nmant)).view(x.dtype) - 1
    exponent = subnormal.select(n - 60, n).astype(I32).astype(x.dtype)
    s = f / (f + 2)  # log(1 + f) = 2 atanh(s)
    tail = s * s * _polynomial(s * s, [2 / (2 * k + 1) for k in range(1, 5 if single else 11)])
    high, low = _pieces(_LN2, 12 if single else 32, 2)
    result = exponent.fma(high, f + s.fma(tail - f, exponent * low))
    special = x.eq(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def log1p(x: Var) -> Var:
    """log(1 + x)."""
    rounded = x + 1
    correction = (x - (rounded - 1)) / rounded
    return log(rounded) + correction.eq(correction).select(correction, 0)


def _sine(x: Var, quarter_turns: int) -> Var:
    f, single = x.f, x.dtype == F32
    n, r = _remainder(x, _pieces(Fraction(_PI) / 2, 11 if single else 32, 5 if single else 4))
    n += quarter_turns
    series = [(-1) ** (k // 2) / math.factorial(k) for k in range(11 if single else 19)]
    sine = (r * r * r).fma(_polynomial(r * r, series[3::2]), r)
    result = (n & 1).eq(0).select(sine, _polynomial(r * r, series[::2]))
    memory = f.scratch(x.dtype, x.lanes)
    memory.store(result.view(n.dtype) ^ (n >> 1 << 8 * x.dtype.itemsize - 1))  # the sign
    # The reduction above is exact only for moderate arguments. The rest take a slower way.
    far = x.intrinsic("fabs") > (6000 if single else 1e6)
    if x.lanes > 1:
        far = f.call(f"llvm.vector.reduce.or.{far.suffix}", [far], far.dtype)
    with f.when(far):
        if single:
            memory.store(_sine(x.astype(F64), quarter_turns).astype(F32))
        else:
            memory.store(x)
            with f.loop(0, x.lanes) as lane:
                element = memory.at(lane.index, F64)
                element.store(element.load(F64).intrinsic("cos" if quarter_turns else "sin"))
    return memory.load(x.dtype, x.lanes)


def sin(x: Var) -> Var:
    """The sine."""
    return _sine(x, 0)


def cos(x: Var) -> Var:
    """The cosine."""
    return _sine(x, 1)
