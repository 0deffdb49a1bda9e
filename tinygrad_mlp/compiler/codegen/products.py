"""Matrix products, a tile of registers at a time, each tile handed on to an elementwise body.

A tile that would overhang the edge is moved back to end there, and the body skips what is done
already. So one tile shape serves the whole product, and nothing outside an array is read.
"""

from __future__ import annotations

import functools
import itertools
import math
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.compiler.codegen.body import (
    Body,
    BodyWriter,
    Strides,
    has_long_waits,
    load,
    offset,
    open_kernel,
    share,
)
from tinygrad_mlp.compiler.codegen.builder import I32, FunctionBuilder, Var
from tinygrad_mlp.compiler.codegen.jit import Target

_LINE = 64  # bytes in a cache line


class Tiling(NamedTuple):
    """How one product is cut up.

    In the outer form, vectors run along the rows of B and of the result, and elements of A are
    repeated across them. In the inner form they run along the summed axis of both operands.
    """

    cycles: float
    inner: bool
    rows: int
    columns: int


@functools.lru_cache(maxsize=1024)
def best_tiling(m: int, n: int, k: int, inner: bool, lanes: int, registers: int) -> Tiling:
    """The tile that should be fastest, by a count of multiply-adds, loads and waiting."""
    steps, finish = (-(-k // lanes), 3) if inner else (k, 1)
    widths = [w for w in (1, 2, 4, 8) if w <= n] if inner else range(1, min(8, -(-n // lanes)) + 1)
    options = []
    for rows, across in itertools.product(range(1, min(m, 12) + 1), widths):
        if rows * across + (min(rows, across) if inner else across) < registers:
            columns = across if inner else min(across * lanes, n)
            each_step = max(rows * across / 2, 4) + (rows + 2 * across) / 10
            each_step *= 1.03 if across % 2 and registers < 32 else 1  # it straddles cache lines
            each_tile = steps * each_step + finish * rows * across + 15
            options.append(
                Tiling(-(-m // rows) * -(-n // columns) * each_tile, inner, rows, columns)
            )
    return min(options)


class ProductKernel(NamedTuple):
    """``body`` applied to A @ B. Its arrays are the body's, then A, B and space for packing."""

    #: The axes of the stack, then the result's rows and columns.
    shape: tuple[int, ...]
    depth: int
    a: Strides
    b: Strides
    dtype: np.dtype
    tiling: Tiling
    body: Body
    #: Copy each panel of B to contiguous memory first. Long strides would thrash the cache.
    pack: bool
    #: Ask early for the memory that the body will use, as it is not in the cache.
    prefetch: bool
    parts: int = 1
    split: int = 0

    def write(self, target: Target) -> FunctionBuilder:
        """The kernel's code."""
        return _ProductWriter(self, target.vector_bytes // self.dtype.itemsize).f


class _ProductWriter:
    def __init__(self, kernel: ProductKernel, lanes: int) -> None:
        self.kernel, self.lanes, self.dtype = kernel, lanes, kernel.dtype
        count = 1 + max(instr.pointer for instr in kernel.body)
        self.f, pointers, part = open_kernel(count + 2 + kernel.pack)
        f, dtype = self.f, self.dtype
        self.body = BodyWriter(f, kernel.body, pointers)
        *stack, m, n = kernel.shape
        _, inner, self.rows, self.columns = kernel.tiling
        # A panel is the stretch of columns that the body gets at once.
        self.panel = min(n, max(lanes, self.columns)) if inner else self.columns
        self.width = -(-self.panel // lanes) * lanes
        self.tile = f.scratch(dtype, self.rows * self.width + lanes)

        def stretch(axis: int, unit: int) -> tuple[Any, Any]:
            return share(
                kernel.shape[axis], part, kernel.parts if axis == kernel.split else 1, unit
            )

        with ExitStack() as loops:
            at = [loops.enter_context(f.loop(*stretch(i, 1))).index for i in range(len(stack))]
            a = pointers[count].at(offset(at, kernel.a[:-2]), dtype)
            b = pointers[count + 1].at(offset(at, kernel.b[:-2]), dtype)
            with f.loop(*stretch(len(stack) + 1, self.panel), self.panel) as panels:
                left = _moved_back(panels.index, self.panel, n)
                b, b_stride = b.at(offset([left], kernel.b[-1:]), dtype), kernel.b[-2]
                if kernel.pack:
                    space = pointers[-1].at(part * (kernel.depth * self.width), dtype)
                    b, b_stride = self.packed(b, space), self.width
                with f.loop(*stretch(len(stack), self.rows), self.rows) as tiles:
                    top = _moved_back(tiles.index, self.rows, m)
                    if kernel.prefetch:
                        self.prefetch([*at, top, left])
                    a_rows = a.at(offset([top], kernel.a[-2:-1]), dtype)
                    self.inner(a_rows, b) if inner else self.outer(a_rows, b, b_stride)
                    self.finish(at, tiles.index, top, panels.index, left)

    def vectors(self, row: Var) -> list[Var]:
        """One row of a panel."""
        dtype, lanes = self.dtype, self.lanes
        starts = range(0, self.panel, lanes)
        return [load(row.at(start, dtype), dtype, lanes, self.panel - start) for start in starts]

    def packed(self, b: Var, space: Var) -> Var:
        with self.f.loop(0, self.kernel.depth) as k:
            row = space.at(k.index * self.width, self.dtype)
            for i, vector in enumerate(self.vectors(b.at(k.index * self.kernel.b[-2], self.dtype))):
                row.at(i * self.lanes, self.dtype).store(vector)
        return space

    def zeros(self, count: int) -> list[Var]:
        return [self.f.number(0, self.dtype, self.lanes)] * count

    def outer(self, a: Var, b: Var, b_stride: int) -> None:
        dtype, (row_stride, k_stride) = self.dtype, self.kernel.a[-2:]
        with self.f.loop(
            0, self.kernel.depth, 1, self.zeros(self.rows * self.width // self.lanes)
        ) as k:
            vectors = self.vectors(b.at(k.index * b_stride, dtype))
            column = a.at(k.index * k_stride, dtype)
            if k_stride * dtype.itemsize >= 16 * _LINE:  # too far apart for the hardware to guess
                self.fetch(column.at(16 * k_stride + self.rows * row_stride, dtype))
            sums, k.carried = iter(k.carried), []
            for row in range(self.rows):
                factor = column.at(row * row_stride, dtype).load(dtype).splat(self.lanes)
                k.carried += [factor.fma(vector, next(sums)) for vector in vectors]
        for i, total in enumerate(k.carried):
            self.tile.at(i * self.lanes, dtype).store(total)

    def inner(self, a: Var, b: Var) -> None:
        f, dtype, lanes, kernel = self.f, self.dtype, self.lanes, self.kernel
        tail = kernel.depth % lanes

        with f.loop(0, self.panel, self.columns) as group:
            left = _moved_back(group.index, self.columns, self.panel)
            b = b.at(left * kernel.b[-1], dtype)

            def advanced(k: Any, totals: list[Var], mask: Var | None = None) -> list[Var]:
                def lines(start: Var, stride: int, count: int) -> list[Var]:
                    return [
                        start.at(i * stride, dtype).load(dtype, lanes, mask) for i in range(count)
                    ]

                rows = lines(a.at(k, dtype), kernel.a[-2], self.rows)
                columns = lines(b.at(k, dtype), kernel.b[-1], self.columns)
                sums = iter(totals)
                return [row.fma(column, next(sums)) for row in rows for column in columns]

            totals = self.zeros(self.rows * self.columns)
            if kernel.depth > tail:
                with f.loop(0, kernel.depth - tail, lanes, totals) as k:
                    k.carried = advanced(k.index, k.carried)
                totals = k.carried
            if tail:
                totals = advanced(kernel.depth - tail, totals, f.first_lanes(tail, lanes))
            sums = _across_lanes(totals)
            for row in range(self.rows):
                for first in range(0, self.columns, lanes):
                    vector, lane = divmod(row * self.columns + first, lanes)
                    picks = range(lane, lane + min(self.columns, lanes))
                    place = self.tile.at(left + (row * self.width + first), dtype)
                    place.store(sums[vector].shuffle(sums[vector], picks))

    def fetch(self, address: Var) -> None:
        self.f.call("llvm.prefetch.p0", [address, *[self.f.number(n, I32) for n in (0, 2, 1)]])

    def prefetch(self, corner: list[Any]) -> None:
        with self.f.loop(0, self.rows) as row:
            at = [*corner[:-2], corner[-2] + row.index, corner[-1]]
            for instr in self.kernel.body:
                plain = instr.pointer >= 0 and len(instr.args) == (instr.op == "store")
                if plain and all((instr.strides or ())[-2:]):
                    start = self.body.address(instr, at, 1)
                    for column in range(0, self.panel, _LINE // instr.dtype.itemsize):
                        self.fetch(start.at(column, instr.dtype))

    def finish(self, at: list[Var], row_from: Var, top: Var, column_from: Var, left: Var) -> None:
        """Run the body on the part of the tile that is new."""
        f, lanes, n = self.f, self.lanes, self.kernel.shape[-1]
        if has_long_waits(self.kernel.body) and not (n % self.panel or self.panel % (2 * lanes)):
            lanes *= 2
        tail = n % lanes
        skipped = 0 if row_from is top else row_from - top
        with f.loop(skipped, self.rows) as row:

            def run(column: Any, count: int) -> None:
                place = self.tile.at(row.index * self.width + column - left, self.dtype)
                indices = [*at, top + row.index, column]
                self.body.emit(indices, lanes, count, place.load(self.dtype, lanes))

            if column_from is not left:
                stop = (left + self.panel).intrinsic("smin", n - tail)
                with f.loop(column_from, stop, lanes) as column:
                    run(column.index, lanes)
            elif self.panel >= lanes:
                with f.loop(0, self.panel - self.panel % lanes, lanes) as column:
                    run(left + column.index, lanes)
            if tail:
                with f.when((column_from + self.panel) >= n):
                    run(n - tail, tail)


def _moved_back(index: Var, size: int, count: int) -> Var:
    return index.intrinsic("smin", count - size) if count % size else index


def _across_lanes(vectors: list[Var]) -> list[Var]:
    """The sum of each vector's lanes, packed in order into as few vectors as will hold them."""
    lanes = vectors[0].lanes
    for _ in range(int(math.log2(lanes))):
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [
            a.shuffle(b, range(0, 2 * lanes, 2)) + a.shuffle(b, range(1, 2 * lanes, 2))
            for a, b in pairs
        ]
    return vectors
