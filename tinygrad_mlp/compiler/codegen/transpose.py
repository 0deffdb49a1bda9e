"""The kernel that changes which axis of an array is contiguous."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from tinygrad_mlp.compiler.codegen.body import Strides, offset, open_kernel, share
from tinygrad_mlp.compiler.codegen.builder import I64, POINTER, FunctionBuilder
from tinygrad_mlp.compiler.codegen.jit import Target


class TransposeKernel(NamedTuple):
    """Copies an array that is contiguous along its last axis, and makes it so along the next."""

    shape: tuple[int, ...]
    source: Strides
    destination: Strides
    itemsize: int
    parts: int = 1

    def write(self, target: Target) -> FunctionBuilder:
        """The kernel's code."""
        dtype = np.dtype(f"f{self.itemsize}")
        side = target.vector_bytes // self.itemsize
        f, (source, destination), part = open_kernel(2)
        longest = self.shape.index(max(self.shape))
        with ExitStack() as loops:
            indices = []
            for axis, n in enumerate(self.shape):
                step = side if axis >= len(self.shape) - 2 else 1
                stretch = share(n, part, self.parts if axis == longest else 1, step)
                indices.append(loops.enter_context(f.loop(*stretch, step)).index)
            args = [
                source.at(offset(indices, self.source), dtype),
                self.source[-2],
                destination.at(offset(indices, self.destination), dtype),
                self.destination[-1],
            ]
            left = [n - index for n, index in zip(self.shape[-2:], indices[-2:], strict=True)]
            if any(n % side for n in self.shape[-2:]):
                args += [n.intrinsic("smin", side) for n in left]
                f.call(f.include(_edge(dtype, side)), args)
            else:
                f.call(f.include(_square(dtype, side)), args)
        return f


@functools.cache
def _square(dtype: np.dtype, side: int) -> FunctionBuilder:
    """Transposes one vector's width each way."""
    f = FunctionBuilder(POINTER, I64, POINTER, I64)
    source, source_stride, destination, destination_stride = f.args
    rows = [source.at(source_stride * i, dtype).load(dtype, side) for i in range(side)]
    half = side // 2
    zipped = [lane // 2 + side * (lane % 2) for lane in range(2 * side)]
    for _ in range(half.bit_length()):  # a perfect shuffle, repeated, is a transposition
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [a.shuffle(b, picks) for a, b in pairs for picks in (zipped[:side], zipped[side:])]
    for i, row in enumerate(rows):
        destination.at(destination_stride * i, dtype).store(row)
    return f


@functools.cache
def _edge(dtype: np.dtype, side: int) -> FunctionBuilder:
    """Transposes a block that may be smaller than a square, by way of the stack."""
    f = FunctionBuilder(POINTER, I64, POINTER, I64, I64, I64)
    source, source_stride, destination, destination_stride, rows, columns = f.args
    square = f.include(_square(dtype, side))
    with f.when(rows.eq(side) & columns.eq(side)):
        f.call(square, f.args[:4])
        f.give()
    block = f.scratch(dtype, side * side)
    mask = f.first_lanes(columns, side)
    with f.loop(0, rows) as row:
        values = source.at(row.index * source_stride, dtype).load(dtype, side, mask)
        block.at(row.index * side, dtype).store(values)
    f.call(square, [block, side, block, side])
    mask = f.first_lanes(rows, side)
    with f.loop(0, columns) as column:
        values = block.at(column.index * side, dtype).load(dtype, side)
        destination.at(column.index * destination_stride, dtype).store(values, mask)
    return f
