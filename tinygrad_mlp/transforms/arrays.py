"""How transforms take NumPy's arrays and numbers, and give them back."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from tinygrad_mlp.core.dtypes import float64
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.interop.graph_array import GraphArray, as_array, unwrapped
from tinygrad_mlp.support.tree import leaves, rebuild


def exact(value: Any) -> Tensor:
    """``value`` as a Tensor. A Python float keeps all its digits."""
    return as_tensor(value, float64 if isinstance(value, float) else None)


def passed_as(given: Any, x: Tensor) -> Any:
    """``x`` in the place of ``given``. It acts as an array if that was an array or a number."""
    if isinstance(given, np.matrix):
        raise TypeError("An np.matrix would lose the meaning of its *. Pass np.asarray(matrix).")
    return GraphArray(x) if isinstance(given, np.ndarray | np.generic | numbers.Real) else x


def returned(results: Any, given: Any, from_arrays: bool) -> Any:
    """A transform's results, as arrays unless one of the arguments ``given`` is a Tensor.

    If something outside still has to follow them, they cannot be arrays. Then they act as arrays
    within NumPy code: where the arguments do, or the function computed them ``from_arrays`` alone.
    """
    parts, arguments = list(map(unwrapped, leaves(results))), leaves(given)
    if any(isinstance(x, Tensor) for x in arguments):
        return rebuild(results, parts)
    if any(isinstance(y, Tensor) and y.requires_grad for y in parts):
        in_numpy_code = any(type(x) is GraphArray and x.requires_grad for x in arguments)
        if not (from_arrays or in_numpy_code):
            return rebuild(results, parts)
    return rebuild(results, [as_array(y) if isinstance(y, Tensor) else y for y in parts])
