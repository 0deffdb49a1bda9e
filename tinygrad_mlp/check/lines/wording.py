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
from tinygrad_mlp.check.lines.forward import CannotTell
from tinygrad_mlp.check.lines.search import Blame, Search
from tinygrad_mlp.check.lines.substitution import Repair
from tinygrad_mlp.check.lines.variables import backward_variables, phrase
from tinygrad_mlp.check.numeric.flat_function import Point
from tinygrad_mlp.check.report import Culprit, Report
from tinygrad_mlp.check.tables import some_of
from tinygrad_mlp.core.node import Node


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
        names = [row.name for row in report.rows if row.verdict == "wrong"]
        names = [subject.variables[i].name for i in sorted(case.wrong)] if case else names
        names = names or [str(culprit.argument)]
        more = f" The wrong gradients are those of {some_of(names)}. No line is named: {reason}."
        report.culprit = dataclasses.replace(culprit, explanation=culprit.explanation + more)
    if case:
        report.variables = backward_variables(case, blame)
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
    statement, repair, edit = blame
    line, clauses = repair.slot.line if repair else statement.site.line, []
    if repair:
        name, node = _target(search.case, repair)
        culprit = dataclasses.replace(
            culprit, variable=repair.slot.label, gradient_of=name, node=node
        )
        clauses.append(_should_be(search.case, repair, name))
        edit = _plainest(edit, search.from_our_rules(repair))
        mistake, advice = _mistake(search.case, repair, blame.edit)
        if culprit.mistake == "upstream gradient ignored":
            mistake, advice = named(culprit.mistake)
    else:
        assert edit
        mistake, advice = edit.mistake, f"{edit.mistake.capitalize()}."
    expression = None
    if edit:
        line = _changed_line(statement.node, edit.node) or line
        code = _new_code(statement.node, edit.node, repair)
        expression = ast.unparse(code).removesuffix(":")
        start = "which is" if isinstance(code, ast.expr) else "and the gradients are right with"
        clauses.append(f"{start} `{expression}`".removeprefix("" if repair else "and "))
    if search.goal != search.case.wrong:
        advice += " Other gradients are wrong for another reason: mend this, and check again."
    return dataclasses.replace(
        culprit,
        op=statement.site.function,
        site=statement.site._replace(line=line),
        mistake=mistake,
        explanation=f"Line {line}: {', '.join(clauses)}. {advice}",
        expression=expression,
    )


def _target(case: Case, repair: Repair) -> tuple[str | None, Node]:
    """The forward variable that a slot should be the gradient of, and its node."""
    facts = [repair.fact, *case.facts.meaning(repair.fact.array).gradients]
    return case.facts.name([f for f in facts if f.kind == repair.fact.kind], repair.slot.label)


def _should_be(case: Case, repair: Repair, name: str | None) -> str:
    slot, called = repair.slot, repair.slot.label
    if slot.kind == "increment":
        called = f"what is added to {called}"
    elif slot.kind in ("returned", "argument") and not called.isidentifier():
        called = "the result" if slot.kind == "returned" else f"`{called}`"
    factor = case.facts.factor(repair.wanted, repair.fact.array) or 1.0
    times = "" if factor == 1 else f"{fraction(factor)} times "
    article = "a" if repair.fact.kind == "share" else "the"
    return f"{called} should be {times}{article} {phrase(repair.fact, name)}"


def _plainest(own: Edit | None, ours: Edit | None) -> Edit | None:
    """An edit of the user's own code is preferred, unless our rules give much shorter code."""
    if own and ours:
        return ours if len(ast.unparse(ours.node)) + 10 < len(ast.unparse(own.node)) else own
    return own or ours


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
        return "missing step", f"Missing step: it is the {phrase(held.gradients[0], name)}."
    mistake = edit.mistake if edit else "wrong formula"
    return mistake, f"{mistake.capitalize()}."


def _differing(old: Any, new: Any) -> list[tuple[Any, Any]]:
    """The path of nodes, in both trees, to the smallest one that holds all their differences."""
    pairs = list(zip(ast.iter_child_nodes(old), ast.iter_child_nodes(new), strict=False))
    changed = [(a, b) for a, b in pairs if ast.dump(a) != ast.dump(b)]
    is_alike = type(old) is type(new) and len(changed) == 1 and hasattr(changed[0][0], "lineno")
    return [(old, new), *(_differing(*changed[0]) if is_alike else [])]


def _changed_line(old: Any, new: Any) -> int | None:
    """In a statement of several lines, the one that an edit changes."""
    node = _differing(old, new)[-1][0]
    return node.lineno if node.lineno == node.end_lineno else None


def _new_code(old: Any, new: Any, repair: Repair | None) -> Any:
    """The new expression of the repaired slot if the edit is within that, or the new statement."""
    source = repair and repair.slot.source
    return next((b for a, b in _differing(old, new) if source and is_at(a, source)), new)
