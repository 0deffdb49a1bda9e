"""The loop over epochs and batches behind ``fit``."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_mlp import optim
from tinygrad_mlp.core.modes import enable_grad
from tinygrad_mlp.nn.columns import expect_columns
from tinygrad_mlp.nn.modes import evaluating, in_mode
from tinygrad_mlp.optim.lr_scheduler import CyclicLR, OneCycleLR, ReduceLROnPlateau
from tinygrad_mlp.support.progress import bar, hidden
from tinygrad_mlp.training.checkpoints import FilePath
from tinygrad_mlp.training.data.batches import ArrayBatches, Batches, BatchGroup, IterableBatches
from tinygrad_mlp.training.data.labels import check_labels
from tinygrad_mlp.training.history import History
from tinygrad_mlp.training.interrupts import DeferredInterrupt
from tinygrad_mlp.training.metrics.accuracy import Accuracy
from tinygrad_mlp.training.metrics.objective import Objective
from tinygrad_mlp.training.metrics.planning import Arrays, count_ops, plan, read_accuracy
from tinygrad_mlp.training.metrics.totals import BatchResults, RunningTotals
from tinygrad_mlp.training.state import TrainingState
from tinygrad_mlp.training.steps import Stepper, over_batches, worth_compiling
from tinygrad_mlp.training.stopping import EarlyStopping, Monitor

Callback = Callable[[int, dict[str, float]], Any]

_ADVICE = (
    "Start from fresh weights or the last checkpoint, and try a lower learning rate, standardised "
    "inputs and targets, or max_grad_norm=1. A log, sqrt or division in a custom model or loss may "
    "also have left its domain."
)


@dataclass
class Trainer:
    """The training loop. Its fields are the arguments of ``fit``, already checked."""

    objective: Objective
    optimizer: optim.Optimizer
    batches: Batches
    validation: Batches | None
    epochs: int
    scheduler: Any
    early_stopping: EarlyStopping | None
    callbacks: Sequence[Callback]
    max_grad_norm: float | None
    checkpoint: FilePath | None
    checkpoint_every: int
    compile: bool | None

    def __post_init__(self) -> None:
        self.model = self.objective.model
        names = list(self.objective.names)
        if self.validation is not None:
            names += [f"val_{name}" for name in names]
        self.monitor = Monitor(self.early_stopping, names) if self.early_stopping else None
        self._plateau_name = _plateau_name(self.scheduler, names)
        parts = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        self.state = TrainingState(parts, self.batches, [*names, "lr"] if self.scheduler else names)
        self.state.job["monitored value"] = self.monitor and self.monitor.name
        self.state.job["mean sample weight"] = self.objective.mean_weight
        self.history = self.state.history
        self.stepper = Stepper(
            self.objective,
            self.optimizer,
            self.max_grad_norm,
            self._batch_scheduler(),
        )
        self.interrupt = DeferredInterrupt()
        self._bar: Any = None
        self._is_prepared = False
        self._accuracy: Accuracy | None = None
        #: The training data, if its figures are measured after each epoch and not during it.
        self._measured_after: Batches | None = None

    def _batch_scheduler(self) -> Any:
        """The scheduler, if it is of a kind that counts batches and not epochs."""
        scheduler, steps = self.scheduler, self.epochs * (self.batches.steps or 0)
        if isinstance(scheduler, OneCycleLR) and scheduler.total_steps < steps:
            raise ValueError(
                f"OneCycleLR is stepped after each batch, so it needs total_steps={steps} here, "
                f"not {scheduler.total_steps}."
            )
        return scheduler if isinstance(scheduler, OneCycleLR | CyclicLR) else None

    @enable_grad()
    def train(self, resume: FilePath | None, progress: bool) -> History:
        """Check the data, then run the epochs that are left."""
        if known := list(self.batches.preview()):
            self._prepare(known)
        if resume is None:
            self.state.start()
        else:
            self._resume(resume)
        if self.compile is not None:
            self.state.position.compiled = bool(self.compile)
        with in_mode(self.model, True), self._progress(progress), self.interrupt.installed():
            while not self._is_over():
                self._close_epoch(self._train_epoch())
            self._check_weights()
            if self.state.best_weights is not None:
                with self.interrupt:
                    self.model.load_state_dict(self.state.best_weights)
        self.history.stopped_early = self.history.epochs < self.epochs
        self.history.compiled = bool(self.state.position.compiled)
        return self.history

    def _prepare(self, known: list[tuple[Arrays, str]]) -> None:
        """Check the ``known`` training data and the validation data, and plan the metrics."""
        objective, batches, validation = self.objective, self.batches, self.validation
        held_out = list(validation.preview()) if validation else []
        sets = [data for data in (batches, validation) if data is not None]
        first = known[0][0]
        size = batches.batch_size if isinstance(batches, ArrayBatches) else len(first[0])
        one_batch = all(data.steps == 1 for data in sets) and not objective.is_weighted
        with in_mode(self.model, training=False):
            for arrays, where in known + held_out:
                check_labels(objective, arrays, where)
            self._accuracy = read_accuracy(objective, [arrays for arrays, _ in known], size)
            any_size = plan(objective, first, size, one_batch)
            for arrays, _ in known + held_out if self._accuracy else ():
                self._accuracy.check(arrays[-1])  # type: ignore[union-attr]
            for data in known, held_out:
                objective.check_room(sum(len(arrays[0]) for arrays, _ in data))
            if isinstance(validation, ArrayBatches):  # a wrong shape must not cost a whole epoch
                self._evaluated(next(validation.groups(0, 0, lambda: 1)))
        # Figures measured during an epoch belong to no one set of weights that could be restored.
        if self.monitor and self.monitor.rule.restore_best and self.monitor.name in objective.names:
            if isinstance(batches, ArrayBatches):
                self._measured_after = batches.for_evaluation(enlarge=any_size)
            elif not isinstance(batches.batches, Iterator):
                self._measured_after = batches
        inputs = {i: names for i, names in batches.columns.first.items() if i < len(first) - 1}
        expect_columns(self.model, inputs)
        self._is_prepared = True

    def _prepare_by_first_batch(self) -> None:
        """Prepare from an iterable's first batch, which is known only once training has begun."""
        if not self._is_prepared:
            with self.state.keeping_random_state():
                self._prepare([(self.batches.first, " of training batch 0")])  # type: ignore

    def _resume(self, path: FilePath) -> None:
        self.state.resume(path)
        if self.monitor:
            for epoch, value in enumerate(self.history[self.monitor.name]):
                if self.monitor.is_best(value):
                    self.history.best_epoch = epoch

    def _is_over(self) -> bool:
        stalled = self.monitor is not None and self.monitor.out_of_patience
        return stalled or self.history.stopped_early or self.history.epochs >= self.epochs

    def _train_epoch(self) -> list[float]:
        """Step through what is left of this epoch, and return its loss and metrics."""
        at, totals, stepper = self.state.position, self.state.totals, self.stepper
        for group in self.batches.groups(self.history.epochs, at.batches, lambda: stepper.most):
            native = self._is_native(group)
            with self.interrupt:
                self._prepare_by_first_batch()
                self._check_targets(self.batches, group)
                stepper.replayed = at.replayed
                results = stepper.run(group, native)
                at.replayed = stepper.replayed
                if (failure := totals.add(self.objective, group, results)) is not None:
                    raise self._divergence(results, failure)
                at.batches += len(group.rows)
                if self.interrupt.is_pending:
                    self._save()
            if self._bar is not None:
                self._bar.update(len(group.rows))
        self._prepare_by_first_batch()  # in case the run was resumed after this epoch's last batch
        if self._measured_after is not None:
            with self.state.keeping_random_state():
                return self._evaluate(self._measured_after)
        if not at.totals:
            return totals.figures(self.objective)
        # The epoch was resumed from a checkpoint that holds each figure so far, times its rows.
        rest = totals.figures(self.objective) if totals.rows else [0.0] * len(at.totals)
        pairs = zip(at.totals, rest, strict=True)
        return [(total + mean * totals.rows) / (at.rows + totals.rows) for total, mean in pairs]

    def _check_targets(self, batches: Batches, group: BatchGroup) -> None:
        if self._accuracy and isinstance(batches, IterableBatches):
            self._accuracy.check(group.arrays[-1])

    def _is_native(self, group: BatchGroup) -> bool:
        at = self.state.position
        if at.compiled is None:
            at.compiled = self._should_compile(group)
        return bool(at.compiled) and (at.only_shapes is None or at.only_shapes == group.shapes)

    def _should_compile(self, first: BatchGroup) -> bool:
        """Whether to compile, if the user has not said. Of an iterable, only one shape is."""
        if isinstance(self.batches, IterableBatches):  # each new shape would cost a compilation
            self.state.position.only_shapes = first.shapes
        return worth_compiling(
            parameters=sum(parameter.numel() for parameter in self.model.parameters()),
            batch_size=first.rows.shape[1],
            steps=self.epochs * (self.batches.steps or 100),  # a guess, for data with no length
            programs=2 if isinstance(self.batches, ArrayBatches) and self.batches.last else 1,
            count_ops=lambda: count_ops(self.objective, first.arrays[self.objective.is_weighted :]),
        )

    def _evaluate(self, batches: Batches) -> list[float]:
        """The loss and metrics of the weights as they are, in eval mode."""
        totals = RunningTotals()
        with evaluating(self.model):
            for group in batches.groups(self.history.epochs, 0, lambda: 64):
                self._check_targets(batches, group)
                totals.add(self.objective, group, self._evaluated(group))
            return totals.figures(self.objective)

    def _evaluated(self, group: BatchGroup) -> BatchResults:
        return over_batches(self.objective.evaluate, group, bool(self.objective.whole))

    def _close_epoch(self, values: list[float]) -> None:
        """Validate, record, and run the scheduler, early stopping and the callbacks."""
        epoch, at = self.history.epochs, self.state.position
        if self.validation is not None:
            values += self._evaluate(self.validation)
        if self.scheduler:
            values.append(float(self.optimizer.param_groups[0]["lr"]))
        logs = dict(zip(self.history, values, strict=True))
        with self.interrupt:
            for name, value in logs.items():
                self.history[name].append(value)
            at.batches, at.rows, at.totals, self.state.totals = 0, 0, [], RunningTotals()
            if isinstance(self.scheduler, ReduceLROnPlateau):
                self.scheduler.step(logs[self._plateau_name])
            elif self.scheduler is not self.stepper.scheduler:
                self.scheduler.step()
            if self.monitor and self.monitor.is_best(logs[self.monitor.name]):
                self.history.best_epoch = epoch
                if self.monitor.rule.restore_best:
                    state = self.model.state_dict()
                    self.state.best_weights = {key: state[key].detach().clone() for key in state}
        if self._bar is not None:
            self._bar.set_description(f"epoch {epoch + 1}/{self.epochs}", refresh=False)
            self._bar.set_postfix(logs, refresh=False)
        planned = self.objective.kind_of_loss()
        for callback in self.callbacks:
            answer = callback(epoch, dict(logs))
            if isinstance(answer, bool | np.bool_) and answer:
                self.history.stopped_early = True
        if self.objective.kind_of_loss() != planned and not self._is_over():
            raise ValueError(
                "A callback changed the loss's reduction or ignore_index, by which fit adds up "
                "its figures. Stop this run there, and call fit again with the new loss."
            )
        if not self.model.training:  # a callback has called eval()
            self.model.train()
        if self.checkpoint is not None:
            self.state.mark_epoch_start()
            if (epoch + 1) % self.checkpoint_every == 0 or self._is_over():
                self._save()

    def _save(self) -> None:
        if self.checkpoint is not None:
            self._check_weights()  # a good checkpoint is never replaced by a useless one
            self.state.save(self.checkpoint)

    def _check_weights(self) -> None:
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad and not np.isfinite(parameter._array).all():
                raise FloatingPointError(
                    f"The parameter {name} is NaN or infinite after epoch {self.history.epochs}, "
                    f"though the loss was finite until then. {_ADVICE}"
                )

    def _divergence(self, results: BatchResults, place: int) -> FloatingPointError:
        batch = self.state.position.batches + place + 1
        is_nan = math.isnan(sum(column[place] for column in results.columns))
        rate = self.optimizer.param_groups[0].get("lr")
        return FloatingPointError(
            f"The loss became {'NaN' if is_nan else 'infinite'} in epoch "
            f"{self.history.epochs + 1}, batch {batch}, at learning rate {rate}. {_ADVICE}"
        )

    @contextlib.contextmanager
    def _progress(self, shown: bool) -> Iterator[None]:
        if not shown:
            with hidden():  # as a long compilation has a bar of its own
                yield
            return
        steps = self.batches.steps
        done = (steps or 0) * self.history.epochs + self.state.position.batches
        total = steps and steps * self.epochs
        with bar(total=total, initial=done, unit="step") as self._bar:
            yield


def _plateau_name(scheduler: Any, names: list[str]) -> str:
    """What a plateau scheduler follows: the loss, or in mode "max" the first metric."""
    wanted = [name for name in names if name.startswith("val_")] or names
    if getattr(scheduler, "mode", None) != "max":
        return wanted[0]
    if len(wanted) < 2:
        raise ValueError("A scheduler in mode 'max' follows the first metric. Give metrics=.")
    return wanted[1]
