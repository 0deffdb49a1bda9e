"""Choosing the kernel for one fused group of nodes.

Each group chooses the axis that its vectors run along, by a rough count of cycles, and lays its
results out to suit. So a batch of narrow rows ends up stored column by column.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tinygrad_mlp.compiler.codegen.body import Instr, cycles, restrided
from tinygrad_mlp.compiler.codegen.loops import LoopKernel
from tinygrad_mlp.compiler.codegen.products import ProductKernel, Tiling, best_tiling
from tinygrad_mlp.compiler.ir.graph import IRNode, IRView, long_axes
from tinygrad_mlp.compiler.schedule.fuse import Group, elementwise_args
from tinygrad_mlp.compiler.schedule.plan import (
    PICKING,
    Access,
    Planner,
    Task,
    allocate,
    axis_to_split,
)

CACHE_BYTES = 2**19  # what may be counted on to stay in a core's own cache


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
        (_ProductPlanner if node.kind == "product" else _KernelPlanner)(
            planner, group, stored
        ).finish()


class _KernelPlanner:
    """Writes the loop body of a group, and chooses the order of its axes."""

    def __init__(self, planner: Planner, group: Group, stored: set[IRNode]) -> None:
        self.planner, self.group, self.shape = planner, group, group.shape
        self.anchor = group.anchor
        self.reduced = self.anchor.data if self.anchor.kind == "reduce" else ()
        self.body: list[Instr] = []
        self.arrays: list[Access] = []
        #: The results that have to be transposed afterwards: from where, to where.
        self.copies: list[tuple[Access, Access]] = []
        self.lines: dict[IRNode | IRView, int] = {}
        for node in group.nodes:
            self.lines[node] = self.compute(node, tuple(map(self.operand, elementwise_args(node))))
        self.results = [node for node in group.nodes if node in stored and node.kind != "put"]

    def line(self, instr: Instr) -> int:
        self.body.append(instr)
        return len(self.body) - 1

    def memory(self, op: str, array: Access, args: tuple[int, ...] = ()) -> int:
        self.arrays.append(array)
        return self.line(Instr(op, array.dtype, args, len(self.arrays) - 1, array.strides))

    def compute(self, node: IRNode, args: tuple[int, ...]) -> int:
        if node.kind == "put" or node.op == "take":
            start, strides = node.data
            array = self.planner.home(node.args[0].node)._replace(start=start, strides=strides)
            return self.memory("load" if node.op == "take" else node.op, array, args)
        if node.kind == "reduce" or node.op == "copy":
            return args[0]
        return self.line(Instr("product" if node.kind == "product" else node.op, node.dtype, args))

    def operand(self, view: IRView) -> int:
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

    def result_axes(self, node: IRNode, order: Sequence[int]) -> list[int]:
        """The loop's axes that ``node`` has, in the order in which it should be stored."""
        axes = sorted(order) if node.pinned else order
        return [axis for axis in axes if node.kind != "reduce" or axis not in self.reduced]

    def with_results(self, order: Sequence[int]) -> tuple[list[Instr], list[Access]]:
        """The body and its arrays, once the results are laid out to suit ``order``."""
        body, arrays = list(self.body), list(self.arrays)
        for node in self.results:
            array = self.planner.homes.get(node)  # a loop says where its body's results go
            array = array or allocate(self.shape, self.result_axes(node, order), node.dtype)
            op, data = ("reduce", node.op) if node.kind == "reduce" else ("store", None)
            body.append(
                Instr(op, node.dtype, (self.lines[node],), len(arrays), array.strides, data)
            )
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
        for node, store in zip(self.results, self.body[first_store:], strict=True):
            array, axes = self.arrays[store.pointer], sorted(self.result_axes(node, order))
            planner.homes[node] = array._replace(strides=tuple(array.strides[i] for i in axes))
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

    def finish(self) -> None:
        kernel = self.kernel()
        memory = [instr for instr in kernel.body if instr.pointer >= 0]
        writes = [instr.pointer for instr in memory if instr.op != "load"]
        aligned = [instr.pointer for instr in memory if instr.op == "load" and not instr.args]
        ops = [_REDUCTIONS[n.op] if n.kind == "reduce" else n.op for n in self.group.nodes]
        self.planner.tasks.append(Task(kernel, self.arrays, writes, self.shape, ops, aligned))
        for source, destination in self.copies:
            self.planner.copy(self.shape, source, destination)

    def kernel(self) -> Any:
        # With computed offsets a put may revisit an element, so its order is that of NumPy.
        ordered = self.anchor.kind == "put" and len(self.anchor.args) > 2
        axes = list(range(len(self.shape)))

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


