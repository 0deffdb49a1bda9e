"""The ways in which hand-written code gives its value and its gradients."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_mlp.check.by_hand.names import is_gradient
from tinygrad_mlp.support.signatures import name_of, positional_parameters

Call = Callable[..., Any]
"""``call(function, *args)``: how the user's functions are to be run."""


@dataclass
class Convention:
    """``value = fn(*args)`` and ``gradients = grad(*args)``."""

    fn: Any
    #: The function that computes the gradients.
    rule: Any
    #: Whether ``fn`` is itself a gradient, and ``rule`` is about its first argument alone.
    is_hessian: bool = False
    #: Whether ``rule`` takes the gradient of each output. It is known once ``forward`` has run.
    takes_upstream = False

    def forward(self, call: Call, args: Sequence[Any]) -> tuple[list[Any], Any]:
        """The outputs, and whatever ``backward`` needs."""
        result = call(self.fn, *args)
        if result is None or isinstance(result, tuple | dict):
            raise TypeError(
                f"With grad=, the function must return one number or array, not {result!r:.60}. "
                "Use grad=True for (loss, gradients), and backward= for (out, cache)."
            )
        return [result], None

    def backward(self, call: Call, args: Sequence[Any], kept: Any, upstream: list[Any]) -> Any:
        """The gradients."""
        return call(self.rule, *args)


class ValueAndGradient(Convention):
    """``value, gradients = fn(*args)``, or ``value, dW, db = fn(*args)``."""

    def forward(self, call: Call, args: Sequence[Any]) -> tuple[list[Any], Any]:
        """The value, and the gradients."""
        result = call(self.fn, *args)
        if not isinstance(result, tuple | list) or len(result) < 2:
            raise TypeError(
                f"With grad=True, the function must return (loss, gradients), not {result!r:.60}."
            )
        return [result[0]], result[1] if len(result) == 2 else tuple(result[1:])

    def backward(self, call: Call, args: Sequence[Any], kept: Any, upstream: list[Any]) -> Any:
        """The gradients that came with the value."""
        return kept


class ForwardAndBackward(Convention):
    """``out, cache = fn(*args)`` and ``backward(dout, cache)``, and the relatives of those.

    The parameters of ``backward`` tell whether there is a cache, and whether it takes the inputs.
    """

    def __init__(self, fn: Any, rule: Any) -> None:
        super().__init__(fn, rule)
        parameters = positional_parameters(rule)
        self.required = [p.name for p in parameters if p.default is p.empty]
        self.gradients = [i for i, name in enumerate(self.required) if is_gradient(name)]

    def forward(self, call: Call, args: Sequence[Any]) -> tuple[list[Any], Any]:
        """The outputs, and a list of the cache if there is one."""
        result = call(self.fn, *args)
        if result is None or isinstance(result, dict):
            raise TypeError(
                f"With backward=, the function must return out or (out, cache), not {result!r:.60}."
            )
        parts = list(result) if isinstance(result, tuple) else [result]
        has_cache = 1 < len(parts) != len(self.gradients)
        outputs, cache = (parts[:-1], parts[-1:]) if has_cache else (parts, [])
        if len(self.gradients) == 1 and len(self.required) == len(parts):  # out, x, w
            outputs, cache = parts[:1], parts[1:]
        # The backward pass of a loss may start from nothing.
        is_loss = len(outputs) == 1 and not np.shape(outputs[0])
        starts_alone = len(self.required) in (len(cache), len(cache) + len(args))
        self.takes_upstream = not (is_loss and starts_alone and not self.gradients)
        return outputs, cache

    def backward(self, call: Call, args: Sequence[Any], kept: Any, upstream: list[Any]) -> Any:
        """Call ``backward`` with the arguments that its parameters ask for."""
        upstream = upstream if self.takes_upstream else []
        unpacked = kept[0] if kept and isinstance(kept[0], tuple | list) else kept
        is_last = self.gradients == [len(self.required) - 1]  # as in backward(cache, dout)
        for rest in (kept, unpacked, [*kept, *args], args, []):
            given = [*rest, *upstream] if is_last else [*upstream, *rest]
            if _accepts(self.rule, given):
                return call(self.rule, *given)
        raise TypeError(
            f"Cannot tell how to call {name_of(self.rule)}({', '.join(self.required)}). Pass "
            "backward=lambda dout, cache: ..., for a function that returns (out, cache)."
        )


def _accepts(function: Any, args: list[Any]) -> bool:
    try:
        inspect.signature(function).bind(*args)
    except TypeError:
        return False
    except ValueError:  # a built-in function, which shows no parameters
        pass
    return True


class HessianProduct(Convention):
    """A gradient as the function, and SciPy's ``hessp(x, p, *args)`` as its backward pass."""

    takes_upstream = True

    def backward(self, call: Call, args: Sequence[Any], kept: Any, upstream: list[Any]) -> Any:
        """A Hessian is symmetric, so its product with a vector is a backward pass too."""
        return call(self.rule, args[0], upstream[0], *args[1:])


def convention_of(fn: Any, grad: Any, backward: Any = None) -> Convention | None:
    """The convention that ``grad=`` or ``backward=`` asks for, if either does."""
    has_grad = grad is not None and grad is not False
    if has_grad and backward is not None:
        raise ValueError("Pass the hand-written gradient as grad= or as backward=, not as both.")
    if backward is not None and not callable(backward):
        raise ValueError(f"backward= takes a function, not {backward!r:.60}.")
    if has_grad and not (grad is True or callable(grad)):
        raise ValueError(
            "grad= takes a function that gives the first derivative, or True if the function "
            f"returns (loss, gradients), not {grad!r:.60}."
        )
    if has_grad:
        return ValueAndGradient(fn, fn) if grad is True else Convention(fn, grad)
    return None if backward is None else ForwardAndBackward(fn, backward)
