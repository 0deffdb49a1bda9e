"""The activation functions as modules."""

from __future__ import annotations

from typing import Any

from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.nn import functional as F
from tinygrad_mlp.nn.layers.configured import Configured
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.nn.parameter import Parameter, filled


class _MaybeInPlace(Configured):
    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, input: Any) -> Tensor:
        """Apply the function."""
        return type(self)._function(input, self.inplace)

    def extra_repr(self) -> str:
        """Only a setting that is not the default."""
        return "inplace=True" if self.inplace else ""


class ReLU(_MaybeInPlace):
    """``max(x, 0)``."""

    _function = F.relu


class Sigmoid(Configured):
    """``1 / (1 + exp(-x))``."""

    _function = F.sigmoid


class Tanh(Configured):
    """The hyperbolic tangent."""

    _function = F.tanh


class LeakyReLU(Configured):
    """``x`` where it is positive, and ``negative_slope * x`` elsewhere."""

    _function = F.leaky_relu
    _shown = ("negative_slope", "inplace")

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = negative_slope
        self.inplace = inplace


class ELU(Configured):
    """``x`` where it is positive, and ``alpha * (exp(x) - 1)`` elsewhere."""

    _function = F.elu
    _shown = ("alpha", "inplace")

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = alpha
        self.inplace = inplace


class SELU(_MaybeInPlace):
    """The ELU scaled to keep mean 0 and variance 1."""

    _function = F.selu


class GELU(Configured):
    """``x`` times the normal distribution function of ``x``, or its "tanh" approximation."""

    _function = F.gelu
    _shown = ("approximate",)

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate


class SiLU(_MaybeInPlace):
    """``x * sigmoid(x)``, also called swish."""

    _function = F.silu


class Mish(_MaybeInPlace):
    """``x * tanh(softplus(x))``."""

    _function = F.mish


class Softplus(Configured):
    """``log(1 + exp(beta * x)) / beta``: a smooth ReLU."""

    _function = F.softplus
    _shown = ("beta", "threshold")

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta = beta
        self.threshold = threshold


class LogSigmoid(Configured):
    """``log(sigmoid(x))``, exact in both tails."""

    _function = F.logsigmoid


class Softmax(Configured):
    """Probabilities from logits, along ``dim``."""

    _function = F.softmax
    _shown = ("dim",)

    def __init__(self, dim: int | None = None) -> None:
        self.dim = dim


class LogSoftmax(Configured):
    """Log-probabilities from logits, along ``dim``."""

    _function = F.log_softmax
    _shown = ("dim",)

    def __init__(self, dim: int | None = None) -> None:
        self.dim = dim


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
