"""Comparing a claimed gradient with the function: element by element, or by bisection."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tinygrad_mlp.check.slopes import FIRST_STEP, Finding, Line, Outcome, judge, step_at
from tinygrad_mlp.check.subject import EPS, Subject, Variable, norm, weights

#: Up to this many inputs and outputs, each is looked at on its own.
SMALL = 128
#: The elements of a larger problem are moved in at most this many groups.
GROUPS = 12
#: A relative error below this does not count: a constant rounded to float32 would make it.
FLOOR = 1e-7


class Mismatch(NamedTuple):
    """One entry of the gradient that differs from the function's slope."""

    element: int
    #: The flat index of the output, or None if it is a weighted sum of them.
    output: int | None
    #: The weight of each output.
    upstream: np.ndarray
    claimed: float
    measured: float
    tolerance: float
    #: A step for this element that gives a good slope.
    step: float
    kinked: bool

    @property
    def error(self) -> float:
        """How far off the claim is; infinite for a NaN."""
        return float(np.nan_to_num(abs(self.claimed - self.measured), nan=np.inf))


@dataclass
class Tally:
    """What has been found out about one variable."""

    variable: Variable
    #: The largest entry of its claimed gradient.
    largest: float
    outcome: Outcome = Outcome.AGREES
    error: float = 0.0
    detectable: float = 0.0
    #: The element that gave the outcome.
    element: int | None = None
    mismatch: Mismatch | None = None

    @property
    def blind(self) -> bool:
        """Whether a gradient that is wholly wrong might have passed."""
        return self.detectable > (0.1 * self.largest or 1e-9)


