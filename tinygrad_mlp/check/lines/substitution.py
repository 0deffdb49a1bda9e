"""Testing what a slot ought to hold, by putting that there and running the code again.

If the gradients then come out right, the mistake is at that slot or before it, and nowhere after.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.check.by_hand.matching import fits
from tinygrad_mlp.check.by_hand.names import last_name
from tinygrad_mlp.check.lines.case import Case
from tinygrad_mlp.check.lines.edits import is_at
from tinygrad_mlp.check.lines.facts import Fact, layouts
from tinygrad_mlp.check.lines.recording import Event
from tinygrad_mlp.check.lines.rewriting import Slot
from tinygrad_mlp.check.lines.running import Hooks

#: How many guesses are tried for one slot, and from how many different arrays.
_GUESSES, _ARRAYS = 40, 10

Plan = list[tuple[Any, Any]]
"""For each event of a slot: a fact and its array in the slot's layout, or None twice."""


class Guess(NamedTuple):
    """What a slot may be meant to hold, as a fact that is true for one of its events."""

    fact: Fact
    #: Whether that is all of an array that the slot fills bit by bit.
    whole: bool
    #: Which of the ``layouts`` it has. None is the fact's own shape, whatever the slot's is.
    layout: int | None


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
    if (
        event.passed_on
        and not meaning.gradients
        and case.repeats_forward(event)
        and not _is_sole_result(event.slot)
    ):
        return None  # an item of a cache
    is_blank = not any(np.any(x) for e in events for x in (e.value, e.whole))
    most = _GUESSES // 8 if is_blank or (meaning.others and not meaning.gradients) else _GUESSES
    guesses = itertools.islice(_guesses(case, event, goal), 10 * _GUESSES)
    for guess, by_order in itertools.product(guesses, (False, True)):
        plan = _plan(case, events, event, guess, by_order)
        key = (guess.whole, guess.layout, *[fact and id(fact.array) for fact, _ in plan])
        if key in tried or not _first_miss(case, events, guess, plan, 1.0):
            continue
        tried.add(key)
        if (runs := runs + 1) > most or case.runs_left <= 0:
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
        found: Any = event.whole if guess.whole else event.value
        if fact and (found.shape != true.shape or case.facts.factor(found, factor * true) != 1):
            return Repair(event, fact, found, factor * true)
    return None


def _is_misrouted(case: Case, found: Repair) -> bool:
    """Whether a slot computes one true gradient, and the wanted one is computed elsewhere."""
    if found.event.passed_on or not case.facts.meaning(found.found).is_gradient:
        return False
    others = (case.meaning(e) for e in case.events if e.slot and e not in case.of_forward)
    return (
        any(m.is_gradient and found.fact in m.gradients for m in others)
        and not any(
            e.value is not None and np.array_equal(e.value, found.found) for e in found.event.inputs
        )
        and found.slot.kind != "in place"
        and found.event.whole is None
    )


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


def _nodes(case: Case, event: Event) -> list[Any]:
    meaning = case.meaning(event)
    return [fact.node for fact in meaning.gradients or meaning.others]


