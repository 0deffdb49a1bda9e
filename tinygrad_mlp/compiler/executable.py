"""A trace turned into kernels and the memory that they work in. It knows arrays, not tensors."""

from __future__ import annotations

import ctypes
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.compiler.fuse import fuse
from tinygrad_mlp.compiler.graph import Graph, Node, Shape, live_nodes
from tinygrad_mlp.compiler.lower import Call, lower
from tinygrad_mlp.compiler.memory import Uses, aligned_empty
from tinygrad_mlp.compiler.native import threads
from tinygrad_mlp.compiler.native.jit import Library, Target, host
from tinygrad_mlp.compiler.plan import Access, Buffer, Planner
from tinygrad_mlp.core.modes import quiet
from tinygrad_mlp.core.trace import Step, Value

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
    """Native steps and NumPy calls. ``table`` holds the address of each buffer.

    The caller fills in the first slots before a run: one for each input, then one for each output
    (unused if it replaces an input). All those arrays are in C order.
    """

    def __init__(
        self, steps: Iterable[Step], inputs: Sequence[Value], outputs: Sequence[Output]
    ) -> None:
        self.target = options.target or host()
        planner, slots = _plan(steps, inputs, outputs, self.target)
        self.tasks = planner.tasks
        offsets, size = Uses(self.tasks).pack(slots, options.gap)
        self._arena, self._offsets = aligned_empty((size,), np.dtype(np.uint8)), offsets
        if options.gap:
            self._arena.fill(CANARY)
        self._slots, first = slots, len(inputs) + len(outputs)
        self.table = np.zeros(first + len(offsets), np.int64)
        self.table[first:] = np.array([*offsets.values()], np.int64) + self._arena.ctypes.data
        for slot, (buffer, start) in enumerate(offsets.items(), first):
            slots[buffer] = slot
            if buffer.data is not None:
                self._arena[start : start + buffer.nbytes] = buffer.data.reshape(-1).view(np.uint8)
                buffer.data = None

        pairs = [
            (slots[array.buffer], array.start * array.dtype.itemsize)
            for task in self.tasks
            for array in task.arrays
        ]
        self._pairs = np.array(pairs, np.int64)
        kernels = [task.work for task in self.tasks if not isinstance(task.work, Call | None)]
        self._code = _compiled(kernels, self.target)
        rows, pointers = [], self._pairs.ctypes.data
        for task in self.tasks:
            if isinstance(task.work, Call | None):
                rows.append((0, 0 if task.work else pointers, 0))
            else:
                rows.append((self._code[task.work].address, pointers, task.work.parts))
            pointers += 16 * len(task.arrays)
        #: Rows of ``runtime.Step``.
        self.steps = np.array(rows, np.int64).reshape(-1, 3)
        self.threads = int(self.steps[:, 2].max(initial=1))
        self.calls = [task.work for task in self.tasks if isinstance(task.work, Call)]

    def call(self, index: int) -> bool:
        """Do the NumPy call at which a run paused. Return whether its result fits."""
        task = self.tasks[index]
        assert isinstance(task.work, Call)
        step = task.work.step
        *args, out = map(self._array, task.arrays, [v.shape for v in (*step.args, step.out)])
        result = quiet.copy().run(step.op.forward, *args, **step.params)
        if (result.shape, result.dtype) != (out.shape, out.dtype):
            return False
        out[...] = result
        return True

    def _array(self, array: Access, shape: Shape) -> np.ndarray:
        if 0 in shape:
            return np.empty(shape, array.dtype)
        memory = _ANY_SIZE.from_address(int(self.table[self._slots[array.buffer]]))
        size = array.dtype.itemsize
        return np.ndarray(
            shape, array.dtype, memory, array.start * size, [s * size for s in array.strides]
        )

    def canaries_intact(self) -> bool:
        """Whether the gaps between the buffers are untouched."""
        untouched = self._arena == CANARY
        for buffer, start in self._offsets.items():
            untouched[start : start + buffer.nbytes] = True
        return bool(untouched.all())


_ANY_SIZE = ctypes.c_char * 2**46  # one type for all, as ctypes never frees the ones that it makes


def _plan(
    steps: Iterable[Step], inputs: Sequence[Value], outputs: Sequence[Output], target: Target
) -> tuple[Planner, dict[Buffer, int]]:
    """The tasks, and the slot of each buffer that is the caller's."""
    graph = Graph()
    sources = {value: graph.new("input", "", (), value.shape, value.dtype) for value in inputs}
    view_of = lower(graph, steps, {v: view for v, view in sources.items() if 0 not in v.shape})
    results: dict[Node, int] = {}
    overwrites: dict[Node, Node | None] = {}
    for slot, (value, is_state, replaces) in enumerate(outputs, len(inputs)):
        if 0 not in value.shape:
            view = view_of(value)
            stored = view.is_whole and view.node.kind in ("reduce", "put", "call")
            own = stored and not is_state and view.node not in results
            node = (graph.dense(view) if own else graph.copy(view)).node
            results[node] = slot
            if is_state:
                overwrites[node] = sources[replaces].node if replaces else None

    groups = fuse(live_nodes(graph, results), overwrites)
    home = {node: group for group in groups for node in group.nodes}
    stored = {
        arg.node for node in home for arg in node.args if home.get(arg.node) is not home[node]
    }
    planner = Planner(target, threads.get_num_threads())
    for group in groups:
        planner.add(group, {node for node in group.nodes if node in stored or node in results})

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
    return planner, slots


@dataclass(eq=False)
class _Code:
    address: int
    library: Library


# Programs share the code of equal kernels. It is freed with the last of them, but for that of the
# latest few compilations, so that fitting many models of one shape compiles once.
_living: weakref.WeakValueDictionary[Any, _Code] = weakref.WeakValueDictionary()
_latest: deque[list[_Code]] = deque(maxlen=8)


def _compiled(kernels: list[Any], target: Target) -> dict[Any, _Code]:
    code = {kernel: _living.get((kernel, target)) for kernel in kernels}
    missing = {f"kernel{i}": kernel for i, kernel in enumerate(code) if code[kernel] is None}
    if missing:
        library = Library({name: kernel.write(target) for name, kernel in missing.items()}, target)
        for name, kernel in missing.items():
            code[kernel] = _living[kernel, target] = _Code(library.addresses[name], library)
        _latest.append(list(code.values()))
    return code
