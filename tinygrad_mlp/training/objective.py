"""What ``fit`` measures on a batch: the loss, and the metrics."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp import nn
from tinygrad_mlp.core.dtypes import get_default_dtype
from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.modes import no_grad
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.nn import functional as F
from tinygrad_mlp.training.inputs import chunks

Measure = Callable[[Any, Tensor], Any]
Metrics = str | Measure | Sequence[str | Measure] | Mapping[str, str | Measure]


class Objective:
    """A model with its loss and metrics."""

    def __init__(self, model: nn.Module, loss: Measure, metrics: Metrics) -> None:
        if isinstance(loss, type) or not callable(loss):
            raise TypeError(
                f"loss must be a function of the output and the target, not {loss!r}. "
                "For example: F.cross_entropy, F.mse_loss or nn.CrossEntropyLoss()."
            )
        self.model, self.loss = model, loss
        self.dtype = next((p.dtype for p in model.parameters()), get_default_dtype())
        self.metrics = self._named(metrics)
        self.names = ["loss", *self.metrics]

    def __call__(self, *batch: Tensor) -> tuple[Tensor, ...]:
        """The loss and then each metric, for a batch of inputs and targets."""
        *inputs, target = (x.astype(self.dtype) if x.dtype.kind == "f" else x for x in batch)
        output = self.model(*inputs)
        loss = self.loss(output, target)
        if not isinstance(loss, Tensor):
            raise TypeError(f"The loss must return a Tensor, not {type(loss).__name__}.")
        values = [loss]
        if self.metrics:
            with no_grad():
                values += [as_tensor(metric(output, target)) for metric in self.metrics.values()]
        return tuple(map(_one_number, values, self.names))

    def check_labels(self, arrays: tuple[np.ndarray, ...], where: str = "") -> None:
        """Try the rows with extreme values, so that a bad label or index shows before training."""
        *inputs, targets = arrays
        indices = [row for x in inputs if x.dtype.kind in "iu" for row in _extreme_rows(x, False)]
        suspects = sorted({*indices, *_extreme_rows(targets, True), *_fractional_row(targets)})
        suspects *= 2 if len(suspects) == 1 else 1  # squeeze() would lose the axis of one row
        if self._is_yes_no():
            _check_probabilities(targets, suspects, where)
        batch = [array[suspects] for array in arrays]
        if self._error_from(batch) is None:
            return
        # 0 is a good label and a good index. If even that fails, the cause lies elsewhere: a real
        # batch will show it, unless this model just cannot take a few rows in eval mode.
        control = [x if x.dtype.kind == "f" else np.zeros_like(x) for x in batch[:-1]]
        if self._error_from([*control, np.zeros_like(batch[-1])]) is None:
            for row in suspects:
                if error := self._error_from([array[[row] * len(suspects)] for array in arrays]):
                    kind = IndexError if isinstance(error, IndexError) else ValueError
                    raise kind(f"At row {row}{where}: {error}")

    def _error_from(self, batch: list[np.ndarray]) -> Exception | None:
        try:
            self(*map(as_tensor, batch))
        except Exception as error:
            return error
        return None

    def _loss_is(self, function: Measure, module: type) -> bool:
        loss = getattr(self.loss, "func", self.loss)  # through functools.partial
        return loss is function or isinstance(loss, module)

    def _is_yes_no(self) -> bool:
        return self._loss_is(*_ON_LOGITS) or self._loss_is(F.binary_cross_entropy, nn.BCELoss)

    def _accuracy(self) -> Measure:
        """The share of right answers, with the output read as the loss reads it."""
        yes_no = self._is_yes_no()
        settings = getattr(self.loss, "keywords", None) or getattr(self.loss, "__dict__", {})
        ignored = settings.get("ignore_index", -100)
        # A single output is a logit, unless it is a probability or is fitted straight to 0 and 1.
        squashed = isinstance(list(self.model.modules())[-1], nn.Sigmoid)
        direct = squashed or any(self._loss_is(*pair) for pair in _DIRECT)
        threshold = 0.5 if direct and not self._loss_is(*_ON_LOGITS) else 0.0

        def accuracy(output: Tensor, target: Tensor) -> Tensor:
            if yes_no or output.ndim == 1 or output.shape[1] == 1:
                return ((output > threshold) == (target.reshape(output.shape) > 0.5)).float().mean()
            guess = output.argmax(1)
            if target.shape == output.shape:  # one-hot or soft targets
                return (guess == target.argmax(1)).float().mean()
            target = target.reshape(guess.shape)
            counted = target != ignored
            return ((guess == target) & counted).float().sum() / counted.float().sum().clamp(min=1)

        return accuracy

    def _named(self, metrics: Metrics) -> dict[str, Measure]:
        known = {"accuracy": self._accuracy(), "mae": F.l1_loss, "mse": F.mse_loss}
        if isinstance(metrics, str) or callable(metrics):
            metrics = [metrics]
        pairs = (
            metrics.items() if isinstance(metrics, Mapping) else [(_name(m), m) for m in metrics]
        )
        named: dict[str, Measure] = {}
        for name, metric in pairs:
            if name in (*named, "loss", "lr") or name.startswith("val_"):
                raise ValueError(f"The name {name!r} is taken. Use metrics={{'name': function}}.")
            if not callable(metric) and metric not in known:
                raise ValueError(
                    f"Unknown metric {metric!r}. Choose from {list(known)}, or give a function of "
                    "the output and the target."
                )
            named[name] = metric if callable(metric) else known[metric]
        return named


_ON_LOGITS = (F.binary_cross_entropy_with_logits, nn.BCEWithLogitsLoss)
_DIRECT = [(F.binary_cross_entropy, nn.BCELoss), (F.mse_loss, nn.MSELoss)]


def _name(metric: str | Measure) -> str:
    return metric if isinstance(metric, str) else getattr(metric, "__name__", type(metric).__name__)


def _one_number(value: Tensor, name: str) -> Tensor:
    if not value.ndim:
        return value
    if value.numel() != 1:
        raise ShapeError(
            f"{name!r} must give one number for a batch, not shape {value.shape}. Take its mean()."
        )
    return value.reshape(())


def _extreme_rows(array: np.ndarray, are_labels: bool) -> list[int]:
    """The rows where the least and the greatest values first occur."""
    first_row: dict[float, int] = {}
    for first, chunk in chunks(array):
        places = [chunk.argmin(), chunk.argmax()]
        if are_labels:  # the next in line too, as a loss may ignore one label
            low, high = (chunk.flat[place] for place in places)
            places.append(np.where(chunk == low, high, chunk).argmin())
            places.append(np.where(chunk == high, low, chunk).argmax())
        for place in places:
            row = first + int(place) * len(chunk) // chunk.size
            first_row.setdefault(chunk.flat[place].item(), row)
    values = sorted(first_row)
    return [first_row[value] for value in values[:2] + values[-2:]]


def _fractional_row(array: np.ndarray) -> list[int]:
    """The first row with a value that is not a whole number, if there is one."""
    for first, chunk in chunks(array) if array.dtype.kind == "f" else ():
        if (fractional := chunk != np.floor(chunk)).any():
            return [first + int(fractional.argmax()) * len(chunk) // chunk.size]
    return []


def _check_probabilities(targets: np.ndarray, rows: list[int], where: str) -> None:
    for row in rows:
        if np.any((targets[row] < 0) | (targets[row] > 1)):
            raise ValueError(
                f"At row {row}{where}: the label {targets[row]} is out of range. Binary "
                "cross-entropy needs labels from 0 to 1."
            )
