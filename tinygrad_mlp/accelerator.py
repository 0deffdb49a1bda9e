"""For programs that look for a GPU of any make. To run natively, see ``tg.accelerate``."""

from tinygrad_mlp.cuda import device_count, is_available, synchronize

__all__ = ["current_accelerator", "device_count", "is_available", "synchronize"]


def current_accelerator(check_available: bool = False) -> None:
    """None: there is only the CPU."""
