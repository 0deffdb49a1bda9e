"""Deciding which line is wrong, if the evidence allows only one.

There are two kinds of evidence. Putting true values into a slot shows where the error has come
in. A small edit that makes all the gradients right tells apart the lines that lead up to there.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tinygrad_mlp.check.lines.case import Case
from tinygrad_mlp.check.lines.edits import Edit, Editor, replaced
from tinygrad_mlp.check.lines.expressions import right_expression
from tinygrad_mlp.check.lines.forward import CannotTell
from tinygrad_mlp.check.lines.omissions import is_excusable, likeliest
from tinygrad_mlp.check.lines.recording import Event, Frame, ancestors
from tinygrad_mlp.check.lines.rewriting import Slot, Statement
from tinygrad_mlp.check.lines.running import Hooks
from tinygrad_mlp.check.lines.substitution import Repair, repair
from tinygrad_mlp.check.lines.suspects import Suspects


class Blame(NamedTuple):
    """A wrong statement, with what it should have given and an edit that mends it, if known."""

    statement: Statement
    repair: Repair | None
    edit: Edit | None


class Search:
    """The search for the line that makes some gradients, the ``goal``, wrong."""

    def __init__(self, case: Case, goal: set[int]) -> None:
        self.case, self.goal = case, goal
        trails = [case.trail(case.results[i]) for i in goal]
        self.events = sorted({e for each in trails for e in each}, key=lambda event: event.time)
        #: The slots that all the gradients of the goal depend on.
        self.shared = set.intersection(*({e.slot for e in each} for each in trails))
        #: The statements that they all depend on, each with an event of its own or under it.
        self.statements: dict[Statement, Event] = {}
        # A true gradient may be in the wrong place, so all that picks values counts too.
        picks = [_picks(case, i) for i in goal]
        pairs = zip(trails, picks, strict=True)
        shared = set.intersection(*({s for e in a + b for s in e.statements} for a, b in pairs))
        for event in self.events + picks[0]:
            for statement in (s for s in event.statements if s in shared):
                self.statements.setdefault(statement, event)
        self.edit = functools.cache(self._edit)
        self.from_our_rules = functools.cache(self._from_our_rules)

    def blame(self) -> Blame | None:
        """The wrong statement. None if no one slot or edit mends the goal."""
        self.repairs = self._repairs()
        if self.repairs:
            return self._judge()
        if self.goal != self.case.wrong:
            return None
        return self._by_edits(self._unsettled(), False) or self._by_edits(self._unsettled(), True)

    def _repairs(self) -> list[Repair]:
        """The slots where true values mend the goal, up to the first that is plainly wrong."""
        found: list[Repair] = []
        tried: set[Slot] = set()
        for event in self.events:
            before = [each for each in found if each.event.time < event.time]
            plain = [each for each in before if not is_excusable(self.case, each)]
            if plain and not (_is_centred(plain[0].wanted) and event.frame is plain[0].event.frame):
                break
            if event.slot and event.slot in self.shared and event.slot not in tried:
                tried.add(event.slot)
                found += filter(None, [repair(self.case, event, self.goal)])
        found.sort(key=lambda each: each.event.time)
        return [each for i, each in enumerate(found) if not _is_premature(each, found[i + 1 :])]

    def _judge(self) -> Blame:
        """Weigh the likeliest repair against the statements that lead to it."""
        chosen, rivals = likeliest(self.case, self.repairs)
        first = chosen.slot.statement
        self.statements[first] = chosen.event
        suspects = Suspects(self.case, chosen, self.repairs)
        doubtful = [first, *(each.slot.statement for each in rivals), *suspects.doubtful]
        likely, unlikely = doubtful + suspects.plausible, suspects.unlikely
        if is_excusable(self.case, chosen):  # then the mistake may come later, too
            unlikely += self._unsettled()
        found = self._by_edits(likely, False, first) or self._by_edits(unlikely, False)
        found = found or self._by_edits(likely, True)
        if found:
            own = [r for r in [chosen, *self.repairs] if r.slot.statement is found.statement]
            return found._replace(repair=next(iter(own), None))
        if edit := self.from_our_rules(chosen):
            return Blame(first, chosen, edit)
        if chosen.event.passed_on and not is_excusable(self.case, chosen):
            raise CannotTell(f"{chosen.slot.label} is wrong by the time of line {first.site.line}")
        if {*doubtful, *suspects.unfinished} != {first}:
            raise CannotTell(_one_of(likely + suspects.unfinished))
        if self.case.runs_left <= 0:
            raise CannotTell(_one_of(likely + unlikely))
        return Blame(first, chosen, None)

    def _unsettled(self) -> list[Statement]:
        """The statements, but for those that have computed nothing other than true gradients."""
        right: dict[Statement, bool] = {each.slot.statement: False for each in self.repairs}
        for event in self.events:
            for statement in event.statements[:1]:
                is_right = self.case.meaning(event).is_whole and not event.passed_on
                right[statement] = right.get(statement, True) and is_right
        return [statement for statement in self.statements if not right.get(statement)]

    def _by_edits(
        self, statements: Iterable[Statement], adding: bool, favourite: Statement | None = None
    ) -> Blame | None:
        """The one statement that an edit mends.

        A sign can be put right anywhere, so adding a minus is no rival but at the ``favourite``.
        Nor is changing a name in several places.
        """
        edits = {s: edit for s in dict.fromkeys(statements) if (edit := self.edit(s, adding))}
        weak = {s for s, e in edits.items() if e.mistake == "missing minus"} - {favourite}
        weak |= {s for s, e in edits.items() if e.mistake == "wrong variable throughout"}
        edits = {s: edit for s, edit in edits.items() if s not in weak} or edits
        if len({statement.site for statement in edits}) > 1:
            raise CannotTell(_one_of(edits))
        if not edits or self.case.runs_left <= 0:
            return None
        statement = next(iter(edits))
        if bypassed := self._bypassed(statement, edits[statement]):
            raise CannotTell(_one_of([statement, *bypassed]))
        return Blame(statement, None, edits[statement])

    def _bypassed(self, statement: Statement, edit: Edit) -> list[Statement]:
        """The statements whose unconfirmed results an edit stops using, and which it may hide."""
        case, frame, found = self.case, self._frame(statement), []
        for name in _names(statement.node) - _names(edit.node):
            event = frame and frame.variables.get(name)
            if event and event.slot and not (event.passed_on or event in case.of_forward):
                meaning = case.meaning(event)
                is_computed = event.value is not None or isinstance(event.slot.source, ast.BinOp)
                if is_computed and not (meaning.gradients or meaning.others):
                    found.append(event.slot.statement)
        return [other for other in found if other is not statement]

    def _frame(self, statement: Statement) -> Frame | None:
        """A call in which a statement ran."""
        if statement in self.statements:
            return self.statements[statement].frame
        ran = (e for e in self.case.events if statement in (*e.statements, *e.frame.headers))
        return next((event.frame for event in ran), None)

    def _edit(self, statement: Statement, adding: bool) -> Edit | None:
        """An edit of a statement that mends the goal."""
        case = self.case
        events = [e for e in case.events if e.slot and e.slot.statement is statement]
        is_forward = any(e in case.of_forward for e in events)
        if is_forward and not isinstance(statement.node, ast.Return):  # that may hold the cache
            return None
        if adding and events and all(e.passed_on and not case.meaning(e).gradients for e in events):
            return None  # no factor is missing where a value of the forward pass is only picked
        if (frame := self._frame(statement)) is None:
            return None
        editor = Editor({text: x for _, text, x in frame.scope}, case.sources.helpers())
        seen = {ast.unparse(statement.node)}
        for edit in (editor.additions if adding else editor.corrections)(statement.node):
            if case.runs_left <= 0:
                break
            if (text := ast.unparse(edit.node)) not in seen:
                seen.add(text)
                if self.mends(statement, edit):
                    return edit
        return None

    def _from_our_rules(self, repair: Repair) -> Edit | None:
        """The statement with the expression that our own backward pass has, if that mends it."""
        slot, event = repair.slot, repair.event
        if slot.source is None or repair.found is not event.value:
            return None
        scope = {text: value for time, text, value in event.frame.scope if time <= event.time}
        expression = right_expression(self.case.forward, repair.wanted, scope)
        edit = expression and replaced(slot.statement.node, slot.source, expression)
        return edit if edit and self.mends(slot.statement, edit) else None

    def mends(self, statement: Statement, edit: Edit) -> bool:
        """Whether the goal is right with the edit."""
        sources = self.case.sources
        hooks = Hooks(sources, {statement: sources.version(statement, False, edit.node)})
        return self.case.is_mended(self.case.rerun(hooks), self.goal)


def _names(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def _picks(case: Case, variable: int) -> list[Event]:
    """The events behind a variable's gradient that give an index, or only pass a value on."""
    behind = [e for e in ancestors(case.results[variable]) if e not in case.of_forward]
    return [e for e in behind if e.passed_on or (e.value is None and e.whole is None)]


def _is_centred(array: np.ndarray) -> bool:
    """Whether an array sums to zero along some axis."""
    limit = 1e-5 * abs(array).max(initial=0)
    return any(abs(array.sum(axis)).max() < limit for axis in range(array.ndim))


def _is_premature(repair: Repair, later: list[Repair]) -> bool:
    """Whether a repair works only by leaving later lines with nothing to do.

    The backward pass of a softmax or a norm subtracts a mean. That of the true result is zero.
    """
    computed = [each.wanted for each in later if not (each.event.passed_on or each.is_idle)]
    return _is_centred(repair.wanted) and any(np.array_equal(x, repair.wanted) for x in computed)


def _one_of(statements: Iterable[Statement]) -> str:
    lines = sorted({statement.site.line for statement in statements})
    return f"the mistake seems to be in line {' or '.join(map(str, lines))}"
