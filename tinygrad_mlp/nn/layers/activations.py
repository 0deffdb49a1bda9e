"""The activation functions as modules."""

from __future__ import annotations

from typing import Any

from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.nn import functional as F
from tinygrad_mlp.nn.layers.configured import Configured
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.nn.parameter import Parameter, filled

__all__ = [
    "ELU",
    "GELU",
    "SELU",
    "LeakyReLU",
    "LogSigmoid",
    "LogSoftmax",
    "Mish",
    "PReLU",
    "ReLU",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "Tanh",
]


class _MaybeInPlace(Configured):
    inplace: bool = False

    def forward(self, input: Any) -> Tensor:
        """Apply the function."""
        return type(self)._function(input, self.inplace)

    def extra_repr(self) -> str:
        """Only a setting that is not the default."""
        return "inplace=True" if self.inplace else ""


class ReLU(_MaybeInPlace, function=F.relu):
    """``max(x, 0)``."""


class Sigmoid(Configured, function=F.sigmoid):
    """``1 / (1 + exp(-x))``."""


class Tanh(Configured, function=F.tanh):
    """The hyperbolic tangent."""


class LeakyReLU(Configured, function=F.leaky_relu):
    """``x`` where it is positive, and ``negative_slope * x`` elsewhere."""

    negative_slope: float = 0.01
    inplace: bool = False


class ELU(Configured, function=F.elu):
    """``x`` where it is positive, and ``alpha * (exp(x) - 1)`` elsewhere."""

    alpha: float = 1.0
    inplace: bool = False


class SELU(_MaybeInPlace, function=F.selu):
    """The ELU scaled to keep mean 0 and variance 1."""


class GELU(Configured, function=F.gelu):
    """``x`` times the normal distribution function of ``x``, or its "tanh" approximation."""

    approximate: str = "none"


class SiLU(_MaybeInPlace, function=F.silu):
    """``x * sigmoid(x)``, also called swish."""


class Mish(_MaybeInPlace, function=F.mish):
    """``x * tanh(softplus(x))``."""


class Softplus(Configured, function=F.softplus):
    """``log(1 + exp(beta * x)) / beta``: a smooth ReLU."""

    beta: float = 1.0
    threshold: float = 20.0


class LogSigmoid(Configured, function=F.logsigmoid):
    """``log(sigmoid(x))``, exact in both tails."""


class Softmax(Configured, function=F.softmax):
    """Probabilities from logits, along ``dim``."""

    dim: int | None = None


class LogSoftmax(Configured, function=F.log_softmax):
    """Log-probabilities from logits, along ``dim``."""

    dim: int | None = None


class PReLU(Module):
    """A leaky ReLU that learns its slope: one in all, or one for each channel."""

    _shown = ("num_parameters",)

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, device: Any = None, dtype: Any = None
    ) -> None:
        self.num_parameters = num_parameters
        self.weight = Parameter(filled((num_parameters,), init, device, dtype))

    def forward(self, input: Any) -> Tensor:
        """Apply the function."""
        return F.prelu(input, self.weight)
