"""A user's own op, in plain NumPy."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.core.dtypes import to_array
from tinygrad_mlp.core.modes import active_trace, grad_enabled
from tinygrad_mlp.core.record import apply
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.ops.op import Array, Op, Rule


class Primitive:
    """A NumPy function that the graph records as one op. Make one with ``@tg.primitive``.

    Arrays are positional arguments, and settings are keywords.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        name = getattr(function, "__name__", type(function).__name__)
        self.op = Op(name, "custom", _on_arrays(function), joint=self._no_rules, promotion=None)
        functools.update_wrapper(self, function)

    def __call__(self, *args: Any, **params: Any) -> Any:
        """A Tensor if any argument is one. On plain arrays, the plain function."""
        if any(isinstance(value, Tensor) for value in params.values()):
            raise TypeError(f"Pass Tensors to {self.op.name} by position; keywords are settings.")
        if not any(isinstance(arg, Tensor) or hasattr(arg, "__as_tensor__") for arg in args):
            return self.__wrapped__(*args, **params)  # type: ignore[attr-defined]
        floats = [arg.dtype for arg in args if isinstance(arg, Tensor) and arg.dtype.kind == "f"]
        dtype = np.result_type(*floats) if floats else None
        operands = [as_tensor(arg, dtype if isinstance(arg, float) else None) for arg in args]
        return apply(self.op, *operands, **params)

    def defvjp(self, *rules: Rule | None) -> Primitive:
        """Give one rule for each array argument: ``rule(g, out, *args, **settings)``.

        It turns ``g``, the gradient of the result ``out``, into that of its argument. None says
        that no gradient flows. For second derivatives the rules also run on Tensors.
        """
        name = self.op.name
        ops = [
            rule and Op(f"{name}_vjp", "custom", _on_arrays(rule), promotion=None) for rule in rules
        ]

        def gradient(i: int, *arrays: Array, **params: Any) -> Array:
            if i >= len(rules):
                raise RuntimeError(f"{name}.defvjp(...) gave no rule for argument {i}.")
            rule, op = rules[i], ops[i]
            if rule is None or op is None:
                return None
            if grad_enabled.get():  # the rule is being differentiated in turn
                return as_tensor(rule(*arrays, **params))
            return (
                apply(op, *arrays, **params)
                if active_trace.get()
                else op.forward(*arrays, **params)
            )

        self.op.rules = rules  # for pictures to quote
        self.op.joint = lambda needed, *arrays, **params: [
            gradient(i, *arrays, **params) if need else None for i, need in enumerate(needed)
        ]
        return self

    def _no_rules(self, *args: Any, **params: Any) -> Any:
        raise RuntimeError(f"{self.op.name} has no derivative. Give it one with .defvjp(rule).")


def _on_arrays(function: Callable[..., Any]) -> Callable[..., np.ndarray]:
    """``function``, unable to write to its arguments or to keep a hold on its result."""

    @functools.wraps(function)
    def guarded(*args: Array, **params: Any) -> np.ndarray:
        views = [np.asarray(arg).view() for arg in args]
        for view in views:
            view.flags.writeable = False
        result = function(*views, **params)
        if result is None or isinstance(result, tuple):
            raise TypeError(f"{guarded.__name__} must return one array, not {result!r:.40}.")
        return to_array(np.array(result))

    return guarded


def primitive(function: Callable[..., Any]) -> Primitive:
    """Make a NumPy function an op. Give it its derivative with ``.defvjp``."""
    return Primitive(function)
