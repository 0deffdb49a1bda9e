"""What the classifier and the regressor share: their parameters, and how they train."""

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
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from tinygrad_mlp import nn, optim
from tinygrad_mlp.core.random import Generator, default_generator
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.nn.arguments import check_choice
from tinygrad_mlp.sklearn.predicting import dense, outputs_of
from tinygrad_mlp.sklearn.progress import Progress
from tinygrad_mlp.training import DataLoader, TensorDataset, fit
from tinygrad_mlp.training.inputs import check_count

_FLOATS = (np.float64, np.float32)
_default_stream = threading.RLock()


@dataclass(repr=False, eq=False)
class MLPEstimator(BaseEstimator):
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
        progress = Progress(self, len(X), held_out)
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
        self._train(X, y, 1, Progress(self, len(X), None))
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
                self._check_width(outputs_of(module, X[:2]).shape[1])
            self.module_: nn.Module = module
            self.loss_curve_: list[float] = []
            self.validation_scores_: list[float] | None = [] if self.early_stopping else None
            self.n_iter_, self.t_, self.best_loss_ = 0, 0, math.inf
        return dense(X), y

    def _check_parameters(self) -> None:
        check_choice("solver", self.solver, ("adam", "sgd", "lbfgs"))
        check_choice("learning_rate", self.learning_rate, ("constant", "invscaling", "adaptive"))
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

    def _train(self, X: Any, y: Any, epochs: int, progress: Progress) -> bool:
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
                self.loss_ = penalised(outputs_of(self.module_, X), as_tensor(y)).item()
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
        return outputs_of(self.module_, X)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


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
