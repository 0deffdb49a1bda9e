"""Softmax and its relatives, which stay exact in the tails and on fully masked rows."""

from typing import Any

import numpy as np

from tinygrad_mlp.ops.elementwise import expm1
from tinygrad_mlp.ops.indexing import check_range
from tinygrad_mlp.ops.logic import keep_zeros, masked
from tinygrad_mlp.ops.op import Array, declare
from tinygrad_mlp.ops.reductions import (
    SHORT_ROW,
    Axes,
    amax,
    as_axes,
    ones,
    sum_,
    sum_along,
    times_slopes,
    widened,
)

_LOWEST = {np.dtype(code): np.finfo(code).min for code in "efd"}


def _peak(x: Array, axis: Axes) -> Array:
    """The shift that keeps ``exp`` in range. It is finite even if the whole row is -inf."""
    if 0 in x.shape:
        return sum_(x, axis=axis, keepdims=True)
    return np.maximum(amax(x, axis=axis, keepdims=True), np.finfo(x.dtype).min)


def _shifted_columns(rows: np.ndarray) -> np.ndarray:
    """Each row less its peak, as a column of a new array: NumPy is slow along short rows."""
    columns = rows.T.copy("C" if rows.shape[1] <= SHORT_ROW else "F")
    columns -= np.maximum.reduce(columns, 0, initial=_LOWEST[rows.dtype])
    return columns


def _softmax(x: Array, axis: int | Axes) -> Array:
    weights = np.exp(widened(x) - _peak(x, as_axes(axis)))
    # The sum is at least 1 unless the row is fully masked, which then gives zeros.
    total = np.maximum(sum_(weights, axis=as_axes(axis), keepdims=True), 1)
    return (weights / total).astype(x.dtype)


def _tuned_softmax(x: Array, axis: int | Axes) -> Array:
    if not x.ndim or x.dtype.char == "e":
        return _softmax(x, axis)
    if x.ndim == 2 and axis == 1 and x.shape[1] <= SHORT_ROW:
        weights = _shifted_columns(x)
        np.exp(weights, weights)
        weights /= np.maximum(ones(len(weights), x.dtype).dot(weights), 1)
        return weights.T.copy()
    weights = x - _peak(x, as_axes(axis))
    np.exp(weights, weights)
    weights /= np.maximum(sum_(weights, axis=as_axes(axis), keepdims=True), 1)
    return weights


def _softmax_rule(g: Array, out: Array, x: Array, axis: int | Axes) -> Array:
    # A masked logit has no say. A probability that has rounded to 1 is flat, as a sigmoid's is.
    g = masked(g, x != -np.inf) * (out != 1)
    return out * (g - sum_(g * out, axis=as_axes(axis), keepdims=True))


# Along one axis, or over several.
softmax = declare(
    "softmax",
    "along",
    _tuned_softmax,
    _softmax_rule,
    steep=True,
    expansion=_softmax,
    costly=True,
)


def _log_softmax(x: Array, axis: int) -> Array:
    shifted = x - _peak(x, (axis,))
    peaks = (shifted == 0).astype(x.dtype)
    # Leaving the peak's 1 out of the sum keeps the digits of everything else.
    rest = sum_(np.exp(shifted) - peaks, axis=(axis,), keepdims=True)
    ties = np.maximum(sum_(peaks, axis=(axis,), keepdims=True) - 1, 0)
    return shifted - np.log1p(rest + ties)


def _log_softmax_rule(g: Array, out: Array, x: Array, axis: int) -> Array:
    # This is g - exp(out) * sum(g), arranged so that nothing cancels where exp(out) is near 1.
    return np.exp(out) * (g - sum_(g, axis=(axis,), keepdims=True)) - g * expm1(out)


log_softmax = declare(
    "log_softmax",
    "along",
    _log_softmax,
    _log_softmax_rule,
    steep=True,
    composed=True,
    costly=True,
)


def _logsumexp(x: Array, axis: Axes, keepdims: bool) -> Array:
    peak = np.minimum(_peak(x, axis), np.finfo(x.dtype).max)
    total = sum_(np.exp(x - peak), axis=axis, keepdims=keepdims)
    return np.log(total) + peak.reshape(total.shape)


