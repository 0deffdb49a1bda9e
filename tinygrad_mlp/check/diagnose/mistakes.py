"""Recognising the usual mistakes in a gradient, from its numbers alone."""

from __future__ import annotations

import itertools
from fractions import Fraction

import numpy as np

from tinygrad_mlp.check.diagnose.single_ops import OpSubject
from tinygrad_mlp.check.numeric.comparison import Comparison, Mismatch

ADVICE = {
    "not finite": "the gradient is NaN or infinite where the function has a finite slope. Look "
    "for 0/0, inf/inf or an overflow.",
    "no gradient": "the gradient is zero, but the result depends on this argument.",
    "unused in forward": "the result does not depend on this argument, yet it gets a gradient. "
    "The forward pass may have dropped it.",
    "flipped sign": "the gradient is minus what it should be.",
    "upstream gradient ignored": "the rule gives the same whatever g is. Multiply by g.",
    "not linear in the upstream gradient": "a rule must be proportional to g, and this one is not.",
    "constant factor": "the gradient is {factor} times what it should be.",
    "transposed": "a matrix in the gradient is the wrong way round. Add or remove a .T.",
    "missing sum over a broadcast axis": "the argument was broadcast, so its gradient must be "
    "summed over the axes that it was stretched along.",
    "ties not shared": "elements that tie for a maximum must share its gradient, or one of them "
    "take it. Here each takes the whole.",
    "overwritten instead of accumulated": "an element that is used several times gets the "
    "gradient of only one use. Use += or np.add.at.",
}

Diagnosis = tuple[str | None, str]


def named(mistake: str, **details: str) -> Diagnosis:
    """A mistake, and the sentence that explains it."""
    return mistake, f"{mistake.capitalize()}: {ADVICE[mistake].format(**details)}"


def diagnose_shape(found: tuple[int, ...], expected: tuple[int, ...]) -> Diagnosis:
    """What a gradient of the wrong shape suggests."""
    fact = f"The gradient has shape {found}, but the argument has {expected}."
    if found == expected[::-1]:
        mistake, advice = named("transposed")
    elif _broadcasts_to(expected, found):
        mistake, advice = named("missing sum over a broadcast axis")
    else:
        return "wrong shape", fact
    return mistake, f"{fact} {advice}"


def diagnose(comparison: Comparison, mismatch: Mismatch) -> Diagnosis:
    """Compare the claimed gradient of the mismatch's variable with its slopes, on a sample."""
    if not np.isfinite(mismatch.claimed):
        return named("not finite")
    if mismatch.kinked:
        return None, "The function has a kink here, and the gradient is not between its two slopes."
    subject, point, u = comparison.subject, comparison.point, comparison.upstream[0]
    variable = subject.variable_of(mismatch.element)
    start, worst = variable.span.start, mismatch.element - variable.span.start
    claimed = variable.of(comparison.claimed[0])
    others = comparison.rng.choice(
        claimed.size, min(claimed.size, 12 if claimed.size > 10_000 else 32), replace=False
    )
    sample = np.array([worst, *others[others != worst]])

    # Short enough to cross no kink beside the other elements, if the rounding allows that.
    least = 1e6 * comparison.noise[0] / mismatch.error
    h = min(mismatch.step, max(least, 1e-6 * comparison.scale[mismatch.element]))

    def slopes(elements: np.ndarray | int, direction: np.ndarray | float) -> np.ndarray:
        change = [comparison.change(elements, t * h * direction) for t in (1, -1, 0.5, -0.5)]
        return (8 * (change[2] - change[3]) - (change[0] - change[1])) / (6 * h)

    # Each output's part in the gradient of the worst element.
    terms = u * slopes(mismatch.element, 1.0)
    measured = np.array([u @ slopes(start + i, 1.0) for i in sample])
    given = claimed.ravel()[sample]
    slack = max(1e-4 * mismatch.error, mismatch.tolerance)

    def close(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return abs(a - b) <= 1e-4 * abs(b) + slack

    def matches(candidate: np.ndarray) -> bool:
        return bool(close(candidate.ravel()[sample], measured).all())

    if not claimed.any():
        return named("no gradient")
    if abs(mismatch.measured) <= mismatch.tolerance and not (abs(measured) > slack).any():
        return named("unused in forward")
    if subject.weighable:
        other = variable.of(subject.pullback(point, -u / 2)[0])
        if np.array_equal(other, claimed):
            return named("upstream gradient ignored")
        if not np.allclose(-2 * other, claimed, rtol=1e-6, atol=slack):
            return named("not linear in the upstream gradient")
    if matches(-claimed):
        return named("flipped sign")
    factor = given[0] / measured[0]
    if (
        0 < abs(factor) < np.inf
        and matches(claimed / factor)
        and abs(given[0] - measured[0]) > slack
    ):
        mistake, advice = named("constant factor", factor=fraction(factor))
        return mistake, advice + _mean_or_sum(factor, comparison)
    if claimed.ndim > 1:
        *stack, rows, columns = claimed.shape
        if matches(claimed.mT) or matches(claimed.reshape(*stack, columns, rows).mT):
            return named("transposed")
    if u.size == claimed.size > 1:  # the Jacobian itself, rather than its transpose
        pushed = slopes(np.arange(start, variable.span.stop), u)
        if close(given, pushed[sample]).all():
            return named("transposed")
    if isinstance(subject, OpSubject):
        terms = terms.reshape(subject.node.value.shape)
        if np.count_nonzero(terms) > 1 and any(close(p, given[0]).any() for p in _parts(terms)):
            if _broadcasts_to(claimed.shape, terms.shape) and _along_axes(terms):
                return named("missing sum over a broadcast axis")
            return named("overwritten instead of accumulated")
    wrong = np.count_nonzero(~close(given, measured))
    return None, f"Of {sample.size} elements that were compared, the gradient is wrong for {wrong}."


def _broadcasts_to(small: tuple[int, ...], large: tuple[int, ...]) -> bool:
    pairs = zip(small[::-1], large[::-1], strict=False)
    return len(small) <= len(large) and small != large and all(a in (1, b) for a, b in pairs)


def _along_axes(terms: np.ndarray) -> bool:
    """Whether the outputs that use an element fill whole axes, as they do in broadcasting."""
    return any((terms != 0).all(axis=i).any() for i, n in enumerate(terms.shape) if n > 1)


def _parts(terms: np.ndarray) -> list[np.ndarray]:
    """The nonzero sums of ``terms`` over some axes, but not over all."""
    choices = [itertools.combinations(range(terms.ndim), n) for n in range(terms.ndim)]
    sums = [terms.sum(axis=axes) for axes in itertools.chain(*choices)]
    return [part[part != 0] for part in sums if np.count_nonzero(part) > 1]


def fraction(factor: float) -> str:
    """A factor as people would write it."""
    simple = Fraction(factor).limit_denominator(1000)
    if abs(simple.numerator) < 5 and simple != 1 and abs(simple - factor) < 1e-6 * abs(factor):
        return str(simple)
    return f"{factor:.{7 if abs(factor - 1) > 1e-5 else 10}g}"


def _mean_or_sum(factor: float, comparison: Comparison) -> str:
    shapes = [variable.shape for variable in comparison.subject.variables]
    counts = {n for shape in shapes for n in (*shape, int(np.prod(shape)))} | {comparison.y.size}
    count = max(abs(factor), 1 / abs(factor))
    if any(n > 2 and abs(count - n) < 1e-4 for n in counts):
        return " That is a number of elements: a mean and a sum may have been mixed up."
    return ""
