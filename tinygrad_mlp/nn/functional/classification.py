"""Losses over classes, and labels."""

from __future__ import annotations

from typing import Any

import numpy as np

from tinygrad_mlp.core.dtypes import FLOATS, int64
from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.modes import active_trace
from tinygrad_mlp.core.pending import is_waiting
from tinygrad_mlp.core.record import apply
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor, as_tensor, constant
from tinygrad_mlp.nn.arguments import check_fraction, floating, is_result_of, whole_numbers
from tinygrad_mlp.nn.functional.losses import chosen_reduction, reduced, weighted_log
from tinygrad_mlp.nn.functional.precision import in_float32
from tinygrad_mlp.ops import softmax
from tinygrad_mlp.ops.indexing import check_range
from tinygrad_mlp.ops.logic import masked
from tinygrad_mlp.ops.reductions import mean
from tinygrad_mlp.ops.shape import transpose
from tinygrad_mlp.support.callsite import warn

__all__ = ["cross_entropy", "multi_margin_loss", "multilabel_margin_loss", "nll_loss", "one_hot"]


_UNSIGNED = np.dtype(np.uint64)


def _hits(labels: Tensor, classes: int) -> Tensor:
    return softmax.one_hot(check_range(labels, size=classes, what="class label"), classes)


@composite
def one_hot(tensor: Any, num_classes: int = -1) -> Tensor:
    """A new last axis with 1 at each label and 0 elsewhere. To compile, give ``num_classes``."""
    labels = whole_numbers(tensor, "The labels of one_hot")
    if num_classes == -1:
        if 0 in labels.shape:
            raise ValueError("one_hot cannot count the classes of no labels. Give num_classes.")
        num_classes = max(int(labels.max()) + 1, 1)
    return _hits(labels, num_classes).astype(np.int64)


def _classes_last(loss: str, x: Tensor) -> Tensor:
    if x.ndim == 0:
        raise ShapeError(f"{loss} needs input of shape (batch, classes), not one number.")
    return x if x.ndim <= 2 else transpose(x, axes=(0, *range(2, x.ndim), 1))


def _class_weights(loss: str, weight: Any, x: Tensor) -> Tensor | None:
    if weight is None:
        return None
    w = as_tensor(weight, x.dtype)
    if w.shape != x.shape[-1:]:
        raise ShapeError(f"{loss} needs one weight for each of {x.shape[-1]} classes: {w.shape}.")
    return w


def _all_count(labels: Tensor, classes: int, ignore_index: int) -> bool:
    """Whether it is known that each label names a class, and that none is ignored."""
    given = labels._array
    if active_trace.get() or is_waiting(given) or not given.size:
        return False
    # As unsigned, negative labels are huge, so one maximum checks both ends of the range.
    unsigned = given.view(_UNSIGNED)
    in_range = unsigned.item(unsigned.argmax()) < classes
    return in_range and not (0 <= ignore_index < classes and ignore_index in given)


def _one_for_each_row(loss: str, input: Tensor, target: Tensor) -> Tensor:
    """``target`` in the shape of ``input`` without its classes."""
    wanted = input.shape[:1] + input.shape[2:] if input.ndim > 1 else ()
    if target.shape != wanted:
        if target.ndim > input.ndim and target.shape[:1] == input.shape[:1] != (1,):
            raise ShapeError(
                f"{loss} got input of shape {input.shape} and labels of shape {target.shape}. "
                "The model's output comes first, as (batch, classes), and the labels second."
            )
        if target.shape != (*wanted, 1):
            raise ShapeError(
                f"{loss} got input of shape {input.shape}, so it needs labels of shape {wanted}, "
                f"not {target.shape}. The input's axes are (batch, classes, ...); for one output "
                "a row, use binary_cross_entropy_with_logits."
            )
        target = target.reshape(wanted)
    return target


def _labels(
    loss: str, input: Tensor, target: Tensor, ignore_index: int
) -> tuple[Tensor, Tensor | None]:
    """The labels with 0 for the ignored ones, and a mask of those that count (None for all)."""
    labels = whole_numbers(_one_for_each_row(loss, input, target), f"The labels of {loss}")
    classes = input.shape[min(1, input.ndim - 1)]
    if _all_count(labels, classes, ignore_index):
        return labels, None
    counted = labels != ignore_index
    return check_range(masked(labels, counted), size=classes, what="class label"), counted


def _over_labels(
    losses: Tensor, shares: Tensor | None, counted: Tensor | None, reduction: str
) -> Tensor:
    """Reduce. A mean is over the labels that count, each with its share."""
    if counted is not None:
        losses = masked(losses, counted)
        shares = counted.astype(losses.dtype) if shares is None else masked(shares, counted)
    if shares is None or reduction != "mean":
        return reduced(losses, reduction)
    return losses.sum() / shares.sum()


