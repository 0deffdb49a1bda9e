"""Hypothesis strategies for valid calls of any op in the table.

``calls(op, dtype)`` draws ``(args, params)``. It reads the op's own record, so a new elementwise,
reducing, along-an-axis or stacked op is covered as soon as it is declared.
"""

import itertools
import math

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from tinygrad_mlp.check.fuzz import sample, shapes
from tinygrad_mlp.ops.indexing import ARRAY, fill

KINK_MARGIN = 0.01


def kinds_of(op):
    if op.kinds:
        return op.kinds
    return "f" * (op.signature.split("->")[0].count("(") if op.signature else len(op.rules) or 1)


def some_shape(min_dims=0, min_side=1):
    return hnp.array_shapes(min_dims=min_dims, max_dims=3, min_side=min_side, max_side=4)


def _elementwise(draw, op, least):
    return draw(shapes(len(kinds_of(op)), min_side=least)), {}


def _stacked(draw, op, least):
    return draw(shapes(0, op.signature)), {}


def _reduction(draw, op, least):
    shape = draw(some_shape(min_side=1 if op.kinks else least))
    axis = tuple(i for i in range(len(shape)) if draw(st.booleans()))
    return [shape], {"axis": axis, "keepdims": draw(st.booleans())}


def _along(draw, op, least):
    shape = draw(some_shape(1, least if op.rules else 1))
    return [shape], {"axis": draw(st.integers(0, len(shape) - 1))}


def _reshape(draw, op, least):
    shape = draw(some_shape(min_side=least))
    new = draw(st.permutations([math.prod(shape[:2]), *shape[2:], 1]))
    return [shape], {"shape": tuple(new)}


def _transpose(draw, op, least):
    shape = draw(some_shape(min_side=least))
    return [shape], {"axes": tuple(draw(st.permutations(range(len(shape)))))}


def _broadcast_to(draw, op, least):
    small, other = draw(shapes(2, min_side=least))
    return [small], {"shape": np.broadcast_shapes(small, other)}


def _concatenate(draw, op, least):
    (shape,), params = _along(draw, op, least)
    axis, lengths = params["axis"], draw(st.lists(st.integers(0, 3), min_size=1, max_size=3))
    return [(*shape[:axis], n, *shape[axis + 1 :]) for n in lengths], params


# Each op of the "shape" family has settings of its own, so each needs an entry here.
LAYOUTS = {
    "elementwise": _elementwise,
    "stacked": _stacked,
    "reduction": _reduction,
    "along": _along,
    "reshape": _reshape,
    "transpose": _transpose,
    "broadcast_to": _broadcast_to,
    "concatenate": _concatenate,
}


@st.composite
def keys(draw, shape, rng):
    """Any NumPy index for ``shape``: integers, slices, new axes, integer arrays and one mask."""
    parts, picked = [], draw(st.sampled_from([(), (1,), (5,), (2, 3)]))
    for size in shape[: draw(st.integers(0, len(shape)))]:
        kind = draw(st.sampled_from(["slice", "array", "array", "int", "mask"]))
        has_arrays = [part.dtype for part in parts if isinstance(part, np.ndarray)]
        if kind == "slice" or bool in has_arrays or (kind == "mask" and has_arrays):
            parts.append(draw(st.slices(size)))
        elif kind == "mask":
            parts.append(rng.random(size) < 0.6)
        elif kind == "int":
            parts.append(draw(st.integers(-size, size - 1)))
        else:
            parts.append(np.asarray(rng.integers(-size, size, picked[draw(st.integers(0, 1)) :])))
        if draw(st.integers(0, 5)) == 5:
            parts.append(None)
    return (*parts, ...)


def _index_call(draw, op, rng, dtype):
    shape = draw(some_shape())
    key = draw(keys(shape, rng))
    arrays = [part for part in key if isinstance(part, np.ndarray)]
    index = tuple(ARRAY if isinstance(part, np.ndarray) else part for part in key)
    whole = sample(rng, shape, op.domain[0]).astype(dtype)
    selected = whole[fill(index, arrays)].shape
    values = sample(rng, selected[draw(st.integers(0, len(selected))) :], op.domain[0]).astype(
        dtype
    )
    if op.name == "scatter":
        return [values, *arrays], {"index": index, "shape": shape}
    return {"getitem": [whole], "setitem": [whole, values]}[op.name] + arrays, {"index": index}


def _operand(rng, kind, shape, interval, dtype):
    if kind == "f":
        return sample(rng, shape, interval).astype(dtype)
    return np.asarray(rng.random(shape) < 0.5 if kind == "b" else rng.integers(0, 5, shape))


@st.composite
def calls(draw, op, dtype=np.float64, empty=False):
    """``(args, params)`` within the op's domain and away from its kinks.

    With ``empty``, axes may have size 0.
    """
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    if op.family == "index":
        return _index_call(draw, op, rng, dtype)
    if op.family == "random":
        counter = np.array(draw(st.integers(-(2**63), 2**63 - 1)))
        return [counter], {"shape": draw(some_shape()), "dtype": np.dtype(dtype)}
    layout = LAYOUTS[op.name if op.family == "shape" else op.family]
    sizes, params = layout(draw, op, 0 if empty else 1)
    params |= {name: draw(st.sampled_from(values)) for name, values in op.settings.items()}
    kinds = itertools.chain(op.kinds, itertools.repeat("f"))
    intervals = itertools.chain(op.domain, itertools.repeat(op.domain[-1]))
    args = [_operand(rng, *three, dtype) for three in zip(kinds, sizes, intervals, strict=False)]
    if op.prepare:
        args = [np.asarray(arg) for arg in op.prepare(*args)]
    if op.kinks:
        assume(np.all(np.abs(op.kinks(*args, **params)) > KINK_MARGIN))
    return args, params
