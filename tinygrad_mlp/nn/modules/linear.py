"""The dense layers, and two that hold no weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.nn import functional as F
from tinygrad_mlp.nn import init
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.nn.parameter import Parameter, filled

__all__ = ["Bilinear", "Identity", "Lambda", "Linear"]


class Weighted(Module):
    """A layer with a weight that starts uniform, and perhaps a bias for each output."""

    def __init__(
        self, shape: tuple[int, ...], outputs: int, bias: bool, device: Any, dtype: Any
    ) -> None:
        self.weight = Parameter(filled(shape, 0, device, dtype))
        self.bias: Any = Parameter(filled((outputs,), 0, device, dtype)) if bias else None
        Weighted.reset_parameters(self)

    def _fan_in(self) -> int:
        return init.fans(self.weight)[0]

    def reset_parameters(self) -> None:
        """Draw the weight and the bias uniformly from ``±1 / sqrt(fan_in)``."""
        bound = 1 / math.sqrt(self._fan_in())
        init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            init.uniform_(self.bias, -bound, bound)

    def extra_repr(self) -> str:
        """The settings, and whether there is a bias."""
        return f"{super().extra_repr()}, bias={self.bias is not None}"


class Linear(Weighted):
    """A layer of neurons before their activation: ``x @ weight.T + bias``."""

    _shown = ("in_features", "out_features")

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__((out_features, in_features), out_features, bias, device, dtype)
        self.in_features, self.out_features = int(in_features), int(out_features)

    def forward(self, input: Any) -> Tensor:
        """Map the last axis from ``in_features`` to ``out_features``."""
        return F.linear(input, self.weight, self.bias)


NonDynamicallyQuantizableLinear = Linear  # PyTorch's class for the last layer of attention


class Bilinear(Weighted):
    """``x1 @ weight[k] @ x2 + bias[k]`` for each output ``k``."""

    _shown = ("in1_features", "in2_features", "out_features")

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        self.in1_features, self.in2_features = in1_features, in2_features
        self.out_features = out_features
        super().__init__(
            (out_features, in1_features, in2_features), out_features, bias, device, dtype
        )

    def _fan_in(self) -> int:
        return max(self.in1_features, 1)

    def forward(self, input1: Any, input2: Any) -> Tensor:
        """Combine the last axes of the two inputs."""
        return F.bilinear(input1, input2, self.weight, self.bias)


class Identity(Module):
    """Pass the input on. It takes any arguments, so that it can stand in for another layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, input: Any) -> Any:
        """The input itself."""
        return input


class Lambda(Module):
    """A function of one tensor as a module, for use in ``Sequential``."""

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        self.function = function

    def forward(self, input: Any) -> Any:
        """Apply the function."""
        return self.function(as_tensor(input))

    def extra_repr(self) -> str:
        """The name of the function."""
        return getattr(self.function, "__name__", type(self.function).__name__)
