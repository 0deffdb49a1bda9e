"""What a trace is made of: values, the steps that compute them, and the other things it sees."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from tinygrad_mlp.core.modes import Scope
from tinygrad_mlp.core.node import Node
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.ops.op import Array, Op
from tinygrad_mlp.support.callsite import Position, Site


@dataclass(eq=False, slots=True, weakref_slot=True)
class Value:
    """One array in a trace: an input, a constant (which has ``data``), or a step's result."""

    shape: tuple[int, ...]
    dtype: np.dtype
    data: Array | None = None
    name: str | None = None


@dataclass(eq=False, slots=True)
class Step:
    """One op that ran."""

    op: Op
    args: list[Value]
    params: dict[str, Any]
    out: Value
    #: Whether it went into the graph; if not, no gradient flows through it.
    recorded: bool
    scope: Scope
    position: Position

    @property
    def site(self) -> Site:
        """The user's line that ran the op."""
        return Site.at(*self.position)


class Escape(NamedTuple):
    """Something that a replay would not repeat, such as Python reading ``value``."""

    reason: str
    position: Position
    value: Value | None = None
    #: What Python got: a number by ``.item()``, other numbers, a truth value, or only text.
    kind: Literal["item", "values", "branch", "text", "other"] = "other"
    #: How the user asked for it, such as ".numpy()".
    how: str = ""
    #: The array that was read, for listeners. The trace does not keep it.
    array: Array | None = None

    @property
    def site(self) -> Site:
        """The user's line."""
        return Site.at(*self.position)


class Write(NamedTuple):
    """``tensor``, which shows the whole of its memory, is about to be written to."""

    tensor: Tensor
    #: Whether this is the first write to a tensor from before the trace.
    is_input: bool
    new: Value


class GradUse(NamedTuple):
    """The ``.grad`` of ``node`` is about to be looked at or replaced."""

    node: Node
    reads: bool
    writes: bool


class Pass(NamedTuple):
    """A backward pass is about to visit these nodes."""

    order: list[Node]


Event = Step | Escape | Write | GradUse | Pass


def _graft(values: Array, history: Array) -> Array:
    return np.where(True, values, history)


# The values of one operand with the gradient of the other: what ``y.data = ...`` leaves behind.
graft = Op("graft", "elementwise", _graft, (None, lambda g, *_: g), expansion=_graft)


def needed(steps: Sequence[Step], results: Iterable[Value | None]) -> list[Step]:
    """Those of ``steps`` that ``results`` depend on."""
    live = set(results)
    kept = []
    for step in reversed(steps):
        if step.out in live:
            live.update(step.args)
            kept.append(step)
    return kept[::-1]
