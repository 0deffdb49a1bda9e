"""Proving how a loss or metric of a whole set follows from its values on batches.

The function is traced at two batch sizes. Comparing the traces shows which arrays have a batch
axis, and which numbers are a ``len``. Each value is then classed, from the inputs to the result.
What cannot be proved to add up is computed from all the outputs at once, which is always right.
"""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import numpy as np

from tinygrad_mlp.trace.steps import Step, Value, needed
from tinygrad_mlp.training.metrics.probe import Computation, Probe

Aggregation = Literal[
    "rows",  # the mean of the batches, each weighted by its rows
    "elements",  # or by the size of its targets, which differs if they are padded sequences
    "sum",  # the sum of the batches
    "terms",  # a sum of means, each with its own weights: see nn/terms.py
    "ratio",  # the function gives (total, count), and each adds up
    "whole",  # none of those: the outputs are kept
]
PROBE_ROWS = 5, 7
_GROWTH = PROBE_ROWS[1] / PROBE_ROWS[0]
_LINEAR = set("neg astype clone detach reshape transpose broadcast_to getitem sum mean".split())  # noqa: SIM905
_NEGLIGIBLE = 1e-6  # such as the epsilon that keeps a divisor from zero


class Dependence(NamedTuple):
    """How a value depends on the batch."""

    #: "fixed": not at all. "rowwise": it has a part for each row, which depends on that row alone.
    #: "total": a sum over the rows. "mean": one total divided by another. "inverse": 1 / count.
    name: Literal["fixed", "rowwise", "total", "mean", "inverse", "other"]
    #: What a mean divides by. A number is a count that follows from the shapes, as a total may be.
    size: Value | float | None = None


FIXED, ROWWISE = Dependence("fixed"), Dependence("rowwise")
TOTAL, OTHER = Dependence("total"), Dependence("other")


class Additivity:
    """Classifies each value of a loss or metric, from its traces at the two batch sizes."""

    def __init__(self, probes: list[Probe], computations: list[Computation]) -> None:
        self._probe, self._results = probes[0], computations[0].results
        outputs = list(zip(*[probe.outputs for probe in probes], strict=True))
        per_row = [pair for pair in outputs if _is_proportional(*pair)]
        given = {value for pair in per_row for value in pair}
        steps = [
            needed(
                [step for step in computation.steps if step.out not in given], computation.results
            )
            for computation in computations
        ]
        #: Whether the output and the target are all that the function takes from a batch.
        self.is_self_contained = not self._probe.depends_on_inputs(steps[0], self._results)
        self._kinds: dict[Value, Dependence] = {small: ROWWISE for small, _ in per_row}
        self._arrays = per_row
        ops = [[(step.op, len(step.args)) for step in each] for each in steps]
        self._is_complete = ops[0] == ops[1] and not any(c.has_gaps for c in computations)
        #: Whether each sum or mean takes an array with the rows first, and gives one number.
        self.reduces_rows_first = True
        if ops[0] == ops[1]:
            for small, large in zip(*steps, strict=True):
                kinds = list(map(self._kind, small.args, large.args))
                kind = self._kinds[small.out] = _kind_of_result(small, large, kinds)
                if kind not in (FIXED, ROWWISE):
                    leading = small.args[0].shape[:1] + large.args[0].shape[:1]
                    is_first = ROWWISE not in kinds or leading == PROBE_ROWS
                    self.reduces_rows_first &= is_first and _size(small.out) == 1
                self._arrays.append((small.out, large.out))
        self._result_kinds = list(map(self._kind, self._results, computations[1].results))

    def aggregation(self) -> Aggregation:
        """How to aggregate the results: a total and a count, or a value and its weighted terms."""
        if not self._is_complete:
            return "whole"
        kind, *terms = self._result_kinds
        if len(terms) == 1:
            return "ratio" if kind.name == terms[0].name == "total" else "whole"
        if kind.name == "total":
            return "sum"
        if kind.name == "fixed":
            return "rows"
        if kind.name == "mean" and isinstance(kind.size, float):
            return "rows" if round(kind.size) % self._probe.target.numel() else "elements"
        parts = zip(terms[::2], terms[1::2], self._results[2::2], strict=True)
        return "terms" if terms and all(self._is_weighted(*part) for part in parts) else "whole"

    def most_rows(self, memory: int) -> float:
        """The rows that the function can take at once, if no array may exceed ``memory`` bytes."""
        limits = [math.inf]
        for small, large in self._arrays:
            if 0 < _size(small) < _size(large):
                power = max(1, round(math.log(_size(large) / _size(small), _GROWTH)))
                times = memory / (_size(small) * small.dtype.itemsize)
                limits.append(PROBE_ROWS[0] * times ** (1 / power))
        return min(limits)

    def _is_weighted(self, term: Dependence, weight: Dependence, weight_value: Value) -> bool:
        """Whether the term times its weight adds up over batches."""
        by_shapes = isinstance(term.size, float) and isinstance(weight.size, float)
        return term is FIXED or (term.name == "mean" and (by_shapes or term.size is weight_value))

    def _kind(self, small: Value, large: Value) -> Dependence:
        return self._kinds.get(small) or _kind_of_source(small, large)


