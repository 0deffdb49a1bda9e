"""Ops that move elements about without changing them."""

import itertools
from collections.abc import Sequence

import numpy as np

from tinygrad_mlp.ops.op import Array, declare

reshape = declare(
    "reshape",
    "shape",
    lambda x, shape: x.reshape(shape),
    lambda g, out, x, shape: g.reshape(x.shape),
    promotion=None,
    view=True,
    hint="The new shape must hold the same number of elements.",
)
transpose = declare(
    "transpose",
    "shape",
    lambda x, axes: x.transpose(axes),
    lambda g, out, x, axes: transpose(g, axes=tuple(map(axes.index, range(len(axes))))),
    promotion=None,
    view=True,
)
broadcast_to = declare(
    "broadcast_to",
    "shape",
    lambda x, shape: np.broadcast_to(x, shape),
    lambda g, out, x, shape: g,
    promotion=None,
    view=True,
    hint="Only an axis of size 1 can be expanded.",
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
    lambda *xs, axis: np.concatenate(xs, axis),
    joint=_split,
    promotion="common",
    hint="All sizes must match, except along the joined axis.",
)
