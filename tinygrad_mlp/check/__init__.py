"""Gradient checking, experiments with finite differences, and diagnosis of bad gradients."""

from tinygrad_mlp.check.checker import gradcheck
from tinygrad_mlp.check.report import Culprit, GradcheckError, Report

__all__ = ["Culprit", "GradcheckError", "Report", "gradcheck"]
