"""A recurrence: the steps of a loop's body, and how they are joined from one pass to the next."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_mlp.core.errors import explained
from tinygrad_mlp.ops.indexing import ARRAY, check_range
from tinygrad_mlp.ops.logic import checked
from tinygrad_mlp.ops.op import Array
from tinygrad_mlp.support.locks import cached_property
from tinygrad_mlp.trace.steps import Step, Value
from tinygrad_mlp.trace.totals import is_identity


@dataclass(eq=False, repr=False)
class Recurrence:
    """``steps``, run ``length`` times. It never changes once it is made.

    Its operands are the first carry, an array of rows for each of ``rows``, and the ``fixed``
    values. Its results are the last values of the carries in ``finals``, then the stacked
    ``outputs``.
    """

    steps: list[Step]
    #: Each carried input, and the value that takes its place in the next pass.
    carry: dict[Value, Value]
    rows: list[Value]
    fixed: list[Value]
    finals: list[Value]
    outputs: list[Value]
    length: int
    reverse: bool

    def __repr__(self) -> str:
        return f"<{len(self.steps)} ops, {self.length} times>"

    @cached_property
    def inputs(self) -> list[Value]:
        """What each operand stands for in the body."""
        return [*self.carry, *self.rows, *self.fixed]

    @cached_property
    def results(self) -> list[Value]:
        """The value in the body that each result comes from."""
        return [*[self.carry[value] for value in self.finals], *self.outputs]

    @cached_property
    def places(self) -> list[tuple[slice, tuple[int, ...]]]:
        """Where each result lies when all are joined end to end, and its shape."""
        shapes = [value.shape for value in self.finals]
        shapes += [(self.length, *value.shape) for value in self.outputs]
        edges = itertools.accumulate(map(math.prod, shapes), initial=0)
        return list(zip(itertools.starmap(slice, itertools.pairwise(edges)), shapes, strict=True))

    @property
    def size(self) -> int:
        """How many elements the results have."""
        return self.places[-1][0].stop

    def giving(
        self, finals: Iterable[Value], outputs: Iterable[Value], checks: bool = True
    ) -> Recurrence:
        """The recurrence with these results, and only what they and any ``checks`` need."""
        finals, outputs = list(finals), list(outputs)
        kept = [step.out for step in self.steps if checks and is_check(step)]
        sources = {step.out: step.args for step in self.steps}
        sources |= {value: [following] for value, following in self.carry.items()}
        live = reached([*finals, *outputs, *kept], sources.get)
        return Recurrence(
            [step for step in self.steps if step.out in live],
            {value: following for value, following in self.carry.items() if value in live},
            [value for value in self.rows if value in live],
            [value for value in self.fixed if value in live],
            *(finals, outputs, self.length, self.reverse),
        )

    def differentiable(self, inputs: Iterable[Value]) -> set[Value]:
        """The values that require grad in some pass, if ``inputs`` do."""
        readers: dict[Value, list[Value]] = {}
        for step in self.steps:
            for arg in step.args if step.recorded and (step.op.rules or step.op.joint) else ():
                readers.setdefault(arg, []).append(step.out)
        for value, following in self.carry.items():
            readers.setdefault(following, []).append(value)
        return reached(inputs, readers.get)

    def on_arrays(self, operands: Sequence[Array]) -> np.ndarray:
        """The results, joined end to end. They must have one dtype."""
        numbers, program = self._program
        joined = np.empty(self.size, self.results[0].dtype)
        results = [joined[place].reshape(shape) for place, shape in self.places]
        slots: list[Any] = [value.data for value in numbers]
        slots[: len(operands)] = operands
        count, at = len(self.carry), numbers.__getitem__
        reads = [(at(value), slots[at(value)]) for value in self.rows]
        writes = list(zip(map(at, self.outputs), results[len(self.finals) :], strict=True))
        following = list(map(at, self.carry.values()))
        try:
            for t in range(self.length)[:: -1 if self.reverse else 1]:
                for slot, rows in reads:
                    slots[slot] = rows[t]
                for slot, function, first, several in program:
                    slots[slot] = function(*several(slots)) if several else function(slots[first])
                for slot, rows in writes:
                    rows[t] = slots[slot]
                slots[:count] = [slots[slot] for slot in following]
        except (ValueError, IndexError) as error:
            step = next(step for step in self.steps if at(step.out) == slot)
            raise explained(error, step.op, [slots[at(arg)] for arg in step.args]) from None
        for value, result in zip(self.finals, results, strict=False):
            result[...] = slots[at(value)]
        return joined

    @cached_property
    def _program(self) -> tuple[dict[Value, int], list[tuple[int, Callable[..., Any], int, Any]]]:
        """A slot for each value. For each step: its slot, its function and its operands' slots."""
        values = [*self.inputs, *[v for step in self.steps for v in (*step.args, step.out)]]
        values += [*self.carry.values(), *self.outputs]
        numbers = {value: i for i, value in enumerate(dict.fromkeys(values))}
        program = []
        for step in self.steps:
            args, function = [numbers[arg] for arg in step.args], step.op.forward
            if is_identity(step):
                numbers[step.out] = args[0]  # as nothing is written to
                continue
            function = functools.partial(function, **step.params) if step.params else function
            several = operator.itemgetter(*args) if len(args) > 1 else None
            program.append((numbers[step.out], function, args[0], several))
        return numbers, program


def is_check(step: Step) -> bool:
    """Whether a step raises an error for a bad index or value."""
    takes_indices = step.op.family == "index" and ARRAY in step.params["index"]
    return takes_indices or step.op in (check_range, checked)


def reached(starts: Iterable[Value], following: Callable[[Value], Any]) -> set[Value]:
    """``starts``, and all that ``following`` leads to from them. It gives a list, or None."""
    found = set(waiting := list(starts))
    while waiting:
        new = [value for value in following(waiting.pop()) or () if value not in found]
        found.update(new)
        waiting += new
    return found
