"""The name and the parameters of a user's function."""

from __future__ import annotations

import inspect
from typing import Any


def positional_parameters(fn: Any) -> list[inspect.Parameter]:
    """Those of a function, or of a Module's ``forward``. A built-in function may show none."""
    try:
        parameters = inspect.signature(getattr(fn, "forward", fn)).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def name_of(fn: Any) -> str:
    """What to call a function or a Module in a message."""
    return getattr(fn, "__name__", type(fn).__name__)
