"""Putting the wrong line, and the variables around it, into a report."""

from __future__ import annotations

import ast
import dataclasses
from typing import Any

import numpy as np

from tinygrad_mlp.check.by_hand.subject import HandWritten
from tinygrad_mlp.check.diagnose.mistakes import diagnose_shape, fraction, named
from tinygrad_mlp.check.lines.case import Case
from tinygrad_mlp.check.lines.edits import Edit, is_at
from tinygrad_mlp.check.lines.facts import Fact
from tinygrad_mlp.check.lines.forward import CannotTell
from tinygrad_mlp.check.lines.recording import Event, ancestors
from tinygrad_mlp.check.lines.rewriting import Slot
from tinygrad_mlp.check.lines.search import Blame, Search
from tinygrad_mlp.check.lines.substitution import Repair
from tinygrad_mlp.check.numeric.flat_function import Point
from tinygrad_mlp.check.report import BackwardVariable, Culprit, Report
from tinygrad_mlp.check.tables import some_of

_PHRASES = {
    "gradient": "gradient of {}",
    "share": "share in the gradient of {}",
    "value": "value of {}",
    "slope": "local derivative at {}",
}


def name_the_line(report: Report, subject: HandWritten, point: Point, u: np.ndarray) -> Report:
    """Add to a report on a wrong gradient the line that is at fault, or why that is not known."""
    culprit, case, blame = report.culprit, None, None
    assert culprit
    try:
        case = Case(subject, point, u)
        if any(case.forward.leaves[i] not in case.forward.gradients for i in case.wrong):
            raise CannotTell("the mistake may be in either pass")
        if culprit.mistake == "unused in forward":
            explanation = "The true gradient is zero, though the forward pass uses this input."
            culprit = dataclasses.replace(culprit, mistake=None, explanation=explanation)
        search, blame = _search(case)
        report.culprit = _blamed(culprit, search, blame)
    except Exception as error:  # the verdict stands, whatever the user's code does to the search
        reason = str(error) if isinstance(error, CannotTell) else f"the search failed ({error!r})"
        names = [row.name for row in report.rows if row.verdict == "wrong"] or [
            str(culprit.argument)
        ]
        names = [subject.variables[i].name for i in sorted(case.wrong)] if case else names
        more = f" The wrong gradients are those of {some_of(names)}. No line is named: {reason}."
        report.culprit = dataclasses.replace(culprit, explanation=culprit.explanation + more)
    if case:
        report.variables = _variables(case, blame)
        outputs = case.forward.outputs
        report.output = outputs[0] if len(outputs) == 1 else outputs
        for node in case.forward.nodes:
            node.name = case.forward.names.get(node, [None])[0]
    return report


def _search(case: Case) -> tuple[Search, Blame]:
    """If no one line explains all the wrong gradients there may be several, so take each alone."""
    by_time = sorted(case.wrong, key=lambda i: max((e.time for e in case.results[i]), default=0))
    for goal in [case.wrong] + [{i} for i in by_time[:4] if len(by_time) > 1]:
        search = Search(case, goal)
        if (blame := search.blame()) and (blame.edit or goal == case.wrong):
            return search, blame
    raise CannotTell("no change to any one line makes them right")


def _blamed(culprit: Culprit, search: Search, blame: Blame) -> Culprit:
    case, (statement, repair, edit) = search.case, blame
    site, changes, sentences = statement.site, {}, []
    mistake, advice = edit.mistake if edit else culprit.mistake, ""
    if repair:
        options = filter(None, [edit, search.from_our_rules(repair)])
        edit = min(
            options,
            key=lambda edit: len(ast.unparse(edit.node)) - 10 * (edit is blame.edit),
            default=None,
        )
        mistake, advice = _mistake(case, repair, blame.edit)
        if culprit.mistake == "upstream gradient ignored":
            mistake, advice = named(culprit.mistake)
        site = site._replace(line=repair.slot.line)
        facts = [repair.fact, *case.facts.meaning(repair.fact.array).gradients]
        facts = [fact for fact in facts if fact.kind == repair.fact.kind]
        name, node = case.facts.name(facts, repair.slot.label)
        factor = case.facts.factor(repair.wanted, repair.fact.array) or 1.0
        article = "a" if repair.fact.kind == "share" else "the"
        times = "" if factor == 1 else f"{fraction(factor)} times "
        sentences.append(
            f"{_called(repair.slot)} should be {times}{article} {_phrase(repair.fact, name)}"
        )
        changes = {"variable": repair.slot.label, "gradient_of": name, "node": node}
    expression = edit and _new_code(statement.node, edit.node, repair)
    if edit and (lines := _changed_lines(statement.node, edit.node)):
        site = site._replace(line=lines)
    if expression and repair and not isinstance(expression, ast.stmt):
        sentences[0] += f", which is `{ast.unparse(expression)}`"
    elif expression:
        sentences.append(f"the gradients are right with `{ast.unparse(expression).rstrip(':')}`")
    if search.goal != case.wrong:
        advice += " Other gradients are wrong for another reason: mend this, and check again."
    advice = advice if repair else f"{str(mistake).capitalize()}.{advice}"
    explanation = f"Line {site.line}: {', and '.join(sentences)}. {advice}".strip()
    code = expression and ast.unparse(expression)
    return dataclasses.replace(
        culprit,
        op=site.function,
        site=site,
        mistake=mistake,
        explanation=explanation,
        expression=code,
        **changes,  # type: ignore[arg-type]
    )


