"""The table of a backward pass's variables: what each holds, and whether that is right."""

from __future__ import annotations

from typing import Any

from tinygrad_mlp.check.diagnose.mistakes import fraction
from tinygrad_mlp.check.lines.case import Case
from tinygrad_mlp.check.lines.facts import Fact
from tinygrad_mlp.check.lines.recording import Event, ancestors
from tinygrad_mlp.check.lines.search import Blame
from tinygrad_mlp.check.report import BackwardVariable

_PHRASES = {
    "gradient": "gradient of {}",
    "share": "share in the gradient of {}",
    "value": "value of {}",
    "slope": "local derivative at {}",
}


def phrase(fact: Fact, name: str | None) -> str:
    """A fact in words. A node that has no name goes by its op and its line."""
    op, site = fact.node.op, fact.node.site
    return _PHRASES[fact.kind].format(name or f"the {op and op.name} in line {site and site.line}")


def backward_variables(case: Case, blame: Blame | None) -> list[BackwardVariable]:
    """A row for each slot that computes something on the way to the gradients."""
    at_fault = {e for e in case.events if blame and e.slot and e.slot.statement is blame.statement}
    affected: set[Event] = set()
    for event in case.events:
        follows = any(e in affected or e in at_fault for e in event.inputs)
        if follows and not case.meaning(event).is_gradient:
            affected.add(event)
    used = set(ancestors(e for events in case.results for e in events)) - case.of_forward
    repair, rows = blame and blame.repair, []
    for slot, all_events in case.events_of.items():
        events = [e for e in all_events if e in used and not (e.value is None and e.whole is None)]
        is_wrong = slot is repair.slot if repair else not at_fault.isdisjoint(events)
        known = [m for m in map(case.meaning, events[::-1]) if m.gradients or m.others]
        is_plumbing = slot.kind in ("argument", "increment") or all(e.passed_on for e in events)
        is_blank = not (known or any(e.inputs for e in events))
        if (is_plumbing or is_blank) and not is_wrong:
            continue
        facts = known[0].gradients or known[0].others if known else []
        facts = [repair.fact] if repair and is_wrong else facts
        meaning, node = "", None
        if facts:
            name, node = case.facts.name([f for f in facts if f.kind == facts[0].kind], slot.label)
            factor = 1 if is_wrong else known[0].factor
            times = "" if factor == 1 else f"{fraction(factor)} times the "
            meaning = times + phrase(facts[0], name)
        status: Any = "right" if known else "unknown"
        status = "wrong" if is_wrong else "affected" if affected & set(events) else status
        site = slot.statement.site._replace(line=slot.line)
        label = f"result of {site.function}" if slot.kind == "returned" else slot.label
        rows.append(BackwardVariable(label, site, meaning, status, node))
    return rows
