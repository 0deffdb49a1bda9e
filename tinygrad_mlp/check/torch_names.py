"""``torch.autograd``'s two checks, which take its arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.passes import grad
from tinygrad_mlp.check import checker
from tinygrad_mlp.check.numeric.arguments import as_arguments
from tinygrad_mlp.check.numeric.flat_function import Subject, float_outputs, weights
from tinygrad_mlp.check.report import GradcheckError, Report
from tinygrad_mlp.check.subjects import subject_of

_STEP_AND_TOLERANCES = {"eps": 1e-6, "atol": 1e-5, "rtol": 1e-3}
#: These choose among PyTorch's ways to differentiate. Here all come from one set of rules.
_NEEDLESS = frozenset(
    "masked check_undefined_grad check_grad_dtypes check_batched_grad check_batched_forward_grad "  # noqa: SIM905
    "check_forward_ad check_backward_ad check_fwd_over_rev check_rev_over_rev "
    "gen_non_contig_grad_outputs".split()
)


def gradcheck(
    func: Callable[..., Any],
    inputs: Any = (),
    raise_exception: bool = True,
    *,
    nondet_tol: float = 0.0,
    fast_mode: bool = False,
    **options: Any,
) -> Report:
    """``tg.gradcheck``, or PyTorch's test if ``eps``, ``atol`` or ``rtol`` is given.

    That test is in float64 too. With ``fast_mode`` it looks along one random direction.
    """
    given = {name: options.pop(name) for name in _STEP_AND_TOLERANCES if name in options}
    ours = {name: value for name, value in options.items() if name not in _NEEDLESS}
    if not (given or nondet_tol):
        return checker.gradcheck(func, inputs, raise_exception, **ours)
    settings = _STEP_AND_TOLERANCES | given
    if others := [name for name in ours if name != "order"]:
        raise TypeError(f"{others[0]}= does not go with eps, atol or rtol.")
    if not (settings["eps"] > 0 and settings["atol"] >= 0 and settings["rtol"] >= 0):
        raise ValueError(f"eps must be positive, and no tolerance negative: {settings}.")
    with subject_of(func, inputs) as subject:
        report = _at_one_step(subject, fast_mode, **settings)
        while report and (order := report.order) < ours.get("order", 1):
            subject = subject.derivative(np.random.default_rng(order))
            report = _at_one_step(subject, fast_mode, **settings)
            report.order = order + 1
    if not report:
        explained = checker.gradcheck(func, inputs, False, **ours)
        if explained.verdict == "wrong":
            report = explained
        else:
            report.reason += f" With its own steps, tg.gradcheck says {explained.verdict!r}."
    if raise_exception and not report:
        raise GradcheckError(report)
    return report


def _at_one_step(subject: Subject, fast: bool, eps: float, atol: float, rtol: float) -> Report:
    """Compare the Jacobian with central differences, or only one projection of it."""
    point, rng = subject.first, np.random.default_rng(0)

    def directions(size: int) -> np.ndarray:
        if not fast:
            return np.eye(size)
        direction = weights(rng, (1, size))
        return direction / np.linalg.norm(direction)

    upstream, moves = directions(point.y.size), directions(point.x.size)
    claimed = np.array([subject.pullback(point, u)[0] for u in upstream])
    for move in moves:
        change = subject.at(point.x + eps * move).y - subject.at(point.x - eps * move).y
        found, slopes = claimed.reshape(-1, len(move)) @ move, upstream @ change / (2 * eps)
        if (wrong := ~(abs(found - slopes) <= atol + rtol * abs(slopes))).any():
            name = "the inputs" if fast else subject.variable_of(int(move.argmax())).name
            return Report(
                "wrong",
                f"a derivative in {name} is {found[wrong][0]:.8g}, and a step of {eps:g} measures "
                f"{slopes[wrong][0]:.8g}, which is beyond atol={atol:g} and rtol={rtol:g}.",
            )
    return Report("ok", f"a step of {eps:g} agrees to within atol={atol:g} and rtol={rtol:g}.")


def gradgradcheck(
    func: Callable[..., Any], inputs: Any, grad_outputs: Any = None, **options: Any
) -> Report:
    """``gradcheck`` to the second order, for random ``grad_outputs`` unless they are given."""
    if grad_outputs is None:
        return gradcheck(func, inputs, order=2, **options)
    args = as_arguments(inputs)

    def gradients(args: Any, upstream: Any) -> Any:
        variables = [x for x in args if getattr(x, "requires_grad", False)]
        outputs = [y for y in float_outputs(func(*args)) if y.requires_grad]
        return list(grad(outputs, variables, upstream, create_graph=True, materialize_grads=True))

    return gradcheck(gradients, (args, as_arguments(grad_outputs)), **options)
