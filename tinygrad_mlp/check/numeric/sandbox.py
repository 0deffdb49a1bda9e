"""The trace policy under which the checker runs a user's function in float64."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tinygrad_mlp.core.modes import grad_enabled
from tinygrad_mlp.core.node import Node
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.ops.op import Array, Op
from tinygrad_mlp.support.callsite import Site, user_site
from tinygrad_mlp.trace.steps import Escape, Event, Step, Value, Write
from tinygrad_mlp.trace.tracer import Policy


class Sandbox(Policy):
    """The checker's policy for a trace: every op works in float64, or in another ``dtype``.

    Ops are numbered as they are computed. ``frozen`` replaces the results of some.
    """

    lends_memory = refuses_cuts = False

    def __init__(
        self, dtype: Any, frozen: Mapping[int, Array] | None = None, capture: int | None = None
    ) -> None:
        self.dtype, self.frozen, self.capture = np.dtype(dtype), frozen or {}, capture
        #: The step of each op, by number.
        self.steps: list[Step] = []
        #: The operands and the result of op number ``capture``.
        self.captured: tuple[list[Array], Array] | None = None
        #: The results of the ops that took a tensor off the graph, by number.
        self.cuts: dict[int, Array] = {}
        #: The precision of the coarsest result. A user's op may round, whatever it is given.
        self.eps = precision(self.dtype)
        #: The values that Python has read.
        self.peeked: dict[Value, Array] = {}
        self._writes: list[tuple[Tensor, Node | None, Site]] = []
        self._unrecorded: list[tuple[Node | None, Site]] = []
        self._computed: dict[str, Any] | None = None

    def observe(self, event: Event) -> None:
        """Number the steps, and keep what Python reads and where it writes."""
        if self._writes:
            self.unrecorded_writes()
        if type(event) is Step and event.params is self._computed:
            self.steps.append(event)
        elif type(event) is Escape and event.value is not None:
            self.peeked[event.value] = np.array(event.array)
        elif type(event) is Write:
            alias, site = event.tensor._alias, user_site()
            wholes = [x for x, a in alias.storage.tensors() if a.path is None] if alias else []
            self._writes = [(x, x._node, site) for x in wholes or [event.tensor]]

    def unrecorded_writes(self) -> list[tuple[Node | None, Site]]:
        """The node and the line of each write that left a tensor with the history that it had."""
        self._unrecorded += [(node, site) for x, node, site in self._writes if x._node is node]
        self._writes = []
        return self._unrecorded

    def constant(self, array: Array, lent: bool) -> Array:
        """Convert a constant too, since it may be a buffer that the function goes on to fill."""
        if not self._must_cast(array.dtype):
            return array
        if any(is_copy(array, read) for read in self.peeked.values()):
            self.eps = max(self.eps, precision(array.dtype))  # it came back through Python, rounded
        return array.astype(self.dtype)

    def evaluate(self, op: Op, operands: Any, args: list[Array], params: dict[str, Any]) -> Array:
        """Compute an op in the sandbox's dtype. A view has to stay on its operand's memory."""
        if (
            "dtype" in params
            and op.family != "custom"
            and self._must_cast(np.dtype(params["dtype"]))
        ):
            params["dtype"] = self.dtype
        if not op.view:
            args[:] = [x.astype(self.dtype) if self._must_cast(x.dtype) else x for x in args]
        result = super().evaluate(op, operands, args, params)
        if self._must_cast(result.dtype) and not op.view:
            self.eps = max(self.eps, precision(result.dtype))
            result = result.astype(self.dtype)
        number, self._computed = len(self.steps), params
        recorded = grad_enabled.get() and (op.rules or op.joint)
        if not recorded and result.dtype.kind == "f" and any(map(on_graph, operands)):
            self.cuts[number] = np.array(result)
        if number in self.frozen and self.frozen[number].shape == result.shape:
            result = self.frozen[number]
        if number == self.capture:
            self.captured = args, result
        return result

    def _must_cast(self, dtype: np.dtype) -> bool:
        return dtype.kind == "f" and dtype != self.dtype


def precision(dtype: np.dtype) -> float:
    """The relative size of a rounding error in ``dtype``. Integers count as float64."""
    return float(np.finfo(dtype if dtype.kind == "f" else np.float64).eps)


def is_copy(array: Array, original: Array) -> bool:
    """Whether two arrays hold the same numbers, to rounding."""
    return array.size == original.size and np.allclose(array.ravel(), original.ravel())


def on_graph(x: Any) -> bool:
    """Whether ``x`` is a tensor that requires grad."""
    return isinstance(x, Tensor) and x.requires_grad
