"""The metric "accuracy", which has to read the model's output as the loss reads it.

A loss may be any function, so it is probed: for the outputs that minimise it for a given target,
and for the direction of its gradient.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.passes import grad
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.functions.construction import tensor
from tinygrad_mlp.nn.arguments import is_result_of
from tinygrad_mlp.ops import elementwise, softmax
from tinygrad_mlp.training.metrics.probe import Probe
from tinygrad_mlp.utils.data.arrays import chunks

AnswerCounter = Callable[[Tensor, Tensor], tuple[Tensor, Any]]
"""From an output and a target: the right answers, and the answers that count."""

_TRIAL_OUTPUTS = np.array([0.25, 0.75, 0.01, 0.99, 0, 1, -1, 4, -4])  # from the middle outwards
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


class Accuracy:
    """Infers ``count``, which counts right answers, from the loss and the targets seen so far."""

    def __init__(self, loss: Callable[..., Tensor], probe: Probe, data: Sequence[Any]) -> None:
        self._loss, self._output, self._target = loss, probe.output, probe.target
        if not isinstance(self._output, Tensor):
            raise _ambiguous(f"the model gives a {type(self._output).__name__}, not one tensor")
        self._special_labels = _compared_values(loss, probe)
        #: Says which targets ``count`` can score, and what is wrong with the others.
        self._rule: tuple[Callable[[np.ndarray], Any], str] | None = None
        paired = self._output.numel() == self._target.numel()
        self.count = self._for_paired_targets(data) if paired else self._for_labels()

    def check(self, targets: np.ndarray) -> None:
        """Refuse targets that do not fit the way in which the output is read."""
        if self._rule and not _everywhere(self._rule[0], [targets]):
            raise _ambiguous(self._rule[1])

    def _for_labels(self) -> AnswerCounter:
        shape, labels = self._output.shape, self._target.numel()
        axes = [a for a in range(1, len(shape)) if math.prod(shape) == labels * shape[a]]
        axes = [axis for axis in axes if self._has_classes_on(axis, one_hot=False)]
        if len(axes) != 1:
            raise _ambiguous(
                f"the loss does not simply take each label as a place on one axis of the output "
                f"(for {len(self._target)} rows it has shape {shape}, the labels "
                f"{self._target.shape})"
            )
        axis, classes = axes[0], shape[axes[0]]
        suspects = [label for label in self._special_labels if 0 <= label < classes]
        ignored = [label for label in suspects if self._ignores(label, 1 / classes, axis)]
        return _label_counter(axis, classes, tuple(ignored))

    def _for_paired_targets(self, data: Sequence[np.ndarray]) -> AnswerCounter:
        """One target for each output: answers of yes or no, or the probabilities of classes."""
        squashed = is_result_of(self._output, elementwise.sigmoid)
        pieces = (chunk for targets in data for _, chunk in chunks(targets))
        extremes = {x.item() for piece in pieces for x in (piece.min(), piece.max())}
        signed = not squashed and min(extremes) == -1
        for no in (-1, 0) if signed else (0, -1):
            threshold, is_distance = self._threshold(no)
            if threshold is not None:
                break
        else:
            no = 0

        shape = self._output.shape
        axes = [a for a in range(1, len(shape)) if shape[a] > 1 and self._target.shape == shape]
        one_class = [a for a in axes if _everywhere(_names_one_class(a, no, threshold), data)]
        compete = is_result_of(self._output, softmax.softmax) or threshold is None
        if is_distance and not compete and len(one_class) == 1:  # only the data says so
            problem = "the first targets had one class a row, but later ones have several or none"
            self._rule = _names_one_class(one_class[0], no, threshold), problem
            return _distribution_counter(one_class[0], no)
        if compete and (one_class or not squashed):
            axes = [axis for axis in one_class or axes if self._has_classes_on(axis, one_hot=True)]
            if len(axes) == 1:
                return _distribution_counter(axes[0], no)

        if squashed:
            threshold, no = 0.5, 0
        if threshold is None or not self._pairs_answers(threshold, no):
            raise _ambiguous(
                "the loss does not show whether the output holds logits, probabilities or the "
                "scores of rival classes, one for each target"
            )
        suspects = {*self._special_labels, min(extremes), max(extremes)}
        ignored = [x for x in suspects if not _is_answer(x, no) and self._ignores(x, threshold)]
        self._rule = (
            lambda targets: _is_answer(targets, no) | np.isin(targets, ignored),
            f"each output answers yes or no, but not all targets are {'±1' if no else 'in [0, 1]'}",
        )
        return _answer_counter(threshold, no, some_ignored=bool(ignored))

    def _threshold(self, no: int) -> tuple[float | None, bool]:
        """The output that parts target ``no`` from 1, if any, and if the loss is a distance."""
        trials = [[self._value(output, label) for output in _TRIAL_OUTPUTS] for label in (no, 1)]
        allowed = np.isfinite(trials).all(0)
        outputs, losses = _TRIAL_OUTPUTS[allowed], np.array(trials)[:, allowed]
        if not allowed.any():
            return None, False
        is_best = np.isclose(losses, losses.min(1, keepdims=True), rtol=1e-6, atol=1e-12)
        if is_best.all(1).any():  # it is indifferent
            return None, False
        low, high = outputs[is_best.argmax(1)]
        is_distance = bool(allowed.all() and not is_best[:, -2:].any() and (low, high) == (no, 1))
        return 0.0 if low < 0 < high else 0.5 if 0 <= low < 0.5 < high <= 1 else None, is_distance

    def _has_classes_on(self, axis: int, one_hot: bool) -> bool:
        """Whether the loss raises the output at each label's place on ``axis``."""
        classes = self._output.shape[axis]
        shape = np.delete(self._output.shape, axis) if one_hot else self._target.shape
        places = np.indices(tuple(shape))
        for pattern in places[0], places.sum(0):  # the same label all along a row, and not
            labels = pattern % min(classes, 2 if self._target.dtype == bool else 100)
            hot = labels[..., None] == np.arange(classes) if one_hot else None
            slope = self._slope(1 / classes, labels if hot is None else np.moveaxis(hot, -1, axis))
            if slope is None:
                return False
            # Extreme class weights with label smoothing can outweigh a label, hence a vote.
            votes = (slope.argmin(axis).ravel() == labels.ravel())[np.ptp(slope, axis).ravel() > 0]
            if 2 * votes.sum() <= len(votes):
                return False
        return True

    def _pairs_answers(self, threshold: float, no: int) -> bool:
        """Whether the loss moves each output towards the target in the same place."""
        yes = np.random.default_rng(0).random(self._target.shape) < 0.5
        slope = self._slope(threshold, np.where(yes, 1, no))
        return slope is not None and bool(np.all(slope.ravel() * (yes.ravel() - 0.5) <= 0))

    def _ignores(self, label: float, output: float, axis: int | None = None) -> bool:
        labels = np.full(self._target.shape, label)
        if not np.array_equal(labels.astype(self._target.dtype), labels):
            return False
        slope = self._slope(output, labels)
        return slope is not None and not (slope if axis is None else np.ptp(slope, axis)).any()

    def _trial(self, output: float, targets: Any) -> tuple[Tensor, Tensor | None]:
        """An output of one value throughout, and its loss. None if the loss refuses them."""
        x = tensor(np.full(self._output.shape, output, self._output.dtype), requires_grad=True)
        target = tensor(np.broadcast_to(targets, self._target.shape).astype(self._target.dtype))
        try:
            return x, self._loss(x.clone(), target)  # it may write to its argument
        except Exception:
            return x, None

    def _value(self, output: float, label: int) -> float:
        loss = self._trial(output, label)[1]
        return math.nan if loss is None else loss.item()

    def _slope(self, output: float, targets: np.ndarray) -> np.ndarray | None:
        x, loss = self._trial(output, targets)
        if loss is None or not loss.requires_grad:
            return None
        (slope,) = grad(loss, x, retain_graph=True, materialize_grads=True)
        return np.nan_to_num(slope.numpy(), posinf=0, neginf=0)  # from a mean over no labels


