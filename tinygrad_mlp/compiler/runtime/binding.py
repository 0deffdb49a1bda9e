"""Binding a program to the caller's tensors, and guarding that binding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tinygrad_mlp.compiler.frontend.allowed import IMMUTABLE
from tinygrad_mlp.compiler.frontend.arguments import is_array
from tinygrad_mlp.compiler.frontend.facts import strides_of
from tinygrad_mlp.compiler.frontend.refusal import Refusal
from tinygrad_mlp.compiler.runtime.gradients import GradientBuffer
from tinygrad_mlp.compiler.runtime.guards import Guards, Like, Same, slot, slots
from tinygrad_mlp.compiler.runtime.signature import Signature, describe
from tinygrad_mlp.core.node import Node
from tinygrad_mlp.core.storage import alias_of, aligned_empty, store
from tinygrad_mlp.core.tensor import Tensor, wrap


class Binding:
    """Fills in a program's table and guards from the tensors at its sources (see ``signature``)."""

    def __init__(self, signature: Signature, guards: Guards, table: np.ndarray) -> None:
        self.signature, self.guards, self.table = signature, guards, table
        #: The tensor at each source, but for the plain arguments.
        self.tensors: list[Any] = []
        #: What ``.grad`` is after a run, for each leaf whose gradient is written.
        self.new_grads: list[tuple[Node, GradientBuffer | None]] = []
        #: What it is before a run, for each leaf whose gradient is read.
        self._old_grads: list[tuple[Node, Any]] = []
        #: Copies that stand in for tensors whose memory native code cannot use.
        self._staged: dict[int, np.ndarray] = {}
        #: The slots of the tensors that are only read. Native code finds their arrays as it does an
        #: argument's, so an eager optimiser may replace those between calls.
        self._read_only: dict[int, int] = {}
        #: The array that each tensor showed when it was bound. The table points into these, so they
        #: must outlive any run, whatever another thread does to the tensors.
        self._arrays: dict[int, Any] = {}
        self._others: list[Tensor] = []
        self._written: list[tuple[int, int]] = []
        self._constants: dict[int, Any] = {}  # the objects that stand for equal numbers and text
        self._expected: list[Any] | None = None

    def matching_tensors(self, leaves: Sequence[Any]) -> list[Any] | None:
        """The tensor at each source, if all are of the kinds that the program was made for."""
        signature = self.signature
        tensors: list[Any] = [wrap(leaf) if is_array(leaf) else leaf for leaf in leaves]
        tensors += signature.captured
        grads = [tensors[i]._node and tensors[i]._node.grad for i in signature.grad_readers]
        if any(isinstance(grad, Tensor) and vars(grad) for grad in grads):
            return None
        tensors += grads
        moved = any(x._alias is not alias for x, alias in signature.aliases.items())
        forms = describe([wrap(x._array) if type(x) is GradientBuffer else x for x in tensors])
        return None if moved or forms != signature.forms else tensors

    def bind(self, tensors: list[Any]) -> bool:
        """Point the table at the tensors. Return False if another thread has changed one's form."""
        signature, table = self.signature, self.table
        staged = self._staged = {}
        ranges = self._bind_gradients(tensors)
        for source in signature.flags:
            tensors[source]._leaf()  # so that a result's node can refer to it
        for source, rebinds in signature.writes.items():
            if tensors[source] is not None and (rebinds or not _make_writable(tensors[source])):
                staged[source] = np.array(tensors[source]._array, order="C")
        self._read_only, self._arrays = {}, {}
        for source, position in signature.reads.items():
            if tensors[source] is None:
                continue
            if type(tensors[source]._array) is not np.ndarray:
                tensors[source]._array = np.asarray(tensors[source]._array)
            array, facts = np.asarray(tensors[source]._array), signature.forms[source][0]
            forms = [(a.shape, a.dtype) for a in (array, staged.get(source, array), facts)]
            if len(set(forms)) > 1 or strides_of(array) != facts.strides:
                return False
            if source in signature.plain:
                ranges += [] if array.flags.c_contiguous else [(*byte_bounds(array), False)]
                continue
            written = source in signature.writes
            if not written and array.flags.c_contiguous:
                self._read_only[source] = position
            else:
                self._arrays[source] = array
            ranges.append((*byte_bounds(array), written))
            if source not in staged and not array.flags.c_contiguous:
                staged[source] = np.array(array, order="C")
            table[position] = staged.get(source, array).ctypes.data
        _refuse_overlaps(ranges)
        self._written = [(start, stop) for start, stop, written in ranges if written]
        self.guards.protect(self._written)
        self.tensors = [None if i in signature.plain else x for i, x in enumerate(tensors)]
        shapes = {signature.forms[source][0].shape for source in signature.plain}
        self._others = [
            x
            for x in self.tensors
            if isinstance(x, Tensor) and x._node is None and x.shape in shapes
        ]
        self.guards.exclude(self._others)
        return True

    def _bind_gradients(self, tensors: list[Any]) -> list[tuple[int, int, bool]]:
        """Point the table at the gradient buffers, and return the memory that those take up.

        A buffer among ``tensors`` is replaced by None, or by a copy if it cannot be used as it is.
        """
        signature, ranges = self.signature, []
        self._old_grads, self.new_grads = [], []

        def use(buffer: GradientBuffer, position: int, written: bool) -> None:
            self.table[position] = buffer._array.ctypes.data
            ranges.append((*byte_bounds(buffer._array), written))

        first = len(tensors) - len(signature.grad_readers)
        for source, owner in enumerate(signature.grad_readers, first):
            leaf, grad = tensors[owner]._leaf(), tensors[source]
            overwritten = signature.new_grads.get(owner) is not None
            if type(grad) is GradientBuffer and (
                overwritten or source in signature.needed_as_tensors
            ):
                grad = tensors[source] = leaf.grad = grad.copy()
            elif type(grad) is GradientBuffer:
                tensors[source] = None
                if source in signature.reads:
                    use(grad, signature.reads[source], source in signature.writes)
                if source in signature.writes:  # ``.grad`` may be read, and so replaced, in mid-run
                    self.new_grads.append((leaf, grad))
            self._old_grads.append((leaf, grad))
        for owner, output in signature.new_grads.items():
            leaf, buffer = tensors[owner]._leaf(), None
            if output is not None:
                value = signature.outputs[output].value
                buffer = GradientBuffer.of(leaf, value.shape, value.dtype)
                use(buffer, len(signature.inputs) + output, True)
            self.new_grads.append((leaf, buffer))
        self.guards.expect_gradients(self.new_grads)
        return ranges

    def normalised(self, leaves: Sequence[Any]) -> tuple[Any, ...] | None:
        """The leaves in C order, or None if one of them needs a new binding."""
        given = [self._constants.get(source, leaf) for source, leaf in enumerate(leaves)]
        for source in self.signature.plain:
            facts, first = self.signature.forms[source]
            leaf, is_tensor = leaves[source], isinstance(leaves[source], Tensor)
            is_other = is_tensor and (leaf._node or any(leaf is x for x in self._others))
            if leaf is not leaves[first] or is_other:
                return None
            array = np.asarray(leaf._array if is_tensor else leaf)
            if not array.flags.c_contiguous:  # native code can check the others itself
                low, high = byte_bounds(array) if self._written else (0, 0)
                if any(low < stop and start < high for start, stop in self._written):
                    return None
                array = array.copy()
            array = array.view(facts.dtype)
            given[source] = given[first] if first < source else wrap(array) if is_tensor else array
        return tuple(given)

    def arguments(self, leaves: Sequence[Any]) -> tuple[Any, ...]:
        """The normalised leaves. From now on the guards expect arguments of the same kinds."""
        self._constants = {i: leaf for i, leaf in enumerate(leaves) if type(leaf) in IMMUTABLE}
        signature, given = self.signature, self.normalised(leaves) or tuple(leaves)
        expected: list[Any] = [Same(leaf) for leaf in leaves]
        for source in signature.plain:
            (_, shape, dtype, *_), first = signature.forms[source]
            kind = type(given[source])
            expected[source] = Like(kind, shape, dtype, signature.reads[first], first)
        for output in signature.returned:
            value, position = signature.outputs[output].value, len(signature.inputs) + output
            expected.append(Like(np.ndarray, value.shape, value.dtype, position, len(expected)))
        for source, position in self._read_only.items():
            x, (kind, shape, dtype, *_) = self.tensors[source], signature.forms[source][0]
            expected.append(Like(kind, shape, dtype, position, 0, x._node, x))
        # Objects are compared by identity, as ``==`` means something else to a tensor.
        described = [
            id(x.thing) if isinstance(x, Same) else (*x[:-1], id(x.dtype), id(x.fixed))
            for x in expected
        ]
        if described != self._expected:
            self.guards.expect_arguments(expected)
            self._expected = described
        return given

    def write_back(self) -> None:
        """After a run: give the staged copies' values to the tensors that they stand in for."""
        signature, tensors = self.signature, self.tensors
        for source, rebinds in signature.writes.items():
            if rebinds:
                tensors[source].data = wrap(self._staged[source])
            elif source in self._staged:
                store(tensors[source], self._staged[source])

    def guard_tensors(self) -> None:
        """Let the guards pass for as long as the tensors stay as they are now."""
        signature = self.signature
        if self._staged or signature.flags:
            return  # Python has to look at the tensors on every call
        words = [slot(leaf, "grad", grad) for leaf, grad in self._old_grads]
        alive: list[Any] = [*self._old_grads]
        for source, x in enumerate(self.tensors):
            if isinstance(x, Tensor):
                if source not in self._read_only:
                    array = self._arrays.get(source, x._array)
                    words += [slot(x, "_array", array), *slots(x, "_node")]
                    alive += array, x._node
                if (node := x._node) is not None:
                    words += slots(node, "requires_grad", "hooks", "name")
                    alive += node, node.hooks, node.name
                if (source in signature.writes or x in signature.aliases) and x._alias:
                    alias = x._alias
                    held = alias.storage.held and source not in signature.writes
                    words += [slot(x, "_alias", alias), slot(alias.storage, "held", held)]
                    alive.append(alias)
        self.guards.expect_words(words, alive)


def _make_writable(x: Tensor) -> bool:
    """Give ``x`` aligned memory that no graph holds. Return whether native code can write there."""
    storage = alias_of(x).storage
    if not storage.array.flags.c_contiguous or storage.has_copies or alias_of(x).path is not None:
        return False
    if storage.held:
        own = aligned_empty(storage.array.shape, storage.array.dtype)
        own[...] = storage.array
        storage.move(own)
        storage.held = False
    return bool(storage.array.flags.writeable)


def _refuse_overlaps(ranges: list[tuple[int, int, bool]]) -> None:
    reach = {False: 0, True: 0}  # how far the ranges so far extend: read ones, written ones
    for start, stop, written in sorted(ranges):
        if start < stop and (start < reach[True] or (written and start < reach[False])):
            raise Refusal("it writes to memory that another of its inputs shares")
        reach[written] = max(reach[written], stop)
