"""NumPy's own notation for the ops that it has. The operands are a, b and c."""

from typing import Any

from tinygrad_mlp.ops import TABLE
from tinygrad_mlp.ops.reductions import as_axes, sum_along

_OPS = {
    "add": "a + b",
    "sub": "a - b",
    "mul": "a * b",
    "div": "a / b",
    "pow": "a ** b",
    "neg": "-a",
    "eq": "a == b",
    "ne": "a != b",
    "lt": "a < b",
    "le": "a <= b",
    "gt": "a > b",
    "ge": "a >= b",
    "bitwise_and": "a & b",
    "bitwise_or": "a | b",
    "bitwise_not": "~a",
    "matmul": "a @ b",
    "relu": "np.maximum(a, 0)",
    "masked": "np.where(b, a, 0)",
    "clone": "a.copy()",
    "detach": "a",
    "astype": "a.astype(dtype)",
    "reshape": "a.reshape(shape)",
    "transpose": "a.transpose(axes)",
    "broadcast_to": "np.broadcast_to(a, shape)",
    "sum": "a.sum(axis=axis, keepdims=keepdims)",
    "amax": "a.max(axis=axis, keepdims=keepdims)",
    "amin": "a.min(axis=axis, keepdims=keepdims)",
    "mean": "a.mean(axis=axis, keepdims=keepdims)",
}
_HELPERS = {sum_along: "a.sum(b)", as_axes: "a"}
_TEMPLATES = {id(TABLE[name]): template for name, template in _OPS.items()}
_TEMPLATES |= {id(helper): template for helper, template in _HELPERS.items()}


def notation_for(thing: Any) -> str | None:
    """The template for a call of ``thing``, if it is an op or a helper that NumPy can spell."""
    return _TEMPLATES.get(id(thing))
