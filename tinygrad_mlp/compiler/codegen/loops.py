"""Kernels that run a body over every element of a shape, and may reduce along some axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tinygrad_mlp.compiler.codegen.body import Body, BodyWriter, open_kernel, share, store
from tinygrad_mlp.compiler.codegen.builder import F32, F64, FunctionBuilder, Var
from tinygrad_mlp.compiler.codegen.elementwise import compute, neutral
from tinygrad_mlp.compiler.codegen.jit import Target

_LONG_SUM = 256  # beyond this many terms a lane, float32 would lose digits that NumPy keeps

# Writes the code within a loop: (indices by axis, lanes in use, running totals) -> new totals.
Inner = Callable[[dict[int, Any], int, list[Var]], list[Var]]


class LoopKernel(NamedTuple):
    """A loop nest whose last axis goes in vectors."""

    shape: tuple[int, ...]
    reduced: tuple[bool, ...]
    body: Body
    lanes: int
    parts: int = 1
    #: The axis that is shared out among the parts.
    split: int = 0

    def write(self, target: Target) -> FunctionBuilder:
        """The kernel's code."""
        return _LoopWriter(self).f


class _LoopWriter:
    def __init__(self, kernel: LoopKernel) -> None:
        self.kernel = kernel
        self.f, pointers, self.part = open_kernel(1 + max(i.pointer for i in kernel.body))
        self.body = BodyWriter(self.f, kernel.body, pointers)
        self.reductions = [instr for instr in kernel.body if instr.op == "reduce"]
        self.axes = range(len(kernel.shape))
        kept = [axis for axis in self.axes if not kernel.reduced[axis]]
        self.nest(kept, {}, kernel.lanes, [], self.one_result)

    def nest(
        self, axes: list[int], at: dict[int, Any], count: int, totals: list[Var], inner: Inner
    ) -> list[Var]:
        """Loop over ``axes``, carrying ``totals`` through."""
        if not axes:
            return inner(at, count, totals)
        kernel, axis = self.kernel, axes[0]
        parts = kernel.parts if axis == kernel.split else 1
        step = kernel.lanes if axis == self.axes[-1] else 1
        tail = kernel.shape[axis] % step
        whole = kernel.shape[axis] - tail

        def within(index: Any, used: int, totals: list[Var]) -> list[Var]:
            return self.nest(axes[1:], {**at, axis: index}, used, totals, inner)

        if whole:
            with self.f.loop(*share(whole, self.part, parts, step), step, totals) as loop:
                loop.carried = within(loop.index, count, loop.carried)
            totals = loop.carried
        if tail and parts > 1:
            with self.f.when(self.part.eq(parts - 1)):
                within(whole, tail, totals)
        elif tail:
            totals = within(whole, tail, totals)
        return totals

    def one_result(self, at: dict[int, Any], count: int, _: list[Var]) -> list[Var]:
        """Everything for one position along the kept axes."""
        kernel = self.kernel
        reduced = [axis for axis in self.axes if kernel.reduced[axis]]
        across_lanes = kernel.reduced[-1]
        terms = math.prod(kernel.shape[axis] for axis in reduced)
        long = terms > _LONG_SUM * (kernel.lanes if across_lanes else 1)
        totals = [
            self.f.number(
                neutral(instr.data, instr.dtype),
                F64 if long and instr.dtype == F32 and instr.data == "add" else instr.dtype,
                kernel.lanes,
            )
            for instr in self.reductions
        ]
        totals = self.nest(reduced, at, count, totals, self.one_vector)
        indices = [at.get(axis, 0) for axis in self.axes]
        for instr, total in zip(self.reductions, totals, strict=True):
            while across_lanes and total.lanes > 1:
                halves = range(total.lanes // 2), range(total.lanes // 2, total.lanes)
                total = compute(instr.data, [total.shuffle(total, h) for h in halves], total.dtype)
            store(self.body.address(instr, indices, total.lanes), total.astype(instr.dtype), count)
        return []

    def one_vector(self, at: dict[int, Any], count: int, totals: list[Var]) -> list[Var]:
        lanes = self.kernel.lanes
        values = self.body.emit([at[axis] for axis in self.axes], lanes, count)
        updated = []
        for instr, total in zip(self.reductions, totals, strict=True):
            new = compute(
                instr.data, [total, values[instr.args[0]].astype(total.dtype)], total.dtype
            )
            updated.append(
                self.f.first_lanes(count, lanes).select(new, total) if count < lanes else new
            )
        return updated
