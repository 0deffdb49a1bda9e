"""The losses as modules. Call one with ``(input, target)``."""

from __future__ import annotations

from dataclasses import KW_ONLY
from typing import Any

from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.nn import functional as F
from tinygrad_mlp.nn.arguments import check_choice
from tinygrad_mlp.nn.functional.losses import REDUCTIONS
from tinygrad_mlp.nn.layers.configured import Configured

__all__ = [
    "BCELoss",
    "BCEWithLogitsLoss",
    "CrossEntropyLoss",
    "HuberLoss",
    "KLDivLoss",
    "L1Loss",
    "MSELoss",
    "NLLLoss",
    "SmoothL1Loss",
]


class _Loss(Configured):
    """A loss function with settings. Its weights are kept as buffers."""

    _reductions = REDUCTIONS

    def __post_init__(self: Any) -> None:
        check_choice("reduction", self.reduction, self._reductions)
        for name, value in self._settings().items():
            if name in ("weight", "pos_weight"):
                self.register_buffer(name, value)

    @classmethod
    def _refuse_data(cls, args: tuple[Any, ...]) -> None:
        if len(args) == 2 and isinstance(args[0], Tensor):
            raise TypeError(
                f"{cls.__name__}(...) makes a loss function. The data comes later, as in "
                f"{cls.__name__}()(output, target)."
            )

    def forward(self, input: Any, target: Any) -> Tensor:  # type: ignore[override]
        """The loss of ``input`` against ``target``."""
        return type(self)._function(input, target, **self._settings())

    def extra_repr(self) -> str:
        """The settings, without the reduction and the weights."""
        shown = [name for name in self._shown if name not in ("reduction", *self._persistent)]
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)


class MSELoss(_Loss, function=F.mse_loss):
    """The squared error."""

    _: KW_ONLY
    reduction: str = "mean"


class L1Loss(_Loss, function=F.l1_loss):
    """The absolute error."""

    _: KW_ONLY
    reduction: str = "mean"


class HuberLoss(_Loss, function=F.huber_loss):
    """Half the squared error up to ``delta``, and a line beyond."""

    reduction: str = "mean"
    delta: float = 1.0


class SmoothL1Loss(_Loss, function=F.smooth_l1_loss):
    """The absolute error, rounded off within ``beta`` of zero."""

    _: KW_ONLY
    reduction: str = "mean"
    beta: float = 1.0


class BCELoss(_Loss, function=F.binary_cross_entropy):
    """Binary cross-entropy of probabilities."""

    weight: Any = None
    _: KW_ONLY
    reduction: str = "mean"


class BCEWithLogitsLoss(_Loss, function=F.binary_cross_entropy_with_logits):
    """Binary cross-entropy of logits, exact for logits of any size."""

    weight: Any = None
    _: KW_ONLY
    reduction: str = "mean"
    pos_weight: Any = None


class KLDivLoss(_Loss, function=F.kl_div):
    """The Kullback-Leibler divergence. See ``F.kl_div``."""

    _reductions = (*REDUCTIONS, "batchmean")
    _: KW_ONLY
    reduction: str = "mean"
    log_target: bool = False


class NLLLoss(_Loss, function=F.nll_loss):
    """Cross-entropy of log-probabilities against labels."""

    weight: Any = None
    _: KW_ONLY
    ignore_index: int = -100
    reduction: str = "mean"


class CrossEntropyLoss(_Loss, function=F.cross_entropy):
    """Cross-entropy of logits against labels or probabilities. See ``F.cross_entropy``."""

    weight: Any = None
    _: KW_ONLY
    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0
