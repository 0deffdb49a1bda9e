"""Choosing the kernel for one fused group of nodes.

Each group chooses the axis that its vectors run along, by a rough count of cycles, and lays its
results out to suit. So a batch of narrow rows ends up stored column by column.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.compiler.codegen.body import Body, Instr, restrided
from tinygrad_mlp.compiler.codegen.loops import LoopKernel
from tinygrad_mlp.compiler.ir.graph import Shape
from tinygrad_mlp.compiler.schedule.plan import (
    PICKING,
    Access,
    Buffer,
    Planner,
    Recipe,
    Task,
    allocate,
)


class Result(NamedTuple):
    """A line of a body that has to be stored."""

    line: int
    #: The op that reduces it, if any.
    reduction: str | None
    pinned: bool
    #: Which of the job's arrays it goes to, if a loop has said.
    pointer: int | None


class Job(NamedTuple):
    """All that the choice of a kernel depends on. It names no memory, so it recurs in a loop."""

    shape: Shape
    reduced: tuple[int, ...]
    body: Body
    results: tuple[Result, ...]
    #: The strides and dtype of each array. Those of a product's factors come last.
    arrays: tuple[tuple[Shape, np.dtype], ...]
    #: For each axis of those factors, the sizes of the array's axes that it runs over.
    factors: tuple[tuple[Shape, ...], ...]
    #: With computed offsets a put may revisit an element, so its order is that of NumPy.
    ordered: bool
    ops: tuple[str, ...]


class KernelPlanner:
    """Chooses the order of a job's axes. It plans on stand-ins for the arrays."""

    def __init__(self, planner: Planner, job: Job) -> None:
        self.planner, self.job, self.shape, self.reduced = planner, job, job.shape, job.reduced
        self.given = [Access(Buffer(0), 0, *array) for array in job.arrays]
        self.body = list(job.body)
        self.arrays = self.given[: sum(instr.pointer >= 0 for instr in job.body)]
        #: The results that have to be transposed afterwards: from where, to where.
        self.copies: list[tuple[Access, Access]] = []
        self.homes: list[Access] = []

    def result_axes(self, result: Result, order: Sequence[int]) -> list[int]:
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
        """The tasks of the job."""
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
        """Commit to the cheapest order."""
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
