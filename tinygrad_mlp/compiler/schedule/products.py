"""Choosing the kernel for a matrix product: its tiles, its copies and its share for each thread."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from tinygrad_mlp.compiler.codegen.body import Body, cycles, restrided
from tinygrad_mlp.compiler.codegen.products import ProductKernel, Runs, Tiling, best_tiling
from tinygrad_mlp.compiler.ir.graph import Shape, long_axes
from tinygrad_mlp.compiler.schedule.kernels import KernelPlanner
from tinygrad_mlp.compiler.schedule.plan import (
    Access,
    allocate,
    axis_to_split,
)

CACHE_BYTES = 2**19  # what may be counted on to stay in a core's own cache
_LONGEST_ROW = 2048  # bytes of a product's result that its body gets at a time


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


class ProductPlanner(KernelPlanner):
    """Tries both forms of tile, on AB and on BᵀAᵀ."""

    def kernel(self) -> ProductKernel:
        """Commit to the cheapest."""
        a, b = map(_Factor.of, self.job.factors, self.given[-2:])
        planner, dtype = self.planner, a.array.dtype
        self.full_shape, self.depth = (*a.shape[:-1], b.shape[-1]), a.shape[-1]
        self.lanes = planner.lanes(dtype)
        self.place = {axis: i for i, axis in enumerate(long_axes(self.full_shape))}
        *stack, m, n = range(len(a.shape))
        flipped = [*stack, n, m]
        strategies = self._strategies(a, b, [*stack, m, n]) + self._strategies(
            b.pick(flipped), a.pick(flipped), flipped
        )
        work, axes, order, tiling, operands = min(strategies, key=lambda strategy: strategy.cycles)

        left, right = (self._contiguous(*operand) for operand in operands)
        self.commit(order)
        place, shape = self.place, tuple(self.full_shape[axis] for axis in axes)
        body = restrided(self.body, lambda old: [old[place[i]] if i in place else 0 for i in axes])
        split = self._split(shape, body)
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

    def _split(self, shape: Shape, body: Body) -> int:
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

    def _strategies(self, left: _Factor, right: _Factor, axes: list[int]) -> list[_Strategy]:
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
            copying = sum(self._copying_cost(*operand) for operand in operands)
            work = repeats * tiling.cycles + finishing + copying
            strategies.append(_Strategy(work, axes, order, tiling, operands))
        return strategies

    def _copying_cost(self, factor: _Factor, axis: int | None) -> float:
        if axis is None or factor.lies_along(axis):
            return 0
        shape, array, order = factor.as_array(axis)
        vectors = math.prod(shape) / min(shape[order[-1]], self.lanes)
        return self.planner.transpose_cost(shape, array, order[-1])[0] or 4 * vectors

    def _contiguous(self, factor: _Factor, axis: int | None) -> _Factor:
        if axis is None or factor.lies_along(axis):
            return factor
        shape, array, order = factor.as_array(axis)
        copy = allocate(shape, order, array.dtype)
        self.planner.copy(shape, array, copy)
        return _Factor.of(tuple(tuple(size for size, _ in runs) for runs in factor.axes), copy)
