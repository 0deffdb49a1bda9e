"""NumPy's numerical routines: convolution, derivatives, interpolation, polynomials, statistics."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tinygrad_mlp import functions as tg
from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.tensor import Tensor, as_tensor, constant
from tinygrad_mlp.functions.arguments import axes_in_order, floating
from tinygrad_mlp.functions.registry import Function
from tinygrad_mlp.functions.shape import flipped
from tinygrad_mlp.interop.table import enter, means, on_values


def _vectors(name: str, *arrays: Any) -> list[Tensor]:
    xs = [tg.atleast_1d(x) for x in arrays]
    if any(x.ndim > 1 or not len(x) for x in xs):
        raise ShapeError(f"np.{name} needs vectors that are not empty: {[x.shape for x in xs]}.")
    return xs


@means(np.correlate)
def _correlate(a: Any, v: Any, mode: str = "valid") -> Tensor:
    a, v = _vectors("correlate", a, v)
    if len(v) > len(a):
        return _correlate(v, a, mode).flip(0)
    borders = {"valid": (0, 0), "same": (len(v) // 2, (len(v) - 1) // 2), "full": (len(v) - 1,) * 2}
    if mode not in borders:
        raise ValueError(f"mode must be one of {list(borders)}, not {mode!r}.")
    return tg.pad(a, borders[mode]).unfold(0, len(v), 1) @ v


@means(np.convolve)
def _convolve(a: Any, v: Any, mode: str = "full") -> Tensor:
    longer, shorter = sorted(_vectors("convolve", a, v), key=len, reverse=True)
    return _correlate(longer, flipped(shorter, 0), mode)


@means(np.gradient)
def _gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: Any = 1) -> Any:
    x = floating(f)
    axes = range(x.ndim) if axis is None else axes_in_order(axis, x.ndim)
    spacings = varargs or (1.0,)
    if len(spacings) == 1 and np.ndim(spacings[0]) == 0:
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError(f"np.gradient needs one spacing, or one for each of {len(axes)} axes.")
    slopes = [_slope(x, *pair, edge_order) for pair in zip(axes, spacings, strict=True)]
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


def _slope(x: Tensor, axis: int, spacing: Any, edge_order: Any) -> Tensor:
    """The finite differences along one axis, for a step or for the points' coordinates."""
    size = x.shape[axis]
    if size <= edge_order or edge_order not in (1, 2):
        raise ValueError("np.gradient needs an edge_order of 1 or 2, and more elements than that.")
    y = x.movedim(axis, -1)
    steps = x.new_ones(size - 1) * spacing if np.ndim(spacing) == 0 else floating(spacing).diff()
    if steps.shape != (size - 1,):
        raise ShapeError(f"np.gradient needs a coordinate for each of the {size} elements.")
    secants = y.diff() / steps
    bends = secants.diff() / (steps[:-1] + steps[1:])  # of the parabola through three points
    first, last = secants[..., :1], secants[..., -1:]
    if edge_order == 2:
        first, last = first - bends[..., :1] * steps[0], last + bends[..., -1:] * steps[-1]
    return tg.cat([first, secants[..., :-1] + bends * steps[:-1], last], -1).movedim(-1, axis)


@means(np.interp)
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Tensor:
    x, (xp, fp) = floating(x), map(floating, _vectors("interp", xp, fp))
    if len(xp) != len(fp):
        raise ShapeError(f"np.interp needs as many values as points, not {len(fp)} for {len(xp)}.")
    after = tg.searchsorted(xp, x, right=True)
    low, high = (after - 1).clamp_min(0), after.clamp_max(len(xp) - 1)
    inside = fp[low] + (fp[high] - fp[low]) / (xp[high] - xp[low]) * (x - xp[low])
    result = tg.where(x < xp[0], fp[0] if left is None else left, inside)
    result = tg.where(x == xp[-1], fp[-1], result)
    return tg.where(x > xp[-1], fp[-1] if right is None else right, result)


@means(np.unwrap)
def _unwrap(p: Tensor, discont: Any = None, axis: int = -1, *, period: Any = math.tau) -> Tensor:
    values = on_values(np.asarray)(p)
    return p + constant(np.unwrap(values, discont, axis, period=period) - values)


@means(np.polyval)
def _polyval(p: Any, x: Any) -> Tensor:
    x = as_tensor(x)
    result = tg.zeros_like(x)
    for coefficient in as_tensor(p):
        result = result * x + coefficient
    return result


