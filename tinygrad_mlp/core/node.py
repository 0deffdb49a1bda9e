"""The graph: one node for each recorded op, and one for each leaf."""

from __future__ import annotations

import functools
import gc
import itertools
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.core.modes import Scope
from tinygrad_mlp.core.pending import Pending
from tinygrad_mlp.ops.op import Array, Op
from tinygrad_mlp.support.callsite import Position, Site
from tinygrad_mlp.support.collector import collector_paused, delay_collection

clock = itertools.count()
"""Numbers the nodes. A node is younger than its parents, so age is a topological order."""


class Spec(NamedTuple):
    """What is left of an array that the graph does not keep."""

    shape: tuple[int, ...]
    dtype: np.dtype


class BorrowedGrad:
    """A gradient in memory that its owner will overwrite. Look at ``_array``, but never keep it."""

    _array: np.ndarray

    def copy(self) -> Any:
        """The gradient as a Tensor with memory of its own."""
        raise NotImplementedError


class Node:
    """How one value came about. A leaf has no op.

    The arrays in ``args`` and ``value`` are never written to (see ``storage``), so a node gives
    the right gradient whatever happens later to the tensors that they came from.
    """

    __slots__ = (
        "__weakref__",
        "_gradient",
        "args",
        "data",
        "grad",
        "hooks",
        "last_pass",
        "name",
        "op",
        "order",
        "params",
        "parents",
        "position",
        "requires_grad",
        "retains_grad",
        "scope",
        "value",
    )

    #: For pictures, and seldom set: see ``scopes.note_data``.
    data: tuple[Node | None, Array] | None

    def __init__(
        self,
        op: Op | None = None,
        parents: Any = (),
        args: Any = (),
        params: Any = None,
        value: Array = None,
        scope: Scope = None,
        position: Position | None = None,
    ) -> None:
        self.op = op
        #: The node of each operand; None for an unnamed constant.
        self.parents: Sequence[Any] = parents
        #: The array of each operand, or its Spec.
        self.args: Sequence[Array] = args
        self.params: dict[str, Any] = params
        self.value = value
        self.scope = scope
        self.position = position
        self.order = next(clock)
        self.requires_grad = True
        self.retains_grad = op is None
        self.name: str | None = None
        #: What ``tensor.grad`` gives: the sum over all backward passes. See ``own_grad``.
        self.grad: Any = None
        self._gradient: Any = None
        self.hooks: dict[int, Callable[[Any], Any]] | None = None
        #: Keeps the latest pass through this node alive; RELEASED once the arrays are gone.
        self.last_pass: object = None

    def own_grad(self) -> Any:
        """``grad`` as a Tensor that may be kept, or None. A ``BorrowedGrad`` is copied first."""
        if isinstance(grad := self.grad, BorrowedGrad):
            grad = self.grad = grad.copy()
        return grad

    @property
    def gradient(self) -> Array | None:
        """What the latest ``backward()`` found for this node, kept for pictures."""
        found = self._gradient  # replay leaves a function that works it out
        return found(self) if callable(found) else found

    @property
    def site(self) -> Site | None:
        """The user's line that ran the op."""
        return Site.at(*self.position) if self.position else None

    @property
    def released(self) -> bool:
        """Whether the arrays have been let go. Shapes, names and structure stay."""
        return self.last_pass is RELEASED

    @property
    def is_spent(self) -> bool:
        """Whether a backward pass has been through here, and did not ask to keep the graph."""
        return self.last_pass is not None and self.last_pass is not RETAINED

    def release(self) -> None:
        """Let go of the arrays."""
        self.last_pass = RELEASED
        self.args = [_spec(x.shape, x.dtype) if isinstance(x, _ARRAY) else x for x in self.args]
        self.value = _spec(self.value.shape, self.value.dtype)
        self._gradient = self.data = None

    def released_error(self) -> RuntimeError:
        """What a backward pass raises when it needs the arrays that are gone."""
        return RuntimeError(
            f"The values of {self!r} at {self.site} were released when a later backward pass "
            "ran. Compute it again, pass retain_graph=True to the backward() that first used "
            "it, or detach() it if no gradient should flow through it."
        )

    def __repr__(self) -> str:
        return f"<{self.op.name if self.op else 'leaf'}>"


RELEASED = object()
_ARRAY = np.ndarray, Pending
_spec = functools.lru_cache(maxsize=1024)(Spec)  # each step of a loop lets go of the same shapes


class Handle:
    """A registered hook. ``remove()`` takes it out again."""

    def __init__(self, hooks: dict[int, Any], hook: Callable[..., Any]) -> None:
        self._hooks, self._key = hooks, next(clock)
        hooks[self._key] = hook

    def remove(self) -> None:
        """Stop calling the hook."""
        self._hooks.pop(self._key, None)


def spec_of(array: Array) -> Spec:
    """The shape and dtype of an array."""
    return _spec(array.shape, array.dtype)


# A graph keeps its arrays until the same thread differentiates another graph.

on_reuse: list[Callable[[Node], None]] = []
"""These are told when two ``backward()`` calls in a row go through one node."""


class Visited(list["weakref.ref[Node]"]):
    """The nodes of one pass. They keep this list alive, and it does not keep them."""


previous_pass: ContextVar[weakref.ref[Visited] | None] = ContextVar("previous_pass", default=None)
RETAINED = object()
_MANY = 1000
_FEW, _OBJECTS_A_NODE, _MOST_OBJECTS = 100, 10, 2**22
_latest_tick = 0


def expect_another_graph() -> None:
    """Keep the cycle collector off the next graph, if it is as large as the one just built."""
    global _latest_tick
    before, _latest_tick = _latest_tick, next(clock)
    if (nodes := _latest_tick - before) > _FEW:
        delay_collection(min(_OBJECTS_A_NODE * nodes, _MOST_OBJECTS))


def retain(order: list[Node]) -> None:
    """Keep these nodes whole for good."""
    for node in order:
        if node.op is not None and node.last_pass is not RELEASED:
            node.last_pass = RETAINED


def take_over(order: list[Node], tell: bool) -> None:
    """Keep this pass's graph whole, and let go of the arrays that only the last one held."""
    if len(order) > _MANY and gc.isenabled():  # or the new references would keep setting it off
        with collector_paused():
            return take_over(order, tell)
    previous, visited = latest_pass(), Visited()
    for node in order:
        if node.op is not None and node.last_pass is not RELEASED:
            node.last_pass = visited
            visited.append(weakref.ref(node))
    release_previous(previous, visited, tell)


def latest_pass() -> Visited | None:
    """The nodes of this thread's last pass. The list dies when they have all left it."""
    return None if (latest := previous_pass.get()) is None else latest()


def release_previous(previous: Visited | None, visited: Visited, tell: bool) -> None:
    """Release the nodes of the last pass, but for those that this one has ``visited``."""
    previous_pass.set(weakref.ref(visited))
    for ref in previous or ():
        old = ref()
        if old is not None and old.last_pass is previous:
            old.release()
        elif tell and old is not None and old.last_pass is visited:
            tell = False
            for listener in on_reuse:
                listener(old)
