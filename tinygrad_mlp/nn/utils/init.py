"""``skip_init``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tinygrad_mlp.functions.generator import get_rng_state, set_rng_state
from tinygrad_mlp.nn.utils.computed import M


def skip_init(module_cls: Callable[..., M], *args: Any, **kwargs: Any) -> M:
    """Make a module whose first weights do not matter, and use up no random numbers."""
    state = get_rng_state()
    try:
        return module_cls(*args, **kwargs)
    finally:
        set_rng_state(state)
