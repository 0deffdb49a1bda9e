"""What a picture of a graph is made of: values, and nested groups of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from tinygrad_mlp.core.node import Node
from tinygrad_mlp.ops.op import Array, Op
from tinygrad_mlp.viz.graph.places import Place

GroupKind: TypeAlias = Literal[
    "graph",  # the whole
    "module",  # one call of a Module
    "function",  # one call of a library function of several ops
    "pass",  # a recorded backward pass
    "rule",  # the derivative rule of one op, within a pass
    "call",  # one call of a user's function
    "expression",  # one expression of the user's
    "repeat",  # like turns, each of which reads the one before
    "turn",
    "branches",  # like items side by side
    "stretch",  # consecutive items of a list that is too long to show at once
    "leaves",  # likewise, for leaves
]

FRAMED = ("module", "function", "pass", "rule", "repeat")
"""These groups get an outline when they are open. The others show only when they are closed."""

MADE_FROM = "from"


@dataclass(eq=False, slots=True)
class Vertex:
    """One value: an op's result, or a leaf. A "cut" stands for an op that left no node."""

    kind: Literal["op", "parameter", "input", "constant", "cut"]
    node: Node | None
    #: The array, or its Spec if the graph no longer has it.
    value: Array
    label: str
    name: str | None = None
    gradient: Array | None = None
    op: Op | None = None
    #: The source of each operand. None for the precomputed result that a custom op takes.
    inputs: list[Any] = field(default_factory=list)
    args: Sequence[Array] = ()
    place: Place | None = None
    #: Its position among the ops.
    index: int = -1
    #: The position of the last op that reads it.
    last_use: int = -1
    released: bool = False
    #: Whether it is a module's parameter, which is shown inside the boxes that read it.
    owned: bool = False
    #: Whether it is data that its reader's function or module made for itself, such as a mask.
    local: bool = False
    #: For an operand that is not its source as it is: the index of its slice, or MADE_FROM.
    portions: dict[int, str] | None = None
    parent: Any = None

    @property
    def differentiable(self) -> bool:
        """Whether a gradient can reach this value."""
        return self.kind in ("op", "parameter")

    @property
    def result(self) -> Vertex:
        """Itself, so that a vertex can stand wherever a group does."""
        return self


@dataclass(eq=False, slots=True)
class Group:
    """Consecutive ops that can be shown as one box."""

    kind: GroupKind
    label: str
    children: list[Any] = field(default_factory=list)
    #: A module's path.
    name: str | None = None
    #: The Module, or the Derivatives of a pass.
    owner: Any = None
    #: The leaves, and groups of leaves, that are hidden when it is closed.
    leaves: list[Any] = field(default_factory=list)
    #: Of a turn: the value that the next turn reads.
    carried: Vertex | None = None
    parent: Any = None

    @property
    def result(self) -> Vertex:
        """The value that it gives."""
        return self.carried or self.children[-1].result

    @property
    def place(self) -> Place | None:
        """Where the user's code was when its last op ran."""
        return self.children[-1].place


Item: TypeAlias = Vertex | Group


def members(item: Item) -> list[Vertex]:
    """The ops within ``item`` in the order in which they ran, or the leaves of a group of those."""
    if isinstance(item, Vertex):
        return [item]
    found: list[Vertex] = []
    for child in item.children:
        if isinstance(child, Vertex):
            found.append(child)
        else:
            found += members(child)
    return found


def groups_in(group: Group) -> Iterator[Group]:
    """``group`` and all the groups of ops within it, outer ones first."""
    pending = [group]
    while pending:
        yield (group := pending.pop())
        pending += [child for child in reversed(group.children) if isinstance(child, Group)]


def holders(item: Item) -> Iterator[Group]:
    """The groups that hold ``item``, innermost first."""
    while (item := item.parent) is not None:
        yield item  # type: ignore[misc]


def is_library_module(item: Item) -> bool:
    """Whether it is a call of one of this package's modules."""
    if not (isinstance(item, Group) and item.kind == "module"):
        return False
    return type(item.owner).forward.__module__.startswith("tinygrad_mlp.")


def is_layer(item: Item) -> bool:
    """Whether it is a call of a module that has no wiring of the user's to show."""
    if not (isinstance(item, Group) and item.kind == "module"):
        return False
    if any(child.kind == "module" for child in item.children):
        return False
    if len(item.children) == 1 and item.children[0].kind in ("op", "function"):
        return True
    return is_library_module(item) and next(item.owner.children(), None) is None


def arguments(call: Item) -> list[Vertex | None]:
    """The values that an op, function or layer was called with, as far as their order is known."""
    if isinstance(call, Vertex):
        return [source for source in call.inputs if source is not None]
    if len(call.children) == 1 and (call.kind == "module" or call.children[0].kind == "function"):
        return arguments(call.children[0])
    ops: list[Any] = members(call)
    if len(ops) == 1 and ops[0].op.name == "matmul":  # as that of dot is
        return arguments(ops[0])

    def is_inside(source: Vertex) -> bool:
        return source.index >= ops[0].index

    def origin(source: Vertex | None) -> Vertex | None:
        while source is not None and is_inside(source):
            source = source.inputs[0]
        return source

    main = [op for op in ops if op.label == call.label or op.label == "concatenate"]
    if call.kind == "function" and len(main) == 1 and main[0].inputs[0] is not None:
        found = list(map(origin, main[0].inputs))
        if main[0].label == call.label or call.label.endswith(("stack", "cat")):
            return found
    sources = dict.fromkeys(source for op in ops for source in op.inputs if source is not None)
    given = [x for x in sources if not (is_inside(x) or x.owned or x.local or x.kind == "constant")]
    given.sort(key=lambda source: not source.differentiable)
    is_loss = call.label.lower().endswith(("loss", "entropy", "with_logits"))
    has_target = is_loss and [x.differentiable for x in given] == [True, False]
    return [*given] if len(given) == 1 or has_target else []
