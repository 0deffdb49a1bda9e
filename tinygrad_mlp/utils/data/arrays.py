"""Converting input data to arrays, with errors that name the row and column at fault."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.core.dtypes import NAMED, to_array
from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.tensor import Tensor

_CHUNK = 2**18  # elements looked at in one go, since a memory map may be larger than RAM
DENSE_ELEMENTS = 2**22  # how much of a sparse matrix is made dense at once
_USUAL_DTYPES = frozenset(NAMED.values())


class SparseRows:
    """A sparse matrix that acts as an array, by making dense the rows that are asked for."""

    def __init__(self, matrix: Any) -> None:
        self.matrix = matrix.tocsr()
        self.shape, self.ndim, self.size = matrix.shape, matrix.ndim, math.prod(matrix.shape)
        self.dtype = to_array(self.matrix.data).dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> np.ndarray:
        if isinstance(rows, slice):
            return self.matrix[rows].toarray()
        rows = np.asarray(rows)
        dense = self.matrix[np.atleast_1d(rows)].toarray()
        return dense if rows.ndim else dense[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.matrix.toarray(), dtype)


def column_names(data: Any) -> list[Any] | None:
    """The names of a DataFrame's columns, or None for any other data."""
    return list(data.columns) if hasattr(data, "columns") else None


def check_count(name: str, value: Any, least: int = 1) -> int:
    """``value``, which must be a whole number of at least ``least``."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def as_arrays(parts: Sequence[Any], names: Sequence[str]) -> tuple[np.ndarray, ...]:
    """Each part as an array of numbers with one row a sample, without a copy if possible."""
    arrays = tuple(map(_as_array, parts, names))
    for array, name in zip(arrays, names, strict=True):
        if len(array) != len(arrays[0]):
            raise ShapeError(
                f"{names[0]} has {len(arrays[0])} rows, but {name} has {len(array)}. "
                "Each needs one row for each sample."
            )
    return arrays


def clean_arrays(parts: Sequence[Any], where: str = "") -> tuple[np.ndarray, ...]:
    """Inputs and then targets, as ``as_arrays`` gives them, neither empty nor missing a value."""
    names = part_names(len(parts), where)
    arrays = as_arrays(parts, names)
    for array, part, name in zip(arrays, parts, names, strict=True):
        if not array.size:
            raise ValueError(f"{name} is empty: its shape is {array.shape}.")
        if array.dtype.kind == "f" and (index := _first_not_finite(array)):
            found = "NaN" if np.isnan(array[index[0]][index[1:]]) else "an infinite value"
            raise ValueError(
                f"{name} has {found} at {_place(part, index)}. "
                "Drop such rows, or fill the values in."
            )
    return arrays


def part_names(count: int, where: str) -> list[str]:
    """What error messages call the inputs and the targets."""
    inputs = ["X"] if count == 2 else [f"input {i}" for i in range(count - 1)]
    return [name + where for name in (*inputs, "y")]


def _first_not_finite(array: Any) -> tuple[Any, ...] | None:
    if isinstance(array, SparseRows):
        if (finite := np.isfinite(array.matrix.data)).all():
            return None
        entries = array.matrix.tocoo()
        return entries.row[finite.argmin()], entries.col[finite.argmin()]
    for first, chunk in chunks(array) if array.size > _CHUNK else [(0, array)]:
        if not (finite := np.isfinite(chunk)).all():
            row, *rest = np.unravel_index(finite.argmin(), chunk.shape)
            return first + row, *rest
    return None


def chunks(array: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Slices of rows that are small enough to work on, each with the index of its first row."""
    length = max(1, _CHUNK // math.prod(array.shape[1:]))
    return ((first, array[first : first + length]) for first in range(0, len(array), length))


def _as_array(data: Any, name: str) -> Any:
    if type(data) is np.ndarray and data.ndim and data.dtype in _USUAL_DTYPES:
        return data
    if isinstance(data, SparseRows):
        return data
    if isinstance(data, Tensor):
        data = data.detach().numpy()
    if hasattr(data, "toarray"):
        if data.ndim == 2 and math.prod(data.shape) > DENSE_ELEMENTS:
            return SparseRows(data)
        data = data.toarray()
    if isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):
        data = np.ma.filled(data.astype(float), np.nan)
    if isinstance(data, np.memmap) and data.dtype.kind in "biuf":
        return data
    try:
        array = to_array(data if hasattr(data, "columns") else np.asarray(data))
    except (TypeError, ValueError) as error:
        raise _why_not_numbers(data, name, error) from None
    if not array.ndim:
        raise TypeError(f"{name} must hold one row for each sample, but it is a single number.")
    return array


def _why_not_numbers(data: Any, name: str, error: Exception) -> Exception:
    """An error that points at the first cell which is not a number."""
    cells = np.asarray(data, dtype=object) if hasattr(data, "shape") else None
    if isinstance(data, list | tuple):
        shapes = [np.asarray(row, dtype=object).shape for row in data]
        if row := next((i for i, shape in enumerate(shapes) if shape != shapes[0]), None):
            return ShapeError(
                f"The rows of {name} differ in shape: row 0 has {shapes[0]}, but row {row} has "
                f"{shapes[row]}. Pad them to one length."
            )
        cells = np.asarray(data, dtype=object)
    if cells is None or not cells.ndim:
        return TypeError(f"{name} must be an array, list or DataFrame, not {type(data).__name__}.")
    for index, cell in np.ndenumerate(cells):
        if not isinstance(cell, numbers.Real | np.bool_):
            if cell is None or type(cell).__name__ in ("NAType", "NaTType"):
                found, advice = "a missing value", "Drop such rows, or fill the values in."
            else:
                found = f"text ({cell[:40]!r})" if isinstance(cell, str) else repr(cell)
                advice = "Encode it as real numbers (classes as 0, 1, 2...), or drop the column."
            return ValueError(f"{name} has {found} at {_place(data, index)}. {advice}")
    return TypeError(f"{name}: {error}")


def _place(data: Any, index: Sequence[Any]) -> str:
    row, *rest = map(int, index)
    if len(rest) != 1:
        return f"row {row}, position {tuple(rest)}" if rest else f"row {row}"
    column = list(data.columns)[rest[0]] if hasattr(data, "columns") else rest[0]
    return f"row {row}, column {column!r}"
