"""``MLPClassifier`` and ``MLPRegressor``: our networks as scikit-learn estimators."""

# ruff: noqa: E402
from __future__ import annotations

import contextlib
import copy
import math
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np

from tinygrad_mlp import nn, optim
from tinygrad_mlp.core.errors import ShapeError, require
from tinygrad_mlp.core.modes import no_grad
from tinygrad_mlp.core.random import Generator, default_generator
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.nn import functional as F
from tinygrad_mlp.training import DataLoader, TensorDataset, fit
from tinygrad_mlp.training.inputs import check_count
from tinygrad_mlp.training.trainer import in_mode

require("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import train_test_split
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import type_of_target, unique_labels
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

__all__ = ["MLPClassifier", "MLPRegressor"]

_FLOATS = (np.float64, np.float32)
_PREDICTION_ROWS = 4096
_CHOICES = {
    "solver": ("adam", "sgd", "lbfgs"),
    "learning_rate": ("constant", "invscaling", "adaptive"),
}
_default_stream = threading.RLock()


@dataclass(repr=False, eq=False)
class _Estimator(BaseEstimator):
    """What the two estimators share. The fields are scikit-learn's parameters, and ``module``."""

    hidden_layer_sizes: Any = (100,)
    activation: Any = "relu"
    _: KW_ONLY
    solver: str = "adam"
    alpha: float = 1e-4
    batch_size: int | str = "auto"
    learning_rate: str = "constant"
    learning_rate_init: float = 1e-3
    power_t: float = 0.5
    max_iter: int = 200
    shuffle: bool = True
    random_state: Any = None
    tol: float = 1e-4
    verbose: bool = False
    warm_start: bool = False
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool = False
    validation_fraction: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    n_iter_no_change: int = 10
    module: nn.Module | Callable[[int, int], nn.Module] | None = None

    def fit(self, X: Any, y: Any) -> Self:
        """Train for up to ``max_iter`` epochs: from fresh weights, unless ``warm_start`` is set."""
        fresh = not (self.warm_start and self.__sklearn_is_fitted__())
        X, y = self._prepare(X, y, fresh)
        held_out = None
        if self.early_stopping and self.solver != "lbfgs":
            X, X_held, y, y_held = train_test_split(
                X,
                y,
                test_size=self.validation_fraction,
                stratify=self._strata(y),
                random_state=self._next_seed(),
            )
            held_out = X_held, y_held
        self._optimizer = self._new_optimizer(len(X))
        progress = _Progress(self, len(X), held_out)
        if not self._train(X, y, self.max_iter, progress):
            warnings.warn(
                f"Training had not converged after max_iter={self.max_iter} iterations.",
                ConvergenceWarning,
                stacklevel=2,
            )
        if progress.best_weights is not None:
            self.module_.load_state_dict(progress.best_weights)
        return self

    def _partial_fit(self, X: Any, y: Any, **labels: Any) -> Self:
        if self.solver == "lbfgs" or self.early_stopping:
            raise ValueError("partial_fit needs solver 'adam' or 'sgd', and early_stopping=False.")
        fresh = not self.__sklearn_is_fitted__()
        X, y = self._prepare(X, y, fresh, **labels)
        if fresh:
            self._optimizer = self._new_optimizer(len(X))
        self._train(X, y, 1, _Progress(self, len(X), None))
        return self

    @property
    def coefs_(self) -> list[np.ndarray]:
        """A copy of each Linear layer's weights, with a row for each input as in scikit-learn."""
        return [layer.weight.detach().numpy().T.copy() for layer in self._linear_layers()]

    @property
    def intercepts_(self) -> list[np.ndarray]:
        """A copy of each Linear layer's biases."""
        layers = self._linear_layers()
        return [layer.bias.detach().numpy().copy() for layer in layers if layer.bias is not None]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "module_")

    def _linear_layers(self) -> list[Any]:
        check_is_fitted(self)
        return [layer for layer in self.module_.modules() if isinstance(layer, nn.Linear)]

    def _prepare(self, X: Any, y: Any, fresh: bool, **labels: Any) -> tuple[Any, Any]:
        """Check the parameters and the data, and for a fresh start build the network."""
        self._check_parameters()
        if fresh and self.__sklearn_is_fitted__():
            del self.module_
        X, y = validate_data(
            self, X, y, reset=fresh, multi_output=True, accept_sparse="csr", dtype=_FLOATS
        )
        y = self._encode(y, fresh, **labels)
        if fresh:
            self._seeds = np.random.default_rng(
                check_random_state(self.random_state).randint(2**31)
            )
            with _seeded(self._next_seed()):
                module = self._new_module(X)
                self._check_width(_outputs(module, X[:2]).shape[1])
            self.module_: nn.Module = module
            self.loss_curve_: list[float] = []
            self.validation_scores_: list[float] | None = [] if self.early_stopping else None
            self.n_iter_, self.t_, self.best_loss_ = 0, 0, math.inf
        return _dense(X), y

    def _check_parameters(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name} must be one of {choices}, not {value!r}.")
        for name in "alpha", "tol", "power_t", "learning_rate_init":
            if not (value := getattr(self, name)) >= 0:
                raise ValueError(f"{name} must be 0 or more, not {value}.")
        check_count("max_iter", self.max_iter)
        if self.batch_size != "auto":
            check_count("batch_size", self.batch_size)

    def _next_seed(self) -> int:
        return int(self._seeds.integers(2**31))

    def _new_module(self, X: Any) -> nn.Module:
        if isinstance(self.module, nn.Module):
            return copy.deepcopy(self.module)
        if self.module is not None:
            return self.module(X.shape[1], self.n_outputs_)
        sizes = [X.shape[1], *np.atleast_1d(self.hidden_layer_sizes).tolist(), self.n_outputs_]
        return nn.MLP(sizes, self.activation, dtype=X.dtype)

    def _batch_rows(self, rows: int) -> int:
        return min(200 if self.batch_size == "auto" else int(self.batch_size), rows)

    def _weights(self) -> list[Any]:
        """The parameters that ``alpha`` shrinks: all but biases and scales."""
        return [parameter for parameter in self.module_.parameters() if parameter.ndim > 1]

    def _new_optimizer(self, rows: int) -> optim.Optimizer:
        parameters = list(self.module_.parameters())
        if self.solver == "lbfgs":
            return optim.LBFGS(
                parameters,
                max_iter=self.max_iter,
                tolerance_grad=self.tol,
                line_search_fn="strong_wolfe",
            )
        # The gradient of scikit-learn's penalty, alpha / 2 * |w|^2 / batch size, is weight decay.
        groups: Any = [
            {"params": self._weights(), "weight_decay": self.alpha / self._batch_rows(rows)},
            {"params": [parameter for parameter in parameters if parameter.ndim < 2]},
        ]
        groups, rate = [group for group in groups if group["params"]], self.learning_rate_init
        if self.solver == "adam":
            return optim.Adam(groups, rate, betas=(self.beta_1, self.beta_2), eps=self.epsilon)
        nesterov = self.nesterovs_momentum and self.momentum > 0
        return optim.SGD(groups, rate, momentum=self.momentum, nesterov=nesterov)

    def _train(self, X: Any, y: Any, epochs: int, progress: _Progress) -> bool:
        """Run the solver, and say whether it converged."""
        loss, weights, alpha = self._loss, self._weights(), self.alpha
        settings: dict[str, Any] = {"optimizer": self._optimizer, "progress": bool(self.verbose)}

        def penalised(output: Tensor, target: Tensor) -> Tensor:
            return loss(output, target) + sum((w * w).sum() for w in weights) * (alpha / 2 / len(X))

        # Only a user's module draws numbers as it trains; ours need not wait for other threads.
        seed = self._next_seed()
        with contextlib.nullcontext() if self.module is None else _seeded(seed):
            if self.solver == "lbfgs":
                fit(self.module_, X, y, loss=penalised, batch_size=None, **settings)
                self.loss_ = penalised(_outputs(self.module_, X), as_tensor(y)).item()
                self.n_iter_ = int(next(iter(self._optimizer.state.values()))["n_iter"])
                return self.n_iter_ < self.max_iter
            batches = self._batches(X, y, epochs, Generator().manual_seed(seed + 1))
            fit(self.module_, batches, loss=loss, epochs=epochs, callbacks=progress, **settings)
        return progress.converged

    def _batches(self, X: Any, y: Any, epochs: int, generator: Generator) -> DataLoader:
        size = self._batch_rows(len(X))
        # Batches of one size need one compilation, not two. The few rows left over (fewer than
        # one a batch) are other rows in each epoch.
        even = self.batch_size == "auto" and self.shuffle and epochs > 1
        if even:
            size = len(X) // math.ceil(len(X) / size)
        dataset = TensorDataset(X, y)
        return DataLoader(dataset, size, self.shuffle, drop_last=even, generator=generator)

    def _checked_outputs(self, X: Any) -> Tensor:
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, accept_sparse="csr", dtype=_FLOATS)
        return _outputs(self.module_, X)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


