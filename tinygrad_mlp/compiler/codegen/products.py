"""Matrix products, a tile of registers at a time, each tile handed on to an elementwise body.

A tile that would overhang the edge is moved back to end there, and the body skips what is done
already. So one tile shape serves the whole product, and nothing outside an array is read.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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
from tinygrad_mlp.compiler.codegen.builder import I32, POINTER, FunctionBuilder, Var
from tinygrad_mlp.compiler.codegen.jit import Target

_LINE = 64  # bytes in a cache line
_WORTH_WAITING = 16  # terms of a sum that take as long as fetching a line does
_FAR = 1024  # bytes: the processor does not guess a stride as long as this
_UNROLLED = 3  # terms of a sum that are not worth a loop

Runs = tuple[tuple[int, int], ...]
"""The size and stride of each axis of an array that one axis of a matrix runs over."""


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
    #: In the outer form, an axis of A may stand for several of an array's.
    a: tuple[Runs, ...]
    b: Strides
    dtype: np.dtype
    tiling: Tiling
    body: Body
    #: How many panels of B to take at a time. With more, the body runs along longer rows.
    panels: int = 1
    #: Copy those panels to contiguous memory first. Long strides would thrash the cache.
    pack: bool = False
    parts: int = 1
    split: int = 0

    def write(self, target: Target) -> FunctionBuilder:
        """The kernel's code."""
        return _ProductWriter(self, target.vector_bytes // self.dtype.itemsize).f


class _ProductWriter:
    def __init__(self, kernel: ProductKernel, lanes: int) -> None:
        self.kernel, self.lanes, self.dtype = kernel, lanes, kernel.dtype
        count = 1 + max(instr.pointer for instr in kernel.body)
        self.f, pointers, self.part = open_kernel(count + 2 + kernel.pack)
        f, dtype = self.f, self.dtype
        self.body = BodyWriter(f, kernel.body, pointers)
        *stack, _, n = kernel.shape
        _, inner, self.rows, self.columns = kernel.tiling
        # A panel is the columns of one tile, or of enough tiles to fill a vector.
        self.panel = min(n, max(lanes, self.columns)) if inner else self.columns
        self.width = -(-self.panel // lanes) * lanes
        # The strip holds a row of finished tiles, with room on the left for one that is moved back.
        self.pitch = (kernel.panels + bool(n % self.panel)) * self.width
        room = f.scratch(dtype, (self.rows + 1) * self.pitch + 2 * lanes)
        self.strip = room.at(self.pitch, dtype)
        space = self.part * (kernel.depth * kernel.panels * self.width)
        self.packed = pointers[-1].at(space, dtype)

        with ExitStack() as loops:
            at = [loops.enter_context(f.loop(*self.share(i, 1))).index for i in range(len(stack))]
            a = pointers[count].at(sum(map(_position, at, kernel.a)), dtype)
            b = pointers[count + 1].at(offset(at, kernel.b[:-2]), dtype)
            start, stop = self.share(len(stack) + 1, self.panel)
            with f.loop(start, stop, kernel.panels * self.panel) as columns:
                last = (columns.index + kernel.panels * self.panel).intrinsic("smin", stop)
                self.multiply(at, a, b, columns.index, last)

    def share(self, axis: int, unit: int) -> tuple[Any, Any]:
        parts = self.kernel.parts if axis == self.kernel.split else 1
        return share(self.kernel.shape[axis], self.part, parts, unit)

    def multiply(self, at: list[Var], a: Var, b: Var, first: Var, last: Var) -> None:
        """Do the result's columns from ``first`` to ``last``."""
        f, kernel, dtype, (m, n) = self.f, self.kernel, self.dtype, self.kernel.shape[-2:]

        @contextmanager
        def each_panel() -> Iterator[tuple[Var, Var, Var]]:
            """Yield a panel's first column, and its place in B and in the packed copy."""
            with f.loop(0, last - first if kernel.panels > 1 else 1, self.panel) as panel:
                left = _moved_back(first + panel.index, self.panel, n)
                copy = self.packed.at(offset([panel.index], [kernel.depth]), dtype)
                yield left, b.at(offset([left], kernel.b[-1:]), dtype), copy

        if kernel.pack:
            with f.loop(0, kernel.depth) as k, each_panel() as (_, source, copy):
                row = source.at(k.index * kernel.b[-2], dtype)
                for i, vector in enumerate(_vectors(row, self.panel, dtype, self.lanes)):
                    copy.at(k.index * self.width + i * self.lanes, dtype).store(vector)
        with f.loop(*self.share(len(at), self.rows), self.rows) as tiles:
            top = _moved_back(tiles.index, self.rows, m)
            runs = kernel.a[-2]
            rows = [
                a.at(_position(top + i, runs), dtype) for i in range(1, self.rows * (len(runs) > 1))
            ]
            rows.insert(0, a.at(_position(top, runs), dtype))
            with each_panel() as (left, source, copy):
                tile = self.strip.at(left - first, dtype)
                if kernel.parts > 1 and kernel.depth >= _WORTH_WAITING:
                    self.claim([*at, top, left])
                if kernel.tiling.inner:
                    self.inner(rows[0], source, tile)
                else:
                    code = _outer(
                        (self.rows, self.panel),
                        runs[0][1] if len(runs) == 1 else None,
                        kernel.a[-1],
                        self.width if kernel.pack else kernel.b[-2],
                        self.pitch,
                        dtype,
                        self.lanes,
                    )
                    f.call(f.include(code), [tile, copy if kernel.pack else source, *rows])
            self.finish(at, top, 0 if top is tiles.index else tiles.index - top, first, last)

    def inner(self, a: Var, b: Var, tile: Var) -> None:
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

                rows = lines(a.at(k, dtype), kernel.a[-2][0][1], self.rows)
                columns = lines(b.at(k, dtype), kernel.b[-1], self.columns)
                sums = iter(totals)
                return [row.fma(column, next(sums)) for row in rows for column in columns]

            totals = [f.number(0, dtype, lanes)] * (self.rows * self.columns)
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
                    place = tile.at(left + (row * self.pitch + first), dtype)
                    place.store(sums[vector].shuffle(sums[vector], picks))

    def claim(self, corner: list[Var]) -> None:
        """Ask for the memory that the body will write a tile to, which another core may hold."""
        stores = [i for i in self.kernel.body if i.op == "store" and all((i.strides or ())[-2:])]
        with self.f.loop(0, self.rows) as row:
            for instr in stores:
                start = self.body.address(
                    instr, [*corner[:-2], corner[-2] + row.index, corner[-1]], 1
                )
                for column in range(0, self.panel, _LINE // instr.dtype.itemsize):
                    _prefetch(start.at(column, instr.dtype), to_write=True)

    def finish(self, at: list[Var], top: Var, done: Any, first: Var, last: Var) -> None:
        """Run the body on the strip, but for its first ``done`` rows."""
        f, lanes, n = self.f, self.lanes, self.kernel.shape[-1]
        if has_long_waits(self.kernel.body) and self.width % (2 * lanes) == 0:
            lanes *= 2
        tail = n % lanes
        is_even = self.kernel.panels == 1 and n % self.panel == 0
        whole = self.panel - tail if is_even else last.intrinsic("smin", n - tail) - first
        with f.loop(done, self.rows) as row:

            def run(column: Any, lanes: int, count: int) -> None:
                place = self.strip.at(row.index * self.pitch + column, self.dtype)
                indices = [*at, top + row.index, first + column]
                self.body.emit(indices, lanes, count, place.load(self.dtype, lanes))

            if n >= lanes:
                with f.loop(0, whole, lanes) as column:
                    run(column.index, lanes, lanes)
            if tail:
                with f.when(last.eq(n)):
                    run(whole, self.lanes if tail <= self.lanes else lanes, tail)


def _prefetch(address: Var, to_write: bool = False) -> None:
    hints = to_write, 2 + to_write, 1  # and how near to bring it, and that it is data
    address.f.call("llvm.prefetch.p0", [address, *[address.f.number(n, I32) for n in hints]])


def _vectors(row: Var, count: int, dtype: np.dtype, lanes: int) -> list[Var]:
    return [load(row.at(i, dtype), dtype, lanes, count - i) for i in range(0, count, lanes)]


@functools.lru_cache(maxsize=256)
def _outer(
    shape: tuple[int, int],
    row_stride: int | None,
    depth: Runs,
    b_stride: int,
    pitch: int,
    dtype: np.dtype,
    lanes: int,
) -> FunctionBuilder:
    """``outer(tile, b, a)`` makes one tile. Without a ``row_stride``, it takes each row of A.

    It is a function of its own, or the constants of a body would crowd its sums out of registers.
    """
    rows, across = shape[0], -(-shape[1] // lanes)
    f = FunctionBuilder(*[POINTER] * (2 + (rows if row_stride is None else 1)))
    tile, b, *starts = f.args

    def element(row: int, k: Any) -> Var:
        if row_stride is None:
            return starts[row].at(k, dtype)
        return starts[0].at(k, dtype).at(row * row_stride, dtype)

    def summed(runs: Runs, in_a: Any, in_b: Any, totals: list[Var]) -> list[Var]:
        if not runs:
            vectors = _vectors(b.at(in_b, dtype), shape[1], dtype, lanes)
            sums, totals = iter(totals), []
            for row in range(rows):
                factor = element(row, in_a).load(dtype).splat(lanes)
                totals += [factor.fma(vector, next(sums)) for vector in vectors]
            return totals
        (size, stride), rest = runs[0], runs[1:]
        apart = b_stride * math.prod(n for n, _ in rest)
        if not rest and size <= _UNROLLED:
            for i in range(size):
                totals = summed(rest, in_a + i * stride, in_b + i * apart, totals)
            return totals
        with f.loop(0, size, 1, totals) as k:
            at = k.index * stride + in_a
            if not rest and stride * dtype.itemsize >= _FAR:
                _prefetch(element(rows - 1, at + 16 * stride))
            k.carried = summed(rest, at, k.index * apart + in_b, k.carried)
        return k.carried

    for i, total in enumerate(summed(depth, 0, 0, [f.number(0, dtype, lanes)] * (rows * across))):
        tile.at(i // across * pitch + i % across * lanes, dtype).store(total)
    return f


def _position(index: Any, runs: Runs) -> Any:
    """How many elements on ``index`` is, along an axis made of ``runs``."""
    digits = []
    for size, _ in runs[:0:-1]:
        higher = index // size
        digits.append(index - higher * size)
        index = higher
    return offset([index, *digits[::-1]], [stride for _, stride in runs])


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
