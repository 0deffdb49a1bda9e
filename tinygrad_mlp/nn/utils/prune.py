"""Pruning. A pruned weight is its parameter ``_orig`` times its buffer ``_mask``.

An ``amount`` is a count, or as a float a share, of what earlier pruning has left.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from tinygrad_mlp import functions as tg
from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.modes import no_grad
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.nn.utils import computed
from tinygrad_mlp.nn.utils.computed import M, Recipe, recipe_of
from tinygrad_mlp.support.publishing import publish

__all__ = [
    "BasePruningMethod",
    "L1Unstructured",
    "Pruned",
    "RandomUnstructured",
    "custom_from_mask",
    "global_unstructured",
    "identity",
    "is_pruned",
    "l1_unstructured",
    "ln_structured",
    "random_structured",
    "random_unstructured",
    "remove",
]


class Pruned(Recipe):
    """Computes the weight ``name`` from ``name_orig`` and ``name_mask``."""

    def __init__(self, name: str) -> None:
        self.name = name

    def compute(self, module: Any) -> Tensor:
        """The weight."""
        original, mask = computed.parts_of(module, self.name, ("orig", "mask"))
        return original * mask


class BasePruningMethod:
    """A choice of elements to prune. A subclass defines ``compute_mask``."""

    PRUNING_TYPE = "unstructured"

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        """``default_mask``, with zeros for the elements of ``t`` that are to go."""
        raise NotImplementedError(f"{type(self).__name__} needs a compute_mask() method.")

    @classmethod
    def apply(
        cls, module: Module, name: str, *args: Any, importance_scores: Any = None, **kwargs: Any
    ) -> BasePruningMethod:
        """Prune a weight by the method that the other arguments make, and return that."""
        method = cls(*args, **kwargs)
        scores, mask = _scores(module, name, importance_scores), _mask(module, name)
        custom_from_mask(module, name, method.compute_mask(scores, mask))
        return method


class L1Unstructured(BasePruningMethod):
    """Prunes the smallest elements."""

    def __init__(self, amount: float) -> None:
        self.amount = amount

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        """``default_mask``, with zeros for the smallest of those that it keeps."""
        return _without_lowest(abs(t), default_mask, self.amount)


class RandomUnstructured(BasePruningMethod):
    """Prunes elements at random."""

    def __init__(self, amount: float) -> None:
        self.amount = amount

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        """``default_mask``, with zeros for some of those that it keeps."""
        return _without_lowest(tg.rand(t.shape), default_mask, self.amount)


def _without_lowest(scores: Tensor, mask: Tensor, amount: float) -> Tensor:
    kept = mask.flatten().clone()
    (left,) = kept.nonzero(as_tuple=True)
    count = round(amount * len(left)) if isinstance(amount, float) and 0 <= amount <= 1 else amount
    if isinstance(count, float) or not 0 <= count <= len(left):
        raise ValueError(f"amount is a share from 0 to 1 or a count to {len(left)}, not {amount}.")
    kept[left[scores.flatten()[left].argsort()[: int(count)]]] = 0
    return kept.view(mask.shape)


def _mask(module: Module, name: str) -> Tensor:
    if isinstance(recipe_of(module, name), Pruned):
        return getattr(module, f"{name}_mask").clone()
    return tg.ones_like(computed.own_parameter(module, name))


def _scores(module: Module, name: str, given: Any) -> Tensor:
    weight = getattr(module, name)
    scores = as_tensor(weight if given is None else given).detach()
    if scores.shape != weight.shape:
        raise ShapeError(f"{name!r} has the shape {weight.shape}, but was given {scores.shape}.")
    return scores


def custom_from_mask(module: M, name: str, mask: Any) -> M:
    """Prune a weight where ``mask`` is 0."""
    old = _mask(module, name)
    new = old * _scores(module, name, mask).astype(old.dtype)
    if not recipe_of(module, name):
        original = getattr(module, name)
        computed.add_recipe(module, name, Pruned(name))
        module.register_parameter(f"{name}_orig", original)
    module.register_buffer(f"{name}_mask", new)
    return module


def identity(module: M, name: str) -> M:
    """Give a weight a mask of ones, as is needed to load a pruned state dict."""
    return custom_from_mask(module, name, _mask(module, name))


def l1_unstructured(module: M, name: str, amount: float, importance_scores: Any = None) -> M:
    """Prune the smallest elements of a weight, or those with the smallest scores."""
    L1Unstructured.apply(module, name, amount, importance_scores=importance_scores)
    return module


def random_unstructured(module: M, name: str, amount: float) -> M:
    """Prune elements of a weight at random."""
    RandomUnstructured.apply(module, name, amount)
    return module


def ln_structured(
    module: M, name: str, amount: float, n: float, dim: int, importance_scores: Any = None
) -> M:
    """Prune the slices along ``dim`` that have the smallest ``n``-norm."""
    scores, mask = _scores(module, name, importance_scores), _mask(module, name)
    if mask.ndim < 2:
        raise ShapeError(f"Structured pruning needs at least 2 dimensions, not {mask.ndim}.")
    norms, left = (x.movedim(dim, -1).flatten(0, -2) for x in (scores, mask))
    slices = _without_lowest(norms.norm(n, 0), left.any(0), amount)
    return custom_from_mask(module, name, (mask.movedim(dim, -1) * slices).movedim(-1, dim))


def random_structured(module: M, name: str, amount: float, dim: int) -> M:
    """Prune slices along ``dim`` at random."""
    return ln_structured(module, name, amount, 1, dim, tg.rand(getattr(module, name).shape))


def global_unstructured(
    parameters: Iterable[tuple[Module, str]],
    pruning_method: type[BasePruningMethod],
    importance_scores: Mapping[tuple[Module, str], Any] | None = None,
    **kwargs: Any,
) -> None:
    """Prune several weights, each given as ``(module, name)``, as if they were one."""
    pairs, given = [(module, name) for module, name in parameters], importance_scores or {}
    masks = [_mask(*pair) for pair in pairs]
    scores = tg.cat([_scores(*pair, given.get(pair)).flatten() for pair in pairs])
    whole = pruning_method(**kwargs).compute_mask(scores, tg.cat([x.flatten() for x in masks]))
    for pair, old, new in zip(pairs, masks, whole.split([x.numel() for x in masks]), strict=True):
        custom_from_mask(*pair, new.view(old.shape))


def remove(module: M, name: str) -> M:
    """Make the weight a plain parameter again, with zeros where it was pruned."""
    if not isinstance(recipe_of(module, name), Pruned):
        raise ValueError(f"{type(module).__name__} has no pruned {name!r}.")
    original, mask = computed.parts_of(module, name, ("orig", "mask"))
    with no_grad():
        original *= mask
    computed.remove_recipe(module, name)
    for part in "orig", "mask":
        delattr(module, f"{name}_{part}")
    module.register_parameter(name, original)  # type: ignore[arg-type]
    return module


def is_pruned(module: Module) -> bool:
    """Whether any weight in the module has a mask."""
    recipes = (x for part in module.modules() for x in vars(part).get("_recipes", {}).values())
    return any(isinstance(recipe, Pruned) for recipe in recipes)


publish(__name__)
