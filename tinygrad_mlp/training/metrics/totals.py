"""Adding up the results of batches into the figures of a whole set."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.core.dtypes import to_array
from tinygrad_mlp.core.modes import no_grad
from tinygrad_mlp.core.tensor import constant
from tinygrad_mlp.support import tree
from tinygrad_mlp.training.data.batches import BatchGroup
from tinygrad_mlp.training.metrics.objective import Objective

_MANY_BATCHES = 100  # from which NumPy adds them up faster than a loop


class BatchResults(NamedTuple):
    """What an ``Objective`` gave for a group of batches."""

    #: For each of its numbers, the value in each batch.
    columns: Sequence[Any]
    #: If it keeps the model's outputs: those, as arrays with a first axis for the batches.
    outputs: Any


class RunningTotals:
    """The loss and metrics of the batches so far. All its state is in ``vars(self)``."""

    def __init__(self) -> None:
        self.rows = 0
        #: A total and a weight for each metric that adds up, and then for each term of the loss.
        self.sums: list[list[float]] = []
        #: For the figures that do not add up: each group's outputs, targets and any weights.
        self.kept: list[tuple[Any, ...]] = []

    def add(self, objective: Objective, group: BatchGroup, results: BatchResults) -> int | None:
        """Add a group of batches. Return the index of the first loss that is not finite, if any."""
        size = group.rows.shape[1]
        self.rows += group.rows.size
        columns, failures = iter(results.columns), []
        for place, values in enumerate(columns):
            is_loss = place >= len(objective.running)
            aggregation = objective.loss_in_step if is_loss else objective.running[place][1]
            if objective.is_weighted and aggregation != "sum":
                aggregation = "ratio"
            if place == len(self.sums):
                self.sums.append([0.0, 0.0])
            if aggregation in ("terms", "ratio"):
                weights = next(columns)
            else:
                width = math.prod(group.arrays[-1].shape[1:]) if aggregation == "elements" else 1
                weights = size * width
            are_totals = aggregation in ("sum", "ratio")
            total, weight = _added(self.sums[place], values, weights, are_totals)
            self.sums[place] = [total, 1.0 if aggregation == "sum" else weight]
            if is_loss and not math.isfinite(total):
                failures.append(int(np.isfinite(values).argmin()))
        if results.outputs is not None:
            self._keep(objective, group, results.outputs)
        return min(failures, default=None)

    def _keep(self, objective: Objective, group: BatchGroup, outputs: Any) -> None:
        objective.check_room(self.rows)
        targets = to_array(group.arrays[-1][group.rows.ravel()])
        if self.kept and self.kept[0][1].shape[1:] != targets.shape[1:]:
            raise objective.refusal(
                "the batches' targets differ in shape, so they cannot be joined"
            )
        weights = [group.arrays[0][group.rows.ravel()]] if objective.is_weighted else []
        self.kept.append((outputs, targets, *weights))

    def figures(self, objective: Objective) -> list[float]:
        """The loss and then each metric. A mean over nothing is NaN."""
        means = [total / weight if weight else math.nan for total, weight in self.sums]
        figures = {name: mean for (name, _), mean in zip(objective.running, means, strict=False)}
        figures["loss"] = sum(means[len(objective.running) :])
        if self.kept:
            with no_grad():
                figures |= objective.of_whole_set(*self._joined(objective))
        return [figures[name] for name in objective.names]

    def _joined(self, objective: Objective) -> tuple[Any, ...]:
        outputs, *columns = zip(*self.kept, strict=True)
        leaves = list(zip(*map(tree.leaves, outputs), strict=True))
        known = objective.batch_axes
        axes = known if len(known) == len(leaves) else [0] * len(leaves)
        try:
            joined = [constant(_join(*pair)) for pair in zip(leaves, axes, strict=True)]
        except ValueError:
            raise objective.refusal(
                "the model's outputs for the batches cannot be joined"
            ) from None
        return tree.rebuild(outputs[-1], joined), *[constant(np.concatenate(x)) for x in columns]


def _added(before: list[float], values: Any, weights: Any, are_totals: bool) -> tuple[float, float]:
    """Add batches strictly in turn, so that the sums do not depend on how they were grouped.

    A mean of weight 0 was never divided by that weight, so it is a total already.
    """
    total, weight = before
    if len(values) < _MANY_BATCHES:
        values = np.asarray(values).tolist()
        shares = (
            [weights] * len(values) if isinstance(weights, int) else np.asarray(weights).tolist()
        )
        for value, share in zip(values, shares, strict=True):
            total += value if are_totals else value * (share or 1)
            weight += share
        return total, weight
    sums = np.empty((2, len(values) + 1))
    sums[0, 0], sums[0, 1:], sums[1, 0], sums[1, 1:] = total, values, weight, weights
    with np.errstate(all="ignore"):
        if not are_totals:
            sums[0, 1:] *= sums[1, 1:] + (sums[1, 1:] == 0)
        return tuple(sums.cumsum(1)[:, -1].tolist())


def _join(stacks: Sequence[np.ndarray], axis: int | None) -> np.ndarray:
    """One array from stacks of batches. One with no batch axis is a parameter: take the latest."""
    if axis is None:
        return np.asarray(stacks[-1][-1])
    return np.concatenate([batch for stack in stacks for batch in stack], axis)
