"""The ufuncs of ``scipy.special`` on Tensors. They are known by name, so SciPy is not imported."""

from __future__ import annotations

import functools
import importlib
import math
from typing import Any

import numpy as np

from tinygrad_mlp import functions as tg
from tinygrad_mlp.core.record import apply
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.functions import special
from tinygrad_mlp.functions.arguments import floating, operand
from tinygrad_mlp.functions.registry import Function
from tinygrad_mlp.interop.table import Unsupported
from tinygrad_mlp.ops import elementwise
from tinygrad_mlp.ops.op import Op


def _relative_entropy(x: Any, y: Any) -> Tensor:
    x, y = tg.broadcast_tensors(x, y)
    inside = tg.where((x == 0) & (y >= 0), 0.0, x * (x / abs(y)).log())
    return inside.masked_fill(tg.minimum(x, y) < 0, math.inf)


def _huber(delta: Any, r: Any) -> Tensor:
    size, delta = abs(floating(r)), operand(delta)
    loss = tg.where(size <= delta, size * size / 2, delta * (size - delta / 2))
    return tg.where(tg.lt(delta, 0), math.inf, loss)


_COMPOSED: dict[str, Function] = {
    "expit": tg.sigmoid,
    "log_expit": lambda x: -apply(elementwise.softplus, -x),
    "logit": tg.logit,
    "erf": tg.erf,
    "erfc": tg.erfc,
    "erfcx": special.erfcx,
    "erfinv": tg.erfinv,
    "erfcinv": lambda x: special.ndtri(x / 2) * -math.sqrt(0.5),
    "ndtr": special.ndtr,
    "ndtri": special.ndtri,
    "log_ndtr": special.log_ndtr,
    "gammaln": tg.lgamma,
    "psi": tg.digamma,
    "gammainc": tg.igamma,
    "gammaincc": tg.igammac,
    "xlogy": tg.xlogy,
    "xlog1py": special.xlog1py,
    "entr": special.entr,
    "rel_entr": _relative_entropy,
    "kl_div": lambda x, y: _relative_entropy(x, y) - x + y,
    "huber": _huber,
    "expm1": tg.expm1,
    "log1p": tg.log1p,
    "exp2": tg.exp2,
    "exp10": lambda x: 10.0**x,
    "cbrt": np.cbrt,
}

# SciPy computes these itself. For each operand: the slope, from ``scipy.special``, the result and
# the operands, or None if there is no formula for it.
_SLOPES: dict[str, tuple[Function | None, ...]] = {
    "gamma": (lambda s, out, x: out * s.psi(x),),
    "rgamma": (lambda s, out, x: -out * s.psi(x),),
    "gammasgn": (lambda s, out, x: 0,),
    "loggamma": (lambda s, out, x: s.psi(x),),
    "beta": (
        lambda s, out, a, b: out * (s.psi(a) - s.psi(a + b)),
        lambda s, out, a, b: out * (s.psi(b) - s.psi(a + b)),
    ),
    "betaln": (
        lambda s, out, a, b: s.psi(a) - s.psi(a + b),
        lambda s, out, a, b: s.psi(b) - s.psi(a + b),
    ),
    "betainc": (
        None,
        None,
        lambda s, out, a, b, x: np.exp(s.xlogy(a - 1, x) + s.xlog1py(b - 1, -x) - s.betaln(a, b)),
    ),
    "j0": (lambda s, out, x: -s.j1(x),),
    "y0": (lambda s, out, x: -s.y1(x),),
    "i0": (lambda s, out, x: s.i1(x),),
    "k0": (lambda s, out, x: -s.k1(x),),
    "j1": (lambda s, out, x: (s.j0(x) - s.jv(2, x)) / 2,),
    "y1": (lambda s, out, x: (s.y0(x) - s.yv(2, x)) / 2,),
    "i1": (lambda s, out, x: (s.i0(x) + s.iv(2, x)) / 2,),
    "k1": (lambda s, out, x: -(s.k0(x) + s.kv(2, x)) / 2,),
    "jv": (None, lambda s, out, v, x: (s.jv(v - 1, x) - s.jv(v + 1, x)) / 2),
    "yv": (None, lambda s, out, v, x: (s.yv(v - 1, x) - s.yv(v + 1, x)) / 2),
    "yn": (None, lambda s, out, v, x: (s.yv(v - 1, x) - s.yv(v + 1, x)) / 2),
    "iv": (None, lambda s, out, v, x: (s.iv(v - 1, x) + s.iv(v + 1, x)) / 2),
    "kv": (None, lambda s, out, v, x: -(s.kv(v - 1, x) + s.kv(v + 1, x)) / 2),
    "ive": (None, lambda s, out, v, x: (s.ive(v - 1, x) + s.ive(v + 1, x)) / 2 - np.sign(x) * out),
}


@functools.lru_cache(maxsize=256)
def scipy_ufunc(ufunc: np.ufunc) -> Function | None:
    """What a ufunc of SciPy's means on Tensors, if we know it."""
    name = ufunc.__name__
    if name not in _SLOPES:
        return _COMPOSED.get(name)
    scipy_special = importlib.import_module("scipy.special")

    def rule(position: int, g: Any, out: Any, *args: Any) -> Any:
        if (slope := _SLOPES[name][position]) is None:
            raise Unsupported(f"The derivative of scipy.special.{name} in argument {position}")
        return g * slope(scipy_special, out, *args)

    rules = [functools.partial(rule, i) for i in range(ufunc.nin)]
    return functools.partial(apply, Op(name, "elementwise", ufunc, rules, steep=True))
