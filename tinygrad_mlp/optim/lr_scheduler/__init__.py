"""Schedules for the learning rate. Call ``step()`` after the optimiser's, per epoch or per batch.

Most work from the current rate, so several can act on one optimiser, and a rate set by hand holds.
"""

from tinygrad_mlp.optim.lr_scheduler.base import LRScheduler
from tinygrad_mlp.optim.lr_scheduler.combined import ChainedScheduler, SequentialLR
from tinygrad_mlp.optim.lr_scheduler.cyclic import CosineAnnealingWarmRestarts, CyclicLR, OneCycleLR
from tinygrad_mlp.optim.lr_scheduler.decay import (
    ConstantLR,
    CosineAnnealingLR,
    ExponentialLR,
    LambdaLR,
    LinearLR,
    MultiplicativeLR,
    MultiStepLR,
    PolynomialLR,
    StepLR,
)
from tinygrad_mlp.optim.lr_scheduler.plateau import ReduceLROnPlateau
from tinygrad_mlp.support.publishing import publish as _publish

__all__ = [
    "ChainedScheduler",
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "CyclicLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "MultiplicativeLR",
    "OneCycleLR",
    "PolynomialLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]
_publish(__name__)

_LRScheduler = LRScheduler  # its name before PyTorch 2.0
