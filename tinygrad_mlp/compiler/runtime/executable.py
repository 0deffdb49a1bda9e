"""A trace turned into kernels and the memory that they work in. It knows arrays, not tensors."""

from __future__ import annotations

import ctypes
import itertools
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.compiler.codegen.jit import Library, Target, host
from tinygrad_mlp.compiler.ir.graph import IRGraph, IRNode, Shape
from tinygrad_mlp.compiler.ir.lower import NumpyCall, lower
from tinygrad_mlp.compiler.ir.repeats import rolled
from tinygrad_mlp.compiler.schedule.loops import plan_graph
from tinygrad_mlp.compiler.schedule.memory import Uses
from tinygrad_mlp.compiler.schedule.plan import Access, Buffer, Planner, Task
from tinygrad_mlp.core.storage import aligned_empty
from tinygrad_mlp.support import progress
from tinygrad_mlp.support.collector import collector_paused
from tinygrad_mlp.support.threads import get_num_threads
from tinygrad_mlp.trace.script import on_arrays
from tinygrad_mlp.trace.steps import Step, Value

CANARY = 0xA5


@dataclass
class Options:
    """Settings for testing the compiler itself."""

    #: Generate code for this processor instead of the host's.
    target: Target | None = None
    #: Leave this many bytes round each buffer, for ``Executable.canaries_intact``.
    gap: int = 0


options = Options()


class Output(NamedTuple):
    """A value that the caller wants."""

    value: Value
    #: Whether it goes to memory that must stay as it was if the run is abandoned.
    is_state: bool = False
    #: The input whose memory it replaces.
    replaces: Value | None = None


class Executable:
    """Native steps and NumPy calls, on the arrays whose addresses the caller puts in ``table``.

    That has a slot for each input, then one for each output (unused if it replaces an input). All
    those arrays are in C order.
    """

    @collector_paused()  # it would walk the growing graph again and again
    def __init__(
        self, steps: Iterable[Step], inputs: Sequence[Value], outputs: Sequence[Output]
    ) -> None:
        target = options.target or host()
        self.tasks, slots = _plan(steps, inputs, outputs, target)
        self.table = np.zeros(len(inputs) + len(outputs), np.int64)
        self._offsets, size = Uses(self.tasks).pack(slots, options.gap)
        self.nbytes = size
        self._arena = aligned_empty((size,), np.dtype(np.uint8))
        if options.gap:
            self._arena.fill(CANARY)
        for buffer, start in self._offsets.items():
            if buffer.data is not None:
                self._arena[start : start + buffer.nbytes] = buffer.data.reshape(-1).view(np.uint8)
                buffer.data = None

        arrays = [array for task in self.tasks for array in task.arrays]
        self._pointers = np.zeros(len(arrays), np.int64)
        pointers, arena, table = (a.ctypes.data for a in (self._pointers, self._arena, self.table))
        #: Rows of ``Header.LINKS``.
        self.links = []
        for i, (buffer, start, _, dtype) in enumerate(arrays):
            if buffer in slots:
                link = pointers + 8 * i, table + 8 * slots[buffer], start * dtype.itemsize
                self.links.append(link)
            else:
                self._pointers[i] = arena + self._offsets[buffer] + start * dtype.itemsize
        self._firsts = [0, *itertools.accumulate(len(task.arrays) for task in self.tasks)]

        # A long loop repeats a few kernels, which are slow to hash.
        works = {id(task.work): task.work for task in self.tasks}
        kernels = [work for work in works.values() if not isinstance(work, NumpyCall | None)]
        self._code = _compiled(kernels, target)
        addresses = {id(kernel): self._code[kernel].address for kernel in kernels}
        rows = []
        for task, first in zip(self.tasks, self._firsts, strict=False):
            if isinstance(task.work, NumpyCall | None):
                rows.append((0, 0 if task.work else pointers + 8 * first, 0))
            else:
                rows.append((addresses[id(task.work)], pointers + 8 * first, task.work.parts))
        #: Rows of ``launcher.StepRow``.
        self.steps = np.array(rows, np.int64).reshape(-1, 3)
        self.threads = int(self.steps[:, 2].max(initial=1))
        self.calls = [task.work for task in self.tasks if isinstance(task.work, NumpyCall)]

    def call(self, index: int) -> bool:
        """Do the NumPy call at which a run paused. Return whether the run can go on."""
        task = self.tasks[index]
        assert isinstance(task.work, NumpyCall)
        step = task.work.step
        addresses = self._pointers[self._firsts[index] : self._firsts[index + 1]].tolist()
        *args, out = map(_array, task.arrays, addresses, [v.shape for v in (*step.args, step.out)])
        try:
            result = on_arrays(step, args)
        except Exception:
            return False  # the plain function will raise it again, where it can be caught
        if (result.shape, result.dtype) != (out.shape, out.dtype):
            return False
        out[...] = result
        return True

    def canaries_intact(self) -> bool:
        """Whether the gaps between the buffers are untouched."""
        untouched = self._arena == CANARY
        for buffer, start in self._offsets.items():
            untouched[start : start + buffer.nbytes] = True
        return bool(untouched.all())


