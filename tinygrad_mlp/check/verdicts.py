"""From a comparison with finite differences to a verdict, and to whose fault it is."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from tinygrad_mlp.check.by_hand.subject import HandWritten
from tinygrad_mlp.check.diagnose.culprits import (
    OpAudit,
    describe,
    find_cut,
    find_foreign,
    is_custom,
    located,
    on_kink,
)
from tinygrad_mlp.check.diagnose.mistakes import diagnose_shape, named
from tinygrad_mlp.check.frameworks import Foreign
from tinygrad_mlp.check.lines.forward import gradients_at_ties
from tinygrad_mlp.check.lines.wording import name_the_line
from tinygrad_mlp.check.numeric.comparison import (
    CLOSE,
    NEGLIGIBLE,
    Comparison,
    Mismatch,
    VariableResult,
)
from tinygrad_mlp.check.numeric.flat_function import (
    GraphSubject,
    MisshapenGradient,
    Point,
    Shifted,
    Subject,
    weights,
)
from tinygrad_mlp.check.numeric.slopes import Outcome
from tinygrad_mlp.check.report import Culprit, Report, Row, Verdict
from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.node import Spec

_NOT_DETERMINISTIC = (
    "not deterministic: two calls with the same inputs gave different results. Draw random "
    "numbers with tinygrad_mlp, which holds them fixed, or seed NumPy inside the function."
)


def check(subject: Subject) -> Report:
    """The report on a subject's first derivative."""
    point = subject.first
    if reason := _why_unmeasurable(subject, point):
        report = Report("inconclusive", reason)
    elif not (report := _compare(subject, point)) and not _is_deterministic(subject, point, 8):
        report = Report("inconclusive", _NOT_DETERMINISTIC)
    is_summed = isinstance(subject, HandWritten) and report.verdict != "inconclusive"
    if is_summed and (name := subject.hidden_by_sum()):  # type: ignore[attr-defined]
        advice = (
            f"grad= is for the sum of the outputs, which does not change with {name}. Pass "
            "backward=lambda dout, *inputs: ..., or return the whole Jacobian."
        )
        report = Report("inconclusive", f"nothing to compare: {advice}") if report else report
        if report.culprit:
            explanation = f"{report.culprit.explanation} Note that {advice}"
            report.culprit = replace(report.culprit, explanation=explanation)
    report.output = _output(point) if report.output is None else report.output
    report.backward, report.unchecked = subject.backward, list(subject.unchecked)
    if rules := subject.custom_rules():
        report.backward += f", with your rules for {', '.join(rules)}"
    return report


def _output(point: Point) -> Any:
    return point.outputs[0] if len(point.outputs) == 1 else point.outputs or None


def _is_deterministic(subject: Subject, point: Point, times: int) -> bool:
    for _ in range(times):
        y = subject.at(point.x).y
        if y.shape != point.y.shape or not np.allclose(y, point.y, 1e-14, 0, equal_nan=True):
            return False
    return True


def _why_unmeasurable(subject: Subject, point: Point) -> str | None:
    """Why no slope can be measured here, if none can. An output may be masked with -inf."""
    if not _is_deterministic(subject, point, 1):
        return _NOT_DETERMINISTIC
    bad = ~np.isfinite(point.y)
    if not bad.any() or (not bad.all() and (point.y[bad] < 0).all()):
        return None
    source = ""
    if isinstance(subject, GraphSubject):
        nodes = [n for n in subject.nodes(point) if n.op and not isinstance(n.value, Spec)]
        made = [n for n in nodes if not np.isfinite(n.value).all()]
        source = f", first in {made[-1].op.name} at {made[-1].site}" if made else ""  # type: ignore[union-attr]
    return f"outside the domain: the result is {point.y[bad][0]}{source}."


def _compare(subject: Subject, point: Point) -> Report:
    if not (point.x.size and point.y.size):
        return Report("ok", "there are no elements to compare.")
    try:
        return _investigate(subject, point)
    except MisshapenGradient as error:
        assert isinstance(subject, HandWritten)
        variable = error.variable
        found = diagnose_shape(error.shape, variable.shape)
        culprit = Culprit(subject.name, variable.name, None, None, None, *found)
        report = Report("wrong", f"the gradient of {variable.name} is misshapen.", culprit)
        u = weights(np.random.default_rng(0), point.y.size) if subject.weighable else np.ones(1)
        return name_the_line(report, subject, point, u)
    except ShapeError:
        blamed = OpAudit(subject, point).culprit() if isinstance(subject, GraphSubject) else None
        if blamed is None:
            raise
        return Report("wrong", f"the rule of {blamed.op} gives the wrong shape.", blamed)


