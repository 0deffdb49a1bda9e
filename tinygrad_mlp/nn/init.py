"""Ways to choose a layer's first weights. Each fills its tensor in place, and returns it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.modes import no_grad
from tinygrad_mlp.core.mutation import assign
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.core.tensor import constant as _constant
from tinygrad_mlp.functions.generator import Generator, default_generator
from tinygrad_mlp.functions.sampling import randn
from tinygrad_mlp.nn.arguments import check_choice
from tinygrad_mlp.support.locks import load

__all__ = [
    "calculate_gain",
    "constant_",
    "dirac_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "sparse_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_GAINS = {
    **dict.fromkeys(("linear", "conv1d", "conv2d", "conv3d", "sigmoid"), 1.0),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"), 1.0),
    "tanh": 5 / 3,
    "relu": math.sqrt(2),
    "selu": 3 / 4,
}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on the weights that makes up for what an activation does to the variance."""
    check_choice("nonlinearity", nonlinearity, [*_GAINS, "leaky_relu"])
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    return _GAINS[nonlinearity]


def fans(tensor: Tensor) -> tuple[int, int]:
    """How many inputs feed each output of a weight, and how many outputs each input feeds."""
    if tensor.ndim < 2:
        raise ShapeError(
            f"This scheme needs a weight with two axes or more, not shape {tensor.shape}. "
            "For a bias, use zeros_."
        )
    window = math.prod(tensor.shape[2:])
    return max(tensor.shape[1] * window, 1), max(tensor.shape[0] * window, 1)


def _calculate_correct_fan(tensor: Tensor, mode: str) -> int:
    check_choice("mode", mode.lower(), ("fan_in", "fan_out"))
    return fans(tensor)[mode.lower() == "fan_out"]


def _fill(tensor: Tensor, values: Any) -> Tensor:
    with no_grad():
        return assign(tensor, as_tensor(values, tensor.dtype), "Initialising")


def _uniform(shape: tuple[int, ...], generator: Generator | None) -> Tensor:
    # Always float64, so that one seed gives the same network in every dtype.
    return (generator or default_generator).uniform(shape, np.dtype(np.float64))


def _normal(shape: tuple[int, ...], generator: Generator | None) -> Tensor:
    return randn(shape, generator=generator, dtype=np.float64)


def constant_(tensor: Tensor, val: float) -> Tensor:
    """The same value everywhere."""
    return _fill(tensor, _constant(np.full(tensor.shape, val, tensor.dtype)))


def zeros_(tensor: Tensor) -> Tensor:
    """Zeros. Right for a bias; as weights they leave all of a layer's neurons alike."""
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """Ones."""
    return constant_(tensor, 1)


def eye_(tensor: Tensor) -> Tensor:
    """The identity matrix, so that a Linear layer passes its input on."""
    if tensor.ndim != 2:
        raise ShapeError(f"eye_ needs a matrix, not shape {tensor.shape}.")
    return _fill(tensor, _constant(np.eye(tensor.shape[0], tensor.shape[1])))


def uniform_(
    tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Uniform draws from ``a`` to ``b``."""
    if not a <= b:
        raise ValueError(f"uniform_ needs a <= b, not a={a} and b={b}.")
    return _fill(tensor, _uniform(tensor.shape, generator) * (b - a) + a)


def normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Normal draws."""
    if not std >= 0:
        raise ValueError(f"normal_ needs std >= 0, not {std}.")
    return _fill(tensor, _normal(tensor.shape, generator) * std + mean)


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Normal draws that lie between the values ``a`` and ``b``."""
    if not (a < b and std > 0):
        raise ValueError(f"trunc_normal_ needs a < b and std > 0, not a={a}, b={b}, std={std}.")
    side = -1 if a > mean else 1  # only the lower tail of the distribution function is precise
    low, high = (math.erfc(side * (mean - x) / std / math.sqrt(2)) / 2 for x in (a, b))
    shares = low + (high - low) * _uniform(tensor.shape, generator).numpy()
    quantile = np.vectorize(load("statistics").NormalDist().inv_cdf, otypes=[float])
    draws = mean + side * std * quantile(np.clip(shares, 1e-300, 1 - 2**-53))
    return _fill(tensor, np.clip(draws, a, b))


def xavier_uniform_(
    tensor: Tensor, gain: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Uniform, with variance ``2 gain² / (fan_in + fan_out)`` (Glorot and Bengio, 2010)."""
    bound = gain * math.sqrt(6 / sum(fans(tensor)))
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Normal, with variance ``2 gain² / (fan_in + fan_out)`` (Glorot and Bengio, 2010)."""
    return normal_(tensor, 0.0, gain * math.sqrt(2 / sum(fans(tensor))), generator)


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    return calculate_gain(nonlinearity, a) / math.sqrt(_calculate_correct_fan(tensor, mode))


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Uniform, with variance ``gain² / fan`` (He et al., 2015). ``a`` is the leak's slope."""
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Normal, with variance ``gain² / fan`` (He et al., 2015). ``a`` is the leak's slope."""
    return normal_(tensor, 0.0, _kaiming_std(tensor, a, mode, nonlinearity), generator)


def orthogonal_(tensor: Tensor, gain: float = 1, generator: Generator | None = None) -> Tensor:
    """Orthonormal rows, or columns if there are fewer of those (Saxe et al., 2014)."""
    fans(tensor)
    rows, columns = tensor.shape[0], math.prod(tensor.shape[1:])
    q, r = np.linalg.qr(_normal((max(rows, columns), min(rows, columns)), generator).numpy())
    q = q * np.sign(np.diag(r))  # QR's own choice of signs would bias the draw
    return _fill(tensor, gain * (q if rows >= columns else q.T).reshape(tensor.shape))


def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """The filters that make a convolution pass on as many of its channels as it can."""
    if tensor.ndim not in (3, 4, 5) or len(tensor) % groups:
        raise ShapeError(
            f"dirac_ needs a convolution's weight in {groups} group(s): {tensor.shape}."
        )
    values = np.zeros(tensor.shape)
    centre: Any = (..., *[n // 2 for n in tensor.shape[2:]])
    values[centre] = np.tile(np.eye(len(tensor) // groups, tensor.shape[1]), (groups, 1))
    return _fill(tensor, _constant(values))


def sparse_(
    tensor: Tensor, sparsity: float, std: float = 0.01, generator: Generator | None = None
) -> Tensor:
    """Normal draws, with a share ``sparsity`` of each column set to zero (Martens, 2010)."""
    if tensor.ndim != 2:
        raise ShapeError(f"sparse_ needs a matrix, not shape {tensor.shape}.")
    kept = _uniform(tensor.shape, generator).argsort(0) >= math.ceil(sparsity * len(tensor))
    return _fill(tensor, _normal(tensor.shape, generator) * std * kept)


# Names that older programs use.
_calculate_fan_in_and_fan_out = fans
constant, dirac, eye, normal, orthogonal = constant_, dirac_, eye_, normal_, orthogonal_
kaiming_normal, kaiming_uniform, sparse = kaiming_normal_, kaiming_uniform_, sparse_
uniform, xavier_normal, xavier_uniform = uniform_, xavier_normal_, xavier_uniform_
