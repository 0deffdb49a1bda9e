"""Random numbers as a pure function of a counter, so compiled code draws what eager code does."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tinygrad_mlp.ops.op import Array, declare


def _uniform(counter: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    # SplitMix64 (Steele, Lea and Flood, 2014), evaluated at all the positions at once.
    positions = np.arange(math.prod(shape), dtype=np.uint64).reshape(shape)
    bits = (positions + counter.astype(np.uint64)) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    digits = np.finfo(dtype).nmant + 1
    whole = ((bits ^ (bits >> 31)) >> (64 - digits)).astype(np.int32 if digits < 32 else np.int64)
    return whole.astype(dtype) * 2.0**-digits


# Draws from [0, 1): the next ``prod(shape)`` numbers of the stream, from ``counter`` on.
uniform = declare("uniform", "random", _uniform, promotion=None, composed=True)


def _by_rows(law: Callable[..., Array], draw: Array, *settings: Array) -> Array:
    def row(draw: Array, *settings: Array) -> Array:
        return law(np.random.default_rng(int(draw * 2**53)), *settings).astype(settings[-1].dtype)

    if not draw.ndim and settings[0].ndim == settings[-1].ndim == 1:  # as it is, but under vmap
        return row(draw, *settings)
    signature = f"(),{','.join(['(n)'] * len(settings))}->(n)"
    return np.vectorize(row, [settings[-1].dtype], signature=signature)(draw, *settings)


def _log_gamma(rng: np.random.Generator, a: Array) -> Array:
    """A draw for a + 1 cannot underflow. Times a uniform one to the power 1 / a, it is for a."""
    return np.log(rng.standard_gamma(a + 1)) - rng.standard_exponential(a.shape) / a


# Draws by NumPy's rejection samplers. A uniform ``draw`` of ours seeds each row.
poisson = declare(
    "poisson",
    "stacked",
    lambda draw, rate: _by_rows(np.random.Generator.poisson, draw, rate),
    signature="(),(n)->(n)",
    domain=((0.0, math.inf),),
    promotion=None,
)
binomial = declare(
    "binomial",
    "stacked",
    lambda draw, trials, p: _by_rows(
        np.random.Generator.binomial, draw, trials.astype(np.int64), p
    ),
    signature="(),(n),(n)->(n)",
    domain=((0.0, math.inf), (0.0, math.inf), (0.0, 1.0)),
    promotion=None,
)
log_gamma = declare(
    "log_gamma",
    "stacked",
    lambda draw, a: _by_rows(_log_gamma, draw, a),
    signature="(),(n)->(n)",
    domain=((0.0, math.inf),),
    promotion=None,
)
