"""Functions that treat each element on its own. The plain ones come straight from the op table."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tinygrad_mlp.core.dtypes import common_dtype
from tinygrad_mlp.core.record import apply
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.functions.arguments import floating, operand
from tinygrad_mlp.functions.registry import Function, public
from tinygrad_mlp.ops import TABLE, Op, elementwise, logic

arithmetic = public(in_place=True)


def publish(op: Op) -> None:
    """Make a plain elementwise op a function, a method and an in-place method."""

    def unary(input: Any) -> Tensor:
        return apply(op, input)

    def binary(input: Any, other: Any) -> Tensor:
        return apply(op, input, other)

    function: Function = unary if len(op.kinds or op.rules) == 1 else binary
    function.__name__ = function.__qualname__ = op.public[0]
    function.__doc__ = f"The elementwise ``{op.name}``."
    public(*op.public[1:], in_place=True)(function)


for _op in TABLE.values():
    if _op.public:
        publish(_op)

# What follows has more arguments than its op, or is made of several.


def _scaled(x: Any, factor: Any) -> Any:
    return x if isinstance(factor, int | float) and factor == 1 else operand(x) * factor


def _factor_first(name: str, keyword: Any, *given: Any, count: int) -> tuple[Any, ...]:
    """Check the arguments of an older form: one number, and then ``count`` tensors."""
    is_scalar = np.ndim(given[0]) == 0 and all(isinstance(x, Tensor) for x in given[1:])
    if len(given) != count + 1 or not is_scalar or keyword != 1:
        raise TypeError(f"{name} got too many arguments. Give the factor by keyword.")
    return given


@arithmetic
def add(input: Any, other: Any, *older: Any, alpha: Any = 1) -> Tensor:
    """``input + alpha * other``. PyTorch's older form, ``add(input, alpha, other)``, works too."""
    if older:
        alpha, other = _factor_first("add", alpha, other, *older, count=1)
    return apply(elementwise.add, input, _scaled(other, alpha))


@public("subtract", in_place=True)
def sub(input: Any, other: Any, *older: Any, alpha: Any = 1) -> Tensor:
    """``input - alpha * other``. PyTorch's older form, ``sub(input, alpha, other)``, works too."""
    if older:
        alpha, other = _factor_first("sub", alpha, other, *older, count=1)
    return apply(elementwise.sub, input, _scaled(other, alpha))


@public("divide", in_place=True)
def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Tensor:
    """``input / other``, rounded down ("floor") or towards zero ("trunc") if asked."""
    if rounding_mode is None:
        return apply(elementwise.div, input, other)
    if rounding_mode == "floor":
        return apply(elementwise.floor_divide, input, other)
    if rounding_mode == "trunc":
        x, y = operand(input), operand(other)
        whole = common_dtype([x, y], floating=False).kind != "f"
        return (x - fmod(x, y)) // y if whole else trunc(div(x, y))
    raise ValueError(f'rounding_mode must be None, "floor" or "trunc", not {rounding_mode!r}.')


@arithmetic
@composite
def fmod(input: Any, other: Any) -> Tensor:
    """The remainder that has the sign of ``input``."""
    x = as_tensor(input)
    sign = where(x < 0, -1, 1).astype(x.dtype)
    return x * sign % abs(operand(other)) * sign


@arithmetic
def pow(input: Any, exponent: Any) -> Tensor:
    """``input ** exponent``."""
    return apply(elementwise.pow_, input, exponent)


@arithmetic
@composite
def square(input: Any) -> Tensor:
    """``input * input``."""
    x = as_tensor(input)
    return x * x


@arithmetic
@composite
def reciprocal(input: Any) -> Tensor:
    """``1 / input``."""
    return 1 / as_tensor(input)


@arithmetic
@composite
def rsqrt(input: Any) -> Tensor:
    """``1 / sqrt(input)``."""
    return 1 / apply(elementwise.sqrt, input)


