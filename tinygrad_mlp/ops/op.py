"""The record that declares an op, and the table of all ops."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from tinygrad_mlp.ops.blocks import in_blocks

Array: TypeAlias = Any
"""An array, a NumPy scalar, or anything that speaks NumPy's protocols, as a Tensor does."""

Rule: TypeAlias = Callable[..., Array]
"""``rule(g, out, *args, **params)``: from the gradient ``g`` of the result to that of one input."""

Family: TypeAlias = Literal[
    "elementwise",  # operands broadcast against each other
    "reduction",  # takes ``axis`` (a sorted tuple) and ``keepdims``
    "along",  # works along one ``axis``
    "stacked",  # works on the last axes, as ``signature`` says; leading axes broadcast
    "shape",  # moves elements about
    "index",  # takes an ``index``, and the arrays within it as further operands
    "random",  # a pure function of a generator's counter
    "loop",  # runs the ops of its setting ``loop`` many times
    "custom",  # a user's own: nothing is known of it
]

TABLE: dict[str, Op] = {}
"""Every built-in op by name. Dispatch, tests, pictures and the reference page all read this."""


class Limit(NamedTuple):
    """How to find the terms of a rule that are 0 / 0 at repeated values. See ``core/limits.py``."""

    #: ``repeats(out, a)`` says which matrices have such terms.
    repeats: Callable[..., Array]
    #: ``direction(out, a)`` is a change of the result that moves the values apart.
    direction: Callable[..., Array]
    #: ``term(n, slope, out, a)``, from the nth derivative of ``g`` in that direction.
    term: Callable[..., Array]


@dataclass(eq=False, repr=False, slots=True)
class Op:
    """One primitive: what it computes, and how gradients flow back through it.

    Arrays are positional and settings are keywords, for ``forward`` and for the rules. A rule is
    a plain NumPy expression. It may leave broadcasting and casting to the backward walk.
    """

    name: str
    family: Family
    forward: Callable[..., Array]
    #: One rule for each operand, or None where no gradient flows.
    rules: Sequence[Rule | None] = ()
    #: Instead of ``rules``: ``joint(needed, g, out, *args)`` gives all the gradients at once.
    joint: Callable[..., Sequence[Array | None]] | None = None
    #: Where the op is defined, for each operand (the last one repeats): the two ends of an open
    #: interval, and between them any points that it lacks.
    domain: Sequence[tuple[float, ...]] = ((-math.inf, math.inf),)
    #: ``kinks(*args, **params)`` is zero where the op has no derivative.
    kinks: Callable[..., Array] | None = None
    #: Operands share a dtype ("common"), a floating dtype ("float"), or stay as they are (None).
    promotion: Literal["common", "float"] | None = "float"
    #: Which operands take part in promotion. The others are masks or indices.
    promoted: slice | None = None
    #: The local factor can be infinite or NaN, so a zero incoming gradient has to beat it.
    steep: bool = False
    #: What the rule leaves out, where it would divide zero by zero.
    limit: Limit | None = None
    #: The result may share the first operand's memory.
    view: bool = False
    #: An element takes long enough to repay running large arrays by blocks, in several threads.
    costly: bool = False
    #: The same function in terms of simpler ops. The compiler traces it; nobody differentiates it.
    expansion: Callable[..., Array] | None = None
    #: If the op stands for a whole function: runs that again, so that its own ops are recorded.
    recompute: Callable[..., Array] | None = None
    #: It only passes its first operand on, and its rule works on Tensors, so it needs no values.
    on_tensors: bool = False
    #: The ufunc that means this op.
    ufunc: Any = None
    #: The core axes of a "stacked" op, in NumPy's notation.
    signature: str | None = None
    #: The likely fix when the operands' shapes do not fit.
    hint: str = ""
    #: The names under which a plain elementwise op is a function, a method and an in-place method.
    public: Sequence[str] = ()
    #: What tests draw for each operand: "f" floats, "i" integers, "b" booleans. Floats if empty.
    kinds: str = ""
    #: The values that tests try for each setting that the family does not supply.
    settings: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    #: What intervals cannot say: ``prepare(*args)`` makes operands valid, a matrix invertible.
    prepare: Callable[..., Sequence[Array]] | None = None

    def __call__(self, *args: Any, **params: Any) -> Array:
        """Run on plain arrays, unless an operand (a Tensor) asks to intercept the call."""
        for arg in args:
            if hasattr(arg, "__apply_op__"):
                return arg.__apply_op__(self, *args, **params)
        return self.forward(*args, **params)

    def __repr__(self) -> str:
        return f"<op {self.name}>"


def declare(
    name: str,
    family: Family,
    forward: Callable[..., Array],
    *rules: Rule | None,
    composed: bool = False,
    **facts: Any,
) -> Op:
    """Add an op to the table. ``composed`` says that ``forward`` is its own expansion."""
    if composed:
        facts["expansion"] = forward
    if facts.get("costly"):
        forward = in_blocks(forward, facts.get("signature"))
    TABLE[name] = Op(name, family, forward, rules, **facts)
    return TABLE[name]
