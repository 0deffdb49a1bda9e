"""Recurrent layers and their cells. The layers loop only through ``scan``."""

from __future__ import annotations

import itertools
import math
from typing import Any, TypeAlias

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.functions.joining import cat, stack
from tinygrad_mlp.nn import functional as F
from tinygrad_mlp.nn import init
from tinygrad_mlp.nn.arguments import (
    check_choice,
    check_fraction,
    floating,
)
from tinygrad_mlp.nn.functional.layers import linear
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.nn.parameter import Parameter, filled
from tinygrad_mlp.nn.utils.rnn import PackedSequence, packed_like, padded_steps
from tinygrad_mlp.ops.elementwise import relu, sigmoid, tanh
from tinygrad_mlp.ops.logic import where
from tinygrad_mlp.support.locks import load

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNBase", "RNNCell", "RNNCellBase"]


State: TypeAlias = tuple[Tensor, ...]
"""``(h,)``, or ``(h, c)`` in an LSTM."""


# A step is traced once for all calls, so it uses no name that a user might patch.


def _lstm_step(from_input: Tensor, from_state: Tensor, state: State) -> State:
    keep_new, keep_old, new, show = (from_input + from_state).chunk(4, 1)
    c = sigmoid(keep_old) * state[1] + sigmoid(keep_new) * tanh(new)
    return sigmoid(show) * tanh(c), c


def _gru_step(from_input: Tensor, from_state: Tensor, state: State) -> State:
    n = state[0].shape[1]
    reset, update = sigmoid(from_input[:, : 2 * n] + from_state[:, : 2 * n]).chunk(2, 1)
    new = tanh(from_input[:, 2 * n :] + reset * from_state[:, 2 * n :])
    return (new + update * (state[0] - new),)


def _step(mode: str, from_input: Tensor, state: State, weight: Tensor, bias: Any) -> State:
    """The next state, given the input's share of the gates, and the state's weight and bias."""
    from_state = linear(state[0], weight, bias)
    if mode in ("LSTM", "GRU"):
        return (_lstm_step if mode == "LSTM" else _gru_step)(from_input, from_state, state)
    total = from_input + from_state
    return (tanh(total) if mode == "RNN_TANH" else relu(total),)


def _layer_step(mode: str, old: State, row: Any, weights: Any) -> tuple[State, Tensor]:
    (from_input, is_running), (weight, bias, projection) = row, weights
    new = _step(mode, from_input, old, weight, bias)
    if projection is not None:
        new = linear(new[0], projection), new[1]
    if is_running is not None:
        new = tuple(where(is_running, a, b) for a, b in zip(new, old, strict=True))
    return new, new[0]


@composite
def recurrent_cell(x: Tensor, mode: str, state: State, weights: tuple[Any, ...]) -> State:
    """One step, given the two weights and then the two biases."""
    return _step(mode, linear(x, weights[0], weights[2]), state, weights[1], weights[3])


@composite
def recurrent_layers(
    x: Tensor, mode: str, running: Any, state: State, weights: Any, directions: int, dropout: float
) -> tuple[Tensor, ...]:
    """The outputs, and then the parts of the last states. Each layer has a row of ``state``."""
    last_states = []
    for start in range(0, len(weights), directions):
        x = F.dropout(x, dropout) if start and dropout else x
        outputs = []
        for i in range(start, start + directions):
            first = tuple(part[i] for part in state)
            last, output = _along(mode, x, running, first, weights[i], reverse=i > start)
            last_states.append(last)
            outputs.append(output)
        x = cat(outputs, 2) if directions == 2 else outputs[0]
    return x, *map(stack, zip(*last_states, strict=True))


def _along(
    mode: str, x: Tensor, running: Any, state: State, weights: list[Tensor], reverse: bool
) -> tuple[State, Tensor]:
    """One layer in one direction. Where a sequence is not ``running``, its state stays."""
    has_bias, has_projection = len(weights) > 3, len(weights) % 2
    input_bias, state_bias = weights[2:4] if has_bias else (None, None)
    if has_bias and mode != "GRU":  # the two are only ever added
        input_bias, state_bias = weights[2] + weights[3], None
    rows = linear(x, weights[0], input_bias), running
    shared = weights[1], state_bias, weights[-1] if has_projection else None
    scan = load("tinygrad_mlp.transforms.scan").scan_of_ops
    return scan(_layer_step, mode, state, rows, shared, reverse)


