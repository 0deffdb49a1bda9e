"""Choosing the kernel for one fused group of nodes.

Each group chooses the axis that its vectors run along, by a rough count of cycles, and lays its
results out to suit. So a batch of narrow rows ends up stored column by column.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.compiler.codegen.body import Body, Instr, cycles, restrided
from tinygrad_mlp.compiler.codegen.loops import LoopKernel
from tinygrad_mlp.compiler.codegen.products import ProductKernel, Runs, Tiling, best_tiling
from tinygrad_mlp.compiler.ir.graph import IRNode, IRView, Shape, long_axes
from tinygrad_mlp.compiler.ir.reshapes import ungrouped
from tinygrad_mlp.compiler.schedule.fuse import Group, elementwise_args
from tinygrad_mlp.compiler.schedule.plan import (
    PICKING,
    Access,
    Buffer,
    Planner,
    Recipe,
    Task,
    allocate,
    axis_to_split,
)

CACHE_BYTES = 2**19  # what may be counted on to stay in a core's own cache
_LONGEST_ROW = 2048  # bytes of a product's result that its body gets at a time


def plan_group(planner: Planner, group: Group, stored: set[IRNode]) -> None:
    """Add the tasks of a group. ``stored`` holds the nodes that other groups need."""
    node = group.anchor
    if node.kind in ("alias", "put", "result"):
        planner.share_home(node, node.args[0].node)
    if node.kind in ("check", "call"):
        arrays = [planner.access(arg) for arg in node.args]
        result = [planner.access(IRView.of(node, node.data.step.out.shape))] if node.data else []
        writes = [len(arrays)] * len(result)
        planner.tasks.append(Task(node.data, arrays + result, writes, node.shape, [node.op]))
    elif node.kind not in ("alias", "blank", "result"):
        reader = _Reader(planner, group, stored)
        if (recipe := planner.recipes.get(reader.job)) is None:
            kind = _ProductPlanner if node.kind == "product" else _KernelPlanner
            scratch = Planner(planner.target, planner.threads)
            recipe = planner.recipes[reader.job] = kind(scratch, reader.job).recipe()
        homes = planner.follow(recipe, reader.arrays)
        planner.homes.update(zip(reader.results, homes, strict=True))


class _Result(NamedTuple):
    """A line of a body that has to be stored."""

    line: int
    #: The op that reduces it, if any.
    reduction: str | None
    pinned: bool
    #: Which of the job's arrays it goes to, if a loop has said.
    pointer: int | None


class _Job(NamedTuple):
    """All that the choice of a kernel depends on. It names no memory, so it recurs in a loop."""

    shape: Shape
    reduced: tuple[int, ...]
    body: Body
    results: tuple[_Result, ...]
    #: The strides and dtype of each array. Those of a product's factors come last.
    arrays: tuple[tuple[Shape, np.dtype], ...]
    #: For each axis of those factors, the sizes of the array's axes that it runs over.
    factors: tuple[tuple[Shape, ...], ...]
    #: With computed offsets a put may revisit an element, so its order is that of NumPy.
    ordered: bool
    ops: tuple[str, ...]


class _Reader:
    """Writes the loop body of a group, and collects the arrays that it uses."""

    def __init__(self, planner: Planner, group: Group, stored: set[IRNode]) -> None:
        self.planner, anchor = planner, group.anchor
        self.body: list[Instr] = []
        self.arrays: list[Access] = []
        self.lines: dict[IRNode | IRView, int] = {}
        for node in group.nodes:
            self.lines[node] = self.compute(node, tuple(map(self.operand, elementwise_args(node))))
        self.results = [node for node in group.nodes if node in stored and node.kind != "put"]
        results = tuple(map(self.result, self.results))
        factors = anchor.args if anchor.kind == "product" else ()
        self.arrays += map(planner.access, factors)
        self.job = _Job(
            group.shape,
            anchor.data if anchor.kind == "reduce" else (),
            tuple(self.body),
            results,
            tuple([array[2:] for array in self.arrays]),
            (anchor.data or tuple(map(ungrouped, factors))) if factors else (),
            anchor.kind == "put" and len(anchor.args) > 2,
            tuple([_REDUCTIONS[n.op] if n.kind == "reduce" else n.op for n in group.nodes]),
        )

    def line(self, instr: Instr) -> int:
        self.body.append(instr)
        return len(self.body) - 1

    def memory(self, op: str, array: Access, args: tuple[int, ...] = ()) -> int:
        self.arrays.append(array)
        return self.line(Instr(op, array.dtype, args, len(self.arrays) - 1, array.strides))

    def compute(self, node: IRNode, args: tuple[int, ...]) -> int:
        if node.kind == "put" or node.op == "take":
            start, strides = node.data
            array = Access(self.planner.home(node.args[0].node).buffer, start, strides, node.dtype)
            return self.memory("load" if node.op == "take" else node.op, array, args)
        if node.kind == "reduce" or node.op == "copy":
            return args[0]
        return self.line(Instr("product" if node.kind == "product" else node.op, node.dtype, args))

    def operand(self, view: IRView) -> int:
        if view.node in self.lines:
            return self.lines[view.node]
        if (line := self.lines.get(view)) is None:
            if view.literal is not None:
                line = self.line(Instr("literal", view.dtype, data=view.literal.tobytes()))
            elif view.node.kind == "iota":
                _, start, strides, dtype = self.planner.access(view)
                line = self.line(Instr("iota", dtype, strides=strides, data=start))
            else:
                line = self.memory("load", self.planner.access(view))
            self.lines[view] = line
        return line

    def result(self, node: IRNode) -> _Result:
        pointer = None
        if node in self.planner.homes:
            pointer = len(self.arrays)
            self.arrays.append(self.planner.homes[node])
        reduction = node.op if node.kind == "reduce" else None
        return _Result(self.lines[node], reduction, node.pinned, pointer)


class _KernelPlanner:
    """Chooses the order of a job's axes. It plans on stand-ins for the arrays."""

    def __init__(self, planner: Planner, job: _Job) -> None:
        self.planner, self.job, self.shape, self.reduced = planner, job, job.shape, job.reduced
        self.given = [Access(Buffer(0), 0, *array) for array in job.arrays]
        self.body = list(job.body)
        self.arrays = self.given[: sum(instr.pointer >= 0 for instr in job.body)]
        #: The results that have to be transposed afterwards: from where, to where.
        self.copies: list[tuple[Access, Access]] = []
        self.homes: list[Access] = []

    def result_axes(self, result: _Result, order: Sequence[int]) -> list[int]:
        """The loop's axes that ``result`` has, in the order in which it should be stored."""
        axes = sorted(order) if result.pinned else order
        return [axis for axis in axes if not result.reduction or axis not in self.reduced]

    def with_results(self, order: Sequence[int]) -> tuple[list[Instr], list[Access]]:
        """The body and its arrays, once the results are laid out to suit ``order``."""
        body, arrays = list(self.body), list(self.arrays)
        for result in self.job.results:
            line, reduction, _, pointer = result
            op, dtype = "reduce" if reduction else "store", body[line].dtype
            array = allocate(self.shape, self.result_axes(result, order), dtype)
            array = array if pointer is None else self.given[pointer]
            body.append(Instr(op, dtype, (line,), len(arrays), array.strides, reduction))
            arrays.append(array)
        return body, arrays

    def layout_cost(self, order: Sequence[int]) -> float:
        """The cycles lost on arrays that do not lie along ``order``."""
        if not order:
            return 0
        body, arrays = self.with_results(order)
        lost = sum(self.planner.transpose_cost(self.shape, array, order[-1])[0] for array in arrays)
        for instr in body:
            if instr.op == "load" and instr.args:  # at computed offsets, which may vary by lane
                strides = body[instr.args[0]].strides
                lost += PICKING * math.prod(self.shape) * bool(not strides or strides[order[-1]])
        return lost

    def commit(self, order: Sequence[int]) -> None:
        """Commit to ``order``, transposing the arrays that are worth it."""
        planner, shape, first_store = self.planner, self.shape, len(self.body)
        self.body, self.arrays = self.with_results(order)
        for result, store in zip(self.job.results, self.body[first_store:], strict=True):
            array, axes = self.arrays[store.pointer], sorted(self.result_axes(result, order))
            self.homes.append(array._replace(strides=tuple(array.strides[i] for i in axes)))
        for line, instr in enumerate(self.body if order else ()):
            reads = instr.op == "load" and not instr.args
            if not (reads or (instr.op == "store" and line >= first_store)):
                continue
            array = self.arrays[instr.pointer]
            if planner.transpose_cost(shape, array, order[-1])[1]:
                if reads:
                    other = planner.transposed(shape, array, order[-1])
                else:
                    other = allocate(shape, order, array.dtype)
                    self.copies.append((other, array))
                self.arrays[instr.pointer] = other
                self.body[line] = instr._replace(strides=other.strides)

    def recipe(self) -> Recipe:
        kernel = self.kernel()
        memory = [instr for instr in kernel.body if instr.pointer >= 0]
        writes = [instr.pointer for instr in memory if instr.op != "load"]
        aligned = [instr.pointer for instr in memory if instr.op == "load" and not instr.args]
        ops = list(self.job.ops)
        self.planner.tasks.append(Task(kernel, self.arrays, writes, self.shape, ops, aligned))
        preparing = len(self.planner.tasks) - 1
        for source, destination in self.copies:
            self.planner.copy(self.shape, source, destination)
        return Recipe(
            [array.buffer for array in self.given], self.planner.tasks, preparing, self.homes
        )

    def kernel(self) -> Any:
        ordered, axes = self.job.ordered, list(range(len(self.shape)))

        def planned(order: list[int], body: Sequence[Instr]) -> tuple[float, LoopKernel]:
            body = restrided(body, lambda strides: [strides[i] for i in order])
            shape = tuple(self.shape[i] for i in order)
            return self.planner.loop(shape, [i in self.reduced for i in order], body, ordered)

        def cost(order: list[int]) -> float:
            return planned(order, self.with_results(order)[0])[0] + self.layout_cost(order)

        orders = [[*axes[:i], *axes[i + 1 :], i] for i in reversed(axes)]
        order = axes if ordered or len(axes) < 2 else min(orders, key=cost)
        self.commit(order)
        return planned(order, self.body)[1]


