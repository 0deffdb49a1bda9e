"""Derivatives of functions. All of them come from one recorded call and its backward passes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import numpy as np

from tinygrad_mlp.core.backward import ancestors
from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.modes import enable_grad, grad_enabled, no_grad
from tinygrad_mlp.core.node import Node, clock
from tinygrad_mlp.core.passes import run_pass
from tinygrad_mlp.core.record import apply
from tinygrad_mlp.core.tensor import Tensor, as_tensor, constant, snapshot
from tinygrad_mlp.functions.conversion import differentiating
from tinygrad_mlp.interop.graph_array import unwrapped
from tinygrad_mlp.ops.elementwise import clone
from tinygrad_mlp.ops.logic import checked
from tinygrad_mlp.support.tree import labelled_leaves, leaves, map_leaves, matching, rebuild
from tinygrad_mlp.transforms.arrays import exact, passed_as, returned
from tinygrad_mlp.transforms.custom import Attached

P = ParamSpec("P")
Function = Callable[..., Any]
Argnums = int | Sequence[int]


class Linearization:
    """One call of a function on variables of its own.

    Backward passes stop at these variables, so they cannot mistake another transform's for them.
    """

    def __init__(self, function: Function, primals: Sequence[Any], has_aux: bool = False) -> None:
        start = next(clock)
        self.primals = tuple(primals)
        variables = [_variable(*pair) for pair in labelled_leaves(self.primals)]
        self.inputs = [None if x is None else snapshot(x) for x in variables]
        with enable_grad(), differentiating(self.inputs):
            pairs = zip(leaves(self.primals), variables, strict=True)
            result = function(
                *rebuild(
                    self.primals, [x if x is None else passed_as(given, x) for given, x in pairs]
                )
            )
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError("With has_aux=True the function must return a pair: (result, aux).")
            value, aux = result if has_aux else (result, None)
            self._from_arrays = not any(isinstance(y, Tensor) for y in leaves(value))
            value = map_leaves(lambda x: x if x is None else exact(x), value)
            aux = map_leaves(unwrapped, aux)
        self.outputs = [None if y is None else snapshot(y) for y in leaves(value)]
        outside = _reaching_back(leaves((value, aux)), start) if grad_enabled.get() else set()
        #: Whether anything from before the call needs gradients of the results.
        self.connected = any(y is not None and y._node in outside for y in self.outputs)
        self.value, self.aux = map_leaves(functools.partial(_handed_out, outside), (value, aux))

    def returned(self, results: Any, *others: Any) -> Any:
        """``results`` as arrays, if the primals and the ``others`` that the caller gave were."""
        return returned(results, (self.primals, others), self._from_arrays)

    def pull(self, cotangents: Sequence[Any]) -> list[Any]:
        """From a cotangent for each output to one for each input."""
        pairs = [
            (y, g)
            for y, g in zip(self.outputs, cotangents, strict=True)
            if y is not None and g is not None and y.requires_grad
        ]
        nodes = [None if x is None else x._node for x in self.inputs]
        targets = {node for node in nodes if node is not None}
        found = {}
        if pairs and targets:
            outputs, seeds = zip(*pairs, strict=True)
            recorded = grad_enabled.get() and (
                self.connected or any(g.requires_grad for g in seeds)
            )
            found = run_pass(outputs, seeds, targets, True, recorded, linear=not self.connected)
        return [
            found[node] if node in found else _filled(x, 0)
            for x, node in zip(self.inputs, nodes, strict=True)
        ]

    def pushforward(self) -> Callable[[Sequence[Any]], list[Any]]:
        """The function from a tangent for each input to one for each output."""
        # The pullback u -> J'u is linear, so its own pullback is v -> Jv, at any u. Zeros would not
        # do for u: they beat infinite factors, and so would hide them.
        floats = [y if y is not None and y.dtype.kind == "f" else None for y in self.outputs]
        transposed = Linearization(lambda *u: self.pull(u), [_filled(y, 1) for y in floats])
        transposed.connected = self.connected  # a limit may link even a linear pass to the values
        may_be_nonlinear = self.has_own_backward()

        def push(tangents: Sequence[Any]) -> list[Any]:
            found = transposed.pull(tangents)
            if may_be_nonlinear:
                _check_linear(transposed.outputs, tangents, found)
            pairs = zip(self.outputs, found, strict=True)
            return [_filled(y, 0) if tangent is None else tangent for y, tangent in pairs]

        return push

    def has_own_backward(self) -> bool:
        """Whether a hook or a Function is on the way. Its ``backward`` need not be linear."""
        roots = [y._leaf() for y in self.outputs if y is not None and y.requires_grad]
        oldest = min((x._leaf().order for x in self.inputs if x is not None), default=0)
        return any(node.hooks or isinstance(node.op, Attached) for node in ancestors(roots, oldest))


@no_grad()
def _check_linear(gradients: Sequence[Any], tangents: Sequence[Any], pushed: Sequence[Any]) -> None:
    """The gradients are those of the outputs' sum. So along ``tangents`` they give its tangent."""
    pairs = [(g, v) for g, v in zip(gradients, tangents, strict=True) if v is not None]
    terms = [g * v for g, v in pairs] + [-y for y in pushed if y is not None]
    if pairs:
        share = max(float(np.finfo(x.dtype).eps) for x in terms) ** (1 / 3)
        total = sum(x.double().sum() for x in terms)
        size = sum(abs(x).double().sum() for x in [*terms, *[share * v for _, v in pairs]])
        demand = "Forward mode needs each hook and backward to be linear in the gradient. Use vjp"
        checked(total, ~(abs(total) > share * size), demand=demand)


