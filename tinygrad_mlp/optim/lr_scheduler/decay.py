"""Schedules that scale the rate from epoch to epoch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from tinygrad_mlp.optim.lr_scheduler.base import LRScheduler, per_group, require
from tinygrad_mlp.optim.optimizer import Optimizer


class StepLR(LRScheduler):
    """Multiply the rate by ``gamma`` every ``step_size`` epochs."""

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        require(step_size >= 1, f"step_size must be at least 1, not {step_size}.")
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """The rates for this epoch."""
        due = self.last_epoch > 0 and self.last_epoch % self.step_size == 0
        return self._scaled(self.gamma if due else 1)


class MultiStepLR(LRScheduler):
    """Multiply the rate by ``gamma`` at each of the ``milestones``."""

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        self.milestones, self.gamma = [int(epoch) for epoch in milestones], gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """The rates for this epoch."""
        return self._scaled(self.gamma ** self.milestones.count(self.last_epoch))


class ExponentialLR(LRScheduler):
    """Multiply the rate by ``gamma`` every epoch."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """The rates for this epoch."""
        return self._scaled(self.gamma if self.last_epoch else 1)


class LinearLR(LRScheduler):
    """Scale the rate by a factor that moves in a line over ``total_iters`` epochs: a warm-up."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        require(
            0 < start_factor <= 1 and 0 <= end_factor <= 1,
            f"LinearLR needs 0 < start_factor <= 1 and 0 <= end_factor <= 1, not {start_factor} "
            f"and {end_factor}.",
        )
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """The rates for this epoch."""
        if not 0 < self.last_epoch <= self.total_iters:
            return self._scaled(1 if self.last_epoch else self.start_factor)
        rise = (self.end_factor - self.start_factor) / self.total_iters
        before = self.start_factor + (self.last_epoch - 1) * rise
        return self._scaled(max(1 + rise / before, 0))


class CosineAnnealingLR(LRScheduler):
    """Lower the rate to ``eta_min`` along half a cosine wave of ``T_max`` epochs."""

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        require(T_max >= 1, f"T_max must be at least 1, not {T_max}.")
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """The rates for this epoch."""
        rates, floor = self._scaled(1), self.eta_min
        if self.last_epoch == 0:
            return rates
        before, now = (
            math.cos(math.pi * epoch / self.T_max / 2) ** 2
            for epoch in (self.last_epoch - 1, self.last_epoch)
        )
        at_bottom = (self.last_epoch - 1 - self.T_max) % (2 * self.T_max) == 0
        if self._resuming or at_bottom:  # the current rate says nothing of the wave's height
            starts = [floor] * len(rates) if self._resuming else rates
            return [
                r + (base - floor) * now for r, base in zip(starts, self.base_lrs, strict=False)
            ]
        return [floor + (rate - floor) * now / before for rate in rates]


class LambdaLR(LRScheduler):
    """Set the rate to the first rate times ``lr_lambda(epoch)``: one function, or one a group."""

    _unsaved = ("optimizer", "lr_lambdas")

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self.lr_lambdas = per_group("lr_lambda", lr_lambda, optimizer)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """The rates for this epoch."""
        pairs = zip(self.base_lrs, self.lr_lambdas, strict=True)
        return [base * factor(self.last_epoch) for base, factor in pairs]


class MultiplicativeLR(LambdaLR):
    """Multiply the rate by ``lr_lambda(epoch)`` every epoch: one function, or one a group."""

    def get_lr(self) -> list[float]:
        """The rates for this epoch."""
        if self._resuming or not self.last_epoch:
            return self._scaled(1)
        pairs = zip(self._scaled(1), self.lr_lambdas, strict=True)
        return [rate * factor(self.last_epoch) for rate, factor in pairs]


class ConstantLR(LRScheduler):
    """Scale the rate by ``factor`` for the first ``total_iters`` epochs."""

    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1 / 3,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        require(0 < factor <= 1, f"ConstantLR needs 0 < factor <= 1, not {factor}.")
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """The rates for this epoch."""
        if not self.last_epoch:
            return self._scaled(self.factor)
        return self._scaled(1 / self.factor if self.last_epoch == self.total_iters else 1)


class PolynomialLR(LRScheduler):
    """Scale the rate by ``(1 - epoch / total_iters) ** power``, down to 0."""

    def __init__(
        self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1
    ) -> None:
        self.total_iters, self.power = total_iters, power
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """The rates for this epoch."""
        left = self.total_iters - self.last_epoch
        is_falling = self.last_epoch > 0 and left >= 0
        return self._scaled((left / (left + 1)) ** self.power if is_falling else 1)