_ANY_SIZE = ctypes.c_char * 2**46  # one type for all, as ctypes never frees the ones that it makes


def _array(array: Access, address: int, shape: Shape) -> np.ndarray:
    start, strides = (
        array.start * array.dtype.itemsize,
        [s * array.dtype.itemsize for s in array.strides],
    )
    memory: Any = _ANY_SIZE.from_address(address - start)
    return np.ndarray(shape, array.dtype, memory, start, strides)


def _plan(
    steps: Iterable[Step], inputs: Sequence[Value], outputs: Sequence[Output], target: Target
) -> tuple[list[Task], dict[Buffer, int]]:
    """The tasks, and the slot of each buffer that is the caller's."""
    graph = IRGraph()
    sources = {value: graph.new("input", "", (), value.shape, value.dtype) for value in inputs}
    steps = progress.counted("simplifying", rolled(list(steps), [out.value for out in outputs]))
    view_of = lower(graph, steps, {v: view for v, view in sources.items() if 0 not in v.shape})
    results: dict[IRNode, int] = {}
    overwrites: dict[IRNode, IRNode | None] = {}
    for slot, (value, is_state, replaces) in enumerate(outputs, len(inputs)):
        if 0 not in value.shape:
            view = view_of(value)
            in_memory = view.is_whole and view.node.kind in ("reduce", "put", "call")
            own = in_memory and not is_state and view.node not in results
            node = (graph.dense(view) if own else graph.copy(view)).node
            results[node] = slot
            if is_state:
                overwrites[node] = sources[replaces].node if replaces else None

    planner = Planner(target, get_num_threads())
    plan_graph(planner, graph, results, overwrites)

    slots = {planner.home(view.node).buffer: slot for slot, view in enumerate(sources.values())}
    uses = Uses(planner.tasks)
    for node, slot in results.items():
        new, replaced = planner.home(node), overwrites.get(node)
        old = planner.home(replaced).buffer if replaced else None
        if node in overwrites and not uses.can_overwrite(old, new.buffer):
            final = new._replace(buffer=Buffer(new.buffer.nbytes))
            planner.copy(node.shape, new, final)
            new = final
        slots[new.buffer] = slots[old] if old else slot
    return planner.tasks, slots


@dataclass(eq=False)
class _Code:
    address: int
    library: Library


# Programs share the code of equal kernels. It is freed with the last of them, but for that of the
# latest few compilations, so that fitting many models of one shape compiles once.
_living: weakref.WeakValueDictionary[Any, _Code] = weakref.WeakValueDictionary()
_latest: deque[list[_Code]] = deque(maxlen=8)
# LLVM's fixed cost is half a kernel's, and it can neither report progress nor be interrupted.
_LIBRARY_KERNELS = 48


def _compiled(kernels: list[Any], target: Target) -> dict[Any, _Code]:
    code: dict[Any, Any] = {kernel: _living.get((kernel, target)) for kernel in kernels}
    missing = [kernel for kernel in code if code[kernel] is None]
    for start in range(0, len(missing), _LIBRARY_KERNELS):
        progress.note("writing kernels", start, len(missing))
        batch = {f"kernel{i}": k for i, k in enumerate(missing[start : start + _LIBRARY_KERNELS])}
        library = Library({name: kernel.write(target) for name, kernel in batch.items()}, target)
        for name, kernel in batch.items():
            code[kernel] = _living[kernel, target] = _Code(library.addresses[name], library)
    if missing:
        _latest.append(list(code.values()))
    return code
