"""Running a network on scikit-learn's input, dense or sparse, a slice of rows at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from tinygrad_mlp import nn
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.nn.modes import evaluating
from tinygrad_mlp.utils.data.arrays import DENSE_ELEMENTS

_PREDICTION_ROWS = 4096


def outputs_of(module: nn.Module, X: Any) -> Tensor:
    """What the module gives in eval mode, as a row for each sample."""
    with evaluating(module):
        parts = [module(as_tensor(x)).numpy() for _, x in dense_pieces(X, _PREDICTION_ROWS)]
    return as_table(as_tensor(np.concatenate(parts)))


def dense_pieces(X: Any, most_rows: int) -> Iterator[tuple[slice, np.ndarray]]:
    """Slices of rows, each with its dense array. Those of a sparse matrix are kept small."""
    if hasattr(X, "toarray"):
        most_rows = min(most_rows, max(1, DENSE_ELEMENTS // X.shape[1]))
    for first in range(0, X.shape[0], most_rows):
        rows = slice(first, first + most_rows)
        yield rows, dense(X[rows])


def as_table(output: Tensor) -> Tensor:
    """The output with one row for each sample."""
    return output if output.ndim == 2 else output.reshape(len(output), -1)


def dense(data: Any) -> np.ndarray:
    """An array in place of a sparse matrix."""
    return data.toarray() if hasattr(data, "toarray") else data
