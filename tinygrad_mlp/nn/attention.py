"""PyTorch's choice among kernels for attention. There is one here, so it changes nothing."""

import contextlib
import enum
from collections.abc import Iterator
from typing import Any

SDPBackend = enum.Enum("SDPBackend", "MATH FLASH_ATTENTION EFFICIENT_ATTENTION CUDNN_ATTENTION")


@contextlib.contextmanager
def sdpa_kernel(backends: Any, set_priority: bool = False) -> Iterator[None]:
    """No effect."""
    yield