_REDUCTIONS = {
    "add": "sum",
    "mul": "prod",
    "maximum": "amax",
    "minimum": "amin",
    "bitwise_or": "any",
}


class _Factor(NamedTuple):
    """A stack of matrices. Each of its axes runs over one or more of the array's."""

    axes: tuple[Runs, ...]
    array: Access

    @classmethod
    def of(cls, sizes: tuple[Shape, ...], array: Access) -> _Factor:
        strides, axes = iter(array.strides), []
        for group in sizes:
            runs: list[tuple[int, int]] = []
            for size, stride in zip(group, strides, strict=False):
                is_next = runs and runs[-1][1] == size * stride
                runs.append((runs.pop()[0] * size if is_next else size, stride))
            axes.append(tuple(runs))
        return cls(tuple(axes), array)

    @property
    def shape(self) -> Shape:
        return tuple([math.prod(size for size, _ in runs) for runs in self.axes])

    @property
    def strides(self) -> Shape:
        return tuple([runs[-1][1] for runs in self.axes])

    def pick(self, axes: list[int]) -> _Factor:
        return self._replace(axes=tuple(self.axes[i] for i in axes))

    def lies_along(self, axis: int | None) -> bool:
        """Whether it is a plain array that is contiguous along ``axis``. Anything suits None."""
        is_plain = all(len(runs) == 1 for runs in self.axes)
        return axis is None or (is_plain and (self.strides[axis] == 1 or self.shape[axis] == 1))

    def as_array(self, axis: int) -> tuple[Shape, Access, list[int]]:
        """Its shape and place with each run as an axis, and their order with ``axis`` last."""
        owners = [i for i, runs in enumerate(self.axes) for _ in runs]
        shape, strides = zip(*[run for runs in self.axes for run in runs], strict=True)
        varying = {axis, *itertools.compress(owners, strides)}
        order = [i for i, owner in enumerate(owners) if owner in varying]
        order.sort(key=lambda i: owners[i] == axis)
        return shape, self.array._replace(strides=strides), order


