"""Whether the body of a loop does the same at each step, as far as Python's state goes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tinygrad_mlp.compiler.frontend.facts import TensorFacts
from tinygrad_mlp.compiler.frontend.objects import Scanner
from tinygrad_mlp.compiler.frontend.refusal import Refusal

# These may differ between the first step and the others.
_OF_THE_GRAPH = ("requires_grad", "is_leaf", "is_contiguous", "stride", "data_ptr")


def watch(body: Callable[..., Any]) -> Callable[[], bool]:
    """Call this before ``body``. The result says afterwards whether that call had no effects."""
    try:
        state = Scanner([("the body", body)]).state
    except Refusal:
        return lambda: False

    def had_no_effects() -> bool:
        return not (
            any(map(state.names.is_named, _OF_THE_GRAPH))
            or any(state.changes())
            or any(TensorFacts.of(x) != facts for x, facts in state.tensors.values())
        )

    return had_no_effects
