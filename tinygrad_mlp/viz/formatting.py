"""Numbers, shapes and arrays as short text."""

from __future__ import annotations

import math
import sys

import numpy as np

from tinygrad_mlp.core.node import Spec
from tinygrad_mlp.ops.op import Array


def number(x: Array, digits: int = 4) -> str:
    """One number, to ``digits`` significant digits. Whole-number types stay exact."""
    if np.asarray(x).dtype.kind != "f":
        return str(x)
    return "NaN" if x != x else f"{float(x) + 0.0:.{digits}g}"


def counted(n: int, noun: str) -> str:
    """A count with its noun, as in "1 op" and "1,000 ops"."""
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def shape_and_dtype(array: Array) -> str:
    """The shape and dtype, as in "32×10 float32"."""
    shape = "×".join(map(str, array.shape))
    return f"{f'[{shape}]' if shape else 'scalar'} {array.dtype}"


def has_values(array: Array | None) -> bool:
    """Whether ``array`` holds values, and is neither None nor just a shape and dtype."""
    return array is not None and type(array) is not Spec


def not_finite(array: Array) -> bool:
    """Whether there is a NaN or an infinity."""
    if not has_values(array):
        return False
    if not array.shape:
        return not math.isfinite(array)
    return np.count_nonzero(np.isfinite(array)) < array.size


def finite(array: Array) -> np.ndarray:
    """The finite elements, flat and in float64."""
    flat = np.asarray(array, np.float64).ravel()
    return flat[np.isfinite(flat)]


def _scaled(array: Array) -> tuple[float, np.ndarray]:
    """The largest finite size, and the elements in units of it, whose squares stay in range."""
    flat = finite(array)
    unit = float(np.abs(flat).max(initial=0))
    return (unit, flat / unit) if unit else (0.0, np.zeros(1))


def rms(array: Array) -> float:
    """The typical size of an element: the root of the mean square of the finite ones."""
    unit, flat = _scaled(array)
    return unit * math.sqrt(np.vecdot(flat, flat) / flat.size)


def mean_and_std(array: Array) -> tuple[float, float]:
    """The mean and standard deviation of the finite elements."""
    unit, flat = _scaled(array)
    mean = float(flat.sum()) / flat.size
    return unit * mean, unit * math.sqrt(np.vecdot(flat - mean, flat - mean) / flat.size)


def non_finite_counts(array: Array) -> str:
    """How many elements are not finite, as in "3 NaN, 1 inf of 640"."""
    counts = {"NaN": np.isnan(array).sum(), "inf": np.isinf(array).sum()}
    return ", ".join(f"{n:,} {what}" for what, n in counts.items() if n) + f" of {array.size:,}"


def cells(array: Array) -> list[list[str]] | None:
    """The rows of an array that is small enough to show whole."""
    if not array.size or array.size > 12 or sum(n > 1 for n in array.shape[:-1]) > 1:
        return None
    rows = np.reshape(array, (-1, array.shape[-1] if array.shape else 1))
    if len(rows) > 4 or rows.shape[1] > (6 if len(rows) == 1 else 4):
        return None
    return [[number(x) for x in row] for row in rows]


def _statistics(array: Array, gradient: bool = False) -> str:
    """A large array in one line: its range, its mean and spread, or for a gradient its rms."""
    if not array.size:
        return "empty"
    if not_finite(array):
        return non_finite_counts(array)
    if array.dtype.kind == "b":
        return f"{array.sum():,} True of {array.size:,}"
    if array.dtype.kind != "f":
        return f"{array.min()} to {array.max()}"
    if gradient:
        return f"rms {number(rms(array), 3)}"
    mean, std = mean_and_std(array)
    return f"mean {number(mean, 3)}, sd {number(std, 3)}"


def brief(array: Array, gradient: bool = False, most: int = 6) -> str:
    """Any array in one line: whole if it has at most ``most`` elements, or else its statistics."""
    if not array.shape:
        return number(array)
    if array.size > most or (rows := cells(array)) is None:
        return _statistics(array, gradient)
    lines = [f"[{', '.join(row)}]" for row in rows]
    return lines[0] if array.ndim == 1 else f"[{', '.join(lines)}]"


def printable(text: object, limit: int = 80) -> str:
    """A user's text, with what cannot be printed spelt out, and a long middle left out."""
    if not (shown := str(text)).isprintable():
        shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in shown)
    return shown if len(shown) <= limit else f"{shown[: limit // 2]}…{shown[1 - limit // 2 :]}"


_IN_ASCII = dict(zip("─│├└×·∂²³⁴→…", [*"-|+`x.d", "^2", "^3", "^4", "->", "..."], strict=True))


def for_console(text: str) -> str:
    """``text``, with ASCII in place of the characters that standard output cannot encode."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    lacking = [c for c in set(text) if not c.encode(encoding, "ignore")]
    return text.translate({ord(c): _IN_ASCII.get(c, ascii(c)[1:-1]) for c in lacking})
