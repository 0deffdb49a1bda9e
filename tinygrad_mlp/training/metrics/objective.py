"""What ``fit`` measures on a batch: the loss, and the metrics."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tinygrad_mlp import nn
from tinygrad_mlp.core.dtypes import get_default_dtype
from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.modes import no_grad, set_grad_enabled
from tinygrad_mlp.core.tensor import Tensor, as_tensor, snapshot
from tinygrad_mlp.nn import functional as F
from tinygrad_mlp.nn.terms import terms_of
from tinygrad_mlp.support.locks import cached_property
from tinygrad_mlp.support.tree import map_leaves
from tinygrad_mlp.training.metrics.additivity import Aggregation
from tinygrad_mlp.training.metrics.weighting import takes_weights, weighted

Measure = Callable[[Any, Tensor], Any]
Metrics = str | Measure | Sequence[str | Measure] | Mapping[str, str | Measure]


class BatchMean:
    """Has ``fit`` report a loss or metric as the mean of its values on the batches, by their rows.

    That suits one that has no meaning for a whole set, such as a contrastive loss.
    """

    def __init__(self, function: Measure) -> None:
        if isinstance(function, type) or not callable(function):
            raise TypeError(f"BatchMean needs a function of output and target, not {function!r}.")
        self.function, self.__name__ = function, _name(function)

    def __call__(self, output: Any, target: Tensor, **weights: Tensor) -> Any:
        """The function's value."""
        return self.function(output, target, **weights)