@composite
@in_float32
def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Minus the log-probability that the logits ``input`` give to the right class.

    ``input`` is (batch, classes, ...). ``target`` holds labels from 0, or probabilities in the
    shape of ``input``. ``weight`` has one factor for each class.
    """
    if isinstance(input, Tensor) and is_result_of(input, softmax.softmax):
        warn(
            "cross_entropy applies softmax itself, and a second one makes learning slow. Give it "
            "the logits: remove the softmax from the end of the model."
        )
    if size_average is not None or reduce is not None:
        reduction = chosen_reduction(reduction, size_average, reduce)
    plain = weight is None and reduction == "mean" and not label_smoothing
    if plain and isinstance(input, Tensor) and isinstance(target, Tensor):
        shape = input._array.shape  # the commonest case needs no sorting out
        fits = len(shape) == 2 and target._array.shape == shape[:1] and target.dtype is int64
        if fits and input.dtype in FLOATS and _all_count(target, shape[1], ignore_index):
            losses = apply(softmax.cross_entropy, input, target)
            return apply(mean, losses, axis=(0,), keepdims=False)
    check_fraction("label_smoothing", label_smoothing)
    input, given = floating(input), target
    target = as_tensor(given)
    logits = _classes_last("cross_entropy", input)
    weights = _class_weights("cross_entropy", weight, logits)
    classes = logits.shape[-1]

    def surprise(probabilities: Tensor) -> Tensor:
        scaled = probabilities if weights is None else probabilities * weights
        return -weighted_log(scaled, logits.log_softmax(-1)).sum(-1)

    if target.shape == input.shape:
        if classes == 1:
            raise ShapeError(
                f"cross_entropy of shape {input.shape} has one class, so it is always zero. Give "
                "the network two outputs, or use binary_cross_entropy_with_logits."
            )
        if ignore_index >= 0:
            raise ValueError("ignore_index needs class labels, not probabilities.")
        soft = _classes_last("cross_entropy", floating(given, logits))
        if label_smoothing:
            soft = soft * (1 - label_smoothing) + label_smoothing / classes
        return reduced(surprise(soft), reduction)

    labels, counted = _labels("cross_entropy", input, target, ignore_index)
    losses, shares = apply(softmax.cross_entropy, logits, labels), None
    if weights is not None:
        shares = masked(weights, _hits(labels, classes)).sum(-1)
        losses = losses * shares
    if label_smoothing:
        even = constant(np.full(classes, label_smoothing / classes, logits.dtype))
        losses = losses * (1 - label_smoothing) + surprise(even)
    return _over_labels(losses, shares, counted, reduction)


@composite
@in_float32
def nll_loss(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """``cross_entropy`` for input that already holds log-probabilities."""
    input, reduction = floating(input), chosen_reduction(reduction, size_average, reduce)
    if is_result_of(input, softmax.softmax):
        warn("nll_loss needs log-probabilities. Use log_softmax in place of softmax.")
    logs = _classes_last("nll_loss", input)
    weights = _class_weights("nll_loss", weight, logs)
    labels, counted = _labels("nll_loss", input, as_tensor(target), ignore_index)
    hits = _hits(labels, logs.shape[-1])
    losses = -masked(logs, hits).sum(-1)
    shares = None if weights is None else masked(weights, hits).sum(-1)
    return _over_labels(losses if shares is None else losses * shares, shares, counted, reduction)


@composite
@in_float32
def multi_margin_loss(
    input: Any,
    target: Any,
    p: int = 1,
    margin: float = 1.0,
    weight: Any = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """``max(0, margin - x[y] + x[i]) ** p`` for each wrong class, over the number of classes."""
    x = floating(input)
    if p not in (1, 2) or x.ndim not in (1, 2):
        raise ValueError(
            f"multi_margin_loss needs p of 1 or 2 and (batch, classes): {p}, {x.shape}."
        )
    labels = whole_numbers(_one_for_each_row("multi_margin_loss", x, as_tensor(target)), "Labels")
    hits = _hits(labels, x.shape[-1])
    gaps = (margin - masked(x, hits).sum(-1, keepdim=True) + x).relu()
    losses = masked(gaps**p, ~hits).mean(-1)
    if (weights := _class_weights("multi_margin_loss", weight, x)) is not None:
        losses = losses * masked(weights, hits).sum(-1)
    return reduced(losses, reduction, size_average, reduce)


@composite
@in_float32
def multilabel_margin_loss(
    input: Any,
    target: Any,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The hinge loss of each right class against each wrong one, over the number of classes.

    A row of ``target`` lists the right classes, up to the first -1.
    """
    x, labels = floating(input), whole_numbers(target, "The labels of multilabel_margin_loss")
    if x.ndim not in (1, 2) or labels.shape != x.shape:
        raise ShapeError(
            f"multilabel_margin_loss needs input and target of one shape, (batch, classes), not "
            f"{x.shape} and {labels.shape}."
        )
    is_listed = ((labels < 0).cumsum(-1) == 0)[..., None]
    hits = _hits(masked(labels, is_listed[..., 0]), x.shape[-1]) & is_listed
    scores = x[..., None, :]
    gaps = (1 - masked(scores, hits).sum(-1, keepdim=True) + scores).relu()
    losses = masked(gaps, is_listed & ~hits.any(-2, keepdim=True)).sum(-2).mean(-1)
    return reduced(losses, reduction, size_average, reduce)
