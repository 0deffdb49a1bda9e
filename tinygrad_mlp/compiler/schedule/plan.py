"""The schedule: a list of kernels with their buffers, and the cost model that shapes them."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.compiler.codegen.body import Instr, cycles, has_long_waits, restrided
from tinygrad_mlp.compiler.codegen.jit import Target
from tinygrad_mlp.compiler.codegen.loops import LoopKernel
from tinygrad_mlp.compiler.codegen.products import ProductKernel
from tinygrad_mlp.compiler.codegen.repeat import RepeatKernel
from tinygrad_mlp.compiler.codegen.transpose import TransposeKernel
from tinygrad_mlp.compiler.ir.graph import IRNode, IRView, Shape, c_strides, long_axes
from tinygrad_mlp.compiler.ir.lower import NumpyCall

CYCLES_PER_PART = 2500  # with less work than this, handing it to a thread costs more than it saves
PICKING = 2.5  # cycles for an element that is read or written on its own


@dataclass(eq=False)
class Buffer:
    """A block of memory."""

    nbytes: int
    #: The contents, if they are constant.
    data: np.ndarray | None = None


class Access(NamedTuple):
    """An array within a buffer. The start and strides count elements."""

    buffer: Buffer
    start: int
    strides: Shape
    dtype: np.dtype


@dataclass(eq=False)
class Task:
    """One step of a program: a kernel, a NumPy call or (with no ``work``) a check."""

    work: LoopKernel | ProductKernel | TransposeKernel | RepeatKernel | NumpyCall | None
    arrays: list[Access]
    #: The positions in ``arrays`` that are written to.
    writes: list[int]
    shape: Shape
    ops: list[str]
    #: The positions that are read at just the element being written, and before it is.
    aligned: list[int] = field(default_factory=list)


class Recipe(NamedTuple):
    """The tasks of one kernel, on buffers that stand for any others."""

    #: The stand-ins for the arrays that it is given. Its other buffers are new each time.
    given: list[Buffer]
    tasks: list[Task]
    #: How many of the first tasks only copy what is given, which other kernels may have done.
    preparing: int
    #: Where its results are.
    homes: list[Access]


class Planner:
    """Collects ``tasks``. ``homes`` says where each stored node is."""

    def __init__(self, target: Target, threads: int) -> None:
        self.target, self.threads = target, threads
        self.tasks: list[Task] = []
        self.homes: dict[IRNode, Access] = {}
        self.recipes: dict[Any, Recipe] = {}
        self._copies: dict[Any, Buffer] = {}

    def follow(self, recipe: Recipe, arrays: list[Access]) -> list[Access]:
        """Add the tasks of a recipe, given its arrays. Return where the results are."""
        real = {stand_in: array[:2] for stand_in, array in zip(recipe.given, arrays, strict=True)}

        def actual(array: Access) -> Access:
            if (place := real.get(array.buffer)) is None:
                place = real[array.buffer] = Buffer(array.buffer.nbytes), 0
            return Access(*place, array.strides, array.dtype)

        for index, task in enumerate(recipe.tasks):
            used = list(map(actual, task.arrays))
            if index < recipe.preparing:
                source, (copy, *_) = used
                earlier = self._copies.setdefault((source[:2], task.work), copy)
                if earlier is not copy:
                    real[task.arrays[1].buffer] = earlier, 0
                    continue
            self.tasks.append(
                Task(task.work, used, task.writes, task.shape, task.ops, task.aligned)
            )
        return list(map(actual, recipe.homes))

    def home(self, node: IRNode) -> Access:
        """Where a node is stored. Unless its kernel said otherwise, that is in C order."""
        if node not in self.homes:
            self.homes[node] = allocate(node.shape, range(len(node.shape)), node.dtype)
            self.homes[node].buffer.data = node.data if node.kind == "constant" else None
        return self.homes[node]

    def access(self, view: IRView) -> Access:
        """Where a view's elements are."""
        buffer, start, strides, dtype = self.homes.get(view.node) or self.home(view.node)
        start += sum(map(operator.mul, view.starts, strides))
        steps = tuple([strides[axis[0]] * axis[1] if axis else 0 for axis in view.axes])
        return Access(buffer, start, steps, dtype)

    def share_home(self, node: IRNode, other: IRNode) -> None:
        """Put ``node`` in the C-ordered memory of ``other``."""
        self.homes[node] = self.home(other)._replace(strides=c_strides(node.shape))

    def lanes(self, dtype: np.dtype) -> int:
        """How many elements fill a vector register."""
        return self.target.vector_bytes // max(dtype.itemsize, 4)

    def parts(self, work: float, pieces: int) -> int:
        """Among how many threads to share ``work`` cycles that come in ``pieces``."""
        return max(1, min(self.threads, pieces, int(work // CYCLES_PER_PART)))

    def transpose_cost(self, shape: Shape, array: Access, axis: int) -> tuple[float, bool]:
        """The cycles lost if ``array`` is not contiguous along ``axis``, and whether it is
        better transposed as a whole than picked element by element."""
        if array.strides[axis] in (0, 1):
            return 0, False
        picking = PICKING * math.prod(shape)
        if 1 not in array.strides or array.dtype.itemsize < 4:
            return picking, False
        lanes, axes = self.lanes(array.dtype), (axis, array.strides.index(1))
        sizes = [
            -(-n // lanes) if i in axes else n for i, n in enumerate(shape) if array.strides[i]
        ]
        ragged = any(shape[i] < lanes for i in axes)
        transposing = 20 + math.prod(sizes) * lanes * (7 if ragged else 4)
        return min(picking, transposing), transposing < picking

    def transposed(self, shape: Shape, array: Access, axis: int) -> Access:
        """A copy of ``array`` that is contiguous along ``axis``."""
        others = [i for i in range(len(shape)) if array.strides[i] and i != axis]
        copy = allocate(shape, [*others, axis], array.dtype)
        self.copy(shape, array, copy)
        return copy

    def copy(self, shape: Shape, source: Access, destination: Access) -> None:
        """Add a task that copies an array."""
        axes = [i for i in long_axes(shape) if destination.strides[i]]
        axes.sort(key=lambda i: -destination.strides[i])
        transposing = axes and self.transpose_cost(shape, source, axes[-1])[1]
        if transposing:
            axes.append(axes.pop(axes.index(source.strides.index(1))))
        sizes, reads, writes = (
            tuple(values[i] for i in axes)
            for values in (shape, source.strides, destination.strides)
        )
        kernel: Any
        if transposing:
            parts = self.parts(math.prod(sizes) / 3, max(sizes) // 16)
            kernel = TransposeKernel(sizes, reads, writes, source.dtype.itemsize, parts)
        else:
            body = (
                Instr("load", source.dtype, (), 0, reads),
                Instr("store", source.dtype, (0,), 1, writes),
            )
            kernel = self.loop(sizes, (False,) * len(sizes), body)[1]
        name = "transpose" if transposing else "copy"
        self.tasks.append(Task(kernel, [source, destination], [1], sizes, [name]))

    def loop(
        self, shape: Shape, reduced: Sequence[bool], body: Sequence[Instr], ordered: bool = False
    ) -> tuple[float, LoopKernel]:
        """The kernel for a loop nest, and its cycles. An ``ordered`` one may revisit elements."""
        # Neighbouring axes that every array steps through evenly become one.
        all_strides = [instr.strides for instr in body if instr.strides is not None]
        runs: list[tuple[int, int]] = []  # the size and the last axis of each
        for axis, n in enumerate(shape):
            even = all(strides[axis - 1] == strides[axis] * n for strides in all_strides)
            joins = axis and even and reduced[axis] == reduced[axis - 1]
            runs.append((runs.pop()[0] * n if joins else n, axis))
        shape = tuple(n for n, _ in runs) or (1,)
        reduced = tuple(reduced[axis] for _, axis in runs) or (False,)
        body = restrided(body, lambda strides: [strides[axis] for _, axis in runs] or [0])

        floats = [instr.dtype for instr in body if instr.dtype.kind == "f"]
        native = min(map(self.lanes, floats or [instr.dtype for instr in body]))
        lanes = min(native, 1 << (shape[-1] - 1).bit_length())
        if ordered and not _distinct_lanes(body):
            lanes = 1
        elif (any(reduced) and len(body) < 8) or has_long_waits(body):
            is_even = shape[-1] % (2 * lanes) == 0 or shape[-1] > 8 * lanes
            lanes *= 1 + is_even  # each vector hides the other's waits
        steps = [*shape[:-1], -(-shape[-1] // lanes)]
        work = math.prod(steps) * (1 + cycles(body) * max(1, lanes // native))
        kept = [axis for axis in range(len(shape)) if not reduced[axis]]
        if reduced[-1]:
            work += math.prod(shape[axis] for axis in kept) * 2 * lanes.bit_length()
        split = axis_to_split(shape, kept)
        parts = self.parts(work, steps[split]) if kept and not ordered else 1
        return work, LoopKernel(shape, reduced, body, lanes, parts, split)


def allocate(shape: Shape, order: Sequence[int], dtype: np.dtype) -> Access:
    """A new array whose axes lie in ``order``, slowest first. It repeats along any others."""
    sizes = tuple(shape[axis] for axis in order)
    steps = dict(zip(order, c_strides(sizes), strict=True))
    strides = tuple(steps.get(axis, 0) for axis in range(len(shape)))
    return Access(Buffer(math.prod(sizes) * dtype.itemsize), 0, strides, dtype)


def axis_to_split(shape: Shape, axes: Sequence[int]) -> int:
    """The outermost, unless another is far longer. Being consistent keeps data with its core."""
    longest = max(axes, key=shape.__getitem__, default=0)
    return (
        longest
        if not axes or shape[longest] > 8 * shape[axes[0]] or shape[axes[0]] < 4
        else axes[0]
    )


def _distinct_lanes(body: Sequence[Instr]) -> bool:
    """Whether the lanes of a write at computed offsets are sure to go to different places."""
    write = body[-1]
    offsets = body[write.args[-1]]
    fixed = offsets.op == "load" and not offsets.args and (offsets.strides or (0,))[-1] == 0
    return fixed and (write.strides or (0,))[-1] == 1
