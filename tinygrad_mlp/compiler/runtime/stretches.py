"""Native code for one stretch of replayed ops. Every array is an argument, so it has no guards."""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.compiler import cpython
from tinygrad_mlp.compiler.codegen import jit
from tinygrad_mlp.compiler.runtime.executable import Executable, Output
from tinygrad_mlp.compiler.runtime.guards import Guards, Like
from tinygrad_mlp.compiler.runtime.launcher import Status
from tinygrad_mlp.core.modes import quiet
from tinygrad_mlp.core.pending import Layout
from tinygrad_mlp.core.storage import aligned_empty
from tinygrad_mlp.core.tensor import Tensor, as_tensor, wrap
from tinygrad_mlp.lazy.keeper import Update
from tinygrad_mlp.lazy.stretch import Stretch
from tinygrad_mlp.ops.shape import transpose
from tinygrad_mlp.support import progress, threads
from tinygrad_mlp.support.collector import collector_paused
from tinygrad_mlp.trace.steps import Escape, Event, Value
from tinygrad_mlp.trace.tracer import Policy, Trace

_DONE = int(Status.DONE)
_WORTH_ALIGNING = 2048  # elements


def native_code_problem() -> str | None:
    """Why nothing at all can be compiled in this process, if that is so."""
    return cpython.problem() or jit.problem()


def compile_stretch(
    stretch: Stretch, wanted: set[int], update: Update | None
) -> StretchProgram | str | None:
    """The program that stores the ``wanted`` slots, or why there can be none.

    It is None if that must wait, as when an op fails on this stretch's values.
    """
    if problem := native_code_problem():
        return problem
    if update and not update.is_ready():
        return None
    with collector_paused(), progress.shown("Compiling"):
        traced = _Traced(stretch, wanted, update)
        try:
            quiet.copy().run(traced.run)  # and so outside any trace or replay
        except _Untraceable as refusal:
            traced.trace.journal.undo()
            return str(refusal)
        except (ValueError, IndexError):
            if stretch.fallible:
                return None
            raise
        return StretchProgram(traced)


class _Untraceable(Exception):
    """The stretch does something that a program would not repeat."""


class _NoEscapes(Policy):
    def observe(self, event: Event) -> None:
        if type(event) is Escape and sys.exception() is None:
            raise _Untraceable(event.reason)


class _Traced:
    """The entries of a stretch, run on Tensors in a trace. Native code wants C order."""

    def __init__(self, stretch: Stretch, wanted: set[int], update: Update | None) -> None:
        self._stretch, self._update, self.trace = stretch, update, Trace(_NoEscapes())
        makers = stretch.tip.makers()
        self.layouts: dict[int, Any] = {at: e.layouts[at - e.first] for at, e in makers.items()}
        stored = set()
        for slot in wanted:  # NumPy makes a view from its base, with which it shares memory
            while slot in makers and self.layouts[slot].is_view:
                slot = makers[slot].operands[0]  # type: ignore[assignment]
            stored |= {slot} & makers.keys()
        self.stored, self.covered = sorted(stored), stored | wanted
        #: The slot of each input, and what puts its array in C order, if anything has to.
        self.inputs: dict[Value, tuple[int, Any]] = {}
        self.outputs: list[Output] = []

    def run(self) -> None:
        """Make the trace."""
        values, update = self._stretch.values, self._update
        if not update:  # the op before which a stretch was cut has added its inputs
            values = values[: self._stretch.tip.end]
        with self.trace as trace:
            slots: list[Any] = [
                None if at in self.layouts else self._input(at, x) for at, x in enumerate(values)
            ]
            for entry in self._stretch.tip.path():
                if entry.function is not None:
                    results = entry.function(*entry.arguments(slots))
                    slots[entry.first : entry.first + len(results)] = results
            ends = [_permuted(slots[at], _axis_order(self.layouts[at])) for at in self.stored]
            state = [(x, trace.value_of(x)) for x in slots[entry.first :]] if update else []
            if update:
                ends += self._updated(update, [*entry.arguments(slots), *slots[entry.first :]])
            self.outputs += [Output(trace.value_of(x)) for x in ends]
            changed = [(trace.value_of(x), old) for x, old in state]
            self.outputs += [Output(new, True, old) for new, old in changed if new is not old]

    def _updated(self, update: Update, given: list[Tensor]) -> Sequence[Tensor]:
        try:
            results = update(*given)
        except Exception as error:  # on NumPy, a rule that is really at fault raises it again
            raise _Untraceable(f"the update rule does not run on Tensors: {error}") from None
        if self.trace.inputs.keys() - self.inputs.keys():
            raise _Untraceable("the update rule uses other tensors than those that it is given")
        return results

    def _input(self, slot: int, array: Any) -> Tensor:
        order, convert = _axis_order(array), None
        if not array.flags.c_contiguous or not array.ndim:
            convert = functools.partial(_in_c_order, order) if array.ndim else np.asarray
        x = wrap(convert(array) if convert else array)
        self.inputs[self.trace.value_of(x)] = slot, convert
        return _permuted(x, tuple(np.argsort(order).tolist()))