class _Strategy(NamedTuple):
    """One way of computing a product."""

    cycles: float
    #: The result's axes, as AB has them or as BᵀAᵀ does; and the same without those of size 1.
    axes: list[int]
    order: list[int]
    tiling: Tiling
    #: Each operand, and the axis along which it has to be contiguous.
    operands: list[tuple[IRView, int | None]]


class _ProductPlanner(_KernelPlanner):
    def kernel(self) -> ProductKernel:
        planner, dtype = self.planner, self.anchor.dtype
        a, b = self.anchor.args
        self.full_shape, self.depth = (*a.shape[:-1], b.shape[-1]), a.shape[-1]
        self.lanes = planner.lanes(dtype)
        self.place = {axis: i for i, axis in enumerate(long_axes(self.full_shape))}
        *stack, m, n = range(len(a.shape))
        flipped = [*stack, n, m]
        strategies = self.strategies(a, b, [*stack, m, n]) + self.strategies(
            b.pick(flipped), a.pick(flipped), flipped
        )
        work, axes, order, tiling, operands = min(strategies, key=lambda strategy: strategy.cycles)

        left, right = (self.contiguous(view, axis) for view, axis in operands)
        self.commit(order)
        place, shape = self.place, tuple(self.full_shape[axis] for axis in axes)
        body = restrided(self.body, lambda old: [old[place[i]] if i in place else 0 for i in axes])
        split = axis_to_split(shape, long_axes(shape))
        unit = {m: tiling.rows, n: max(tiling.columns, self.lanes)}.get(split, 1)
        parts = planner.parts(work, shape[split] // unit)
        prefetch = sum(array.buffer.nbytes for array in self.arrays) > CACHE_BYTES * parts
        long_rows = right.strides[-2] * dtype.itemsize >= 512
        pack = not tiling.inner and long_rows and self.depth >= 32 and shape[m] >= 6 * tiling.rows
        self.arrays += left, right
        if pack:
            width = -(-tiling.columns // self.lanes) * self.lanes
            self.arrays.append(allocate((parts, self.depth, width), range(3), dtype))
        described = shape, self.depth, left.strides, right.strides, dtype
        return ProductKernel(*described, tiling, body, pack, prefetch, parts, split)

    def strategies(self, left: IRView, right: IRView, axes: list[int]) -> list[_Strategy]:
        *stack, m, n = (self.full_shape[axis] for axis in axes)
        order = [self.place[axis] for axis in axes if axis in self.place]
        repeats, last = math.prod(stack), len(axes) - 1
        finishing = repeats * m * -(-n // self.lanes) * (1 + cycles(self.body)) + self.layout_cost(
            order
        )
        strategies = []
        for inner in (False, True):
            tiling = best_tiling(m, n, self.depth, inner, self.lanes, self.planner.target.registers)
            operands = [(left, last), (right, last - 1)] if inner else [(left, None), (right, last)]
            transposing = sum(self.transpose_cost(*operand) for operand in operands)
            work = repeats * tiling.cycles + finishing + transposing
            strategies.append(_Strategy(work, axes, order, tiling, operands))  # type: ignore[arg-type]
        return strategies

    def transpose_cost(self, view: IRView, axis: int | None) -> float:
        array = self.planner.access(view)
        if axis is None or array.strides[axis] == 1 or view.shape[axis] == 1:
            return 0
        return self.planner.transpose_cost(view.shape, array, axis)[0] or math.prod(view.shape)

    def contiguous(self, view: IRView, axis: int | None) -> Access:
        array = self.planner.access(view)
        if axis is None or not self.transpose_cost(view, axis):
            return array
        return self.planner.transposed(view.shape, array, axis)
