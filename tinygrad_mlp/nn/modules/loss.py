"""The losses as modules. Call one with ``(input, target)``, unless it says otherwise."""

from __future__ import annotations

from dataclasses import KW_ONLY, InitVar
from typing import Any

from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.nn import functional as F
from tinygrad_mlp.nn.arguments import (
    check_choice,
)
from tinygrad_mlp.nn.functional.losses import REDUCTIONS, chosen_reduction
from tinygrad_mlp.nn.modules.configured import Configured

__all__ = [
    "BCELoss",
    "BCEWithLogitsLoss",
    "CTCLoss",
    "CosineEmbeddingLoss",
    "CrossEntropyLoss",
    "GaussianNLLLoss",
    "HingeEmbeddingLoss",
    "HuberLoss",
    "KLDivLoss",
    "L1Loss",
    "MSELoss",
    "MarginRankingLoss",
    "MultiLabelMarginLoss",
    "MultiLabelSoftMarginLoss",
    "MultiMarginLoss",
    "NLLLoss",
    "PoissonNLLLoss",
    "SmoothL1Loss",
    "SoftMarginLoss",
    "TripletMarginLoss",
    "TripletMarginWithDistanceLoss",
]


class _Loss(Configured):
    """A loss function with settings. Its weights are kept as buffers."""

    _shown = ("reduction",)
    _reductions = REDUCTIONS

    def __init__(
        self, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
    ) -> None:
        self.reduction = reduction
        _Loss.__post_init__(self, size_average, reduce)

    def __post_init__(self, size_average: bool | None = None, reduce: bool | None = None) -> None:
        self.reduction = chosen_reduction(self.reduction, size_average, reduce)
        if type(self).__module__ == "tinygrad_mlp.nn":  # a subclass may know other reductions
            check_choice("reduction", self.reduction, self._reductions)
        for name, value in self._settings().items():
            if name in ("weight", "pos_weight"):
                self.register_buffer(name, value)

    @classmethod
    def _refuse_data(cls, args: tuple[Any, ...]) -> None:
        if len(args) == 2 and isinstance(args[0], Tensor) and not isinstance(args[1], bool | None):
            raise TypeError(
                f"{cls.__name__}(...) makes a loss function. The data comes later, as in "
                f"{cls.__name__}()(output, target)."
            )

    def forward(self, input: Any, target: Any) -> Tensor:  # type: ignore[override]
        """The loss of ``input`` against ``target``."""
        return type(self)._function(input, target, **self._settings())

    def extra_repr(self) -> str:
        """The settings, without the reduction and the weights."""
        shown = [name for name in self._shown if name not in ("reduction", *self._buffer_is_saved)]
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)


