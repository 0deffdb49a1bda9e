"""When to stop early."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from tinygrad_mlp.utils.data.arrays import check_count


@dataclass(frozen=True)
class EarlyStopping:
    """Has ``fit`` stop once a value has not improved for ``patience`` epochs.

    Args:
        patience: How many epochs in a row may bring no improvement.
        monitor: A name in the history. By default ``val_loss``, or ``loss`` without validation.
        mode: Whether ``"min"`` or ``"max"`` is best. Losses and named metrics need none.
        min_delta: A gain no larger than this does not renew the patience.
        restore_best: Whether the model ends with the weights and buffers of its best epoch.
    """

    patience: int = 10
    monitor: str | None = None
    mode: Literal["min", "max"] | None = None
    min_delta: float = 0.0
    restore_best: bool = True

    def __post_init__(self) -> None:
        check_count("patience", self.patience)
        if self.mode not in ("min", "max", None):
            raise ValueError(f"mode must be 'min' or 'max', not {self.mode!r}.")
        if not self.min_delta >= 0:
            raise ValueError(f"min_delta must be 0 or more, not {self.min_delta}.")


class Monitor:
    """Tracks the monitored value of an ``EarlyStopping`` from epoch to epoch."""

    def __init__(self, rule: EarlyStopping, names: list[str]) -> None:
        self.rule = rule
        self.name = rule.monitor or ("val_loss" if "val_loss" in names else "loss")
        if self.name not in names:
            raise ValueError(
                f"Early stopping cannot monitor {self.name!r}: this run records {names}. "
                "The names with val_ need validation data, and the others need metrics=."
            )
        mode = rule.mode or _MODES.get(self.name.removeprefix("val_"))
        if mode is None:
            raise ValueError(f"Say which {self.name!r} is best, with mode='min' or mode='max'.")
        self._sign = 1 if mode == "min" else -1
        self._best = self._to_beat = math.inf
        self._waited = 0

    def is_best(self, value: float) -> bool:
        """Take note of the next epoch's value, and say whether it is the best so far."""
        value *= self._sign
        self._waited += 1
        if value < self._to_beat:
            self._to_beat, self._waited = value - self.rule.min_delta, 0
        improved = value < self._best
        if improved:
            self._best = value
        return improved

    @property
    def out_of_patience(self) -> bool:
        """Whether to stop."""
        return self._waited >= self.rule.patience


_MODES = {"loss": "min", "mae": "min", "mse": "min", "accuracy": "max"}
