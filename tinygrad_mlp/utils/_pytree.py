"""Nested lists, tuples and dicts, with the names of ``torch.utils._pytree``."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from tinygrad_mlp.support.tree import leaves, map_leaves, matching, rebuild

tree_leaves = leaves


def tree_flatten(tree: Any) -> tuple[list[Any], Any]:
    """The leaves, and the form that ``tree_unflatten`` puts them back into."""
    return leaves(tree), map_leaves(lambda _: None, tree)


def tree_unflatten(leaves: Iterable[Any], treespec: Any) -> Any:
    """A tree of the given form, with these leaves."""
    values, wanted = list(leaves), len(tree_leaves(treespec))
    if len(values) != wanted:
        raise ValueError(f"The tree has {wanted} leaves, but {len(values)} were given.")
    return rebuild(treespec, values)


def tree_map(func: Callable[..., Any], tree: Any, *rests: Any) -> Any:
    """A tree of what ``func`` makes of each leaf, and of the same place in the other trees."""
    others = [matching(tree, rest, "Another tree") for rest in rests]
    return rebuild(tree, [func(*parts) for parts in zip(leaves(tree), *others, strict=True)])
