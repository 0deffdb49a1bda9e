"""The multilayer perceptron."""

from __future__ import annotations

import copy
import itertools
import math
import numbers
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from tinygrad_mlp.core.modes import current_scope, no_grad
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.nn import init as schemes
from tinygrad_mlp.nn.arguments import check_choice, check_fraction, floating
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.nn.modules import activation as activations
from tinygrad_mlp.nn.modules.batchnorm import BatchNorm1d
from tinygrad_mlp.nn.modules.container import Sequential
from tinygrad_mlp.nn.modules.dropout import Dropout
from tinygrad_mlp.nn.modules.linear import Identity, Lambda, Linear
from tinygrad_mlp.nn.modules.normalization import LayerNorm, RMSNorm

ACTIVATIONS: dict[str, Callable[[], Module]] = {
    "relu": activations.ReLU,
    "leaky_relu": activations.LeakyReLU,
    "prelu": activations.PReLU,
    "elu": activations.ELU,
    "selu": activations.SELU,
    "gelu": activations.GELU,
    "silu": activations.SiLU,
    "mish": activations.Mish,
    "softplus": activations.Softplus,
    "tanh": activations.Tanh,
    "sigmoid": activations.Sigmoid,
    "logistic": activations.Sigmoid,
    "softmax": partial(activations.Softmax, -1),
    "log_softmax": partial(activations.LogSoftmax, -1),
    "identity": Identity,
}
NORMS: dict[str, Callable[..., Module]] = {"batch": BatchNorm1d, "layer": LayerNorm, "rms": RMSNorm}
SCHEMES: dict[str, Callable[[Tensor], object]] = {
    "he": schemes.kaiming_normal_,
    "he_normal": schemes.kaiming_normal_,
    "he_uniform": schemes.kaiming_uniform_,
    "xavier": schemes.xavier_normal_,
    "xavier_normal": schemes.xavier_normal_,
    "xavier_uniform": schemes.xavier_uniform_,
    "lecun": partial(schemes.kaiming_normal_, nonlinearity="linear"),
    "orthogonal": schemes.orthogonal_,
    "zeros": schemes.zeros_,
}
_RECTIFIERS = ("relu", "leakyrelu", "prelu", "elu", "gelu", "silu", "mish", "softplus")


class LayerValues(NamedTuple):
    """One forward pass of an MLP, by layer number. Samples are rows."""

    #: The weighted input of each layer, from ``Z[1]``.
    Z: dict[int, Tensor]
    #: What each layer hands on. ``A[0]`` is the network's input.
    A: dict[int, Tensor]
    #: What the network returns: the last of ``A``.
    output: Tensor


class MLP(Sequential):
    """Fully connected layers: ``A[l] = activation(A[l-1] @ W[l].T + b[l])``.

    Args:
        sizes: The widths, from input to output. Two make linear or logistic regression.
        activation: For the hidden layers: a name, a function, or a module (each gets a copy).
        output_activation: The same for the last layer. None leaves logits or plain numbers.
        init: How the weights start: a scheme's name, the variance of normal draws, or a function
            that fills a weight or returns its values. The default is "he" before a rectifier,
            "lecun" before SELU and "xavier" elsewhere. Biases start at zero.
        dropout: The probability of dropping each hidden activation in training.
        norm: "batch", "layer", "rms", or a function from a width to a module. It comes between
            each hidden layer and its activation.
        bias: Whether the layers have biases.
        device: The CPU, or None.
        dtype: That of the parameters.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activation: Any = "relu",
        output_activation: Any = None,
        init: Any = None,
        *,
        dropout: float = 0.0,
        norm: Any = None,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.sizes = _checked_sizes(sizes)
        check_fraction("dropout", dropout)
        _activation(activation)  # a misspelling is an error even with no hidden layer
        if norm is not None and not callable(norm):
            check_choice("norm", norm, NORMS)
            norm = NORMS[norm]
        for number, (inputs, width) in enumerate(itertools.pairwise(self.sizes), 1):
            hidden = number < len(self.sizes) - 1
            layer = Linear(inputs, width, bias, device, dtype)
            after = _activation(activation if hidden else output_activation)
            _initialise(layer, _default_scheme(after) if init is None else init)
            normaliser = norm(width) if hidden and norm else None
            dropper = Dropout(dropout) if hidden and dropout else None
            self.extend(m for m in (layer, normaliser, after, dropper) if m is not None)
        self.to(dtype=dtype)

    @property
    def layers(self) -> list[Linear]:
        """The Linear layers, from input to output."""
        return [module for module in self if isinstance(module, Linear)]

    def inspect(self, input: Any) -> LayerValues:
        """A forward pass that returns every layer's Z and A, named for pictures.

        After a backward pass from ``.output``, each has its ``.grad``.
        """
        x = floating(input, self.layers[0].weight)
        Z: dict[int, Tensor] = {}
        A = {0: x.clone()}  # the caller's tensor keeps its own name
        if not A[0].requires_grad:
            A[0].requires_grad = True
        token = current_scope.set((self, current_scope.get()))
        try:
            x = A[0]
            for module in self:
                x = module(x.clone() if getattr(module, "inplace", False) else x)
                if isinstance(module, Linear):
                    Z[len(Z) + 1] = x
                A[len(Z)] = x
        finally:
            current_scope.reset(token)
        for letter, values in ("A", A), ("Z", Z):
            for number, value in values.items():
                value.name = f"{letter}[{number}]"
                if value.requires_grad:
                    value.retain_grad()
        return LayerValues(Z, A, x)


def _checked_sizes(sizes: Any) -> tuple[int, ...]:
    widths = () if isinstance(sizes, numbers.Number) else tuple(sizes)
    if len(widths) < 2 or not all(isinstance(n, numbers.Integral) and int(n) > 0 for n in widths):
        raise ValueError(
            "MLP needs a list of two or more positive whole sizes, from input to output, as in "
            f"MLP([784, 128, 10]), not {sizes!r}."
        )
    return tuple(map(int, widths))


def _activation(choice: Any) -> Module | None:
    if choice is None:
        return None
    if isinstance(choice, Module):
        return copy.deepcopy(choice)
    if callable(choice):
        return choice() if isinstance(choice, type) else Lambda(choice)
    name = choice.lower() if isinstance(choice, str) else choice
    check_choice("activation", name, ACTIVATIONS)
    return ACTIVATIONS[name]()


def _default_scheme(activation: Module | None) -> str:
    name = activation.extra_repr() if isinstance(activation, Lambda) else type(activation).__name__
    name = name.lower().replace("_", "")
    return "he" if name in _RECTIFIERS else "lecun" if name == "selu" else "xavier"


@no_grad()
def _initialise(layer: Linear, scheme: Any) -> None:
    if callable(scheme):
        values = scheme(layer.weight)
        if values is not None and values is not layer.weight:
            values = as_tensor(values, layer.weight.dtype)
            if values.shape != layer.weight.shape:
                raise ValueError(
                    f"init returned shape {values.shape} for a weight of {layer.weight.shape}."
                )
            layer.weight[...] = values
    elif isinstance(scheme, numbers.Real):
        if not 0 <= float(scheme) < math.inf:
            raise ValueError(f"A number for init is a variance, so it cannot be {scheme}.")
        schemes.normal_(layer.weight, std=math.sqrt(scheme))
    else:
        name = str(scheme).lower().replace("kaiming", "he").replace("glorot", "xavier")
        check_choice("init scheme", name, SCHEMES)
        SCHEMES[name](layer.weight)
    if layer.bias is not None:
        schemes.zeros_(layer.bias)