class Objective:
    """A model with its loss and metrics. ``planning.plan`` decides how each is aggregated."""

    def __init__(self, model: nn.Module, loss: Measure, metrics: Metrics) -> None:
        if isinstance(loss, type) or not callable(loss):
            raise TypeError(
                f"loss must be a function of the output and the target, not {loss!r}. "
                "For example: F.cross_entropy, F.mse_loss or nn.CrossEntropyLoss()."
            )
        self.model, self.loss = model, loss
        self.dtype = next((p.dtype for p in model.parameters()), get_default_dtype())
        #: The function of each metric. That of "accuracy" is None until it has been worked out.
        self.metrics: dict[str, Any] = _named(metrics)
        self.names = ["loss", *self.metrics]
        #: How the loss, and each metric that is computed batch by batch, is aggregated.
        self.loss_in_step: Aggregation = "rows"
        self.running: list[tuple[str, Aggregation]] = []
        #: The figures that need all the outputs at once, and the most rows that leaves room for.
        self.whole: list[str] = []
        self.most_rows = math.inf
        #: The axis of each tensor in the output along which batches are joined.
        self.batch_axes: list[int | None] = []
        #: Whether the loss uses values from inside the model, besides its output.
        self.loss_looks_inside = False
        #: With sample weights: their mean over the training data, and the figures whose
        #: functions take them as an argument.
        self.mean_weight: float | None = None
        self.weigh_themselves: set[str] = set()
        #: The figures that ``Additivity.reduces_rows_first`` holds for.
        self.rows_first: set[str] = set()

    @property
    def is_weighted(self) -> bool:
        """Whether each batch starts with its rows' weights, which stay in float64."""
        return self.mean_weight is not None

    def weigh(self, mean_weight: float) -> None:
        """Take sample weights from now on."""
        self.mean_weight = mean_weight
        for name, function in {"loss": self.loss, **self.metrics}.items():
            by_batch = isinstance(function, BatchMean)
            if takes_weights(function.function if by_batch else function):
                self.weigh_themselves.add(name)
            elif by_batch:
                raise self.weighting_refusal(name)

    def kind_of_loss(self) -> list[Any]:
        """The settings of the loss that the way to aggregate it depends on."""
        loss = self.loss
        holders = map(vars, loss.modules()) if isinstance(loss, nn.Module) else []
        settings = [*holders, getattr(loss, "keywords", {})]
        return [each.get(key) for each in settings for key in ("reduction", "ignore_index")]

    def for_step(self) -> Callable[..., tuple[Tensor, tuple[Any, ...]]]:
        """A function from a batch to the loss to differentiate, and the batch's results.

        It refers only to what it runs, as the compiler has to prove all that it can reach pure.
        """
        model, dtype, measure, first = self.model, self.dtype, self._measure, int(self.is_weighted)

        def run(*batch: Tensor) -> tuple[Tensor, tuple[Any, ...]]:
            *inputs, target = _cast(batch[first:], dtype)
            return measure(model(*inputs), target, *batch[:first])

        return run

    def evaluate(self, *batch: Tensor) -> tuple[Any, ...]:
        """A batch's results, recording only as much of a graph as the loss's terms need."""
        needs_graph, first = self.loss_in_step == "terms", int(self.is_weighted)
        *inputs, target = self.cast(batch[first:])
        with set_grad_enabled(needs_graph and self.loss_looks_inside):
            output = self.model(*inputs)
        with set_grad_enabled(needs_graph):
            output = map_leaves(_tracked, output) if needs_graph else output
            return self._measure(output, target, *batch[:first])[1]

    @cached_property
    def _measure(self) -> Callable[..., tuple[Tensor, tuple[Any, ...]]]:
        """A function from an output and a target to the loss to differentiate, and the results."""
        if self.is_weighted:
            return self._weighted_measure()
        loss_function, by_terms, keeps = self.loss, self.loss_in_step == "terms", bool(self.whole)
        metrics = tuple((name, self.metrics[name]) for name, _ in self.running)

        def measure(output: Any, target: Tensor) -> tuple[Tensor, tuple[Any, ...]]:
            kept = [map_leaves(_untracked, output)] if keeps else []
            loss, values = _checked_loss(loss_function(output, target)), []
            if metrics:
                with no_grad():
                    for name, metric in metrics:
                        values += _metric_numbers(metric(output, target), name)
            if not by_terms:
                return loss, (*values, loss, *kept)
            for i, (value, weight) in enumerate(terms_of(loss, target.shape[0])):
                loss = loss + value if i else value
                values += _one_number(value, "loss"), _one_number(weight, "loss")
            return loss, (*values, *kept)

        return measure

    def _weighted_measure(self) -> Callable[..., tuple[Tensor, tuple[Any, ...]]]:
        """As ``_measure``, with weights. Each result is a sum, or a total and its weight."""
        loss_totals, *metrics = [
            weighted(
                functools.partial(_numbers, name, function),
                None if name in self.weigh_themselves or takes_weights(function) else aggregation,
                self.batch_axes,
                name in self.rows_first,
            )
            for name, function, aggregation in [
                ("loss", self.loss, self.loss_in_step),
                *[(name, self.metrics[name], aggregation) for name, aggregation in self.running],
            ]
        ]
        keeps, is_own, mean = bool(self.whole), "loss" in self.weigh_themselves, self.mean_weight

        def measure(output: Any, target: Tensor, weights: Tensor) -> tuple[Tensor, tuple[Any, ...]]:
            kept = [map_leaves(_untracked, output)] if keeps else []
            with no_grad():
                values = [x for metric in metrics for x in metric(output, target, weights)]
            totals = loss_totals(output, target, weights)
            loss = totals[0]
            if len(totals) > 1:
                pairs = zip(totals[::2], totals[1::2], strict=True)
                means = [total / (weight + (weight == 0)) for total, weight in pairs]
                loss = sum(means[1:], means[0])
                if not is_own:  # or a batch of light rows would move the model as much as any
                    loss = loss * (weights.mean() / mean)
            return loss, (*values, *totals, *kept)

        return measure

    def output_on(self, *inputs: Tensor) -> Any:
        """The model's output as the loss gets it. Weighted rows come without their history."""
        output = self.model(*inputs)
        return map_leaves(_cut_off, output) if self.is_weighted else output

    def cast(self, batch: Iterable[Tensor]) -> list[Tensor]:
        """The parts of a batch, with floats in the model's dtype."""
        return _cast(batch, self.dtype)

    def loss_of(self, output: Any, target: Tensor) -> Tensor:
        """The loss, as one number."""
        return self.numbers_of("loss", output, target)[0]

    def loss_on(self, batch: Iterable[Tensor]) -> Tensor:
        """The loss of the model on a batch."""
        *inputs, target = self.cast(batch)
        return self.loss_of(self.model(*inputs), target)

    def numbers_of(
        self, name: str, output: Any, target: Tensor, weights: Tensor | None = None
    ) -> list[Tensor]:
        """The value of the loss or a metric, or a metric's total and count."""
        function = self.loss if name == "loss" else self.metrics[name]
        if name not in self.weigh_themselves:
            return _numbers(name, function, output, target)
        weights = target.new_ones(len(target), dtype=float) if weights is None else weights
        return _numbers(name, function, output, target, sample_weight=weights)

    def of_whole_set(self, output: Any, target: Tensor, *weights: Tensor) -> dict[str, float]:
        """The figures that need all the outputs at once."""
        (target,), figures = self.cast([target]), {}
        for name in self.whole:
            try:
                value, *count = (x.item() for x in self.numbers_of(name, output, target, *weights))
                figures[name] = value / (count[0] or math.nan) if count else float(value)
            except Exception as error:
                error.add_note(str(self.refusal(f"it failed on {len(target)} rows", [name])))
                raise
        return figures

    def check_room(self, rows: int) -> None:
        """Refuse a set that is too large for the figures that need all of it at once."""
        if rows > self.most_rows:
            raise self.refusal(f"over {self.most_rows:,.0f} rows would take too much memory")

    def refusal(self, reason: str, names: list[str] | None = None) -> ValueError:
        """The error for figures that cannot be given for the whole set."""
        return ValueError(
            f"fit cannot report {' and '.join(map(repr, names or self.whole))} for the whole set. "
            f"It is not a plain mean or sum over rows, so it needs all the outputs at once, but "
            f"{reason}. For the mean of its values on the batches, which depends on their size, "
            "wrap it in tg.training.BatchMean(...). A metric may also return (total, count)."
        )

    def weighting_refusal(self, name: str) -> ValueError:
        """The error for a figure that sample weights cannot be applied to."""
        return ValueError(
            f"fit cannot apply sample weights to {name!r}, as it is not a mean or sum over the "
            "rows of the output. Give it a parameter sample_weight, and apply them there."
        )


