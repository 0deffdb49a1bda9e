"""Loading NumPy's protocols when NumPy first meets a Tensor, which keeps the import quick."""

from __future__ import annotations

from typing import Any

from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.support.locks import load


def _until_loaded(name: str) -> None:
    def method(*args: Any, **kwargs: Any) -> Any:
        return getattr(load("tinygrad_mlp.interop.protocols"), name)(*args, **kwargs)

    setattr(Tensor, name, method)


_until_loaded("__array_ufunc__")
_until_loaded("__array_function__")
