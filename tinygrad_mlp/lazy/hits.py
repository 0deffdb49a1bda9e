"""Doing again an op that has been put off before, with no general sorting out of its operands.

How an op is promoted, whether it can wait and what it gives all follow from its entry. So a hot
entry gets a few lines of generated Python, which check that the operands are as they were. That
takes half the time of ``apply``, to which anything unexpected is left.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any
from weakref import ref

from tinygrad_mlp.core.dtypes import FLOATS, float32, float64
from tinygrad_mlp.core.modes import active_trace, current_scope, grad_enabled
from tinygrad_mlp.core.node import Node
from tinygrad_mlp.core.pending import Pending
from tinygrad_mlp.core.scopes import pass_name_on
from tinygrad_mlp.core.storage import keep
from tinygrad_mlp.core.tensor import Tensor, wrap
from tinygrad_mlp.core.views import join_view
from tinygrad_mlp.lazy.entries import Entry
from tinygrad_mlp.lazy.stretch import Stretch
from tinygrad_mlp.ops.elementwise import pow_
from tinygrad_mlp.support.callsite import is_ours, user_frame

_MOST_OPERANDS = 8
_FILE = "<tinygrad_mlp: a replayed op>"
is_ours[_FILE] = True

_TENSOR = """
if not isinstance(x{i}, Tensor): return None
a{i}, n{i} = x{i}._array, x{i}._node"""
_OUTSIDE = """
if x{i}._alias is not None: a{i} = keep(x{i})
if type(a{i}) is Pending:
    if a{i}.stretch is stretch: return None
    a{i} = a{i}.get()"""
_NUMBER = """
if type(x{i}) is not float and type(x{i}) is not int and type(x{i}) is not scalar{i}: return None"""

#: For each kind of operand: the checks on ``x``, which find its array ``a`` and its node ``n``.
_OPERANDS = {
    "result": _TENSOR
    + """
if type(a{i}) is not Pending or a{i}.stretch is not stretch or a{i}.slot != known{i}:
    return None""",
    "input": _TENSOR
    + _OUTSIDE
    + """
if a{i} is not values[known{i}]: return None""",
    "new input": _TENSOR
    + _OUTSIDE
    + """
if (a{i}.shape, a{i}.strides) != known{i} or a{i}.dtype is not dtype{i}: return None
address{i} = id(a{i})""",
    "number": _NUMBER
    + """
a{i}, n{i} = scalar{i}(x{i}), None""",
    "exponent": _NUMBER
    + """
if x{i} != known{i}: return None
a{i}, n{i} = known{i}, None""",
}

# The line that changes the stretch makes no call, so neither Ctrl-C nor a finaliser can split it.
_HIT = """
def make(entry, previous, op, settings, layout, depth, code, {constants}):
    slot, shape, dtype = entry.first, layout.shape, layout.dtype
    def hit(replayer, stretch, operands, params):
        if len(operands) != {count} or params != settings or active_trace.get() is not None:
            return None
        [{operands}] = operands
        values, pendings = stretch.values, stretch.pendings{checks}
        y = new(Pending)
        y.slot = slot; y.array = None
        y.shape = shape; y.dtype = dtype; y.flags = layout
        added, held = ({added}None,), ref(y)
        if stretch.tip is not previous or replayer.stretch is not stretch: return None
        y.stretch = stretch; stretch.tip = entry; values += added; pendings[slot] = held{addresses}
        if ({recorded}) and grad_enabled.get():
            try:
                frame = getframe(depth)
            except ValueError:
                frame = None
            if frame is None or frame.f_code is not code:
                frame = user_frame()[0]
            position = frame.f_code, frame.f_lasti
            node = Node(op, ({nodes}), ({arrays}), params, y, current_scope.get(), position)
            stretch.nodes[slot] = ref(node)
            result = wrap(y, node)
        else:
            result = wrap(y)
            if n0 is not None and n0.name is not None: pass_name_on(n0, result, op, op.view)
        {view}
        return result
    return hit
