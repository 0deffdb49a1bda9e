"""One compiled form of a function, and how it is tied to the caller's tensors on each call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.compiler.capture.recording import Recording, Refusal, is_array
from tinygrad_mlp.compiler.effects import Effects, signature
from tinygrad_mlp.compiler.executable import Executable
from tinygrad_mlp.compiler.gradients import GradientMemory
from tinygrad_mlp.compiler.guards import Guards, Like, Same, slots
from tinygrad_mlp.compiler.memory import aligned_empty
from tinygrad_mlp.compiler.native.runtime import Argument, Header, Status
from tinygrad_mlp.core import tree
from tinygrad_mlp.core.storage import alias_of, store
from tinygrad_mlp.core.tensor import Tensor, wrap

MISS = object()
"""The program does not apply, and nothing has changed."""

_DONE = int(Status.DONE)


class Program:
    """``quick`` runs it if nothing has changed since the last call. ``run`` looks more closely."""

    def __init__(self, recording: Recording) -> None:
        state = self.state = recording.state
        self.arity = len(recording.leaves)
        effects = self.effects = Effects(recording)
        self.executable = Executable(
            [*recording.view_steps, *recording.steps], effects.inputs, effects.outputs
        )
        self.guards = Guards(self.executable)
        self.guards.expect_facts(state.facts)
        self.guards.read_settings(effects.settings)
        self._enter, self._contents = self.guards.enter, state.contents
        self._new = [
            (v.shape, v.dtype) for v, *_ in map(effects.outputs.__getitem__, effects.returned)
        ]
        self._histories = [(r.history, r.which) for r in effects.results if r.history]
        self._is_one_tensor = effects.form is None and effects.results[0].kind == "tensor"
        self._tensors: list[Any] = []
        self._given: list[Any] = []
        self._grads: dict[int, GradientMemory] = {}
        self._bound = self._steady = False
        self._expect(list(recording.leaves))
        self.status = _DONE

    def quick(self, leaves: Sequence[Any]) -> Any:
        """The function's result, or MISS. This is the path of nearly every call."""
        for entry in self._contents:
            if entry.read() != entry.value:
                self.status = Status.STATE_CHANGED
                return MISS
        arrays = [np.empty(shape, dtype) for shape, dtype in self._new]
        nodes = self._histories and self._nodes(leaves, arrays)
        status = self._enter(*leaves, *arrays)
        if status != _DONE and not self._finished(status):
            return MISS
        for action in self.effects.actions:
            action()
        if self._is_one_tensor:
            return wrap(arrays[0], nodes[0] if nodes else None)
        return self._result(leaves, arrays, nodes or {})

    def _nodes(self, leaves: Sequence[Any], arrays: list[np.ndarray]) -> Any:
        if not self._bound or len(leaves) != len(self._given):
            return None  # the guards are going to fail
        return {which: history.start(leaves, arrays[which]) for history, which in self._histories}

    def _finished(self, status: int) -> bool:
        """Make the NumPy calls that a run pauses for. Return whether it reached its end."""
        while status >= 0:
            fits = self.executable.call(status)
            status = self.guards.resume(status + 1) if fits else Status.CHECK_FAILED
        self.status = status
        return status == _DONE

    def _result(self, leaves: Sequence[Any], arrays: list[np.ndarray], nodes: Any) -> Any:
        made: list[Any] = []
        for kind, which, _ in self.effects.results:
            if kind == "tensor":
                made.append(wrap(arrays[which], nodes.get(which)))
            elif kind in ("array", "item"):
                made.append(arrays[which] if kind == "array" else arrays[which].item())
            elif kind == "place":
                made.append(leaves[which] if which < len(leaves) else self._tensors[which])
            elif kind == "grad":
                made.append(
                    self._grads[which].tensor if which in self._grads else self._tensors[which].grad
                )
            else:
                made.append(made[which] if kind == "again" else which)
        form = self.effects.form
        return (
            tuple(made)
            if type(form) is tuple and not any(form) and len(form) == len(made)
            else tree.rebuild(form, made)
        )

    def run(self, leaves: Sequence[Any]) -> Any:
        """As ``quick``, but first see whether what has changed makes any difference."""
        if self.status == Status.STATE_CHANGED:
            if next(self.state.changes(), None):
                return MISS
            self.state.facts = [fact._replace(value=fact.read()) for fact in self.state.facts]
            self.guards.expect_facts(self.state.facts)
        effects = self.effects
        tensors: list[Any] = [wrap(leaf) if is_array(leaf) else leaf for leaf in leaves]
        tensors += effects.fixed
        tensors += [tensors[i]._node and tensors[i]._node.grad for i in effects.grad_readers]
        moved = any(x._alias is not alias for x, alias in effects.aliases.items())
        if moved or signature(tensors) != effects.signature:
            self.status = Status.OTHER_ARGUMENTS
            return MISS
        self.guards.distrust()
        self.guards.hire()
        staged = self._bind(tensors)
        given = list(leaves)
        for place in effects.plain:
            facts, first = effects.signature[place]
            given[place] = given[first] if first < place else _canonical(leaves[place], facts.dtype)
        self._expect(given)
        self.guards.expect_words(())
        try:
            result = self.quick(given)
        finally:
            self.guards.distrust()
        if result is MISS:
            return MISS
        self._publish(tensors, staged)
        if any(kind == "place" and which < len(leaves) for kind, which, _ in effects.results):
            originals = {id(new): old for new, old in zip(given, leaves, strict=True)}
            result = tree.map_leaves(lambda leaf: originals.get(id(leaf), leaf), result)
        self._steady = (
            not staged
            and not effects.flags
            and effects.new_grads.keys().isdisjoint(effects.grad_readers)
        )
        return result

    def settle(self) -> None:
        """After ``run``: let ``quick`` work for as long as the tensors stay as they are."""
        if not self._steady:
            return
        effects, words = self.effects, []
        alive: list[Any] = []
        for place, x in enumerate(self._tensors):
            if isinstance(x, Tensor):
                words += slots(x, "_array", "_node")
                alive += x._array, x._node
                if x._node is not None:
                    words += slots(x._node, "requires_grad", "hooks")
                if (place in effects.writes or x in effects.aliases) and x._alias:
                    words += slots(x, "_alias") + slots(x._alias.storage, "held")
                    alive.append(x._alias)
        for place in (*effects.grad_readers, *effects.new_grads):
            words += slots(self._tensors[place]._node, "grad")
        words += [word for memory in self._grads.values() for word in memory.words()]
        self.guards.expect_words(words, alive)

    def _bind(self, tensors: list[Any]) -> dict[int, np.ndarray]:
        """Point the table at the tensors. Return the copies that stand in for some of them."""
        effects, table = self.effects, self.executable.table
        staged = {}
        for place, rebinds in effects.writes.items():
            x = tensors[place]
            if rebinds or not _make_writable(x):
                staged[place] = np.array(x._array, order="C")
        stretches = []
        for place, slot in effects.reads.items():
            if place not in effects.plain:
                array = tensors[place]._array
                if not isinstance(array, np.ndarray):
                    array = tensors[place]._array = np.asarray(array)
                if place in effects.writes or array.flags.c_contiguous:
                    stretches.append(
                        (*np.lib.array_utils.byte_bounds(array), place in effects.writes)
                    )
                else:
                    staged[place] = np.ascontiguousarray(array)
                table[slot] = staged.get(place, array).ctypes.data
        known, self._grads = self._grads, {}  # ``known`` keeps the memory alive meanwhile
        for place, output in effects.new_grads.items():
            if output is not None:
                value = effects.outputs[output].value
                memory = GradientMemory.of(tensors[place]._leaf(), value.shape, value.dtype)
                self._grads[place], table[len(effects.inputs) + output] = memory, memory.start
                stretches.append((memory.start, memory.start + memory.array.nbytes, True))
        del known
        _refuse_overlaps(stretches)
        self.guards.protect([(start, stop) for start, stop, written in stretches if written])
        for history, _ in self._histories:
            history.bind(tensors, effects.plain)
        self._tensors = [None if i in effects.plain else x for i, x in enumerate(tensors)]
        self._bound = True
        return staged

    def _expect(self, given: list[Any]) -> None:
        effects = self.effects
        expected: list[Any] = [Same(leaf) for leaf in given]
        for place, kind in effects.plain.items():
            facts = effects.signature[place][0]
            kind = Tensor if issubclass(kind, Tensor) else np.ndarray
            first = effects.signature[place][1]
            expected[place] = Like(kind, facts.shape, facts.dtype, effects.reads[first], first)
        for output, (shape, dtype) in zip(effects.returned, self._new, strict=True):
            expected.append(
                Like(np.ndarray, shape, dtype, len(effects.inputs) + output, len(expected))
            )
        if (
            len(given) != len(self._given)
            or any(isinstance(e, Same) for e in expected)
            or not given
        ):
            self.guards.expect_arguments(expected)
        self._given = expected[: len(given)]

    def _publish(self, tensors: list[Any], staged: dict[int, np.ndarray]) -> None:
        """Do what the native code has left to Python."""
        for place, rebinds in self.effects.writes.items():
            if rebinds:
                tensors[place].data = wrap(staged[place])
            elif place in staged:
                store(tensors[place], staged[place])
        for place, flag in self.effects.flags.items():
            tensors[place].requires_grad = flag
        for place in self.effects.new_grads:
            tensors[place]._leaf().grad = (
                self._grads[place].tensor if place in self._grads else None
            )

    def repeat(self, leaves: Sequence[Any], count: int) -> tuple[int, list[np.ndarray]]:
        """Run up to ``count`` times in one native call, on successive rows from ``leaves[0]`` on.

        Return how many runs were done, and their results stacked.
        """
        effects = self.effects
        simple = [r.which for r in effects.results if r.kind == "tensor"] == list(
            range(len(effects.results))
        )
        if not simple or effects.actions or self.executable.calls or self._contents:
            return 0, []
        stacks = [np.empty((count, *shape), dtype) for shape, dtype in self._new]
        header, rows = self.guards.header, self.guards.arguments
        moving = [0, *range(len(leaves), len(rows))]
        rows[moving, Argument.ADVANCE] = rows[moving, Argument.NBYTES]
        header[Header.REPEATS] = count
        try:
            status = self._enter(*leaves, *[stack[0, ...] for stack in stacks])
            done = count if status == _DONE else count - int(header[Header.REPEATS])
        finally:
            header[Header.REPEATS] = 1
        return done, [stack[:done] for stack in stacks]


def _canonical(leaf: Any, dtype: np.dtype) -> Any:
    """A plain argument as native code wants it."""
    array = np.asarray(leaf._array if isinstance(leaf, Tensor) else leaf, order="C").view(dtype)
    return wrap(array) if isinstance(leaf, Tensor) else array


def _make_writable(x: Tensor) -> bool:
    """Give ``x`` aligned memory that no graph holds. Return whether native code can write there."""
    storage = alias_of(x).storage
    if not storage.array.flags.c_contiguous or alias_of(x).path is not None:
        return False
    if storage.held:
        own = aligned_empty(storage.array.shape, storage.array.dtype)
        own[...] = storage.array
        storage.move(own)
        storage.held = False
    return bool(storage.array.flags.writeable)


def _refuse_overlaps(stretches: list[tuple[int, int, bool]]) -> None:
    reach = {False: 0, True: 0}  # how far the stretches so far extend: read ones, written ones
    for start, stop, written in sorted(stretches):
        if start < stop and (start < reach[True] or (written and start < reach[False])):
            raise Refusal("it writes to memory that another of its inputs shares")
        reach[written] = max(reach[written], stop)
