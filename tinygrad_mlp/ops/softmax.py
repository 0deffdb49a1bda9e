"""Softmax and its relatives, which stay exact in the tails and on fully masked rows."""

import numpy as np

from tinygrad_mlp.ops.indexing import check_range
from tinygrad_mlp.ops.logic import masked
from tinygrad_mlp.ops.op import Array, declare
from tinygrad_mlp.ops.reductions import Axes, amax, sum_, weighted


def _peak(x: Array, axis: Axes) -> Array:
    """The shift that keeps ``exp`` in range. It is finite even if the whole row is -inf."""
    if 0 in x.shape:
        return sum_(x, axis=axis, keepdims=True)
    return np.maximum(amax(x, axis=axis, keepdims=True), np.finfo(x.dtype).min)


def _total(x: Array, axis: int) -> Array:
    return sum_(x, axis=(axis,), keepdims=True)


def _softmax(x: Array, axis: Axes) -> Array:
    weights = np.exp(x - _peak(x, axis))
    # The sum is at least 1 unless the row is fully masked, which then gives zeros.
    return weights / np.maximum(sum_(weights, axis=axis, keepdims=True), 1)


def _softmax_rule(g: Array, out: Array, x: Array, axis: int) -> Array:
    g = masked(g, out != 0)  # a masked logit has no say, even if its log sent back infinity
    first = out * (g - _total(g * out, axis))
    # These add up to zero. Where one probability has rounded to 1, that recovers its share.
    return first - out * _total(first, axis)


softmax = declare(
    "softmax",
    "along",
    lambda x, axis: _softmax(x, (axis,)),
    _softmax_rule,
    composed=True,
)


def _log_softmax(x: Array, axis: int) -> Array:
    shifted = x - _peak(x, (axis,))
    peaks = (shifted == 0).astype(x.dtype)
    # Leaving the peak's 1 out of the sum keeps the digits of everything else.
    rest = _total(np.exp(shifted) - peaks, axis) + np.maximum(_total(peaks, axis) - 1, 0)
    return shifted - np.log1p(rest)


log_softmax = declare(
    "log_softmax",
    "along",
    _log_softmax,
    lambda g, out, x, axis: np.exp(out) * (g - _total(g, axis)) - g * np.expm1(out),
    composed=True,
)


def _logsumexp(x: Array, axis: Axes, keepdims: bool) -> Array:
    peak = np.minimum(_peak(x, axis), np.finfo(x.dtype).max)
    total = sum_(np.exp(x - peak), axis=axis, keepdims=keepdims)
    return np.log(total) + peak.reshape(total.shape)


logsumexp = declare(
    "logsumexp",
    "reduction",
    _logsumexp,
    lambda g, out, x, axis, keepdims: weighted(g, _softmax(x, axis), axis),
    composed=True,
)


def _one_hot(labels: Array, classes: int) -> Array:
    return labels.reshape((*labels.shape, 1)) == np.arange(classes)


def _cross_entropy(logits: Array, labels: Array) -> Array:
    axis, classes = logits.ndim - 1, logits.shape[-1]
    hit = _one_hot(check_range(labels, size=classes, what="class label"), classes)
    shifted = logits - _peak(logits, (axis,))
    # The right class's 1 comes off before the sum, so a loss of 1e-18 is not rounded to 0.
    rest = sum_(np.exp(shifted) - hit, axis=(axis,), keepdims=False)
    return np.log1p(rest) - sum_(masked(shifted, hit), axis=(axis,), keepdims=False)


def _cross_entropy_rule(g: Array, out: Array, logits: Array, labels: Array) -> Array:
    axis = logits.ndim - 1
    hit = _one_hot(labels, logits.shape[-1])
    wrong = masked(softmax(logits, axis=axis), ~hit)
    return g.reshape((*g.shape, 1)) * (wrong - hit * _total(wrong, axis))


# The loss of each row of logits against its integer label.
cross_entropy = declare(
    "cross_entropy",
    "stacked",
    _cross_entropy,
    _cross_entropy_rule,
    None,
    promoted=slice(1),
    signature="(c),()->()",
    kinds="fi",
    prepare=lambda logits, labels: (logits, labels % logits.shape[-1]),
    composed=True,
)
