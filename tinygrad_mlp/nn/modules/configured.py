"""The base of layers that are just a function and its settings."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Self, dataclass_transform

import numpy as np

from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.nn.module import Module


@dataclass_transform(eq_default=False)
class Configured(Module):
    """A ``function`` with settings, all of which one subclass declares as a dataclass would."""

    _function: ClassVar[Any]

    def __init_subclass__(cls, function: Callable[..., Any] | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if function is not None:
            cls._function = function
        if cls.__module__.startswith("tinygrad_mlp.nn") and inspect.get_annotations(cls):
            record: Any = dataclasses.dataclass(eq=False, repr=False)(cls)
            cls._shown = tuple(field.name for field in dataclasses.fields(record))
            del record.__dataclass_fields__  # or ``asdict`` would unpack a layer

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Catch ``ReLU(x)``, written for ``ReLU()(x)``. A user's subclass may take anything."""
        if cls.__module__ == "tinygrad_mlp.nn" and args:
            cls._refuse_data(args)
        return super().__new__(cls)

    def __init__(self) -> None:
        pass  # beside a __new__ of our own, that of object would ignore any arguments

    @classmethod
    def _refuse_data(cls, args: tuple[Any, ...]) -> None:
        x, name = args[0], cls.__name__
        if isinstance(x, Tensor | np.ndarray) and x.ndim > 0 and x.dtype.kind == "f":
            raise TypeError(f"{name}(...) makes a layer; its input comes later, as in {name}()(x).")

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._shown}

    def forward(self, input: Any) -> Tensor:
        """Apply the function."""
        if not self._shown:
            return type(self)._function(input)
        return type(self)._function(input, **self._settings())
