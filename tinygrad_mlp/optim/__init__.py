"""Optimisers and learning-rate schedules."""

from tinygrad_mlp.optim import lr_scheduler
from tinygrad_mlp.optim.adam import Adam, Adamax, AdamW, NAdam, RAdam
from tinygrad_mlp.optim.lbfgs import LBFGS
from tinygrad_mlp.optim.optimizer import Optimizer
from tinygrad_mlp.optim.rules import SGD, Adadelta, Adagrad, RMSprop, Rprop
from tinygrad_mlp.support.publishing import publish as _publish

__all__ = [
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "Rprop",
    "lr_scheduler",
]
_publish(__name__)