def _guesses(case: Case, event: Event, goal: set[int]) -> Iterator[Guess]:
    """The likeliest first: what the slot is named after, and what is next to its inputs."""
    facts, slot, meaning = case.facts, event.slot, case.meaning(event)
    assert slot
    near = case.anchors(event)
    flowing = [e for e in near if case.meaning(e).gradients]
    starts = [n for e in [event] * bool(meaning.gradients) + flowing for n in _nodes(case, e)]
    values = [n for e in near for n in _nodes(case, e)]
    roots = [y._node for y, _ in case.forward.seeds]
    nearby = list(itertools.islice(facts.behind(starts or values + roots), 400))
    own = [fact.node for fact in meaning.gradients]
    kinds = ["gradient", "share"]
    if not flowing and not meaning.gradients and (slot.kind == "returned" or not meaning.others):
        kinds.append("slope")

    def rank(fact: Fact) -> int:
        is_value = (
            fact.kind == "value"
            and not meaning.others
            and last_name(slot.label) in case.forward.names.get(fact.node, ())
        )
        if fact.kind not in kinds:
            return 0 if is_value else 9
        if fact in meaning.gradients or (fact.kind == "gradient" and fact.node in own):
            return 0
        return 1 if fact.kind == "slope" or facts.is_named(slot.label, fact.node) else 2

    last = [e.whole for e in case.events_of[slot] if e.whole is not None and e.time >= event.time]
    sizes = [x.size for x in (event.value, *last[:1]) if x is not None]
    outputs = [
        f for i in sorted(goal) for f in facts.at[case.forward.leaves[i]] if f.kind == "gradient"
    ]
    ranked = sorted([*meaning.gradients, *nearby, *outputs], key=rank)
    # Many facts have the same array. Each array gets a turn before any gets another.
    by_size: dict[int, dict[bytes, list[Fact]]] = {size: defaultdict(list) for size in sizes}
    misshapen = []
    for fact in dict.fromkeys(fact for fact in ranked if rank(fact) < 9):
        if fact.array.size in by_size:
            by_size[fact.array.size][fact.array.tobytes()].append(fact)
        elif rank(fact) == 1 and not last:
            misshapen.append(fact)
    groups = [group for same in by_size.values() for group in [*same.values()][:_ARRAYS]]
    groups += [[fact] for fact in outputs + misshapen[:_ARRAYS]]
    for fact in filter(None, itertools.chain(*itertools.zip_longest(*groups))):
        for whole, array in [(False, event.value)] + [(True, x) for x in last[:1]]:
            if array is not None and array.size == fact.array.size:
                count = len(layouts(fact.array, array.shape))
                yield from (Guess(fact, whole, layout) for layout in range(count))
        is_misshapen = event.value is not None and not fits(event.value.shape, fact.array.shape)
        if (
            is_misshapen
            and event.whole is None
            and fact.kind != "slope"
            and (rank(fact) == 1 or fact in outputs)
        ):
            yield Guess(fact, False, None)


def _plan(case: Case, events: list[Event], first: Event, guess: Guess, by_order: bool) -> Plan:
    """For each event of a slot, the fact with the guess's role that lies just behind its inputs.

    ``by_order``, the events take the facts from last to first, as ``first`` has the guess's own.
    """
    same = case.facts.with_role(guess.fact)
    plan: Plan = []
    used: set[Fact] = set()
    in_turn = [
        event for event in events if (event.whole if guess.whole else event.value) is not None
    ]
    for event in events:
        array = event.whole if guess.whole else event.value
        fitting = [
            f
            for f in same
            if array is not None and (guess.layout is None or f.array.size == array.size)
        ]
        if not fitting or event in case.of_forward:
            plan.append((None, None))
            continue
        if event is first or len({id(fact.array) for fact in fitting}) == 1:
            fact = guess.fact if guess.fact in fitting else fitting[0]
        elif by_order and guess.fact in fitting and first in in_turn:
            fitting.sort(key=lambda fact: -fact.place.order)
            turn = fitting.index(guess.fact) + in_turn.index(event) - in_turn.index(first)
            fact = fitting[turn % len(fitting)]
        else:
            fact = _nearest(case, event, [f for f in fitting if f not in used] or fitting)
        used.add(fact)
        options = [fact.array] if guess.layout is None else layouts(fact.array, array.shape)  # type: ignore[union-attr]
        plan.append((fact, options[min(guess.layout or 0, len(options) - 1)]))
    return plan


def _nearest(case: Case, event: Event, facts: list[Fact]) -> Fact:
    """Without any clue it is the last, since a backward pass goes in reverse."""
    places = {fact.place: fact for fact in facts}
    own = [fact for fact in facts if fact in case.meaning(event).gradients]
    near = [] if own else case.anchors(event)
    for some in (near[:1] if near and case.meaning(near[0]).gradients else [], near[:6], near):
        behind = case.facts.nodes_behind(node for e in some for node in _nodes(case, e))
        if place := next((node for node in behind if node in places), None):
            return places[place]
    return max(own or facts, key=lambda fact: fact.place.order)
