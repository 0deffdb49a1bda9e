"""Batches of sequences that differ in length: padded, or packed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.tensor import Tensor, as_tensor, constant
from tinygrad_mlp.functions.joining import pad, stack
from tinygrad_mlp.nn.arguments import (
    check_choice,
)
from tinygrad_mlp.ops.logic import masked, where

__all__ = [
    "PackedSequence",
    "invert_permutation",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
    "unpack_sequence",
    "unpad_sequence",
]


class PackedSequence(NamedTuple):
    """The first step of every sequence, then the second of all that have one, and so on."""

    #: The steps, along the first axis. Within one step the longest sequence comes first.
    data: Tensor
    #: How many sequences have each step.
    batch_sizes: Any = None
    #: The sequences' places in the batch, longest first. None if that is their order.
    sorted_indices: Any = None
    #: The inverse of ``sorted_indices``.
    unsorted_indices: Any = None

    def to(self, *args: Any, **kwargs: Any) -> PackedSequence:
        """With the data in another dtype."""
        return self._replace(data=self.data.to(*args, **kwargs))

    def cpu(self) -> PackedSequence:
        """Itself: it is always on the CPU."""
        return self

    def double(self) -> PackedSequence:
        """With the data in float64."""
        return self.to(np.float64)

    def float(self) -> PackedSequence:
        """With the data in float32."""
        return self.to(np.float32)


def _listed(numbers: Any) -> list[int]:
    return [int(n) for n in (numbers.tolist() if isinstance(numbers, Tensor) else numbers)]


def _layout(sequence: PackedSequence) -> tuple[np.ndarray, np.ndarray]:
    """Which steps (rows) each sequence has, longest first; and each one's place in the batch."""
    sizes = np.array(_listed(sequence.batch_sizes))
    ranks, order = np.arange(sizes[0]), sequence.sorted_indices
    return ranks < sizes[:, None], ranks if order is None else np.array(_listed(order))


def padded_steps(sequence: PackedSequence) -> tuple[Tensor, Tensor]:
    """As (length, batch, ...) in the batch's own order, and a mask of the steps that are real."""
    real, order = _layout(sequence)
    if real.sum() != len(sequence.data):
        raise ShapeError(f"The batch sizes add up to {real.sum()}, not to {len(sequence.data)}.")
    rows = (real.cumsum().reshape(real.shape) - 1)[:, order.argsort()]
    mask = real[:, order.argsort()][(..., *[None] * (sequence.data.ndim - 1))]
    return masked(sequence.data[constant(rows)], constant(mask)), constant(mask)


def packed_like(sequence: PackedSequence, steps: Tensor) -> PackedSequence:
    """``steps``, of shape (length, batch, ...), packed as ``sequence`` is."""
    real, order = _layout(sequence)
    times, ranks = real.nonzero()
    return sequence._replace(data=steps[constant(times), constant(order[ranks])])


def invert_permutation(permutation: Any) -> Tensor | None:
    """The indices that undo ``permutation``. None stays None."""
    return None if permutation is None else as_tensor(permutation).argsort()


def pack_padded_sequence(
    input: Any, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """Pack a batch of shape (length, batch, ...), whose sequences have the given ``lengths``.

    They must come longest first, unless ``enforce_sorted`` is False.
    """
    x = as_tensor(input)
    x = x.transpose(0, 1) if batch_first and x.ndim > 1 else x
    counts = np.array(_listed(lengths), np.int64)
    if x.ndim < 2 or len(counts) != x.shape[1] or not len(counts):
        raise ShapeError(
            f"Got {len(counts)} lengths for a batch of shape {x.shape}, as (length, batch, ...). "
            "Is batch_first right?"
        )
    if counts.min() < 1 or counts.max() > len(x):
        raise ValueError(f"The lengths must be from 1 to {len(x)}, but are {counts.tolist()}.")
    order = (-counts).argsort(kind="stable")
    if enforce_sorted and (np.diff(counts) > 0).any():
        raise ValueError("The longest sequence must come first. Or pass enforce_sorted=False.")
    sizes = (np.arange(counts.max())[:, None] < counts).sum(1)
    orders = () if enforce_sorted else (order, order.argsort())
    return packed_like(PackedSequence(x, *map(constant, (sizes, *orders))), x)


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The inverse of ``pack_padded_sequence``: the padded batch, and the lengths."""
    x, real = padded_steps(sequence)
    value = as_tensor(padding_value, x.dtype)
    x = where(real, x, value) if padding_value else x
    if total_length is not None:
        if total_length < len(x):
            raise ValueError(f"total_length={total_length} is less than the longest, {len(x)}.")
        x = _lengthened(x, (0, total_length - len(x)), value)
    has_step, order = _layout(sequence)
    batch = x.transpose(0, 1) if batch_first else x
    return batch.contiguous(), constant(has_step.sum(0)[order.argsort()])


def _lengthened(x: Tensor, widths: tuple[int, ...], value: Any) -> Tensor:
    return pad(x, (0, 0) * (x.ndim - 1) + widths, value=value)


def pad_sequence(
    sequences: Iterable[Any],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """Stack sequences as (length, batch, ...), after padding each to the longest."""
    check_choice("padding_side", padding_side, ("left", "right"))
    xs = [as_tensor(x) for x in sequences]
    longest, side = max(map(len, xs), default=0), 1 if padding_side == "right" else -1
    padded = [_lengthened(x, (0, longest - len(x))[::side], padding_value) for x in xs]
    return stack(padded, 0 if batch_first else 1)


def unpad_sequence(padded_sequences: Any, lengths: Any, batch_first: bool = False) -> list[Tensor]:
    """The inverse of ``pad_sequence``."""
    rows = as_tensor(padded_sequences).unbind(0 if batch_first else 1)
    return [row[:n] for row, n in zip(rows, _listed(lengths), strict=True)]


def pack_sequence(sequences: Sequence[Any], enforce_sorted: bool = True) -> PackedSequence:
    """Pack a list of sequences."""
    lengths = [len(x) for x in sequences]
    return pack_padded_sequence(pad_sequence(sequences), lengths, enforce_sorted=enforce_sorted)


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    """The inverse of ``pack_sequence``."""
    return unpad_sequence(*pad_packed_sequence(packed_sequences, True), batch_first=True)
