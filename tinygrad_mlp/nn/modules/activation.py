"""The activation functions as modules."""

from __future__ import annotations

from typing import Any

from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.nn import functional as F
from tinygrad_mlp.nn.init import constant_
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.nn.modules.attention import MultiheadAttention
from tinygrad_mlp.nn.modules.configured import Configured
from tinygrad_mlp.nn.parameter import Parameter, filled

__all__ = [
    "CELU",
    "ELU",
    "GELU",
    "GLU",
    "SELU",
    "Hardshrink",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "LeakyReLU",
    "LogSigmoid",
    "LogSoftmax",
    "Mish",
    "MultiheadAttention",
    "PReLU",
    "RReLU",
    "ReLU",
    "ReLU6",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softmax2d",
    "Softmin",
    "Softplus",
    "Softshrink",
    "Softsign",
    "Tanh",
    "Tanhshrink",
    "Threshold",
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


class ReLU6(_MaybeInPlace, function=F.relu6):
    """``min(max(x, 0), 6)``."""


class Hardsigmoid(_MaybeInPlace, function=F.hardsigmoid):
    """A line from 0 at -3 to 1 at 3, and flat beyond."""


class Hardswish(_MaybeInPlace, function=F.hardswish):
    """``x * hardsigmoid(x)``."""


class Hardtanh(Configured, function=F.hardtanh):
    """``x`` limited to a range."""

    min_val: float = -1.0
    max_val: float = 1.0
    inplace: bool = False


class CELU(Configured, function=F.celu):
    """``alpha * elu(x / alpha)``."""

    alpha: float = 1.0
    inplace: bool = False


class Threshold(Configured, function=F.threshold):
    """``x`` where it is above ``threshold``, and ``value`` elsewhere."""

    threshold: float
    value: float
    inplace: bool = False


class Hardshrink(Configured, function=F.hardshrink):
    """0 within ``lambd`` of zero, and ``x`` elsewhere."""

    lambd: float = 0.5


class Softshrink(Configured, function=F.softshrink):
    """``x`` moved towards zero by ``lambd``, and no further."""

    lambd: float = 0.5


class Tanhshrink(Configured, function=F.tanhshrink):
    """``x - tanh(x)``."""


class Softsign(Configured, function=F.softsign):
    """``x / (1 + |x|)``."""


class GLU(Configured, function=F.glu):
    """The first half of ``dim``, times the sigmoid of the second."""

    dim: int = -1


class Softmin(Configured, function=F.softmin):
    """``softmax(-x)``, along ``dim``."""

    dim: int | None = None


class Softmax2d(Configured):
    """Probabilities over the channels of each pixel."""

    def forward(self, input: Any) -> Tensor:
        """Apply the function."""
        return F.softmax(input, -3)


class RReLU(Configured):
    """A leaky ReLU with random slopes from ``lower`` to ``upper``; in eval mode, their mean."""

    lower: float = 1 / 8
    upper: float = 1 / 3
    inplace: bool = False

    def forward(self, input: Any) -> Tensor:
        """Apply the function."""
        return F.rrelu(input, self.lower, self.upper, self.training, self.inplace)


class PReLU(Module):
    """A leaky ReLU that learns its slope: one in all, or one for each channel."""

    _shown = ("num_parameters",)
    init = 0.25

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, device: Any = None, dtype: Any = None
    ) -> None:
        self.num_parameters, self.init = num_parameters, init
        self.weight = Parameter(filled((num_parameters,), init, device, dtype))

    def reset_parameters(self) -> None:
        """Go back to the first slope."""
        constant_(self.weight, self.init)

    def forward(self, input: Any) -> Tensor:
        """Apply the function."""
        return F.prelu(input, self.weight)
