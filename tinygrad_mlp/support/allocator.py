"""Having the C library keep the memory that one training step frees for the next."""

import ctypes
import os
import sys

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """Have glibc reuse arrays of up to 32 MB, its limit, and keep up to 512 MB of them once freed.

    Or else it hands them back to the system, and each step on a large batch faults all its pages
    in again. That can triple its time. A user's own settings stand.
    """
    chosen = any(name.startswith("MALLOC_") and "THRESHOLD" in name for name in os.environ)
    mallopt = sys.platform == "linux" and getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and not chosen:
        mallopt(_MMAP_THRESHOLD, 32 << 20)
        mallopt(_TRIM_THRESHOLD, 512 << 20)