def _axis_order(x: Any) -> tuple[int, ...]:
    """The axes of an array or a layout, from the outermost in memory to the innermost."""
    if getattr(x, "flags", x).c_contiguous:
        return tuple(range(len(x.shape)))
    return tuple(sorted(range(len(x.shape)), key=lambda axis: -abs(x.strides[axis])))


def _permuted(x: Any, axes: tuple[int, ...]) -> Tensor:
    return as_tensor(x) if axes == tuple(range(len(axes))) else transpose(x, axes=axes)


def _in_c_order(axes: tuple[int, ...], array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array.transpose(axes))


def _laid_out(layout: Layout, array: np.ndarray) -> np.ndarray:
    """An output as NumPy would have laid it out, so that the same reshapes of it are views."""
    result = array.transpose(np.argsort(_axis_order(layout)))
    agrees = zip(layout.shape, layout.strides, result.strides, strict=True)
    if all(n == 1 or ours == theirs for n, theirs, ours in agrees):
        return np.ndarray(layout.shape, layout.dtype, array, 0, layout.strides)
    return result


class StretchProgram:
    """Runs the stretches that end at one entry."""

    def __init__(self, traced: _Traced) -> None:
        steps, outputs = traced.trace.steps, traced.outputs
        used = {*(arg for step in steps for arg in step.args), *(out.value for out in outputs)}
        used |= {out.replaces for out in outputs}  # type: ignore[misc]
        inputs = [value for value in traced.inputs if value in used]
        self.executable = Executable(steps, inputs, outputs)
        self.nbytes = self.executable.nbytes
        #: The slots that are stored, and the views of them.
        self.covered = traced.covered
        self._stored, self._threads = traced.stored, threads.settings["threads"]
        sources = [traced.inputs[value] for value in inputs]
        self._slots = [slot for slot, _ in sources]
        self._conversions = [(i, convert) for i, (_, convert) in enumerate(sources) if convert]
        results = [output.value for output in outputs if not output.is_state]
        makers = [
            np.empty if math.prod(x.shape) < _WORTH_ALIGNING else aligned_empty for x in results
        ]
        self._new = makers, [x.shape for x in results], [x.dtype for x in results]
        self._layouts = [
            (i, layout)
            for i, layout in enumerate(map(traced.layouts.get, traced.stored))
            if layout and layout.strides != np.empty(layout.shape, layout.dtype).strides
        ]
        self._dtypes = [value.dtype for value in inputs]
        self._guards = Guards(self.executable)
        self._guards.expect_facts(())
        self._guards.expect_words(())
        self._guards.expect_arguments(
            [Like(np.ndarray, x.shape, x.dtype, i, i) for i, x in enumerate(inputs + results)]
        )

    def run(self, stretch: Stretch) -> list[np.ndarray] | None:
        """Fill in the stored slots, and return the update's results. It is None if an op fails."""
        values, guards = stretch.values, self._guards
        args = [*map(values.__getitem__, self._slots)]
        for i, convert in self._conversions:
            args[i] = convert(args[i])
        results = [*map(operator.call, *self._new)]
        status = guards.enter(*args, *results)
        if status != _DONE:
            if status == Status.OTHER_ARGUMENTS:  # equal dtypes may be different objects
                args = list(map(np.ndarray.view, map(np.asarray, args), self._dtypes))
                status = guards.enter(*args, *results)
            if guards.complete(status) != _DONE:
                return None
        for i, layout in self._layouts:
            results[i] = _laid_out(layout, results[i])
        pendings = stretch.pendings
        for slot, array in zip(self._stored, results):  # noqa: B905  (a keyword costs time)
            values[slot] = array
            if slot in pendings and (x := pendings[slot]()) is not None:
                x.array, x.stretch = array, None
        if self._threads != threads.settings["threads"]:
            stretch.tip.tally.stale = True  # type: ignore[union-attr]
        return results[len(self._stored) :]
