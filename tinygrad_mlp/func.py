"""The transforms, with the names and arguments of ``torch.func``."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tinygrad_mlp import transforms
from tinygrad_mlp.core.modes import grad_enabled, set_grad_enabled
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.functions.conversion import depends_on
from tinygrad_mlp.functions.joining import stack
from tinygrad_mlp.nn import Module, functional_call
from tinygrad_mlp.support.publishing import publish as _publish
from tinygrad_mlp.support.tree import leaves
from tinygrad_mlp.transforms.derivatives import Argnums, P

__all__ = [
    "functional_call",
    "grad",
    "grad_and_value",
    "hessian",
    "jacfwd",
    "jacrev",
    "jvp",
    "stack_module_state",
    "vjp",
    "vmap",
]


def grad(func: Callable[P, Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[P, Any]:
    """The function that gives the gradient of the scalar ``func``, then ``aux`` if there is one."""
    return transforms.grad(func, argnums, has_aux)


def grad_and_value(
    func: Callable[P, Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[P, tuple[Any, Any]]:
    """As ``grad``, but gives ``(gradient, value)``, or ``(gradient, (value, aux))``."""
    both = transforms.value_and_grad(func, argnums, has_aux)
    return functools.wraps(func, updated=())(lambda *args, **kwargs: both(*args, **kwargs)[::-1])


def vjp(func: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """``(func(*primals), pullback)``, then ``aux`` if there is one."""
    value, pullback, *aux = transforms.vjp(func, *primals, has_aux=has_aux)

    def pull(cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
        with set_grad_enabled(grad_enabled.get() if create_graph is None else create_graph):
            return pullback(cotangents)

    return value, pull, *aux


def jvp(
    func: Callable[..., Any],
    primals: Any,
    tangents: Any,
    *,
    strict: bool = False,
    has_aux: bool = False,
) -> tuple[Any, ...]:
    """``(func(*primals), its derivative along tangents)``, then ``aux`` if there is one.

    With ``strict``, an output that does not depend on the primals raises.
    """

    def checked(*args: Any) -> Any:
        result = func(*args)
        for y in leaves(result[0] if has_aux else result) if strict else ():
            if not depends_on(as_tensor(y), [as_tensor(x)._leaf() for x in leaves(args)]):
                raise RuntimeError("An output is independent of the inputs, but strict=True.")
        return result

    return transforms.jvp(checked, primals, tangents, has_aux)


def jacrev(
    func: Callable[P, Any],
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    chunk_size: int | None = None,
) -> Callable[P, Any]:
    """The same as ``tg.jacobian``, which picks its direction. ``chunk_size`` changes nothing."""
    return transforms.jacobian(func, argnums, has_aux)


def jacfwd(
    func: Callable[P, Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    randomness: str = "error",
) -> Callable[P, Any]:
    """The same as ``tg.jacobian``. ``func`` runs once, so all columns share its random numbers."""
    if randomness not in ("error", "same"):
        raise ValueError(f"jacfwd runs the function once, so randomness cannot be {randomness!r}.")
    return transforms.jacobian(func, argnums, has_aux)


def hessian(func: Callable[P, Any], argnums: Argnums = 0) -> Callable[P, Any]:
    """The function that gives every second derivative of ``func``."""
    return transforms.hessian(func, argnums)


def vmap(
    func: Callable[..., Any],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """``tg.vmap``, but all examples share the keywords, and random numbers must be asked for.

    The whole batch runs at once, whatever ``chunk_size`` is.
    """

    @functools.wraps(func, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        one = functools.partial(func, **kwargs)
        return transforms.vmap(one, in_dims, out_dims, randomness=randomness)(*args)

    return mapped


def stack_module_state(models: Sequence[Module]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The parameters and the buffers of an ensemble, each stacked as a new leaf, for ``vmap``."""
    if len({(type(model), model.training) for model in models}) != 1:
        raise RuntimeError("stack_module_state needs models of one class, all in the same mode.")
    parameters = _stacked([dict(model.named_parameters()) for model in models])
    return parameters, _stacked([dict(model.named_buffers()) for model in models])


def _stacked(states: list[dict[str, Any]]) -> dict[str, Tensor]:
    forms = [{name: x.requires_grad for name, x in state.items()} for state in states]
    if any(form != forms[0] for form in forms):
        raise RuntimeError("The models must have the same tensors, with the same requires_grad.")
    return {
        name: stack([state[name].detach() for state in states]).requires_grad_(flag)
        for name, flag in forms[0].items()
    }


_publish(__name__)
