"""scikit-learn's rules for what happens between epochs."""

from __future__ import annotations

import copy
import math
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tinygrad_mlp.sklearn.base import MLPEstimator


class Progress:
    """After each epoch: scikit-learn's records, learning rate schedules and rule for stopping."""

    def __init__(
        self, estimator: MLPEstimator, rows: int, held_out: tuple[Any, Any] | None
    ) -> None:
        self.estimator, self.rows, self.held_out = estimator, rows, held_out
        self.best, self.stalled, self.converged = -math.inf, 0, False
        self.best_weights: dict[str, Any] | None = None

    def __call__(self, epoch: int, logs: dict[str, float]) -> bool:
        """Take note of an epoch, and say whether to stop."""
        estimator = self.estimator
        estimator.n_iter_ += 1
        estimator.t_ += self.rows
        estimator.loss_ = logs["loss"]
        estimator.loss_curve_.append(logs["loss"])
        estimator.best_loss_ = min(estimator.best_loss_, logs["loss"])
        score = -logs["loss"] if self.held_out is None else self._validate(*self.held_out)
        self.stalled = self.stalled + 1 if score < self.best + estimator.tol else 0
        self.best = max(self.best, score)
        self.converged = self.stalled > estimator.n_iter_no_change
        if estimator.solver == "sgd":
            self._schedule(estimator._optimizer.param_groups)
        return self.converged

    def _validate(self, X: Any, y: Any) -> float:
        estimator = self.estimator
        score = estimator._score_encoded(X, y)
        estimator.validation_scores_ = [*(estimator.validation_scores_ or ()), score]
        if score > self.best:
            estimator.best_validation_score_ = score
            self.best_weights = copy.deepcopy(estimator.module_.state_dict())
        return score

    def _schedule(self, groups: list[dict[str, Any]]) -> None:
        estimator, rate = self.estimator, groups[0]["lr"]
        if estimator.learning_rate == "invscaling":
            rate = estimator.learning_rate_init / (estimator.t_ + 1) ** estimator.power_t
        elif estimator.learning_rate == "adaptive" and self.converged and rate > 1e-6:
            rate, self.stalled, self.converged = rate / 5, 0, False
        for group in groups:
            group["lr"] = rate
