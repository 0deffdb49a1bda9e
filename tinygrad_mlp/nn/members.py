"""The names of what a module holds, and PyTorch's dicts of them."""

from __future__ import annotations

from collections.abc import (
    ItemsView,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    ValuesView,
)
from typing import Any

from tinygrad_mlp.nn.arguments import (
    suggestion,
)
from tinygrad_mlp.support import tree


def dotted(prefix: str, name: object) -> str:
    """``prefix.name``, or just the name."""
    return f"{prefix}.{name}" if prefix else str(name)


def members_of(container: Any, name: str, kind: type) -> list[tuple[str, Any]]:
    """The instances of ``kind`` in a list, tuple or dict, at any depth, by dotted name."""
    held = set(map(type, container.values() if isinstance(container, dict) else container))
    if not any(issubclass(each, (kind, *tree.CONTAINERS)) for each in held):
        return []  # as for sizes, or a long log of numbers
    parts = tree.walk(container, (name,) if name else ())
    return [(".".join(map(str, path)), x) for path, x in parts if isinstance(x, kind)]


def unique(pairs: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Each object under its first name only."""
    seen = set()
    for name, value in pairs:
        if id(value) not in seen:
            seen.add(id(value))
            yield name, value


def look_up(pairs: Iterable[tuple[str, Any]], target: str, kind: str) -> Any:
    """The object named ``target``, or an error that offers the nearest name."""
    found = dict(pairs)
    if target not in found:
        raise AttributeError(f"There is no {kind} {target!r}.{suggestion(target, found)}")
    return found[target]


def slot_of(attributes: dict[str, Any], name: str) -> tuple[Any, Any]:
    """The dict or list that holds the member with a dotted name, and its key there."""
    holder: Any = attributes
    *path, last = name.split(".")
    for step in path:
        holder = {str(key): item for key, item in tree.items(holder)}[step]
    return holder, next((key for key, _ in tree.items(holder) if str(key) == last), last)


class MemberDict(MutableMapping[str, Any]):
    """A module's own parameters, buffers or submodules. Writing to it changes the module."""

    def __init__(self, module: Any, kind: str) -> None:
        self._module, self._kind = module, kind

    def copy(self) -> dict[str, Any]:
        """The members now, in a plain dict."""
        return self._module._members_called(self._kind)

    def items(self) -> ItemsView[str, Any]:
        """The names and members now."""
        return self.copy().items()

    def values(self) -> ValuesView[Any]:
        """The members now."""
        return self.copy().values()

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def __reversed__(self) -> Iterator[str]:
        return reversed(self.copy())

    def __len__(self) -> int:
        return len(self.copy())

    def __getitem__(self, name: str) -> Any:
        module = self._module
        is_vacant = vars(module).get(name, ...) is None and name not in module._buffer_is_saved
        return None if is_vacant and self._kind == "parameters" else self.copy()[name]

    def __setitem__(self, name: str, member: Any) -> None:
        self._module._put_member(self._kind, name, member)

    def __delitem__(self, name: str) -> None:
        self[name]  # which raises if there is none
        self._module._take_out(name)

    def __repr__(self) -> str:
        return repr(self.copy())


def member_dict(kind: str) -> Any:
    """The property that gives a ``MemberDict``. Assigning to it replaces all the members."""

    def replace(module: Any, members: Mapping[str, Any]) -> None:
        view, new = MemberDict(module, kind), dict(members)
        for name in reversed(view):
            if "." not in name or name not in new:  # one in a plain list keeps its place
                del view[name]
        view.update(new)

    return property(
        lambda module: MemberDict(module, kind), replace, doc=f"The own {kind}, by name."
    )
