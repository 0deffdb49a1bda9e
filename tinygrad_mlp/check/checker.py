"""``gradcheck``: compares a gradient with finite differences."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.check.by_hand.conventions import (
    Convention,
    HessianProduct,
    ValueAndGradient,
    convention_of,
)
from tinygrad_mlp.check.numeric.arguments import as_arguments
from tinygrad_mlp.check.numeric.flat_function import GraphSubject
from tinygrad_mlp.check.report import GradcheckError, Report
from tinygrad_mlp.check.subjects import subject_of
from tinygrad_mlp.check.verdicts import check
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.support import progress, tree
from tinygrad_mlp.transforms.derivatives import grad as gradient_of


def gradcheck(
    fn: Callable[..., Any],
    inputs: Any = (),
    raise_exception: bool = True,
    *,
    grad: Callable[..., Any] | bool | None = None,
    backward: Callable[..., Any] | None = None,
    hess: Callable[..., Any] | None = None,
    hessp: Callable[..., Any] | None = None,
    order: int = 1,
) -> Report:
    """Check the gradient of ``fn`` at ``inputs`` against finite differences, in float64.

    There is no step or tolerance to choose: the checker estimates its own error. It leaves inputs,
    parameters, ``.grad``, running statistics and random state as they were.

    Args:
        fn: A function or a Module: ours, PyTorch's or JAX's. It may return several tensors,
            nested in any way.
        inputs: A tuple of arguments, or a single one. They may be nested. The tensors that
            require grad are checked, and so are the parameters of any Module here or in ``fn``.
            If there are none, every floating-point input is.
        raise_exception: Raise ``GradcheckError`` unless the verdict is "ok", "close" or "kink".
        grad: A hand-written gradient of ``fn``, which is then a plain NumPy function. It takes the
            same arguments, and returns a gradient (or None) for each, or a dict of them by name.
            True says that ``fn`` itself returns ``(loss, gradients)``.
        backward: A hand-written backward pass, for ``out, cache = fn(*inputs)`` and
            ``backward(dout, cache)``. It may also store its gradients in its object.
        hess: A hand-written Hessian for the first argument: ``hess(x, *args)``.
        hessp: Its product with a vector: ``hessp(x, p, *args)``.
        order: Check the derivatives up to this order.
    """
    convention, args = convention_of(fn, grad, backward), as_arguments(inputs)
    if not isinstance(order, int | np.integer) or order < 1:
        raise ValueError(f"order must be a whole number from 1 up, not {order!r}.")
    if convention and order > 1:
        raise ValueError(
            "grad= and backward= give the first derivative. Pass a second one as hess= or hessp=."
        )
    hessians = _hessians(fn, convention, hess, hessp)
    with progress.shown("gradcheck"):
        report = _up_to(order, fn, args, convention)
        for second in hessians:
            if report:
                with subject_of(second.fn, args, convention=second) as subject:
                    higher = _after(report, check(subject), order=2)
                higher.backward = f"{report.backward}, and its derivative, {subject.name}"
                report = dataclasses.replace(higher, unchecked=report.unchecked)
    if raise_exception and not report:
        raise GradcheckError(report)
    return report


def _up_to(
    order: int, fn: Callable[..., Any], args: tuple[Any, ...], convention: Convention | None
) -> Report:
    with subject_of(fn, args, convention=convention) as subject:
        first = report = check(subject)
        is_pair = isinstance(subject, GraphSubject) and _returns_a_gradient(subject)
        while report and report.order < order:
            subject = subject.derivative(np.random.default_rng(report.order))
            report = _after(report, check(subject), report.order + 1)
    report.unchecked = first.unchecked
    return _as_value_and_gradient(report, fn, args) if report and is_pair else report


def _after(lower: Report, higher: Report, order: int) -> Report:
    """The report on a higher derivative, which keeps any reservation about the one before."""
    higher.order = order
    if higher.verdict == "ok" and lower.verdict != "ok":
        higher.verdict, higher.reason = lower.verdict, lower.reason
    return higher


def _hessians(fn: Any, first: Convention | None, hess: Any, hessp: Any) -> list[Convention]:
    """Each hand-written second derivative, with the gradient as its function."""
    if not all(given is None or callable(given) for given in (hess, hessp)):
        raise ValueError("hess= and hessp= take functions, as scipy.optimize.minimize does.")
    if (hess or hessp) and first and type(first) not in (Convention, ValueAndGradient):
        raise ValueError("hess= and hessp= go with grad=, and not with backward=.")

    def gradient(x: Any, *others: Any) -> Any:
        if first is None:
            return gradient_of(fn)(x, *others)
        found = first.rule(x, *others)
        found = found[1] if isinstance(first, ValueAndGradient) else found
        return found[0] if others and isinstance(found, tuple) else found

    kinds: Any = (Convention, hess), (HessianProduct, hessp)
    return [kind(gradient, rule, is_hessian=True) for kind, rule in kinds if rule]


def _returns_a_gradient(subject: GraphSubject) -> bool:
    """Whether the result is a number, and then arrays with the shapes of some of the inputs."""
    point = subject.first
    value, *others = [y.shape for y in point.outputs]
    shapes = [variable.shape for variable in subject.variables]
    return (
        point.is_tuple and not value and bool(others) and all(shape in shapes for shape in others)
    )


def _as_value_and_gradient(report: Report, fn: Any, args: Sequence[Any]) -> Report:
    """``grad=True`` may have been forgotten, and then only our own gradient has been checked."""
    guess = "the function seems to return (loss, gradients)"
    if not any(isinstance(x, Tensor) for x in tree.leaves(args)):
        with contextlib.suppress(Exception):  # then it is no NumPy function after all
            other = _up_to(1, fn, tuple(args), ValueAndGradient(fn, fn))
            if other:
                other.reason = f"{guess}, and was checked as with grad=True: {other.reason}"
                return other
            report.verdict = "inconclusive"
            report.reason = (
                f"nothing to compare: {guess}, and those gradients do not pass. Say grad=True to "
                "see why. If they are only more outputs, return them in a list or a dict."
            )
            return report
    report.reason += f" But {guess}. To check those gradients, say grad=True."
    return report
