"""Mixed precision, switched off, as it is in PyTorch for a GPU that is not there."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from tinygrad_mlp.support.publishing import publish as _publish

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd"]


def _refuse_on_cpu(device: Any, enabled: bool) -> None:
    if enabled and str(device).startswith("cpu"):
        raise NotImplementedError("There is no mixed precision on the CPU. Pass enabled=False.")


class autocast(contextlib.nullcontext[None], contextlib.ContextDecorator):
    """A block, or a decorator, that leaves every dtype as it is."""

    def __init__(
        self,
        device_type: str,
        dtype: Any = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        _refuse_on_cpu(device_type, enabled)
        super().__init__()


def custom_fwd(fwd: Any = None, *, device_type: str, cast_inputs: Any = None) -> Any:
    """A decorator that leaves a Function's ``forward`` as it is: only autocast casts its inputs."""
    return (lambda function: function) if fwd is None else fwd


def custom_bwd(bwd: Any = None, *, device_type: str) -> Any:
    """A decorator that leaves a Function's ``backward`` as it is."""
    return custom_fwd(bwd, device_type=device_type)


class GradScaler:
    """A loss scaler whose scale is always 1."""

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        _refuse_on_cpu(device, enabled)

    def scale(self, outputs: Any) -> Any:
        """The outputs themselves."""
        return outputs

    def unscale_(self, optimizer: Any) -> None:
        """Leave the gradients, which were not scaled, as they are."""

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Call the optimiser's ``step``."""
        return optimizer.step(*args, **kwargs)

    def update(self, new_scale: float | None = None) -> None:
        """Leave the scale at 1."""

    def get_scale(self) -> float:
        """Always 1."""
        return 1.0

    def is_enabled(self) -> bool:
        """Always False."""
        return False

    def state_dict(self) -> dict[str, Any]:
        """An empty dict."""
        return {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Leave the scale at 1, whatever was saved."""


_publish(__name__)
