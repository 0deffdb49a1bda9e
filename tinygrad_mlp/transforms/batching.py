"""How each family of ops runs on a whole batch. The batch is always a new first axis.

Like derivative rules, these run on plain arrays for speed, and on Tensors to be recorded or traced.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_mlp.ops import elementwise, indexing, linalg, shape
from tinygrad_mlp.ops.blocks import cores_of
from tinygrad_mlp.ops.indexing import ARRAY, Index
from tinygrad_mlp.ops.op import Array
from tinygrad_mlp.trace.steps import Step, Value
from tinygrad_mlp.transforms.custom import Attached

Flags = Sequence[bool]
"""For each operand of a step, whether it has the batch axis."""


@dataclass
class Batch:
    """How many examples there are, and which values have an axis for them."""

    size: int
    values: set[Value]

    def run(self, step: Step, args: list[Any]) -> Array:
        """Do ``step`` for all examples."""
        batched = [arg in self.values for arg in step.args]
        if not any(batched):
            return step.op(*args, **step.params)
        self.values.add(step.out)
        if isinstance(step.op, Attached):
            return args[0] if batched[0] else stretched(args[0], self.size)
        return RULES[step.op.family](step, args, batched, self.size)


def moved(x: Array, source: int, destination: int, count: int = 1) -> Array:
    """``x``, with ``count`` neighbouring axes moved from one place to another."""
    if source == destination or not count:
        return x
    axes = [*range(source), *range(source + count, x.ndim)]
    axes[destination:destination] = range(source, source + count)
    return shape.transpose(x, axes=tuple(axes))


def stretched(x: Any, size: int) -> Array:
    """The same ``x`` for each example."""
    return shape.broadcast_to(x, shape=(size, *x.shape))


def _reshaped(x: Any, sizes: tuple[int, ...]) -> Any:
    return x if x.shape == sizes else shape.reshape(x, shape=sizes)


def _padded(x: Array, ndim: int) -> Array:
    """A batch whose examples have ``ndim`` axes, so that broadcasting leaves the batch first."""
    if x.ndim == ndim + 1:
        return x
    sizes = (1,) * ndim + x.shape[1:]
    return _reshaped(x, (len(x), *sizes[len(sizes) - ndim :]))


def _elementwise(step: Step, args: list[Any], batched: Flags, size: int) -> Array:
    ndim = len(step.out.shape)
    args = [_padded(x, ndim) if has else x for x, has in zip(args, batched, strict=True)]
    return step.op(*args, **step.params)


def _shifted(step: Step, args: list[Any], batched: Flags, size: int) -> Array:
    """An op that names axes or a shape names them one further on."""
    if step.op is shape.broadcast_to:
        args = [_padded(args[0], len(step.out.shape))]
    args = [x if has else stretched(x, size) for x, has in zip(args, batched, strict=True)]
    params = dict(step.params)
    if "axis" in params:
        axis = params["axis"]
        params["axis"] = tuple(i + 1 for i in axis) if isinstance(axis, tuple) else axis + 1
    if "axes" in params:
        params["axes"] = (0, *[i + 1 for i in params["axes"]])
    if "shape" in params:
        params["shape"] = (size, *params["shape"])
    return step.op(*args, **params)


def _stacked(step: Step, args: list[Any], batched: Flags, size: int) -> Array:
    """The batch is one more leading axis. Two cases that BLAS would do slowly are rewritten."""
    op = step.op
    *cores, out = cores_of(op.signature, len(args))
    shared = zip(step.args[1:], cores[1:], batched[1:], strict=True)
    if op in (linalg.matmul, linalg.linear) and all(
        not has and len(arg.shape) == core for arg, core, has in shared
    ):  # many rows against one matrix are one product
        *rows, columns = args[0].shape
        product = op(_reshaped(args[0], (math.prod(rows), columns)), *args[1:])
        return _reshaped(product, (size, *step.out.shape))
    leading = len(step.out.shape) - out
    args = [
        _padded(x, leading + core) if has else x
        for x, core, has in zip(args, cores, batched, strict=True)
    ]
    on_tensors = not isinstance(args[0], np.ndarray)  # compiled code fuses a plain product
    outer_product = op is linalg.matmul and args[0].shape[-1] == 1 and on_tensors
    return (elementwise.mul if outer_product else op)(*args, **step.params)


def _indexed(step: Step, args: list[Any], batched: Flags, size: int) -> Array:
    op, index = step.op, step.params["index"]
    count = len(args) - index.count(ARRAY)
    data = [x if has else stretched(x, size) for x, has in zip(args[:count], batched, strict=False)]
    params = dict(step.params)
    if op is indexing.scatter:
        params["shape"] = (size, *params["shape"])
    whole = step.args[0].shape if op is indexing.getitem else step.out.shape
    ndim, start, length = _selection(index, step.args[count:], len(whole))

    # NumPy gives the axes that the arrays select as one block, at ``start``. Here the batch
    # becomes the first axis of that block: an array over the examples goes before the others.
    arrays = [
        _padded(x, length) if has else x
        for x, has in zip(args[count:], batched[count:], strict=True)
    ]
    if op is indexing.getitem and not batched[0]:
        return moved(op(args[0], *arrays, index=index), start, 0)
    if arrays:
        arrays.insert(0, np.arange(size).reshape((size,) + (1,) * length))
    params["index"] = (ARRAY if arrays else slice(None), *index)
    if op is indexing.getitem:
        return moved(op(*data, *arrays, **params), 1, 1 + start, length)
    data[-1] = moved(_padded(data[-1], ndim), 1 + start, 1, length)
    return op(*data, *arrays, **params)


def _selection(index: Index, arrays: Sequence[Value], ndim: int) -> tuple[int, int, int]:
    """How many axes ``index`` gives, and the start and length of its arrays' block among them."""
    integers = sum(type(part) is int for part in index)
    used = integers + sum(len(a.shape) if a.dtype == bool else 1 for a in arrays)
    length = max((1 if a.dtype == bool else len(a.shape) for a in arrays), default=0)
    spanned = ndim - used - sum(isinstance(part, slice) for part in index)
    places = [i for i, part in enumerate(index) if part == ARRAY or type(part) is int]
    together = arrays and places[-1] - places[0] == len(places) - 1
    start = sum(spanned if part is ... else 1 for part in index[: places[0]]) if together else 0
    return ndim - used + index.count(None) + length, start, length


def _looped(step: Step, args: list[Any], batched: Flags, size: int) -> Array:
    """Nothing is known of a user's primitive, so it runs on one example at a time."""
    if not size:
        return np.zeros((0, *step.out.shape), step.out.dtype)
    examples = [x if has else [x] * size for x, has in zip(args, batched, strict=True)]
    return np.stack([step.op(*xs, **step.params) for xs in zip(*examples, strict=True)])


RULES: dict[str, Callable[[Step, list[Any], Flags, int], Array]] = {
    "elementwise": _elementwise,
    "random": _elementwise,  # each example has a counter of its own
    "reduction": _shifted,
    "along": _shifted,
    "shape": _shifted,
    "stacked": _stacked,
    "index": _indexed,
    "custom": _looped,
}
