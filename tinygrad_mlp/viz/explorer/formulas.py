"""The formulas of a page. Ops that are alike share theirs."""

from __future__ import annotations

import contextlib
from typing import Any

from tinygrad_mlp.export.syntax import formula
from tinygrad_mlp.transforms.custom import Attached
from tinygrad_mlp.viz.explorer.mathml import typeset
from tinygrad_mlp.viz.explorer.terms import Term, Terms, likeness, size
from tinygrad_mlp.viz.graph.items import Vertex

_MOST_OPS = 12  # of a function that gets formulas of its own; any function's ops have theirs
_LONGEST = 90  # in ops and leaves
_LONGEST_OF_FUNCTION = 30
_MOST_OPERANDS = 8  # whose rules are typeset


class Formulas:
    """For each kind of op or function: its ``forward``, and by slot its ``rules``."""

    def __init__(self) -> None:
        self.found: list[dict[str, Any]] = []
        self._numbers: dict[Any, int] = {}

    def number(self, ops: list[Vertex]) -> int | None:
        """Where the formulas of an op, or of the ops of a function, are in ``found``."""
        has_one_result = all(op.last_use <= ops[-1].index for op in ops[:-1])
        if len(ops) > _MOST_OPS or not has_one_result or any(op.released for op in ops):
            return None
        key = likeness(ops)
        if key not in self._numbers:
            self._numbers[key] = len(self.found)
            self.found.append(_formulas(ops))
        return self._numbers[key]


def _formulas(ops: list[Any]) -> dict[str, Any]:
    longest = _LONGEST if len(ops) == 1 else _LONGEST_OF_FUNCTION

    def if_short(term: Term, is_gradient: bool = False) -> Any:
        return typeset(term, is_gradient) if size(term, longest) <= longest else None

    custom = [op.op for op in ops if op.op.family == "custom"]
    found: dict[str, Any] = {"rules": {}}
    if custom:  # the user's own code, which is worth seeing as it is
        rules = filter(None, custom[0].rules or [custom[0].joint])
        found["source"] = "\n\n".join(map(formula, rules))
    if any(isinstance(op, Attached) for op in custom):
        return found
    terms = Terms(ops)
    found["forward"] = if_short(terms.forward)
    if len(terms.slots) > _MOST_OPERANDS:
        return found
    # A rule may raise, which its step reports, and a user's rule need only run on arrays.
    with contextlib.suppress(Exception):
        found["rules"] = {slot: if_short(term, True) for slot, term in terms.gradients().items()}
    return found
