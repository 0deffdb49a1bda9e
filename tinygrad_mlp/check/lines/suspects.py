"""The statements that lead up to a repair, sorted by how much reason there is to doubt them."""

from __future__ import annotations

import ast
import re

import numpy as np

from tinygrad_mlp.check.by_hand.names import last_name
from tinygrad_mlp.check.lines.case import Case
from tinygrad_mlp.check.lines.omissions import is_count
from tinygrad_mlp.check.lines.recording import Event, ancestors
from tinygrad_mlp.check.lines.rewriting import Slot, Statement
from tinygrad_mlp.check.lines.substitution import Repair


class Suspects:
    """The statements that the ``chosen`` one of some repairs depends on."""

    def __init__(self, case: Case, chosen: Repair, repairs: list[Repair]) -> None:
        self.case, self.chosen = case, chosen
        #: Those whose results are not known to be right.
        self.doubtful: list[Statement] = []
        #: Those that compute something true, though perhaps not what is needed.
        self.plausible: list[Statement] = []
        #: Those that only pick values and pass them on, or that serve right results too.
        self.unlikely: list[Statement] = [*chosen.event.frame.headers]
        #: Those that may have given too little of a gradient.
        self.unfinished: list[Statement] = []

        tainted = case.descendants(each.event for each in repairs) | case.of_forward
        untainted = (e for e in case.events if e.slot and e not in tainted)
        self._proven = set(ancestors(e for e in untainted if case.meaning(e).is_gradient))
        starts = [chosen.event]
        if chosen.found is not chosen.event.value:  # all that was written into the array counts
            for event in starts:
                starts += [e for e in event.earlier if e not in starts]
        for event in case.trail(starts):
            if event.slot:
                self._sort(event, event.slot)
        earlier = [each for each in repairs if each.event.time < chosen.event.time]
        self.plausible += [each.slot.statement for each in earlier if each.event.passed_on]
        if chosen.fact.kind == "slope" and (caller := chosen.event.frame.caller):
            self.plausible = [s for s in self.plausible if s is not caller]
            self.unlikely = [s for s in self.unlikely if s is not caller]
            if not self._is_called_as_named():
                self.plausible.append(caller)

    def _sort(self, event: Event, slot: Slot) -> None:
        meaning = self.case.meaning(event)
        is_partial = not meaning.is_whole or isinstance(slot.source, ast.Name)
        if slot.kind == "assigned" and meaning.is_gradient and is_partial:
            self.unfinished.append(slot.statement)
        if meaning.is_whole and not event.passed_on:
            pass
        elif event not in self._proven and self._is_doubtful(event, slot):
            self.doubtful.append(slot.statement)
        elif (meaning.others or meaning.is_gradient) and not event.passed_on:
            self.plausible.append(slot.statement)
        else:
            self.unlikely.append(slot.statement)
        self.unlikely += event.statements[1:]

    def _is_doubtful(self, event: Event, slot: Slot) -> bool:
        """Whether an event gives something new, which nothing shows to be right."""
        case, meaning, source = self.case, self.case.meaning(event), slot.source or ast.Pass()
        if event.passed_on:  # what an index picks may be true, and not be what is needed
            indices = [node.slice for node in ast.walk(source) if isinstance(node, ast.Subscript)]
            return slot.kind == "assigned" and not all(type(i) is ast.Constant for i in indices)
        if meaning.others or case.repeats_forward(event):
            return False
        if meaning.gradients and (meaning.factor == 1 or is_count(case, meaning.factor)):
            return False
        value = event.whole if event.value is None else event.value
        if value is None:
            computes_index = slot.kind == "assigned" and isinstance(source, ast.BinOp)
            return computes_index or any(e.whole is not None for e in case.events_of[slot])
        is_copy = any(e.value is not None and np.array_equal(e.value, value) for e in event.inputs)
        is_blank = not value.any() and re.search("zeros|empty|^0", ast.unparse(source))
        return not (is_copy or is_blank)

    def _is_called_as_named(self) -> bool:
        """Whether a helper, such as ``sigmoid_prime(z)``, was given the variable that it names."""
        for _, parameter, value in self.chosen.event.frame.scope[:1]:
            facts = self.case.facts.meaning(value if isinstance(value, np.ndarray) else None).others
            names = [self.case.forward.names.get(f.node, [""]) for f in facts if f.kind == "value"]
            return any(last_name(outermost) == parameter for outermost, *_ in names)
        return False
