"""The right expression for a gradient, from our own rules and in the user's variables."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from typing import Any

import numpy as np

from tinygrad_mlp.check.lines.forward import ForwardPass
from tinygrad_mlp.core.modes import enable_grad
from tinygrad_mlp.export.expressions import expression_for
from tinygrad_mlp.export.standalone import ExportError, Namespace
from tinygrad_mlp.trace.script import Script, on_arrays
from tinygrad_mlp.trace.steps import Value

_LONGEST = 100  # characters


def right_expression(
    forward: ForwardPass, wanted: np.ndarray, scope: Mapping[str, Any]
) -> ast.expr | None:
    """Code that computes ``wanted`` from the arrays in ``scope``, if there is any that is short."""
    trace, namespace = forward.trace, Namespace()
    with enable_grad(), trace:
        forward.backward()
    steps = {step.out: step for step in trace.steps}
    inputs = {value: x._array for value, x in trace.inputs.items()}
    results = Script(trace.steps, list(steps)).replay(inputs, on_arrays)
    arrays: dict[Value, Any] = inputs | dict(zip(steps, results, strict=True))
    known = sorted(
        (t for t, x in scope.items() if isinstance(x, np.ndarray | np.generic | float)), key=len
    )

    def write(value: Value, depth: int) -> str:
        array: Any = arrays.get(value, value.data)
        is_literal = value.data is not None and not value.shape
        if text := next((t for t in known if not is_literal and _is_same(array, scope[t])), None):
            return text
        if is_literal:
            return namespace.literal(array.item())
        if value not in steps or depth > 12:
            raise ExportError
        step = steps[value]
        if _is_same(arrays.get(step.args[0], step.args[0].data), array):
            return write(step.args[0], depth + 1)
        return expression_for(step, [write(arg, depth + 1) for arg in step.args], namespace)

    for value in [value for value in steps if _is_same(arrays[value], wanted)][:3]:
        try:
            text = write(value, 0)
        except ExportError:
            continue
        if len(text) <= _LONGEST and not namespace.definitions:
            return ast.parse(text, mode="eval").body
    return None


def _is_same(a: Any, b: Any) -> Any:
    return (
        np.shape(a) == np.shape(b)
        and np.any(a)
        and np.allclose(a, b, 1e-6, 1e-9 * np.abs(b + 0.0).max())
    )
