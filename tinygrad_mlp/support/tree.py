"""Nested lists, tuples and dicts ("trees"), taken apart and put together again.

``items`` alone knows what is a container, and ``like`` how to make one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

CONTAINERS = (dict, list, tuple)
Path = tuple[Any, ...]
"""The keys and indices that lead from the root of a tree to one of its parts."""


def items(tree: Any) -> list[tuple[Any, Any]]:
    """The key or index, and the item, of all that is directly in a container. A leaf has none."""
    if not isinstance(tree, CONTAINERS):
        return []
    return list(tree.items() if isinstance(tree, dict) else enumerate(tree))


def like(container: Any, pairs: Iterable[tuple[Any, Any]]) -> Any:
    """A container of the same kind with other ``items``. Any dict gives a plain one."""
    if isinstance(container, dict):
        return dict(pairs)
    values = [value for _, value in pairs]
    return type(container)(*values) if hasattr(container, "_fields") else type(container)(values)


def walk(tree: Any, path: Path = (), above: tuple[int, ...] = ()) -> Iterator[tuple[Path, Any]]:
    """Each container and each leaf, a container first. One that holds itself is entered once."""
    yield path, tree
    if isinstance(tree, CONTAINERS) and id(tree) not in above:
        above = (*above, id(tree))
        for key, item in items(tree):
            if isinstance(item, CONTAINERS):
                yield from walk(item, (*path, key), above)
            else:
                yield (*path, key), item


def leaves(tree: Any) -> list[Any]:
    """Everything in ``tree`` that is no container, in order."""
    if not isinstance(tree, CONTAINERS):
        return [tree]
    parts = list(tree.values() if isinstance(tree, dict) else tree)
    for part in parts:
        if isinstance(part, CONTAINERS):
            return [part for _, part in walk(tree) if not isinstance(part, CONTAINERS)]
    return parts


def labelled_leaves(tree: Any, label: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf, with the subscripts that lead to it."""
    for path, part in walk(tree):
        if not isinstance(part, CONTAINERS):
            yield label + "".join([f"[{key!r}]" for key in path]), part


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """A tree of the same form, with ``function`` applied to each leaf."""
    if not isinstance(tree, CONTAINERS):
        return function(tree)
    return like(tree, [(key, map_leaves(function, item)) for key, item in items(tree)])


def rebuild(tree: Any, new_leaves: Iterable[Any]) -> Any:
    """A tree of the same form, with other leaves."""
    remaining = iter(new_leaves)
    return map_leaves(lambda _: next(remaining), tree)


def matching(tree: Any, other: Any, what: str, prefix: bool = False) -> list[Any]:
    """What ``other`` holds at each leaf of ``tree``. In a ``prefix``, one leaf serves a branch."""
    branches = isinstance(other, CONTAINERS)
    if prefix and not branches:
        return [other] * len(leaves(tree))
    if not prefix and not isinstance(tree, CONTAINERS):
        return [other]
    if _form(tree) != _form(other):
        raise ValueError(f"{what} has {_form(other)} where {_form(tree)} is needed.")
    parts = (matching(item, other[key], f"{what}[{key!r}]", prefix) for key, item in items(tree))
    return [x for part in parts for x in part]


def _form(tree: Any) -> str:
    if isinstance(tree, dict):
        return f"a dict of {', '.join(sorted(map(repr, tree)))}"
    return f"a sequence of {len(tree)}" if isinstance(tree, list | tuple) else "a single value"
