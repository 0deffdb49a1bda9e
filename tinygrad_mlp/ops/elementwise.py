"""Arithmetic and functions of single numbers."""

import functools
import math
import operator
from typing import Any

import numpy as np

from tinygrad_mlp.ops import tuned
from tinygrad_mlp.ops.logic import keep_zeros, masked, where
from tinygrad_mlp.ops.op import Array, Op, Rule, declare

ANY = (-math.inf, math.inf)
NONZERO = (-math.inf, 0.0, math.inf)
POSITIVE = (0.0, math.inf)
UNIT = (-1.0, 1.0)


def elementwise(name: str, forward: Any, *rules: Rule | None, **facts: Any) -> Op:
    """Declare an op that treats each element on its own, public under its name and NumPy's."""
    ufunc = facts.setdefault("ufunc", forward if isinstance(forward, np.ufunc) else None)
    facts.setdefault("public", tuple(dict.fromkeys([name, ufunc.__name__ if ufunc else name])))
    facts.setdefault("steep", True)
    facts.setdefault("costly", True)
    facts.setdefault("hint", "Sizes must match from the right, or be 1; try reshape or unsqueeze.")
    return declare(name, "elementwise", forward, *rules, **facts)


# These keep integers as integers. The slopes of the second kind are never infinite or NaN.
_on_any_dtype = functools.partial(elementwise, promotion="common", costly=False)
_piecewise_linear = functools.partial(_on_any_dtype, steep=False)
_on_floats = functools.partial(_piecewise_linear, promotion="float")


def _same(g: Array, *_: Array, **__: Any) -> Array:
    return g


def _flat(g: Array, *_: Array) -> Array:
    return np.zeros_like(g)


def _to_integer(x: Array) -> Array:
    return x - np.rint(x)


# The operators are as fast as the ufuncs on arrays, and ten times faster on NumPy scalars.
add = _piecewise_linear("add", operator.add, _same, _same, ufunc=np.add)
sub = _piecewise_linear("sub", operator.sub, _same, lambda g, out, x, y: -g, ufunc=np.subtract)
neg = _piecewise_linear("neg", operator.neg, lambda g, out, x: -g, ufunc=np.negative)
mul = _on_any_dtype(
    "mul", operator.mul, lambda g, out, x, y: g * y, lambda g, out, x, y: g * x, ufunc=np.multiply
)
div = elementwise(
    "div",
    operator.truediv,
    lambda g, out, x, y: g / y,
    lambda g, out, x, y: -g * out / y,
    ufunc=np.divide,
    public=("div", "true_divide"),
    domain=(ANY, NONZERO),
    costly=False,
)


def _power(x: Array, y: Array) -> Array:
    if y.dtype.kind == "i" and (y < 0).any():
        raise TypeError("pow: integers have no negative powers. Convert them with .float().")
    return tuned.power(x, y.item()) if y.ndim == 0 and x.ndim and x.dtype.kind == "f" else x**y


def at_limits(slope: Array, x: Array, y: Array) -> Array:
    """The power rule's ``slope``, put right for ``y`` of 0, and for a ``y`` too large to be odd."""
    if isinstance(y, np.floating) and 0 < abs(y) < 2048:  # which even float16 counts up to
        return slope
    rounded_to_even = (np.abs(y) > 1) & (y - (y - 1) != 1)
    return keep_zeros(np.where(rounded_to_even & (x < 0), -slope, slope), y)