def _called(slot: Slot) -> str:
    if slot.kind == "increment":
        return f"what is added to {slot.label}"
    is_short = slot.kind in ("assigned", "in place", "item") or slot.label.isidentifier()
    return (
        slot.label if is_short else "the result" if slot.kind == "returned" else f"`{slot.label}`"
    )


def _phrase(fact: Fact, name: str | None) -> str:
    op, site = fact.node.op, fact.node.site
    return _PHRASES[fact.kind].format(name or f"the {op and op.name} in line {site and site.line}")


def _mistake(case: Case, repair: Repair, edit: Edit | None) -> tuple[str | None, str]:
    """The kind of mistake, from the values if they tell, and else from the edit that mends it."""
    found, wanted = repair.found, repair.wanted
    if found.shape != wanted.shape:
        return diagnose_shape(found.shape, wanted.shape)
    factor, held = case.facts.factor(found, wanted), case.facts.meaning(found)
    if not np.isfinite(found).all():
        return named("not finite")
    if edit and edit.mistake in ("overwritten instead of accumulated", "transposed"):
        return named(edit.mistake)
    if not found.any():
        return "no gradient", "No gradient: it is zero."
    if factor and abs(factor + 1) < 1e-4:
        return named("flipped sign")
    if factor:
        return named("constant factor", factor=fraction(factor))
    if held.is_gradient and not (edit and edit.mistake in ("wrong variable", "wrong index")):
        name = case.facts.name(held.gradients, repair.slot.label)[0]
        is_part = any(fact.node is repair.fact.node for fact in held.gradients)
        if is_part:
            return "missing term", "Missing term: it has the gradient of only some of the uses."
        return "missing step", f"Missing step: it is the {_phrase(held.gradients[0], name)}."
    mistake = edit.mistake if edit else "wrong formula"
    return mistake, f"{mistake.capitalize()}."


def _differing(old: Any, new: Any) -> list[tuple[Any, Any]]:
    """The path of nodes, in both trees, to the smallest one that holds all their differences."""
    pairs = list(zip(ast.iter_child_nodes(old), ast.iter_child_nodes(new), strict=False))
    changed = [(a, b) for a, b in pairs if ast.dump(a) != ast.dump(b)]
    is_alike = type(old) is type(new) and len(changed) == 1 and hasattr(changed[0][0], "lineno")
    return [(old, new), *(_differing(*changed[0]) if is_alike else [])]


def _changed_lines(old: Any, new: Any) -> int | None:
    """In a statement of several lines, the one that an edit changes."""
    node = _differing(old, new)[-1][0]
    return node.lineno if node.lineno == node.end_lineno else None


def _new_code(old: Any, new: Any, repair: Repair | None) -> Any:
    """The new expression of the repaired slot if the edit is within that, or the new statement."""
    source = repair and repair.slot.source
    return next((b for a, b in _differing(old, new) if source and is_at(a, source)), new)


def _variables(case: Case, blame: Blame | None) -> list[BackwardVariable]:
    """A row for each slot of the backward pass that has a name and holds or leads to a gradient."""
    at_fault = {e for e in case.events if blame and e.slot and e.slot.statement is blame.statement}
    affected: set[Event] = set()
    for event in case.events:
        if not case.meaning(event).is_gradient and any(
            e in affected or e in at_fault for e in event.inputs
        ):
            affected.add(event)
    used, rows = set(ancestors(e for events in case.results for e in events)), []
    for slot, all_events in case.events_of.items():
        events = [e for e in all_events if e in used and e not in case.of_forward]
        events = [e for e in events if e.value is not None or e.whole is not None]
        is_wrong = bool(
            blame and (slot is blame.repair.slot if blame.repair else at_fault & set(events))
        )
        is_plumbing = slot.kind in ("argument", "increment") or all(e.passed_on for e in events)
        if is_plumbing and not is_wrong:
            continue
        known = [m for m in map(case.meaning, events[::-1]) if m.gradients or m.others]
        facts = known[0].gradients or known[0].others if known else []
        if not facts and not is_wrong and not any(e.inputs for e in events):
            continue  # an array of zeros, say
        facts = [blame.repair.fact] if is_wrong and blame and blame.repair else facts
        meaning, node = "", None
        if facts:
            name, node = case.facts.name([f for f in facts if f.kind == facts[0].kind], slot.label)
            factor = 1 if is_wrong else known[0].factor
            meaning = ("" if factor == 1 else f"{fraction(factor)} times the ") + _phrase(
                facts[0], name
            )
        status: Any = "right" if known else "unknown"
        status = "wrong" if is_wrong else "affected" if affected & set(events) else status
        label = (
            slot.label if slot.kind != "returned" else f"result of {slot.statement.site.function}"
        )
        rows.append(
            BackwardVariable(
                label, slot.statement.site._replace(line=slot.line), meaning, status, node
            )
        )
    return rows
