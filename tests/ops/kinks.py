"""The slope that each op has on its kinks, where calculus gives none. Compared with PyTorch's."""

import numpy as np

from tests.ops.cases import domain_of
from tests.ops.values import round_numbers


def _shared(best):
    def slopes(x, axis, keepdims):
        tied = x == best(x, axis, keepdims=True)
        return [tied / tied.sum(axis, keepdims=True)]

    return slopes


def _zero(*args, **params):
    return [0] * len(args)


# From the operands and settings, to the slope of the result in each operand.
STATED = {
    **dict.fromkeys(["abs", "relu", "hypot", "norm", "std"], _zero),  # the bottom of a valley
    **dict.fromkeys(["sign", "floor", "round", "floor_divide"], _zero),  # the edge of a step
    **dict.fromkeys(["maximum", "minimum"], lambda x, y: [0.5, 0.5]),
    **dict.fromkeys(["clamp_min", "clamp_max"], lambda x, bound: [1, 0]),
    "hardtanh": _zero,
    "leaky_relu": lambda x, slope: [slope],
    "nextafter": _zero,  # where it has arrived
    "amax": _shared(np.max),
    "amin": _shared(np.min),
    # Across a jump, the slope of the side that the value belongs to.
    "remainder": lambda x, y: [1, -x / y],
    "copysign": lambda x, y: [np.sign(x) * np.copysign(1, y), 0],
    "atan2": lambda y, x: [1 / np.where(x == 0, np.inf, x), 0],
    # At a probability of 0 or 1 the logarithm stops at -100, and its slope at 1e12.
    "probability_cross_entropy": lambda p, y, least: [
        np.where(p == 0, (1 - y) - y * 1e12, (1 - y) * 1e12 - y),
        np.where(p == 0, 100, -100),
    ],
    "astype": _zero,  # to integers, which have no gradient
}


def on_kinks(op, layout, rng, dtype):
    """Operands, an incoming gradient that is zero off the kinks, and the stated gradients."""
    count, params = len(layout.shapes), layout.params
    # A tie is one at any scale. A kink of a single number lies at a round one.
    size = 2.0 ** rng.choice([0, 0, -20, 20]) if op.family != "elementwise" or count > 1 else 1
    args = []
    for i, shape in enumerate(layout.shapes):
        low, *holes, high = domain_of(op, i)
        x = size * round_numbers(rng, shape, dtype)
        args.append(np.asarray(np.where(np.isin(x, holes), size, x).clip(low, high), dtype))
    out = op(*args, **params)
    g = np.asarray(rng.uniform(-2, 2, out.shape) * (distances(op, args, params) == 0), dtype)
    incoming = g
    if op.family == "reduction":
        incoming = g if params["keepdims"] else np.expand_dims(g, params["axis"])
    slopes = STATED[op.name](*args, **params)
    return args, g, [_summed_to(x, incoming * s) for x, s in zip(args, slopes, strict=True)]


def distances(op, args, params):
    """The op's ``kinks``, with one number for each element of the result."""
    found, shape = np.asarray(op.kinks(*args, **params), float), op(*args, **params).shape
    lacks_axes = op.family == "reduction" and found.ndim  # those that ``keepdims`` keeps
    return found.reshape(shape) if lacks_axes else np.broadcast_to(found, shape)


def _summed_to(x, gradient):
    gradient = gradient + np.zeros(x.shape)
    gradient = gradient.sum(tuple(range(gradient.ndim - x.ndim)))
    return gradient.sum(tuple(i for i, n in enumerate(x.shape) if n == 1), keepdims=True)
