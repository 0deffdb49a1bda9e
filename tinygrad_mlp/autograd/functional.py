"""Derivatives of a function at a point, with the arguments of ``torch.autograd.functional``.

``inputs`` is a tensor or a tuple of them, and the function returns one or the other. Results have
a history only with ``create_graph``. With ``strict``, an input or output that is not connected to
the others raises; otherwise its derivatives are zeros. Jacobians are always vectorised, in the
cheaper direction, so ``vectorize`` and the strategies change nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tinygrad_mlp import transforms
from tinygrad_mlp.core.backward import reverse_order
from tinygrad_mlp.core.modes import set_grad_enabled
from tinygrad_mlp.core.tensor import Tensor

__all__ = ["hessian", "hvp", "jacobian", "jvp", "vhp", "vjp"]

Function = Callable[..., Any]


def jacobian(
    func: Function,
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    strategy: str = "reverse-mode",
) -> Any:
    """Every derivative of ``func``. With tuples, ``[i][j]`` is that of output i in input j."""
    if strategy not in ("reverse-mode", "forward-mode"):
        raise ValueError(f'The strategy is "reverse-mode" or "forward-mode", not {strategy!r}.')
    with set_grad_enabled(create_graph):
        return transforms.jacobian(_of_one(func, strict, each_pair=True))(_checked(inputs))


def hessian(
    func: Function,
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    outer_jacobian_strategy: str = "reverse-mode",
) -> Any:
    """Every second derivative of the scalar ``func``. With a tuple, ``[i][j]`` is one block."""
    both = _gradient_and_value(func, strict)

    def gradient(*xs: Tensor) -> Any:
        return both(xs if isinstance(inputs, tuple) else xs[0])[0]

    return jacobian(gradient, inputs, create_graph, strict, vectorize, outer_jacobian_strategy)


def vjp(
    func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> tuple[Any, Any]:
    """``func(inputs)``, and ``v`` times the Jacobian. One output element needs no ``v``."""
    with set_grad_enabled(create_graph):
        value, pullback = transforms.vjp(_of_one(func, strict), _checked(inputs))
        return value, pullback(_vector(v, value))[0]


def jvp(
    func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> tuple[Any, ...]:
    """``func(inputs)``, and the Jacobian times ``v``. One input element needs no ``v``."""
    with set_grad_enabled(create_graph):
        return transforms.jvp(_of_one(func, strict), (_checked(inputs),), (_vector(v, inputs),))


def vhp(
    func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> tuple[Any, Any]:
    """The scalar ``func(inputs)``, and ``v`` times the Hessian."""
    both = _gradient_and_value(func, strict)

    def checked(x: Any) -> Any:
        gradient, value = both(x)
        if strict:
            _check_connected(_tensors(x), _tensors(gradient))
        return gradient, value

    with set_grad_enabled(create_graph):
        _, pullback, value = transforms.vjp(checked, _checked(inputs), has_aux=True)
        return value, pullback(_vector(v, inputs))[0]


def hvp(
    func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> tuple[Any, Any]:
    """The scalar ``func(inputs)``, and the Hessian times ``v``. By symmetry, that is ``vhp``."""
    return vhp(func, inputs, v, create_graph, strict)


def _tensors(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _checked(value: Any, what: str = "inputs") -> Any:
    for x in _tensors(value):
        if not isinstance(x, Tensor):
            raise TypeError(f"The {what} must be a Tensor or a tuple of them, not {x!r:.40}.")
    return value


def _vector(v: Any, like: Any) -> Any:
    """``v``, which is a tuple if and only if ``like`` is."""
    if v is None:
        if [x.numel() for x in _tensors(like)] != [1]:
            raise RuntimeError("v can be left out only where it would have a single element.")
        v = (x := _tensors(like)[0]).new_ones(x.shape)
    parts = _tensors(_checked(v, "vector v"))
    return parts[0] if len(parts) == 1 and not isinstance(like, tuple) else parts


def _of_one(func: Function, strict: bool, each_pair: bool = False) -> Function:
    """``func`` of one argument, the tensor or the tuple."""

    def call(x: Any) -> Any:
        result = _checked(func(*_tensors(x)), "function's outputs")
        if strict:
            for outputs in [(y,) for y in _tensors(result)] if each_pair else [_tensors(result)]:
                _check_connected(_tensors(x), outputs)
        return result

    return call


def _gradient_and_value(func: Function, strict: bool) -> Function:
    def scalar(x: Any) -> tuple[Tensor, Tensor]:
        y = _of_one(func, strict)(x)
        if isinstance(y, tuple) or y.numel() != 1:
            raise RuntimeError("A Hessian needs a function that returns a Tensor of one element.")
        return y.sum(), y

    return transforms.grad(scalar, has_aux=True)


def _check_connected(inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> None:
    roots = [y._leaf() for y in outputs if y.requires_grad]
    between = set(reverse_order(roots, [x._leaf() for x in inputs]))
    if not between.issuperset(x._node for x in (*inputs, *outputs)):
        raise RuntimeError(
            "An output is independent of an input, which strict=True forbids. In a second "
            "derivative, the outputs are the gradients."
        )
