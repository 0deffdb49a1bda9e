"""Deciding which line is wrong, if the evidence allows only one.

There are two kinds of evidence. Putting true values into a slot shows where the error has come
in. A small edit that makes all the gradients right tells apart the lines that lead up to there.
"""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tinygrad_mlp.check.by_hand.names import last_name
from tinygrad_mlp.check.lines.case import Case
from tinygrad_mlp.check.lines.edits import Edit, Editor, replaced
from tinygrad_mlp.check.lines.expressions import right_expression
from tinygrad_mlp.check.lines.forward import CannotTell
from tinygrad_mlp.check.lines.omissions import is_count, is_excusable, likeliest
from tinygrad_mlp.check.lines.recording import Event, ancestors
from tinygrad_mlp.check.lines.rewriting import Slot, Statement
from tinygrad_mlp.check.lines.running import Hooks
from tinygrad_mlp.check.lines.substitution import Repair, repair


class Blame(NamedTuple):
    """A wrong statement, with what it should have given and an edit that mends it, if known."""

    statement: Statement
    repair: Repair | None
    edit: Edit | None


class Suspects(NamedTuple):
    """The statements that lead to a repair."""

    #: Those whose results are not known to be right.
    doubtful: list[Statement]
    #: Those that compute something of the forward pass, though perhaps not what is needed.
    plausible: list[Statement]
    #: Those that only pick values and pass them on, or that serve right results too.
    unlikely: list[Statement]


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
        picks = [
            [
                e
                for e in ancestors(case.results[i])
                if e not in case.of_forward and (e.passed_on or e.value is e.whole is None)
            ]
            for i in goal
        ]
        shared = set.intersection(
            *({s for e in a + b for s in e.statements} for a, b in zip(trails, picks, strict=True))
        )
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
        open_ = [s for s, event in self.statements.items() if not self._is_settled(s)]
        return self._by_edits(open_, False) or self._by_edits(open_, True)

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
        doubtful, plausible, unlikely = self._suspects(chosen)
        doubtful = list(dict.fromkeys([first, *(r.slot.statement for r in rivals), *doubtful]))
        if is_excusable(self.case, chosen):  # then the mistake may come later, too
            unlikely += [s for s in self.statements if not self._is_settled(s)]
        plausible += [
            r.slot.statement
            for r in self.repairs
            if r.event.time < chosen.event.time and r.event.passed_on
        ]
        if chosen.fact.kind == "slope" and (caller := chosen.event.frame.caller):
            plausible, unlikely = (
                [s for s in some if s is not caller] for some in (plausible, unlikely)
            )
            plausible += [] if self._is_called_as_named(chosen) else [caller]
        found = self._by_edits(doubtful + plausible, False, first)
        found = found or self._by_edits(unlikely, False)
        found = found or self._by_edits(doubtful + plausible, True)
        if found:
            own = [r for r in [chosen, *self.repairs] if r.slot.statement is found.statement]
            return found._replace(repair=next(iter(own), None))
        if edit := self.from_our_rules(chosen):
            return Blame(first, chosen, edit)
        if chosen.event.passed_on and not is_excusable(self.case, chosen):
            raise CannotTell(f"{chosen.slot.label} is wrong by the time of line {first.site.line}")
        doubtful += self._unfinished(chosen)
        if len(set(doubtful)) > 1 or self.case.runs_left <= 0:
            raise CannotTell(_one_of(doubtful + plausible + unlikely * (len(doubtful) == 1)))
        return Blame(first, chosen, None)

    def _is_called_as_named(self, chosen: Repair) -> bool:
        """Whether a helper, such as ``sigmoid_prime(z)``, was given the variable that it names."""
        _, parameter, value = (
            chosen.event.frame.scope[0] if chosen.event.frame.scope else (0, "", None)
        )
        facts = self.case.facts.meaning(value if isinstance(value, np.ndarray) else None).others
        outer = [self.case.forward.names.get(f.node, [""])[0] for f in facts if f.kind == "value"]
        return parameter in map(last_name, outer)

    def _unfinished(self, chosen: Repair) -> list[Statement]:
        """The statements before a repair that may have given too little of a gradient."""
        found = []
        for event in self.case.trail([chosen.event]):
            slot, meaning = event.slot, self.case.meaning(event)
            is_gradient = slot and slot.kind == "assigned" and meaning.is_gradient
            if slot and is_gradient and (not meaning.is_whole or isinstance(slot.source, ast.Name)):
                found.append(slot.statement)
        return found

    def _suspects(self, chosen: Repair) -> Suspects:
        case, starts = self.case, [chosen.event]
        if chosen.found is not chosen.event.value:  # all that was written into the array counts
            for event in starts:
                starts += [e for e in event.earlier if e not in starts]
        found = Suspects([], [], [*chosen.event.frame.headers])
        for event in case.trail(starts):
            meaning = case.meaning(event)
            if not event.slot or (meaning.is_whole and not event.passed_on):
                found.unlikely.extend(event.statements[1:])
                continue
            is_plausible = (meaning.others or meaning.is_gradient) and not event.passed_on
            kind = (
                found.doubtful
                if self._is_doubtful(event)
                else found.plausible
                if is_plausible
                else found.unlikely
            )
            kind.append(event.slot.statement)
            found.unlikely.extend(event.statements[1:])
        return found

    def _is_doubtful(self, event: Event) -> bool:
        """Whether an event computes something new, which nothing shows to be right."""
        case, slot = self.case, event.slot
        assert slot
        meaning = case.meaning(event)
        if event.passed_on and event not in self._proven and slot.kind == "assigned":
            # Whatever a slice or an index picks, it may not be what is needed.
            parts = [
                node.slice
                for node in ast.walk(slot.source or ast.Pass())
                if isinstance(node, ast.Subscript)
            ]
            return not all(isinstance(part, ast.Constant) for part in parts)
        if (
            event.passed_on
            or event in self._proven
            or meaning.others
            or case.repeats_forward(event)
        ):
            return False
        if meaning.gradients and (meaning.factor == 1 or is_count(case, meaning.factor)):
            return False
        value = event.whole if event.value is None else event.value
        if value is None:  # arithmetic on indices, or a write to a few elements
            return (slot.kind == "assigned" and isinstance(slot.source, ast.BinOp)) or any(
                e.whole is not None for e in case.events_of[slot]
            )
        is_copy = any(e.value is not None and np.array_equal(e.value, value) for e in event.inputs)
        is_blank = not value.any() and re.search(
            "zeros|empty|^0", ast.unparse(slot.source or ast.Pass())
        )
        return not (is_copy or is_blank)

    @functools.cached_property
    def _proven(self) -> set[Event]:
        """The events that some right gradient was computed from."""
        case, repaired = self.case, {each.event for each in self.repairs}
        right = [e for e in case.events if e not in case.of_forward and case.meaning(e).is_gradient]
        suspect = set(case.descendants(repaired))
        return set(ancestors(e for e in right if e.slot and e not in suspect))

    def _is_settled(self, statement: Statement) -> bool:
        """Whether all that a statement has computed for the goal is a true gradient."""
        events = [e for e in self.events if e.slot and e.slot.statement is statement]
        is_repaired = any(each.slot.statement is statement for each in self.repairs)
        is_right = all(self.case.meaning(e).is_whole and not e.passed_on for e in events)
        return bool(events) and is_right and not is_repaired

    def _by_edits(
        self, statements: Iterable[Statement], adding: bool, favourite: Statement | None = None
    ) -> Blame | None:
        """The one statement that an edit mends.

        A sign can be put right anywhere, so adding a minus is no rival but at the ``favourite``.
        """
        edits = {s: edit for s in dict.fromkeys(statements) if (edit := self.edit(s, adding))}
        signs = [
            s
            for s, e in edits.items()
            if e.mistake in ("wrong variable throughout", s is not favourite and "missing minus")
        ]
        edits = {s: edit for s, edit in edits.items() if s not in signs} or edits
        if len({statement.site for statement in edits}) > 1:
            raise CannotTell(_one_of(edits))
        if not edits or self.case.runs_left <= 0:
            return None
        statement = next(iter(edits))
        return Blame(statement, None, edits[statement])

    def _edit(self, statement: Statement, adding: bool) -> Edit | None:
        """An edit of a statement that mends the goal."""
        case = self.case
        events = [e for e in case.events if e.slot and e.slot.statement is statement]
        if adding and events and all(e.passed_on and not case.meaning(e).gradients for e in events):
            return None  # no factor is missing where a value of the forward pass is only picked
        own = filter(None, [self.statements.get(statement), *events])
        frames = [e.frame for e in own] or [
            e.frame for e in case.events if statement in e.frame.headers
        ]
        if not frames:
            return None
        editor = Editor({text: x for _, text, x in frames[0].scope}, case.sources.helpers())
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


def _is_centred(array: np.ndarray) -> bool:
    """Whether an array sums to zero along some axis."""
    limit = 1e-5 * abs(array).max(initial=0)
    return any(abs(array.sum(axis)).max() < limit for axis in range(array.ndim))


def _is_premature(repair: Repair, later: list[Repair]) -> bool:
    """Whether a repair works only by leaving later lines with nothing to do.

    The backward pass of a softmax or a norm subtracts a mean. That of the true result is zero.
    """
    computed = [each.wanted for each in later if not each.event.passed_on]
    return _is_centred(repair.wanted) and any(np.array_equal(x, repair.wanted) for x in computed)


def _one_of(statements: Iterable[Statement]) -> str:
    lines = sorted({statement.site.line for statement in statements})
    return f"the mistake seems to be in line {' or '.join(map(str, lines))}"
