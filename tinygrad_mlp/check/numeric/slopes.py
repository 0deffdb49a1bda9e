"""Finite differences along one direction, with error estimates, and a verdict on a claimed slope.

No one step size suits every function, so the steps form a geometric sequence, numbered by level.
Each level gives a central and two one-sided slopes. Agreement at one accurate level confirms a
claim, since it cannot be luck. Disagreement has to hold at all the finer levels too.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tinygrad_mlp.check.numeric.flat_function import EPS

FIRST_STEP = 2e-4
#: The ratio of one step to the next. It is irrational, so that steps line up with no period.
RATIO = math.pi + 2
#: How many times its estimated error a slope may be off.
MARGIN = 6
#: Agreement to this share of a slope is close enough to stop measuring.
GOAL = 3e-7


class Outcome(enum.IntEnum):
    """How a claimed slope compares with the measured one, from best to worst."""

    AGREES = 0
    KINK = 1  # the one-sided slopes differ, and the claim is between them
    ROUGH = 2  # the slopes did not settle
    UNDEFINED = 3  # the function is not finite on both sides
    DIFFERS = 4


class Estimate(NamedTuple):
    """The slopes from three consecutive steps, with an entry for each weighting of the outputs."""

    step: np.ndarray
    slope: np.ndarray
    error: np.ndarray
    left: np.ndarray
    right: np.ndarray
    side_error: np.ndarray
    #: The part of the error that the rounding of the function's values explains.
    noise: np.ndarray
    #: Whether the function did not move at all.
    still: np.ndarray


class Judgement(NamedTuple):
    """The judgement of one claimed slope for each weighting of the outputs."""

    outcome: np.ndarray
    slope: np.ndarray
    tolerance: np.ndarray
    #: The level that decided.
    level: np.ndarray
    #: Whether the two one-sided slopes differ at that level.
    kinked: np.ndarray


def step_at(level: int) -> float:
    """The step of a level. Higher levels are finer."""
    return FIRST_STEP / RATIO**level


class Line:
    """A function along one direction, with its finite differences cached by level.

    ``change(t)`` is how far it moves in a step of ``t``, and ``noise`` is the rounding error of
    that. Steps range from ``finest`` to ``coarsest``.
    """

    def __init__(
        self,
        change: Callable[[float], np.ndarray],
        noise: np.ndarray,
        finest: float,
        coarsest: float,
    ) -> None:
        self.noise = noise
        self.top = min(0, math.ceil(math.log(FIRST_STEP / coarsest, RATIO)))
        self.bottom = max(2, math.floor(math.log(FIRST_STEP / finest, RATIO)) - 2)
        #: The backward and the forward difference quotient of a level.
        self.quotients = quotients = functools.cache(functools.partial(_quotients, change))
        #: The slopes from a level and the next two.
        self.estimate = functools.cache(functools.partial(_estimate, quotients, noise))


def _quotients(change: Callable[[float], np.ndarray], level: int) -> np.ndarray:
    h = step_at(level)
    return np.array([change(-h) / -h, change(h) / h])


def _estimate(quotients: Callable[[int], np.ndarray], noise: np.ndarray, level: int) -> Estimate:
    """Extrapolate to a step of zero twice. The difference of the two estimates the error."""
    sides = np.array([quotients(level + i) for i in range(3)])
    central = extrapolate(sides.mean(axis=1), RATIO**2)
    one_sided = extrapolate(sides, RATIO)
    left, right = extrapolate(one_sided, RATIO**2)[0]
    step = np.full_like(left, step_at(level + 2))
    error = abs(central[0] - central[1]) + abs(right - left) / 2
    side_error = abs(one_sided[0] - one_sided[1]).max(axis=0)
    still = (sides[2] == 0).all(axis=0)
    return Estimate(step, central[1], error, left, right, side_error, noise / step, still)


def extrapolate(estimates: np.ndarray, gain: float) -> np.ndarray:
    """Richardson's rule, for estimates whose error shrinks by ``gain`` from each to the next."""
    return estimates[1:] + (estimates[1:] - estimates[:-1]) / (gain - 1)


def judge(line: Line, claim: np.ndarray, floor: np.ndarray, size: np.ndarray) -> Judgement:
    """Compare claimed slopes with the line's. A difference below ``floor`` does not count.

    ``size`` is that of the terms in which an error should show.
    """
    judgement = _confirm(line, claim, floor, size)
    return _judge_fully(line, claim, floor, size) if judgement is None else judgement


