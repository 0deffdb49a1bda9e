"""Averaging a model's weights as it trains: equally (Izmailov et al., 2018), or with decay."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tinygrad_mlp.core.errors import check_device
from tinygrad_mlp.core.modes import no_grad
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.functions.construction import tensor
from tinygrad_mlp.nn.modes import in_mode
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.nn.modules.batchnorm import _BatchNorm
from tinygrad_mlp.optim.lr_scheduler.cyclic import SWALR
from tinygrad_mlp.support.publishing import publish as _publish
from tinygrad_mlp.trace.journal import Journal

__all__ = ["SWALR", "AveragedModel", "get_ema_avg_fn", "get_ema_multi_avg_fn", "update_bn"]


class AveragedModel(Module):
    """A copy of ``model``, as ``module``, whose parameters are the average of those it is shown.

    Args:
        avg_fn: ``avg_fn(average, new, count)`` gives the next average. By default, the mean.
        multi_avg_fn: Likewise, but it takes lists of tensors and updates the averages in place.
        use_buffers: Whether to average the buffers too, and not just copy them.
    """

    n_averaged: Tensor

    def __init__(
        self,
        model: Module,
        device: Any = None,
        avg_fn: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None,
        multi_avg_fn: Callable[[list[Tensor], list[Tensor], Tensor], None] | None = None,
        use_buffers: bool = False,
    ) -> None:
        check_device(device)
        if avg_fn is not None and multi_avg_fn is not None:
            raise ValueError("Give avg_fn or multi_avg_fn, but not both.")
        self.module = copy.deepcopy(model)
        self.register_buffer("n_averaged", tensor(0))
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the averaged model."""
        return self.module(*args, **kwargs)

    @no_grad()
    def update_parameters(self, model: Module) -> None:
        """Take the model's present parameters into the average."""
        pairs = list(zip(self.module.parameters(), model.parameters(), strict=True))
        buffers = list(zip(self.module.buffers(), model.buffers(), strict=True))
        pairs += buffers if self.use_buffers else []
        if self.multi_avg_fn is not None:
            self.multi_avg_fn([old for old, _ in pairs], [new for _, new in pairs], self.n_averaged)
        for old, new in pairs:
            average = (
                old if self.multi_avg_fn else (self.avg_fn or _mean)(old, new, self.n_averaged)
            )
            old.copy_(average.where(self.n_averaged > 0, new))
        for old, new in [] if self.use_buffers else buffers:
            old.copy_(new)
        self.n_averaged += 1


def _mean(average: Tensor, new: Tensor, count: Tensor) -> Tensor:
    return average + (new - average) / (count + 1)


def get_ema_avg_fn(decay: float = 0.999) -> Callable[[Tensor, Tensor, Any], Tensor]:
    """An ``avg_fn`` for an exponential moving average."""
    if not 0 <= decay <= 1:
        raise ValueError(f"decay must be from 0 to 1, not {decay}.")
    return lambda average, new, count: decay * average + (1 - decay) * new


def get_ema_multi_avg_fn(decay: float = 0.999) -> Callable[[Any, Any, Any], None]:
    """A ``multi_avg_fn`` for an exponential moving average."""
    decayed = get_ema_avg_fn(decay)

    @no_grad()
    def update(averages: Sequence[Tensor], news: Sequence[Tensor], count: Any) -> None:
        for average, new in zip(averages, news, strict=True):
            average.copy_(decayed(average, new, count))

    return update


@no_grad()
def update_bn(loader: Iterable[Any], model: Module, device: Any = None) -> None:
    """Measure the running statistics of batch normalisation afresh, in one pass over the data."""
    check_device(device)
    layers = [layer for layer in model.modules() if isinstance(layer, _BatchNorm)]
    with Journal() as journal, in_mode(model, training=True):
        for layer in layers:
            journal.save_attribute(layer, "momentum")
            layer.reset_running_stats()
            layer.momentum, layer.training = None, True  # so the batches count equally
        for batch in loader if layers else ():
            model(batch[0] if isinstance(batch, list | tuple) else batch)


_publish(__name__)