@arithmetic
@composite
def exp2(input: Any) -> Tensor:
    """``2 ** input``."""
    return 2.0 ** as_tensor(input)


@arithmetic
def deg2rad(input: Any) -> Tensor:
    """Degrees as radians."""
    return as_tensor(input) * (math.pi / 180)


@arithmetic
def rad2deg(input: Any) -> Tensor:
    """Radians as degrees."""
    return as_tensor(input) * (180 / math.pi)


@arithmetic
def floor(input: Any) -> Tensor:
    """The largest whole number that is not above each element."""
    x = as_tensor(input)
    return apply(elementwise.floor, x) if x.dtype.kind == "f" else x.clone()


@arithmetic
@composite
def ceil(input: Any) -> Tensor:
    """The smallest whole number that is not below each element."""
    return -floor(-as_tensor(input))


@public("fix", in_place=True)
@composite
def trunc(input: Any) -> Tensor:
    """Each element, rounded towards zero."""
    x = as_tensor(input)
    return where(x < 0, ceil(x), floor(x))


@arithmetic
@composite
def frac(input: Any) -> Tensor:
    """The fractional part of each element, with its sign."""
    return as_tensor(input) - trunc(input)


@arithmetic
def round(input: Any, decimals: int = 0) -> Tensor:
    """Each element, rounded to ``decimals`` places. Halves go to the even neighbour."""
    x = as_tensor(input)
    if decimals < 0:
        return (round(x.double() / 10.0**-decimals) * 10.0**-decimals).astype(x.dtype)
    if x.dtype.kind != "f":
        return x.clone()
    if decimals == 0:
        return apply(elementwise.round_, x)
    return round(x * 10.0**decimals) / 10.0**decimals


@public("clip", in_place=True)
@composite
def clamp(input: Any, min: Any = None, max: Any = None) -> Tensor:
    """Each element, moved into the range from ``min`` to ``max``."""
    if min is None and max is None:
        raise ValueError("clamp needs min, max or both.")
    x = input if min is None else clamp_min(input, min)
    return x if max is None else clamp_max(x, max)


@arithmetic
def clamp_min(input: Any, min: Any) -> Tensor:
    """Each element, raised to ``min`` if it is below."""
    return apply(elementwise.clamp_min, input, min)


@arithmetic
def clamp_max(input: Any, max: Any) -> Tensor:
    """Each element, lowered to ``max`` if it is above."""
    return apply(elementwise.clamp_max, input, max)


@arithmetic
@composite
def lerp(input: Any, end: Any, weight: Any) -> Tensor:
    """The point ``weight`` of the way from ``input`` to ``end``, exact at both ends."""
    start, end, weight = as_tensor(input), operand(end), operand(weight)
    step = end - start
    if isinstance(weight, Tensor):
        return where(weight < 0.5, start + weight * step, end - (1 - weight) * step)
    return start + weight * step if weight < 0.5 else end - (1 - weight) * step


@arithmetic
@composite
def addcmul(input: Any, tensor1: Any, tensor2: Any, *older: Any, value: Any = 1) -> Tensor:
    """``input + value * tensor1 * tensor2``. In PyTorch's older form, ``value`` comes second."""
    if older:
        value, tensor1, tensor2 = _factor_first("addcmul", value, tensor1, tensor2, *older, count=2)
    return add(input, apply(elementwise.mul, _scaled(tensor1, value), tensor2))


@arithmetic
@composite
def addcdiv(input: Any, tensor1: Any, tensor2: Any, *older: Any, value: Any = 1) -> Tensor:
    """``input + value * tensor1 / tensor2``. In PyTorch's older form, ``value`` comes second."""
    if older:
        value, tensor1, tensor2 = _factor_first("addcdiv", value, tensor1, tensor2, *older, count=2)
    return add(input, div(_scaled(tensor1, value), tensor2))


def as_mask(condition: Any, name: str) -> Tensor:
    """``condition`` as a Tensor, which the function ``name`` needs to be of booleans."""
    mask = as_tensor(condition)
    if mask.dtype.kind != "b":
        raise TypeError(f"{name} needs a boolean mask, not {mask.dtype}. Compare, or use .bool().")
    return mask


