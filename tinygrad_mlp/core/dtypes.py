"""Which dtype a value gets, on its own and beside others."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

float32, float64, int64 = np.dtype("float32"), np.dtype("float64"), np.dtype("int64")

FLOATS = frozenset(map(np.dtype, (np.float16, np.float32, np.float64)))

_NAMES = "bool uint8 int8 int16 int32 int64 float16 float32 float64"
_NICKNAMES = {"short": "i2", "int": "i4", "long": "i8", "half": "f2", "float": "f4", "double": "f8"}
NAMED = {name: np.dtype(_NICKNAMES.get(name, name)) for name in [*_NAMES.split(), *_NICKNAMES]}
"""The dtypes by PyTorch's names."""

settings: dict[str, np.dtype] = {"default": float32}
#: What stands for the default dtype within a call of NumPy's, whose floats are not float32.
local_default: ContextVar[np.dtype | None] = ContextVar("local_default", default=None)
_RANK = {"b": 0, "i": 1, "u": 1, "f": 2}


def is_numpy_call() -> bool:
    """Whether an ``np.*`` call is running, whose arguments mean what NumPy's do."""
    return local_default.get() is not None


def get_default_dtype() -> np.dtype:
    """The dtype of Python floats, factories and new layers."""
    return local_default.get() or settings["default"]


def set_default_dtype(dtype: Any) -> None:
    """Choose the dtype of Python floats, factories and new layers: float32 or float64."""
    if dtype is None or np.dtype(dtype) not in (float32, float64):
        raise TypeError(f"The default dtype must be float32 or float64, not {dtype}.")
    settings["default"] = np.dtype(dtype)


@contextlib.contextmanager
def default_dtype(dtype: np.dtype | None) -> Iterator[None]:
    """Have another default dtype in this block and thread. None is the global one."""
    token = local_default.set(dtype)
    try:
        yield
    finally:
        local_default.reset(token)


def to_array(data: Any, dtype: Any = None) -> np.ndarray:
    """Numbers as an array, without a copy if possible. Arrays keep their dtype; floats do not."""
    # Only a subclass can be masked, and the first use of np.ma imports it, which is slow.
    if type(data) is not np.ndarray:
        if isinstance(data, np.ndarray) and np.ma.is_masked(data):
            raise ValueError("A tensor cannot hold masked values. Use .filled(value) first.")
        if is_mixed_table(data):
            return _joined_columns(data, dtype)
    try:
        array = np.asarray(data)
    except ValueError as error:
        if isinstance(data, list | tuple):
            error.add_note("The rows of a tensor must have equal lengths: pad the short ones.")
        raise
    if array.dtype.kind == "O":
        if data is None:
            raise TypeError("Got None in place of a tensor. Does forward() lack a return?")
        array = np.array(array.tolist()).reshape(array.shape)
    _check_real(array.dtype)
    if dtype is None:
        from_python = array.dtype == float64 and not hasattr(data, "__array__")
        typed = from_python and isinstance(_first_item(data), np.ndarray)
        dtype = get_default_dtype() if from_python and not typed else array.dtype.newbyteorder("=")
    return array.astype(_check_real(np.dtype(dtype)), copy=False)


def dtype_or_default(dtype: Any) -> np.dtype:
    """``dtype``, if a tensor can have it, or the default one for None."""
    return get_default_dtype() if dtype is None else _check_real(np.dtype(dtype))


def is_mixed_table(data: Any) -> bool:
    """Whether this is a DataFrame whose columns do not share one of NumPy's dtypes for numbers."""
    if not (hasattr(data, "iloc") and data.ndim == 2):
        return False
    dtypes = set(data.dtypes)
    return len(dtypes) > 1 or any(not isinstance(d, np.dtype) or d.kind == "O" for d in dtypes)


def _joined_columns(table: Any, dtype: Any) -> np.ndarray:
    """Convert a column at a time. pandas itself would make a Python object of each cell."""
    columns = [column for _, column in table.items()]
    if dtype is None:
        dtype = np.result_type(*{_column_values(column).dtype for column in columns})
    array = np.empty(table.shape, _check_real(np.dtype(dtype)))
    for i, column in enumerate(columns):
        array[:, i] = _column_values(column)
    return array


def _column_values(column: Any) -> np.ndarray:
    try:
        if hasattr(column.dtype, "numpy_dtype") and column.hasnans:  # a nullable dtype
            raise TypeError("A tensor cannot hold missing values. Use .fillna(value) first.")
        return to_array(np.asarray(column))
    except TypeError as error:
        raise TypeError(f"In column {column.name!r}: {error}") from None


def _first_item(data: Any) -> Any:
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return data


def _check_real(dtype: np.dtype) -> np.dtype:
    if dtype.kind == "c":
        raise TypeError("Complex numbers are not supported. Use the real and imaginary parts.")
    if dtype.kind not in _RANK or dtype.itemsize > 8:
        text = "text. Encode it as numbers, with classes as 0, 1, 2 and so on"
        found = text if dtype.kind in "US" else f"values of dtype {dtype}"
        raise TypeError(f"A tensor holds booleans, integers or floats up to 64 bits, not {found}.")
    return dtype


def common_dtype(operands: Sequence[Any], floating: bool) -> np.dtype:
    """The dtype in which an op works, by PyTorch's rule.

    Floats outrank integers, and integers booleans. Within the top rank, tensors with axes decide;
    failing those, 0-d tensors; and a scalar widens nothing, unless it is an integer that the
    dtype cannot hold.
    """
    best: tuple[int, int] = (-1, -1)
    dtype = default = get_default_dtype()
    for operand in operands:
        if isinstance(operand, int | float | np.generic):
            is_int = isinstance(operand, int) and not isinstance(operand, bool)  # as ``x.size`` is
            own = int64 if is_int else np.result_type(operand)
            kind = _check_real(own).kind
            own, weight = {"f": default, "b": own}.get(kind, int64), 0
        else:
            own, weight = operand.dtype, 2 if operand.ndim else 1
        claim = (_RANK[own.kind], weight)
        if claim >= best:
            dtype = own if claim > best else np.promote_types(dtype, own)
            best = claim
    if floating and dtype.kind != "f":
        return default
    if dtype.kind in "iu" and dtype.itemsize < 8:
        limits = np.iinfo(dtype)
        numbers = [x for x in operands if isinstance(x, int | np.integer)]
        return dtype if all(limits.min <= x <= limits.max for x in numbers) else int64
    return dtype


bfloat16 = np.dtype([("bfloat16", "u2")])  # to compare with: no tensor can have it


def reinterpreted(data: np.ndarray, dtype: Any) -> np.ndarray:
    """The same bytes as other numbers. bfloat16, which NumPy lacks, is copied into float32."""
    if dtype != bfloat16:
        return data.view(dtype)
    bits = data.view(np.uint16).astype(np.uint32)
    return np.left_shift(bits, 16, out=bits).view(np.float32)  # it is the upper half of one
