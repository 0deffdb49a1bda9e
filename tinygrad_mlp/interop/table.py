"""The table of NumPy's functions that work on Tensors, and what its entries share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

import numpy as np

from tinygrad_mlp import functions as tg
from tinygrad_mlp.core.modes import active_trace, grad_enabled
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.functions.registry import Function, write_out
from tinygrad_mlp.support.tree import map_leaves

FUNCTIONS: dict[Any, Function] = {}
"""What each NumPy function does when it is handed a Tensor."""


class Unsupported(TypeError):
    """A NumPy function, or one of its arguments, has no differentiable form here."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} is not supported on Tensors. Build it from supported functions, wrap "
            "it with tg.primitive, or pass tensor.detach() if no gradient should flow."
        )


def means(numpy_function: Any) -> Callable[[Function], Function]:
    """A decorator that enters a function in the table."""
    return lambda ours: FUNCTIONS.setdefault(numpy_function, ours)


def enter(functions: Mapping[str, Function], module: Any = np) -> None:
    """Enter functions by name, since mypy takes minutes over a dict with NumPy's as its keys."""
    FUNCTIONS.update({attrgetter(name)(module): ours for name, ours in functions.items()})


def same_name(names: str) -> dict[str, Function]:
    """Our functions of these names."""
    return {name: getattr(tg, name) for name in names.split()}


def on_values(function: Function) -> Function:
    """``function`` applied to the tensors' arrays. Only for results that are not differentiable."""

    def read(x: Any) -> Any:
        return x._peek(f"np.{function.__name__}") if isinstance(x, Tensor) else x

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map_leaves(read, args), **map_leaves(read, kwargs))

    return call


def flat_if_none(a: Any, axis: int | None) -> tuple[Tensor, int]:
    """The tensor and the axis to work along. NumPy's ``axis=None`` flattens."""
    return (tg.flatten(a), 0) if axis is None else (as_tensor(a), axis)


def deliver(result: Tensor, out: Any, name: str) -> Any:
    """Write ``result`` into ``out``, unless it is an array and that would lose a gradient."""
    if not isinstance(out, np.ndarray):
        return write_out(out, result, name)
    if result.requires_grad and grad_enabled.get():
        raise RuntimeError(
            f"{name} cannot write into a NumPy array, as that would drop the gradient. Write "
            "a = a + t rather than a += t, make the array with tinygrad_mlp.numpy, or use "
            "t.detach()."
        )
    if trace := active_trace.get():
        trace.escape(f"{name} writes into a NumPy array")
    np.copyto(out, result._peek(name))
    return out
