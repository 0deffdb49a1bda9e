"""Stand-ins for parts of PyTorch that are out of scope, but that programs name just in case."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class _Absent(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        path = next(base.__name__ for base in cls.__mro__ if base.__bases__ == (object,))
        raise NotImplementedError(
            f"tinygrad_mlp lacks torch.{path}. docs/from-pytorch.md says what is left out."
        )

    def __getattr__(cls, name: str) -> Any:
        return absent_from(cls.__name__)(name)


def absent(path: str) -> Any:
    """A class in place of ``torch.<path>``, to import, subclass or test for. Calling it raises."""
    return _Absent(path, (), {"__doc__": "Not implemented. It can be imported and tested for."})


def absent_from(path: str) -> Callable[[str], Any]:
    """The ``__getattr__`` of a module in which any name is such a class."""

    def find(name: str) -> Any:
        if name.startswith("__"):  # tools probe every object for such names
            raise AttributeError(f"{path} has no attribute {name!r}")
        return absent(f"{path}.{name}")

    return find