pow_ = _on_any_dtype(
    "pow",
    _power,
    lambda g, out, x, y: g * at_limits(y * x ** (y - 1), x, y),
    # 0 ** y is flat
    lambda g, out, x, y: g * out * np.log(x + ((x == 0) & (y >= 0)).astype(out.dtype)),
    ufunc=np.power,
    public=("pow",),
    prepare=lambda x, y: (x, np.rint(y) if (x < 0).any() else y),  # or the power is not real
)
_DIVISION: dict[str, Any] = {"domain": (ANY, NONZERO), "kinks": lambda x, y: _to_integer(x / y)}
remainder = _on_any_dtype(
    "remainder", np.remainder, _same, lambda g, out, x, y: -g * (x // y), **_DIVISION
)
floor_divide = _piecewise_linear("floor_divide", np.floor_divide, _flat, _flat, **_DIVISION)

abs_ = _on_any_dtype("abs", np.absolute, lambda g, out, x: g * np.sign(x), kinks=lambda x: x)
sign = _piecewise_linear("sign", np.sign, _flat, kinks=lambda x: x)


def sign_of_bit(x: Array) -> Array:
    """1 or -1, also for the two zeros, which their reciprocals tell apart."""
    return 1 - 2 * ((x < 0) | (1 / x < 0)).astype(x.dtype)


copysign = elementwise(
    "copysign",
    np.copysign,
    lambda g, out, x, y: g * np.sign(x) * sign_of_bit(y),
    _flat,
    kinks=lambda x, y: np.minimum(np.abs(x), np.abs(y)),
    expansion=lambda x, y: np.abs(x) * sign_of_bit(y),
)
nextafter = elementwise(
    "nextafter", np.nextafter, lambda g, out, x, y: masked(g, x != y), _flat, kinks=operator.sub
)
floor = _on_floats("floor", np.floor, _flat, kinks=_to_integer)
round_ = _on_floats(
    "round", np.rint, _flat, kinks=lambda x: _to_integer(x + 0.5), public=("round",)
)

exp = elementwise("exp", np.exp, lambda g, out, x: g * out)
expm1 = elementwise("expm1", tuned.expm1, lambda g, out, x: g * np.exp(x), ufunc=np.expm1)
log = elementwise("log", np.log, lambda g, out, x: g / x, domain=(POSITIVE,))
log1p = elementwise("log1p", np.log1p, lambda g, out, x: g / (1 + x), domain=((-1.0, math.inf),))
log2 = elementwise("log2", np.log2, lambda g, out, x: g / (x * math.log(2)), domain=(POSITIVE,))
log10 = elementwise("log10", np.log10, lambda g, out, x: g / (x * math.log(10)), domain=(POSITIVE,))
sqrt = elementwise("sqrt", np.sqrt, lambda g, out, x: g / (2 * out), domain=(POSITIVE,))

sin = elementwise("sin", np.sin, lambda g, out, x: g * np.cos(x))
cos = elementwise("cos", np.cos, lambda g, out, x: -g * np.sin(x))
tan = elementwise("tan", np.tan, lambda g, out, x: g * (1 + out * out))
sinh = elementwise("sinh", np.sinh, lambda g, out, x: g * np.cosh(x))
cosh = elementwise("cosh", np.cosh, lambda g, out, x: g * np.sinh(x))
tanh = elementwise("tanh", np.tanh, lambda g, out, x: g * (1 - out * out))
asin = elementwise(
    "asin", np.arcsin, lambda g, out, x: g / np.sqrt((1 - x) * (1 + x)), domain=(UNIT,)
)
acos = elementwise(
    "acos", np.arccos, lambda g, out, x: -g / np.sqrt((1 - x) * (1 + x)), domain=(UNIT,)
)
atan = elementwise("atan", np.arctan, lambda g, out, x: g / (1 + x * x))
asinh = elementwise("asinh", np.arcsinh, lambda g, out, x: g / hypot(x, x.dtype.type(1)))
acosh = elementwise(
    "acosh",
    np.arccosh,
    lambda g, out, x: g / (np.sqrt(x - 1) * np.sqrt(x + 1)),
    domain=((1.0, math.inf),),
)
atanh = elementwise("atanh", np.arctanh, lambda g, out, x: g / ((1 - x) * (1 + x)), domain=(UNIT,))


def nonzero_divisor(x: Array) -> Array:
    """``x`` with infinity for zero, so that 0 / 0 is 0 and so are all its derivatives."""
    return np.where(x == 0, np.inf, x)


hypot: Op = elementwise(
    "hypot",
    np.hypot,
    lambda g, out, x, y: g * (x / nonzero_divisor(out)),
    lambda g, out, x, y: g * (y / nonzero_divisor(out)),
    kinks=np.hypot,
)


def over_squared_radius(x: Array, y: Array) -> Array:
    """x / (x² + y²), without the squares, which overflow long before the answer does."""
    radius = nonzero_divisor(hypot(x, y))
    return x / radius / radius


atan2 = elementwise(
    "atan2",
    np.arctan2,
    lambda g, out, y, x: g * over_squared_radius(x, y),
    lambda g, out, y, x: -g * over_squared_radius(y, x),
    kinks=lambda y, x: np.hypot(y, np.maximum(x, 0)),
)


sigmoid = elementwise(
    "sigmoid",
    lambda x: 1 / (1 + np.exp(-x)),
    lambda g, out, x: g * out * (1 - out),
    composed=True,
)
softplus = elementwise(
    "softplus",
    lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
    lambda g, out, x: g * sigmoid(x),
    public=(),
    composed=True,
)


def difference(x: Array, y: Array) -> Array:
    """x - y, where equal infinities are 0 apart."""
    return masked(x - y, ~((x == y) & (np.abs(x) == np.inf)))


logaddexp = elementwise(
    "logaddexp",
    lambda x, y: np.maximum(x, y) + np.log1p(np.exp(-np.abs(difference(x, y)))),
    lambda g, out, x, y: g * masked(sigmoid(difference(x, y)), out != -np.inf),
    lambda g, out, x, y: g * masked(sigmoid(difference(y, x)), out != -np.inf),
    ufunc=np.logaddexp,
    composed=True,
)


def _logit_loss(x: Array, target: Array) -> Array:
    slope = (x > 0) - target  # exactly 0 for a confident right answer, so the tail survives
    return masked(x, slope != 0) * slope + np.log1p(np.exp(-np.abs(x)))


logit_cross_entropy = elementwise(
    "logit_cross_entropy",
    _logit_loss,
    lambda g, out, x, target: g * ((1 - target) * sigmoid(x) - target * sigmoid(-x)),
    lambda g, out, x, target: -g * x,
    composed=True,
    public=(),
)


_small_zeros = functools.lru_cache(maxsize=64)(np.zeros)


def _relu(x: Array) -> Array:
    # NumPy's maximum is vectorised between two arrays, and much slower against a number.
    if x.size > 1 << 14:
        zeros = np.zeros_like(x)
        return np.maximum(x, zeros, out=zeros)
    return np.maximum(x, _small_zeros(x.shape if x.flags.c_contiguous else (), x.dtype))


relu = _piecewise_linear(
    "relu",
    _relu,
    lambda g, out, x: masked(g, out != 0),
    kinks=lambda x: x,
    expansion=lambda x: np.maximum(x, x.dtype.type(0)),
)


def _leaky_relu(x: Array, slope: float) -> Array:
    return where(x > 0, x, x * slope)


leaky_relu = _on_floats(
    "leaky_relu",
    lambda x, slope: np.maximum(x, x * slope) if 0 < slope <= 1 else _leaky_relu(x, slope),
    lambda g, out, x, slope: where(x > 0, g, g * slope),
    kinks=lambda x, slope: x,
    expansion=_leaky_relu,
    settings={"slope": [0.25, -2.0]},
    public=(),
)


def winners_share(g: Array, beaten: Array, tied: Array) -> Array:
    """The winner of a comparison takes the gradient, and a tie splits it."""
    return masked(g, ~beaten) - masked(g, tied) / 2


maximum = _on_any_dtype(
    "maximum",
    np.maximum,
    lambda g, out, x, y: winners_share(g, beaten=x < y, tied=x == y),
    lambda g, out, x, y: winners_share(g, beaten=y < x, tied=x == y),
    kinks=operator.sub,
)
minimum = _on_any_dtype(
    "minimum",
    np.minimum,
    lambda g, out, x, y: winners_share(g, beaten=x > y, tied=x == y),
    lambda g, out, x, y: winners_share(g, beaten=y > x, tied=x == y),
    kinks=operator.sub,
)

# The same values as maximum and minimum, but on the bound itself ``x`` keeps the whole gradient.
clamp_min = _piecewise_linear(
    "clamp_min",
    lambda x, low: np.maximum(x, low),
    lambda g, out, x, low: masked(g, ~(x < low)),
    lambda g, out, x, low: masked(g, x < low),
    kinks=operator.sub,
    composed=True,
)
clamp_max = _piecewise_linear(
    "clamp_max",
    lambda x, high: np.minimum(x, high),
    lambda g, out, x, high: masked(g, ~(x > high)),
    lambda g, out, x, high: masked(g, x > high),
    kinks=operator.sub,
    composed=True,
)

# The values of both clamps, but here the slope on a bound is 0.
hardtanh = _on_floats(
    "hardtanh",
    lambda x, low, high: x.clip(low, high),
    lambda g, out, x, low, high: masked(g, ~((x <= low) | (x >= high))),
    kinks=lambda x, low, high: np.minimum(np.abs(x - low), np.abs(x - high)),
    expansion=lambda x, low, high: np.minimum(np.maximum(x, low), high),
    settings={"low": [-1.0, 0.0], "high": [1.0]},
    public=(),
)

_PLUMBING: dict[str, Any] = {"promotion": None, "steep": False, "public": (), "costly": False}
astype = elementwise(
    "astype",
    lambda x, dtype: x.astype(dtype),
    _same,
    settings={"dtype": [np.dtype("float64"), np.dtype("int64"), np.dtype("bool")]},
    kinks=lambda x, dtype: np.inf if dtype.kind == "f" else _to_integer(x),
    **_PLUMBING,
)
clone = elementwise("clone", tuned.copy, _same, **_PLUMBING)
detach = elementwise("detach", lambda x: x[...], view=True, kinds="f", **_PLUMBING)
