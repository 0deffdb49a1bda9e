"""Schedules that move the rate between levels, along lines or cosine waves."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tinygrad_mlp.optim.lr_scheduler.base import LRScheduler, per_group, require
from tinygrad_mlp.optim.optimizer import Optimizer
from tinygrad_mlp.optim.rules import FirstOrder


def _cosine(start: float, end: float, share: float) -> float:
    """The point ``share`` of the way along half a cosine wave from ``start`` to ``end``."""
    return end + (start - end) / 2 * (math.cos(math.pi * share) + 1)


def _linear(start: float, end: float, share: float) -> float:
    return (end - start) * share + start


class CosineAnnealingWarmRestarts(LRScheduler):
    """Cosine annealing that starts again after ``T_0`` epochs, then ``T_mult`` times as many."""

    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        require(T_0 >= 1 and T_mult >= 1, f"T_0 and T_mult must be at least 1: {T_0}, {T_mult}.")
        self.T_0, self.T_mult, self.eta_min = T_0, T_mult, eta_min
        #: The length of the present wave, and how far into it the schedule is.
        self.T_i, self.T_cur = T_0, 0.0
        super().__init__(optimizer, last_epoch)

    def _jump(self, epoch: float) -> None:
        require(epoch >= 0, f"The epoch cannot be negative, as {epoch} is.")
        self.last_epoch = math.floor(epoch)
        self._set_rates(self._rates_at(epoch))

    def get_lr(self) -> list[float]:
        """The rates for this epoch."""
        return self._rates_at(self.last_epoch + (self.T_cur % 1 if self.last_epoch else 0))

    def _rates_at(self, epoch: float) -> list[float]:
        self.T_i, self.T_cur = self.T_0, epoch % self.T_0 if self.T_mult == 1 else epoch
        while self.T_cur >= self.T_i:
            self.T_i, self.T_cur = self.T_i * self.T_mult, self.T_cur - self.T_i
        return [_cosine(base, self.eta_min, self.T_cur / self.T_i) for base in self.base_lrs]


class _WithMomentum(LRScheduler):
    """A schedule that may move the momentum, or Adam's first beta, against the rate."""

    def _initial_rates(self) -> list[float]:
        return self.base_lrs  # its own arguments say where it starts

    def _cycle_momentum(self, optimizer: Optimizer, cycle: bool, low: Any, high: Any) -> None:
        self.cycle_momentum = cycle
        if not cycle:
            return
        require(
            "momentum" in optimizer.defaults or "betas" in optimizer.defaults,
            f"{type(optimizer).__name__} has no momentum or betas. Pass cycle_momentum=False.",
        )
        self.use_beta1 = "betas" in optimizer.defaults
        self.base_momentums = per_group("base_momentum", low, optimizer)
        self.max_momentums = per_group("max_momentum", high, optimizer)
        if isinstance(optimizer, FirstOrder) and all(self.base_momentums + self.max_momentums):
            key = "betas" if self.use_beta1 else "momentum"
            optimizer.live_settings = tuple(dict.fromkeys([*optimizer.live_settings, key]))

    def _set_momentum(self, height: float) -> None:
        """``height`` is 0 where the rate is at its lowest, and 1 at its highest."""
        if not self.cycle_momentum:
            return
        groups = self.optimizer.param_groups
        for group, low, high in zip(groups, self.base_momentums, self.max_momentums, strict=False):
            momentum = _linear(high, low, height)
            if self.use_beta1:
                group["betas"] = (momentum, *group["betas"][1:])
            else:
                group["momentum"] = momentum

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take over what ``state_dict()`` gave, and set the momentum that goes with it."""
        super().load_state_dict(state_dict)
        self.get_lr()


class CyclicLR(_WithMomentum):
    """Move the rate from ``base_lr`` to ``max_lr`` and back, again and again (Smith, 2017).

    Step it after each batch. In ``mode`` "triangular2" each cycle is half as high as the last, and
    in "exp_range" the height is scaled by ``gamma`` at each step. ``scale_fn`` replaces both.
    """

    _unsaved = ("optimizer", "_scale_fn")

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: float | Sequence[float],
        max_lr: float | Sequence[float],
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.8,
        max_momentum: float | Sequence[float] = 0.9,
        last_epoch: int = -1,
    ) -> None:
        modes = ("triangular", "triangular2", "exp_range")
        require(mode in modes or scale_fn is not None, f"mode is one of {modes}, not {mode!r}.")
        down = step_size_up if step_size_down is None else step_size_down
        require(step_size_up > 0 and down >= 0, "step_size_up must be above 0, and down 0 or more.")
        self.total_size = step_size_up + down
        self.step_ratio = step_size_up / self.total_size
        self.mode, self.gamma, self.scale_mode, self._scale_fn = mode, gamma, scale_mode, scale_fn
        self.base_lrs = per_group("base_lr", base_lr, optimizer)
        self.max_lrs = per_group("max_lr", max_lr, optimizer)
        self._cycle_momentum(optimizer, cycle_momentum, base_momentum, max_momentum)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """The rates for this step."""
        done, steps = divmod(self.last_epoch, self.total_size)
        share, peak = steps / self.total_size, self.step_ratio
        height = share / peak if share <= peak else (1 - share) / (1 - peak)
        if self._scale_fn is not None:
            height *= self._scale_fn(done + 1 if self.scale_mode == "cycle" else self.last_epoch)
        elif self.mode != "triangular":
            height *= 0.5**done if self.mode == "triangular2" else self.gamma**self.last_epoch
        self._set_momentum(height)
        return [_linear(*ends, height) for ends in zip(self.base_lrs, self.max_lrs, strict=True)]


class OneCycleLR(_WithMomentum):
    """Raise the rate to ``max_lr``, then lower it to nearly 0 (Smith and Topin, 2019).

    Step it after each batch. It starts at ``max_lr / div_factor``, peaks after ``pct_start`` of
    the steps, and ends ``final_div_factor`` times lower than it began.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        if total_steps is None:
            total_steps = max(epochs or 0, 0) * (steps_per_epoch or 0)
        require(total_steps >= 1, "OneCycleLR needs total_steps, or epochs and steps_per_epoch.")
        require(0 <= pct_start <= 1, f"pct_start must be from 0 to 1, not {pct_start}.")
        require(anneal_strategy in ("cos", "linear"), "anneal_strategy is 'cos' or 'linear'.")
        self.total_steps, self.pct_start, self.three_phase = total_steps, pct_start, three_phase
        self.anneal_strategy, self.final_div_factor = anneal_strategy, final_div_factor
        self.max_lrs = per_group("max_lr", max_lr, optimizer)
        self._cycle_momentum(optimizer, cycle_momentum, base_momentum, max_momentum)
        self.base_lrs = [rate / div_factor for rate in self.max_lrs]
        super().__init__(optimizer, last_epoch)

    def _advance_epoch(self) -> None:
        require(
            self.last_epoch < self.total_steps,
            f"OneCycleLR has taken all its {self.total_steps} steps. Give it more total_steps.",
        )
        super()._advance_epoch()

    def get_lr(self) -> list[float]:
        """The rates for this step."""
        peak = self.pct_start * self.total_steps - 1
        edges = [0, peak, *[2 * peak] * self.three_phase, self.total_steps - 1]
        phase = sum(self.last_epoch > edge for edge in edges[1:-1])
        length = edges[phase + 1] - edges[phase]
        share = (self.last_epoch - edges[phase]) / length if length else 1.0
        anneal = _cosine if self.anneal_strategy == "cos" else _linear

        def between(levels: list[float]) -> float:
            """The value now, from those at the edges of the phases."""
            return anneal(levels[phase], levels[phase + 1], share)

        self._set_momentum(between([0, 1, 0, 0]))
        return [
            between([first, top, *[first] * self.three_phase, first / self.final_div_factor])
            for first, top in zip(self.base_lrs, self.max_lrs, strict=True)
        ]