@public(method=False)
def where(condition: Any, input: Any = None, other: Any = None) -> Any:
    """``input`` where ``condition`` is true, else ``other``. With neither, the true indices."""
    if input is None and other is None:
        return as_tensor(condition).nonzero(as_tuple=True)
    if input is None or other is None:
        raise TypeError("where needs both input and other, or neither.")
    if isinstance(condition, Tensor) and condition.dtype.char == "B":  # PyTorch's older masks
        condition = condition != 0
    return apply(logic.where, as_mask(condition, "where"), input, other)


def _where(self: Tensor, condition: Any, other: Any) -> Tensor:
    """This tensor where ``condition`` is true, and ``other`` elsewhere."""
    return where(condition, self, other)


Tensor.where = _where  # type: ignore[assignment]


@arithmetic
@composite
def masked_fill(input: Any, mask: Any, value: Any) -> Tensor:
    """``input``, with ``value`` where ``mask`` is true."""
    x = as_tensor(input)
    return where(as_mask(mask, "masked_fill"), as_tensor(value, x.dtype), x).contiguous()


@public(method=False)
def promote_types(type1: Any, type2: Any) -> np.dtype:
    """The dtype in which tensors of these two dtypes are combined."""
    return common_dtype([np.empty(0, type1), np.empty(0, type2)], floating=False)


@public()
@composite
def isnan(input: Any) -> Tensor:
    """Which elements are NaN."""
    x = as_tensor(input)
    return x != x


@public()
@composite
def isinf(input: Any) -> Tensor:
    """Which elements are infinite."""
    return abs(floating(input)) == math.inf


@public()
@composite
def isfinite(input: Any) -> Tensor:
    """Which elements are neither infinite nor NaN."""
    return abs(floating(input)) < math.inf


@arithmetic
@composite
def nan_to_num(
    input: Any, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """``input`` with numbers for NaN and infinity: by default 0 and the dtype's extremes."""
    x = as_tensor(input)
    if x.dtype.kind != "f":
        return x.clone()
    limits = np.finfo(x.dtype)
    above = where(x == math.inf, limits.max if posinf is None else posinf, x)
    below = where(x == -math.inf, limits.min if neginf is None else neginf, above)
    return where(isnan(x), nan or 0.0, below)


@public()
@composite
def isclose(
    input: Any, other: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Where ``|input - other| <= atol + rtol * |other|``."""
    pair = [operand(input), operand(other)]
    dtype = common_dtype(pair, floating=False)
    x, y = (as_tensor(each, dtype if dtype.kind == "f" else np.float64) for each in pair)
    close = (x == y) | ((abs(x - y) <= atol + rtol * abs(y)) & isfinite(y))
    return close | (isnan(x) & isnan(y)) if equal_nan else close


@public()
def allclose(
    input: Any, other: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether ``isclose`` holds everywhere."""
    return bool(isclose(input, other, rtol, atol, equal_nan).all())


@public()
def equal(input: Any, other: Any) -> bool:
    """Whether the shapes and all the elements are the same."""
    x, y = as_tensor(input), as_tensor(other)
    return x.shape == y.shape and bool((x == y).all())


@arithmetic
def logical_not(input: Any) -> Tensor:
    """True where ``input`` is zero."""
    return ~as_tensor(input, bool)


@arithmetic
def logical_and(input: Any, other: Any) -> Tensor:
    """True where both are nonzero."""
    return as_tensor(input, bool) & as_tensor(other, bool)


@arithmetic
def logical_or(input: Any, other: Any) -> Tensor:
    """True where at least one is nonzero."""
    return as_tensor(input, bool) | as_tensor(other, bool)


@arithmetic
def logical_xor(input: Any, other: Any) -> Tensor:
    """True where exactly one is nonzero."""
    return as_tensor(input, bool) ^ as_tensor(other, bool)