def _confirm(
    line: Line, claim: np.ndarray, floor: np.ndarray, size: np.ndarray
) -> Judgement | None:
    """Find agreement at as few levels as possible. This is all that a right gradient needs."""
    best, slope = np.full_like(claim, np.inf), claim.copy()
    levels = np.zeros(claim.shape, int)
    doubt = best.copy()  # the smallest miss that any level has measured
    goal = GOAL * size + floor

    def visit(level: int) -> tuple[np.ndarray, np.ndarray]:
        estimate = line.estimate(level)
        tolerance = MARGIN * (estimate.error + estimate.noise) + floor
        agrees = abs(claim - estimate.slope) <= tolerance
        doubt[~agrees] = np.fmin(doubt, abs(claim - estimate.slope))[~agrees]
        better = agrees & (tolerance < best)
        best[better], slope[better] = tolerance[better], estimate.slope[better]
        levels[better] = level
        return agrees, estimate.error <= 3 * estimate.noise

    settled = np.zeros(claim.shape, bool)
    for level in range(line.bottom + 1):  # finer, until rounding takes over
        agrees, noisy = visit(level)
        settled |= agrees & ((best <= goal) | noisy)
        if settled.all():
            break
    else:
        return None
    loose = (best > goal) & (levels == 0)
    for level in range(-1, line.top - 1, -1):  # coarser, until curvature takes over
        if not loose.any():
            break
        agrees, noisy = visit(level)
        if (loose & noisy & ~agrees).any():
            return None
        loose &= noisy & (best > goal)
    if (best > np.minimum(1e-3 * size + goal, doubt / 2)).any():  # an error could hide in that
        return None
    return Judgement(np.zeros_like(levels), slope, best, levels, np.zeros_like(settled))


def _judge_fully(line: Line, claim: np.ndarray, floor: np.ndarray, size: np.ndarray) -> Judgement:
    """Judge by every level. Each array here has a row for each level, coarse to fine."""
    levels = [line.estimate(level) for level in range(line.top, line.bottom + 1)]
    r = Estimate(*map(np.array, zip(*levels, strict=True)))
    gap, miss = abs(r.right - r.left), abs(claim - r.slope)

    # Rounding that the graph does not show leaves the same residue at every finer level.
    residue = np.nan_to_num(np.minimum(r.error, r.side_error) * r.step, posinf=0)
    finer = np.maximum.accumulate(residue[::-1])[::-1]
    noise = r.noise + np.vstack([finer[1:], finer[-1:]]) / r.step
    noise += r.still * EPS / r.step  # it may stand still because 1 + tiny is 1
    tolerance = MARGIN * (r.error + noise) + floor
    side_tolerance = MARGIN * (r.side_error + 2 * noise) + floor + 1e-7 * gap

    agrees = miss <= tolerance
    outside = np.maximum(np.minimum(r.left, r.right) - claim, claim - np.maximum(r.left, r.right))
    kinked = gap > 2 * side_tolerance
    kink = kinked & (outside <= side_tolerance)
    refutes = np.where(kinked, outside > side_tolerance, miss > tolerance)
    refutes |= ~np.isfinite(claim) & np.isfinite(tolerance)
    refutes &= _converged(r)

    # Where levels contradict each other the finer is right, unless it sees only rounding error.
    height = np.maximum(line.noise / EPS, abs(claim))
    unexplained = tolerance * r.step
    tight = tolerance <= np.where(unexplained <= 1e-6 * height, 1e-2, 1e-5) * abs(claim)
    across = np.where(agrees & tight, tolerance, np.inf).min(axis=0)
    faint = np.where(agrees & (unexplained <= 1e6 * EPS), tolerance, np.inf).min(axis=0)
    sure = np.where(agrees, tolerance, np.where(kink, side_tolerance, np.inf))
    below = np.minimum.accumulate(sure[::-1])[::-1]
    refutes &= ~(np.minimum(below, np.minimum(across, 100 * faint)) < miss / 2)
    smooth = np.minimum.accumulate(np.where(agrees, tolerance, np.inf)[::-1])[::-1]
    kink &= ~(smooth < gap / 4)
    agrees &= (tolerance <= 1e-2 * size) | (r.error <= 3 * r.noise + 1e3 * EPS / r.step)

    columns = np.arange(claim.size)
    sharpest = np.nan_to_num(np.where(kinked, side_tolerance, tolerance), nan=np.inf, posinf=np.inf)
    defined = np.isfinite(r.slope[-1])
    outcome = np.where(defined, Outcome.ROUGH, Outcome.UNDEFINED)
    row = np.full(claim.shape, -line.top)
    for result, where in (
        (Outcome.AGREES, agrees),
        (Outcome.KINK, kink),
        (Outcome.DIFFERS, refutes),
    ):
        found = where.any(axis=0)
        outcome[found] = result
        row[found] = np.where(where, sharpest, np.inf).argmin(axis=0)[found]
    chosen = row, columns
    return Judgement(outcome, r.slope[chosen], sharpest[chosen], row + line.top, kinked[chosen])


def _converged(r: Estimate) -> np.ndarray:
    """Whether a level's slopes are a limit, rather than the accident of too long a step."""
    error = np.minimum(r.error, r.side_error)
    steady = (error <= 1e-2 * np.maximum(abs(r.left), abs(r.right))) | r.still
    shrinks = error[1:] <= np.maximum(error[:-1] / 4, np.minimum(r.noise, 1e3 * EPS / r.step)[1:])
    converged = np.zeros_like(steady)  # the two finest levels have too little to vouch for them
    converged[:-2] = (steady[:-2] & steady[1:-1]) | (shrinks[:-1] & shrinks[1:]) | r.still[:-2]
    return converged