class SWALR(LRScheduler):
    """Move the rate from where it is to ``swa_lr`` over ``anneal_epochs``, and keep it there."""

    def __init__(
        self,
        optimizer: Optimizer,
        swa_lr: float | Sequence[float],
        anneal_epochs: int = 10,
        anneal_strategy: str = "cos",
        last_epoch: int = -1,
    ) -> None:
        require(anneal_strategy in ("cos", "linear"), "anneal_strategy is 'cos' or 'linear'.")
        require(anneal_epochs >= 0, f"anneal_epochs must be 0 or more, not {anneal_epochs}.")
        self.swa_lrs = per_group("swa_lr", swa_lr, optimizer)
        self.anneal_epochs, self.anneal_strategy = anneal_epochs, anneal_strategy
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """The rates for this epoch."""
        if self.last_epoch >= self.anneal_epochs:
            return self.swa_lrs
        if self._resuming or not self.last_epoch:
            return self._scaled(1)
        anneal = _cosine if self.anneal_strategy == "cos" else _linear
        before, now = (anneal(1, 0, (self.last_epoch - i) / self.anneal_epochs) for i in (1, 0))
        pairs = zip(self._scaled(1), self.swa_lrs, strict=True)
        return [goal + (rate - goal) * now / before for rate, goal in pairs]
