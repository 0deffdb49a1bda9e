"""``LRScheduler``: stepping, saving and resuming a schedule."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from tinygrad_mlp.optim.optimizer import Optimizer
from tinygrad_mlp.trace.hooks import every_call

on_every_call = every_call(changes=lambda scheduler: scheduler.optimizer.param_groups)


def require(condition: bool, message: str) -> None:
    """Raise a ValueError unless ``condition`` holds."""
    if not condition:
        raise ValueError(message)


def per_group(name: str, value: Any, optimizer: Optimizer) -> list[Any]:
    """A setting for each parameter group, from one for all or a list."""
    groups = len(optimizer.param_groups)
    values = list(value) if isinstance(value, list | tuple) else [value] * groups
    require(len(values) == groups, f"{name} has {len(values)} entries for {groups} groups.")
    return values


def _rates(optimizer: Optimizer) -> list[float]:
    return [group["lr"] for group in optimizer.param_groups]


def _untouched(then: list[float], now: list[float]) -> bool:
    """Whether no rate has been set or loaded since, not even to an equal number."""
    return all(a is b for a, b in zip(then, now, strict=False))


class _Start(NamedTuple):
    """An optimiser's rates before and after schedulers were made, so that loading can undo it."""

    #: The rates that the optimiser had from an earlier run, or None if it was new.
    before: list[float] | None
    after: list[float]


_starts: WeakKeyDictionary[Optimizer, _Start] = WeakKeyDictionary()


class LRScheduler:
    """The base of all schedules. A subclass defines ``get_lr``, from ``self.last_epoch``."""

    #: The attributes that are code or belong to others, and so are not saved.
    _unsaved: tuple[str, ...] = ("optimizer",)
    _step_count = 0  # PyTorch's name, which other people's schedules read

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"A scheduler needs an optimiser, not {type(optimizer).__name__}.")
        groups = optimizer.param_groups
        require(
            last_epoch == -1 or all("initial_lr" in group for group in groups),
            "To resume at last_epoch, first load the optimiser's state dict, with 'initial_lr'.",
        )
        before = _rates(optimizer) if all("initial_lr" in group for group in groups) else None
        if (start := _starts.get(optimizer)) and _untouched(start.after, _rates(optimizer)):
            before = start.before  # one of several schedulers that are being made
        self.optimizer, self.last_epoch = optimizer, last_epoch
        for group, rate in zip(groups, self._initial_rates(), strict=True):
            group["initial_lr"] = rate
        self.base_lrs: list[Any] = [group["initial_lr"] for group in groups]
        # A resumed optimiser already has this epoch's rate, which must not be scaled again.
        self._resuming = last_epoch != -1
        self._last_lr = _rates(optimizer)
        self._first_step()
        self._resuming = False
        _starts[optimizer] = _Start(before, _rates(optimizer))

    def _initial_rates(self) -> list[Any]:
        return [group.get("initial_lr", group["lr"]) for group in self.optimizer.param_groups]

    def _first_step(self) -> None:
        """As in PyTorch, a subclass's own ``step`` takes it, unless that needs a metric."""
        try:
            inspect.signature(self.step).bind()
        except TypeError:
            self._advance_epoch()
        else:
            self.step()

    def get_lr(self) -> list[float]:
        """Each group's rate for epoch ``self.last_epoch``."""
        raise NotImplementedError(f"{type(self).__name__} needs a get_lr() method.")

    def get_last_lr(self) -> list[float]:
        """Each group's rate, as this schedule last set it."""
        return list(self._last_lr)

    def step(self, epoch: float | None = None) -> None:
        """Move on by one epoch, or go to ``epoch``."""
        self._take_step(epoch)

    @on_every_call
    def _take_step(self, epoch: float | None) -> None:
        if epoch is None:
            self._advance_epoch()
        else:
            self._jump(epoch)

    def _jump(self, epoch: float) -> None:
        """A rate may follow from the one before, so the way back starts from the first epoch."""
        require(
            epoch >= 0 and epoch == int(epoch),
            f"{type(self).__name__}.step takes a whole epoch or nothing, not {epoch}. Only "
            "ReduceLROnPlateau takes a loss.",
        )
        if epoch < self.last_epoch:
            self._set_rates(self.base_lrs)
            self.last_epoch = -1
        while self.last_epoch < epoch:
            self._advance_epoch()

    def _advance_epoch(self) -> None:
        self.last_epoch += 1
        self._step_count += 1
        self._set_rates(self.get_lr())

    def _set_rates(self, rates: Iterable[float]) -> None:
        self._last_lr = [float(rate) for rate in rates]
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=False):
            group["lr"] = rate

    def _scaled(self, factor: float) -> list[float]:
        factor = 1 if self._resuming else factor
        return [group["lr"] * factor for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        """A copy of the settings and the position."""
        return copy.deepcopy({k: v for k, v in vars(self).items() if k not in self._unsaved})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take over what ``state_dict()`` gave. If it does not fit, nothing changes.

        The optimiser may be loaded before or after this, and before the scheduler is made.
        """
        last_lr, base_lrs = self._last_lr, self.base_lrs
        for scheduler, state in self._checked(state_dict):
            vars(scheduler).update(state)
        start = _starts.get(self.optimizer)
        is_own_state = _untouched(last_lr, self._last_lr)
        if start and not is_own_state and _untouched(start.after, _rates(self.optimizer)):
            # A new optimiser that was given other rates than the saved run's is meant to keep them.
            rates = start.before or (self._last_lr if base_lrs == self.base_lrs else start.after)
            for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
                group["lr"] = rate
            _starts[self.optimizer] = start._replace(after=_rates(self.optimizer))

    def _checked(self, state_dict: Mapping[str, Any]) -> list[tuple[LRScheduler, dict[str, Any]]]:
        """This scheduler and any within it, each with the attributes that it is to take over."""
        missing = [key for key in self.state_dict() if key not in state_dict and key[0] != "_"]
        require(not missing, f"The state dict lacks {missing}. Is it a {type(self).__name__}'s?")
        own = {key: value for key, value in state_dict.items() if key not in self._unsaved}
        return [(self, copy.deepcopy(own))]