@means(np.polyfit)
def _polyfit(x: Any, y: Any, deg: int, rcond: Any = None, *, w: Any = None) -> Tensor:
    powers, y = tg.vander(floating(x), deg + 1), floating(y)
    if w is not None:
        powers, y = powers * as_tensor(w)[:, None], (y.T * w).T
    scales = powers.detach().norm(2, 0)  # as in NumPy, for the sake of the condition number
    rcond = len(y) * np.finfo(powers.dtype).eps if rcond is None else rcond
    return as_tensor((np.linalg.lstsq(powers / scales, y, rcond)[0].T / scales).T)


@means(np.polyder)
def _polyder(p: Any, m: int = 1) -> Tensor:
    p = as_tensor(p)
    for _ in range(m):
        p = p[:-1] * tg.arange(len(p) - 1, 0, -1)
    return p


@means(np.polyadd)
def _polyadd(a1: Any, a2: Any) -> Tensor:
    longer, shorter = sorted(_vectors("polyadd", a1, a2), key=len, reverse=True)
    return longer + tg.pad(shorter, (len(longer) - len(shorter), 0))


def _variables(m: Any, y: Any, rowvar: bool) -> Tensor:
    """A row for each variable of ``m`` and of ``y``."""
    tables = [as_tensor(x) for x in (m, y) if x is not None]
    return tg.vstack([x if rowvar else x.T for x in tables])


@means(np.cov)
def _cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
) -> Tensor:
    correction = int(not bias) if ddof is None else ddof
    rows = _variables(m, y, rowvar)
    return tg.cov(rows, correction=correction, fweights=fweights, aweights=aweights)


def _nan_as(value: float, function: Function) -> Function:
    """``function`` of an array whose NaNs count as ``value``."""
    return lambda a, *args, **kwargs: function(a.masked_fill(a.isnan(), value), *args, **kwargs)


def _nan_extreme(function: Function, never: float) -> Function:
    def extreme(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
        found = function(floating(a).masked_fill(a.isnan(), never), axis, keepdims)
        return found.masked_fill(a.isnan().all(axis, keepdims), math.nan).astype(a.dtype)

    return extreme


@means(np.nanvar)
def _nanvar(a: Tensor, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
    deviations = (a - a.nanmean(axis, True)).masked_fill(a.isnan(), 0)
    freedom = (~a.isnan()).sum(axis, keepdims) - ddof
    return (deviations.square().sum(axis, keepdims) / freedom).masked_fill(freedom <= 0, math.nan)


@means(np.linspace)
def _linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    *,
    axis: int = 0,
) -> Any:
    span = tg.sub(stop, start) * 1.0
    shares, step = np.linspace(0, 1, num, endpoint, retstep=True, dtype=span.dtype)
    points = tg.lerp(
        as_tensor(start, span.dtype), stop, constant(shares).reshape(num, *[1] * span.ndim)
    )
    return (points.movedim(0, axis), span * step) if retstep else points.movedim(0, axis)


@means(np.geomspace)
def _geomspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True) -> Tensor:
    ratio = tg.div(stop, start)
    return ratio ** _linspace(tg.zeros_like(ratio), 1.0, num, endpoint) * start


enter(
    {
        "logspace": lambda start, stop, num=50, endpoint=True, base=10.0: (
            base ** _linspace(start, stop, num, endpoint)
        ),
        "trapezoid": lambda y, x=None, dx=1.0, axis=-1: tg.trapezoid(
            y, x, dx=dx if x is None else None, dim=axis
        ),
        "ediff1d": lambda ary: tg.flatten(ary).diff(),
        "sinc": tg.sinc,
        "vander": lambda x, N=None, increasing=False: tg.vander(x, N, increasing),
        "polysub": lambda a1, a2: _polyadd(a1, -as_tensor(a2)),
        "corrcoef": lambda x, y=None, rowvar=True: tg.corrcoef(_variables(x, y, rowvar)),
        "nanmax": _nan_extreme(tg.amax, -math.inf),
        "nanmin": _nan_extreme(tg.amin, math.inf),
        "nanprod": _nan_as(1, np.prod),
        "nancumsum": _nan_as(0, np.cumsum),
        "nancumprod": _nan_as(1, np.cumprod),
        "nanstd": lambda a, axis=None, *, ddof=0, keepdims=False: _nanvar(
            a, axis, ddof=ddof, keepdims=keepdims
        ).sqrt(),
    }
)
