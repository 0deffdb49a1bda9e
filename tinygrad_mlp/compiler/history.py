"""The node of a compiled function's result: if it is differentiated, the trace is played again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.compiler.capture.recording import Recording
from tinygrad_mlp.core.modes import enable_grad, grad_enabled
from tinygrad_mlp.core.node import Node, spec_of
from tinygrad_mlp.core.passes import grad
from tinygrad_mlp.core.storage import keep
from tinygrad_mlp.core.tensor import Tensor, as_tensor, wrap
from tinygrad_mlp.ops.op import Array, Op


class History:
    """Makes the node of one result, call after call."""

    def __init__(self, recording: Recording, result: Tensor, places: Mapping[Tensor, int]) -> None:
        self.name = result.name
        self._script = recording.script([recording.with_history(result)])
        used = {arg for step in self._script.steps for arg in step.args}
        inputs = {v: x for v, x in (recording.inputs | recording.views).items() if v in used}
        written = {*recording.written, *recording.views}
        self._values = list(inputs)
        # Keeping the parameters that a step overwrites would cost a copy of them on each call.
        replayable = all(
            x in places and not (v in written and x.requires_grad) for v, x in inputs.items()
        )
        if not replayable:
            inputs = {value: x for value, x in inputs.items() if x.requires_grad}
            del self._script
        self._replayable = replayable
        self._places = [places.get(x, 0) for x in inputs.values()]
        self._written = {
            places[x] for value, x in inputs.items() if value in written and x in places
        }
        self._changing: list[tuple[int, Any]] = []
        #: The node of every call, if there is nothing to keep.
        self.node: Node | None = None
        self._spec = spec_of(result._array)
        joint = _Replay(self._script, self._values) if replayable else _overwritten
        self._op = Op(recording.name, "custom", _overwritten, joint=joint, promotion=None)

    def bind(self, tensors: Sequence[Any], plain: Mapping[int, Any]) -> None:
        """Take note of the inputs that stay the same from call to call."""
        self._parents = tuple(None if p in plain else tensors[p]._node for p in self._places)
        self._args: Any = [spec_of(tensors[place]._array) for place in self._places]
        self._changing = []
        for i, place in enumerate(self._places if self._replayable else ()):
            x = tensors[place]
            if place in plain or place in self._written or keep(x) is not x._array:
                self._changing.append((i, place if place in plain else x))
            else:
                self._args[i] = x._array
        if not self._replayable and self.name is None:
            self.node = self.start((), self._spec)

    def start(self, arguments: Sequence[Any], value: Array) -> Node:
        """The node for a call that is about to run."""
        args = self._args
        if self._changing:
            args = args.copy()
            for i, source in self._changing:
                x = arguments[source] if type(source) is int else source
                args[i] = (
                    keep(x)
                    if type(source) is int and isinstance(x, Tensor)
                    else np.array(getattr(x, "_array", x))
                )
        node = Node(self._op, self._parents, args, {}, value)
        node.name = self.name
        return node


class _Replay:
    def __init__(self, script: Any, values: list[Any]) -> None:
        self.script, self.values = script, values

    def __call__(self, needed: Sequence[bool], g: Array, out: Array, *args: Array) -> list[Any]:
        higher_order, on_tensors = grad_enabled.get(), isinstance(g, Tensor)
        with enable_grad():
            sources = [as_tensor(arg).clone() if on_tensors else wrap(arg) for arg in args]
            wanted = [x.requires_grad_() for x, need in zip(sources, needed, strict=True) if need]
            (result,) = self.script.play(dict(zip(self.values, sources, strict=True)))
        if not result.requires_grad:
            return [None] * len(args)
        seed = g if on_tensors else wrap(g)
        found = iter(grad(result, wanted, seed, True, higher_order, allow_unused=True))
        parts = [next(found) if need else None for need in needed]
        return parts if on_tensors else [None if part is None else keep(part) for part in parts]


def _overwritten(*args: Any) -> Any:
    raise RuntimeError(
        "This result of a compiled function cannot be differentiated: the function overwrote the "
        "parameters that it was computed from. Call backward() inside the function, before the "
        "optimiser's step."
    )
