"""Testing what a slot ought to hold, by putting that there and running the code again.

If the gradients then come out right, the mistake is at that slot or before it, and nowhere after.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_mlp.check.lines.case import Case
from tinygrad_mlp.check.lines.edits import is_at
from tinygrad_mlp.check.lines.facts import Fact
from tinygrad_mlp.check.lines.guesses import Guess, Plan, guesses, plan_for
from tinygrad_mlp.check.lines.recording import Event
from tinygrad_mlp.check.lines.rewriting import Slot
from tinygrad_mlp.check.lines.running import Hooks

#: How many plans are tried for one slot.
_GUESSES = 40


@dataclass(eq=False)
class Repair:
    """A slot that mends the gradients if it is given other values, and the first that differs."""

    event: Event
    fact: Fact
    found: np.ndarray
    wanted: np.ndarray

    @property
    def slot(self) -> Slot:
        """Where the event is."""
        assert self.event.slot
        return self.event.slot

    @property
    def is_idle(self) -> bool:
        """Whether the slot gives nothing but what it has read."""
        given = [e.value.ravel() for e in self.event.inputs if e.value is not None]
        found = self.found.ravel()
        return any(x.size == found.size and np.allclose(x, found, 1e-6, 0) for x in given)


class _Substituting(Hooks):
    """Gives one slot other values, as many as there are. None leaves a value as it is."""

    def __init__(self, case: Case, slot: Slot, values: list[Any], whole: bool) -> None:
        super().__init__(case.sources, {slot.statement: case.sources.version(slot.statement, True)})
        self.slot, self.values, self.whole = slot, iter(values), whole

    def assigned(self, slot: int, value: Any) -> Any:
        new = next(self.values, None) if self.things[slot] is self.slot else None
        if new is None:
            return value
        if self.slot.kind == "in place" and type(value) is np.ndarray:
            value[...] = new
            return value
        return new.copy()[()]

    def stored(self, slot: int, holder: Any, index: Any) -> None:
        if self.things[slot] is not self.slot:
            return
        if type(holder) is not np.ndarray:
            holder[index] = self.assigned(slot, holder[index])
        elif (new := next(self.values, None)) is not None:
            holder[... if self.whole else index] = new


def repair(case: Case, event: Event, goal: set[int]) -> Repair | None:
    """Look for values of the event's slot that make the ``goal`` right."""
    assert event.slot
    events, tried, runs = case.events_of[event.slot], set(), 0
    if event.is_mask or all(e.value is None and e.whole is None for e in events):
        return None
    meaning = case.meaning(event)
    is_cached = event.passed_on and not meaning.gradients and case.repeats_forward(event)
    if is_cached and not _is_sole_result(event.slot):
        return None
    is_blank = not any(np.any(x) for e in events for x in (e.value, e.whole))
    most = _GUESSES // 8 if is_blank or (meaning.others and not meaning.gradients) else _GUESSES
    likeliest = itertools.islice(guesses(case, event, goal), 10 * _GUESSES)
    for guess, by_order in itertools.product(likeliest, (False, True)):
        case.runs_left -= len(events) // 200  # a long plan costs as much as a run
        if case.runs_left <= 0:
            break
        plan = plan_for(case, events, event, guess, by_order)
        key = (guess.whole, guess.layout, *[fact and id(fact.array) for fact, _ in plan])
        if key in tried or not _first_miss(case, events, guess, plan, 1.0):
            continue
        tried.add(key)
        if (runs := runs + 1) > most:
            break
        if factor := _factor_that_mends(case, event, guess, [x for _, x in plan], goal):
            found = _first_miss(case, events, guess, plan, factor)
            return None if found is None or _is_misrouted(case, found) else found
    return None


def _is_sole_result(slot: Slot) -> bool:
    return slot.kind == "returned" and is_at(slot.source, slot.statement.node.value)


def _first_miss(
    case: Case, events: list[Event], guess: Guess, plan: Plan, factor: float
) -> Repair | None:
    """The first event that differs from the plan."""
    for event, (fact, true) in zip(events, plan, strict=True):
        found = guess.compared(event)
        if fact and (found.shape != true.shape or case.facts.factor(found, factor * true) != 1):
            return Repair(event, fact, found, factor * true)
    return None


def _is_misrouted(case: Case, found: Repair) -> bool:
    """Whether a slot computes one true gradient, and the wanted one is computed elsewhere."""
    if found.event.passed_on or not case.facts.meaning(found.found).is_gradient:
        return False
    if found.slot.kind == "in place" or found.event.whole is not None or found.is_idle:
        return False
    others = (case.meaning(e) for e in case.events if e.slot and e not in case.of_forward)
    return any(other.is_gradient and found.fact in other.gradients for other in others)


def _factor_that_mends(
    case: Case, event: Event, guess: Guess, values: list[Any], goal: set[int]
) -> float | None:
    """Code may carry a multiple of the gradient, and divide by the batch size at the end."""
    assert event.slot

    def run(factor: float) -> Any:
        scaled = [x if x is None else factor * x for x in values]
        return case.rerun(_Substituting(case, event.slot, scaled, guess.whole))  # type: ignore[arg-type]

    gradients = run(1.0)
    if gradients is None or case.is_mended(gradients, goal):
        return gradients and 1.0
    if guess.fact.kind not in ("gradient", "share"):
        return None
    factors = [case.meaning(e).factor for e in case.anchors(event) if case.meaning(e).gradients][:1]
    if not case.meaning(event).is_gradient:
        ratios = [case.facts.factor(gradients[i], case.forward.expected[i]) for i in sorted(goal)]
        factors += [1 / ratio for ratio in ratios if ratio and ratio != 1][:1]
    return next((f for f in factors if f != 1 and case.is_mended(run(f), goal)), None)
