"""Guessing what a slot is meant to hold, at each of the times that it is given a value."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from tinygrad_mlp.check.by_hand.matching import fits
from tinygrad_mlp.check.by_hand.names import last_name
from tinygrad_mlp.check.lines.case import Case
from tinygrad_mlp.check.lines.facts import Fact, layouts
from tinygrad_mlp.check.lines.recording import Event

#: How many facts are looked at, and how many different arrays of each size are taken from those.
_NEARBY, _ARRAYS = 400, 10
_OWN, _NAMED, _NEAR = range(3)

Plan = list[tuple[Any, Any]]
"""For each event of a slot: a fact and its array in the slot's layout, or None twice."""


class Guess(NamedTuple):
    """What a slot may be meant to hold, as a fact that is true for one of its events."""

    fact: Fact
    #: Whether that is all of an array that the slot fills bit by bit.
    whole: bool
    #: Which of the ``layouts`` it has. None is the fact's own shape, whatever the slot's is.
    layout: int | None

    def compared(self, event: Event) -> Any:
        """The array of an event that the guess is about, or None."""
        return event.whole if self.whole else event.value


def guesses(case: Case, event: Event, goal: set[int]) -> Iterator[Guess]:
    """The likeliest first: what the slot holds or is named after, then what is near its inputs."""
    assert event.slot
    later = (e.whole for e in case.events_of[event.slot] if e.time >= event.time)
    whole = next((x for x in later if x is not None), None)
    leaves = [case.forward.leaves[i] for i in sorted(goal)]
    outputs = [fact for leaf in leaves for fact in case.facts.at[leaf] if fact.kind == "gradient"]
    ranks = _ranks(case, event, outputs)

    # Many facts have the same array. Each array gets a turn before any gets another.
    arrays = {key: x for key, x in ((False, event.value), (True, whole)) if x is not None}
    by_size: dict[int, dict[bytes, list[Fact]]] = {
        x.size: defaultdict(list) for x in arrays.values()
    }
    misshapen = []
    for fact in sorted(ranks, key=ranks.__getitem__):
        if fact.array.size in by_size:
            by_size[fact.array.size][fact.array.tobytes()].append(fact)
        elif ranks[fact] == _NAMED and whole is None:
            misshapen.append(fact)
    groups = [group for same in by_size.values() for group in [*same.values()][:_ARRAYS]]
    groups += [[fact] for fact in outputs + misshapen[:_ARRAYS]]

    for fact in filter(None, itertools.chain(*itertools.zip_longest(*groups))):
        for is_whole, array in arrays.items():
            count = len(layouts(fact.array, array.shape)) if array.size == fact.array.size else 0
            yield from (Guess(fact, is_whole, layout) for layout in range(count))
        is_expected = fact.kind != "slope" and (ranks[fact] == _NAMED or fact in outputs)
        is_plain = event.value is not None and event.whole is None
        if is_expected and is_plain and not fits(arrays[False].shape, fact.array.shape):
            yield Guess(fact, False, None)


def _ranks(case: Case, event: Event, outputs: list[Fact]) -> dict[Fact, int]:
    """The facts that an event could be meant for, nearest first, each with its rank."""
    slot: Any = event.slot
    meaning, near = case.meaning(event), case.anchors(event)
    flowing = [e for e in [event, *near] if case.meaning(e).gradients]
    starts = [node for e in flowing or near for node in _nodes(case, e)]
    starts += [] if flowing else [y._node for y, _ in case.forward.seeds]
    nearby = itertools.islice(case.facts.behind(starts), _NEARBY)
    own = [fact.node for fact in meaning.gradients]
    ranks = {}
    for fact in (*meaning.gradients, *nearby, *outputs):
        if fact.kind == "value":  # it may be computed again, under its own name
            names = case.forward.names.get(fact.node, ())
            if not meaning.others and last_name(slot.label) in names:
                ranks[fact] = _OWN
        elif fact.kind == "slope":
            if not flowing and (slot.kind == "returned" or not meaning.others):
                ranks[fact] = _NAMED
        elif fact in meaning.gradients or (fact.kind == "gradient" and fact.node in own):
            ranks[fact] = _OWN
        else:
            ranks[fact] = _NAMED if case.facts.is_named(slot.label, fact.node) else _NEAR
    return ranks


def plan_for(case: Case, events: list[Event], first: Event, guess: Guess, by_order: bool) -> Plan:
    """For each event of a slot, the fact with the guess's role that lies just behind its inputs.

    ``by_order``, the events take the facts from last to first, as ``first`` has the guess's own.
    """
    same = sorted(case.facts.with_role(guess.fact), key=lambda fact: -fact.place.order)
    turns = {e: i for i, e in enumerate(e for e in events if guess.compared(e) is not None)}

    @functools.cache
    def fitting(size: int) -> tuple[list[Fact], bool, int | None]:
        """The facts of a size, whether they all have one array, and where the guess's is."""
        facts = [fact for fact in same if guess.layout is None or fact.array.size == size]
        start = facts.index(guess.fact) if guess.fact in facts else None
        return facts, len({id(fact.array) for fact in facts}) == 1, start

    plan: Plan = []
    used: set[Fact] = set()
    for event in events:
        array = None if event in case.of_forward else guess.compared(event)
        facts, is_single, start = ([], False, None) if array is None else fitting(array.size)
        if array is None or not facts:
            plan.append((None, None))
            continue
        if event is first or is_single:
            fact = facts[start or 0]
        elif by_order and start is not None and first in turns:
            fact = facts[(start + turns[event] - turns[first]) % len(facts)]
        else:
            fact = _nearest(case, event, [fact for fact in facts if fact not in used] or facts)
        used.add(fact)
        options = [fact.array] if guess.layout is None else layouts(fact.array, array.shape)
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


def _nodes(case: Case, event: Event) -> list[Any]:
    meaning = case.meaning(event)
    return [fact.node for fact in meaning.gradients or meaning.others]
