"""Which ops are never put off, and which may fail after they have been."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.core.errors import explained
from tinygrad_mlp.core.pending import SMALL, Pending, computed, is_waiting
from tinygrad_mlp.lazy.stretch import Stretch
from tinygrad_mlp.ops.elementwise import pow_
from tinygrad_mlp.ops.indexing import check_range, getitem, setitem
from tinygrad_mlp.ops.logic import checked
from tinygrad_mlp.ops.op import Array, Op


def runs_at_once(op: Op, args: list[Array], recorded: bool, stretch: Stretch | None) -> bool:
    """Whether an op cannot wait, or would gain nothing by it. With no stretch, only the first."""
    if op.family == "custom":  # the user's own code may have effects
        return True
    if op.family == "index" and any(x.dtype.kind == "b" for x in args[1:]):
        return True  # a mask gives a shape that depends on its values
    if op.family == "elementwise" and stretch is not None:  # as below, but quickly
        for x in args:
            if x.dtype.kind == "f" or (type(x) is Pending and x.stretch is stretch):
                return False
        return True
    waiting = [stretch is None or (type(x) is Pending and x.stretch is stretch) for x in args]
    if op.view:  # so a batch is cut from a data set at once, and at another place each time
        if not any(index.ndim for index in args[1:]):
            return not waiting[0] or len(args) > 1
        # A large table that is written to at each step would be copied at each step.
        is_small = any(waiting) and args[0].size <= SMALL
        is_cheap = is_small or args[1].size > max(args[0].shape, default=0)
        return not (waiting[0] or recorded or is_cheap)
    floats = [x.dtype.kind == "f" for x in args]
    if op.family == "stacked" and op.prepare and all(floats):
        return True  # a factorisation is NumPy's work anyway, and callers catch its errors
    # Labels and indices stay known, so that a bad one raises on its own line.
    return not (any(waiting) or any(floats) or op.family == "random")


def is_large_loan(x: Any) -> bool:
    """Whether an operand is a user's array that would cost too much to copy, as waiting needs."""
    alias = getattr(x, "_alias", None)
    return bool(alias and alias.storage.loans and x._array.nbytes > 2**24)


def may_fail(op: Op, args: list[Array]) -> bool:
    """Whether an op may raise after it has been put off, for the values of its operands."""
    if op in (checked, check_range) or (op is pow_ and args[0].dtype.kind != "f"):
        return True
    if op.view or op is setitem:  # known indices get ``check_indices``
        return any(map(is_waiting, indices_in(op, args)))
    indices = [x for x in args[1:] if x.dtype.kind != "f"]
    if op.family == "index":
        return bool(indices)
    return bool(op.prepare) and any(map(is_waiting, indices))  # a loss checks known labels first


def indices_in(op: Op, args: Sequence[Array]) -> Sequence[Array]:
    """The arrays with which an op reads or writes some elements."""
    return args[2:] if op is setitem else args[1:] if op.view else ()


def check_indices(op: Op, args: list[Array], params: dict[str, Any]) -> None:
    """Raise now, on the user's line, if ``x[indices]`` would."""
    index, shape = params["index"], args[0].shape
    if index[-1] is ...:  # the axes that it stands for cannot matter
        shape = shape[: len(index) - 1 - index.count(None)]
    try:
        getitem.forward(_nothing(shape), *map(computed, indices_in(op, args)), index=index)
    except IndexError as error:
        raise explained(error, op, args) from None


@functools.lru_cache(maxsize=256)
def _nothing(shape: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(False, shape)
