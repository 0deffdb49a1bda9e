"""The NumPy expression for one step of a trace."""

from __future__ import annotations

from typing import Any

import numpy as np

from tinygrad_mlp.export.notation import notation_for
from tinygrad_mlp.export.standalone import Namespace
from tinygrad_mlp.export.syntax import fill_in
from tinygrad_mlp.ops.indexing import ARRAY
from tinygrad_mlp.trace.steps import Step


def expression_for(step: Step, operands: list[str], namespace: Namespace) -> str:
    """An expression for the result of ``step``, from expressions for its operands."""
    op = step.op
    settings = {key: namespace.literal(value) for key, value in step.params.items()}
    if op.family == "custom":
        arguments = ", ".join([*operands, *map("=".join, settings.items())])
        return f"np.asarray({namespace.refer(op, op.name)}({arguments}))"
    if op.ufunc is not None:
        operands = _with_plain_numbers(step, operands)
    if op.name == "getitem":
        return fill_in(f"({operands[0]})[{subscript(step.params['index'], operands[1:])}]", [], {})
    if op.name == "concatenate":
        return f"np.concatenate([{', '.join(operands)}], axis={settings['axis']})"
    if template := _template(step):
        if op.name == "astype":
            settings["dtype"] = f"np.{step.out.dtype}"
        if op.family == "reduction" and len(step.params["axis"]) == 1:
            settings["axis"] = str(step.params["axis"][0])
        return fill_in(template, operands, settings)
    function = namespace.refer(op.ufunc or op, op.name)
    return f"{function}({', '.join([*operands, *map('='.join, settings.items())])})"


def _template(step: Step) -> str | None:
    name, dimensions = step.op.name, [len(arg.shape) for arg in step.args]
    template = notation_for(step.op)
    if name == "linear" and dimensions[1:] == [2, 1]:
        return "a @ b.T + c"
    if name == "transpose" and step.params["axes"] == (1, 0):
        return "a.T"
    if template and step.op.family == "reduction" and not step.params["keepdims"]:
        is_whole = not step.out.shape
        return template.replace("axis=axis, keepdims=keepdims", "" if is_whole else "axis=axis")
    return template


def _with_plain_numbers(step: Step, operands: list[str]) -> list[str]:
    """``2.0`` for ``np.float32(2.0)``, where the other operand settles the dtype."""
    if len(step.args) != 2 or step.args[0].dtype != step.args[1].dtype:
        return operands
    for i, arg in enumerate(step.args):
        if arg.data is not None and not arg.shape and np.isfinite(arg.data):
            number = str(arg.data[()])
            number = number.removesuffix(".0") if number != "-0.0" else number
            return [number if j == i else operand for j, operand in enumerate(operands)]
    return operands


def subscript(index: tuple[Any, ...], arrays: list[str]) -> str:
    """An index as it is written between brackets, with ``arrays`` for the arrays in it."""
    remaining = iter(arrays)
    parts = []
    for part in index[:-1] if len(index) > 1 and index[-1] is ... else index:
        if isinstance(part, slice):
            bounds = ("" if n is None else str(n) for n in (part.start, part.stop, part.step))
            parts.append(":".join(bounds).removesuffix(":"))
        else:
            parts.append(next(remaining) if part == ARRAY else "..." if part is ... else str(part))
    return ", ".join(parts)
