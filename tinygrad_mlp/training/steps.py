"""Taking training steps: eagerly, or many at a time in native code."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp import nn, optim
from tinygrad_mlp.core.dtypes import to_array
from tinygrad_mlp.core.tensor import Tensor, constant
from tinygrad_mlp.support import tree
from tinygrad_mlp.support.collector import collector_paused
from tinygrad_mlp.support.locks import cached_property, load
from tinygrad_mlp.training.data.batches import BatchGroup
from tinygrad_mlp.training.metrics.objective import Objective
from tinygrad_mlp.training.metrics.totals import BatchResults

_GROUP_SECONDS = 0.04  # how long Ctrl-C and the progress bar may have to wait
# The first is for importing the compiler, and for its reading of our layers' code.
_START_SECONDS, _COMPILE_SECONDS = 0.1, 0.1
# Those are for a model of a few ops. Each further op, as in a recurrent one, adds these.
_FEW_OPS, _OP_SECONDS, _OP_COMPILE_SECONDS = 20, 20e-6, 0.8e-3


def worth_compiling(
    parameters: int, batch_size: int, steps: int, programs: int, count_ops: Callable[[], int]
) -> bool:
    """Whether native code saves more in ``steps`` steps than ``programs`` compilations cost.

    This goes by size and never by a clock: eager and native steps round differently, and the same
    job must always give the same bits. The model's ops are counted only if that could decide it.
    """
    activations = batch_size * parameters**0.5  # roughly, as if the network were one square layer
    saved_by_a_step = 130e-6 + 3e-9 * parameters + 15e-9 * activations
    gain = steps * saved_by_a_step - _START_SECONDS - programs * _COMPILE_SECONDS
    gain_by_op = steps * _OP_SECONDS - programs * _OP_COMPILE_SECONDS
    return gain > 0 or (gain_by_op > 0 and gain + gain_by_op * (count_ops() - _FEW_OPS) > 0)


def over_batches(
    function: Callable[..., Any], group: BatchGroup, with_outputs: bool
) -> BatchResults:
    """Call ``function`` on each batch. It returns numbers, and then any outputs to keep."""
    numbers, outputs = [], []
    for rows in group.rows:
        values = function(*[constant(to_array(array[rows])) for array in group.arrays])
        if with_outputs:
            *values, output = values
            outputs.append([x._array for x in tree.leaves(output)])
        numbers.append([value.item() for value in values])
    columns = list(itertools.zip_longest(*numbers, fillvalue=0.0))  # a loss may gain a term
    if not with_outputs:
        return BatchResults(columns, None)
    return BatchResults(columns, tree.rebuild(output, map(np.stack, zip(*outputs, strict=True))))


class Stepper:
    """Runs forward, backward and update on groups of batches."""

    def __init__(
        self,
        objective: Objective,
        optimizer: optim.Optimizer,
        max_grad_norm: float | None,
        scheduler: Any,
    ) -> None:
        #: A scheduler that is stepped after each batch, or None.
        self.scheduler = scheduler
        self._objective, self._optimizer, self._max_grad_norm = objective, optimizer, max_grad_norm
        #: Whether the step has proved impure, so that it is replayed.
        self.replayed = False
        #: How many steps to ask for next. It follows the clock, and has no effect on results.
        self.most = 1

    @cached_property
    def _step(self) -> Callable[..., tuple[Any, ...]]:
        """The training step. It is made on first use, once the objective has been planned."""
        return _training_step(self._objective.for_step(), self._optimizer, self._max_grad_norm)

    @cached_property
    def _native(self) -> Any:
        # A short job need not even pay for the import, which would also set off a full collection.
        with collector_paused():
            compiler = load("tinygrad_mlp.compiler")
        return compiler.compile(self._step)

    def run(self, group: BatchGroup, native: bool) -> BatchResults:
        """Take a step on each batch."""
        start, with_outputs = time.perf_counter(), bool(self._objective.whole)
        if native:
            self._native._is_replayed(self.replayed)
            arrays = list(self._native.over_batches(*group))
            self.replayed = self._native._is_replayed(False)
            outputs = arrays.pop() if with_outputs else None
            results = BatchResults(arrays, outputs)
        else:
            results = over_batches(self._step, group, with_outputs)
        if self.scheduler is not None:  # so each group stays a single batch
            self.scheduler.step()
            return results
        fitting = len(group.rows) * _GROUP_SECONDS / (time.perf_counter() - start + 1e-9)
        self.most = max(1, min(int(fitting), 16 * self.most))
        return results


def _training_step(
    objective: Callable[..., Any], optimizer: optim.Optimizer, max_grad_norm: float | None
) -> Callable[..., tuple[Any, ...]]:
    parameters = [p for group in optimizer.param_groups for p in group["params"]]

    def gradients(*batch: Tensor) -> tuple[Tensor, tuple[Any, ...]]:
        optimizer.zero_grad()
        loss, results = objective(*batch)
        loss.backward()
        if max_grad_norm is not None:
            nn.utils.clip_grad_norm_(parameters, max_grad_norm)
        return loss, results

    def step(*batch: Tensor) -> tuple[Any, ...]:
        _, results = gradients(*batch)
        optimizer.step()
        # With no history, or the compiler would keep what it takes to differentiate them.
        return tuple(
            [x.detach() if isinstance(x, Tensor) and x.requires_grad else x for x in results]
        )

    def searching_step(*batch: Tensor) -> tuple[Any, ...]:
        first: list[tuple[Any, ...]] = []

        def closure() -> Tensor:
            loss, results = gradients(*batch)
            first[:] = first or [results]
            return loss

        optimizer.step(closure)
        return first[0]

    return searching_step if isinstance(optimizer, optim.LBFGS) else step
