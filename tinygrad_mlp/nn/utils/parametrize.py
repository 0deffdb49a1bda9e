"""Computing a module's tensor from others, so that it keeps a constraint."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from tinygrad_mlp.core.modes import no_grad
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.nn.modules.container import ModuleDict, ModuleList
from tinygrad_mlp.nn.parameter import Parameter
from tinygrad_mlp.nn.utils.computed import (
    M,
    Recipe,
    add_recipe,
    own_parameter,
    plain_type,
    remove_recipe,
)

__all__ = [
    "ParametrizationList",
    "cached",
    "is_parametrized",
    "register_parametrization",
    "remove_parametrizations",
    "type_before_parametrizations",
]


_cache: ContextVar[dict[Module, Tensor] | None] = ContextVar("cached", default=None)


@contextlib.contextmanager
def cached() -> Iterator[None]:
    """Compute each parametrized tensor only once within the block."""
    outer = _cache.get()
    token = _cache.set({} if outer is None else outer)
    try:
        yield
    finally:
        _cache.reset(token)


class ParametrizationList(ModuleList):
    """The modules that compute a tensor in turn, and what they start from.

    That is ``original``; or ``original0``, ``original1`` and so on, if the first takes several.
    """

    def __init__(self, modules: Sequence[Module], original: Tensor, unsafe: bool = False) -> None:
        super().__init__(modules)
        self.unsafe = unsafe
        with no_grad():
            before, start = original.clone(), self._inverse(original.clone(), strict=False)
            self.is_tensor = isinstance(start, Tensor)
            self.ntensors = 1 if self.is_tensor else len(start)
            if not unsafe:
                _check_alike(before, self._through([start] if self.is_tensor else start))
        if self.is_tensor:  # the same object, which an optimiser may have already
            original.data = start
        for name, x in zip(self._names(), [original] if self.is_tensor else start, strict=True):
            if not isinstance(original, Parameter):
                self.register_buffer(name, x)
            else:
                setattr(self, name, x if x is original else Parameter(x, original.requires_grad))

    def _names(self) -> list[str]:
        return ["original"] if self.is_tensor else [f"original{i}" for i in range(self.ntensors)]

    def _inverse(self, value: Any, strict: bool) -> Any:
        for module in reversed(list(self)):
            if hasattr(module, "right_inverse"):
                with contextlib.suppress(*[NotImplementedError] * (not strict)):
                    value = module.right_inverse(value)
            elif strict:
                raise RuntimeError(
                    f"Assigning needs a right_inverse, which {type(module).__name__} lacks."
                )
        return value

    def _through(self, values: Sequence[Tensor]) -> Tensor:
        for module in self:
            values = [module(*values)]
        return values[0]

    @no_grad()
    def right_inverse(self, value: Tensor) -> None:
        """Set the originals so that they give ``value``."""
        start = self._inverse(as_tensor(value), strict=True)
        for name, x in zip(self._names(), [start] if self.is_tensor else start, strict=True):
            getattr(self, name).data = x.astype(getattr(self, name).dtype).clone()

    def forward(self) -> Tensor:
        """The tensor."""
        return self._through([getattr(self, name) for name in self._names()])


def _check_alike(before: Tensor, after: Any) -> None:
    old, new = (
        (getattr(x, "shape", None), str(getattr(x, "dtype", None))) for x in (before, after)
    )
    if old != new:
        raise ValueError(
            f"A parametrization must keep the shape and dtype, {old}, but gives {new}. To allow "
            "that, pass unsafe=True."
        )


class Parametrized(Recipe):
    """Computes the tensor ``name`` with ``module.parametrizations[name]``."""

    def __init__(self, name: str) -> None:
        self.name = name

    def compute(self, module: Any) -> Tensor:
        """The tensor."""
        chain, values = module.parametrizations[self.name], _cache.get()
        if values is None:
            return chain()
        if chain not in values:
            values[chain] = chain()
        return values[chain]

    def assign(self, module: Any, name: str, value: Any) -> None:
        """Set the originals so that they give ``value``."""
        module.parametrizations[name].right_inverse(value)


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    """Whether the module computes that tensor, or any, with a parametrization."""
    chains = module._modules.get("parametrizations") or ()
    return bool(chains) if tensor_name is None else tensor_name in chains


def register_parametrization(
    module: M, tensor_name: str, parametrization: Module, *, unsafe: bool = False
) -> M:
    """From now on, ``module.<tensor_name>`` is ``parametrization`` of what it was.

    If that module has a ``right_inverse``, the tensor keeps its value and can be assigned to.
    """
    owner: Any = module
    parametrization.train(module.training)
    if is_parametrized(module, tensor_name):
        if not unsafe:
            with no_grad():
                _check_alike(before := getattr(module, tensor_name), parametrization(before))
        owner.parametrizations[tensor_name].append(parametrization)
        return module
    chain = ParametrizationList([parametrization], own_parameter(module, tensor_name), unsafe)
    if not is_parametrized(module):
        owner.parametrizations = ModuleDict()
    owner.parametrizations[tensor_name] = chain
    add_recipe(module, tensor_name, Parametrized(tensor_name))
    return module


def remove_parametrizations(module: M, tensor_name: str, leave_parametrized: bool = True) -> M:
    """Make the tensor a plain one again: with its present value, or else with the original's."""
    if not is_parametrized(module, tensor_name):
        raise ValueError(f"{type(module).__name__} has no parametrization of {tensor_name!r}.")
    owner: Any = module
    chain = owner.parametrizations[tensor_name]
    if not (chain.is_tensor or leave_parametrized):
        raise ValueError("There are several originals, so leave_parametrized must be True.")
    tensor = chain.original if chain.is_tensor else chain.original0
    if leave_parametrized:
        with no_grad():
            value = getattr(module, tensor_name).clone()
        if chain.is_tensor:
            tensor.data = value
        else:
            tensor = (
                Parameter(value, tensor.requires_grad) if isinstance(tensor, Parameter) else value
            )
    remove_recipe(module, tensor_name)
    del owner.parametrizations[tensor_name]
    if not owner.parametrizations:
        del owner.parametrizations
    if isinstance(tensor, Parameter):
        module.register_parameter(tensor_name, tensor)
    else:
        module.register_buffer(tensor_name, tensor)
    return module


def type_before_parametrizations(module: Module) -> type:
    """The class that the module had at first."""
    return plain_type(module)
