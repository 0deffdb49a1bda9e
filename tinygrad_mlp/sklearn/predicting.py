"""Running a network on data as scikit-learn holds it."""

from __future__ import annotations

from typing import Any

import numpy as np

from tinygrad_mlp import nn
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.nn.modes import evaluating

_PREDICTION_ROWS = 4096


def outputs_of(module: nn.Module, X: Any) -> Tensor:
    """What the module gives in eval mode, as a row for each sample."""
    starts = range(0, X.shape[0], _PREDICTION_ROWS)
    with evaluating(module):
        parts = [module(as_tensor(dense(X[i : i + _PREDICTION_ROWS]))).numpy() for i in starts]
    return as_table(as_tensor(np.concatenate(parts)))


def as_table(output: Tensor) -> Tensor:
    """The output with one row for each sample."""
    return output if output.ndim == 2 else output.reshape(len(output), -1)


def dense(data: Any) -> np.ndarray:
    """An array in place of a sparse matrix."""
    return data.toarray() if hasattr(data, "toarray") else data
