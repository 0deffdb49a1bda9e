"""The exception that says that a call cannot be compiled."""

from __future__ import annotations

from tinygrad_mlp.support.callsite import Site


class Refusal(Exception):
    """Why a call cannot be compiled, and where."""

    def __init__(self, reason: str, site: Site | None = None) -> None:
        super().__init__(reason)
        self.reason, self.site = reason, site


class TooLong(Refusal):
    """A call runs more ops than one program may hold."""

    def __init__(self, limit: int, site: Site | None = None) -> None:
        super().__init__(
            f"it runs more than {limit:,} ops (write its long loop with tg.scan)", site
        )
