"""One compiled structure of a function: running it, and making its results."""

from __future__ import annotations

from typing import Any

import numpy as np

from tinygrad_mlp.compiler.frontend.recording import Recording
from tinygrad_mlp.compiler.runtime.binding import Binding
from tinygrad_mlp.compiler.runtime.differentiation import Compiler
from tinygrad_mlp.compiler.runtime.executable import Executable
from tinygrad_mlp.compiler.runtime.guards import Guards
from tinygrad_mlp.compiler.runtime.launcher import Argument, Header, Status
from tinygrad_mlp.compiler.runtime.signature import Signature
from tinygrad_mlp.core.tensor import Tensor, as_tensor, wrap
from tinygrad_mlp.core.views import apply_view
from tinygrad_mlp.interop.graph_array import as_array
from tinygrad_mlp.support import tree

MISS = object()
"""The program does not apply, and nothing has changed."""

_DONE, _SET_GRADIENTS = int(Status.DONE), int(Status.SET_GRADIENTS)


class Program:
    """The native code for one kind of call, with its guards.

    ``quick`` runs it if the guards pass. ``run`` also brings the guards and the binding up to date.
    """

    def __init__(self, recording: Recording, compile: Compiler) -> None:
        """``compile`` is for the backward pass of a result that gets differentiated."""
        self.state, self.arity = recording.state, len(recording.leaves)
        signature = self.signature = Signature(recording, compile)
        steps = [*recording.view_steps, *recording.trace.steps]
        self.executable = Executable(steps, signature.inputs, signature.outputs)
        self.guards = Guards(self.executable)
        self.guards.read_settings(signature.settings)
        self.binding = Binding(signature, self.guards, self.executable.table)
        self.binding.arguments(recording.leaves)
        #: How the last attempt ended, if it missed.
        self.status: int = Status.STATE_CHANGED
        self._enter = self.guards.enter
        values = [signature.outputs[output].value for output in signature.returned]
        self._new = [(value.shape, value.dtype) for value in values]
        #: The shape, dtype and node of the result, if it is one tensor and all there is to do.
        self._simple: tuple[Any, ...] | None = None

    def quick(self, leaves: tuple[Any, ...], originals: tuple[Any, ...] = ()) -> Any:
        """The function's result, or MISS. This is the path of nearly every call.

        If ``leaves`` are normalised copies, a result that is an argument comes from ``originals``.
        """
        if self.state.contents and not self._contents_hold():
            return MISS
        if self._simple is not None:
            shape, dtype, node = self._simple
            array = np.empty(shape, dtype)
            status = self._enter(*leaves + (array,))  # noqa: RUF005  (quicker)
            return wrap(array, node) if status == _DONE or self._finished(status) else MISS
        signature, tensors = self.signature, self.binding.tensors
        arrays = [np.empty(shape, dtype) for shape, dtype in self._new]
        # A node keeps the inputs as they are before the run. If it cannot, the guards will fail.
        saved = []
        if signature.result_ops and (len(leaves), len(tensors)) == (
            self.arity,
            len(signature.forms),
        ):
            saved = [(which, op, op.save(leaves)) for which, op in signature.result_ops.items()]
        if not self._finished(self._enter(*leaves, *arrays)):
            return MISS
        for source, flag in signature.flags.items():
            tensors[source].requires_grad = flag
        for _, holder, key, value, _ in signature.switches:
            holder[key] = value
        for action in signature.actions:
            action()
        recorded: dict[int, Tensor] = {}
        for which, op, operands in saved:
            recorded[which] = op.record(operands, recorded, arrays[which])
        return self._result(originals or leaves, arrays, recorded)

    def _contents_hold(self) -> bool:
        """Check the part of Python's state that native code cannot."""
        for entry in self.state.contents:
            if not entry.holds():
                self.status = Status.STATE_CHANGED
                return False
        return True

    def _finished(self, status: int) -> bool:
        """Do what a run has left to Python: NumPy calls, and ``.grad``. Return if it is done."""
        if status >= 0:
            status = self.guards.complete(status)
            status = _SET_GRADIENTS if status == _DONE else status
        if status == _SET_GRADIENTS:
            for leaf, grad in self.binding.new_grads:
                leaf.grad = grad
            status = _DONE
        self.status = status
        return status == _DONE

    def _result(
        self, leaves: tuple[Any, ...], arrays: list[np.ndarray], recorded: dict[int, Tensor]
    ) -> Any:
        made: list[Any] = []
        tensors = self.binding.tensors
        for kind, which in self.signature.results:
            if kind == "tensor":
                made.append(recorded[which] if which in recorded else wrap(arrays[which]))
            elif kind == "leaf":
                made.append(wrap(arrays[which[0]]).requires_grad_(which[1]))
                made[-1].name = which[2]
            elif kind in ("array", "item"):
                made.append(arrays[which] if kind == "array" else arrays[which].item())
            elif kind == "source":
                made.append(leaves[which] if which < len(leaves) else tensors[which])
            elif kind == "view":
                source, views = which
                x = as_tensor(leaves[source] if source < len(leaves) else tensors[source])
                for op, indices, params in views:
                    x = apply_view(op, x, *[wrap(arrays[i]) for i in indices], **params)
                made.append(x)
            elif kind == "grad":
                made.append(tensors[which].grad)
            else:
                made.append(made[which] if kind == "again" else which)
        for i in self.signature.graph_arrays:
            made[i] = as_array(made[i])
        structure = self.signature.structure
        if structure is None:
            return made[0]
        is_flat = type(structure) is tuple and structure == (None,) * len(made)
        return tuple(made) if is_flat else tree.rebuild(structure, made)

    def run(self, leaves: tuple[Any, ...]) -> Any:
        """As ``quick``, but first guard and bind again, if the program still fits the call."""
        if self.status == Status.STATE_CHANGED and not (
            self._contents_hold() and self.guards.expect_facts(self.state.facts)
        ):
            return MISS
        given = self.status == Status.OTHER_ARGUMENTS and self.binding.normalised(leaves)
        if given and (result := self.quick(given, leaves)) is not MISS:
            return result
        if self.status == Status.CHECK_FAILED and given:
            return MISS
        tensors = self.binding.matching_tensors(leaves)
        if tensors is None:
            self.status = Status.OTHER_ARGUMENTS
            return MISS
        self.guards.invalidate()
        self.guards.start_workers()
        if not self.binding.bind(tensors):
            return MISS
        for result_op in self.signature.result_ops.values():
            result_op.bind(self.binding.tensors)
        given = self.binding.arguments(leaves)
        self._simple = self._simple_result()
        self.guards.expect_words(())
        try:
            result = self.quick(given, leaves)
        finally:
            self.guards.invalidate()
        if result is MISS:
            return MISS
        self.binding.write_back()
        self.binding.guard_tensors()
        return result

    def _has_python_effects(self) -> bool:
        return bool(self.signature.actions or self.signature.switches or self.signature.flags)

    def _simple_result(self) -> tuple[Any, ...] | None:
        signature, op = self.signature, self.signature.result_ops.get(0)
        is_one_tensor = signature.structure is None and signature.results[0].kind == "tensor"
        is_one_tensor &= not signature.graph_arrays
        if not is_one_tensor or self._has_python_effects() or (op and op.node is None):
            return None
        return *self._new[0], op and op.node

    def repeat(self, leaves: tuple[Any, ...], count: int) -> tuple[int, list[np.ndarray]]:
        """Run up to ``count`` times in one native call, on successive rows from ``leaves[0]`` on.

        Return how many runs were done, and their results stacked.
        """
        signature = self.signature
        replaces_grads = signature.new_grads.keys() & signature.grad_readers
        needs_python = self._has_python_effects() or replaces_grads or self.executable.calls
        only_tensors = all(result.kind == "tensor" for result in signature.results)
        if needs_python or not only_tensors or not self._contents_hold():
            return 0, []
        stacks = [np.empty((count, *shape), dtype) for shape, dtype in self._new]
        header, rows = self.guards.header, self.guards.arguments
        moving = [0, *range(len(leaves), len(leaves) + len(stacks))]
        rows[moving, Argument.ADVANCE] = rows[moving, Argument.NBYTES]
        header[Header.REPEATS] = count
        try:
            status = self._enter(*leaves, *[stack[0, ...] for stack in stacks])
            done = count if self._finished(status) else count - int(header[Header.REPEATS])
        finally:
            header[Header.REPEATS] = 1
        return done, [stack[:done] for stack in stacks]