class _WeightedLoss(_Loss):
    def __init__(
        self,
        weight: Any = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.register_buffer("weight", weight)


class _LossOfMany(_Loss):
    def forward(self, *inputs: Any, **named: Any) -> Tensor:
        """The loss of the inputs that the function takes."""
        return type(self)._function(*inputs, **named, **self._settings())


class MSELoss(_Loss, function=F.mse_loss):
    """The squared error."""


class L1Loss(_Loss, function=F.l1_loss):
    """The absolute error."""


class HuberLoss(_Loss, function=F.huber_loss):
    """Half the squared error up to ``delta``, and a line beyond."""

    reduction: str = "mean"
    delta: float = 1.0


class SmoothL1Loss(_Loss, function=F.smooth_l1_loss):
    """The absolute error, rounded off within ``beta`` of zero."""

    size_average: InitVar[bool | None] = None
    reduce: InitVar[bool | None] = None
    reduction: str = "mean"
    beta: float = 1.0


class PoissonNLLLoss(_Loss, function=F.poisson_nll_loss):
    """Minus the Poisson log-likelihood of counts. See ``F.poisson_nll_loss``."""

    log_input: bool = True
    full: bool = False
    size_average: InitVar[bool | None] = None
    eps: float = 1e-8
    reduce: InitVar[bool | None] = None
    reduction: str = "mean"

    def forward(self, log_input: Any, target: Any) -> Tensor:  # type: ignore[override]
        """The loss of the rates, or their logarithms, against the counts."""
        return super().forward(log_input, target)


class GaussianNLLLoss(_LossOfMany, function=F.gaussian_nll_loss):
    """Minus the normal log-likelihood. Call it with ``(input, target, var)``."""

    _: KW_ONLY
    full: bool = False
    eps: float = 1e-6
    reduction: str = "mean"


class BCELoss(_WeightedLoss, function=F.binary_cross_entropy):
    """Binary cross-entropy of probabilities."""

    weight: Any = None
    size_average: InitVar[bool | None] = None
    reduce: InitVar[bool | None] = None
    reduction: str = "mean"


class BCEWithLogitsLoss(_Loss, function=F.binary_cross_entropy_with_logits):
    """Binary cross-entropy of logits, exact for logits of any size."""

    weight: Any = None
    size_average: InitVar[bool | None] = None
    reduce: InitVar[bool | None] = None
    reduction: str = "mean"
    pos_weight: Any = None


class KLDivLoss(_Loss, function=F.kl_div):
    """The Kullback-Leibler divergence. See ``F.kl_div``."""

    _reductions = (*REDUCTIONS, "batchmean")
    size_average: InitVar[bool | None] = None
    reduce: InitVar[bool | None] = None
    reduction: str = "mean"
    log_target: bool = False


class NLLLoss(_WeightedLoss, function=F.nll_loss):
    """Cross-entropy of log-probabilities against labels."""

    weight: Any = None
    size_average: InitVar[bool | None] = None
    ignore_index: int = -100
    reduce: InitVar[bool | None] = None
    reduction: str = "mean"


class CrossEntropyLoss(_WeightedLoss, function=F.cross_entropy):
    """Cross-entropy of logits against labels or probabilities. See ``F.cross_entropy``."""

    weight: Any = None
    size_average: InitVar[bool | None] = None
    ignore_index: int = -100
    reduce: InitVar[bool | None] = None
    reduction: str = "mean"
    label_smoothing: float = 0.0


class CTCLoss(_LossOfMany, function=F.ctc_loss):
    """Call it with ``(log_probs, targets, input_lengths, target_lengths)``. See ``F.ctc_loss``."""

    blank: int = 0
    reduction: str = "mean"
    zero_infinity: bool = False


class SoftMarginLoss(_Loss, function=F.soft_margin_loss):
    """The logistic loss, for targets of 1 and -1."""


class MultiLabelSoftMarginLoss(_WeightedLoss, function=F.multilabel_soft_margin_loss):
    """Binary cross-entropy of logits, averaged over the last axis."""

    weight: Any = None
    size_average: InitVar[bool | None] = None
    reduce: InitVar[bool | None] = None
    reduction: str = "mean"


class MultiMarginLoss(_WeightedLoss, function=F.multi_margin_loss):
    """The hinge loss of the right class against each of the others."""

    p: int = 1
    margin: float = 1.0
    weight: Any = None
    size_average: InitVar[bool | None] = None
    reduce: InitVar[bool | None] = None
    reduction: str = "mean"


class MultiLabelMarginLoss(_Loss, function=F.multilabel_margin_loss):
    """The hinge loss of each right class against each wrong one."""


class HingeEmbeddingLoss(_Loss, function=F.hinge_embedding_loss):
    """A distance where the target is 1, and what it lacks of ``margin`` where it is -1."""

    margin: float = 1.0
    size_average: InitVar[bool | None] = None
    reduce: InitVar[bool | None] = None
    reduction: str = "mean"


class MarginRankingLoss(_LossOfMany, function=F.margin_ranking_loss):
    """``max(0, margin - y (x1 - x2))``. Call it with ``(input1, input2, target)``."""

    margin: float = 0.0
    size_average: InitVar[bool | None] = None
    reduce: InitVar[bool | None] = None
    reduction: str = "mean"


class CosineEmbeddingLoss(_LossOfMany, function=F.cosine_embedding_loss):
    """A loss on the angle of two vectors. Call it with ``(input1, input2, target)``."""

    margin: float = 0.0
    size_average: InitVar[bool | None] = None
    reduce: InitVar[bool | None] = None
    reduction: str = "mean"


class TripletMarginLoss(_LossOfMany, function=F.triplet_margin_loss):
    """A loss on two distances. Call it with ``(anchor, positive, negative)``."""

    margin: float = 1.0
    p: float = 2.0
    eps: float = 1e-6
    swap: bool = False
    size_average: InitVar[bool | None] = None
    reduce: InitVar[bool | None] = None
    reduction: str = "mean"


class TripletMarginWithDistanceLoss(_LossOfMany, function=F.triplet_margin_with_distance_loss):
    """``TripletMarginLoss``, with any function as the distance."""

    _: KW_ONLY
    distance_function: Any = None
    margin: float = 1.0
    swap: bool = False
    reduction: str = "mean"
