"""Hypothesis strategies for valid calls of any op in the table.

``layouts(op)`` draws the shapes and settings of a call, and ``operands`` fills them with values.
Both read the op's own record, so a new elementwise, reducing, along-an-axis or stacked op is
covered as soon as it is declared.
"""

import math
import os
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import assume
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from tests.ops.values import ordinary, within
from tinygrad_mlp.ops.indexing import ARRAY, fill

EFFORT = int(os.environ.get("OP_TEST_EFFORT", "1"))  # multiplies the number of examples
KINK_MARGIN = 0.01
# Drawn as integers, seeds would often be small or repeat one another.
SEEDS = st.binary(min_size=8, max_size=8).map(int.from_bytes)
# Just past the sizes at which forwards and rules change their method.
LONG_SIDES = (5, 9, 33, 65, 130, 520, 1030, 4100, 17000)
MOST_ELEMENTS = 40_000
# These take a whole quadrature for each element.
FEWER_ELEMENTS = {"incomplete_gamma": 1100, "log_gamma_quantile": 1100}
# For these, ``make test`` checks at most values and gradients. The rest is in ``make test-slow``.
COSTLY = {*FEWER_ELEMENTS, "lgamma", "digamma", "polygamma", "erfcx", "erfinv", "ndtri"}
COSTLY |= {"eigh", "svd", "qr", "lu", "pinv", "matrix_exp", "solve_triangular"}


def each(ops, slow=()):
    """Run a test for each op. It is a slow test for those that ``slow`` names."""
    cases = [pytest.param(op, marks=[pytest.mark.slow] * (op.name in slow)) for op in ops]
    return pytest.mark.parametrize("op", cases, ids=lambda op: op.name)


class Layout(NamedTuple):
    shapes: list
    params: dict
    index_arrays: tuple = ()


def kinds_of(op):
    if op.kinds:
        return op.kinds
    return "f" * (op.signature.split("->")[0].count("(") if op.signature else len(op.rules) or 1)


def domain_of(op, position):
    return op.domain[min(position, len(op.domain) - 1)]


def _lengthened(rng, shapes, most):
    """The shapes with some sizes made long. Equal sizes stay equal, so the shapes still fit."""
    sides = sorted({n for shape in shapes for n in shape})
    for side in rng.permutation(sides[1:] if sides[:1] == [1] and sides[1:] else sides):
        tries = [[tuple(new if n == side else n for n in s) for s in shapes] for new in LONG_SIDES]
        fitting = [found for found in tries if max(map(math.prod, found)) <= most]
        if fitting:
            shapes = fitting[rng.integers(len(fitting), size=2).max()]
    return shapes


class _Drawing:
    """What the layout of each family draws from."""

    def __init__(self, draw, least, long, most):
        self.draw, self.least, self.long, self.most = draw, least, long, most
        # Hypothesis favours the simplest choice. Where all choices matter alike, NumPy makes it.
        self.rng = np.random.default_rng(draw(SEEDS))

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def sized(self, shapes):
        return _lengthened(self.rng, shapes, self.most) if self.long else shapes

    def shape(self, min_dims=0, min_side=None):
        least = self.least if min_side is None else min_side
        ndim = self.pick([n for n in (0, 1, 2, 2, 3, 3, 4) if n >= max(min_dims, self.long)])
        return self.sized([tuple(self.pick(range(least, 5)) for _ in range(ndim))])[0]

    def broadcastable(self, count, base):
        """Shapes that broadcast to within ``base``. At least one is ``base`` itself."""
        found = [base] * count
        for i in self.rng.permutation(count)[1:]:
            if self.pick([False, True, True]):
                tail = base[self.rng.integers(len(base) + 1) :]
                found[i] = tuple(self.pick([n, n, 1]) for n in tail)
        return found


def _elementwise(d, op):
    return Layout(d.broadcastable(len(kinds_of(op)), d.shape()), {})


def _stacked(d, op):
    *cores, result = [
        [name for name in core.strip("(,->").split(",") if name]
        for core in op.signature.split(")")[:-1]
    ]
    names = sorted({name for core in [*cores, result] for name in core})
    sides = [1] if d.pick(range(6)) == 0 else [1, 2, 2, 3, 3, 4, 4]
    sizes = {name: d.pick(sides) for name in names}
    stack = tuple(d.pick([1, 2, 3]) for _ in range(d.pick([0, 1, 2])))
    pairs = [*zip(d.broadcastable(len(cores), stack), cores, strict=True)]
    # What the op makes on the way must not be too large either. A factorisation takes n³ steps.
    pairs += [(stack, ["n"] * 3 if core == ["n", "n"] else core) for core in [*cores, result]]
    if cores == [["m", "n"]]:
        pairs += [(stack, ["m", "n", "n"]), (stack, ["m", "m", "n"])]
    return Layout(d.sized([(*s, *map(sizes.get, core)) for s, core in pairs])[: len(cores)], {})


def _reduction(d, op):
    shape = d.shape(min_side=1 if op.kinks else None)
    count = d.pick([1, 1, len(shape), d.rng.integers(len(shape) + 1)])
    axis = tuple(sorted(d.rng.permutation(len(shape))[:count].tolist()))
    return Layout([shape], {"axis": axis, "keepdims": d.pick([False, True])})


def _along(d, op):
    shape = d.shape(1, None if op.rules else 1)
    return Layout([shape], {"axis": d.pick(range(len(shape)))})


