"""Gradient checking, experiments with finite differences, and diagnosis of bad gradients."""

from tinygrad_mlp.check.checker import gradcheck
from tinygrad_mlp.check.complex_step import NotAnalytic
from tinygrad_mlp.check.diagnose.explanation import Explanation, Finding, explain
from tinygrad_mlp.check.experiments import (
    ByLayer,
    Precision,
    Sweep,
    Taylor,
    error_by_layer,
    precision_sweep,
    step_sweep,
    taylor_test,
)
from tinygrad_mlp.check.fuzzing import FuzzError, FuzzResult, fuzz
from tinygrad_mlp.check.report import BackwardVariable, Culprit, GradcheckError, Report, Row
from tinygrad_mlp.check.tables import Table
from tinygrad_mlp.support.callsite import Site
from tinygrad_mlp.support.publishing import publish as _publish

__all__ = [
    "BackwardVariable",
    "ByLayer",
    "Culprit",
    "Explanation",
    "Finding",
    "FuzzError",
    "FuzzResult",
    "GradcheckError",
    "NotAnalytic",
    "Precision",
    "Report",
    "Row",
    "Site",
    "Sweep",
    "Table",
    "Taylor",
    "error_by_layer",
    "explain",
    "fuzz",
    "gradcheck",
    "precision_sweep",
    "step_sweep",
    "taylor_test",
]
_publish(__name__)