logsumexp = declare(
    "logsumexp",
    "reduction",
    _logsumexp,
    lambda g, out, x, axis, keepdims: times_slopes(g, softmax(x, axis=axis), axis),
    composed=True,
)


def capped(logarithm: Array) -> Array:
    """As in PyTorch, the logarithm of a probability stops at -100."""
    return np.maximum(logarithm, -100)


def capped_divisor(p: Array, least: float) -> Array:
    """Below ``least`` a steep but finite slope still points the way back, as in PyTorch."""
    return np.where(p < least, max(least, 1e-12), p)


def _probability_rule(g: Array, out: Array, p: Array, y: Array, least: float) -> Array:
    return g * ((1 - y) / capped_divisor(1 - p, least) - y / capped_divisor(p, least))


# The binary cross-entropy of probabilities.
probability_cross_entropy = declare(
    "probability_cross_entropy",
    "elementwise",
    lambda p, y, least: (y - 1) * capped(np.log1p(-p)) - y * capped(np.log(p)),
    _probability_rule,
    lambda g, out, p, y, least: g * (capped(np.log1p(-p)) - capped(np.log(p))),
    domain=((0.0, 1.0),),
    kinks=lambda p, y, least: np.minimum(p, 1 - p) >= least,
    settings={"least": [1e-30]},
    costly=True,
    steep=True,
    composed=True,
)


def one_hot(labels: Array, classes: int) -> Array:
    """A new last axis, which is true at each label."""
    return labels[..., None] == np.arange(classes)


def _cross_entropy(logits: Array, labels: Array) -> Array:
    classes = logits.shape[-1]
    right = one_hot(check_range(labels, size=classes, what="class label"), classes)
    shifted = logits - _peak(logits, (logits.ndim - 1,))
    # The right class's 1 comes off before the sum, so a loss of 1e-18 is not rounded to 0.
    return np.log1p(sum_along(np.exp(shifted) - right, -1)) - sum_along(masked(shifted, right), -1)


def _tuned_cross_entropy(logits: Array, labels: Array) -> Array:
    """The same, picking each row's label by its index instead of by a mask."""
    if labels.shape != logits.shape[:-1] or not logits.size:
        return _cross_entropy(logits, labels)
    if logits.ndim != 2:
        rows = logits.reshape(-1, logits.shape[-1])
        return _tuned_cross_entropy(rows, labels.reshape(-1)).reshape(labels.shape)[()]
    shifted = _shifted_columns(logits)
    order: Any = "C" if shifted.flags.c_contiguous else "F"
    try:
        right = np.ravel_multi_index((labels, np.arange(len(labels))), shifted.shape, order=order)
    except ValueError:
        return _cross_entropy(logits, labels)  # which names the label that is out of range
    flat = shifted.ravel(order)
    picked = flat[right]
    np.exp(flat, flat)
    flat[right] = np.expm1(picked)
    return np.log1p(ones(len(shifted), flat.dtype).dot(shifted)) - picked


def _cross_entropy_rule(g: Array, out: Array, logits: Array, labels: Array) -> Array:
    # Softmax minus one-hot. At the label that is exp(-out) - 1, which expm1 keeps exact in the
    # tail. A fully masked row, whose loss is NaN, passes back zeros.
    g, out = g[..., None], out[..., None]
    p = softmax(logits, axis=logits.ndim - 1)
    slopes = np.where(one_hot(labels, logits.shape[-1]) & (out == out), np.expm1(-out), p)
    return keep_zeros(g * slopes, g)


# The loss of each row of logits against its integer label.
cross_entropy = declare(
    "cross_entropy",
    "stacked",
    _tuned_cross_entropy,
    _cross_entropy_rule,
    None,
    signature="(c),()->()",
    expansion=_cross_entropy,
    costly=True,
    promoted=slice(1),
    kinds="fi",
    prepare=lambda logits, labels: (logits, labels % logits.shape[-1]),
)
