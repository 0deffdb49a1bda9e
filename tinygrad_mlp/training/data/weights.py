"""Checking sample weights."""

from __future__ import annotations

from typing import Any

import numpy as np

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.utils.data.arrays import as_arrays


def checked_weights(weights: Any, rows: int, name: str) -> np.ndarray:
    """A weight for each of ``rows``, as floats. None gives ones."""
    if weights is None:
        return np.ones(rows)
    array = np.array(as_arrays([weights], [name])[0], np.float64)
    if array.shape not in ((rows,), (rows, 1)):
        raise ShapeError(f"{name} needs one number for each of {rows} rows, not {array.shape}.")
    array = array.ravel()
    if not (is_valid := np.isfinite(array) & (array >= 0)).all():
        row = is_valid.argmin()
        raise ValueError(f"{name} must be finite and at least 0, but row {row} has {array[row]}.")
    if not array.any():
        raise ValueError(f"{name} is zero for all rows. At least one weight must be above zero.")
    return array
