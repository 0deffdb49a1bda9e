"""``tg.checkpoint``, with the arguments of ``torch.utils.checkpoint``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tinygrad_mlp import transforms

__all__ = ["checkpoint"]


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> Any:
    """``function(*args, **kwargs)``, computed again in the backward pass instead of being stored.

    The two options have no effect: all that the function uses gets a gradient, and draws repeat.
    """
    return transforms.checkpoint(function, *args, use_reentrant=False, **kwargs)
