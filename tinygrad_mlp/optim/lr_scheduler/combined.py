"""Schedules that are made of others."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence
from typing import Any

from tinygrad_mlp.optim.lr_scheduler.base import LRScheduler, require
from tinygrad_mlp.optim.lr_scheduler.plateau import ReduceLROnPlateau
from tinygrad_mlp.optim.optimizer import Optimizer


class _Combined(LRScheduler):
    _unsaved = ("optimizer", "_schedulers")

    def _take(self, optimizer: Optimizer, schedulers: Sequence[LRScheduler]) -> None:
        require(
            all(s.optimizer is optimizer and type(s) is not ReduceLROnPlateau for s in schedulers),
            f"{type(self).__name__} takes schedulers of its own optimiser that need no metric.",
        )
        self._schedulers = list(schedulers)

    def state_dict(self) -> dict[str, Any]:
        """The position, and the state of each schedule."""
        return {**super().state_dict(), "_schedulers": [s.state_dict() for s in self._schedulers]}

    def _checked(self, state_dict: Mapping[str, Any]) -> list[tuple[LRScheduler, dict[str, Any]]]:
        saved = state_dict.get("_schedulers", ())
        require(len(saved) == len(self._schedulers), "The state dict is of other schedulers.")
        inner = zip(self._schedulers, saved, strict=True)
        return super()._checked(state_dict) + [p for s, state in inner for p in s._checked(state)]


class SequentialLR(_Combined):
    """One schedule after another. Each starts afresh at its milestone."""

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[LRScheduler],
        milestones: Sequence[int],
        last_epoch: int = -1,
    ) -> None:
        require(
            len(milestones) == len(schedulers) - 1,
            f"{len(schedulers)} schedulers need {len(schedulers) - 1} milestones between them.",
        )
        require(last_epoch == -1, "To resume a SequentialLR, use load_state_dict, not last_epoch.")
        self._take(optimizer, schedulers)
        self._milestones = list(milestones)
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        """The rates for this epoch."""
        current = self._schedulers[bisect.bisect_right(self._milestones, self.last_epoch)]
        if self.last_epoch in (0, *self._milestones):
            self._set_rates(self.base_lrs)
            current.last_epoch = -1
        current._advance_epoch()
        return current.get_last_lr()


class ChainedScheduler(_Combined):
    """Several schedules at once: each step is a step of every one."""

    def __init__(
        self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None
    ) -> None:
        require(len(schedulers) > 0, "ChainedScheduler needs at least one scheduler.")
        self._take(optimizer or schedulers[0].optimizer, schedulers)
        super().__init__(schedulers[0].optimizer)

    def get_lr(self) -> list[float]:
        """The rates for this epoch."""
        for scheduler in self._schedulers if self._step_count > 1 else ():  # each took a first step
            if not self.last_epoch:  # it starts afresh
                scheduler.last_epoch = -1
            scheduler._advance_epoch()
        return self._scaled(1)