def _named(metrics: Metrics) -> dict[str, Measure | None]:
    known = {"accuracy": None, "mae": F.l1_loss, "mse": F.mse_loss}
    if isinstance(metrics, str) or callable(metrics):
        metrics = [metrics]
    pairs = metrics.items() if isinstance(metrics, Mapping) else [(_name(m), m) for m in metrics]
    named: dict[str, Measure | None] = {}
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


def _cast(batch: Iterable[Tensor], dtype: Any) -> list[Tensor]:
    return [x.astype(dtype) if x.dtype.kind == "f" else x for x in batch]


def _numbers(
    name: str, function: Any, output: Any, target: Tensor, **weights: Tensor
) -> list[Tensor]:
    value = function(output, target, **weights)
    return [_checked_loss(value)] if name == "loss" else _metric_numbers(value, name)


def _checked_loss(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor):
        raise TypeError(f"The loss must return a Tensor, not {type(loss).__name__}.")
    return _one_number(loss, "loss")


def _metric_numbers(value: Any, name: str) -> list[Tensor]:
    parts = value if isinstance(value, tuple) and len(value) == 2 else [value]
    return [_one_number(as_tensor(x, float if isinstance(x, float) else None), name) for x in parts]


def _tracked(x: Any) -> Any:
    is_untracked = isinstance(x, Tensor) and x.dtype.kind == "f" and not x.requires_grad
    return snapshot(x).detach_().requires_grad_().clone() if is_untracked else x


def _cut_off(x: Any) -> Any:
    return _tracked(x.detach()) if isinstance(x, Tensor) else x


def _untracked(x: Any) -> Tensor:
    return snapshot(as_tensor(x)).detach_()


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
