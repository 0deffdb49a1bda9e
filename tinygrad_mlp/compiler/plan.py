"""From groups of nodes to tasks: kernels with their memory.

Each group chooses the axis that its vectors run along, by a rough count of cycles, and lays its
results out to suit. So a batch of narrow rows ends up stored column by column.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.compiler.fuse import Group, elementwise_args
from tinygrad_mlp.compiler.graph import Node, Shape, View, c_strides, long_axes
from tinygrad_mlp.compiler.lower import Call
from tinygrad_mlp.compiler.native.body import Instr, cycles, restrided
from tinygrad_mlp.compiler.native.jit import Target
from tinygrad_mlp.compiler.native.loops import LoopKernel
from tinygrad_mlp.compiler.native.products import ProductKernel, best_tiling
from tinygrad_mlp.compiler.native.transpose import TransposeKernel

CYCLES_PER_PART = 6000  # with less work than this, handing it to a thread costs more than it saves
CACHE_BYTES = 512 * 1024  # what may be counted on to stay in a core's own cache


@dataclass(eq=False)
class Buffer:
    """A stretch of memory."""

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

    work: LoopKernel | ProductKernel | TransposeKernel | Call | None
    arrays: list[Access]
    #: The positions in ``arrays`` that are written to.
    writes: list[int]
    shape: Shape
    ops: list[str]
    #: The positions that are read at just the element being written, and before it is.
    aligned: list[int] = field(default_factory=list)


def ordered_strides(shape: Shape, order: Sequence[int]) -> Shape:
    """The strides of an array whose axes lie in memory in ``order``, slowest first."""
    strides = dict(zip(order, c_strides(tuple(shape[axis] for axis in order)), strict=True))
    return tuple(strides.get(axis, 0) for axis in range(len(shape)))


class Planner:
    """Turns groups into ``tasks``. ``homes`` says where each stored node is."""

    def __init__(self, target: Target, threads: int) -> None:
        self.target, self.threads = target, threads
        self.tasks: list[Task] = []
        self.homes: dict[Node, Access] = {}
        self._turned: dict[tuple[Access, Shape, int], Access] = {}

    def home(self, node: Node) -> Access:
        """Where a node is stored. Unless its kernel said otherwise, that is in C order."""
        if node not in self.homes:
            self.homes[node] = _allocate(node.shape, range(len(node.shape)), node.dtype)
            self.homes[node].buffer.data = node.data if node.kind == "constant" else None
        return self.homes[node]

    def access(self, view: View) -> Access:
        """Where a view's elements are."""
        home = self.home(view.node)
        start = home.start + sum(map(math.prod, zip(view.starts, home.strides, strict=True)))
        strides = tuple([home.strides[axis[0]] * axis[1] if axis else 0 for axis in view.axes])
        return home._replace(start=start, strides=strides)

    def add(self, group: Group, stored: set[Node]) -> None:
        """Plan the next group. ``stored`` holds the nodes that are needed outside their group."""
        node = group.anchor
        if node.kind in ("alias", "put"):
            self.homes[node] = self.home(node.args[0].node)._replace(strides=c_strides(node.shape))
        if node.kind in ("check", "call"):
            arrays = [self.access(arg) for arg in node.args]
            result = [self.access(View.of(node, node.data.step.out.shape))] if node.data else []
            writes = [len(arrays)] * len(result)
            self.tasks.append(Task(node.data, arrays + result, writes, node.shape, [node.op]))
        elif node.kind not in ("alias", "blank"):
            _Draft(self, group, stored).finish()

    def lanes(self, dtype: np.dtype) -> int:
        """How many elements fill a vector register."""
        return self.target.vector_bytes // max(dtype.itemsize, 4)

    def parts(self, work: float, pieces: int) -> int:
        """Among how many threads to share ``work`` cycles that come in ``pieces``."""
        return max(1, min(self.threads, pieces, int(work // CYCLES_PER_PART)))

    def turning_cost(self, shape: Shape, array: Access, axis: int) -> tuple[float, bool]:
        """The cycles lost if ``array`` is not contiguous along ``axis``, and whether it is
        better transposed as a whole than picked element by element."""
        if array.strides[axis] in (0, 1):
            return 0, False
        picking = 2.5 * math.prod(shape)
        if 1 not in array.strides or array.dtype.itemsize < 4:
            return picking, False
        lanes, axes = self.lanes(array.dtype), (axis, array.strides.index(1))
        sizes = [
            -(-n // lanes) if i in axes else n for i, n in enumerate(shape) if array.strides[i]
        ]
        ragged = any(shape[i] < lanes for i in axes)
        transposing = 20 + math.prod(sizes) * lanes * (7 if ragged else 4)
        return min(picking, transposing), transposing < picking

    def turned(self, shape: Shape, array: Access, axis: int) -> Access:
        """A copy of ``array`` that is contiguous along ``axis``."""
        key = array, shape, axis
        if key not in self._turned:
            others = [i for i in range(len(shape)) if array.strides[i] and i != axis]
            copy = self._turned[key] = _allocate(shape, [*others, axis], array.dtype)
            self.copy(shape, array, copy)
        return self._turned[key]

    def copy(self, shape: Shape, source: Access, destination: Access) -> None:
        """Add a task that copies an array."""
        axes = [i for i in long_axes(shape) if destination.strides[i]]
        axes.sort(key=lambda i: -destination.strides[i])
        transposing = axes and self.turning_cost(shape, source, axes[-1])[1]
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
        elif any(reduced) and len(body) < 8 and shape[-1] % (2 * lanes) == 0:
            lanes *= 2  # two running totals hide the wait for each addition
        steps = [*shape[:-1], -(-shape[-1] // lanes)]
        work = math.prod(steps) * (1 + cycles(body) * max(1, lanes // native))
        kept = [axis for axis in range(len(shape)) if not reduced[axis]]
        if reduced[-1]:
            work += math.prod(shape[axis] for axis in kept) * 2 * lanes.bit_length()
        split = _axis_to_split(shape, kept)
        parts = self.parts(work, steps[split]) if kept and not ordered else 1
        return work, LoopKernel(shape, reduced, body, lanes, parts, split)


def _allocate(shape: Shape, order: Sequence[int], dtype: np.dtype) -> Access:
    size = math.prod(shape[axis] for axis in order)
    return Access(Buffer(size * dtype.itemsize), 0, ordered_strides(shape, order), dtype)


def _axis_to_split(shape: Shape, axes: Sequence[int]) -> int:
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


class _Draft:
    """The body of one group, before its order of axes is chosen."""

    def __init__(self, planner: Planner, group: Group, stored: set[Node]) -> None:
        self.planner, self.group, self.shape = planner, group, group.shape
        self.anchor = group.anchor
        self.reduced = self.anchor.data if self.anchor.kind == "reduce" else ()
        self.body: list[Instr] = []
        self.arrays: list[Access] = []
        self.lines: dict[Node | View, int] = {}
        for node in group.nodes:
            args = tuple([self.operand(arg) for arg in elementwise_args(node)])
            if node.kind == "put" or node.op == "take":
                start, strides = node.data
                array = planner.home(node.args[0].node)._replace(start=start, strides=strides)
                self.lines[node] = self.memory(
                    "load" if node.op == "take" else node.op, array, args
                )
            elif node.kind == "reduce":
                self.lines[node] = args[0]
            else:
                self.lines[node] = self.line(
                    Instr(node.kind if node.kind == "product" else node.op, node.dtype, args)
                )
        self.results = [node for node in group.nodes if node in stored and node.kind != "put"]

    def line(self, instr: Instr) -> int:
        self.body.append(instr)
        return len(self.body) - 1

    def memory(self, op: str, array: Access, args: tuple[int, ...] = (), data: Any = None) -> int:
        self.arrays.append(array)
        return self.line(Instr(op, array.dtype, args, len(self.arrays) - 1, array.strides, data))

    def operand(self, view: View) -> int:
        if view.node in self.lines:
            return self.lines[view.node]
        if view not in self.lines:
            array = self.planner.access(view)
            if view.literal is not None:
                line = self.line(Instr("literal", view.dtype, data=view.literal.tobytes()))
            elif view.node.kind == "iota":
                line = self.line(Instr("iota", view.dtype, strides=array.strides, data=array.start))
            else:
                line = self.memory("load", array)
            self.lines[view] = line
        return self.lines[view]

    def result_axes(self, node: Node, order: Sequence[int]) -> list[int]:
        """The loop's axes that ``node`` has, in the order in which it should be stored."""
        axes = sorted(order) if node.pinned else order
        return [axis for axis in axes if node.kind != "reduce" or axis not in self.reduced]

    def with_results(self, order: Sequence[int]) -> tuple[list[Instr], list[Access]]:
        """The body and its arrays, once the results are laid out to suit ``order``."""
        body, arrays = list(self.body), list(self.arrays)
        for node in self.results:
            arrays.append(_allocate(self.shape, self.result_axes(node, order), node.dtype))
            op, data = ("reduce", node.op) if node.kind == "reduce" else ("store", None)
            body.append(
                Instr(
                    op, node.dtype, (self.lines[node],), len(arrays) - 1, arrays[-1].strides, data
                )
            )
        return body, arrays

    def misfit(self, order: Sequence[int]) -> float:
        """The cycles lost on arrays that do not lie along ``order``."""
        body, arrays = self.with_results(order)
        lost = (
            sum(self.planner.turning_cost(self.shape, array, order[-1])[0] for array in arrays)
            if order
            else 0
        )
        for instr in body:
            if instr.pointer >= 0 and len(instr.args) > (instr.op != "load"):  # at computed offsets
                steady = body[instr.args[-1]].strides or (1,) * len(order)
                lost += 2.5 * math.prod(self.shape) * bool(order and steady[order[-1]])
        return lost

    def settle(self, order: Sequence[int]) -> tuple[list[Instr], list[Access], list[Any]]:
        """Commit to ``order``. Also return the copies that must follow the kernel."""
        planner, shape = self.planner, self.shape
        body, arrays = self.with_results(order)
        for node, array in zip(self.results, arrays[len(self.arrays) :], strict=True):
            axes = sorted(self.result_axes(node, order))
            planner.homes[node] = array._replace(strides=tuple(array.strides[i] for i in axes))
        copies = []
        for line, instr in enumerate(body):
            plain_load = instr.op == "load" and not instr.args
            if not order or not (plain_load or (instr.op == "store" and line >= len(self.body))):
                continue
            array = arrays[instr.pointer]
            if planner.turning_cost(shape, array, order[-1])[1]:
                if plain_load:
                    arrays[instr.pointer] = planner.turned(shape, array, order[-1])
                else:
                    arrays[instr.pointer] = _allocate(shape, order, array.dtype)
                    copies.append((shape, arrays[instr.pointer], array))
                body[line] = instr._replace(strides=arrays[instr.pointer].strides)
        return body, arrays, copies

    def finish(self) -> None:
        kernel, arrays, copies = self.product() if self.anchor.kind == "product" else self.loop()
        memory = [instr for instr in kernel.body if instr.pointer >= 0]
        writes = [instr.pointer for instr in memory if instr.op != "load"]
        aligned = [instr.pointer for instr in memory if instr.op == "load" and not instr.args]
        ops = [node.op for node in self.group.nodes]
        self.planner.tasks.append(Task(kernel, arrays, writes, self.shape, ops, aligned))
        for copy in copies:
            self.planner.copy(*copy)

    def loop(self) -> tuple[Any, list[Access], list[Any]]:
        # With computed offsets a put may revisit an element, so its order is that of NumPy.
        ordered = self.anchor.kind == "put" and len(self.anchor.args) > 2
        axes = list(range(len(self.shape)))

        def planned(order: list[int], body: list[Instr]) -> tuple[float, LoopKernel]:
            body = list(restrided(body, lambda strides: [strides[i] for i in order]))
            shape = tuple(self.shape[i] for i in order)
            return self.planner.loop(shape, [i in self.reduced for i in order], body, ordered)

        def cost(order: list[int]) -> float:
            return planned(order, self.with_results(order)[0])[0] + self.misfit(order)

        orders = [[*axes[:i], *axes[i + 1 :], i] for i in reversed(axes)]
        order = axes if ordered or len(axes) < 2 else min(orders, key=cost)
        body, arrays, copies = self.settle(order)
        return planned(order, body)[1], arrays, copies

    def product(self) -> tuple[Any, list[Access], list[Any]]:
        planner, dtype = self.planner, self.anchor.dtype
        lanes = planner.lanes(dtype)
        a, b = self.anchor.args
        stack, last = list(range(len(a.shape) - 2)), len(a.shape) - 1
        shape, depth = (*a.shape[:-1], b.shape[-1]), a.shape[-1]
        repeats = math.prod(shape[:-2])
        place = {axis: i for i, axis in enumerate(long_axes(shape))}

        options = []
        for axes in ([*stack, last - 1, last], [*stack, last, last - 1]):  # AB, or (BᵀAᵀ)ᵀ
            left, right = (a, b) if axes[-1] == last else (b.pick(axes), a.pick(axes))
            m, n = shape[axes[-2]], shape[axes[-1]]
            order = [place[axis] for axis in axes if axis in place]
            finishing = repeats * m * -(-n // lanes) * (1 + cycles(self.body)) + self.misfit(order)
            for inner in (False, True):
                tiling = best_tiling(m, n, depth, inner, lanes, planner.target.registers)
                along = (
                    [(left, last), (right, last - 1)] if inner else [(left, None), (right, last)]
                )
                turning = sum(self.operand_cost(view, axis) for view, axis in along)
                options.append(
                    (repeats * tiling.cycles + finishing + turning, axes, order, tiling, along)
                )
        work, axes, order, tiling, along = min(options, key=lambda option: option[0])

        operands = [self.contiguous(view, axis) for view, axis in along]
        body, arrays, copies = self.settle(order)
        shape = tuple(shape[axis] for axis in axes)
        body = restrided(
            body, lambda strides: [strides[place[i]] if i in place else 0 for i in axes]
        )
        split = _axis_to_split(shape, long_axes(shape))
        unit = {last - 1: tiling.rows, last: max(tiling.columns, lanes)}.get(split, 1)
        parts = planner.parts(work, shape[split] // unit)
        row_bytes = operands[1].strides[-2] * dtype.itemsize
        pack = (
            not tiling.inner and row_bytes >= 512 and depth >= 32 and shape[-2] >= 6 * tiling.rows
        )
        if pack:
            width = -(-tiling.columns // lanes) * lanes
            operands.append(_allocate((parts, depth, width), range(3), dtype))
        prefetch = sum(array.buffer.nbytes for array in arrays) > 4 * CACHE_BYTES * parts
        strides = [operand.strides for operand in operands[:2]]
        kernel = ProductKernel(
            shape, depth, strides[0], strides[1], dtype, tiling, body, pack, prefetch, parts, split
        )
        return kernel, arrays + operands, copies

    def operand_cost(self, view: View, axis: int | None) -> float:
        array = self.planner.access(view)
        if axis is None or array.strides[axis] == 1 or view.shape[axis] == 1:
            return 0
        return self.planner.turning_cost(view.shape, array, axis)[0] or math.prod(view.shape)

    def contiguous(self, view: View, axis: int | None) -> Access:
        array = self.planner.access(view)
        return (
            self.planner.turned(view.shape, array, axis)
            if axis is not None and self.operand_cost(view, axis)
            else array
        )
