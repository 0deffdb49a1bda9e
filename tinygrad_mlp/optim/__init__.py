"""Optimisers and learning-rate schedules."""

from typing import TYPE_CHECKING, Any

from tinygrad_mlp.optim import lr_scheduler
from tinygrad_mlp.optim.adam import Adam, Adamax, AdamW, NAdam, RAdam
from tinygrad_mlp.optim.lbfgs import LBFGS
from tinygrad_mlp.optim.matrix_rules import Adafactor, Muon
from tinygrad_mlp.optim.optimizer import Optimizer
from tinygrad_mlp.optim.rules import ASGD, SGD, Adadelta, Adagrad, RMSprop, Rprop
from tinygrad_mlp.support.locks import load as _load
from tinygrad_mlp.support.publishing import publish as _publish

__all__ = [
    "ASGD",
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Muon",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "Rprop",
    "lr_scheduler",
]
_publish(__name__)

if TYPE_CHECKING:
    from tinygrad_mlp.optim import swa_utils
else:  # to a type checker, this would make every name valid

    def __getattr__(name: str) -> Any:
        if name != "swa_utils":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _load(f"{__name__}.{name}")  # on first use, as it needs all of nn
