"""``prove``: that a function which has no program of its own still does what it did."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from tinygrad_mlp.compiler.frontend.objects import Scanner
from tinygrad_mlp.compiler.frontend.refusal import Refusal
from tinygrad_mlp.compiler.frontend.state import State
from tinygrad_mlp.compiler.runtime.executable import Executable
from tinygrad_mlp.compiler.runtime.guards import Guards
from tinygrad_mlp.compiler.runtime.launcher import Status


class Proof:
    """Guards on all the Python state that a function can reach."""

    def __init__(self, state: State) -> None:
        self._state, self._guards = state, Guards(Executable((), (), ()))
        self._guards.expect_words(())
        self._guards.expect_arguments(())

    def holds(self) -> bool:
        """Whether nothing has changed."""
        guards, state = self._guards, self._state
        same = guards.enter() == Status.DONE or guards.expect_facts(state.facts)
        return same and all(contents.holds() for contents in state.contents)


def prove(function: Callable[..., Any], forbidden: Iterable[str]) -> Proof | None:
    """None if the function may be impure, reaches a tensor, or names a ``forbidden`` attribute."""
    try:
        state = Scanner([("the function", function)]).state
    except Refusal:
        return None
    return None if state.tensors or any(map(state.names.is_named, forbidden)) else Proof(state)
