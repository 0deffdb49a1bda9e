"""Attributes that a module computes each time that they are read, such as a normalised weight.

A ``__getattr__`` slows every attribute down, so only a module that needs one gets it: its class
is exchanged for a subclass of the same name.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.nn.module import Module

M = TypeVar("M", bound=Module)


class Recipe:
    """How one attribute is computed, and what it means to assign to it."""

    @classmethod
    def blank_module(cls, kind: type) -> Any:
        """An empty module of that class that can compute attributes, for a pickle to fill."""
        return object.__new__(_computing(kind))

    def compute(self, module: Any) -> Tensor:
        """The attribute's value."""
        raise NotImplementedError

    def assign(self, module: Any, name: str, value: Any) -> None:
        """Set the attribute."""
        raise AttributeError(f"{name!r} is computed. Write to the parameters that it is made of.")


class _Computing(Module):
    _recipes: Mapping[str, Recipe] = {}

    def __getattr__(self, name: str) -> Any:
        if (recipe := self._recipes.get(name)) is not None:
            return recipe.compute(self)
        return getattr(super(), "__getattr__", self.__getattribute__)(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._recipes:
            self._recipes[name].assign(self, name, value)
        else:
            super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        recipe = next(iter(self._recipes.values()))  # whose class has a public path
        return type(recipe).blank_module, (plain_type(self),), self.__getstate__()


@functools.cache
def _computing(kind: type) -> type:
    return type(kind.__name__, (_Computing, kind), {"__module__": __name__})


def plain_type(module: Module) -> type:
    """The class that the module had before it computed any attribute."""
    return type(module).__bases__[1] if isinstance(module, _Computing) else type(module)


def recipe_of(module: Module, name: str) -> Any:
    """The recipe of an attribute, or None."""
    return vars(module).get("_recipes", {}).get(name)


def parts_of(module: Module, name: str, parts: Iterable[str]) -> list[Tensor]:
    """The tensors ``name_part``. In a method, the compiler would guard only its own object."""
    return [getattr(module, f"{name}_{part}") for part in parts]


def add_recipe(module: Module, name: str, recipe: Recipe) -> None:
    """Take the attribute out of the module, and compute it from now on."""
    delattr(module, name)
    vars(module)["_recipes"] = {**vars(module).get("_recipes", {}), name: recipe}
    module.__class__ = _computing(plain_type(module))


def remove_recipe(module: Any, name: str) -> None:
    """Stop computing the attribute."""
    vars(module).pop(name, None)
    module._recipes = {key: recipe for key, recipe in module._recipes.items() if key != name}
    if not module._recipes:
        module.__class__ = plain_type(module)
        del module._recipes


def own_parameter(module: Module, name: str) -> Tensor:
    """The parameter that is about to be replaced by a computed one."""
    found = vars(module).get(name)
    if not isinstance(found, Tensor) or recipe_of(module, name):
        raise ValueError(f"{type(module).__name__} has no parameter {name!r}, or computes it.")
    return found
