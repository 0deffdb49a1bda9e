"""Patterns of elementwise ops that have a cheaper form. The graph asks as it builds each node."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from tinygrad_mlp.compiler.ir.graph import IRView


def unchanged_operand(op: str, args: list[IRView], dtype: np.dtype) -> IRView | None:
    """The operand that an op leaves unchanged, bit for bit, if there is one."""
    first, last = args[0], args[-1]
    if op == "astype" and first.dtype == dtype:
        return first
    if op == "where" and first.literal is not None:
        return args[1] if first.literal else last
    if op in ("mul", "div") and last.literal == 1:
        return first
    if op == "mul" and first.literal == 1:
        return last
    if op == "bitwise_and" and dtype.kind == "b" and last.literal is not None:
        return first if last.literal else last
    return None


def _nan_from_zero(is_nan: IRView, is_zero: IRView) -> tuple[IRView, IRView] | None:
    """The x and g of ``isnan(x) & (g == 0)``. Backward passes are full of these."""
    if (is_nan.node.op, is_zero.node.op) != ("ne", "eq") or not is_nan.is_whole:
        return None
    (x, again), (g, zero) = is_nan.node.args, is_zero.node.args
    is_aligned = is_zero.is_whole and is_zero.shape == is_nan.shape
    return (x, g) if is_aligned and x == again and zero.literal == 0 else None


def is_never_nan_from_zero(is_nan: IRView, is_zero: IRView) -> bool:
    """Whether these test an x that is g times finite numbers."""
    pair = _nan_from_zero(is_nan, is_zero)
    return bool(pair and _is_multiple(*pair, finite=True))


def zeros_kept(condition: IRView, zero: IRView, x: IRView) -> IRView | None:
    """``where(isnan(x) & (g == 0), 0, x)`` needs only ``g == 0``, if x is a multiple of g."""
    if zero.literal != 0 or condition.node.op != "bitwise_and" or not x.is_whole:
        return None
    pair = _nan_from_zero(*condition.node.args)
    is_aligned = condition.is_whole and condition.shape == x.shape
    if pair and is_aligned and condition.through(pair[0]) == x and _is_multiple(*pair):
        return condition.through(condition.node.args[1])
    return None


def _is_multiple(x: IRView, g: IRView, finite: bool = False, depth: int = 3) -> bool:
    """Whether ``x`` is zero or NaN wherever ``g`` is zero; or if ``finite``, surely zero."""
    if x == g or not depth or not x.is_whole or x.node.kind != "map":
        return x == g
    args = x.node.args
    factors = args[: {"mul": 2, "div": 1, "neg": 1}.get(x.node.op, 0)]
    if finite:
        others = [arg for arg in args if not (arg.literal and np.isfinite(arg.literal))]
        factors = tuple(arg for arg in factors if others == [arg])
    return any(_is_multiple(factor, g, finite, depth - 1) for factor in factors)


def horner_step(term: IRView, number: IRView) -> list[IRView] | None:
    """The p, x and c of ``p * x + c``, where p is such a step too.

    Only within a polynomial are a multiply and an add rounded once, and so not as NumPy does it.
    """
    if number.literal is None or number.dtype.kind != "f" or not _is(term, "mul"):
        return None
    p, x = term.node.args
    if _is(p, "add") and p.node.args[1].literal is not None and _is(p.node.args[0], "mul"):
        is_step = x in p.node.args[0].node.args
    else:
        is_step = _is(p, "fma") and p.node.args[1] == x
    return [term.through(p), term.through(x), number] if is_step else None


def _is(x: IRView, op: str) -> bool:
    return x.node.op == op and x.node.kind == "map" and x.is_whole
