"""``gradcheck``: compares a gradient with finite differences, and reaches a verdict."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.check.diagnose.culprits import (
    OpAudit,
    describe,
    find_cut,
    is_custom,
    located,
    on_kink,
)
from tinygrad_mlp.check.diagnose.mistakes import diagnose_shape
from tinygrad_mlp.check.numeric.comparison import NEGLIGIBLE, Comparison, Mismatch, VariableResult
from tinygrad_mlp.check.numeric.flat_function import GraphSubject, MisshapenGradient, Point, Subject
from tinygrad_mlp.check.numeric.inputs import NumpySubject, name_of, subject_of
from tinygrad_mlp.check.numeric.slopes import Outcome
from tinygrad_mlp.check.report import Culprit, GradcheckError, Report, Row, Verdict
from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.node import Spec
from tinygrad_mlp.support.callsite import Site


def gradcheck(
    fn: Callable[..., Any],
    inputs: Any = (),
    raise_exception: bool = True,
    *,
    grad: Callable[..., Any] | None = None,
    order: int = 1,
) -> Report:
    """Check the gradient of ``fn`` at ``inputs`` against finite differences, in float64.

    There is no step or tolerance to choose: the checker estimates its own error. It leaves inputs,
    parameters, ``.grad``, running statistics and random state as they were.

    Args:
        fn: A function or a Module. It may return several tensors, nested in any way.
        inputs: A tuple of arguments, or a single one. They may be nested. The tensors that
            require grad are checked, and so are the parameters of any Module here or in ``fn``.
            If there are none, every floating-point input is.
        raise_exception: Raise ``GradcheckError`` unless the verdict is "ok" or "kink".
        grad: A hand-written gradient of ``fn``, which is then a plain NumPy function. It takes the
            same arguments, and returns a gradient (or None) for each.
        order: Check the derivatives up to this order.
    """
    if not isinstance(order, int | np.integer) or order < 1:
        raise ValueError(f"order must be a whole number from 1 up, not {order!r}.")
    if grad is not None and (order > 1 or not callable(grad)):
        raise ValueError(
            "grad= takes a function that gives the first derivative. To check a second "
            "derivative, pass the gradient as the function and its Jacobian as grad=."
        )
    with subject_of(fn, inputs, grad) as subject:
        report = _check(subject)
        while report and report.order < order:
            assert isinstance(subject, GraphSubject)
            subject, lower = subject.derivative(np.random.default_rng(report.order)), report
            report = dataclasses.replace(_check(subject), order=lower.order + 1)
            if report.verdict == "ok" and lower.verdict == "kink":
                report.verdict, report.reason = lower.verdict, lower.reason
    if raise_exception and not report:
        raise GradcheckError(report)
    return report


def _check(subject: Subject) -> Report:
    point = subject.at(subject.x)
    if reason := _why_unmeasurable(subject, point):
        report = Report("inconclusive", reason)
    elif not (report := _compare(subject, point)) and not _is_deterministic(subject, point, 8):
        report = Report("inconclusive", _NOT_DETERMINISTIC)
    if report.output is None:
        report.output = _output(point)
    return report


def _output(point: Point) -> Any:
    return point.outputs[0] if len(point.outputs) == 1 else point.outputs or None


_NOT_DETERMINISTIC = (
    "not deterministic: two calls with the same inputs gave different results. Draw random "
    "numbers with tinygrad_mlp, which holds them fixed, or seed NumPy inside the function."
)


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
        comparison = Comparison(subject)
    except MisshapenGradient as error:
        found = diagnose_shape(error.shape, error.variable.shape)
        culprit = _by_hand(subject, Culprit("", error.variable.name, None, None, None, *found))
        return Report("wrong", f"the gradient of {error.variable.name} is misshapen.", culprit)
    except ShapeError:
        blamed = OpAudit(subject, point).culprit() if isinstance(subject, GraphSubject) else None
        if blamed is None:
            raise
        return Report("wrong", f"the rule of {blamed.op} gives the wrong shape.", blamed)
    comparison.run(rounds=4 if isinstance(subject, NumpySubject) and point.x.size < 10_000 else 1)
    return _Investigation(comparison).conclude()


def _by_hand(subject: Subject, culprit: Culprit) -> Culprit:
    """Blame a hand-written gradient, or the forward function if that dropped an input."""
    assert isinstance(subject, NumpySubject)
    function = subject.fn if culprit.mistake == "unused in forward" else subject.grad
    code = getattr(inspect.unwrap(function), "__code__", None)
    site = code and Site(code.co_filename, code.co_firstlineno, code.co_name)
    return dataclasses.replace(culprit, op=name_of(function), site=site)


class _Investigation:
    """Turns a comparison into a report, running further checks where it is not conclusive."""

    def __init__(self, comparison: Comparison, nearby: bool = False) -> None:
        self.comparison, self.nearby = comparison, nearby
        self.subject = comparison.subject
        self.graph = self.subject if isinstance(self.subject, GraphSubject) else None
        self.results = list(comparison.results.values())

    def conclude(self) -> Report:
        comparison = self.comparison
        if mismatch := comparison.mismatch:
            return self._explain(mismatch)
        unsettled = comparison.outcome > Outcome.KINK or comparison.partial
        if not (unsettled or comparison.imprecise):
            return self._passed()
        # Single ops can be checked where the whole function cannot.
        audit = OpAudit(self.graph, comparison.point) if self.graph else None
        if audit and (culprit := audit.culprit(custom_only=unsettled)):
            return self._report("wrong", f"the rule of {culprit.op} is wrong.", culprit)
        return self._unsettled() if unsettled else self._below_resolution(audit)

    def _report(self, verdict: Verdict, reason: str, culprit: Culprit | None = None) -> Report:
        rows = [
            Row(v.name, v.shape, _row_verdict(t, verdict), t.largest, t.error, t.detectable)
            for v, t in self.comparison.results.items()
        ]
        method = "full Jacobian" if self.comparison.full else "random projections"
        return Report(verdict, reason, culprit, rows, method, output=_output(self.comparison.point))

    def _where(self, element: int | None = None) -> str:
        if element is None:
            element = max(self.results, key=lambda result: result.outcome).element
        if element is None:
            return "some elements"
        variable = self.subject.variable_of(element)
        return f"{variable.name}{list(variable.locate(element)) or ''}"

    def _passed(self) -> Report:
        limit = max(result.detectable for result in self.results)
        sure = f"An error of {limit:.1e} in any one entry would have been found."
        if self.comparison.outcome == Outcome.KINK:
            between = "the gradient lies between the one-sided slopes"
            return self._report("kink", f"at {self._where()}, {between}. Elsewhere, a{sure[1:]}")
        return self._report("ok", f"the gradient agrees with the measured slopes. {sure}")

    def _explain(self, mismatch: Mismatch) -> Report:
        """The gradient differs from a slope. Find out whose fault that is."""
        comparison, graph = self.comparison, self.graph
        output = "" if mismatch.output is None else f" of output element {mismatch.output}"
        reason = (
            f"the gradient{output if comparison.y.size > 1 else ''} for "
            f"{self._where(mismatch.element)} is {mismatch.claimed:.8g}, but the slope is "
            f"{mismatch.measured:.8g} ± {mismatch.tolerance:.0e}."
        )
        name = self.subject.variable_of(mismatch.element).name
        if graph is None:
            culprit = _by_hand(self.subject, describe(comparison, mismatch, "", name))
            return self._report("wrong", reason, culprit)

        audit = OpAudit(graph, comparison.point, mismatch.element)
        kinked = comparison.kinked or any(map(on_kink, audit.nodes))
        blamed = audit.culprit(custom_only=True)
        if not kinked:
            blamed = blamed or find_cut(graph, comparison.point, mismatch)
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
        if kinked and (blamed := find_cut(graph, comparison.point, mismatch)):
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

    def _look_nearby(self, what: str) -> Report:
        for distance in (1e-2, 1e-5):
            x = self.comparison.nudged(distance)
            try:
                if _why_unmeasurable(self.subject, self.subject.at(x)):
                    continue
            except (ValueError, ArithmeticError):  # that was outside the domain
                continue
            report = _Investigation(Comparison(self.subject, x).run(), nearby=True).conclude()
            if report.verdict == "wrong":
                report.reason = f"just beside these inputs, {report.reason}"
                return report
            if report:
                for result, row in zip(self.results, report.rows, strict=True):
                    result.error, result.detectable = row.error, row.detectable
                return self._report("kink", f"{what}. Just beside it, the gradient is right.")
        return self._too_noisy(f"the slopes for {self._where()} do not settle, here or nearby")

    def _below_resolution(self, audit: OpAudit | None) -> Report:
        """Some gradients are too small to be seen in the function's values."""
        worst = max(self.comparison.imprecise, key=lambda result: result.detectable)
        negligible, seen = worst.detectable <= NEGLIGIBLE, self.comparison.seen
        doubts_custom_op = audit is not None and any(map(is_custom, audit.undecided))
        if negligible and seen and not doubts_custom_op:
            return self._passed()
        if audit is not None and not doubts_custom_op:
            flat = not self.comparison.claimed.any()
            trace: Any = self.comparison.point.trace
            whole = not (trace.policy.cuts or trace.escapes)
            if negligible or (whole and (seen or flat or not audit.undecided)):
                report = self._passed()
                report.reason += " Entries that rounding hides were checked op by op."
                return report
        return self._too_noisy(
            f"the gradient for {worst.variable.name} is at most {worst.largest:.1e}, and slopes "
            f"can be measured only to {worst.detectable:.1e}"
        )


def _named(audit: OpAudit) -> str:
    node: Any = audit.undecided[0]
    return f"{node.op.name} at {node.site}"


def _row_verdict(result: VariableResult, overall: Verdict) -> Verdict:
    if result.outcome == Outcome.AGREES:
        return "inconclusive" if result.imprecise and overall == "inconclusive" else "ok"
    if result.outcome == Outcome.KINK or overall == "kink":
        return "kink"
    return "wrong" if result.outcome == Outcome.DIFFERS and overall == "wrong" else "inconclusive"
