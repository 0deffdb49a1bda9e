"""PyTorch's global switches. Most choose between ways that are one and the same here."""

from __future__ import annotations

import contextlib
from typing import Any

from tinygrad_mlp.core.errors import check_device
from tinygrad_mlp.functions.conversion import print_options
from tinygrad_mlp.functions.devices import CPU, Device
from tinygrad_mlp.support.callsite import warn

_PROFILES: dict[str, dict[str, Any]] = {
    "default": {"precision": 4, "threshold": 1000, "edgeitems": 3, "max_line_width": 80},
    "short": {"precision": 2, "threshold": 1000, "edgeitems": 2, "max_line_width": 80},
    "full": {"precision": 4, "threshold": float("inf"), "edgeitems": 3, "max_line_width": 80},
}


def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    profile: str | None = None,
    sci_mode: bool | None = None,
) -> None:
    """Choose how tensors print. A ``profile`` is "default", "short" or "full"."""
    if profile is not None and profile not in _PROFILES:
        raise ValueError(f"profile must be one of {list(_PROFILES)}, not {profile!r}.")
    given = {"precision": precision, "threshold": threshold, "edgeitems": edgeitems}
    given["max_line_width"] = linewidth
    print_options.update(_PROFILES[profile] if profile else {})
    print_options.update({name: value for name, value in given.items() if value is not None})
    print_options["suppress_small"] = None if sci_mode is None else not sci_mode


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """No effect: every algorithm is deterministic."""


def are_deterministic_algorithms_enabled() -> bool:
    """False, so that libraries do not turn to their slower ways."""
    return False


def get_float32_matmul_precision() -> str:
    """Always "highest"."""
    return "highest"


def set_float32_matmul_precision(precision: str) -> None:
    """No effect: products always have full precision."""


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    """False: mixed precision is never on."""
    return False


def is_autocast_cpu_enabled() -> bool:
    """``is_autocast_enabled("cpu")``."""
    return False


def is_anomaly_enabled() -> bool:
    """False: anomalies are never detected."""
    return False


def set_num_interop_threads(num: int) -> None:
    """No effect: ops run one after another."""


def set_default_device(device: Any) -> None:
    """Refuse any device but the CPU."""
    check_device(device)


def get_default_device() -> Device:
    """The CPU."""
    return CPU


def set_detect_anomaly(
    mode: bool = True, check_nan: bool = True
) -> contextlib.AbstractContextManager[None]:
    """Warn that nothing is detected. ``tg.explain(loss)`` finds the first NaN, with no switch."""
    if mode:
        warn("Anomaly detection has no effect. To find the first NaN, call tg.explain(loss).")
    return contextlib.nullcontext()


def detect_anomaly(check_nan: bool = True) -> contextlib.AbstractContextManager[None]:
    """``set_detect_anomaly(True)``."""
    return set_detect_anomaly(True, check_nan)
