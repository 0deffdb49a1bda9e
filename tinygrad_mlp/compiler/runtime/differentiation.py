"""Differentiating the result of a compiled function, by running its trace again."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.passes import grad
from tinygrad_mlp.compiler.frontend.recording import Recording
from tinygrad_mlp.compiler.frontend.refusal import Refusal
from tinygrad_mlp.core.modes import enable_grad, grad_enabled
from tinygrad_mlp.core.node import Node, spec_of
from tinygrad_mlp.core.storage import keep
from tinygrad_mlp.core.tensor import Tensor, as_tensor, wrap
from tinygrad_mlp.ops.op import Array, Op
from tinygrad_mlp.trace.script import Script
from tinygrad_mlp.trace.steps import Value, needed
from tinygrad_mlp.transforms.custom import Attached

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]
Saved = tuple[list[Node | None], list[Array]]


class ResultOp:
    """One result of a compiled function, as a single op in the caller's graph.

    Its operands are the inputs that it was computed from, and some of the ``earlier`` results.
    """

    def __init__(
        self,
        recording: Recording,
        result: Tensor,
        sources: Mapping[Tensor, int],
        earlier: Mapping[Value, int],
        compile: Compiler,
    ) -> None:
        self.value = recording.trace.with_history(result)
        self._name, self._spec = result.name, spec_of(result._array)
        script = recording.trace.script([self.value])
        script.steps = needed([s for s in script.steps if s.out not in earlier], [self.value])
        used = {self.value, *(arg for step in script.steps for arg in step.args)}
        inputs = {v: x for v, x in (recording.trace.inputs | recording.views).items() if v in used}
        results = {value: which for value, which in earlier.items() if value in used}
        written = {*recording.trace.written, *recording.views}
        # Keeping the parameters that a step overwrites would cost a copy of them on each call.
        self._replayable = all(
            x in sources and not (value in written and x.requires_grad)
            for value, x in inputs.items()
        )
        self._op = Op(recording.name, "custom", _overwritten, joint=_overwritten, promotion=None)
        if self._replayable:
            _refuse_hidden_tensors(recording, script)
            gradients = _Gradients(script, [*inputs, *results])
            self._op.joint = _ResultRule(script, gradients, compile)
            self._op.recompute = gradients.recompute
        self.sources = [sources[x] for x in inputs.values() if self._replayable or x.requires_grad]
        preparations = recording.trace.preparations if self._replayable else {}
        self._preparations = {
            sources[x]: preparations[v] for v, x in inputs.items() if v in preparations
        }
        self._results = list(results.values())
        self._tensors: Sequence[Any] = ()
        #: Whether the function differentiates this result, and so frees the last call's graph.
        self._releases = bool(result._node and result._node.last_pass)
        self._previous: weakref.ref[Node] | None = None
        #: The node that all calls share, if it has no values to keep.
        self.node: Node | None = None

    def bind(self, tensors: Sequence[Any]) -> None:
        """Take note of the tensor at each source. There is None for a plain argument."""
        self._tensors = tensors
        if not (self._replayable or self._results or self._name):
            self.node = None
            self.node = self.record(self.save(()), {}, self._spec)._node

    def save(self, arguments: Sequence[Any]) -> Saved:
        """The nodes and values of the operands from outside the call, before it runs."""
        parents, args = [], []
        for source in () if self.node else self.sources:
            x = self._tensors[source]
            prepare = self._preparations.get(source)
            parents.append(None if x is None else (prepare(x) if prepare else x)._node)
            x = arguments[source] if x is None else x
            args.append(_kept(x) if self._replayable else spec_of(x._array))
        return parents, args

    def record(self, saved: Saved, earlier: Mapping[int, Tensor], value: Array) -> Tensor:
        """The result of a call that has run, given what ``save`` gave and the earlier results."""
        if self.node:
            return wrap(value, self.node)
        parents, args = saved
        for which in self._results:
            parents.append(earlier[which]._node)
            args.append(earlier[which]._array)
        # Not by ``apply``: its work was done in the traced call, and would add a third to this one.
        node = Node(self._op, tuple(parents), tuple(args), {}, value)
        node.name = self._name
        if self._releases and self._replayable:
            if previous := self._previous and self._previous():
                previous.release()
            self._previous = weakref.ref(node)
        return wrap(value, node)


def _refuse_hidden_tensors(recording: Recording, script: Script) -> None:
    """A hook or a ``ctx`` that holds a tensor of the traced call would use it on every call."""
    found: list[Any] = [*script.hooks.values()]
    found += [step.op.backward for step in script.steps if isinstance(step.op, Attached)]
    seen, given = set(), {id(x) for x in recording.leaves if hasattr(x, "shape")}
    for item in found:  # the list grows as we go
        if id(item) in seen or isinstance(item, type | ModuleType | Node):
            continue
        seen.add(id(item))
        if id(item) in given or (isinstance(item, Tensor) and recording.trace.current(item)):
            raise Refusal("a hook or a Function's ctx keeps one of its tensors out of sight")
        if isinstance(item, FunctionType):
            found += item.__closure__, item.__defaults__, item.__kwdefaults__
        elif not isinstance(item, Tensor):
            found += gc.get_referents(item)


def _kept(x: Any) -> Array:
    """Values of ``x`` that will not change. Memory that programs write to is copied."""
    if not isinstance(x, Tensor):
        return np.array(x) if isinstance(x, np.ndarray) else x  # anything else fails the guards
    return keep(x) if x._alias is None or x._alias.storage.held else np.array(x._array)


class _ResultRule:
    """The derivative rule of a result. It computes the result again, in native code if it can."""

    def __init__(self, script: Script, gradients: _Gradients, compile: Compiler) -> None:
        self._gradients = gradients
        self._opaque = any(step.op.family == "custom" for step in script.steps)
        native = compile(self._gradients)
        self._on_arrays = self._gradients if self._opaque or script.hooks else native

    def __call__(self, wanted: Sequence[bool], g: Array, out: Array, *args: Array) -> list[Any]:
        flags = sys.intern("".join(["01"[flag] for flag in wanted]))  # one plain argument
        on_tensors = isinstance(g, Tensor)
        run = self._gradients if on_tensors else self._on_arrays
        again, *parts = run(flags, *map(as_tensor if on_tensors else wrap, (g, *args)))
        first = out._array if isinstance(out, Tensor) else out
        if self._opaque and not np.allclose(again._array, first, 1e-3, 1e-4, equal_nan=True):
            raise RuntimeError(
                "A compiled result is differentiated by computing it again, but a primitive in it "
                "gave other values this time. Call backward() inside the compiled function."
            )
        return parts if on_tensors else [None if part is None else keep(part) for part in parts]


class _Gradients:
    """Replays a script, and differentiates its result."""

    def __init__(self, script: Script, values: list[Value]) -> None:
        self._script, self._values = script, values

    def __traced_as__(self) -> None:
        """A script never changes, so there is nothing in here to guard."""

    def recompute(self, *args: Tensor) -> Tensor:
        """The result."""
        return self._script.replay(dict(zip(self._values, args, strict=True)))[0]

    def __call__(self, wanted: str, g: Tensor, *args: Tensor) -> tuple[Any, ...]:
        """The result, then the gradient of each argument that is ``wanted``."""
        higher_order = grad_enabled.get()
        with enable_grad():
            sources = [x.clone() if x.requires_grad else x.detach() for x in args]
            inputs = [
                x.requires_grad_() for x, flag in zip(sources, wanted, strict=True) if flag == "1"
            ]
            result = self.recompute(*sources)
        reached = result.requires_grad and inputs
        found = iter(
            grad(result, inputs, g, True, higher_order, allow_unused=True) if reached else ()
        )
        return result.detach(), *[next(found, None) if flag == "1" else None for flag in wanted]


def _overwritten(*args: Any) -> Any:
    raise RuntimeError(
        "This result of a compiled function cannot be differentiated: the function overwrote the "
        "parameters that it was computed from. Call backward() inside the function, before the "
        "optimiser's step."
    )