def _variable(label: str, value: Any) -> Any:
    """The value as a tensor whose node is new, and which leads back to its history, if any."""
    if value is None:
        return None
    x = exact(value)
    if x.dtype.kind != "f":
        raise TypeError(
            f"Cannot differentiate with respect to argument {label}, which is {x.dtype}. Write "
            "1.0 rather than 1, convert it to a float dtype, or leave it out with argnums."
        )
    if x.requires_grad and grad_enabled.get():
        return x.clone()
    leaf = snapshot(x).detach_().requires_grad_()
    with enable_grad():  # a leaf could not be written to
        return apply(clone, leaf, _value=leaf._array)


def _reaching_back(results: Sequence[Any], start: int) -> set[Node | None]:
    """The nodes behind ``results`` that lead to one which is older than ``start``."""
    roots = [y._node for y in results if isinstance(y, Tensor) and y._node and y.requires_grad]
    reaching: set[Node | None] = {node for node in roots if node.order < start}
    for node in reversed(ancestors(roots, start)):
        for parent in node.parents:
            if parent and parent.requires_grad and (parent.order < start or parent in reaching):
                reaching.add(node)
    return reaching


def _handed_out(outside: set[Node | None], y: Any) -> Any:
    private = isinstance(y, Tensor) and y.requires_grad and y._node not in outside
    return y.detach() if private else y


def _filled(like: Tensor | None, number: int) -> Any:
    return None if like is None else constant(np.full(like.shape, number, like.dtype))


def _vectors(tree: Any, tensors: Sequence[Any], vectors: Any, what: str) -> list[Any]:
    """The leaves of ``vectors``, checked against those of ``tree`` and given their dtypes."""
    found: list[Any] = []
    for x, vector in zip(tensors, matching(tree, vectors, what), strict=True):
        if x is None or x.dtype.kind != "f":
            found.append(None)
            continue
        found.append(as_tensor(vector, x.dtype))
        if found[-1].shape != x.shape:
            raise ShapeError(f"{what} has shape {found[-1].shape} where {x.shape} is needed.")
    return found


