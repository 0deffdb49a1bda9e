"""The schedule that follows a metric."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tinygrad_mlp.core.modes import no_grad
from tinygrad_mlp.optim.lr_scheduler.base import LRScheduler, on_every_call, per_group, require
from tinygrad_mlp.optim.optimizer import Optimizer


class ReduceLROnPlateau(LRScheduler):
    """Multiply the rate by ``factor`` when a metric has not improved for ``patience`` epochs."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        require(mode in ("min", "max"), f"mode is 'min' or 'max', not {mode!r}.")
        require(threshold_mode in ("rel", "abs"), "threshold_mode is 'rel' or 'abs'.")
        require(0 <= factor < 1, f"factor must be from 0 to below 1, not {factor}.")
        self.mode, self.factor, self.patience, self.eps = mode, factor, patience, eps
        self.threshold, self.threshold_mode, self.cooldown = threshold, threshold_mode, cooldown
        self.min_lrs = per_group("min_lr", min_lr, optimizer)
        self.best = math.inf if mode == "min" else -math.inf
        self.num_bad_epochs = self.cooldown_counter = 0
        super().__init__(optimizer)

    def step(self, metrics: Any, epoch: int | None = None) -> None:  # type: ignore[override]
        """Move on by one epoch, whose metric (such as the validation loss) was ``metrics``.

        ``epoch`` has no effect on the rate, as in PyTorch.
        """
        with no_grad():  # the loss is only looked at
            value = float(metrics)
        self._observe(value)

    @on_every_call
    def _observe(self, value: float) -> None:
        sign = 1 if self.mode == "min" else -1
        scale = abs(self.best) if self.threshold_mode == "rel" and math.isfinite(self.best) else 1
        if sign * value < sign * self.best - self.threshold * scale:
            self.best, self.num_bad_epochs = value, 0
        else:
            self.num_bad_epochs += 1
        if self.cooldown_counter:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        self._advance_epoch()
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0

    def get_lr(self) -> list[float]:
        """The rates for this epoch."""
        rates = self._scaled(1)
        if self.num_bad_epochs <= self.patience:
            return rates
        floors = self.min_lrs + self.min_lrs[-1:] * len(rates)  # groups may have been added
        lowered = [max(r * self.factor, floor) for r, floor in zip(rates, floors, strict=False)]
        return [new if r - new > self.eps else r for r, new in zip(rates, lowered, strict=True)]
