"""Assertions for tests, with the names of ``torch.testing``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.support import tree

__all__ = ["assert_close"]

_TOLERANCES = {"float16": (1e-3, 1e-5), "float32": (1.3e-6, 1e-5), "float64": (1e-7, 1e-7)}


def assert_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Raise an AssertionError unless shapes and dtypes are equal, and values close.

    Both may be nested lists, tuples and dicts. By default the tolerances go by the dtype.
    """
    if (rtol is None) != (atol is None):
        raise ValueError("Give both rtol and atol, or neither.")
    try:
        pairs = zip(tree.leaves(actual), tree.matching(actual, expected, "expected"), strict=True)
        for pair in pairs:
            a, b = (_array(x) for x in pair)
            if a.shape != b.shape or (check_dtype and a.dtype != b.dtype):
                raise AssertionError(f"Got {a.dtype} {a.shape}, but expected {b.dtype} {b.shape}.")
            usual = np.max([_TOLERANCES.get(x.dtype.name, (0, 0)) for x in (a, b)], 0)
            limits: Any = usual if rtol is None else (rtol, atol)
            np.testing.assert_allclose(a, b, limits[0], limits[1], equal_nan)
    except (AssertionError, ValueError) as error:
        raise AssertionError(msg(str(error)) if callable(msg) else msg or str(error)) from None


def _array(x: Any) -> np.ndarray:
    return x.detach().numpy() if isinstance(x, Tensor) else np.asarray(x)
