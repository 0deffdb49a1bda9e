"""The kernel that runs other kernels again and again, moving their arrays on each time."""

from __future__ import annotations

from typing import Any, NamedTuple

from tinygrad_mlp.compiler.codegen.body import offset, open_kernel, share
from tinygrad_mlp.compiler.codegen.builder import POINTER, FunctionBuilder
from tinygrad_mlp.compiler.codegen.jit import Target


class RepeatKernel(NamedTuple):
    """Runs ``kernels`` in turn, for each step of each chunk. Threads share the chunks.

    Its arrays are those of the kernels, then a table, and then ``room`` bytes for each part. The
    table's four rows hold the bytes that each array moves with the chunk, the step, an odd step
    and the part.
    """

    chunks: int
    steps: int
    #: Each kernel, and how many arrays it has.
    kernels: tuple[tuple[Any, int], ...]
    parts: int = 1

    @property
    def room(self) -> int:
        """Whole cache lines, for the addresses of the arrays at the current step."""
        return -(-sum(count for _, count in self.kernels) // 8) * 64

    def write(self, target: Target) -> FunctionBuilder:
        """The kernel's code."""
        f, _, part = open_kernel(0)
        total = sum(count for _, count in self.kernels)
        table = f.args[0].at(total).load(POINTER)
        current = f.args[0].at(total + 1).load(POINTER).at(part * (self.room // 8))
        distinct = dict.fromkeys(kernel for kernel, _ in self.kernels)
        names = {kernel: f.include(kernel.write(target)) for kernel in distinct}
        with f.loop(*share(self.chunks, part, self.parts)) as chunk, f.loop(0, self.steps) as step:
            with f.loop(0, total) as array:
                moves = [table.at(array.index + row * total).load() for row in range(4)]
                moved = offset([chunk.index, step.index, step.index & 1, part], moves)
                current.at(array.index).store(f.args[0].at(array.index).load() + moved)
            first = 0
            for kernel, count in self.kernels:
                f.call(names[kernel], [current.at(first), 0])
                first += count
        return f
