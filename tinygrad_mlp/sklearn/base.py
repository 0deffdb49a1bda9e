"""What the classifier and the regressor share: their parameters, and how they train."""

from __future__ import annotations

import contextlib
import copy
import math
import numbers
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
from tinygrad_mlp.core.modes import enable_grad
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.functions.generator import Generator, default_generator
from tinygrad_mlp.nn.arguments import check_choice
from tinygrad_mlp.nn.mlp import ACTIVATIONS
from tinygrad_mlp.nn.modes import in_mode
from tinygrad_mlp.sklearn.predicting import dense_pieces, outputs_of
from tinygrad_mlp.sklearn.progress import EpochCallback, sum_of_squares
from tinygrad_mlp.sklearn.weights import Weights, unshare_parameters
from tinygrad_mlp.support.callsite import warn
from tinygrad_mlp.support.locks import process_lock
from tinygrad_mlp.trace.journal import Journal
from tinygrad_mlp.training import BatchMean, DataLoader, TensorDataset, fit
from tinygrad_mlp.training.data.weights import checked_weights
from tinygrad_mlp.utils.data.arrays import check_count

_FLOATS = (np.float64, np.float32)
_MOST_EVALUATIONS = 15_000  # of the loss, by L-BFGS: scikit-learn's default max_fun
_default_generator_lock = process_lock()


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

    #: Epochs in a row without a gain. As in scikit-learn, it runs on from call to call.
    _stalled = 0

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for up to ``max_iter`` epochs: from fresh weights, unless ``warm_start`` is set."""
        fresh = not (self.warm_start and self.__sklearn_is_fitted__())
        data = self._prepare(X, y, sample_weight, fresh)
        self._optimizer = self._new_optimizer()
        if self.solver == "lbfgs":
            converged = self._minimise(*data)
        elif self.early_stopping:
            parts = self._split(*data)
            progress = self._train(parts[::2], self.max_iter, held_out=parts[1::2])
            self.module_.load_state_dict(progress.best_weights)
            converged = progress.converged
        else:
            converged = self._train(data, self.max_iter).converged
        if not converged:
            message = f"Training had not converged after max_iter={self.max_iter} iterations."
            warn(ConvergenceWarning(message))
        return self

    def _partial_fit(self, X: Any, y: Any, sample_weight: Any, **labels: Any) -> Self:
        if self.solver == "lbfgs" or self.early_stopping:
            raise ValueError("partial_fit needs solver 'adam' or 'sgd', and early_stopping=False.")
        fresh = not self.__sklearn_is_fitted__()
        data = self._prepare(X, y, sample_weight, fresh, **labels)
        if fresh or isinstance(self._optimizer, optim.LBFGS):
            self._optimizer = self._new_optimizer()
        self._train(data, 1)
        return self

    @property
    def coefs_(self) -> list[np.ndarray]:
        """Each Linear layer's weights, with a row for each input. Writes reach the network."""
        return Weights(layer.weight for layer in self._linear_layers())

    @coefs_.setter
    def coefs_(self, arrays: Any) -> None:
        self.coefs_[:] = arrays

    @property
    def intercepts_(self) -> list[np.ndarray]:
        """Each Linear layer's biases. Writes reach the network."""
        return Weights(layer.bias for layer in self._linear_layers() if layer.bias is not None)

    @intercepts_.setter
    def intercepts_(self, arrays: Any) -> None:
        self.intercepts_[:] = arrays

    @property
    def n_layers_(self) -> int:
        """The Linear layers, and one for the input."""
        return len(self._linear_layers()) + 1

    def __setstate__(self, state: dict[str, Any]) -> None:
        unscored = {"best_validation_score_": None} if "module_" in state else {}
        super().__setstate__(unscored | state)  # pickles from 0.1.0 may lack it

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "module_")

    def _linear_layers(self) -> list[Any]:
        check_is_fitted(self)
        return [layer for layer in self.module_.modules() if isinstance(layer, nn.Linear)]

    def _prepare(self, X: Any, y: Any, sample_weight: Any, fresh: bool, **labels: Any) -> list[Any]:
        """Check the parameters, and for a fresh start build the network.

        Return the checked data: the inputs, the encoded targets and any sample weights.
        """
        self._check_parameters()
        if fresh and self.__sklearn_is_fitted__():
            del self.module_
        X, y = validate_data(
            self, X, y, reset=fresh, multi_output=True, accept_sparse="csr", dtype=_FLOATS
        )
        shares = [] if sample_weight is None else [_row_weights(sample_weight, X.shape[0])]
        y = self._encode(y, fresh, **labels)
        if self.early_stopping and self.solver != "lbfgs" and self._held_rows(len(y)) < 2:
            raise ValueError(
                f"The validation set is too small: early stopping needs 2 rows, and holds out "
                f"validation_fraction={self.validation_fraction} of n_samples={len(y)}."
            )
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
            self.best_validation_score_: float | None = None
            self.t_, self.best_loss_, self._stalled = 0, math.inf, 0
        else:
            unshare_parameters(self.module_)
            self._follow_activation()
        self.n_iter_ = 0
        return [X, y, *shares]

    def _follow_activation(self) -> None:
        """Take up a new ``activation`` from ``set_params``, if it has no parameters to learn."""
        named = isinstance(self.activation, str) and ACTIVATIONS.get(self.activation)
        if self.module is None and isinstance(self.module_, nn.MLP) and named:
            for i in range(1, len(self.module_), 2):
                if not [*named().parameters(), *self.module_[i].parameters()]:
                    self.module_[i] = named()

    def _held_rows(self, rows: int) -> int:
        share = self.validation_fraction
        return math.ceil(share * rows if share < 1 else share)

    def _split(self, X: Any, y: np.ndarray, *sample_weight: np.ndarray) -> list[Any]:
        """Hold rows out for early stopping: from each class alike, if there are enough."""
        strata, held = self._strata(y), self._held_rows(len(y))
        if strata is not None:
            counts = np.unique(strata, return_counts=True)[1]
            if counts.min() < 2 or min(held, len(y) - held) < len(counts):
                strata = None
        return train_test_split(
            X,
            y,
            *sample_weight,
            test_size=self.validation_fraction,
            stratify=strata,
            random_state=self._next_seed(),
        )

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

    def _weights(self) -> list[Any]:
        """The parameters that ``alpha`` shrinks: all but biases and scales."""
        return [parameter for parameter in self.module_.parameters() if parameter.ndim > 1]

    def _new_optimizer(self) -> optim.Optimizer:
        parameters = list(self.module_.parameters())
        if self.solver == "lbfgs":
            return optim.LBFGS(
                parameters,
                max_iter=self.max_iter,
                max_eval=_MOST_EVALUATIONS,
                tolerance_grad=self.tol,
                line_search_fn="strong_wolfe",
            )
        groups: Any = [
            {"params": self._weights()},
            {"params": [parameter for parameter in parameters if parameter.ndim < 2]},
        ]
        groups, rate = [group for group in groups if group["params"]], self.learning_rate_init
        if self.solver == "adam":
            return optim.Adam(groups, rate, betas=(self.beta_1, self.beta_2), eps=self.epsilon)
        nesterov = self.nesterovs_momentum and self.momentum > 0
        return optim.SGD(groups, rate, momentum=self.momentum, nesterov=nesterov)

    def _train(self, data: list[Any], epochs: int, held_out: Any = None) -> EpochCallback:
        """Run Adam or SGD."""
        X, y, sample_weight = data[0], data[1], data[2] if data[2:] else None
        seed = self._next_seed()
        batches = self._batches(X, y, epochs, Generator().manual_seed(seed + 1))
        # The gradient of scikit-learn's penalty, alpha / 2 * |w|^2 / batch size, is weight decay.
        plain, weights, alpha = self._loss, self._weights(), self.alpha
        size: Any = batches.batch_size
        if weights:
            self._optimizer.param_groups[0]["weight_decay"] = alpha / size

        def loss(output: Tensor, target: Tensor, sample_weight: Any = None) -> Tensor:
            mean = plain(output, target, sample_weight)
            if (sample_weight is None and len(target) == size) or not (alpha and weights):
                return mean
            # A light batch has more decay. This adds its gradient; the callback adds its value.
            rows = len(target) if sample_weight is None else sample_weight.sum()
            extra = _squares(weights) * (alpha / 2 * (1 / (rows + (rows == 0) * size) - 1 / size))
            return mean + (extra - extra.detach())

        total = len(y) if sample_weight is None else float(sample_weight.sum())
        progress = EpochCallback(self, len(y), total, len(batches), held_out)
        settings: Any = {"optimizer": self._optimizer, "epochs": epochs, "progress": self.verbose}
        settings["sample_weight"] = sample_weight
        try:
            with self._drawing_from(seed):
                fit(self.module_, batches, loss=BatchMean(loss), callbacks=progress, **settings)
        except FloatingPointError as error:
            if held_out is None or self.best_validation_score_ is None:
                raise
            message = f"Training diverged, so the best weights until then are kept. {error}"
            warn(ConvergenceWarning(message))
            progress.converged = True
        return progress

    def _minimise(self, X: Any, y: Any, sample_weight: Any = None) -> bool:
        """Run L-BFGS, and say whether it converged."""
        module, optimizer, weights = self.module_, self._optimizer, self._weights()
        size = len(y) if sample_weight is None else float(sample_weight.sum())

        def data_loss(output: Tensor, rows: slice) -> Tensor:
            """The part that some rows have in the mean loss of all."""
            if sample_weight is None:
                return self._loss(output, as_tensor(y[rows]), None) * (len(output) / size)
            shares = as_tensor(sample_weight[rows], output.dtype)
            return self._loss(output, as_tensor(y[rows]), shares) * (shares.sum() / size)

        @enable_grad()
        def loss_and_gradient() -> Tensor:
            optimizer.zero_grad()
            total = as_tensor(0.0, np.float64)
            for rows, x in dense_pieces(X, len(y)):
                penalty = _squares(weights) * (self.alpha / 2 / size * len(x) / len(y))
                loss = data_loss(module(as_tensor(x)), rows) + penalty
                loss.backward()
                total = total + loss.detach()
            return total

        with self._drawing_from(self._next_seed()), in_mode(module, training=True):
            optimizer.step(loss_and_gradient)
        penalty = self.alpha / 2 * sum_of_squares(weights) / size
        self.loss_ = data_loss(outputs_of(module, X), slice(None)).item() + penalty
        if not math.isfinite(self.loss_):
            raise FloatingPointError("The loss is NaN or infinite. Standardise X, and the targets.")
        self.n_iter_ = int(next(iter(optimizer.state.values())).get("n_iter", 0))
        return self.n_iter_ < self.max_iter

    def _drawing_from(self, seed: int) -> contextlib.AbstractContextManager[None]:
        # Only a user's module draws numbers as it trains; ours need not wait for other threads.
        return contextlib.nullcontext() if self.module is None else _seeded(seed)

    def _batches(self, X: Any, y: Any, epochs: int, generator: Generator) -> DataLoader:
        size = min(200 if self.batch_size == "auto" else int(self.batch_size), len(y))
        # Batches of one size need one compilation, not two. The few rows left over (fewer than
        # one a batch) are other rows in each epoch.
        even = self.batch_size == "auto" and self.shuffle and epochs > 1
        if even:
            size = len(y) // math.ceil(len(y) / size)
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


def _row_weights(sample_weight: Any, rows: int) -> np.ndarray:
    """As in scikit-learn, one number serves all the rows."""
    is_number = isinstance(sample_weight, numbers.Real)
    weights = np.full(rows, sample_weight) if is_number else np.asarray(sample_weight)
    return checked_weights(weights, rows, "sample_weight")


def _squares(weights: list[Tensor]) -> Any:
    return sum((weight * weight).sum() for weight in weights)


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the default generator for a while, and then put its state back."""
    with _default_generator_lock, Journal() as journal:
        journal.save("state", default_generator.get_state, default_generator.set_state)
        default_generator.set_state(Generator().manual_seed(seed).get_state())
        yield
