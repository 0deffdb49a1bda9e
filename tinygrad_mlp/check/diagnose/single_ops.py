"""One recorded op at its real inputs, as a function of some of its operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.check.numeric.flat_function import GraphSubject, Point, Subject, flatten, rounding
from tinygrad_mlp.check.numeric.sandbox import precision
from tinygrad_mlp.core.backward import local_gradients
from tinygrad_mlp.core.modes import no_grad
from tinygrad_mlp.core.node import Node, Spec
from tinygrad_mlp.ops.op import Array


class OpSubject(Subject):
    """An op whose forward function can simply be called again."""

    op: Any

    def __init__(self, node: Node, positions: Sequence[int]) -> None:
        self.node, self.op = node, node.op
        #: The user's number for the first of the operands that move.
        self.argument = positions[0]
        # The graph drops an operand's values only where the op is linear in it.
        self.args = [np.ones(*arg) if isinstance(arg, Spec) else arg for arg in node.args]
        super().__init__((f"argument {i}", self.args[i]) for i in positions)
        #: The variable of each operand that moves.
        self.moving = dict(zip(positions, self.variables, strict=True))

    def operands(self, x: np.ndarray) -> list[Array]:
        """All the operands, with ``x`` in its place."""
        return [self.moving[i].of(x) if i in self.moving else a for i, a in enumerate(self.args)]

    def at(self, x: np.ndarray) -> Point:
        """Run the op's forward function."""
        args = self.operands(x)
        return self._point(x, self.op, args, self.op.forward(*args, **self.node.params))

    def _point(self, x: np.ndarray, op: Any, args: list[Array], y: Array) -> Point:
        node = Node(op, self.node.parents, args, self.node.params, y)
        return Point(x, flatten([y]), precision(y.dtype), node=node)

    def pullback(self, point: Point, u: np.ndarray) -> tuple[np.ndarray, float]:
        """Run the op's rule."""
        node: Any = point.node
        g, wanted = u.reshape(node.value.shape), {node.parents[i] for i in self.moving}
        with no_grad():
            parts = local_gradients(node, g, node.value, node.args, wanted)
        gradient = np.zeros_like(point.x)
        for i, part in parts:
            if i in self.moving:
                gradient[self.moving[i].span] += np.ravel(part)
        return gradient, rounding(point, [(point.x, gradient), (point.y, u)])


class FunctionSubject(OpSubject):
    """An ``autograd.Function``, whose op only passes on what its ``forward`` has computed.

    To evaluate it, the whole function runs again, with the operands of this op replaced.
    """

    def __init__(
        self, node: Node, positions: Sequence[int], whole: GraphSubject, point: Point
    ) -> None:
        super().__init__(node, positions)
        trace: Any = point.trace
        self.whole, self.whole_x, self.argument = whole, point.x, positions[0] - 1
        same = {node.parents[i]: variable for i, variable in self.moving.items()}
        self.moving = {i: same[parent] for i, parent in enumerate(node.parents) if parent in same}
        steps = {id(step.params): i for i, step in enumerate(trace.policy.steps)}
        self.step = steps[id(node.params)]
        self.sources = [
            parent and parent.op and steps.get(id(parent.params)) for parent in node.parents
        ]

    def at(self, x: np.ndarray) -> Point:
        """Run the whole function, and capture the op's operands and result."""
        inputs, frozen = self.whole_x.copy(), {}
        for parent, source, arg in zip(
            self.node.parents, self.sources, self.operands(x), strict=True
        ):
            if source is not None:
                frozen[source] = arg
            elif parent in self.whole.leaves:
                inputs[self.whole.variables[self.whole.leaves.index(parent)].span] = arg.ravel()
        trace: Any = self.whole.at(inputs, frozen, self.step).trace
        point = self._point(x, trace.policy.steps[self.step].op, *trace.policy.captured)
        point.eps = trace.policy.eps
        return point
