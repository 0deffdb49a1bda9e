"""One wrong backward pass: its log beside the truth, and further runs of it with changes."""

from __future__ import annotations

import ast
import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from tinygrad_mlp.check.by_hand.matching import fits
from tinygrad_mlp.check.by_hand.subject import HandWritten
from tinygrad_mlp.check.lines.facts import NOTHING, Facts, Meaning
from tinygrad_mlp.check.lines.forward import CannotTell, ForwardPass, silenced
from tinygrad_mlp.check.lines.recording import Event, Recorder, ancestors
from tinygrad_mlp.check.lines.rewriting import Slot
from tinygrad_mlp.check.lines.running import Hooks, Sources
from tinygrad_mlp.check.numeric.flat_function import EPS, Point, flatten, norm, scales, weights
from tinygrad_mlp.support import tree
from tinygrad_mlp.support.locks import cached_property
from tinygrad_mlp.support.progress import advance


class Case:
    """What each statement of the user's code computed, and what of that is right."""

    def __init__(self, subject: HandWritten, point: Point, u: np.ndarray) -> None:
        self.subject, self.point, self.u, self.sources = subject, point, u, Sources()
        self.forward = ForwardPass(subject, point, u, self.sources)
        self._confirm_graph()
        self._record()
        errors = [_error(*pair) for pair in zip(self.claimed, self.forward.expected, strict=True)]
        least = 1e-9 if point.eps == EPS else 3e-5
        #: The relative error of what counts as right: far below the bug's, and above rounding.
        self.tolerance = float(np.clip(max(errors) / 300, least, 1e-4))
        self._top = max(abs(g).max(initial=0) for g in self.forward.expected)
        #: The variables with wrong gradients, by number.
        self.wrong = self.wrong_among(self.claimed)
        if not self.wrong:
            raise CannotTell("the error is too small to follow")
        self.facts = Facts(self.forward, self.tolerance)
        self.meaning, self.anchors = functools.cache(self._meaning), functools.cache(self._anchors)
        self.events_of: dict[Slot, list[Event]] = defaultdict(list)
        for event in self.events:
            if event.slot:
                self.events_of[event.slot].append(event)
        #: How many more times the code may be run.
        self.runs_left = int(np.clip(2e6 / (len(self.events) + self.size / 300), 150, 3000))

    def _confirm_graph(self) -> None:
        """If part of the forward pass has left the graph, that is no measure of anything."""
        x, rng = self.point.x, np.random.default_rng(0)
        expected = flatten(self.forward.expected)
        if not np.isfinite(expected).all():
            raise CannotTell("the true gradient is not finite")
        for variable in self.subject.variables:
            own, direction = x[variable.span], np.zeros_like(x)
            direction[variable.span] = scales(own) * weights(rng, own.size)
            if not self._has_slope(direction, expected * direction):
                raise CannotTell(f"part of the way from {variable.name} does not stay on Tensors")

    def _has_slope(self, direction: np.ndarray, terms: np.ndarray) -> bool:
        """Whether at any of a few steps the function's slope is the sum of ``terms``."""
        point, is_single = self.point, self.point.eps > EPS
        for h in (1e-3, 1e-2, 1e-4) if is_single else (1e-6, 1e-4, 1e-8):
            ahead, behind = (self.subject.try_at(point.x + t * direction) for t in (h, -h))
            if ahead and behind and ahead.y.shape == behind.y.shape == point.y.shape:
                slope = self.u @ np.nan_to_num(ahead.y - behind.y) / (2 * h)
                noise = 10 * point.eps * (norm(point.y) + point.size) / h
                if abs(slope - terms.sum()) <= (2e-2 if is_single else 1e-4) * norm(terms) + noise:
                    return True
        return False

    def _record(self) -> None:
        subject, recorder = self.subject, Recorder(self.sources)
        try:
            with (
                silenced(),
                subject.program.run(subject.values(self.point.x), recorder.call, True) as run,
            ):
                results = [event for y in run.outputs for event in recorder.origins(y)]
                self.outputs = subject.arrays(run.outputs)
                given = subject.gradients(run.backward(self.u))
                #: The events that give each variable's gradient.
                self.results = [
                    [e for x in tree.leaves(g) for e in recorder.origins(x)] for g in given
                ]
                self.claimed = [subject.weighed(g, self.u) for g in subject.arrays(given)]
        except CannotTell:
            raise
        except Exception as error:
            raise CannotTell(f"the code cannot be followed ({error!r:.100})") from error
        if not any(self.results):
            raise CannotTell("the source of the code cannot be found")
        self.events = recorder.events
        self.size = sum(event.value.size for event in self.events if event.value is not None)
        #: The events that the function's value depends on. They are right by definition.
        self.of_forward = set(ancestors(results))
        # So are those of a second forward pass, which a gradient function may start with.
        marks = {(e.slot, *_marks(e)) for e in self.of_forward if e.slot}
        self.of_forward |= {e for e in self.events if (e.slot, *_marks(e)) in marks}

    def _meaning(self, event: Event) -> Meaning:
        parts = [self.facts.meaning(event.value)]
        if event.whole is not None and event.whole is not event.value:
            parts.append(self.facts.meaning(event.whole))
        parts = [part for part in parts if part is not NOTHING and (part.gradients or part.others)]
        return max(parts, key=lambda part: part.is_gradient, default=NOTHING)

    def _anchors(self, event: Event) -> list[Event]:
        """The nearest events that an event comes from and that have a meaning, gradients first."""
        found: list[Event] = []
        level, seen = [event], {event}
        for _ in range(8):
            inputs = dict.fromkeys(e for later in level for e in later.inputs)
            level = [e for e in inputs if e not in seen][:40]
            seen.update(level)
            known = [e for e in level if self.meaning(e).gradients or self.meaning(e).others]
            found += sorted(known, key=lambda e: not self.meaning(e).gradients)
            level = [e for e in level if not (self.meaning(e).gradients or e in self.of_forward)]
        return found

    def repeats_forward(self, event: Event) -> bool:
        """Whether an event has the code, the value or part of the value of a forward one."""
        arrays = [e for e in event.inputs if e.value is not None or e.whole is not None]
        picked = (e in self.of_forward or (e.passed_on and self.repeats_forward(e)) for e in arrays)
        if event.passed_on and arrays and all(picked):
            return True
        return not self._forward_marks.isdisjoint(_marks(event))

    @cached_property
    def _forward_marks(self) -> set[Any]:
        return {mark for event in self.of_forward for mark in _marks(event)}

    def trail(self, starts: list[Event]) -> list[Event]:
        """The events behind some wrong ones, in order, back to those that are known to be right."""

        def is_settled(event: Event) -> bool:
            if event in self.of_forward or event.passed_on:
                return event in self.of_forward
            meaning, before = self.meaning(event), map(self.meaning, event.inputs)
            is_right = meaning.is_gradient or any(fact.kind == "value" for fact in meaning.others)
            return is_right and meaning not in before  # a copy settles nothing

        found = ancestors(starts, lambda event: event not in starts and is_settled(event))
        return sorted((e for e in found if e not in self.of_forward), key=lambda event: event.time)

    def descendants(self, starts: Iterable[Event]) -> set[Event]:
        """Some events, and all that are computed from them."""
        found = set(starts)
        for event in self.events:
            if not found.isdisjoint(event.inputs):
                found.add(event)
        return found

    def wrong_among(self, gradients: Iterable[np.ndarray]) -> set[int]:
        """The numbers of the variables for which ``gradients`` are wrong."""
        floor = 1e-4 * self._top if self.point.eps == EPS else self._top / 10
        pairs = enumerate(zip(gradients, self.forward.expected, strict=True))
        return {i for i, pair in pairs if not _error(*pair, floor) <= self.tolerance}

    def rerun(self, hooks: Hooks) -> list[np.ndarray] | None:
        """The gradients with some changes, unless those break the code or change its value."""
        subject = self.subject
        self.runs_left -= 1
        advance("looking for the line")
        try:
            with (
                silenced(),
                subject.program.run(subject.values(self.point.x), hooks.call, True) as run,
            ):
                if not all(map(np.array_equal, subject.arrays(run.outputs), self.outputs)):
                    return None
                return [g.astype(np.float64) for g in subject.claimed(run, self.u)]
        except Exception:
            return None

    def is_mended(self, gradients: Any, goal: set[int]) -> bool:
        """Whether the gradients of the ``goal`` have become right, and none has become wrong."""
        return gradients is not None and self.wrong_among(gradients) <= self.wrong - goal


def _marks(event: Event) -> list[Any]:
    """What is the same for two events that compute the same thing."""
    if event.value is not None:
        return [event.value.tobytes()]
    return [ast.dump(event.slot.statement.node)] if event.slot else []


def _error(found: np.ndarray, true: np.ndarray, floor: float = 0.0) -> float:
    """The largest difference, as a share of the largest entry."""
    if not fits(found.shape, true.shape):
        return np.inf
    miss = abs(found.reshape(true.shape) - true).max(initial=0)
    return np.inf if np.isnan(miss) else float(miss / abs(true).max(initial=max(floor, 1e-300)))
