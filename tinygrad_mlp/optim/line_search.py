"""A step length that meets the strong Wolfe conditions (Nocedal and Wright, section 3.5)."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Trial(NamedTuple):
    """What was found at distance ``t`` along the search direction."""

    t: float
    loss: float
    slope: float
    grad: np.ndarray


def strong_wolfe(
    probe: Callable[[float], Trial],
    start: Trial,
    t: float,
    resolution: float,
    budget: int,
    decrease: float = 1e-4,
    curvature: float = 0.9,
) -> Trial:
    """Try ``t``, then up to ``budget`` other lengths no closer together than ``resolution``."""

    def too_far(trial: Trial) -> bool:  # a NaN counts as too far
        return not trial.loss <= start.loss + decrease * trial.t * start.slope

    def flat_enough(trial: Trial) -> bool:
        return abs(trial.slope) <= -curvature * start.slope

    # Stride outwards until a minimum lies between two trials.
    last, trial = start, probe(t)
    for spent in range(budget):
        if too_far(trial) or (spent > 1 and trial.loss >= last.loss):
            break
        if flat_enough(trial):
            return trial
        if trial.slope >= 0:
            break
        bounds = trial.t + 0.01 * (trial.t - last.t), 10 * trial.t
        last, trial = trial, probe(_cubic_minimum(last, trial, *bounds))
    else:
        return _ranked(start, trial)[0]

    # Narrow that interval down.
    best, other = _ranked(last, trial)
    stalled = False
    for _ in range(spent, budget):
        low, high = sorted((best.t, other.t))
        if high - low < resolution:
            break
        t, margin = _cubic_minimum(best, other, low, high), 0.1 * (high - low)
        near_an_end = min(high - t, t - low) < margin
        if near_an_end and (stalled or t in (low, high)):
            t, stalled = min(max(t, low + margin), high - margin), False
        else:
            stalled = near_an_end
        trial = probe(t)
        if too_far(trial) or trial.loss >= best.loss:
            best, other = _ranked(best, trial)
        elif flat_enough(trial):
            return trial
        else:
            best, other = trial, best if trial.slope * (other.t - best.t) >= 0 else other
    return best


def _ranked(a: Trial, b: Trial) -> tuple[Trial, Trial]:
    return (b, a) if b.loss < a.loss else (a, b)


def _cubic_minimum(a: Trial, b: Trial, low: float, high: float) -> float:
    """Where the cubic through both losses and slopes is least, or else the middle of the range."""
    a, b = (a, b) if a.t < b.t else (b, a)
    try:
        bend = a.slope + b.slope - 3 * (a.loss - b.loss) / (a.t - b.t)
        root = math.sqrt(bend * bend - a.slope * b.slope)
        t = b.t - (b.t - a.t) * ((b.slope + root - bend) / (b.slope - a.slope + 2 * root))
    except (ValueError, ZeroDivisionError):  # the cubic has no minimum
        t = math.nan
    return (low + high) / 2 if math.isnan(t) else min(max(t, low), high)