def _label_counter(axis: int, classes: int, ignored: tuple[int, ...]) -> AnswerCounter:
    def accuracy(output: Tensor, target: Tensor, sample_weight: Any = None) -> tuple[Tensor, Any]:
        right = output.argmax(axis).reshape(target.shape) == target
        counted = (target >= 0) & (target < classes)  # the loss has to ignore any others
        for label in ignored:
            counted = counted & (target != label)
        return _counts(right & counted if ignored else right, counted, sample_weight)

    return accuracy


def _distribution_counter(axis: int, no: int) -> AnswerCounter:
    def accuracy(output: Tensor, target: Tensor, sample_weight: Any = None) -> tuple[Tensor, Any]:
        likeliest = target.amax(axis, keepdim=True)
        right = target.gather(axis, output.argmax(axis, keepdim=True)) == likeliest
        counted = likeliest > no  # padding has no class
        return _counts(right & counted, counted, sample_weight)

    return accuracy


def _answer_counter(threshold: float, no: int, some_ignored: bool) -> AnswerCounter:
    def accuracy(output: Tensor, target: Tensor, sample_weight: Any = None) -> tuple[Tensor, Any]:
        right = (output.reshape(target.shape) > threshold) == (target > (no + 1) / 2)
        if not some_ignored and sample_weight is None:
            return right.sum(), target.numel()
        counted = _is_answer(target, no) | (not some_ignored)
        return _counts(right & counted, counted, sample_weight)

    return accuracy


def _counts(right: Tensor, counted: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
    if weights is None:
        return right.sum(), counted.sum()
    weights = weights.reshape(-1, *[1] * (right.ndim - 1))
    return (right * weights).sum(), (counted * weights).sum()


def _is_answer(target: Any, no: int) -> Any:
    return abs(target) == 1 if no else (target >= 0) & (target <= 1)


def _names_one_class(axis: int, no: int, threshold: float | None) -> Callable[[np.ndarray], Any]:
    """A test for targets that are one-hot or probabilities along ``axis``."""

    def test(targets: np.ndarray) -> Any:
        total = targets.sum(axis, np.float64) - no * targets.shape[axis]
        is_padding = (total == 0) & (threshold is None)
        return np.isclose(total, 1 - no, atol=0.01) | is_padding

    return test


def _everywhere(test: Callable[[np.ndarray], Any], data: Sequence[np.ndarray]) -> bool:
    return all(test(chunk).all() for targets in data for _, chunk in chunks(targets))


def _compared_values(loss: Callable[..., Tensor], probe: Probe) -> list[int]:
    """The labels that the loss may ignore: those at or beside a number that it compares with."""
    computation = probe.record(lambda: [loss(probe.output, probe.target)])
    numbers = {-100, -1}
    for step in computation.steps:
        if step.op.name in _COMPARISONS:
            constants = [arg.data for arg in step.args if arg.data is not None and not arg.shape]
            whole = [int(x) for x in constants if abs(float(x)) < 2**31]
            numbers.update(x + offset for x in whole for offset in (-1, 0, 1))
        elif computation.has_gaps or step.out.dtype == bool:  # a mask such as target.bool()
            numbers.add(0)
    return sorted(numbers)


def _ambiguous(reason: str) -> ValueError:
    return ValueError(
        f"The metric 'accuracy' is ambiguous here: {reason}. Give a function of the output and "
        "the target that says what a right answer is: metrics={'accuracy': function}."
    )