"""
_NAMES: list[Any] = [Node, Pending, Tensor, join_view, keep, pass_name_on, user_frame, wrap]
_GLOBALS = {thing.__name__: thing for thing in _NAMES}
_GLOBALS |= {mode.name: mode for mode in (active_trace, current_scope, grad_enabled)}  # type: ignore[misc]
_GLOBALS |= {"new": object.__new__, "getframe": sys._getframe, "ref": ref}  # type: ignore[dict-item]


def make_hit(entry: Entry, operands: Sequence[Any], stretch: Stretch) -> Callable[..., Any] | None:
    """``hit(replayer, stretch, operands, params)``, which gives a Tensor or None; if there is one.

    ``operands`` are those of the call that has just brought ``stretch`` to ``entry``, promoted.
    """
    (op, params), previous, layout = entry.function, entry.previous, entry.layouts[0]
    assert previous is not None and layout is not None
    if entry.fallible or (op.view and len(operands) > 1) or len(operands) > _MOST_OPERANDS:
        return None
    floats = {x.dtype for x in operands[op.promoted or slice(None)] if isinstance(x, Tensor)}
    takes_numbers = op.promotion and floats in ({float32}, {float64})
    kinds: list[str] = []
    constants: list[Any] = []
    new = previous.first + len(previous.layouts)  # the slot of the next new input
    known: Any
    for x, known in zip(operands, entry.operands, strict=True):
        if not isinstance(x, Tensor):
            is_exponent = type(known) is not int
            if not takes_numbers or x.dtype not in floats or not (is_exponent or known == new):
                return None
            if op is pow_ and not is_exponent:
                return None  # which exponents are constants is for ``Stretch`` to say
            kind, known = ("exponent", known[0]) if is_exponent else ("number", None)
        elif type(known) is not int or (op is pow_ and kinds and not x.ndim):
            return None
        elif known == new:
            kind, known = "new input", (stretch.values[new].shape, stretch.values[new].strides)
        elif known < previous.first + len(previous.layouts):
            kind = "result" if known in stretch.pendings else "input"
        else:
            return None  # one new input, twice
        kinds.append(kind)
        constants += known, x.dtype, x.dtype.type, new
        new += kind in ("new input", "number")
    differentiable = bool(op.rules or op.joint) and layout.dtype in FLOATS
    frame, depth = user_frame()
    make = _maker(tuple(kinds), differentiable, op.view)
    # Seen from a hit, the user's code is likely to be as far up the stack as it is now.
    return make(entry, previous, op, params, layout, depth - 1, frame.f_code, *constants)


@functools.cache
def _maker(kinds: tuple[str, ...], differentiable: bool, is_view: bool) -> Callable[..., Any]:
    def each(text: str, *only: str) -> str:
        return "".join(text.format(i=i) for i, kind in enumerate(kinds) if kind in (only or kinds))

    checks = "".join(_OPERANDS[kind].format(i=i) for i, kind in enumerate(kinds))
    wanting = each("n{i} is not None and n{i}.requires_grad or ", "result", "input", "new input")
    source = _HIT.format(
        count=len(kinds),
        constants=each("known{i}, dtype{i}, scalar{i}, slot{i}, "),
        operands=each("x{i}, "),
        checks=checks.replace("\n", "\n" + 8 * " "),
        added=each("a{i}, ", "new input", "number"),
        addresses=each("; stretch.slots[address{i}] = slot{i}", "new input"),
        recorded=f"{wanting}False" if differentiable else "False",
        nodes=each("n{i}, "),
        arrays=each("a{i}, "),
        view="join_view(result, op, operands, params)" if is_view else "",
    )
    names: dict[str, Any] = dict(_GLOBALS)
    exec(compile(source, _FILE, "exec"), names)
    return names["make"]
