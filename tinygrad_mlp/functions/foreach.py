"""PyTorch's ``_foreach_add_`` and its kin, with which other people's optimisers are written."""

from __future__ import annotations

from typing import Any

from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.functions.registry import Function


def for_each(name: str) -> Function:
    """A function that calls the method ``name`` on each item of its lists of arguments."""
    method = getattr(Tensor, name)

    def loop(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        count = len(next(x for x in args if isinstance(x, list | tuple)))
        columns = [x if isinstance(x, list | tuple) else [x] * count for x in args]
        if any(len(column) != count for column in columns):
            raise ValueError(f"_foreach_{name} needs lists of one length.")
        results = []
        for first, *rest in zip(*columns, strict=True):
            factor = {"value": rest.pop()} if name.startswith("addc") and len(rest) == 3 else {}
            results.append(method(as_tensor(first), *rest, **factor, **kwargs))
        return tuple(results)

    return loop
