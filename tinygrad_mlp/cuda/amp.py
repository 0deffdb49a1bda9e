"""The older spellings of ``amp``, which are for a GPU."""

import functools
from typing import Any

from tinygrad_mlp import amp

GradScaler = functools.partial(amp.GradScaler, "cuda")
custom_fwd = functools.partial(amp.custom_fwd, device_type="cuda")
custom_bwd = functools.partial(amp.custom_bwd, device_type="cuda")


def autocast(enabled: bool = True, dtype: Any = None, cache_enabled: bool = True) -> amp.autocast:
    """``amp.autocast("cuda")``, which leaves every dtype as it is."""
    return amp.autocast("cuda", dtype, enabled, cache_enabled)
