"""Modules that hold other modules, or parameters."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any, ClassVar, Self

from tinygrad_mlp.nn.module import ITEMS, Module
from tinygrad_mlp.nn.parameter import Parameter

__all__ = ["ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "Sequential"]


class _Container(Module):
    """Named items in order. Each is also an attribute, under its name."""

    _kind: ClassVar[type] = Module
    _items: dict[str, Any]

    def __init__(self) -> None:
        self._items = {}

    def _checked(self, item: Any) -> Any:
        if item is None or isinstance(item, self._kind):
            return item
        if self._kind is Parameter:
            return Parameter(item)
        if isinstance(item, type):
            fix = f"Make an instance: {item.__name__}()."
        else:
            fix = "Wrap a function in nn.Lambda." if callable(item) else "Unpack a list with *."
        raise TypeError(f"{type(self).__name__} holds modules, not {item!r}. {fix}")

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)[ITEMS][name]
        except KeyError:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}") from None

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, self._kind) or name in vars(self).get(ITEMS, ()):
            vars(self).pop(name, None)  # such as a None that held its place
            vars(self).setdefault(ITEMS, {})[name] = self._checked(value)
        else:
            super().__setattr__(name, value)

    def _attributes_for(self, name: str, kind: str | None) -> dict[str, Any]:
        held = "modules" if self._kind is Module else "parameters"
        if name not in self._items and (kind != held or name.partition(".")[0] in vars(self)):
            return vars(self)
        self._items = dict(self._items)  # a shallow copy of the module must keep its own
        return self._items

    def __delattr__(self, name: str) -> None:
        if name in self._items:
            del self._items[name]
        else:
            super().__delattr__(name)

    def __len__(self) -> int:
        return len(self._items)

    def extra_repr(self) -> str:
        """The shape of each parameter that is held directly."""
        return ", ".join(f"{name}: {p.shape}" for name, p in self._own_parameters())


class _List(_Container):
    def __init__(self, items: Iterable[Any] | None = None) -> None:
        super().__init__()
        if items is not None:
            self.extend(items)

    def _renumber(self, items: Iterable[Any]) -> None:
        self._items = {str(i): self._checked(item) for i, item in enumerate(items)}

    def _part(self, items: dict[str, Any]) -> Any:
        return (ParameterList if self._kind is Parameter else ModuleList)(items.values())

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items.values())

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._part(dict(list(self._items.items())[index]))
        return list(self._items.values())[index]

    def __setitem__(self, index: int, item: Any) -> None:
        self._items[list(self._items)[operator.index(index)]] = self._checked(item)

    def __delitem__(self, index: int | slice) -> None:
        items = list(self)
        del items[index]
        self._renumber(items)

    def __add__(self, other: Iterable[Any]) -> Any:
        return self._part({str(i): item for i, item in enumerate([*self, *other])})

    def extend(self, items: Iterable[Any]) -> Self:
        """Add several items at the end."""
        for item in [self._checked(item) for item in items]:
            if str(len(self)) in self._items:  # a slice keeps the names that its items had
                self._renumber(self)
            self._items[str(len(self))] = item
        return self

    __iadd__ = extend

    def append(self, item: Any) -> Self:
        """Add an item at the end."""
        return self.extend([item])

    def insert(self, index: int, item: Any) -> Self:
        """Add an item before position ``index``."""
        items = list(self)
        items.insert(index, item)
        self._renumber(items)
        return self

    def pop(self, index: int = -1) -> Any:
        """Take an item out, and return it."""
        item = self[index]
        del self[index]
        return item


class ModuleList(_List):
    """A list of modules. A plain list works too; this one has a Module's methods."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__(modules)


class ParameterList(_List):
    """A list of parameters. Tensors and arrays that are added become parameters."""

    _kind = Parameter

    def __init__(self, values: Iterable[Any] | None = None) -> None:
        super().__init__(values)


class Sequential(_List):
    """Modules applied one after another. Give them in order, or as one dict by name."""

    def __init__(self, *modules: Any) -> None:
        super().__init__()
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self.add_module(name, module)
        else:
            self.extend(modules)

    def _part(self, items: dict[str, Any]) -> Sequential:
        return Sequential(items)

    def __mul__(self, times: int) -> Sequential:
        return Sequential(*list(self) * times)

    __rmul__ = __mul__

    def forward(self, input: Any) -> Any:
        """Pass ``input`` through each module in turn."""
        for module in self._items.values():
            input = module(input)
        return input


class _Dict(_Container, MutableMapping[str, Any]):
    __eq__, __hash__ = object.__eq__, object.__hash__  # a module equals only itself

    def __init__(self, items: Any = None) -> None:
        super().__init__()
        if items is not None:  # a subclass may have given ``update`` another meaning
            self.update(items)

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    def __setitem__(self, key: str, item: Any) -> None:
        if not isinstance(key, str) or not key or "." in key:
            raise KeyError(f"A key of {type(self).__name__} is text without a dot, not {key!r}.")
        self._items[key] = self._checked(item)

    def __delitem__(self, key: str) -> None:
        del self._items[key]


class ModuleDict(_Dict):
    """Modules by name. A plain dict works too; this one has a Module's methods."""

    def __init__(self, modules: Any = None) -> None:
        super().__init__(modules)


class ParameterDict(_Dict):
    """Parameters by name. Tensors and arrays that are added become parameters."""

    _kind = Parameter

    def __init__(self, parameters: Any = None) -> None:
        super().__init__(parameters)

    def copy(self) -> ParameterDict:
        """Another dict of the same parameters."""
        return ParameterDict(self)
