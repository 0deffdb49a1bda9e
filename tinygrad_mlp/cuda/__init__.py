"""For programs that look for a GPU, and seed it or wait for it in case there is one."""

from typing import Any

from tinygrad_mlp.cuda import amp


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


manual_seed_all, is_initialized, is_bf16_supported = manual_seed, is_available, is_available
