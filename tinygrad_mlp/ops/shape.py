"""Ops that move elements about without changing them."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from tinygrad_mlp.ops import tuned
from tinygrad_mlp.ops.logic import masked
from tinygrad_mlp.ops.op import Array, Op, declare

reshape = declare(
    "reshape",
    "shape",
    lambda x, shape: x.reshape(shape),
    lambda g, out, x, shape: g.reshape(x.shape),
    promotion=None,
    view=True,
    hint="The new shape must hold the same number of elements.",
)
transpose: Op = declare(
    "transpose",
    "shape",
    lambda x, axes: x.transpose(axes),
    lambda g, out, x, axes: transpose(g, axes=tuple(map(axes.index, range(len(axes))))),
    promotion=None,
    view=True,
)


@functools.lru_cache(maxsize=1024)
def _stretched_strides(
    old: tuple[int, ...], dtype: np.dtype, new: tuple[int, ...]
) -> tuple[int, ...]:
    return np.broadcast_to(np.empty(old, dtype), new).strides


def _broadcast_to(x: Array, shape: tuple[int, ...]) -> Array:
    if not (x.flags.c_contiguous and x.size):
        return np.broadcast_to(x, shape)
    # Every sum's gradient comes through here, and this takes a third of np.broadcast_to's time.
    view = np.ndarray(shape, x.dtype, x, 0, _stretched_strides(x.shape, x.dtype, shape))
    view.setflags(write=False)
    return view


broadcast_to = declare(
    "broadcast_to",
    "shape",
    _broadcast_to,
    lambda g, out, x, shape: g,
    promotion=None,
    view=True,
    hint="Only an axis of size 1 can be expanded.",
)


# The diagonal of each square matrix. Unlike np.diagonal, einsum gives a view that can be written.
diagonal = declare(
    "diagonal",
    "stacked",
    lambda x: np.einsum("...ii->...i", x),
    lambda g, out, x: masked(g[..., None], np.eye(x.shape[-1], dtype=bool)),
    signature="(n,n)->(n)",
    promotion=None,
    view=True,
)


def _split(needed: Sequence[bool], g: Array, out: Array, *xs: Array, axis: int) -> list[Array]:
    edges = itertools.accumulate((x.shape[axis] for x in xs), initial=0)
    before = (slice(None),) * axis
    return [
        g[(*before, slice(start, stop))] if need else None
        for need, (start, stop) in zip(needed, itertools.pairwise(edges), strict=True)
    ]


concatenate = declare(
    "concatenate",
    "shape",
    tuned.concatenate,
    joint=_split,
    promotion="common",
    hint="All sizes must match, except along the joined axis.",
)