def _investigate(subject: Subject, point: Point, nearby: bool = False) -> Report:
    """Compare to the limit of rounding. If that fails by very little, compare to six digits."""
    rounds = 4 if not isinstance(subject, GraphSubject) and point.x.size < 10_000 else 1
    is_ours = isinstance(subject, GraphSubject) and not subject.custom_rules()
    comparison = Comparison(subject, point, strict=not is_ours).run(rounds)
    mismatch = comparison.mismatch
    largest = comparison.largest_near(mismatch) if mismatch else 0.0
    if not (mismatch and mismatch.error <= min(10 * CLOSE * largest, 0.1 * abs(mismatch.measured))):
        return _Investigation(comparison, nearby).conclude()
    report = _Investigation(Comparison(subject, point, lenient=True).run(rounds), nearby).conclude()
    if report.verdict == "ok" and mismatch.error > 3 * mismatch.tolerance:
        report.verdict, report.digits = "close", max(6, int(-math.log10(mismatch.error / largest)))
        report.reason = (
            f"the gradient agrees with the measured slopes to {report.digits} digits, which is "
            f"less than rounding allows: {_difference(comparison, mismatch, 12)} The likely cause "
            f"is {_likely_cause(subject)}."
        )
    return report


def _likely_cause(subject: Subject) -> str:
    found = subject.small_constants() if isinstance(subject, HandWritten) else []
    such_as = f", such as {found[0]}" if found else ", as in log(p + 1e-8)"
    return f"a solver's tolerance or an epsilon that the gradient leaves out{such_as}"


def _element(subject: Subject, element: int) -> str:
    variable = subject.variable_of(element)
    return f"{variable.name}{list(variable.locate(element)) or ''}"


def _difference(comparison: Comparison, mismatch: Mismatch, digits: int = 8) -> str:
    is_named = mismatch.output is not None and comparison.y.size > 1
    output = f" of output element {mismatch.output}" if is_named else ""
    return (
        f"the gradient{output} for {_element(comparison.subject, mismatch.element)} is "
        f"{mismatch.claimed:.{digits}g}, but the slope is {mismatch.measured:.{digits}g} ± "
        f"{mismatch.tolerance:.0e}."
    )