class MLPClassifier(ClassifierMixin, _Estimator):
    """A classifier with the parameters, defaults and attributes of scikit-learn's own.

    ``module`` replaces the MLP with any Module that gives logits, or with a function
    ``module(n_features, n_outputs)`` that makes one. The trained network is ``module_``.
    """

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Train for one epoch. The first call needs all the ``classes``."""
        if classes is None and not self.__sklearn_is_fitted__():
            raise ValueError("classes must be passed on the first call to partial_fit.")
        return self._partial_fit(X, y, classes=classes)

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
        return _dense(y) if self._is_multilabel else np.searchsorted(self.classes_, y)

    @staticmethod
    def _loss(logits: Tensor, target: Tensor) -> Tensor:
        logits = _as_table(logits)
        if target.ndim == 2:  # several labels a row
            return F.binary_cross_entropy_with_logits(logits, target) * logits.shape[1]
        if logits.shape[1] == 1:
            return F.binary_cross_entropy_with_logits(logits, target)
        return F.cross_entropy(logits, target)

    def _check_width(self, width: int) -> None:
        if width not in (self.n_outputs_, len(self.classes_)):
            raise ShapeError(f"The module gives {width} outputs for {len(self.classes_)} classes.")

    def _score_encoded(self, X: Any, y: np.ndarray) -> float:
        return accuracy_score(y, self._decide(_outputs(self.module_, X).numpy()))

    def _strata(self, y: np.ndarray) -> np.ndarray | None:
        return None if self._is_multilabel else y

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


class MLPRegressor(RegressorMixin, _Estimator):
    """A regressor with the parameters, defaults and attributes of scikit-learn's own.

    ``module`` replaces the MLP with any Module, or with a function
    ``module(n_features, n_outputs)`` that makes one. The trained network is ``module_``.
    """

    def partial_fit(self, X: Any, y: Any) -> Self:
        """Train for one epoch."""
        return self._partial_fit(X, y)

    def predict(self, X: Any) -> np.ndarray:
        """The target of each row, or a column for each target if there are several."""
        outputs = self._checked_outputs(X).numpy()
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs

    def _encode(self, y: Any, fresh: bool) -> np.ndarray:
        y = np.asarray(_dense(y), dtype=np.float64).reshape(y.shape[0], -1)
        if fresh:
            self.n_outputs_ = y.shape[1]
        return y

    @staticmethod
    def _loss(output: Tensor, target: Tensor) -> Tensor:
        return F.mse_loss(_as_table(output), target, reduction="sum") / (2 * len(target))

    def _check_width(self, width: int) -> None:
        if width != self.n_outputs_:
            raise ShapeError(f"The module gives {width} outputs for {self.n_outputs_} targets.")

    def _score_encoded(self, X: Any, y: np.ndarray) -> float:
        return r2_score(y, _outputs(self.module_, X).numpy())

    def _strata(self, y: np.ndarray) -> None:
        return None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class _Progress:
    """After each epoch: scikit-learn's records, learning rate schedules and rule for stopping."""

    def __init__(self, estimator: _Estimator, rows: int, held_out: tuple[Any, Any] | None) -> None:
        self.estimator, self.rows, self.held_out = estimator, rows, held_out
        self.best, self.stalled, self.converged = -math.inf, 0, False
        self.best_weights: dict[str, Any] | None = None

    def __call__(self, epoch: int, logs: dict[str, float]) -> bool:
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


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Draw from ``seed`` for a while, and leave the user's own stream where it was."""
    with _default_stream:
        before = default_generator.get_state()
        default_generator.set_state(Generator().manual_seed(seed).get_state())
        try:
            yield
        finally:
            default_generator.set_state(before)


@no_grad()
def _outputs(module: nn.Module, X: Any) -> Tensor:
    """What the module gives in eval mode, as a row for each sample."""
    starts = range(0, X.shape[0], _PREDICTION_ROWS)
    with in_mode(module, training=False):
        parts = [module(as_tensor(_dense(X[i : i + _PREDICTION_ROWS]))).numpy() for i in starts]
    return _as_table(as_tensor(np.concatenate(parts)))


def _as_table(output: Tensor) -> Tensor:
    return output if output.ndim == 2 else output.reshape(len(output), -1)


def _dense(data: Any) -> np.ndarray:
    return data.toarray() if hasattr(data, "toarray") else data
