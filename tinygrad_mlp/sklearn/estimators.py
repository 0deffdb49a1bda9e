"""The two estimators: how each encodes its targets, measures its loss and predicts."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils.multiclass import type_of_target, unique_labels
from sklearn.utils.validation import check_is_fitted, column_or_1d

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.nn import functional as F
from tinygrad_mlp.sklearn.base import MLPEstimator
from tinygrad_mlp.sklearn.predicting import as_table, dense, outputs_of


class MLPClassifier(ClassifierMixin, MLPEstimator):
    """A classifier with the parameters, defaults and attributes of scikit-learn's own.

    ``module`` replaces the MLP with any Module that gives logits, or with a function
    ``module(n_features, n_outputs)`` that makes one. The trained network is ``module_``.
    """

    _losses_a_row = 1

    @property
    def out_activation_(self) -> str:
        """What turns the network's output into probabilities: "logistic" or "softmax"."""
        check_is_fitted(self)
        return "logistic" if self._is_multilabel or self.n_outputs_ == 1 else "softmax"

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Train for one epoch. The first call needs all the ``classes``."""
        if classes is None and not self.__sklearn_is_fitted__():
            raise ValueError("classes must be passed on the first call to partial_fit.")
        return self._partial_fit(X, y, sample_weight, classes=classes)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The log of ``predict_proba``, exact even where that rounds to zero."""
        logits = self._checked_outputs(X)
        if self._is_multilabel:
            return (-F.softplus(-logits)).numpy()
        if logits.shape[1] < len(self.classes_):
            logits = as_tensor(np.column_stack([np.zeros_like(logits.numpy()), logits.numpy()]))
        return logits.log_softmax(1).numpy()

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of ``classes_``, for each row."""
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class of each row; or with several labels a row, 0 or 1 for each."""
        codes = self._decide(self._checked_outputs(X).numpy())
        return codes if self._is_multilabel else self.classes_[codes]

    def _decide(self, logits: np.ndarray) -> np.ndarray:
        if self._is_multilabel:
            return (logits > 0).astype(np.int64)
        if logits.shape[1] < len(self.classes_):
            return (logits[:, 0] > 0).astype(np.int64)
        return logits.argmax(1)

    def _encode(self, y: Any, fresh: bool, classes: Any = None) -> np.ndarray:
        if y.ndim == 2 and y.shape[1] == 1:
            y = column_or_1d(y, warn=True)
        found = unique_labels(y)
        if fresh:
            self._is_multilabel = type_of_target(y) == "multilabel-indicator"
            self.classes_ = found if classes is None else unique_labels(classes)
            is_binary = len(self.classes_) == 2 and not self._is_multilabel
            self.n_outputs_ = 1 if is_binary else len(self.classes_)
        elif classes is not None and not np.array_equal(unique_labels(classes), self.classes_):
            raise ValueError(f"classes={classes} differs from the earlier {self.classes_}.")
        if len(unknown := np.setdiff1d(found, self.classes_)):
            raise ValueError(f"y has the labels {unknown}, which are not among {self.classes_}.")
        return dense(y) if self._is_multilabel else np.searchsorted(self.classes_, y)

    @staticmethod
    def _loss(logits: Tensor, target: Tensor, sample_weight: Tensor | None) -> Tensor:
        logits = as_table(logits)
        is_binary = target.ndim == 2 or logits.shape[1] == 1
        function: Any = F.binary_cross_entropy_with_logits if is_binary else F.cross_entropy
        if sample_weight is not None:
            return _weighted_mean(function(logits, target, reduction="none"), sample_weight)
        if target.ndim == 2:  # several labels a row
            return function(logits, target) * logits.shape[1]
        return function(logits, target)

    def _check_width(self, width: int) -> None:
        if width not in (self.n_outputs_, len(self.classes_)):
            raise ShapeError(f"The module gives {width} outputs for {len(self.classes_)} classes.")

    def _score_encoded(self, X: Any, y: np.ndarray, sample_weight: Any) -> float:
        answers = self._decide(outputs_of(self.module_, X).numpy())
        return accuracy_score(y, answers, sample_weight=sample_weight)

    def _strata(self, y: np.ndarray) -> np.ndarray | None:
        return None if self._is_multilabel else y

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


class MLPRegressor(RegressorMixin, MLPEstimator):
    """A regressor with the parameters, defaults and attributes of scikit-learn's own.

    ``module`` replaces the MLP with any Module, or with a function
    ``module(n_features, n_outputs)`` that makes one. The trained network is ``module_``.
    """

    @property
    def out_activation_(self) -> str:
        """Always "identity"."""
        check_is_fitted(self)
        return "identity"

    @property
    def _losses_a_row(self) -> int:
        """scikit-learn descends the sum over the targets, and reports their mean."""
        return self.n_outputs_

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one epoch."""
        return self._partial_fit(X, y, sample_weight)

    def predict(self, X: Any) -> np.ndarray:
        """The target of each row, or a column for each target if there are several."""
        outputs = self._checked_outputs(X).numpy()
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs

    def _encode(self, y: Any, fresh: bool) -> np.ndarray:
        y = np.asarray(dense(y), dtype=np.float64).reshape(y.shape[0], -1)
        if fresh:
            self.n_outputs_ = y.shape[1]
        return y

    @staticmethod
    def _loss(output: Tensor, target: Tensor, sample_weight: Tensor | None) -> Tensor:
        if sample_weight is not None:
            squares = F.mse_loss(as_table(output), target, reduction="none")
            return _weighted_mean(squares, sample_weight) / 2
        return F.mse_loss(as_table(output), target, reduction="sum") / (2 * len(target))

    def _check_width(self, width: int) -> None:
        if width != self.n_outputs_:
            raise ShapeError(f"The module gives {width} outputs for {self.n_outputs_} targets.")

    def _score_encoded(self, X: Any, y: np.ndarray, sample_weight: Any) -> float:
        outputs = outputs_of(self.module_, X).numpy()
        if not np.isfinite(outputs).all():
            return -np.inf
        with np.errstate(over="ignore"):
            return r2_score(y, outputs, sample_weight=sample_weight)

    def _strata(self, y: np.ndarray) -> None:
        return None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _weighted_mean(losses: Tensor, sample_weight: Tensor) -> Tensor:
    """The mean over the rows of each one's losses. Rows that weigh nothing at all give 0."""
    total = sample_weight.sum()
    return (as_table(losses).sum(1) * sample_weight).sum() / (total + (total == 0))
