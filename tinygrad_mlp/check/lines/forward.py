"""The user's forward pass, run on Tensors: its graph, and the names of the nodes."""

from __future__ import annotations

import contextlib
import functools
import io
import math
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

import tinygrad_mlp.numpy as graph_numpy
from tinygrad_mlp.check.by_hand.conventions import ValueAndGradient
from tinygrad_mlp.check.by_hand.subject import HandWritten
from tinygrad_mlp.check.lines.running import Hooks, Sources
from tinygrad_mlp.check.numeric.flat_function import Point, flatten, split
from tinygrad_mlp.check.numeric.sandbox import Sandbox
from tinygrad_mlp.core.backward import reverse_order
from tinygrad_mlp.core.modes import enable_grad
from tinygrad_mlp.core.node import Node
from tinygrad_mlp.core.passes import run_pass
from tinygrad_mlp.core.tensor import Tensor, as_tensor, snapshot, wrap
from tinygrad_mlp.interop.graph_array import GraphArray, as_buffer
from tinygrad_mlp.ops.op import Array, Op
from tinygrad_mlp.trace.tracer import Trace

_STAND_INS = {id(np): graph_numpy, id(np.linalg): graph_numpy.linalg}
_STAND_INS |= {
    id(theirs): getattr(ours, name)
    for module, ours in ((np, graph_numpy), (np.linalg, graph_numpy.linalg))
    for name, theirs in vars(module).items()
    if name[0] != "_" and (callable(theirs) or name in ("r_", "c_")) and hasattr(ours, name)
}


class CannotTell(Exception):
    """No line can be named. The message says why."""


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Drop what the user's code prints and warns of, when it runs only to be examined."""
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        yield


class _LossFound(BaseException):
    """Ends a function that would go on from its loss to its backward pass."""


class _OnTensors(Hooks):
    """Keeps NumPy code on the graph, and notes what its variables are called."""

    def __init__(self, sources: Sources, loss: float | None) -> None:
        super().__init__(sources, None)
        self.loss, self.depth = loss, 0
        #: Each node's names, with the depth of the call in which it had them.
        self.names: dict[Node, dict[str, int]] = defaultdict(dict)
        self._buffers: dict[int, tuple[Any, Any]] = {}

    @contextlib.contextmanager
    def frame(self, arguments: dict[str, Any]) -> Iterator[None]:
        self.depth += 1
        for name, value in arguments.items():
            self._name(name, value)
        yield
        self.depth -= 1

    def _name(self, name: str, value: Any) -> None:
        if type(value) is GraphArray and (node := as_tensor(value)._node):
            self.names[node].setdefault(name, self.depth)

    def read(self, reference: int, value: Any) -> Any:
        if type(value) is np.ndarray:
            if self.things[reference].written and id(value) not in self._buffers:
                self._buffers[id(value)] = (
                    value,
                    as_buffer(value.copy() if value.dtype.kind == "f" else value),
                )
            return self._buffers.get(id(value), (value, value))[1]
        return _STAND_INS.get(id(value), value)

    def callee(self, function: Any) -> Any:
        owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
        if function is float:
            return lambda x=0.0: x.reshape(()) if type(x) is GraphArray else float(x)
        if name == "item" and isinstance(owner, Tensor):
            return lambda: GraphArray(owner.reshape(()))
        if name == "dot" and type(owner) is np.ndarray:
            return functools.partial(np.dot, owner)
        if owner is math:
            on_graph = getattr(np, name, function)
            return lambda *args: (on_graph if GraphArray in map(type, args) else function)(*args)
        return super().callee(function)

    def assigned(self, slot: int, value: Any) -> Any:
        if self.things[slot].kind in ("assigned", "in place"):
            self._name(self.things[slot].label, value)
        if self.loss and type(value) is GraphArray and value.size == 1:
            x = as_tensor(value)
            if x.requires_grad and math.isclose(x._array.item(), self.loss, rel_tol=1e-12):
                raise _LossFound(x)
        return value

    def stored(self, slot: int, holder: Any, index: Any) -> None:
        if isinstance(holder, dict | list):
            label = self.things[slot].label.rpartition("[")[0]
            self._name(f"{label}[{index!r}]", holder[index])
        else:
            self._name(self.things[slot].label.rpartition("[")[0], holder)


