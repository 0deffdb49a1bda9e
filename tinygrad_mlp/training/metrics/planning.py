"""Deciding, before the first step, how the loss and each metric is aggregated over batches."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.core.dtypes import to_array
from tinygrad_mlp.core.modes import no_grad
from tinygrad_mlp.core.tensor import Tensor, constant
from tinygrad_mlp.nn.preserving import preserved
from tinygrad_mlp.nn.terms import is_opaque, terms_of
from tinygrad_mlp.support import tree
from tinygrad_mlp.training.metrics.accuracy import Accuracy
from tinygrad_mlp.training.metrics.additivity import PROBE_ROWS, Additivity
from tinygrad_mlp.training.metrics.objective import BatchMean, Objective
from tinygrad_mlp.training.metrics.probe import Computation, Probe

_LARGEST_ARRAY = 2**29  # bytes, in a figure that needs all the outputs at once

Arrays = tuple[np.ndarray, ...]


def read_accuracy(objective: Objective, data: Sequence[Arrays], batch_size: int) -> Accuracy | None:
    """Give the metric "accuracy" its function, if it was asked for."""
    names = [name for name, metric in objective.metrics.items() if metric is None]
    if not names:
        return None
    with preserved(objective.model, objective.loss):
        try:
            probe = _probe(objective, data[0], PROBE_ROWS[1])
            objective.loss_of(probe.output, probe.target)
        except Exception:  # it may need a real batch. If that fails too, the error is the user's
            probe = _probe(objective, data[0], batch_size)
        accuracy = Accuracy(objective.loss_of, probe, [arrays[-1] for arrays in data])
    objective.metrics |= dict.fromkeys(names, accuracy.count)
    objective.running += [(name, "ratio") for name in names]
    return accuracy


def plan(objective: Objective, arrays: Arrays, batch_size: int, one_batch: bool) -> bool:
    """Choose how to aggregate each figure. Return whether batches of any size will do.

    ``one_batch`` says that no set has more than one, so that there is nothing to aggregate.
    """
    functions = {"loss": objective.loss, **objective.metrics}
    names = [name for name in functions if name not in dict(objective.running)]
    by_batch = [name for name in names if isinstance(functions[name], BatchMean)]
    objective.running += [(name, "rows") for name in by_batch if name != "loss"]
    names = [name for name in names if name not in by_batch]
    if one_batch and "loss" in names:
        names.remove("loss")
    if not names:
        return False
    with preserved(objective.model, *functions.values()):
        any_size = _choose_aggregations(objective, names, arrays, batch_size, one_batch)
    return any_size and not by_batch


def count_ops(objective: Objective, arrays: Arrays) -> int:
    """How many ops the model runs on a batch, or 0 if it cannot take a few rows."""
    with preserved(objective.model), contextlib.suppress(Exception):
        return len(_probe(objective, arrays, PROBE_ROWS[0]).trace.steps)
    return 0


def _choose_aggregations(
    objective: Objective, names: list[str], arrays: Arrays, batch_size: int, one_batch: bool
) -> bool:
    probes: list[Probe] = []
    runs: list[dict[str, Any]] = []
    with contextlib.suppress(Exception):  # a real batch will show it, unless its size is needed
        for rows in PROBE_ROWS:
            probes.append(_probe(objective, arrays, rows))
            runs.append({name: _computation_of(objective, name, probes[-1]) for name in names})
    is_probed = len(runs) == len(PROBE_ROWS)
    obstacle = _find_batch_axes(objective, probes) if is_probed else None
    any_size = True
    for name in names:
        computations = [run[name] for run in runs]
        analysis = Additivity(probes, computations) if is_probed and all(computations) else None
        aggregation = analysis.aggregation() if analysis else "whole"
        any_size &= analysis is not None
        if name == "loss" and aggregation == "terms":
            if is_opaque(objective.loss_on(_batch(objective, arrays, PROBE_ROWS[0]))):
                aggregation = "whole"  # a compiled loss shows its terms only under a trace
        elif name == "loss" and not analysis and _needs_batch_size(objective, arrays, batch_size):
            aggregation = "rows"  # there is no other batch size for the figure to agree with
        looks_inside = analysis is not None and not analysis.is_self_contained
        if analysis and analysis.reduces_rows_first:
            objective.rows_first.add(name)
        if name in objective.weigh_themselves:
            aggregation = "whole"
        elif objective.is_weighted and (
            aggregation == "whole" or not analysis or looks_inside or obstacle
        ):
            raise objective.weighting_refusal(name)
        if aggregation == "whole":
            reason = "it uses values that the model keeps aside" if looks_inside else obstacle
            if one_batch and reason:
                aggregation = "rows"
            elif reason:
                raise objective.refusal(reason, [name])
            else:
                objective.whole.append(name)
                if analysis and not one_batch:
                    most = analysis.most_rows(_LARGEST_ARRAY)
                    objective.most_rows = min(objective.most_rows, most)
        if name == "loss":  # its terms also tell a batch with nothing to count from a divergence
            objective.loss_in_step = "terms" if aggregation == "whole" else aggregation
            objective.loss_looks_inside = looks_inside
        elif aggregation != "whole":
            objective.running.append((name, aggregation))
    return any_size


def _batch(objective: Objective, arrays: Arrays, size: int) -> list[Tensor]:
    rows = np.arange(size) % len(arrays[0])
    return objective.cast(constant(to_array(array[rows])) for array in arrays)


def _probe(objective: Objective, arrays: Arrays, size: int) -> Probe:
    *inputs, target = _batch(objective, arrays, size)
    return Probe(objective.output_on, inputs, target)


def _needs_batch_size(objective: Objective, arrays: Arrays, size: int) -> bool:
    """Whether the loss takes a batch of ``size`` rows, and fails on a larger one."""
    outcomes = []
    for rows in size, 2 * size:
        with contextlib.suppress(Exception), no_grad():
            objective.loss_on(_batch(objective, arrays, rows))
            outcomes.append(rows)
    return outcomes == [size]


def _computation_of(objective: Objective, name: str, probe: Probe) -> Computation | None:
    """The computation of a figure, or None if that fails on so few rows."""

    def loss_and_terms() -> list[Tensor]:
        loss = objective.loss_of(probe.output, probe.target)
        return [loss, *tree.leaves(terms_of(loss, len(probe.target), mend=False))]

    with contextlib.suppress(Exception):
        if name == "loss":  # it runs to its end, so nothing that it takes from the model is missed
            return probe.record(loss_and_terms)
        with no_grad():
            return probe.record(
                lambda: objective.numbers_of(name, probe.output, probe.target), to_end=False
            )
    return None


def _find_batch_axes(objective: Objective, probes: list[Probe]) -> str | None:
    """Note the axes along which outputs are joined. Return what prevents that, if anything."""
    small, large = probes
    if len(tree.leaves(small.output)) != len(small.outputs):
        return "the model's output is not a tensor, or a tuple, list or dict of tensors"
    for a, b in zip(small.outputs, large.outputs, strict=False):
        axes = [
            i for i, sizes in enumerate(zip(a.shape, b.shape, strict=False)) if len({*sizes}) > 1
        ]
        if len(axes) > 1 or (not axes and small.depends_on_inputs(small.trace.steps, [a])):
            return "a part of the model's output does not have one entry for each row"
        objective.batch_axes.append(axes[0] if axes else None)
    return None
