"""Sample weights: a row of weight ``w`` counts as ``w`` rows, in the loss and in each metric.

A function that adds up over rows is applied to each row alone, by ``vmap``, and the results are
weighted. Any other must take the weights itself, as ``sample_weight``.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.functions.joining import stack
from tinygrad_mlp.nn.terms import terms_of
from tinygrad_mlp.support import tree
from tinygrad_mlp.training.metrics.additivity import Aggregation
from tinygrad_mlp.transforms import vmap

_COPIES = 2  # of each row, as squeeze() would lose the axis of a lone one


def takes_weights(function: Any) -> bool:
    """Whether a loss or metric has the parameter ``sample_weight``."""
    try:
        signature = inspect.signature(getattr(function, "forward", function))
    except (TypeError, ValueError):
        return False
    return "sample_weight" in signature.parameters


def weighted(
    function: Callable[..., list[Tensor]],
    aggregation: Aggregation | None,
    batch_axes: list[int | None],
) -> Callable[[Any, Tensor, Tensor], list[Tensor]]:
    """A function of an output, a target and weights, that gives a sum or pairs (total, weight).

    ``function`` gives a value, or a total and a count. With no ``aggregation`` it takes weights.
    """

    def by_itself(output: Any, target: Tensor, weights: Tensor) -> list[Tensor]:
        numbers, weight = function(output, target, sample_weight=weights), weights.sum()
        return numbers if len(numbers) > 1 else [numbers[0] * weight, weight]

    def row_by_row(output: Any, target: Tensor, weights: Tensor) -> list[Tensor]:
        def of_row(parts: list[Tensor], label: Tensor) -> list[Tensor]:
            pairs = zip(parts, batch_axes, strict=True)
            batch = [x if axis is None else stack([x] * _COPIES, axis) for x, axis in pairs]
            numbers = function(tree.rebuild(output, batch), stack([label] * _COPIES))
            return _totals(numbers, aggregation)

        columns = vmap(of_row, (batch_axes, 0))(tree.leaves(output), target)
        return [(column.where(weights > 0, 0) * weights).sum() for column in columns]

    return by_itself if aggregation is None else row_by_row


def _totals(numbers: list[Tensor], aggregation: Aggregation | None) -> list[Tensor]:
    """One row's part in the sums, from the numbers that its copies gave."""
    if aggregation == "sum":
        return [numbers[0] / _COPIES]
    if aggregation == "ratio":
        return numbers
    if aggregation == "terms":
        terms = terms_of(numbers[0], _COPIES)
        return [x.reshape(()) for mean, n in terms for x in (mean * (n + (n == 0)), n)]
    return [numbers[0], numbers[0].new_ones(())]