class _Leaning(Sandbox):
    """Breaks every tie, at a kink or in a comparison, in one direction and one order."""

    def __init__(self, sign: int, order: int) -> None:
        super().__init__(np.float64)
        self.sign, self.order, self.ties = sign, order, False

    def evaluate(self, op: Op, operands: Any, args: list[Array], params: dict[str, Any]) -> Array:
        gaps = op.kinks(*args, **params) if op.kinks and args[0].dtype.kind == "f" else 1.0
        if op.name in ("lt", "le", "gt", "ge") and args[0].dtype.kind == "f":
            gaps = args[0] - args[1]
        if np.any(abs(gaps) <= 1e-12):
            side = int(len(args) == 2 and not isinstance(operands[0], Tensor))
            x, self.ties = args[side], True
            ramp = np.linspace(1, 2, x.size)[:: self.order].reshape(x.shape)
            size = abs(x[np.isfinite(x)]).max(initial=1.0)
            args[side] = x + 1e-11 * self.sign * ramp * size
        return super().evaluate(op, operands, args, params)


class ForwardPass:
    """The graph of a hand-written function, and the true gradient at each of its nodes."""

    def __init__(
        self,
        subject: HandWritten,
        point: Point,
        u: np.ndarray,
        sources: Sources,
        policy: Any = None,
    ) -> None:
        leaves = [wrap(v.of(point.x).copy(), Node()) for v in subject.variables]
        self.leaves: list[Any] = [x._node for x in leaves]
        is_fused = isinstance(subject.program.convention, ValueAndGradient) and not subject.shape
        hooks = _OnTensors(sources, float(point.y[0]) if is_fused else None)
        values = dict(zip(subject.chosen, map(GraphArray, leaves), strict=True))
        self.trace = Trace(policy or Sandbox(np.float64))
        try:
            with (
                silenced(),
                enable_grad(),
                self.trace,
                subject.program.run(values, hooks.call, True) as run,
            ):
                self.outputs = [snapshot(as_tensor(y)) for y in run.outputs]
        except _LossFound as found:
            self.outputs = [found.args[0]]
        except Exception as error:
            raise CannotTell(
                f"the forward pass does not run on Tensors ({error!r:.120})"
            ) from error
        y = flatten(y._array for y in self.outputs)
        weights = u if subject.weighable else np.full(y.size, u[0])
        y = y if subject.weighable else y.sum(keepdims=True)
        slack = max(1e-8, 1e3 * point.eps) * abs(y[np.isfinite(y)]).max(initial=1.0)
        if y.shape != point.y.shape or not np.allclose(y, point.y, 0, slack):
            raise CannotTell("the forward pass gives another result on Tensors")
        pairs = zip(self.outputs, split(weights, [y.shape for y in self.outputs]), strict=True)
        self.seeds = [(y, g) for y, g in pairs if y.requires_grad]
        self.nodes = reverse_order([y._node for y, _ in self.seeds], self.leaves)  # type: ignore[misc]
        self.gradients = {node: g._array for node, g in self.backward().items()}
        #: The true gradient of each of the subject's variables.
        self.expected = [
            self.gradients.get(leaf, np.zeros(variable.shape))
            for leaf, variable in zip(self.leaves, subject.variables, strict=True)
        ]
        #: What each node is called, in the outermost function first.
        self.names = {
            node: sorted(found, key=found.__getitem__) for node, found in hooks.names.items()
        }
        for leaf, variable in zip(self.leaves, subject.variables, strict=True):
            leaf.value = variable.of(point.x)
            self.names[leaf] = [variable.name, *self.names.get(leaf, ())]

    def backward(self) -> dict[Node, Tensor]:
        """Run our own backward pass."""
        outputs, seeds = [y for y, _ in self.seeds], [g for _, g in self.seeds]
        return run_pass(outputs, seeds, set(self.nodes), True, False, True) if self.nodes else {}


def gradients_at_ties(subject: HandWritten, point: Point, u: np.ndarray) -> list[np.ndarray] | None:
    """The gradients that right rules give, as they take one side or another at each kink.

    There are none if the function is on no kink. None says that this could not be found out.
    """
    sources, found = Sources(), []
    for sign, order in ((1, 1), (-1, 1), (1, -1), (-1, -1)):
        policy = _Leaning(sign, order)
        try:
            found.append(flatten(ForwardPass(subject, point, u, sources, policy).expected))
        except CannotTell:
            return None
        if not policy.ties:
            return []
    return found
