"""Tracing with shapes alone, so that a first call needs no more memory than later ones.

A traced call is undone and run again natively anyway. So large results can be left blank: memory
that is never touched costs nothing. If their values turn out to matter, the call is undone, and
traced again in earnest.
"""

from __future__ import annotations

import math
import mmap
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.compiler.frontend.facts import MISSING, Fact, FactKind
from tinygrad_mlp.compiler.frontend.state import State
from tinygrad_mlp.ops.op import Op

LEAST_ELEMENTS = 2**20  # of the first result that is left blank
LEAST_LATER = 2**14  # and of those that follow it
_HARMLESS_THREADS = ("tinygrad_mlp", "tqdm_monitor")


class NeedsValues(BaseException):
    """Ends a rehearsal. No ``except Exception`` in the function can catch it."""


def is_safe(state: State) -> bool:
    """Whether all that the function may change can be put back, before anyone else sees it."""
    threads = [t for t in threading.enumerate() if t.name not in _HARMLESS_THREADS]
    return len(threads) == 1 and not state.contents and not state.names.is_named("register_hook")


def blank_result(op: Op, args: Sequence[Any], params: Any, least: int) -> np.ndarray | None:
    """Zeros that lie as the op's result would, if that is large and its shape is plain to see."""
    if op.family == "loop" and (loop := params["loop"]).size >= least:
        dtype = loop.results[0].dtype
        return np.ndarray(loop.size, dtype, _untouched(loop.size * dtype.itemsize))
    if op.name == "matmul" and min(arg.ndim for arg in args) > 1:
        (*left, m, k), (*right, depth, n) = (arg.shape for arg in args)
        shape = (*np.broadcast_shapes(left, right), m, n) if k == depth else ()
    elif op.name == "linear" and [arg.ndim for arg in args] == [2, 2, 1]:
        (m, k), (n, depth), bias = (arg.shape for arg in args)
        shape = (m, n) if (k, bias) == (depth, (n,)) else ()
    elif op.family == "elementwise" or op.name in ("softmax", "log_softmax"):
        is_large = math.prod(arg.size for arg in args) >= least  # which is quick to rule out
        shape = np.broadcast_shapes(*[arg.shape for arg in args]) if is_large else ()
    else:
        return None
    if not shape or math.prod(shape) < least:
        return None
    corner = op.forward(*[x[(slice(2),) * x.ndim] if x.ndim else x for x in args], **params)
    order = np.argsort([-abs(stride) for stride in corner.strides], kind="stable")
    memory = _untouched(math.prod(shape) * corner.itemsize)
    return np.ndarray([shape[i] for i in order], corner.dtype, memory).transpose(np.argsort(order))


def _untouched(nbytes: int) -> mmap.mmap:
    return mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)


def put_back(facts: Iterable[Fact]) -> None:
    """Make Python's state what it was. ``facts`` are those that no longer hold."""
    for kind, holder, key, value, _ in facts:
        if kind is FactKind.FIELD:
            key.__delete__(holder) if value is MISSING else key.__set__(holder, value)
        elif kind is FactKind.CLASS and key is None:
            for name in vars(holder).keys() - value:
                type.__delattr__(holder, name)
        elif kind is FactKind.CLASS and value is MISSING:
            type.__delattr__(holder, key)
        elif kind is FactKind.CLASS:
            type.__setattr__(holder, key, value)
        elif isinstance(holder, list):
            length = value if kind is FactKind.KEYS else max(key + 1, len(holder))
            holder[:] = [*holder, *[None] * length][:length]
            if kind is FactKind.ITEM:
                holder[key] = value
        elif kind is FactKind.KEYS:
            items = [(name, dict.get(holder, name)) for name in value]
            dict.clear(holder)
            dict.update(holder, items)
        elif value is MISSING:
            dict.pop(holder, key, None)
        else:
            dict.__setitem__(holder, key, value)
