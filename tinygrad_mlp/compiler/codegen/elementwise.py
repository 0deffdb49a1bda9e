"""The native form of each elementwise primitive, with NumPy's meaning."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

import numpy as np

from tinygrad_mlp.compiler.codegen import vecmath
from tinygrad_mlp.compiler.codegen.builder import Var


def _extreme(beats: Callable[[Var, Var], Var]) -> Callable[[Var, Var], Var]:
    def choose(a: Var, b: Var) -> Var:  # a NaN on either side wins
        best = beats(b, a).select(b, a)
        return b.ne(b).select(b, best) if b.dtype.kind == "f" else best

    return choose


def _abs(x: Var) -> Var:
    return x.intrinsic("fabs") if x.dtype.kind == "f" else (x < 0).select(-x, x)


def _sign(x: Var) -> Var:
    return (x > 0).select(1, (x < 0).select(-1, x))


def _right_shift(x: Var, count: Var) -> Var:
    last = 8 * x.dtype.itemsize - 1  # LLVM leaves longer shifts undefined
    return ((count >= 0) & (count <= last)).select(x >> count, x >> last >> 1)


_ON_FLOATS: dict[str, Callable[..., Var]] = {
    "div": operator.truediv,
    "fma": Var.fma,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "floor": lambda x: x.intrinsic("floor"),
    "round": lambda x: x.intrinsic("rint"),
    "pow": lambda x, y: x.intrinsic("pow", y),
    "exp": vecmath.exp,
    "expm1": vecmath.expm1,
    "tanh": vecmath.tanh,
    "log": vecmath.log,
    "log1p": vecmath.log1p,
    "log2": lambda x: vecmath.log(x) / math.log(2),
    "log10": lambda x: vecmath.log(x) / math.log(10),
    "sin": vecmath.sin,
    "cos": vecmath.cos,
}
_ON_ALL: dict[str, Callable[..., Var]] = {
    "add": lambda a, b: a | b if a.dtype.kind == "b" else a + b,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": _abs,
    "sign": _sign,
    "maximum": _extreme(operator.gt),
    "minimum": _extreme(operator.lt),
    "eq": Var.eq,
    "ne": Var.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    "right_shift": _right_shift,
    "where": lambda condition, a, b: condition.astype(np.dtype(bool)).select(a, b),
    "astype": lambda x: x,
}

COSTS = dict.fromkeys(_ON_FLOATS, 12) | {"div": 4, "sqrt": 5, "pow": 400}
COSTS |= dict.fromkeys(("floor", "round", "fma"), 1)
"""Rough cycles for one vector. Other ops take about half a cycle."""


def has_native_form(op: str, dtype: np.dtype) -> bool:
    """Whether ``compute`` knows ``op`` on operands of ``dtype``."""
    if op == "right_shift":
        return dtype.kind in "iu"
    return op in _ON_ALL or (op in _ON_FLOATS and dtype.kind == "f")


def compute(op: str, args: list[Var], dtype: np.dtype) -> Var:
    """Emit ``op``. A multiply and an add stay apart, so that results round as NumPy's do."""
    lanes = max(arg.lanes for arg in args)
    function = _ON_ALL.get(op) or _ON_FLOATS[op]
    return function(*[arg.splat(lanes) for arg in args]).astype(dtype)


def neutral(op: str, dtype: np.dtype) -> float:
    """What a reduction by ``op`` starts from."""
    if op not in ("maximum", "minimum"):
        return int(op == "mul")
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if op == "maximum" else np.iinfo(dtype).max
    return int(op == "minimum") if dtype.kind == "b" else math.inf * (-1 if op == "maximum" else 1)
