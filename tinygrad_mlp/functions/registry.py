"""How a function becomes ``tg.name(x)``, ``x.name()`` and ``x.name_()``."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

from tinygrad_mlp.core.mutation import assign
from tinygrad_mlp.core.tensor import Tensor

Function: TypeAlias = Callable[..., Any]
F = TypeVar("F", bound=Function)

FUNCTIONS: dict[str, Function] = {}
"""Every function of the top-level namespace, by name."""

_SPELLINGS = {"axis": "dim", "keepdims": "keepdim", "axis1": "dim1", "axis2": "dim2"}


def spellings_of(function: Function) -> dict[str, str]:
    """The NumPy keywords that ``function`` accepts as aliases, such as ``axis`` for ``dim``."""
    code = getattr(function, "__wrapped__", function).__code__
    own = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return {old: new for old, new in _SPELLINGS.items() if new in own and old not in own}


def with_keywords(function: Function) -> Function:
    """``function``, also taking ``out``, and NumPy's spellings of ``dim`` and ``keepdim``."""
    spellings = spellings_of(function)
    special = {"out", *spellings}

    @functools.wraps(function)
    def spelled(*args: Any, **kwargs: Any) -> Any:
        if not kwargs or special.isdisjoint(kwargs):
            return function(*args, **kwargs)
        for old in spellings.keys() & kwargs.keys():
            if spellings[old] in kwargs:
                raise TypeError(f"{function.__name__} got both {old} and {spellings[old]}.")
            kwargs[spellings[old]] = kwargs.pop(old)
        out = kwargs.pop("out", None)
        result = function(*args, **kwargs)
        return result if out is None else write_out(out, result, function.__name__)

    return spelled


def write_out(out: Any, result: Any, name: str) -> Any:
    """Put ``result`` into the tensor, or the tensors, that the caller gave as ``out``."""
    if isinstance(out, tuple) and isinstance(result, tuple):
        return tuple(write_out(*pair, name) for pair in zip(out, result, strict=True))
    if not (isinstance(out, Tensor) and isinstance(result, Tensor)):
        raise TypeError(f"{name} needs one Tensor in out= for each of its results.")
    return assign(out, result, f"{name}(out=...)")


def public(
    *aliases: str, function: bool = True, method: bool = True, in_place: bool = False
) -> Callable[[F], F]:
    """Publish as ``tg.name(x)`` and ``x.name()``, and with ``in_place`` as ``x.name_()`` too."""

    def publish(plain: F) -> F:
        full = with_keywords(plain)
        for name in (plain.__name__, *aliases):
            if function:
                FUNCTIONS[name] = full
            if method:
                setattr(Tensor, name, full if spellings_of(plain) else plain)
            if in_place:
                add_in_place(f"{name}_", full)
        return cast(F, full)

    return publish


def named(name: str) -> Callable[[F], F]:
    """Give a function a name that another in its file already has."""

    def rename(function: F) -> F:
        function.__name__ = name
        return function

    return rename


def add_in_place(name: str, function: Function) -> None:
    """Add the method ``name``, which writes what ``function`` returns into the tensor."""

    def in_place(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return assign(self, function(self, *args, **kwargs), name)

    in_place.__name__ = in_place.__qualname__ = name
    in_place.__doc__ = f"``{function.__name__}``, written into this tensor."
    setattr(Tensor, name, in_place)
