"""Where a missing step belongs.

If ``dz = da * (1 - a**2)`` has become ``dz = da``, no value is false: each is the gradient of
something. True values then mend the gradients at several slots in a row, and the code's own
structure and names have to tell which of those lacks the step.
"""

from __future__ import annotations

import ast
import math

from tinygrad_mlp.check.by_hand.names import last_name
from tinygrad_mlp.check.lines.case import Case
from tinygrad_mlp.check.lines.recording import Event
from tinygrad_mlp.check.lines.substitution import Repair


def is_count(case: Case, factor: float) -> bool:
    """Whether a factor is one that code often divides out later, such as the batch size."""
    shapes = {g.shape for g in case.forward.gradients.values()}
    counts = {math.prod(s[i:j]) for s in shapes for j in range(len(s) + 1) for i in range(j)}
    return factor > 2.001 and any(
        math.isclose(factor * k, n, rel_tol=1e-3) for n in counts for k in (1, 2)
    )


def is_excusable(case: Case, repair: Repair) -> bool:
    """Whether a slot holds something that is right as far as it goes.

    That is another gradient or a share of one, such a multiple of it, or a forward value. A slot
    is also excused if it would have to make up for an odd factor, or to apply a mask.
    """
    if repair.fact.kind in ("slope", "value"):
        return repair.fact.kind == "slope" and repair.slot.kind != "returned"
    meaning = case.facts.meaning(repair.found)
    if not repair.found.any() or any(fact.kind == "value" for fact in meaning.others):
        return True
    carried = case.facts.factor(repair.wanted, repair.fact.array) or 1.0
    is_odd = not (math.isclose(abs(carried), 1, rel_tol=1e-3) or is_count(case, abs(carried)))
    if is_odd or _lacks_a_mask(case, repair):
        return True
    is_usual = math.isclose(meaning.factor, carried, rel_tol=1e-3) or is_count(case, meaning.factor)
    return bool(meaning.gradients) and is_usual


def _lacks_a_mask(case: Case, repair: Repair) -> bool:
    kept = repair.wanted != 0
    if (
        kept.all()
        or not kept.any()
        or repair.found.shape != kept.shape
        or not repair.found[~kept].all()
    ):
        return False
    return case.facts.factor(repair.found[kept], repair.wanted[kept]) is not None


def likeliest(case: Case, repairs: list[Repair]) -> tuple[Repair, list[Repair]]:
    """The repair to believe, of some in order of time, and any others that are as good."""
    plain = next((each for each in repairs if not is_excusable(case, each)), None)
    chain = repairs[: repairs.index(plain) + 1] if plain else repairs
    chain = [each for each in chain if _is_step(each)] or chain[-1:]
    chain = [each for i, each in enumerate(chain) if not _is_stage(each, chain[i + 1 :])]
    chain = [each for each in chain if each is plain or not _is_as_named(case, each)] or chain[-1:]
    holders = [each for each in chain if each is not plain]
    idle = [each for each in holders if each.is_idle]
    named = [each for each in holders if _is_named_for_its_goal(case, each)]
    chosen = idle[-1] if idle else (named or chain)[0]
    is_clear = len(idle) == 1 or (not idle and bool(named))
    return chosen, [] if is_clear else [each for each in chain if each is not chosen]


def _sources(event: Event) -> list[Event]:
    """The events with slots that an event has read."""
    return [x for e in event.inputs for x in ([e] if e.slot else e.inputs)]


def _is_step(repair: Repair) -> bool:
    """Whether a slot is where a step is or might be, rather than one that hands a value on."""
    slot, event = repair.slot, repair.event
    if not (event.passed_on or (slot.kind == "returned" and repair.is_idle)):
        return True
    is_argument = not any(e.frame is event.frame for e in _sources(event))
    if slot.kind == "returned":  # a function that returns its argument does nothing
        return is_argument
    if slot.kind == "argument":
        return isinstance(slot.source, ast.Subscript)
    if slot.kind != "assigned" or not isinstance(
        slot.source, ast.Name | ast.Subscript | ast.Attribute
    ):
        return False
    is_stored = not slot.label.isidentifier() and isinstance(slot.source, ast.Name)
    return is_argument or not is_stored


def _is_stage(repair: Repair, later: list[Repair]) -> bool:
    """Whether the same variable is changed again, so that this value was not meant to be final."""
    name, frame = last_name(repair.slot.label), repair.event.frame
    return any(last_name(each.slot.label) == name and each.event.frame is frame for each in later)


def _is_named_for_its_goal(case: Case, repair: Repair) -> bool:
    facts = [repair.fact, *case.facts.meaning(repair.wanted).gradients]
    return any(case.facts.is_named(repair.slot.label, fact.node) for fact in facts)


def _is_as_named(case: Case, repair: Repair) -> bool:
    """Whether a variable holds just what its name says, as ``da`` does the gradient of ``a``."""
    meaning, label = case.facts.meaning(repair.found), repair.slot.label
    values = [fact.node for fact in meaning.others if fact.kind == "value"]
    names = [last_name(name) for node in values for name in case.forward.names.get(node, ())]
    if last_name(label) in names:
        return True
    held = [fact.node for fact in meaning.gradients if fact.kind == "gradient"]
    is_named = any(case.facts.is_named(label, node) for node in held)
    return is_named and not _is_named_for_its_goal(case, repair)
