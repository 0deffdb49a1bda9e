"""scikit-learn's rules for what happens between epochs."""

from __future__ import annotations

import copy
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from tinygrad_mlp import optim

if TYPE_CHECKING:
    from tinygrad_mlp.sklearn.base import MLPEstimator


def sum_of_squares(weights: list[Any]) -> float:
    """The squared norm of all the weights."""
    return sum(float(np.vdot(weight._array, weight._array)) for weight in weights)


class EpochCallback:
    """The callback of ``fit`` that keeps scikit-learn's records, schedules and stopping rule."""

    def __init__(
        self, estimator: MLPEstimator, rows: int, total_weight: float, batches: int, held_out: Any
    ) -> None:
        self.total_weight = total_weight
        self.estimator, self.rows, self.batches, self.held_out = estimator, rows, batches, held_out
        self._weights = estimator._weights()
        self.converged, self._squares = False, sum_of_squares(self._weights)
        if held_out is not None:  # on a warm start, these are the best of the last fit
            self.best_weights = copy.deepcopy(estimator.module_.state_dict())

    def __call__(self, epoch: int, logs: dict[str, float]) -> bool:
        """Take note of an epoch, and say whether to stop."""
        estimator = self.estimator
        loss = logs["loss"] / estimator._losses_a_row + self._penalty()
        estimator.n_iter_ += 1
        estimator.t_ += self.rows
        estimator.loss_ = loss
        estimator.loss_curve_.append(loss)
        gain = (
            estimator.best_loss_ - loss if self.held_out is None else self._validate(*self.held_out)
        )
        estimator.best_loss_ = min(estimator.best_loss_, loss)
        estimator._stalled = 0 if gain >= estimator.tol else estimator._stalled + 1
        self.converged = estimator._stalled > estimator.n_iter_no_change
        if isinstance(estimator._optimizer, optim.SGD):
            self._schedule(estimator._optimizer.param_groups)
        return self.converged

    def _penalty(self) -> float:
        """The L2 penalty's part in the epoch's loss, from the weights at its start and its end."""
        start, self._squares = self._squares, sum_of_squares(self._weights)
        over_batches = start * self.batches + (self._squares - start) * (self.batches - 1) / 2
        return self.estimator.alpha / 2 * over_batches / self.total_weight

    def _validate(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Score the held-out rows. Return the gain over the best score so far."""
        estimator = self.estimator
        score = estimator._score_encoded(X, y, sample_weight)
        best = estimator.best_validation_score_
        estimator.validation_scores_ = [*(estimator.validation_scores_ or ()), score]
        gain = math.inf if best is None else score - best
        if gain > 0:
            estimator.best_validation_score_ = score
            self.best_weights = copy.deepcopy(estimator.module_.state_dict())
        return gain

    def _schedule(self, groups: list[dict[str, Any]]) -> None:
        estimator, rate = self.estimator, groups[0]["lr"]
        if estimator.learning_rate == "invscaling":
            rate = estimator.learning_rate_init / (estimator.t_ + 1) ** estimator.power_t
        elif estimator.learning_rate == "adaptive" and self.converged and rate > 1e-6:
            rate, estimator._stalled, self.converged = rate / 5, 0, False
        for group in groups:
            group["lr"] = rate
