"""For programs that look for a GPU, and seed it or wait for it in case there is one."""

from typing import Any

from tinygrad_mlp.cuda import amp
from tinygrad_mlp.support.absent import absent_from


def is_available() -> bool:
    """False: there is only the CPU."""
    return False


def device_count() -> int:
    """0: there is only the CPU."""
    return 0


def manual_seed(seed: int) -> None:
    """Seed every GPU, of which there are none."""


def synchronize(device: Any = None) -> None:
    """Wait for every GPU, of which there are none."""


def empty_cache() -> None:
    """Free the memory of every GPU, of which there are none."""


def memory_allocated(device: Any = None) -> int:
    """0: no tensor is on a GPU."""
    return 0


OutOfMemoryError = MemoryError
max_memory_allocated = memory_reserved = max_memory_reserved = memory_allocated
manual_seed_all, is_initialized, is_bf16_supported = manual_seed, is_available, is_available
__getattr__ = absent_from("cuda")