_GATES = {"RNN_TANH": 1, "RNN_RELU": 1, "GRU": 3, "LSTM": 4}


def _plain_mode(nonlinearity: str) -> str:
    check_choice("nonlinearity", nonlinearity, ("tanh", "relu"))
    return f"RNN_{nonlinearity.upper()}"


class _Recurrent(Module):
    """What the layers and the cells share."""

    input_size: int
    hidden_size: int
    bias: bool

    def _add_weights(
        self, suffix: str, rows: int, inputs: int, projected: int, device: Any, dtype: Any
    ) -> list[str]:
        """Make the parameters of one cell, and return their names."""
        shapes: dict[str, tuple[int, ...]] = {
            "weight_ih": (rows, inputs),
            "weight_hh": (rows, projected or self.hidden_size),
        }
        shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)} if self.bias else {}
        shapes |= {"weight_hr": (projected, self.hidden_size)} if projected else {}
        for name, shape in shapes.items():
            setattr(self, name + suffix, Parameter(filled(shape, 0, device, dtype)))
        return [name + suffix for name in shapes]

    def reset_parameters(self) -> None:
        """Draw all the parameters uniformly from ``±1 / sqrt(hidden_size)``."""
        bound = 1 / math.sqrt(max(self.hidden_size, 1))
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)

    def _check_input(self, x: Tensor, axes: str, ndim: int) -> None:
        if x.ndim not in (ndim - 1, ndim) or x.shape[-1] != self.input_size:
            raise ShapeError(
                f"{type(self).__name__} needs input of shape ({axes}, {self.input_size}), or one "
                f"sample without the batch axis, not {x.shape}."
            )

    def _first_state(self, hx: Any, x: Tensor, shapes: list[tuple[int, ...]]) -> State:
        """``hx`` as a tuple of tensors with these shapes. None gives zeros."""
        if hx is None:
            return tuple(x.new_zeros(shape) for shape in shapes)
        is_pair = len(shapes) == 2 and isinstance(hx, tuple | list)
        state = tuple(floating(part, x) for part in (hx if is_pair else [hx]))
        if (found := [part.shape for part in state]) != shapes:
            form = "a pair (h, c) of shapes" if len(shapes) == 2 else "one tensor of shape"
            raise ShapeError(
                f"The state of this {type(self).__name__} must be {form} "
                f"{' and '.join(map(str, shapes))}, not {' and '.join(map(str, found))}."
            )
        return state


class RNNCellBase(_Recurrent):
    """One step of a recurrent layer, with ``num_chunks`` gates."""

    _shown = ("input_size", "hidden_size")
    _mode: str
    weight_ih: Parameter
    weight_hh: Parameter

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool,
        num_chunks: int,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias
        self._add_weights("", num_chunks * hidden_size, input_size, 0, device, dtype)
        if not bias:
            self.bias_ih = self.bias_hh = None
        self.reset_parameters()

    def forward(self, input: Any, hx: Any = None) -> Any:
        """The next state, from input of shape (batch, features). The state starts at zero."""
        weight, parts = self.weight_ih, 2 if self._mode == "LSTM" else 1
        x = floating(input, weight)
        self._check_input(x, "batch", 2)
        state = self._first_state(hx, x, [(*x.shape[:-1], self.hidden_size)] * parts)
        if is_single := x.ndim == 1:
            x, state = x[None], tuple(part[None] for part in state)
        weights = weight, self.weight_hh, self.bias_ih, self.bias_hh
        state = recurrent_cell(x, self._mode, state, weights)
        state = tuple(part[0] for part in state) if is_single else state
        return state if parts == 2 else state[0]


