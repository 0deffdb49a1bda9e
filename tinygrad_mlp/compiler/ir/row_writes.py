"""Moving writes such as ``out[t] = h`` out of their loop, so that its turns are alike.

Meanwhile, a read of a row gets what was last written there. The writes happen when something needs
more than a row.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from tinygrad_mlp.core.node import spec_of
from tinygrad_mlp.ops.elementwise import clone
from tinygrad_mlp.ops.indexing import getitem, setitem
from tinygrad_mlp.ops.shape import broadcast_to, concatenate, reshape
from tinygrad_mlp.trace.steps import Step, Value
from tinygrad_mlp.trace.totals import made_step

_WHOLE = slice(None)
_OPERANDS = {getitem: 1, setitem: 2}  # with no arrays in the index


@dataclass
class _Waiting:
    """``base``, with some rows along ``axis`` yet to be written."""

    base: Value
    axis: int
    rows: dict[int, Value] = field(default_factory=dict)

    def read(self, step: Step, row: int) -> Step | None:
        """What to do in place of a step that reads a row, unless the writes must come first."""
        if row not in self.rows:
            return made_step(getitem, [self.base], step.out, **step.params)
        values, out = self.rows[row], step.out
        if values.dtype != out.dtype or len(values.shape) > len(out.shape):
            return None
        if values.shape == out.shape:
            return made_step(clone, [values], out)
        return made_step(broadcast_to, [values], out, shape=out.shape)

    def written(self, out: Value) -> list[Step]:
        """The steps that give ``out``. Neighbouring rows are written at once."""
        axis, rows, steps, array = self.axis, sorted(self.rows), [], self.base
        writes: list[tuple[int | slice, Value]] = [(row, self.rows[row]) for row in rows]
        before, after = out.shape[:axis], out.shape[axis + 1 :]
        are_whole = all(spec_of(x) == ((*before, *after), out.dtype) for _, x in writes)
        if are_whole and 1 < len(rows) == rows[-1] - rows[0] + 1:
            shape = (*before, 1, *after)
            steps = [made_step(reshape, [x], Value(shape, x.dtype), shape=shape) for _, x in writes]
            joined = Value((*before, len(rows), *after), out.dtype)
            steps.append(made_step(concatenate, [step.out for step in steps], joined, axis=axis))
            writes = [(slice(rows[0], rows[-1] + 1), joined)]
        for i, (key, values) in enumerate(writes, 1):
            new = out if i == len(writes) else Value(out.shape, out.dtype)
            steps.append(
                made_step(setitem, [array, values], new, index=(*[_WHOLE] * axis, key, ...))
            )
            array = new
        return steps


def with_writes_last(steps: list[Step], wanted: Collection[Value]) -> list[Step]:
    """Steps that give the same ``wanted`` values."""
    last_use: dict[Value, Step | None] = {arg: step for step in steps for arg in step.args}
    last_use |= dict.fromkeys(wanted)
    waiting: dict[Value, _Waiting] = {}
    found: list[Step] = []
    for step in steps:
        axis, row = _row(step) or (None, 0)
        x = step.args[0]
        own = waiting[x] if x in waiting and waiting[x].axis == axis else None
        if own and step.op is getitem and (read := own.read(step, row)):
            found.append(read)
            continue
        goes_on = own and step.op is setitem and last_use[x] is step and step.args[1] is not x
        for arg in step.args[bool(goes_on) :]:
            found += waiting.pop(arg).written(arg) if arg in waiting else ()
        if step.op is setitem and axis is not None:
            own = waiting[step.out] = waiting.pop(x) if goes_on else _Waiting(x, axis)
            own.rows[row] = step.args[1]
        else:
            found.append(step)
    return found + [step for x in wanted if x in waiting for step in waiting.pop(x).written(x)]


def _row(step: Step) -> tuple[int, int] | None:
    """The axis and the position of the one row that a step reads or writes."""
    if len(step.args) != _OPERANDS.get(step.op) or len(index := step.params["index"]) < 2:
        return None
    # ``x[:, t, :]`` is ``x[:, t]``.
    while len(index) > 2 and index[-2:] == (_WHOLE, ...):
        index = (*index[:-2], ...)
    *before, key, last = index
    if last is not ... or type(key) is not int or before.count(_WHOLE) < len(before):
        return None
    return len(before), key % step.args[0].shape[len(before)]
