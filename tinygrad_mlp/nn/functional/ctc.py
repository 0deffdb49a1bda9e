"""Connectionist temporal classification (Graves et al., 2006)."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor, as_tensor, constant
from tinygrad_mlp.functions.joining import pad, stack
from tinygrad_mlp.nn.arguments import (
    floating,
    whole_numbers,
)
from tinygrad_mlp.nn.functional.losses import reduced
from tinygrad_mlp.ops.indexing import check_range
from tinygrad_mlp.ops.logic import checked, masked, where
from tinygrad_mlp.ops.reductions import widened
from tinygrad_mlp.support.locks import load

__all__ = ["ctc_loss"]


def _lengths(given: Any, batch: int, longest: int, what: str) -> Tensor:
    lengths = whole_numbers(given, what).flatten()
    if len(lengths) != batch:
        raise ShapeError(f"ctc_loss got {len(lengths)} {what} for a batch of {batch}.")
    holds = (lengths >= 0) & (lengths <= longest)
    return checked(lengths, holds, demand=f"The {what} must be from 0 to {longest}")


def _padded_labels(targets: Any, target_lengths: Any, batch: int) -> tuple[Tensor, Tensor]:
    """A row of labels for each sample, and how many of them count."""
    labels = whole_numbers(targets, "The targets of ctc_loss")
    if labels.ndim not in (1, 2) or (labels.ndim == 2 and len(labels) != batch):
        raise ShapeError(f"ctc_loss needs targets of shape ({batch}, length), not {labels.shape}.")
    lengths = _lengths(target_lengths, batch, labels.shape[-1], "target_lengths")
    if labels.ndim == 1:  # all the samples' labels, end to end
        rows = labels.split(np.ravel(as_tensor(target_lengths).tolist()).astype(int).tolist())
        labels = stack([pad(row, (0, max(map(len, rows)) - len(row))) for row in rows])
    return labels, lengths


def _shifted(x: Tensor, by: int, value: float) -> Tensor:
    return pad(x, (by, 0), value=value)[:, :-by]


@composite
def ctc_loss(
    log_probs: Any,
    targets: Any,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Minus the log-probability of all the paths that spell a target, with repeats and blanks.

    ``log_probs`` is (time, batch, classes). "mean" first divides each loss by its target's length.
    """
    x = floating(log_probs)
    if x.ndim not in (2, 3):
        raise ShapeError(
            f"ctc_loss needs log_probs of shape (time, batch, classes), not {x.shape}."
        )
    logs = widened(x if x.ndim == 3 else x[:, None])
    time, batch, classes = logs.shape
    durations = _lengths(input_lengths, batch, time, "input_lengths")
    labels, lengths = _padded_labels(
        targets if x.ndim == 3 else as_tensor(targets)[None], target_lengths, batch
    )

    # A path moves through the states: blank, first label, blank, second label, ..., blank.
    counts = constant(np.arange(labels.shape[1])) < lengths[:, None]
    states = pad(where(counts, labels, blank)[..., None], (1, 0), value=blank).flatten(1)
    states = check_range(pad(states, (0, 1), value=blank), size=classes, what="class label")
    may_skip = states != _shifted(states, 2, blank)
    places = constant(np.arange(states.shape[1]))

    def step(paths: Tensor, now: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        emitted, is_running = now
        skipped = where(may_skip, _shifted(paths, 2, -math.inf), -math.inf)
        arrived = stack([paths, _shifted(paths, 1, -math.inf), skipped]).logsumexp(0)
        return where(is_running, arrived + emitted, paths), None

    start = masked(logs.new_full(states.shape, -math.inf), places > 0)
    running = constant(np.arange(time)[:, None, None]) < durations[:, None]
    scan = load("tinygrad_mlp.transforms").scan
    paths, _ = scan(step, start, (logs.take_along_dim(states[None], 2), running))
    last = 2 * lengths[:, None]
    losses = -where((places == last) | (places == last - 1), paths, -math.inf).logsumexp(1)
    if zero_infinity:
        losses = masked(losses, losses != math.inf)
    if reduction == "mean":
        losses = losses / lengths.clamp_min(1)
    return reduced(losses if x.ndim == 3 else losses[0], reduction).astype(x.dtype)