class RNNCell(RNNCellBase):
    """One step of an ``RNN``."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        _plain_mode(nonlinearity)
        self.nonlinearity = nonlinearity
        super().__init__(input_size, hidden_size, bias, 1, device, dtype)

    @property
    def _mode(self) -> str:  # type: ignore[override]
        return _plain_mode(self.nonlinearity)


class GRUCell(RNNCellBase):
    """One step of a ``GRU``."""

    _mode = "GRU"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, 3, device, dtype)


class LSTMCell(RNNCellBase):
    """One step of an ``LSTM``. Its state is a pair, ``(h, c)``."""

    _mode = "LSTM"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, 4, device, dtype)


class RNNBase(_Recurrent):
    """Stacked recurrent layers. ``mode`` is "RNN_TANH", "RNN_RELU", "GRU" or "LSTM"."""

    _shown = ("input_size", "hidden_size", "num_layers", "batch_first", "bidirectional")

    def __init__(
        self,
        mode: str,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        check_choice("mode", mode, _GATES)
        check_fraction("The dropout probability", dropout)
        if hidden_size < 1 or num_layers < 1:
            raise ValueError(
                f"hidden_size={hidden_size} and num_layers={num_layers} must be positive."
            )
        if not 0 <= proj_size < (hidden_size if mode == "LSTM" else 1):
            raise ValueError(f"proj_size={proj_size} needs an LSTM with a larger hidden_size.")
        self.mode, self.input_size, self.hidden_size = mode, input_size, hidden_size
        self.num_layers, self.bias, self.batch_first = num_layers, bias, batch_first
        self.dropout, self.bidirectional, self.proj_size = float(dropout), bidirectional, proj_size
        rows, directions = _GATES[mode] * hidden_size, ("", "_reverse")[: 1 + bool(bidirectional)]
        self._all_weights = []
        for layer, direction in itertools.product(range(num_layers), directions):
            inputs = len(directions) * (proj_size or hidden_size) if layer else input_size
            names = self._add_weights(
                f"_l{layer}{direction}", rows, inputs, proj_size, device, dtype
            )
            self._all_weights.append(names)
        self.reset_parameters()

    @property
    def all_weights(self) -> list[list[Tensor]]:
        """The weights and biases of each layer and direction."""
        return [[getattr(self, name) for name in names] for names in self._all_weights]

    def flatten_parameters(self) -> None:
        """Do nothing: only a GPU needs the weights in one block."""

    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        """The last layer's output at each step, and the last state of every layer.

        ``input`` is (length, batch, features), or (batch, length, features) with ``batch_first``,
        or one sequence, or a ``PackedSequence``. A state is (layers × directions, batch, features).
        """
        weights, is_packed = self.all_weights, isinstance(input, PackedSequence)
        x, running = padded_steps(input) if is_packed else (input, None)
        x = floating(x, weights[0][0])
        self._check_input(x, "batch, length" if self.batch_first else "length, batch", 3)
        is_single, swapped = x.ndim == 2, self.batch_first and x.ndim == 3 and not is_packed
        x = x.transpose(0, 1) if swapped else x
        if not len(x):
            raise ShapeError(f"{type(self).__name__} needs a sequence of at least one step.")
        sizes = [self.proj_size or self.hidden_size, *[self.hidden_size] * (self.mode == "LSTM")]
        state = self._first_state(hx, x, [(len(weights), *x.shape[1:-1], n) for n in sizes])
        if is_single:
            x, state = x[:, None], tuple(part[:, None] for part in state)

        settings = len(weights) // self.num_layers, self.dropout if self.training else 0.0
        results = recurrent_layers(x, self.mode, running, state, weights, *settings)
        x, state = results[0], results[1:]

        if is_single:
            x, state = x[:, 0], tuple(part[:, 0] for part in state)
        output = packed_like(input, x) if is_packed else x.transpose(0, 1) if swapped else x
        return output, state if len(state) == 2 else state[0]


class RNN(RNNBase):
    """Elman's network: ``h = tanh(W x + U h + b)``, or the same with ReLU."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        self.nonlinearity = nonlinearity
        settings = num_layers, bias, batch_first, dropout, bidirectional, 0
        super().__init__(
            _plain_mode(nonlinearity), input_size, hidden_size, *settings, device, dtype
        )


class GRU(RNNBase):
    """Gated recurrent units (Cho et al., 2014). The gates' order is reset, update, new."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        settings = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__("GRU", input_size, hidden_size, *settings, 0, device, dtype)


class LSTM(RNNBase):
    """Long short-term memory (Hochreiter and Schmidhuber, 1997). Its state is a pair, ``(h, c)``.

    The gates' order is input, forget, cell, output. With ``proj_size``, ``h`` has that size.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        settings = num_layers, bias, batch_first, dropout, bidirectional, proj_size
        super().__init__("LSTM", input_size, hidden_size, *settings, device, dtype)
