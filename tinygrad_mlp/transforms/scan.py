"""``scan``: a loop that carries a state along the first axis of its input."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.core.dtypes import float64
from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.modes import active_replayer, no_grad
from tinygrad_mlp.core.node import Spec
from tinygrad_mlp.core.tensor import Tensor, as_tensor, snapshot
from tinygrad_mlp.functions.joining import cat, stack
from tinygrad_mlp.interop.graph_array import GraphArray
from tinygrad_mlp.support.locks import load
from tinygrad_mlp.support.tree import labelled_leaves, leaves, map_leaves, matching, rebuild
from tinygrad_mlp.trace.recurrence import Recurrence
from tinygrad_mlp.trace.sketch import sketch, stand_in
from tinygrad_mlp.trace.tracer import Trace
from tinygrad_mlp.transforms.arrays import returned
from tinygrad_mlp.transforms.rolled import remembered, run_as_one
from tinygrad_mlp.transforms.rolling import Rolled, Unrollable, traces

LEAST_ROLLED = 16  # steps. A shorter loop costs little as it is.
LEAST_REPLAYED = 128  # replay has to prove the body pure, and trace it, on each call


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
    """Run ``carry, y = f(carry, x)`` for each row ``x`` of ``xs``, starting from ``init``.

    Return the last carry and the stacked ``y``. All may be nested lists, tuples and dicts, and may
    hold None. The carry keeps its form, shapes and dtypes.

    Args:
        f: One step. It may use tensors from outside, which get their gradients too.
        init: The first carry. A Python number takes the dtype that ``f`` gives it.
        xs: What to loop over, along the first axis. With None, ``f`` gets None ``length`` times.
        length: The number of steps, if ``xs`` does not say.
        reverse: Go from the last row to the first. Each ``y`` still has the place of its ``x``.
        unroll: Accepted for JAX's sake. Compiled code holds a long loop's body once.
    """
    if any(isinstance(x, Tensor) for x in leaves((init, xs))):
        return _scan(f, init, xs, length, reverse)
    from_arrays = True

    def on_arrays(carry: Any, x: Any) -> Any:
        nonlocal from_arrays
        result = f(*map_leaves(lambda x: x if x is None else GraphArray(x), (carry, x)))
        from_arrays &= not any(isinstance(y, Tensor) for y in leaves(result))
        return result

    results = _scan(on_arrays, init, xs, length, reverse, float64)
    return returned(results, (init, xs), from_arrays)


def _scan(
    f: Callable[..., Any], init: Any, xs: Any, length: int | None, reverse: bool, floats: Any = None
) -> tuple[Any, Any]:
    """The loop, on Tensors. A Python float starts in the dtype of ``xs``, or else of ``floats``."""
    xs = map_leaves(_tensor, xs)
    steps = range(_length(xs, length))[:: -1 if reverse else 1]
    if not steps:  # only a call can tell the shapes of the empty results
        with no_grad():
            row = map_leaves(lambda x: x if x is None else x.new_zeros(x.shape[1:]), xs)
            first, _, y = _first_step(f, init, row, floats)
        kept = [
            new if _is_number(old) else _tensor(old)
            for old, new in zip(leaves(init), first, strict=True)
        ]
        return rebuild(init, kept), map_leaves(lambda y: y if y is None else y[None][:0], y)

    columns = leaves(xs)
    had_no_effects = _watched(f, len(steps))
    first, carry, y = _first_step(f, init, rebuild(xs, _taken(columns, steps[0])), floats)
    carry_specs, outputs = _specs(first), [leaves(y)]
    output_specs = _specs(outputs[0])

    def body(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
        new, output = _pair(f(rebuild(init, carry), rebuild(xs, row)))
        carry = _checked(init, carry_specs, new, "The new carry")
        return carry, _checked(y, output_specs, output, "The output y")

    if had_no_effects():
        # If an op fails at some step, Python has to get there, as the body may catch the error.
        with contextlib.suppress(Unrollable, ValueError, IndexError):
            carry, ys = _rolled(body, first, carry, outputs[0], columns, steps)
            return rebuild(init, carry), rebuild(y, ys)
    for i in steps[1:]:
        carry, output = body(carry, _taken(columns, i))
        outputs.append(list(map(_kept, output)))
    by_leaf = zip(*outputs[:: steps.step], strict=True)
    return rebuild(init, carry), rebuild(
        y, [None if ys[0] is None else stack(ys) for ys in by_leaf]
    )


def _may_roll(length: int) -> bool:
    return length >= LEAST_ROLLED and all(trace.policy.keeps_loops for trace in traces())


def _pays_to_prove(length: int) -> bool:
    if active := traces():
        return active[-1].policy.skips_python
    return active_replayer.get() is not None and length >= LEAST_REPLAYED


def _watched(f: Callable[..., Any], length: int) -> Callable[[], bool]:
    """What tells, after the first step, whether the others need no Python."""
    if _may_roll(length) and _pays_to_prove(length):
        return load("tinygrad_mlp.compiler.frontend.effects").watch(f)
    return lambda: False


def _rolled(
    body: Any, first: list[Any], second: list[Any], y: list[Any], columns: list[Any], steps: range
) -> tuple[list[Any], list[Any]]:
    """The last carry and the outputs, given the first two carries and the first output."""

    def on_tensors(carry: list[Tensor], row: list[Tensor]) -> Any:
        return map(_present, body(_spread(first, carry), _spread(columns, row)))

    rolled = Rolled(on_tensors, _present(first), _present(_taken(columns, steps[0])))
    # vmap gives each example draws of its own, and replay raises an error on its own line.
    active = traces()
    is_batched = not all(trace.policy.skips_python for trace in active)
    is_replayed = not active and active_replayer.get() is not None
    if (rolled.draws and is_batched) or (rolled.may_fail and is_replayed):
        raise Unrollable
    reverse = steps.step < 0
    if not rolled.written:
        last, ys = rolled.run(_present(first), _present(columns), len(steps), reverse)
    else:  # the first step's writes have happened
        rest = _present(_taken(columns, slice(-1) if reverse else slice(1, None)))
        last, ys = rolled.run(_present(second), rest, len(steps) - 1, reverse)
        ys = [cat([a[None], b][:: steps.step]) for a, b in zip(_present(y), ys, strict=True)]
    return _spread(first, last), _spread(y, ys)


def scan_of_ops(
    f: Callable[..., tuple[Any, Tensor]],
    setting: Hashable,
    init: tuple[Tensor, ...],
    xs: tuple[Any, ...],
    shared: tuple[Any, ...],
    reverse: bool,
) -> tuple[Any, Tensor]:
    """``scan`` of ``f(setting, carry, x, shared)``, which only applies ops to its arguments.

    So it needs no proof, and is traced once for all calls. The tuples are flat, and the last two
    may hold None. There is at least one step.
    """
    operands = _present([*init, *xs, *shared])
    if not _may_roll(len(xs[0])) or any(0 in x.shape for x in operands):
        order, carry, outputs = slice(None, None, -1 if reverse else 1), init, []
        for i in range(len(xs[0]))[order]:
            carry, y = f(setting, carry, _taken([*xs], i), shared)
            outputs.append(y)
        return carry, stack(outputs[order])
    loop = _loop_of(f, setting, *[tuple(_specs(part)) for part in (init, xs, shared)], reverse)
    *last, ys = run_as_one(loop, operands)
    return tuple(last), ys


@remembered
def _loop_of(f: Any, setting: Any, init: Any, xs: Any, shared: Any, reverse: bool) -> Recurrence:
    def build(trace: Trace) -> Recurrence:
        row = [spec and Spec(spec.shape[1:], spec.dtype) for spec in xs]
        given = [[spec and stand_in(trace, spec) for spec in part] for part in (init, row, shared)]
        carry, rows, fixed = ([*map(trace.value_of, _present(part))] for part in given)
        new, y = f(setting, *given)
        following = dict(zip(carry, map(trace.with_history, new), strict=True))
        parts = following, rows, fixed, carry, [trace.with_history(y)]
        return Recurrence(trace.steps, *parts, xs[0].shape[0], reverse)

    return sketch(build)


def _taken(columns: list[Any], index: int | slice) -> list[Any]:
    return [x if x is None else x[index] for x in columns]


def _present(items: list[Any]) -> list[Tensor]:
    return [x for x in items if x is not None]


def _spread(like: list[Any], tensors: list[Tensor]) -> list[Any]:
    """``tensors``, with None where ``like`` has it."""
    remaining = iter(tensors)
    return [None if x is None else next(remaining) for x in like]


def _tensor(x: Any) -> Any:
    return None if x is None else as_tensor(x)


def _kept(y: Tensor | None) -> Tensor | None:
    """A later step may write to a tensor that is both the carry and the output."""
    return None if y is None else snapshot(y)


def _is_number(x: Any) -> bool:
    return type(x) in (bool, int, float)


def _length(xs: Any, length: int | None) -> int:
    found = {} if length is None else {"length": operator.index(length)}
    for label, x in labelled_leaves(xs, "xs"):
        if x is not None:
            if not x.ndim:
                raise ShapeError(f"scan loops along the first axis, but {label} has none.")
            found[label] = len(x)
    if len(set(found.values())) != 1 or min(found.values()) < 0:
        given = ", ".join(f"{label}: {n}" for label, n in found.items()) or "neither xs nor length"
        raise ValueError(f"scan needs one number of steps, but got {given}.")
    return min(found.values())


def _pair(result: Any) -> Any:
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError("The function of scan must return a pair: (carry, y), or (carry, None).")
    return result


def _first_step(
    f: Callable[..., Any], init: Any, row: Any, fallback: Any
) -> tuple[list[Any], list[Any], Any]:
    """The leaves of the carry before and after, and the output.

    If the step widens a carry that was a Python number, it runs again from that dtype.
    """
    given = leaves(init)
    floats = [x.dtype for x in leaves(row) if x is not None and x.dtype.kind == "f"]
    guess = np.result_type(*floats) if floats else fallback
    dtypes = [guess if type(x) is float else None for x in given]
    for _ in range(2):
        # Copies, so that a step which writes to its carry leaves the caller's tensors alone.
        first: list[Any] = [
            x if x is None else as_tensor(x, dtype) for x, dtype in zip(given, dtypes, strict=True)
        ]
        new, y = _pair(f(rebuild(init, [x if x is None else x.clone() for x in first]), row))
        found = map(_tensor, matching(init, new, "The new carry"))
        triples = list(zip(given, first, found, strict=True))
        dtypes = [b.dtype if _is_number(x) and b is not None else None for x, _, b in triples]
        if all(dtype is None or dtype == a.dtype for dtype, a in zip(dtypes, first, strict=True)):
            break
    carry = _checked(init, _specs(first), new, "The new carry")
    return first, carry, map_leaves(lambda y: _kept(_tensor(y)), y)


def _specs(tensors: Sequence[Any]) -> list[Spec | None]:
    return [None if x is None else Spec(x.shape, x.dtype) for x in tensors]


def _checked(form: Any, specs: list[Spec | None], tree: Any, what: str) -> list[Any]:
    """The leaves of ``tree``, which must be nested as ``form`` is, and have these specs."""
    found = [
        as_tensor(x, spec.dtype) if spec and _is_number(x) else _tensor(x)
        for x, spec in zip(matching(form, tree, what), specs, strict=True)
    ]
    if _specs(found) != specs:
        for (label, _), new, old in zip(
            labelled_leaves(form, what), _specs(found), specs, strict=True
        ):
            if new != old:
                raise TypeError(
                    f"{label} is {_described(new)}, but was {_described(old)}. "
                    "In scan it must stay the same."
                )
    return found


def _described(spec: Spec | None) -> str:
    return "None" if spec is None else f"{spec.dtype} of shape {spec.shape}"
