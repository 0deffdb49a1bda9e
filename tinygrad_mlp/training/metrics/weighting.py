"""Sample weights: a row of weight ``w`` counts as ``w`` rows, in the loss and in each metric.

A function that adds up over rows is applied to each row alone, by ``vmap``, and the results are
weighted. If it ends in a plain mean or sum, the rows' parts are in its graph, which is quicker.
Any other function must take the weights itself, as ``sample_weight``.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any

from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.functions.joining import stack
from tinygrad_mlp.nn.terms import summands, terms_of
from tinygrad_mlp.ops.logic import masked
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
    rows_first: bool,
) -> Callable[[Any, Tensor, Tensor], list[Tensor]]:
    """A function of an output, a target and weights, that gives a sum or pairs (total, weight).

    ``function`` gives a value, or a total and a count. With no ``aggregation`` it takes weights.
    ``rows_first`` says that any mean or sum in it is of an array with the rows on its first axis.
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

    def from_graph(output: Any, target: Tensor, weights: Tensor) -> list[Tensor]:
        if not any(x.requires_grad for x in tree.leaves(output)):
            return row_by_row(output, target, weights)
        parts = summands(lambda: function(output, target)[0], aggregation != "sum")
        if parts is None or parts.shape[:1] != weights.shape:
            return row_by_row(output, target, weights)
        each = math.prod(parts.shape[1:])
        factors = weights.reshape(-1, *[1] * (parts.ndim - 1))
        total = (masked(parts, factors > 0) * factors).sum()
        if aggregation == "terms":  # as counted in ``_totals``
            return [total * _COPIES, weights.sum() * (each * _COPIES)]
        return [total] if aggregation == "sum" else [total / each, weights.sum()]

    if aggregation is None:
        return by_itself
    return from_graph if rows_first and aggregation != "ratio" else row_by_row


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