def _reshape(d, op):
    shape = d.shape()
    new = d.draw(st.permutations([math.prod(shape[:2]), *shape[2:], 1]))
    return Layout([shape], {"shape": tuple(new)})


def _transpose(d, op):
    shape = d.shape()
    return Layout([shape], {"axes": tuple(d.rng.permutation(len(shape)).tolist())})


def _broadcast_to(d, op):
    shape = d.shape()
    return Layout([min(d.broadcastable(2, shape), key=math.prod)], {"shape": shape})


def _strided(d, op):
    shape = d.shape(1, 1)
    axis = d.pick(range(len(shape)))
    room, sizes, steps = shape[axis] - 1, [], []
    for _ in range(d.pick([0, 1, 2, 2, 3])):
        steps.append(d.pick([0, 1, 1, 2, 3]))
        sizes.append(1 + min(d.pick([0, 1, 2, 2]), room // max(steps[-1], 1)))
        room -= (sizes[-1] - 1) * steps[-1]
    return Layout([shape], {"axis": axis, "sizes": tuple(sizes), "steps": tuple(steps)})


def _concatenate(d, op):
    (shape,), params, _ = _along(d, op)
    axis = params["axis"]
    lengths = [d.pick([0, 1, 2, 3, shape[axis]]) for _ in range(d.pick([1, 2, 3, 3]))]
    return Layout([(*shape[:axis], n, *shape[axis + 1 :]) for n in lengths], params)


def _key(d, shape):
    """Any NumPy index for ``shape``: integers, slices, new axes, integer arrays and one mask."""
    parts, picked = [], d.pick([(), (1,), (5,), (2, 3)])
    if d.long and d.pick([False, True]):  # many picks of single elements
        lowest = d.pick([0, 0, -1])
        return (*[d.rng.integers(lowest * size, size, 1100) for size in shape], ...)
    for size in shape[: d.pick([len(shape), d.rng.integers(len(shape) + 1)])]:
        kind = d.pick(["slice", "array", "array", "int", "mask"])
        has_arrays = [part.dtype for part in parts if isinstance(part, np.ndarray)]
        if kind == "slice" or bool in has_arrays or (kind == "mask" and has_arrays):
            parts.append(d.draw(st.slices(size)))
        elif kind == "mask":
            parts.append(d.rng.random(size) < 0.6)
        elif kind == "int":
            parts.append(d.pick(range(-size, size)))
        else:
            parts.append(np.asarray(d.rng.integers(-size, size, picked[d.pick([0, 1]) :])))
        if d.pick(range(6)) == 0:
            parts.append(None)
    return (*parts, ...)


def _index(d, op):
    shape = d.shape(min_side=1)
    key = _key(d, shape)
    arrays = tuple(part for part in key if isinstance(part, np.ndarray))
    index = tuple(ARRAY if isinstance(part, np.ndarray) else part for part in key)
    values = np.empty(shape)[fill(index, arrays)].shape
    values = values[d.pick([0, d.rng.integers(len(values) + 1)]) :]
    if op.name == "scatter":
        return Layout([values], {"index": index, "shape": shape}, arrays)
    shapes = {"getitem": [shape], "setitem": [shape, values]}[op.name]
    return Layout(shapes, {"index": index}, arrays)


# Each op of the "shape" family has settings of its own, so each needs an entry here.
LAYOUTS = {
    "elementwise": _elementwise,
    "stacked": _stacked,
    "reduction": _reduction,
    "along": _along,
    "index": _index,
    "reshape": _reshape,
    "transpose": _transpose,
    "broadcast_to": _broadcast_to,
    "strided": _strided,
    "concatenate": _concatenate,
}


@st.composite
def layouts(draw, op, empty=False, long=False):
    """The shapes and settings of a call. Axes may be ``empty``, or ``long``."""
    d = _Drawing(draw, 0 if empty else 1, long, FEWER_ELEMENTS.get(op.name, MOST_ELEMENTS))
    layout = LAYOUTS[op.name if op.family == "shape" else op.family](d, op)
    layout.params.update({name: d.pick(options) for name, options in op.settings.items()})
    return layout


def operands(op, layout, rng, dtype, scales):
    """Arrays within the op's domain. ``scales`` has a function of values.py for each."""
    args = []
    for i, (shape, scale) in enumerate(zip(layout.shapes, scales, strict=True)):
        kind = op.kinds[i] if op.kinds else "f"
        if kind == "f":
            args.append(within(domain_of(op, i), scale(rng, shape, dtype), dtype))
        else:
            args.append(rng.random(shape) < 0.5 if kind == "b" else rng.integers(0, 5, shape))
    args = [np.asarray(arg) for arg in args]
    return [*map(np.asarray, op.prepare(*args) if op.prepare else args), *layout.index_arrays]


@st.composite
def calls(draw, op, dtype=np.float64, empty=False, long=False):
    """``(args, params)``, with values of an ordinary size and away from the op's kinks."""
    if op.family == "random":
        counter = np.array(draw(st.integers(-(2**63), 2**63 - 1)))
        shape = draw(hnp.array_shapes(min_dims=0, max_side=4))
        return [counter], {"shape": shape, "dtype": np.dtype(dtype)}
    layout, rng = draw(layouts(op, empty, long)), np.random.default_rng(draw(SEEDS))
    args = operands(op, layout, rng, dtype, [ordinary] * len(layout.shapes))
    if op.kinks and not long:
        assume(np.all(np.abs(op.kinks(*args, **layout.params)) > KINK_MARGIN))
    return args, layout.params
