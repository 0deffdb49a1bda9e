"""Comparing a claimed gradient with the function: element by element, or by bisection."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tinygrad_mlp.check.numeric.flat_function import (
    EPS,
    Point,
    Subject,
    Variable,
    norm,
    scales,
    weights,
)
from tinygrad_mlp.check.numeric.slopes import (
    FIRST_STEP,
    GOAL,
    Judgement,
    Line,
    Outcome,
    judge,
    step_at,
)
from tinygrad_mlp.support.progress import advance

#: Up to this many inputs and outputs, each is looked at on its own.
SMALL = 128
#: The elements of a larger problem are moved in at most this many groups.
GROUPS = 12
#: A relative error below this does not count: a constant rounded to float32 would make it.
FLOOR = 1e-7
#: The same for a hand-written rule, of which the user is told even so small an error.
STRICT_FLOOR = 1e-9
#: An error of this share of a variable's largest gradient is "close".
CLOSE = 1e-6
#: Elements are moved one by one while their number, times that of the ops, is below this.
AFFORDABLE = 5000
#: A gradient that is zero to within this counts as zero.
NEGLIGIBLE = 1e-8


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
    #: Whether it showed at a short step, and far above the rounding.
    decisive: bool

    @property
    def error(self) -> float:
        """How far off the claim is; infinite for a NaN."""
        return float(np.nan_to_num(abs(self.claimed - self.measured), nan=np.inf))


@dataclass
class VariableResult:
    """The result of the comparison for one input or parameter."""

    variable: Variable
    #: The largest entry of its claimed gradient.
    largest: float
    outcome: Outcome = Outcome.AGREES
    error: float = 0.0
    detectable: float = 0.0
    #: The element that gave the outcome.
    element: int | None = None
    mismatch: Mismatch | None = None
    #: Whether all its elements have been compared.
    measured: bool = False

    def note(self, errors: np.ndarray) -> None:
        """Raise ``error`` and ``detectable`` to the two ``errors``, where those are larger."""
        self.error, self.detectable = np.maximum(errors, (self.error, self.detectable)).tolist()

    @property
    def assured(self) -> float:
        """An error that is found in whichever entry it is.

        That is more than ``detectable``: a mismatch has to stand well clear of its tolerance to be
        reported, and a wrong entry may be measured only as far as the goal.
        """
        return max(3 * self.detectable, 2 * GOAL * self.largest)

    @property
    def imprecise(self) -> bool:
        """Whether the slopes are so imprecise that a wholly wrong gradient might have passed."""
        return self.detectable > (0.1 * self.largest or NEGLIGIBLE)


class Comparison:
    """Compares the claimed gradient at ``x`` with finite differences.

    Each row of ``upstream`` weighs the outputs, and the same row of ``claimed`` is the gradient
    of that weighted sum. No weight is 1, or a rule that ignores it would pass.
    """

    def __init__(
        self,
        subject: Subject,
        point: Point | None = None,
        small: int = SMALL,
        strict: bool = False,
        lenient: bool = False,
    ) -> None:
        self.subject, self.rng = subject, np.random.default_rng(0)
        self.point = point or subject.first
        self.x, self.y = self.point.x, self.point.y
        self.ops = len(self.point.trace.steps) if self.point.trace else 1
        self.one_by_one = self.x.size <= small and self.x.size * self.ops <= max(
            AFFORDABLE, 8 * self.ops
        )
        self.full = self.one_by_one and self.y.size <= small
        self.scale = np.concatenate([scales(self.x[v.span]) for v in subject.variables])
        self.upstream = self._weightings() * np.isfinite(self.y)  # a masked -inf has no slope
        pulled = [subject.pullback(self.point, u) for u in self.upstream]
        self.claimed = np.array([gradient for gradient, _ in pulled])
        self.noise = np.array([noise for _, noise in pulled]) + 1e-300
        self.steepest = abs(np.nan_to_num(self.claimed, posinf=0, neginf=0)).max(axis=1)
        self.floor = max(STRICT_FLOOR if strict else FLOOR, 100 * self.point.eps)
        # Results are quoted for single outputs if possible, and without their weights.
        self.quoted = slice(-self.y.size, None) if self.full else slice(1)
        self.weight = abs(self.upstream).max(axis=1, initial=1e-300)
        self.results = {v: VariableResult(v, self._largest(v)) for v in subject.variables}
        #: How far off each entry may be beyond that. Not even a small one may be off by 1%.
        self.allowance = np.zeros_like(self.claimed)
        for variable in subject.variables if lenient else ():
            sizes = abs(self.claimed[:, variable.span])
            largest = np.maximum(sizes.max(1, initial=0), self._largest(variable) * self.weight)
            self.allowance[:, variable.span] = np.minimum(CLOSE * largest[:, None], 1e-2 * sizes)
        #: Whether some elements were left unjudged, because others in their group had a kink.
        self.partial = False
        #: Whether any slope stood out from the rounding.
        self.seen = False
        #: Whether any slope differed between the two sides.
        self.kinked = False

    @property
    def outcome(self) -> Outcome:
        """The worst outcome of any variable."""
        return max(result.outcome for result in self.results.values())

    @property
    def imprecise(self) -> list[VariableResult]:
        """The results that are too imprecise to rule a wrong gradient out."""
        return [result for result in self.results.values() if result.imprecise]

    @property
    def mismatch(self) -> Mismatch | None:
        """The worst mismatch, if there is one."""
        return _worst(result.mismatch for result in self.results.values())

    @property
    def is_resolved(self) -> bool:
        """Whether each gradient was measured, or else is as good as zero beside those that were."""
        clear = [result.largest for result in self.results.values() if not result.imprecise]
        share = 1e-4 if self.point.eps == EPS else 1e-2
        limit = max(NEGLIGIBLE, share * max(clear, default=0))
        return all(self.seen and result.detectable <= limit for result in self.imprecise)

    def largest_near(self, mismatch: Mismatch) -> float:
        """The largest entry in the gradient of the mismatch's variable, in the mismatch's units."""
        variable = self.subject.variable_of(mismatch.element)
        weighed = abs(self.claimed[0, variable.span]).max() if mismatch.output is None else 0
        return max(self.results[variable].largest, weighed)

    def run(self, rounds: int = 1) -> Comparison:
        """Judge every element. In each group, look for up to ``rounds`` wrong ones."""
        if self.one_by_one:
            for variable in self.subject.variables:
                self._judge_each(variable)
        else:
            variables = [v for v in self.subject.variables if v.span.stop > v.span.start]
            for variable in set(self.subject.variables) - set(variables):
                self.results[variable].measured = True
            if self.ops * GROUPS > AFFORDABLE / 10 and len(variables) > 2:
                variables = self._judge_together(variables)
            for group in _groups(variables):
                self._judge_group(group, rounds)
        return self

    def nudged(self, distance: float, least: float = 0) -> np.ndarray:
        """A point nearby, which lies on no kink. No element counts as smaller than ``least``."""
        return self.x + distance * np.maximum(self.scale, least) * weights(self.rng, self.x.size)

    def change(self, elements: np.ndarray | int, shift: np.ndarray | float) -> np.ndarray:
        """How the outputs change when some elements move. NaN outside the domain."""
        advance("measuring slopes")
        x = self.x.copy()
        x[elements] += shift
        try:
            y = self.subject.at(x).y
        except (ValueError, ArithmeticError):  # as math.log and Cholesky raise
            self.subject.at(self.x)
            if self.subject.try_at(x) is not None:  # so x was not the cause
                raise
            return np.full_like(self.y, np.nan)
        if y.shape != self.y.shape:  # as after a mask that depends on the values
            return np.full_like(self.y, np.nan)
        return np.where(y == self.y, 0, y - self.y)  # a masked -inf stays where it is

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

    def _line(self, elements: np.ndarray, direction: np.ndarray) -> Line:
        return Line(
            lambda t: self.upstream @ self.change(elements, t * direction),
            self.noise,
            finest=1e-14,
            coarsest=0.3 / np.clip(abs(direction).max(), 1e-40, 1),
        )

    def _judge(
        self, elements: np.ndarray, direction: np.ndarray, line: Line | None = None
    ) -> tuple[np.ndarray, Judgement]:
        terms = self.claimed[:, elements] * direction
        claim = terms.sum(axis=1)
        size = np.array([norm(row) for row in terms]) / math.sqrt(elements.size)
        floor = self.floor * size + 10 * EPS * size * elements.size**0.5
        allowed = self.allowance[:, elements] * abs(direction)
        floor += np.minimum(allowed.sum(axis=1), 3 * np.linalg.norm(allowed, axis=1))
        # A slope of next to nothing is measured against the others of its output.
        stride = abs(direction).max()
        size = np.maximum(size, np.where(self.steepest, 1e-3 * self.steepest, 1e-4) * stride)
        line = line or self._line(elements, direction)
        judgement = judge(line, claim, floor, size)
        self.kinked |= bool(judgement.kinked.any())
        agreed = judgement.outcome <= Outcome.KINK
        self.seen |= bool((agreed & (judgement.tolerance < 0.1 * abs(claim))).any())
        differs = np.flatnonzero(judgement.outcome == Outcome.DIFFERS)
        slack = np.zeros_like(floor)
        for row in differs[np.argsort(-abs(claim - judgement.slope)[differs])]:
            slack[row] = self._cancellation(elements, direction, row)
            if not slack[row] > abs(claim - judgement.slope)[row]:
                return claim, judgement
        return claim, judge(line, claim, floor + slack, size) if differs.size else judgement

    def _cancellation(self, elements: np.ndarray, direction: np.ndarray, row: int) -> float:
        """The rounding error of a slope whose terms cancel, which shows only away from zero."""
        x = self.x.copy()
        x[elements] += FIRST_STEP * direction
        point = self.subject.try_at(x)
        if point is None or point.y.shape != self.y.shape:
            return 0.0
        noise = self.subject.pullback(point, self.upstream[row])[1]
        return 10 * max(0.0, noise - self.noise[row]) / FIRST_STEP

    def _judge_each(self, variable: Variable) -> None:
        """Start with the element that looks worst, since one that is wrong settles the matter."""
        elements = range(variable.span.start, variable.span.stop)
        lines = {i: self._line(np.array([i]), self.scale[[i]]) for i in elements}

        def suspicion(i: int) -> float:
            estimate = lines[i].estimate(0)
            miss = (
                abs(self.claimed[:, i] * self.scale[i] - estimate.slope)
                - estimate.error
                - estimate.noise
            )
            return np.nan_to_num(miss / self.weight / self.scale[i], nan=np.inf)[self.quoted].max()

        self.results[variable].measured = True
        for element in sorted(elements, key=suspicion, reverse=True):
            self._judge_element(element, lines[element])
            mismatch = self.results[variable].mismatch
            if mismatch and not mismatch.kinked:
                return

    def _judge_element(self, element: int, line: Line | None = None) -> Outcome:
        scale = self.scale[element]
        claim, judgement = self._judge(np.array([element]), np.array([scale]), line)
        result = self.results[self.subject.variable_of(element)]
        outcome = Outcome(judgement.outcome.max())
        if outcome == Outcome.DIFFERS:
            outcome = self._record_mismatch(result, element, claim, judgement)
        result.note(self._errors(claim, judgement) / scale)
        if outcome > result.outcome:
            result.outcome, result.element = outcome, element
        return outcome

    def _record_mismatch(
        self, result: VariableResult, element: int, claim: np.ndarray, judgement: Judgement
    ) -> Outcome:
        differs = judgement.outcome == Outcome.DIFFERS
        if self.full and self.subject.weighable:
            # Slopes of either sign from several kinks bound nothing once they are added up.
            differs[0] &= not (judgement.outcome[1:] > Outcome.AGREES).any()
        if not differs.any():
            return Outcome(judgement.outcome[1:].max())
        errors = np.nan_to_num(abs(claim - judgement.slope) / self.weight, nan=np.inf)
        row = int(np.where(differs, errors, -1).argmax())
        single = self.y.size == 1 or (self.full and row > 0)
        output = int(abs(self.upstream[row]).argmax()) if single else None
        unit = self.scale[element] * (1 if output is None else self.upstream[row, output])
        mismatch = Mismatch(
            element,
            output,
            self.upstream[row],
            float(claim[row] / unit) + 0.0,
            float(judgement.slope[row] / unit) + 0.0,
            float(judgement.tolerance[row] / abs(unit)),
            step_at(judgement.level[row] + 2) * self.scale[element],
            bool(judgement.kinked[row]),
            judgement.level[row] > -4 and 1e4 * judgement.tolerance[row] < errors[row],
        )
        result.mismatch = _worst([mismatch, result.mismatch])
        return Outcome.DIFFERS

    def _errors(self, claim: np.ndarray, judgement: Judgement) -> np.ndarray:
        """The largest error that was seen and the smallest detectable one, for a step of 1."""
        judged = np.isin(judgement.outcome, (Outcome.AGREES, Outcome.KINK, Outcome.DIFFERS))
        errors = np.where(judged & ~judgement.kinked, abs(claim - judgement.slope), 0)
        limits = np.where(judged, 2 * judgement.tolerance, 0)
        least = self.weight * (1 if self.full else 0.5)
        return (np.array([errors, limits]) / least)[:, self.quoted].max(axis=1)

    def _judge_together(self, variables: list[Variable]) -> list[Variable]:
        """Move all the variables of a costly function at once. Return those that need more.

        The steeper a variable is the less it moves, so that each has a fair part in the slope.
        """
        moves, parts = self.scale.copy(), []
        for variable in variables:
            own = moves[variable.span]
            own[:] = np.maximum(own, min(1.0, np.quantile(own, 0.9)))
            parts.append(norm(own * self.claimed[0, variable.span]))
        for variable, part in zip(variables, parts, strict=True):
            moves[variable.span] *= min(1.0, np.median(parts) / part) if part else 1.0
        direction = moves * weights(self.rng, moves.size)
        claim, judgement = self._judge(np.arange(moves.size), direction)
        if judgement.outcome.any() or not moves.all():
            return variables
        errors = self._errors(claim, judgement)
        top = max(result.largest for result in self.results.values())
        for variable in variables:
            result, own = self.results[variable], errors / (moves[variable.span].min() / 2)
            is_zero = result.largest < 1e3 * EPS * top
            if own[1] <= (1e-5 * top if is_zero else 1e-4 * result.largest):
                result.note(own)
                result.measured = True
        return [variable for variable in variables if not self.results[variable].measured]

    def _judge_group(self, elements: np.ndarray, rounds: int) -> None:
        """Judge many elements at once, along random directions.

        The first moves each by its own size, so that it keeps its sign. Small elements then hardly
        move, so a second one moves all by a similar amount.
        """
        scale = self.scale[elements]
        level = np.maximum(scale, min(1.0, np.quantile(scale, 0.9)))
        direction = weights(self.rng, elements.size)
        errors = self._search(elements, scale * direction, rounds)
        if errors is None:
            return
        moves = scale
        if (level > 4 * scale).any():
            direction = level * weights(self.rng, elements.size)
            claim, judgement = self._judge(elements, direction)
            if judgement.outcome.max() == Outcome.DIFFERS:
                self._search(elements, direction, rounds)
            elif not judgement.outcome.any():
                again = self._errors(claim, judgement)
                if again[1] / level.min() < errors[1] / scale.min():
                    errors, moves = again, level
        for variable, result in self.results.items():
            start, stop = np.searchsorted(elements, (variable.span.start, variable.span.stop))
            own = moves[start:stop]
            if own.size:
                result.note(errors / (own.min() / 2))
                result.measured = True

    def _search(
        self, elements: np.ndarray, direction: np.ndarray, rounds: int
    ) -> np.ndarray | None:
        """Take out troublesome elements until the rest agree. Then return their errors."""
        for _ in range(rounds + 2):
            claim, judgement = self._judge(elements, direction)
            if not judgement.outcome.any():
                return self._errors(claim, judgement)
            suspect = self._bisect(elements, direction, claim, judgement)
            outcome = self._judge_element(int(elements[suspect]))
            rounds -= outcome == Outcome.DIFFERS
            elements, direction = np.delete(elements, suspect), np.delete(direction, suspect)
            if not elements.size or not rounds:
                return None
            if outcome not in (Outcome.AGREES, Outcome.DIFFERS) and elements.size > 1000:
                break
        self.partial = True
        return None

    def _bisect(
        self, elements: np.ndarray, direction: np.ndarray, claim: np.ndarray, judgement: Judgement
    ) -> int:
        """The position of an element that has a large part in a disagreement."""
        row = int(judgement.outcome.argmax())
        level = int(judgement.level[row])
        plain = np.mean(self._line(elements, direction).quotients(level + 2), axis=0)[row]
        slope = judgement.slope[row]
        gross = abs(plain - slope) < 1e-4 * abs(claim[row] - slope) and not judgement.kinked[row]

        def trouble(start: int, stop: int) -> np.ndarray:
            line = self._line(elements[start:stop], direction[start:stop])
            part = self.claimed[row, elements[start:stop]] @ direction[start:stop]
            if gross and judgement.outcome[row] == Outcome.DIFFERS:  # one step is enough
                return np.mean(line.quotients(level + 2), axis=0)[row, None] - part
            estimate = line.estimate(level)
            return np.array([estimate.slope[row] - part, estimate.right[row] - estimate.left[row]])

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


def _groups(variables: list[Variable]) -> list[np.ndarray]:
    """The elements of the variables, in at most ``GROUPS`` parts."""
    each = math.ceil(len(variables) / GROUPS) or 1
    elements = [np.arange(v.span.start, v.span.stop) for v in variables]
    return [np.concatenate(elements[i : i + each]) for i in range(0, len(elements), each)]


def _worst(mismatches: Iterable[Mismatch | None]) -> Mismatch | None:
    """The mismatch with the largest error. One on a kink proves least, and comes last."""
    return max(filter(None, mismatches), key=lambda m: (not m.kinked, m.error), default=None)
