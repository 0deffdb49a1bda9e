"""Scripts: running the steps of a trace again, on other inputs or in another way."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import copy_context
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tinygrad_mlp.core.modes import current_scope, grad_enabled, quiet
from tinygrad_mlp.core.record import apply
from tinygrad_mlp.core.tensor import Tensor, constant
from tinygrad_mlp.support.locks import computing
from tinygrad_mlp.trace.steps import Step, Value

Hook = Callable[[Tensor], Tensor | None]
Runner = Callable[[Step, list[Any]], Any]


def on_tensors(step: Step, args: list[Any]) -> Tensor:
    """Do a step as the function did it."""
    return apply(step.op, *args, **step.params)


def on_arrays(step: Step, args: list[Any]) -> Any:
    """Do a step on plain arrays."""
    with computing.lock:
        return quiet.copy().run(step.op.forward, *args, **step.params)


@dataclass
class Script:
    """Steps to replay, the values wanted of them, and the hooks that were put on the way."""

    steps: list[Step]
    results: Sequence[Value]
    hooks: dict[Value, list[Hook]] = field(default_factory=dict)

    def replay(self, inputs: Mapping[Value, Any], run: Runner = on_tensors) -> list[Any]:
        """The results, when ``run`` does each step. They are Tensors if ``inputs`` are."""
        with np.errstate(all="ignore"):  # and the modes that it sets end with it
            return copy_context().run(self._replay, dict(inputs), run)

    def _replay(self, values: dict[Value, Any], run: Runner) -> list[Any]:
        tensors = any(isinstance(x, Tensor) for x in values.values())
        last_use = {arg: step for step in self.steps for arg in step.args}
        kept = set(self.results)

        def given(value: Value) -> Any:
            if value.data is None:
                return values[value]
            is_array = tensors and (value in kept or isinstance(value.data, np.ndarray))
            return constant(value.data) if is_array else value.data

        for step in self.steps:
            current_scope.set(step.scope)
            grad_enabled.set(step.recorded)
            result = values[step.out] = run(step, list(map(given, step.args)))
            for hook in self.hooks.get(step.out, ()):
                if isinstance(result, Tensor) and result.requires_grad:
                    result.register_hook(hook)
            for arg in step.args:
                if last_use[arg] is step and arg not in kept:
                    values.pop(arg, None)
        return list(map(given, self.results))