def of_arguments(
    fun: Function, argnums: Argnums, args: Sequence[Any], kwargs: dict[str, Any], has_aux: bool
) -> tuple[Linearization, Callable[[Sequence[Any]], Any]]:
    """Record ``fun`` in the arguments ``argnums``. The second result nests a list as they are."""
    several = isinstance(argnums, Sequence)
    chosen = [operator.index(i) for i in (argnums if isinstance(argnums, Sequence) else [argnums])]
    if not all(-len(args) <= i < len(args) for i in chosen):
        raise TypeError(
            f"argnums={argnums}, but the call has {len(args)} positional arguments. Pass by "
            "position what is to be differentiated."
        )
    if len({i % len(args) for i in chosen}) < len(chosen):
        raise ValueError(f"argnums={argnums} names an argument twice.")

    def partial(*variables: Any) -> Any:
        full = list(args)
        for i, variable in zip(chosen, variables, strict=True):
            full[i] = variable
        return fun(*full, **kwargs)

    call = Linearization(partial, [args[i] for i in chosen], has_aux)
    return call, functools.partial(rebuild, call.primals if several else call.primals[0])


def value_and_grad(
    fun: Callable[P, Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[P, tuple[Any, Any]]:
    """As ``grad``, but gives ``(value, gradient)``, or ``((value, aux), gradient)``."""

    @functools.wraps(fun, updated=())
    def both(*args: Any, **kwargs: Any) -> Any:
        call, nested = of_arguments(fun, argnums, args, kwargs, has_aux)
        y = call.value
        if not (isinstance(y, Tensor) and y.numel() == 1 and y.dtype.kind == "f"):
            found = f"{y.dtype} of shape {y.shape}" if isinstance(y, Tensor) else type(y).__name__
            raise TypeError(
                f"grad needs a function that returns a floating-point scalar, not {found}. Reduce "
                "it with .sum(), use tg.jacobian, or pass has_aux=True for further results."
            )
        value, gradient = (y, call.aux) if has_aux else y, nested(call.pull([_filled(y, 1)]))
        return call.returned((value, gradient), args, kwargs)

    return both


def grad(fun: Callable[P, Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[P, Any]:
    """The function that gives the gradient of the scalar ``fun`` in the arguments ``argnums``.

    With ``has_aux``, ``fun`` returns ``(value, aux)`` and the result is ``(gradient, aux)``.
    """
    both = value_and_grad(fun, argnums, has_aux)

    @functools.wraps(fun, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, found = both(*args, **kwargs)
        return (found, value[1]) if has_aux else found

    return gradient


def vjp(fun: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """``(fun(*primals), pullback)``, then ``aux`` if there is one.

    ``pullback(v)`` multiplies ``v`` by the Jacobian, and gives a tuple with one item a primal.
    """
    call = Linearization(fun, primals, has_aux)

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        seeds = _vectors(call.value, call.outputs, cotangent, "The cotangent")
        return call.returned(rebuild(call.primals, call.pull(seeds)), cotangent)

    value, aux = call.returned((call.value, call.aux))
    return (value, pullback, aux) if has_aux else (value, pullback)


def jvp(
    fun: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """``(fun(*primals), its derivative along tangents)``, then ``aux`` if there is one."""
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise TypeError("primals and tangents are tuples of arguments: jvp(f, (x,), (v,)).")
    call = Linearization(fun, primals, has_aux)
    directions = _vectors(call.primals, call.inputs, tangents, "tangents")
    result = call.value, rebuild(call.value, call.pushforward()(directions))
    return call.returned((*result, call.aux) if has_aux else result, tangents)


def hvp(fun: Function, primals: Any, tangents: Any) -> Any:
    """The Hessian of the scalar ``fun`` times a vector, without forming the Hessian.

    Write ``hvp(f, x, v)`` or ``hvp(f, (x,), (v,))``. Several arguments give a tuple.
    """
    if not isinstance(primals, tuple) or hasattr(primals, "_fields"):
        primals, tangents = (primals,), (tangents,)
    call = Linearization(grad(fun, range(len(primals))), primals)
    directions = _vectors(call.primals, call.inputs, tangents, "tangents")
    products = rebuild(call.primals, call.pull(directions))  # v'H is Hv, as H is symmetric
    return call.returned(products[0] if len(products) == 1 else products, tangents)
