"""Python's operators on Tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tinygrad_mlp.core import shortcuts
from tinygrad_mlp.core.functions.products import matmul
from tinygrad_mlp.core.mutation import assign
from tinygrad_mlp.core.record import apply
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.ops import elementwise, logic
from tinygrad_mlp.ops.op import Op

_ARITHMETIC = {
    "add": ("+=", elementwise.add),
    "sub": ("-=", elementwise.sub),
    "mul": ("*=", elementwise.mul),
    "truediv": ("/=", elementwise.div),
    "floordiv": ("//=", elementwise.floor_divide),
    "mod": ("%=", elementwise.remainder),
    "pow": ("**=", elementwise.pow_),
    "and": ("&=", logic.bitwise_and),
    "or": ("|=", logic.bitwise_or),
    "xor": ("^=", logic.bitwise_xor),
    "rshift": (">>=", logic.right_shift),
    "lshift": ("<<=", logic.left_shift),
}


def _define(name: str, function: Callable[..., Any]) -> None:
    setattr(Tensor, f"__{name}__", function)


def _define_arithmetic(name: str, symbol: str, op: Op) -> None:
    _define(name, shortcuts.binary(op) if op.rules else lambda x, y: apply(op, x, y))
    _define(f"r{name}", shortcuts.binary(op, True) if op.rules else lambda x, y: apply(op, y, x))
    _define(f"i{name}", lambda x, y: assign(x, apply(op, x, y), symbol))


def _compare(op: Op) -> Callable[..., Any]:
    return lambda x, y: NotImplemented if y is None or isinstance(y, str) else apply(op, x, y)


def _unary(op: Op) -> Callable[..., Any]:
    return shortcuts.unary(op) if op.rules else lambda x: apply(op, x)


for _name, (_symbol, _op) in _ARITHMETIC.items():
    _define_arithmetic(_name, _symbol, _op)
for _op in (logic.eq, logic.ne, logic.lt, logic.le, logic.gt, logic.ge):
    _define(_op.name, _compare(_op))
_define("neg", _unary(elementwise.neg))
_define("abs", _unary(elementwise.abs_))
_define("invert", _unary(logic.bitwise_not))
_define("pos", lambda x: x)
_define("matmul", matmul)
_define("rmatmul", lambda x, y: matmul(y, x))
_define("imatmul", lambda x, y: assign(x, matmul(x, y), "@="))
_define("divmod", lambda x, y: (x // y, x % y))
_define("contains", lambda x, value: bool((x == value).any()))
_define("round", lambda x, digits=None: round(x.item(), digits))