def _kind_of_source(small: Value, large: Value) -> Dependence:
    """The kind of a value that no op made: data, a parameter or a constant."""
    if small.data is None or large.data is None:
        return FIXED if small.shape == large.shape else ROWWISE
    a, b = np.asarray(small.data), np.asarray(large.data)
    if a.shape != b.shape:
        is_filled = len(np.union1d(a, b)) == 1
        numbers_rows = a.dtype.kind == "i" and np.array_equal(a.ravel(), np.arange(a.size))
        return ROWWISE if is_filled or numbers_rows else OTHER
    if np.array_equal(a, b):
        return FIXED
    if a.size == 1 and math.isclose(b.item(), a.item() * _GROWTH, rel_tol=1e-5):
        return Dependence("total", float(a.item()))
    if a.size == 1 and math.isclose(a.item(), b.item() * _GROWTH, rel_tol=1e-5):
        return Dependence("inverse", 1 / a.item())
    return OTHER


def _kind_of_result(small: Step, large: Step, kinds: list[Dependence]) -> Dependence:
    names = {kind.name for kind in kinds}
    if names <= {"fixed", "rowwise"} and small.op.family == "index":
        by_mask = any(arg.dtype == bool for arg in small.args[1:])  # its size depends on the data
        index = small.params["index"]
        backwards = any(isinstance(part, slice) and (part.step or 1) < 0 for part in index)
        if (by_mask and ROWWISE in kinds[1:]) or (backwards and ROWWISE in kinds):
            return OTHER
    if small.out.shape != large.out.shape:
        is_rowwise = names <= {"fixed", "rowwise"} and _is_proportional(small.out, large.out)
        return ROWWISE if is_rowwise and not _runs_along_batch(small, large) else OTHER
    if names <= {"fixed"}:
        return FIXED
    if names <= {"fixed", "rowwise"}:
        if small.op.name == "mean":
            return Dependence("mean", _size(small.args[-1]) / max(_size(small.out), 1))
        return TOTAL if small.op.name == "sum" else OTHER
    return OTHER if names & {"rowwise", "other"} else _kind_of_arithmetic(small, kinds)


def _kind_of_arithmetic(step: Step, kinds: list[Dependence]) -> Dependence:
    """The kind of an op's result, when its operands are totals, means and fixed values."""
    op, varying = step.op.name, [kind for kind in kinds if kind is not FIXED]
    first, names = varying[0], sorted(kind.name for kind in varying)
    by_shapes = [kind.size for kind in varying if isinstance(kind.size, float)]
    if op in _LINEAR and varying == kinds[:1]:
        return first if step.out.dtype.kind == "f" or first.name == "total" else OTHER
    if op in ("add", "sub", "concatenate", "clamp_min", "maximum"):
        adds = op not in ("clamp_min", "maximum")
        if set(names) == {"total"} and (adds or len(varying) == 1):
            fixed = [arg for arg, kind in zip(step.args, kinds, strict=True) if kind is FIXED]
            return TOTAL if all(map(_is_negligible, fixed)) else OTHER
        alike = len(by_shapes) == len(varying) or len(set(varying)) == 1
        return first if adds and set(names) == {"mean"} and alike else OTHER
    if op == "mul" and len(varying) == 1:
        return first
    if op == "mul" and names == ["mean", "total"] and len(by_shapes) == 2:
        return TOTAL
    if op == "mul" and names == ["inverse", "total"]:
        return Dependence("mean", next(kind.size for kind in varying if kind.name == "inverse"))
    if op == "div" and kinds[1] is FIXED:
        return first
    if op == "div" and names == ["total", "total"]:
        return Dependence("mean", kinds[1].size or step.args[1])
    return OTHER


def _runs_along_batch(small: Step, large: Step) -> bool:
    axes = np.atleast_1d(small.params["axis"]) if small.op.family in ("along", "reduction") else ()
    return any(small.args[0].shape[axis] != large.args[0].shape[axis] for axis in axes)


def _is_negligible(value: Value) -> bool:
    return value.data is not None and bool(np.all(np.abs(value.data) <= _NEGLIGIBLE))


def _is_proportional(small: Value, large: Value) -> bool:
    return _size(small) * PROBE_ROWS[1] == _size(large) * PROBE_ROWS[0] != 0


def _size(value: Value) -> int:
    return math.prod(value.shape)
