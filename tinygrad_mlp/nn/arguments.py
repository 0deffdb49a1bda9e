"""Checks on the arguments of layers and losses."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.functions import arguments
from tinygrad_mlp.ops.logic import checked
from tinygrad_mlp.ops.op import Op
from tinygrad_mlp.support.locks import load

Sizes: TypeAlias = int | Sequence[int]
"""One number for all the spatial axes, or one for each."""


def suggestion(word: object, known: Collection[str]) -> str:
    """A sentence that offers the nearest of ``known``, if one is near."""
    near = load("difflib").get_close_matches(str(word).lower(), known, n=1)
    return f" Did you mean {near[0]!r}?" if near else ""


def check_choice(what: str, word: Any, known: Collection[str]) -> None:
    """Refuse a name that is not one of ``known``."""
    if not (isinstance(word, str) and word in known):
        choices = ", ".join(known)
        raise ValueError(
            f"Unknown {what} {word!r}.{suggestion(word, known)} Choose from {choices}."
        )


def check_fraction(what: str, value: float) -> None:
    """Refuse a setting outside [0, 1]."""
    if not 0 <= value <= 1:
        raise ValueError(f"{what} must be from 0 to 1, not {value}.")


def per_axis(name: str, sizes: Any, axes: int, least: int = 1) -> tuple[int, ...]:
    """A setting as one whole number for each spatial axis."""
    given = arguments.listed(sizes.tolist() if isinstance(sizes, Tensor) else sizes)
    is_valid = all(hasattr(n, "__index__") and n is not True and n >= least for n in given)
    if not is_valid or len(given) not in (1, axes):
        raise ValueError(f"{name} must be one or {axes} whole numbers from {least}, not {sizes!r}.")
    return tuple(map(int, given)) * (axes // len(given))


def check_layout(layer: str, x: Tensor, axes: int) -> None:
    """Refuse input that has no channels followed by ``axes`` spatial axes."""
    if x.ndim - axes not in (1, 2):
        spatial = ("length", "height, width", "depth, height, width")[axes - 1]
        raise ShapeError(
            f"{layer} needs input of shape (batch, channels, {spatial}), or one sample without "
            f"the batch axis, not {x.shape}."
        )


def floating(data: Any, like: Tensor | None = None) -> Tensor:
    """``data`` as a Tensor of floats, in the dtype of the parameter ``like`` if there is one."""
    return arguments.floating(data, None if like is None else like.dtype)


def whole_numbers(data: Any, what: str) -> Tensor:
    """Labels or indices as int64, from any dtype. A fraction is refused."""
    given = as_tensor(data)
    whole = given.astype(np.int64)
    if given.dtype.kind != "f":
        return whole
    return checked(whole, whole == given, demand=f"{what} must be whole numbers, but some are not")


def is_result_of(x: Tensor, op: Op) -> bool:
    """Whether ``op`` made ``x``, give or take a reshape or a slice."""
    node = x._node
    while node is not None and node.op is not None and node.op.view and node.parents:
        node = node.parents[0]
    return node is not None and node.op is op


def tensors_of(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    """One tensor or several, as a list."""
    if hasattr(parameters, "parameters"):
        raise TypeError("Pass model.parameters(), not the model.")
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)
