"""``torch.autograd``'s two checks, which take its arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tinygrad_mlp.check import checker
from tinygrad_mlp.check.report import Report

#: These tell PyTorch how to measure. Our checker chooses its own steps, and estimates its error.
_NEEDLESS = frozenset(
    "eps atol rtol nondet_tol fast_mode masked check_undefined_grad check_grad_dtypes "  # noqa: SIM905
    "check_batched_grad check_batched_forward_grad check_forward_ad check_backward_ad "
    "check_fwd_over_rev check_rev_over_rev gen_non_contig_grad_outputs".split()
)


def gradcheck(
    func: Callable[..., Any], inputs: Any = (), raise_exception: bool = True, **options: Any
) -> Report:
    """``tg.gradcheck``. PyTorch's steps, tolerances and modes are accepted, and not used."""
    ours = {name: value for name, value in options.items() if name not in _NEEDLESS}
    return checker.gradcheck(func, inputs, raise_exception, **ours)


def gradgradcheck(
    func: Callable[..., Any], inputs: Any, grad_outputs: Any = None, **options: Any
) -> Report:
    """``gradcheck`` to the second order. It draws its own ``grad_outputs``."""
    return gradcheck(func, inputs, order=2, **options)
