"""Adding a sparse gradient to a sum in place.

So a loop that reads or writes n rows costs n rows, and not n whole arrays. A trace has no ops that
work in place, so there the rows are collected and then joined.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tinygrad_mlp.core.modes import active_replayer, active_trace
from tinygrad_mlp.core.node import Node
from tinygrad_mlp.core.tensor import Tensor, constant
from tinygrad_mlp.ops.indexing import Patch, getitem, setitem
from tinygrad_mlp.ops.op import Array
from tinygrad_mlp.ops.shape import concatenate


def add_patch(
    gradients: dict[Node, Array], private: set[Node], parent: Node, patch: Patch, spare: bool
) -> None:
    """Add to the gradient of ``parent``.

    The gradients of the ``private`` nodes may be overwritten, as nothing else refers to them. If
    ``spare``, so may the array that the patch is based on.
    """
    total = gradients.get(parent)
    if parent.op is not None and parent.op.family == "loop":
        gradients[parent] = (total if type(total) is Parts else Parts(total)).with_(patch)
        return
    traced = active_trace.get() is not None
    replayed = isinstance(patch.values, Tensor) and active_replayer.get() is not None
    if (traced or replayed) and patch.base is None and not patch.arrays:
        gradients[parent] = (total if type(total) is Slices else Slices(total)).with_(patch)
        return
    if patch.base is not None and not traced:
        part = patch.applied(patch.base if spare and patch.base.ndim else _copy(patch.base))
    elif total is not None and not (traced or replayed) and _is_better_in_place(patch):
        part, total = patch.applied(total if parent in private else _copy(total)), None
    elif not (traced or isinstance(patch.values, Tensor)):
        part = patch.dense()
    else:
        gradients[parent] = patch.dense() if total is None else total + patch.dense()
        return
    gradients[parent] = part if total is None else total + part
    private.add(parent)


class Parts:
    """The gradient of a loop's joined results. A result that was not used has none, not zeros."""

    def __init__(self, whole: Array | None) -> None:
        self.whole = whole
        self.parts: dict[int, Array] = {}

    def with_(self, patch: Patch) -> Parts:
        """Add the gradient of one result, and return this."""
        if type(patch.index[0]) is not slice:
            return self + patch.dense()
        start = patch.index[0].start
        self.parts[start] = (
            self.parts[start] + patch.values if start in self.parts else patch.values
        )
        return self

    def __add__(self, part: Array) -> Parts:
        self.whole = part if self.whole is None else self.whole + part
        return self

    def at(self, place: slice) -> Array | None:
        """The gradient of one result, on one axis."""
        part = self.parts.get(place.start)
        if self.whole is None:
            return part
        return self.whole[place] if part is None else self.whole[place] + part

    def __call__(self, node: Node) -> np.ndarray:
        """The whole array, for a picture (see ``Node.gradient``)."""
        total = np.zeros(node.value.shape, node.value.dtype)
        for start, part in (*self.parts.items(), (0, self.whole)):
            if part is not None:
                total[start : start + len(part)] += getattr(part, "_array", part)
        return total


class Slices:
    """A gradient under a trace that is not yet added up: slices, and perhaps a whole array."""

    def __init__(self, whole: Array | None) -> None:
        self.whole = whole
        self.patches: list[tuple[tuple[int, int, int], Patch]] = []
        #: The patches that are not one unbroken slice.
        self.others: list[Patch] = []

    def with_(self, patch: Patch) -> Slices:
        """Add a slice, and return this."""
        if span := _span(patch):
            self.patches.append((span, patch))
        else:
            self.others.append(patch)
        return self

    def __add__(self, part: Array) -> Slices:
        self.whole = part if self.whole is None else self.whole + part
        return self

    def total(self) -> Array:
        """The sum. Slices of one axis that do not overlap take one concatenation."""
        runs: list[list[tuple[tuple[int, int, int], Patch]]] = []
        for span, patch in sorted(self.patches, key=lambda item: item[0]):
            fitting = (run for run in runs if run[-1][0][0] == span[0] and run[-1][0][2] <= span[1])
            if (run := next(fitting, None)) is None:
                runs.append(run := [])
            run.append((span, patch))
        singles = list(self.others)
        for run in runs:
            size = sum(math.prod(patch.values.shape) for _, patch in run)
            if len(run) == 1 or (
                self.whole is not None and 4 * size <= math.prod(self.whole.shape)
            ):
                singles += [patch for _, patch in run]
            else:
                self += _joined(run)
        for patch in singles:
            if self.whole is None or 4 * math.prod(patch.values.shape) > math.prod(patch.shape):
                self += patch.dense()
            else:  # compiled, this costs only the slice
                part = getitem(self.whole, index=patch.index) + patch.values
                self.whole = setitem(self.whole, part, index=patch.index)
        return self.whole


def _span(patch: Patch) -> tuple[int, int, int] | None:
    """The axis, start and stop of a patch that is one unbroken slice."""
    if patch.index[-1] is not ... or not patch.index[:-1]:
        return None
    *before, key, _ = patch.index
    if key is None or any(part != slice(None) for part in before):
        return None
    taken: Any = range(patch.shape[len(before)])[key]
    if type(taken) is int:
        return len(before), taken, taken + 1
    return (len(before), taken.start, taken.stop) if taken.step == 1 and taken else None


def _joined(run: list[tuple[tuple[int, int, int], Patch]]) -> Array:
    (axis, _, _), first = run[0]

    def shape(length: int) -> tuple[int, ...]:
        return (*first.shape[:axis], length, *first.shape[axis + 1 :])

    def gap(length: int) -> list[Tensor]:
        return [constant(np.zeros((), first.dtype)).expand(shape(length))] if length else []

    parts, end = [], 0
    for (_, start, stop), patch in run:
        parts += [*gap(start - end), patch.values.reshape(shape(stop - start))]
        end = stop
    return concatenate(*parts, *gap(first.shape[axis] - end), axis=axis)


def _is_better_in_place(patch: Patch) -> bool:
    on_tensors = isinstance(patch.values, Tensor)
    if not (on_tensors or patch.arrays):
        return bool(patch.shape)
    repeats = on_tensors and any(array.ndim for array in patch.arrays)
    return not repeats and 4 * math.prod(patch.values.shape) <= math.prod(patch.shape) > 1


def _copy(g: Array) -> Array:
    return g.clone() if isinstance(g, Tensor) else np.array(g)