class _Strategy(NamedTuple):
    """One way of computing a product."""

    cycles: float
    #: The result's axes, as AB has them or as BᵀAᵀ does; and the same without those of size 1.
    axes: list[int]
    order: list[int]
    tiling: Tiling
    #: Each factor, and the axis along which it has to be contiguous.
    operands: list[tuple[_Factor, int | None]]


class _ProductPlanner(_KernelPlanner):
    def kernel(self) -> ProductKernel:
        a, b = map(_Factor.of, self.job.factors, self.given[-2:])
        planner, dtype = self.planner, a.array.dtype
        self.full_shape, self.depth = (*a.shape[:-1], b.shape[-1]), a.shape[-1]
        self.lanes = planner.lanes(dtype)
        self.place = {axis: i for i, axis in enumerate(long_axes(self.full_shape))}
        *stack, m, n = range(len(a.shape))
        flipped = [*stack, n, m]
        strategies = self.strategies(a, b, [*stack, m, n]) + self.strategies(
            b.pick(flipped), a.pick(flipped), flipped
        )
        work, axes, order, tiling, operands = min(strategies, key=lambda strategy: strategy.cycles)

        left, right = (self.contiguous(*operand) for operand in operands)
        self.commit(order)
        place, shape = self.place, tuple(self.full_shape[axis] for axis in axes)
        body = restrided(self.body, lambda old: [old[place[i]] if i in place else 0 for i in axes])
        split = self.split(shape, body)
        unit = {m: tiling.rows, n: max(tiling.columns, self.lanes)}.get(split, 1)
        parts = planner.parts(work, shape[split] // unit)
        full = [array for array in self.arrays if all(array.strides)]
        is_large = math.prod(shape) * sum(a.dtype.itemsize for a in full) > CACHE_BYTES * parts
        long_rows = right.strides[-2] * dtype.itemsize >= 512
        pack = not tiling.inner and long_rows and self.depth >= 32 and shape[m] >= 6 * tiling.rows
        panels = 1
        is_shallow = self.depth * shape[n] * dtype.itemsize <= CACHE_BYTES // 32
        if (is_large or is_shallow) and not tiling.inner:  # memory is read fastest in order
            fitting = min(CACHE_BYTES // 2 // self.depth, _LONGEST_ROW) // dtype.itemsize
            panels = max(1, -(-min(fitting, shape[n]) // tiling.columns))
        self.arrays += left.array, right.array
        if pack:
            width = -(-tiling.columns // self.lanes) * self.lanes
            self.arrays.append(allocate((parts, panels, self.depth, width), range(4), dtype))
        described = shape, self.depth, left.axes, right.strides, dtype
        return ProductKernel(*described, tiling, body, panels, pack, parts, split)

    def split(self, shape: Shape, body: Body) -> int:
        """The axis to share out. If one array is the largest by far, threads do not share that."""
        *stack, m, n = shape
        if math.prod(stack) > 1:
            return 0 if stack[0] % 2 == 0 else axis_to_split(shape, long_axes(shape))
        strides = next((i.strides for i in body if i.op == "store" and i.strides), (1, 0))
        sizes = (
            (m * self.depth, -2),
            (n * self.depth, -1),
            (m * n, -1 - (strides[-2] > strides[-1])),
        )
        _, (second, _), (largest, axis) = sorted(sizes)
        is_clear = largest >= 1.3 * second and shape[axis] >= 4 * self.lanes
        return len(shape) + axis if is_clear else axis_to_split(shape, long_axes(shape))

    def strategies(self, left: _Factor, right: _Factor, axes: list[int]) -> list[_Strategy]:
        *stack, m, n = (self.full_shape[axis] for axis in axes)
        order = [self.place[axis] for axis in axes if axis in self.place]
        repeats, last = math.prod(stack), len(axes) - 1
        finishing = repeats * m * -(-n // self.lanes) * (1 + cycles(self.body))
        finishing += self.layout_cost(order)
        # Elements that lie a large power of two apart compete for a few places in the cache.
        size, stride = left.axes[-1][-1]
        apart = math.gcd(stride * left.array.dtype.itemsize, CACHE_BYTES)
        thrashes = stride > 16 and size * apart > CACHE_BYTES and n > 2 * self.lanes
        strategies = []
        for inner in (False, True):
            tiling = best_tiling(m, n, self.depth, inner, self.lanes, self.planner.target.registers)
            operands = [(left, last if inner or thrashes else None), (right, last - inner)]
            copying = sum(self.copying_cost(*operand) for operand in operands)
            work = repeats * tiling.cycles + finishing + copying
            strategies.append(_Strategy(work, axes, order, tiling, operands))
        return strategies

    def copying_cost(self, factor: _Factor, axis: int | None) -> float:
        if axis is None or factor.lies_along(axis):
            return 0
        shape, array, order = factor.as_array(axis)
        vectors = math.prod(shape) / min(shape[order[-1]], self.lanes)
        return self.planner.transpose_cost(shape, array, order[-1])[0] or 4 * vectors

    def contiguous(self, factor: _Factor, axis: int | None) -> _Factor:
        if axis is None or factor.lies_along(axis):
            return factor
        shape, array, order = factor.as_array(axis)
        copy = allocate(shape, order, array.dtype)
        self.planner.copy(shape, array, copy)
        return _Factor.of(tuple(tuple(size for size, _ in runs) for runs in factor.axes), copy)