class _Investigation:
    """Turns a comparison into a report, running further checks where it is not conclusive."""

    def __init__(self, comparison: Comparison, nearby: bool) -> None:
        self.comparison, self.nearby = comparison, nearby
        self.subject, self.point = comparison.subject, comparison.point
        self.graph = self.subject if isinstance(self.subject, GraphSubject) else None
        self.results = list(comparison.results.values())

    def conclude(self) -> Report:
        comparison = self.comparison
        if mismatch := comparison.mismatch:
            if (stationary := self._at_stationary_point(mismatch)) is not None:
                return stationary
            return self._in_graph(self.graph, mismatch) if self.graph else self._outside(mismatch)
        unsettled = comparison.outcome > Outcome.KINK or comparison.partial
        kinked = unsettled or comparison.outcome == Outcome.KINK
        # Single ops can be checked where the whole function cannot.
        audit = OpAudit(self.graph, self.point) if self.graph else None
        if audit and (kinked or comparison.imprecise):
            if culprit := audit.culprit(custom_only=unsettled or comparison.is_resolved):
                return self._report("wrong", f"the rule of {culprit.op} is wrong.", culprit)
        elif kinked and (wrong := self._at_ties()) is not None:
            return wrong
        if unsettled:
            return self._unsettled()
        return self._below_resolution(audit) if comparison.imprecise else self._passed()

    def _report(self, verdict: Verdict, reason: str, culprit: Culprit | None = None) -> Report:
        rows = [
            Row(v.name, v.shape, _row_verdict(t, verdict), t.largest, t.error, t.assured)
            for v, t in self.comparison.results.items()
        ]
        rows = [
            row._replace(error=math.nan, detectable=math.nan) if row.verdict == "unchecked" else row
            for row in rows
        ]
        method = "full Jacobian" if self.comparison.full else "random projections"
        return Report(verdict, reason, culprit, rows, method, output=_output(self.point))

    def _where(self, element: int | None = None) -> str:
        if element is None:
            element = max(self.results, key=lambda result: result.outcome).element
        return "some elements" if element is None else _element(self.subject, element)

    def _passed(self) -> Report:
        limit = max(result.assured for result in self.results)
        sure = f"An error of {limit:.1e} in any one entry would have been found."
        if self.comparison.outcome == Outcome.KINK:
            between = "the gradient lies between the one-sided slopes"
            return self._report("kink", f"at {self._where()}, {between}. Elsewhere, a{sure[1:]}")
        return self._report("ok", f"the gradient agrees with the measured slopes. {sure}")

    def _at_stationary_point(self, mismatch: Mismatch) -> Report | None:
        """At a minimum, what an epsilon leaves is all there is. Judge that by the slopes around."""
        comparison = self.comparison
        if self.nearby or mismatch.error > 1e-5:
            return None
        beside = self.subject.try_at(comparison.nudged(0.1, least=0.1))
        if beside is None or beside.y.shape != comparison.y.shape:
            return None
        around = abs(self.subject.pullback(beside, comparison.upstream[0])[0]).max()
        if not (mismatch.error < 1e-5 * around and comparison.steepest[0] < 1e-2 * around):
            return None
        report = self._beside([beside.x])
        if report:
            report.verdict, report.digits = (
                "close",
                report.digits or int(-math.log10(mismatch.error / around)),
            )
            report.reason = (
                f"{_difference(comparison, mismatch)} That is next to nothing beside the slopes "
                f"around, where the gradient is right. The likely cause is "
                f"{_likely_cause(self.subject)}."
            )
        return report

    def _outside(self, mismatch: Mismatch) -> Report:
        """A gradient that is not ours differs from a slope."""
        reason = _difference(self.comparison, mismatch)
        if not self.nearby and self._kinks_explain(mismatch, [mismatch.element]):
            return self._look_nearby(f"several kinks meet at {self._where(mismatch.element)}")
        name = self.subject.variable_of(mismatch.element).name
        return self._blame(reason, describe(self.comparison, mismatch, self.subject.name, name))

    def _blame(self, reason: str, culprit: Culprit) -> Report:
        subject = self.subject
        if isinstance(subject, Foreign):
            blamed = find_foreign(subject, self.point)
            cause = "" if blamed else " No custom rule is at fault: look for a detach or a hook."
            return self._report("wrong", reason + cause, blamed)
        assert isinstance(subject, HandWritten)
        report = self._report("wrong", reason, culprit)
        return name_the_line(report, subject, self.point, self.comparison.upstream[0])

    def _kinks_explain(self, mismatch: Mismatch, elements: Any) -> bool:
        """Whether right rules, each taking a side at a kink, could give the claimed gradient."""
        subject, u = self.subject, mismatch.upstream
        if isinstance(subject, Foreign):
            return math.isfinite(mismatch.claimed) and not find_foreign(subject, self.point)
        assert isinstance(subject, HandWritten)
        choices = gradients_at_ties(subject, self.point, u)
        if choices is None:
            return mismatch.kinked
        weight = 1 if mismatch.output is None else u[mismatch.output]
        totals = [mismatch.measured, *(g[elements].sum() / weight for g in choices)]
        slack = mismatch.tolerance + 1e-5 * max(map(abs, totals))
        return bool(choices) and min(totals) - slack <= mismatch.claimed <= max(totals) + slack

    def _at_ties(self) -> Report | None:
        """One at a time, each tied element of a maximum may take the whole gradient. Not all."""
        if isinstance(self.subject, Foreign):
            blamed = find_foreign(self.subject, self.point)
            reason = f"the rule of {blamed and blamed.op} is wrong."
            return self._report("wrong", reason, blamed) if blamed else None
        suspects = [(r.variable.name, r.variable.span) for r in self.results if r.outcome]
        for name, span in suspects + [("the inputs", slice(None))] * (len(self.results) > 1):
            mismatch = Comparison(Shifted(self.subject, self.point.x, span)).run().mismatch
            if mismatch and not mismatch.kinked and not self._kinks_explain(mismatch, span):
                reason = (
                    f"when all the elements of {name} move together, the gradient gives a slope "
                    f"of {mismatch.claimed:.8g}, but it is {mismatch.measured:.8g}."
                )
                for result in self.results:
                    result.outcome = Outcome.DIFFERS if result.outcome else result.outcome
                numbers = mismatch.claimed, mismatch.measured
                culprit = Culprit(
                    self.subject.name, name, None, *numbers, *named("ties not shared")
                )
                return self._blame(reason, culprit)
        return None

    def _in_graph(self, graph: GraphSubject, mismatch: Mismatch) -> Report:
        """Our gradient differs from a slope. Find out whose fault that is."""
        comparison, reason = self.comparison, _difference(self.comparison, mismatch)
        name = self.subject.variable_of(mismatch.element).name
        audit = OpAudit(graph, self.point, mismatch.element)
        kinked = comparison.kinked or any(map(on_kink, audit.nodes))
        blamed = audit.culprit(custom_only=True)
        if not kinked:
            blamed = blamed or find_cut(graph, self.point, mismatch)
        if blamed := blamed or audit.culprit():
            return self._report("wrong", reason, blamed)
        if not np.isfinite(mismatch.claimed):
            cause = f" {_named(audit)} has no finite derivative there." if audit.undecided else ""
            return self._report("inconclusive", f"outside the domain: {reason}{cause}")
        if kinked and not self.nearby:
            return self._look_nearby(
                f"several kinks meet at {self._where(mismatch.element)}. Each op's gradient lies "
                "between its own one-sided slopes, though the total does not"
            )
        if kinked and (blamed := find_cut(graph, self.point, mismatch)):
            return self._report("wrong", reason, blamed)
        if hooked := [node for node in audit.nodes if node.hooks]:
            culprit = located(describe(comparison, mismatch, "hook", name), hooked[0])
            return self._report("wrong", f"{reason} A hook changes it.", culprit)
        if audit.undecided:
            return self._too_noisy(f"{reason} But the slope of {_named(audit)} cannot be measured")
        if kinked or not mismatch.decisive or any(map(is_custom, audit.nodes)):
            return self._too_noisy(f"{reason} But each op is right on its own")
        return self._report("wrong", f"{reason} Each op is right on its own.")

    def _too_noisy(self, detail: str) -> Report:
        advice = "Try inputs for which the values are closer to 1 in size."
        return self._report("inconclusive", f"lost in rounding: {detail}. {advice}")

    def _unsettled(self) -> Report:
        """Some slopes could not be measured: on a kink or a jump, or at the domain's edge."""
        finite = np.isfinite(self.comparison.claimed).all()
        if self.comparison.outcome == Outcome.UNDEFINED or not finite:
            what = "the function is not defined on both sides" if finite else "it is not finite"
            return self._report(
                "inconclusive", f"outside the domain: no gradient for {self._where()}, as {what}."
            )
        if self.nearby:
            return self._too_noisy(f"the slopes for {self._where()} do not settle at any step")
        return self._look_nearby(f"the function has a kink or a jump at {self._where()}")

    def _beside(self, points: list[np.ndarray]) -> Report | None:
        """The report at the first of some nearby points to give a verdict."""
        for x in points:
            point = self.subject.try_at(x)
            if point is None or _why_unmeasurable(self.subject, point):
                continue
            report = _investigate(self.subject, point, nearby=True)
            if report.verdict == "wrong":
                report.reason = f"just beside these inputs, {report.reason}"
            if report.verdict != "inconclusive":
                return report
        return None

    def _look_nearby(self, what: str) -> Report:
        report = self._beside([self.comparison.nudged(distance) for distance in (1e-2, 1e-5)])
        if report is None:
            return self._too_noisy(f"the slopes for {self._where()} do not settle, here or nearby")
        if not report:
            return report
        for result, row in zip(self.results, report.rows, strict=True):
            result.error, result.detectable, result.measured = row.error, row.detectable, True
        return self._report("kink", f"{what}. Just beside it, the gradient is right.")

    def _below_resolution(self, audit: OpAudit | None) -> Report:
        """Some gradients are too small to be seen in the function's values."""
        comparison = self.comparison
        worst = max(comparison.imprecise, key=lambda result: result.detectable)
        negligible, seen = worst.detectable <= NEGLIGIBLE, comparison.seen
        doubts_custom_op = audit is not None and any(map(is_custom, audit.undecided))
        if comparison.is_resolved and not doubts_custom_op:
            return self._passed()
        if audit is not None and not doubts_custom_op:
            flat = not comparison.claimed.any()
            trace: Any = self.point.trace
            whole = not (trace.policy.cuts or trace.escapes)
            if negligible or (whole and (seen or flat or not audit.undecided)):
                report = self._passed()
                report.reason += " Entries that rounding hides were checked op by op."
                return report
        around = [comparison.nudged(0.1), comparison.nudged(0.5, least=0.5)]
        if not self.nearby and (beside := self._beside(around)) is not None:
            if not beside:
                return beside
            report = self._passed()
            report.reason += " It is nearly zero here, and is right at a point nearby too."
            return report
        return self._too_noisy(
            f"the gradient for {worst.variable.name} is at most {worst.largest:.1e}, and slopes "
            f"can be measured only to {worst.detectable:.1e}"
        )


def _named(audit: OpAudit) -> str:
    node: Any = audit.undecided[0]
    return f"{node.op.name} at {node.site}"


def _row_verdict(result: VariableResult, overall: Verdict) -> Any:
    if result.outcome == Outcome.AGREES and not result.measured:
        return "unchecked"
    if result.outcome == Outcome.AGREES:
        return "inconclusive" if result.imprecise and overall == "inconclusive" else "ok"
    if result.outcome == Outcome.KINK or overall == "kink":
        return "kink"
    return "wrong" if result.outcome == Outcome.DIFFERS and overall == "wrong" else "inconclusive"