class Comparison:
    """The claimed gradient at ``x`` against slopes. ``run`` fills ``tallies``.

    Each row of ``upstream`` weighs the outputs, and the same row of ``claimed`` is the gradient
    of that weighted sum. No weight is 1, or a rule that ignores it would pass.
    """

    def __init__(self, subject: Subject, x: np.ndarray | None = None, small: int = SMALL) -> None:
        self.subject, self.rng = subject, np.random.default_rng(0)
        self.point = subject.at(subject.x if x is None else x)
        self.x, self.y = self.point.x, self.point.y
        self.one_by_one = self.x.size <= small
        self.full = self.one_by_one and self.y.size <= small
        self.scale = np.concatenate([_scales(self.x[v.span]) for v in subject.variables])
        self.upstream = self._weightings()
        pulled = [subject.pullback(self.point, u) for u in self.upstream]
        self.claimed = np.array([gradient for gradient, _ in pulled])
        self.noise = np.array([noise for _, noise in pulled]) + 1e-300
        self.floor = max(FLOOR, 100 * self.point.eps)
        # Results are quoted for single outputs if possible, and without their weights.
        self.quoted = slice(-self.y.size, None) if self.full else slice(1)
        self.weight = abs(self.upstream).max(axis=1, initial=1e-300)
        self.tallies = {v: Tally(v, self._largest(v)) for v in subject.variables}
        #: Whether some elements were left unjudged, because others in their group had a kink.
        self.partial = False

    @property
    def outcome(self) -> Outcome:
        """The worst outcome of any variable."""
        return max(tally.outcome for tally in self.tallies.values())

    @property
    def mismatch(self) -> Mismatch | None:
        """The worst mismatch, if there is one. One on a kink says least."""
        found = [tally.mismatch for tally in self.tallies.values() if tally.mismatch]
        return max(found, key=lambda m: (not m.kinked, m.error), default=None)

    def run(self, rounds: int = 1) -> Comparison:
        """Judge every element. In each group, look for up to ``rounds`` wrong ones."""
        if self.one_by_one:
            for element in range(self.x.size):
                self._judge_element(element)
        else:
            for group in self._groups():
                self._judge_group(group, rounds)
        return self

    def nudged(self, distance: float) -> np.ndarray:
        """A point nearby, which lies on no kink."""
        return self.x + distance * self.scale * weights(self.rng, self.x.size)

    def change(self, elements: np.ndarray | int, shift: np.ndarray | float) -> np.ndarray:
        """How the outputs change when some elements move. NaN outside the domain."""
        x = self.x.copy()
        x[elements] += shift
        try:
            y = self.subject.at(x).y
        except (ValueError, ArithmeticError):
            if not self._outside_domain(x):
                raise
            return np.full_like(self.y, np.nan)
        if y.shape != self.y.shape:  # as after a mask that depends on the values
            return np.full_like(self.y, np.nan)
        return np.where(y == self.y, 0, y - self.y)  # a masked -inf stays where it is

    def _outside_domain(self, x: np.ndarray) -> bool:
        """Whether the function raised because of ``x``, as ``math.log`` and Cholesky do."""
        self.subject.at(self.x)
        try:
            self.subject.at(x)
        except (ValueError, ArithmeticError):
            return True
        return False

    def _weightings(self) -> np.ndarray:
        m = self.y.size
        if not self.subject.weighable:
            return np.ones((1, 1))
        dense = weights(self.rng, m)
        if self.full:  # a second sign and size shows a rule that is not linear in the weight
            single = np.diag(-np.sign(dense) * abs(weights(self.rng, m)))
            return np.vstack([3 * dense, single])
        # In the second weighting, large outputs do not drown the others.
        sizes = abs(np.nan_to_num(self.y, neginf=0))
        usual = np.quantile(sizes[sizes > 0], 0.1) if sizes.any() else 1.0
        level = usual / np.maximum(sizes, usual)
        return np.vstack([dense, -3 * np.sign(dense) * abs(weights(self.rng, m)) * level])

    def _largest(self, variable: Variable) -> float:
        entries = abs(self.claimed[:, variable.span]) / self.weight[:, None]
        return float(entries[self.quoted].max(initial=0))

    def _groups(self) -> list[np.ndarray]:
        spans = [v.span for v in self.subject.variables if v.span.stop > v.span.start]
        each = math.ceil(len(spans) / GROUPS)
        runs = [spans[i : i + each] for i in range(0, len(spans), each)]
        return [part for run in runs for part in self._alike(np.arange(run[0].start, run[-1].stop))]

    def _alike(self, elements: np.ndarray) -> list[np.ndarray]:
        """Split elements of very different sizes, which no one step suits."""
        decades = np.log10(self.scale[elements])
        width = max(3.0, np.ptp(decades) / 5.9)
        bands = ((decades.max() - decades) / width).astype(int)
        return [elements[bands == band] for band in np.flatnonzero(np.bincount(bands))]

    def _line(self, elements: np.ndarray, direction: np.ndarray) -> Line:
        scale = self.scale[elements]
        return Line(
            lambda t: self.upstream @ self.change(elements, t * direction),
            self.noise,
            finest=1e-14,
            coarsest=0.3 / np.clip(scale.max(), 1e-40, 1),
        )

    def _judge(self, elements: np.ndarray, direction: np.ndarray) -> tuple[np.ndarray, Finding]:
        terms = self.claimed[:, elements] * direction
        claim = terms.sum(axis=1)
        size = np.array([norm(row) for row in terms]) / math.sqrt(elements.size)
        floor = self.floor * size + 10 * EPS * size * elements.size**0.5
        line = self._line(elements, direction)
        finding = judge(line, claim, floor, size)
        differs = np.flatnonzero(finding.outcome == Outcome.DIFFERS)
        slack = np.zeros_like(floor)
        for row in differs[np.argsort(-abs(claim - finding.slope)[differs])]:
            slack[row] = self._cancellation(elements, direction, row)
            if not slack[row] > abs(claim - finding.slope)[row]:
                return claim, finding
        return claim, judge(line, claim, floor + slack, size) if differs.size else finding

    def _cancellation(self, elements: np.ndarray, direction: np.ndarray, row: int) -> float:
        """The error of a slope whose terms cancel. At zero, the values do not show those terms."""
        x = self.x.copy()
        x[elements] += FIRST_STEP * direction
        try:
            point = self.subject.at(x)
        except (ValueError, ArithmeticError):
            return 0.0
        if point.y.shape != self.y.shape:
            return 0.0
        noise = self.subject.pullback(point, self.upstream[row])[1]
        return 10 * max(0.0, noise - self.noise[row]) / FIRST_STEP

    def _judge_element(self, element: int) -> Outcome:
        scale = self.scale[element]
        claim, finding = self._judge(np.array([element]), np.array([scale]))
        tally = self.tallies[self.subject.variable_of(element)]
        outcome = Outcome(finding.outcome.max())
        if outcome == Outcome.DIFFERS:
            outcome = self._record_mismatch(tally, element, claim, finding)
        self._record(tally, claim, finding, scale)
        if outcome > tally.outcome:
            tally.outcome, tally.element = outcome, element
        return outcome

    def _record_mismatch(
        self, tally: Tally, element: int, claim: np.ndarray, finding: Finding
    ) -> Outcome:
        differs = finding.outcome == Outcome.DIFFERS
        if self.full and self.subject.weighable:
            # Slopes of either sign from several kinks bound nothing once they are added up.
            differs[0] &= not (finding.outcome[1:] > Outcome.AGREES).any()
        if not differs.any():
            return Outcome(finding.outcome[1:].max())
        errors = np.nan_to_num(abs(claim - finding.slope) / self.weight, nan=np.inf)
        row = int(np.where(differs, errors, -1).argmax())
        single = self.y.size == 1 or (self.full and row > 0)
        output = int(abs(self.upstream[row]).argmax()) if single else None
        unit = self.scale[element] * (1 if output is None else self.upstream[row, output])
        mismatch = Mismatch(
            element,
            output,
            self.upstream[row],
            float(claim[row] / unit) + 0.0,
            float(finding.slope[row] / unit) + 0.0,
            float(finding.tolerance[row] / abs(unit)),
            step_at(finding.level[row] + 2) * self.scale[element],
            bool(finding.kinked[row]),
        )
        known = [mismatch, tally.mismatch or mismatch]
        tally.mismatch = max(known, key=lambda m: (not m.kinked, m.error))
        return Outcome.DIFFERS

    def _record(self, tally: Tally, claim: np.ndarray, finding: Finding, scale: float) -> None:
        """Note the error and the tolerance, for an element that moved by ``scale``."""
        unit = self.weight * scale * (1 if self.full else 0.5)
        judged = np.isin(finding.outcome, (Outcome.AGREES, Outcome.KINK, Outcome.DIFFERS))
        errors = np.where(judged & ~finding.kinked, abs(claim - finding.slope), 0) / unit
        tally.error = float(np.max(errors[self.quoted], initial=tally.error))
        limits = np.where(judged, 2 * finding.tolerance, 0) / unit
        tally.detectable = float(np.max(limits[self.quoted], initial=tally.detectable))

    def _judge_group(self, elements: np.ndarray, rounds: int) -> None:
        """Move all the elements at once. If that does not agree, find out which is the cause."""
        direction = self.scale[elements] * weights(self.rng, elements.size)
        tallies = [
            (tally, abs(direction[slice(*np.searchsorted(elements, (v.span.start, v.span.stop)))]))
            for v, tally in self.tallies.items()
        ]
        tallies = [(tally, moves.min()) for tally, moves in tallies if moves.size]
        for _ in range(rounds + 2):
            claim, finding = self._judge(elements, direction)
            if not finding.outcome.any():
                for tally, scale in tallies:
                    self._record(tally, claim, finding, scale)
                return
            suspect = self._bisect(elements, direction, finding)
            outcome = self._judge_element(int(elements[suspect]))
            rounds -= outcome == Outcome.DIFFERS
            elements, direction = np.delete(elements, suspect), np.delete(direction, suspect)
            if not elements.size or not rounds:
                return
            if outcome not in (Outcome.AGREES, Outcome.DIFFERS) and elements.size > 1000:
                break
        self.partial = True

    def _bisect(self, elements: np.ndarray, direction: np.ndarray, finding: Finding) -> int:
        """The position of an element that has a large part in a disagreement."""
        row = int(finding.outcome.argmax())
        level = int(finding.level[row])

        def trouble(start: int, stop: int) -> np.ndarray:
            part, moves = elements[start:stop], direction[start:stop]
            rung = self._line(part, moves).rung(level)
            miss = rung.slope[row] - self.claimed[row, part] @ moves
            return np.array([miss, rung.right[row] - rung.left[row]])

        start, stop = 0, elements.size
        whole = trouble(start, stop)
        while stop - start > 1:
            middle = (start + stop) // 2
            first = trouble(start, middle)
            second = whole - first if np.isfinite(whole).all() else trouble(middle, stop)
            if abs(second).sum() > abs(first).sum() or (
                np.isfinite(first).all() and not np.isfinite(second).all()
            ):
                start, whole = middle, second
            else:
                stop, whole = middle, first
        return start


def _scales(x: np.ndarray) -> np.ndarray:
    """How far to move each element in a step of 1: by its own size, so that it keeps its sign."""
    sizes = np.where(np.isfinite(x), abs(x), 0)
    usual = min(1.0, np.median(sizes[sizes > 0])) if sizes.any() else 1.0
    return np.where(sizes > 1e-290, sizes, usual)
