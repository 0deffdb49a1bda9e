"""A user's own op, in plain NumPy."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.dependence import as_one_op, following
from tinygrad_mlp.core.dtypes import to_array
from tinygrad_mlp.core.modes import active_trace, grad_enabled
from tinygrad_mlp.core.record import apply
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.interop.graph_array import GraphArray, call
from tinygrad_mlp.ops.op import Array, Op, Rule
from tinygrad_mlp.trace.hooks import about_to_call, setting_up

_NEEDS_ARRAYS = (TypeError, RuntimeError, AttributeError, ValueError)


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
        if any(type(arg) is GraphArray for arg in args):
            return call(self, args, params)
        if not any(isinstance(arg, Tensor) or hasattr(arg, "__as_tensor__") for arg in args):
            about_to_call(self.__wrapped__)  # type: ignore[attr-defined]
            return self.__wrapped__(*args, **params)  # type: ignore[attr-defined]
        floats = [arg.dtype for arg in args if isinstance(arg, Tensor) and arg.dtype.kind == "f"]
        dtype = np.result_type(*floats) if floats else None
        if any(arg is None or isinstance(arg, str) or callable(arg) for arg in args):
            raise TypeError(f"{self.op.name} takes arrays by position. Pass settings by keyword.")
        operands = [as_tensor(arg, dtype if isinstance(arg, float) else None) for arg in args]
        result = apply(self.op, *operands, **params)
        if params and (node := result.grad_fn):  # a setting's array may be changed before the pass
            node.params = {k: x.copy() if type(x) is np.ndarray else x for k, x in params.items()}
        # The function sees an int as a 0-d array, by which NumPy would widen the result.
        numbers = any(isinstance(arg, int | np.integer) for arg in args)
        narrow = numbers and dtype is not None and result.dtype.kind == "f"
        return result.astype(dtype) if narrow else result

    def defvjp(self, *rules: Rule | None) -> Primitive:
        """Give one rule for each array argument: ``rule(g, out, *args, **settings)``.

        It turns ``g``, the gradient of the result ``out``, into that of its argument. None says
        that no gradient flows. For second derivatives the rules also run on Tensors.
        """
        name = self.op.name
        if not all(rule is None or callable(rule) for rule in rules):
            raise TypeError(f"Each rule in {name}.defvjp(...) must be a function or None.")
        given = [rule and _Rule(self.op, rule, i) for i, rule in enumerate(rules)]

        def gradient(i: int, *arrays: Array, **params: Any) -> Array:
            if i >= len(rules):
                raise RuntimeError(f"{name}.defvjp(...) gave no rule for argument {i}.")
            return (rule := given[i]) and rule(*arrays, **params)

        self.op.rules = rules  # for pictures to quote
        self.op.joint = lambda needed, *arrays, **params: [
            gradient(i, *arrays, **params) if need else None for i, need in enumerate(needed)
        ]
        return self

    def _no_rules(self, *args: Any, **params: Any) -> Any:
        raise RuntimeError(f"{self.op.name} has no derivative. Give it one with .defvjp(rule).")


class _Rule:
    """A user's rule. It runs on Tensors only when it is being differentiated in turn."""

    def __init__(self, primitive: Op, rule: Rule, position: int) -> None:
        name = primitive.name

        def total(g: Array, out: Array, *args: Array, **params: Any) -> Array:
            gradient = rule(g, out, *args, **params)
            return np.zeros_like(args[position]) if gradient is None else gradient

        def refuse(*_: Any, **__: Any) -> Any:
            raise RuntimeError(
                f"The rule of {name} cannot be differentiated, as it does not run on Tensors. "
                "Write it with operators, np.* functions and other primitives, and no float()."
            )

        total.__name__ = f"{name}_vjp"
        self.primitive, self.total = primitive, total
        self.op = Op(total.__name__, "custom", _on_arrays(total), joint=refuse, promotion=None)

    def __call__(self, *arrays: Array, **params: Any) -> Array:
        if grad_enabled.get():
            variables = [x for x in arrays if isinstance(x, Tensor) and x.requires_grad]
            about_to_call(self.total)
            # A rule that needs real arrays still gives first derivatives, and its op refuses the
            # second. If the rule is simply faulty, the op raises that again.
            forgiving = contextlib.suppress(*_NEEDS_ARRAYS)
            with as_one_op(arrays) as parts, following(variables) as (found,), forgiving:
                parts.append(as_tensor(self.total(*arrays, **params)))
            if parts and not found.escaped:
                if any(x is not arrays[0] for x in variables):
                    setting_up(lambda: self._refuse_leftovers(arrays, params))
                return parts[0]
        elif active_trace.get() is None:
            return self.op.forward(*arrays, **params)
        return apply(self.op, *arrays, **params)

    def _refuse_leftovers(self, operands: Sequence[Array], params: dict[str, Any]) -> None:
        """Raise if the rule reads what the function left behind, which would seem constant."""
        g, out, *args = [x._array if isinstance(x, Tensor) else x for x in operands]
        first = self.op.forward(g, out, *args, **params)
        nearby = [x + (abs(x) + 1) / 64 if x.dtype.kind == "f" else x for x in args]
        with contextlib.suppress(Exception):  # that point may be outside the function's domain
            self.primitive.forward(*nearby, **params)
        if not np.array_equal(first, self.op.forward(g, out, *args, **params), equal_nan=True):
            raise RuntimeError(
                f"The rule of {self.primitive.name} cannot be differentiated, as it uses a value "
                "that the function stored. Compute it from the rule's own arguments."
            )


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


primitive.__module__ = "tinygrad_mlp"
