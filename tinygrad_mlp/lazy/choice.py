"""Which ops are never put off, and which may fail after they have been."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from tinygrad_mlp.core.errors import explained
from tinygrad_mlp.core.pending import Pending, computed, is_waiting
from tinygrad_mlp.lazy.stretch import Stretch
from tinygrad_mlp.ops.elementwise import pow_
from tinygrad_mlp.ops.op import Array, Op


def runs_at_once(op: Op, args: list[Array], recorded: bool, stretch: Stretch) -> bool:
    """Whether an op cannot wait, or would gain nothing by it."""
    if op.family == "custom":  # the user's own code may have effects
        return True
    if op.family == "index" and any(x.dtype.kind == "b" for x in args[1:]):
        return True  # a mask gives a shape that depends on its values
    waiting = [type(x) is Pending and x.stretch is stretch for x in args]
    if op.view:  # so a batch is cut from a data set at once, and at another place each time
        picks = any(index.ndim for index in args[1:])
        return not ((waiting[0] or recorded) if picks else waiting[0] and len(args) == 1)
    floats = [x.dtype.kind == "f" for x in args]
    if op.prepare and all(floats) and not op.expansion:
        return True  # a factorisation is NumPy's work anyway, and callers catch its errors
    # Labels and indices stay known, so that a bad one raises on its own line.
    return not (any(waiting) or any(floats) or op.family == "random")


def may_fail(op: Op, args: list[Array]) -> bool:
    """Whether an op raises for some values of operands that have the right shapes."""
    if op.family == "index":
        return any(x.dtype.kind != "f" for x in args[1:])
    return op.prepare is not None or (op is pow_ and args[0].dtype.kind != "f")


def check_indices(op: Op, args: list[Array], params: dict[str, Any]) -> bool:
    """If the indices of ``x[...]`` are known, raise now if one is bad, and return True."""
    if not op.view or any(map(is_waiting, args[1:])):
        return False
    try:
        op.forward(_nothing(args[0].shape), *map(computed, args[1:]), **params)
    except IndexError as error:
        raise explained(error, op, args) from None
    return True


@functools.lru_cache(maxsize=256)
def _nothing(shape: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(False, shape)
