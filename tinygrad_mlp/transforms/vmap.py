"""``vmap``: run a function on one example, then play its ops again on the whole batch."""

from __future__ import annotations

import functools
import gc
import math
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.modes import active_trace, enable_grad, set_grad_enabled
from tinygrad_mlp.core.mutation import assign
from tinygrad_mlp.core.passes import own
from tinygrad_mlp.core.pending import Layout, Pending
from tinygrad_mlp.core.record import apply
from tinygrad_mlp.core.storage import keep
from tinygrad_mlp.core.tensor import Tensor, as_tensor, constant, snapshot, wrap
from tinygrad_mlp.ops.indexing import ARRAY
from tinygrad_mlp.ops.logic import checked
from tinygrad_mlp.ops.op import Array, Op
from tinygrad_mlp.support.callsite import user_position, user_site
from tinygrad_mlp.support.tree import labelled_leaves, leaves, map_leaves, matching, rebuild
from tinygrad_mlp.trace.hooks import untraced
from tinygrad_mlp.trace.script import Hook, Script
from tinygrad_mlp.trace.steps import Escape, Event, GradUse, Step, Value, Write
from tinygrad_mlp.trace.tracer import Replayable, Trace
from tinygrad_mlp.transforms.arrays import passed_as, returned
from tinygrad_mlp.transforms.batching import Batch, moved, stretched
from tinygrad_mlp.transforms.custom import Attached


class BatchingError(RuntimeError):
    """The function does something that cannot be done for all examples at once."""

    def __init__(self, reason: str, fix: str) -> None:
        super().__init__(f"vmap cannot batch {user_site()}: {reason}. {fix}")


def vmap(
    fun: Callable[..., Any],
    in_axes: Any = 0,
    out_axes: Any = 0,
    *,
    randomness: str = "different",
    in_dims: Any = ...,
    out_dims: Any = ...,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """The function that gives what ``fun`` gives for each example of a batch, stacked.

    ``in_axes`` says which axis of each argument counts the examples, or None for an argument
    that they share; keyword arguments are mapped over axis 0. ``out_axes`` says where that axis
    goes in the results. One entry may serve a whole list, tuple or dict.

    Examples draw "different" random numbers, or the "same" ones, or a draw is an "error".
    ``in_dims`` and ``out_dims`` are PyTorch's names for the axes. ``chunk_size`` changes nothing.
    """
    in_axes = in_axes if in_dims is ... else in_dims
    out_axes = out_axes if out_dims is ... else out_dims
    if randomness not in ("different", "same", "error"):
        raise ValueError(f'randomness is "different", "same" or "error", not {randomness!r}.')

    @functools.wraps(fun, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        axes = matching(args, in_axes, "in_axes", prefix=True) + [0] * len(leaves(kwargs))
        labelled = [*labelled_leaves(args, "args"), *labelled_leaves(kwargs, "kwargs")]
        batches = {
            i: _axis_first(label, leaf, axis)
            for i, ((label, leaf), axis) in enumerate(zip(labelled, axes, strict=True))
            if axis is not None and leaf is not None
        }
        sizes = {labelled[i][0]: len(batch) for i, batch in batches.items()}
        if len(set(sizes.values())) != 1:
            raise ShapeError(f"vmap needs mapped arguments of one size, but has {sizes or 'none'}.")
        examples = {i: _first_example(batch) for i, batch in batches.items()}
        inputs = [
            passed_as(leaf, examples[i]) if i in examples else leaf
            for i, (_, leaf) in enumerate(labelled)
        ]
        # Shared arguments stay the very objects that they were.
        positional, keywords = _replaced((args, kwargs), iter(inputs))

        call = _OneExample(max(sizes.values()), randomness)
        with call.trace as trace, trace.journal:
            for i, example in examples.items():
                call.stands_for(example, batches[i])
            result = fun(*positional, **keywords)
            from_arrays = not any(isinstance(y, Tensor) for y in leaves(result))
            outputs = [trace.with_history(as_tensor(y)) for y in leaves(result) if y is not None]
            call.note_writes()
        result = map_leaves(lambda y: None if y is None else ..., result)  # only its form matters
        stacked = iter(call.replay(outputs))
        call.revoke(examples.values())
        places = matching(result, out_axes, "out_axes", prefix=True)
        results = [
            None if y is None else _placed(*next(stacked), axis, call.size)
            for y, axis in zip(leaves(result), places, strict=True)
        ]
        return returned(rebuild(result, results), (args, kwargs), from_arrays)

    return mapped


def _replaced(tree: tuple[Any, dict[str, Any]], inputs: Any) -> tuple[list[Any], dict[str, Any]]:
    def argument(old: Any) -> Any:
        new = [(leaf, next(inputs)) for leaf in leaves(old)]
        return old if all(a is b for a, b in new) else rebuild(old, [b for _, b in new])

    args, kwargs = tree
    return [argument(arg) for arg in args], {key: argument(arg) for key, arg in kwargs.items()}


def _axis_first(label: str, leaf: Any, axis: int) -> Tensor:
    x = as_tensor(leaf)
    if not -x.ndim <= operator.index(axis) < x.ndim:
        raise ShapeError(
            f"vmap cannot map over axis {axis} of {label}, which has shape {x.shape}. Give None "
            "in in_axes for what all examples share, and a batch as an array, not as a list."
        )
    return moved(x, axis % x.ndim, 0)


def _first_example(batch: Tensor) -> Tensor:
    array = np.array(batch._array[0]) if len(batch) else np.zeros(batch.shape[1:], batch.dtype)
    example = wrap(array).requires_grad_(batch.requires_grad)
    with untraced(), enable_grad():
        return example if batch.is_leaf else example.clone()


class _Revoked:
    """Stands where a ``Pending`` would get its values from."""

    def read(self, _: Pending) -> None:
        raise BatchingError(
            "this tensor was stored away inside vmap, and so is not that of the whole batch",
            "Return it from the function instead.",
        )


def _make_unreadable(x: Tensor) -> None:
    array, old = Pending(), np.asarray(x._array)
    array.shape, array.dtype, array.flags = old.shape, old.dtype, Layout.of(old)
    array.array, array.slot, array.stretch = None, -1, _Revoked()
    x._array, x._node, x._alias = array, None, None


def _placed(y: Tensor, varies: bool, axis: int | None, size: int) -> Tensor:
    if axis is None:
        if varies:
            raise ValueError("out_axes is None for a result that differs between examples.")
        return own(y)
    y = own(y if varies else stretched(y, size))
    if not -y.ndim <= operator.index(axis) < y.ndim:
        raise ShapeError(f"out_axes is {axis} for results of shape {y.shape}.")
    return moved(y, 0, axis % y.ndim)


class _OneExample(Replayable):
    """The call on the first example. Its writes to tensors outside are undone, and replayed."""

    keeps_loops = True

    def __init__(self, size: int, randomness: str) -> None:
        self.size, self._randomness = size, randomness
        self.trace = Trace(weakref.proxy(self))
        self.trace.results = []
        self.trace.position = user_position()
        self.varying: set[Value] = set()
        self.private = self.varying
        self._batches: dict[Value, Tensor] = {}
        self._reads: list[Escape] = []
        self._counted_from: dict[Value, Value] = {}
        self._draws: Counter[Value] = Counter()  # how many numbers each generator's counter gave
        self._has_failed = False
        self._checked: list[Value] = []
        self._writes: dict[Value, tuple[Value, bool]] = {}
        #: The NumPy arrays that the function wraps and writes to, and what was in them.
        self._wrapped: dict[int, tuple[weakref.ref[np.ndarray], np.ndarray]] = {}

    def stands_for(self, example: Tensor, batch: Tensor) -> None:
        value = self.trace.add_input(example, batch)
        self._batches[value] = batch
        self.varying.add(value)

    def evaluate(self, op: Op, operands: Any, args: list[Array], params: dict[str, Any]) -> Array:
        try:
            return super().evaluate(op, operands, args, params)
        except np.linalg.LinAlgError:
            self._has_failed |= not self.varying.isdisjoint(map(self.trace.value_of, operands))
            raise

    def observe(self, event: Event) -> None:
        if type(event) is Step:
            self._step(event)
        elif type(event) is Escape and event.how == "thread":
            raise BatchingError(
                f"{event.reason} that differs between examples",
                "Do that work in the thread that calls vmap, or call vmap in the other.",
            )
        elif type(event) is Escape and event.value in self.varying:
            raise BatchingError(
                f"{event.reason} that differs between examples",
                "Use tg.where for a branch, and tg.primitive for code that needs NumPy arrays.",
            )
        elif type(event) is Escape and event.how == ".data":
            raise BatchingError(event.reason, "Write to it in place, with copy_.")
        elif type(event) is Escape and event.value and self.trace.outer is not None:
            self._reads.append(event)
        elif type(event) is Write and event.new in self.varying and not event.is_input:
            self._note_wrapped(event.tensor)
        elif type(event) is GradUse and event.writes and event.node.order < self.trace.start:
            raise BatchingError(
                "all examples would set the .grad of one tensor", "Use vmap(tg.grad(f)) instead."
            )

    def _step(self, step: Step) -> None:
        op = step.op
        if step.out.dtype.kind == "i" or op.family == "random":
            first = self._counted_from.get(step.args[0], step.args[0])
            self._counted_from[step.out] = first
        if op.family == "random" and self._randomness == "error":
            raise BatchingError("it draws random numbers", 'Pass randomness="different" or "same".')
        if op.family == "random" and self._randomness == "different":
            self._draws[first] += math.prod(step.out.shape)
            self.varying.add(step.out)
        for arg in step.args:
            if arg not in self.varying:
                continue
            self.varying.add(step.out)
            if arg.dtype.kind in "iu" or op is checked:
                self._checked.append(step.out)  # a bad label must raise, even if nothing needs it
            elif (
                op.family == "index" and arg in step.args[::-1][: step.params["index"].count(ARRAY)]
            ):
                raise BatchingError(
                    "what the mask selects would have another shape for each example",
                    "Keep the shape, and use tg.where or masked_fill.",
                )

    def note_writes(self) -> None:
        """Note what each input that was written to has become, and whether that was recorded."""
        for first, x in self.trace.written.items():
            recorded = x.grad_fn is not None and x.grad_fn.order > self.trace.start
            self._writes[first] = self.trace.with_history(x), recorded

    def revoke(self, examples: Iterable[Tensor]) -> None:
        """A tensor that the function has stored away must not pass for the whole batch."""
        for x in map(operator.call, self.trace.results or ()):
            if x is not None and self.trace.current(x) in self.varying:
                _make_unreadable(x)
        for x in examples:
            _make_unreadable(x)

    def _note_wrapped(self, x: Tensor) -> None:
        if x._alias is None or not x._alias.storage.loans or x in set(self.trace.written.values()):
            return
        owner = x._array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        if id(owner) not in self._wrapped or self._wrapped[id(owner)][0]() is not owner:
            self._wrapped[id(owner)] = weakref.ref(owner), owner.copy()

    def _refuse_writes_to_arrays(self) -> None:
        """An array that outlives the call would keep what the first example wrote to it."""
        if any(array() is not None for array, _ in self._wrapped.values()):
            gc.collect()
        kept = [(a, old) for array, old in self._wrapped.values() if (a := array()) is not None]
        for array, old in kept:
            array[...] = old
        if kept:
            raise BatchingError(
                "each example writes to one NumPy array from outside the function",
                "Return the values instead.",
            )

    def replay(self, outputs: list[Value]) -> list[tuple[Tensor, bool]]:
        """Each output for the whole batch, and whether it varies. The writes happen too."""
        self._refuse_writes_to_arrays()
        if self._has_failed:
            raise BatchingError(
                "it goes on after an error that only some examples may have",
                "Use cholesky_ex or pinv, which raise none, and tg.where.",
            )
        for first, (last, _) in self._writes.items():
            if last in self.varying and first not in self._batches:
                raise BatchingError(
                    "each example writes its own values to one tensor from outside the function",
                    "Return them instead. For BatchNorm's running statistics, call .eval().",
                )
        # Each example takes up the random stream where the one before it would have left off.
        trace = self.trace
        starts = {
            value: trace.sources[value] + constant(np.arange(self.size) * count)
            for value, count in self._draws.items()
            if value in trace.written
        }
        batch = Batch(self.size, {*self._batches, *starts})
        finals = [last for last, _ in self._writes.values()]
        wanted = [*outputs, *finals, *[read.value for read in self._reads if read.value]]
        script = trace.script(wanted, self._checked)
        for value, hooks in script.hooks.items():
            hooks[:] = [functools.partial(_hooked, hook, value, batch) for hook in hooks]
        played = _replayed(script, trace.prepared_sources() | starts, batch)
        found = dict(zip(wanted, played, strict=True))
        results = [(snapshot(found[value]), value in batch.values) for value in outputs]

        for read in self._reads:
            active_trace.get().escape(read.reason, found[read.value], read.kind, read.how)  # type: ignore[index]
        for first, (last, recorded) in self._writes.items():
            target, new = self._batches.get(first, trace.written[first]), found[last]
            if first in starts and last in batch.values:
                new = new[-1] if self.size else target
            elif first in self._batches and last not in batch.values:
                new = stretched(new, self.size)
            if target in trace.rebound:
                target.data = new.clone()
                continue
            with set_grad_enabled(recorded):
                assign(target, new.clone())
        return results


def _replayed(script: Script, sources: dict[Value, Tensor], batch: Batch) -> list[Tensor]:
    """The script's results for the batch. Unless someone is watching, it runs on plain arrays."""
    wanted = any(x.requires_grad for x in sources.values())
    if active_trace.get() or (wanted and any(step.recorded for step in script.steps)):
        return script.replay(sources, functools.partial(_run, batch))
    arrays = script.replay({value: keep(x) for value, x in sources.items()}, batch.run)
    return list(map(wrap, arrays))


def _run(batch: Batch, step: Step, args: list[Any]) -> Tensor:
    """Do a step on Tensors. An attached backward function is batched when it is called."""
    op, varying = step.op, [arg in batch.values for arg in step.args]
    if not any(varying):
        return apply(op, *args, **step.params)
    if not isinstance(op, Attached):
        return as_tensor(batch.run(step, args))
    axes = (0, 0, *[0 if varies else None for varies in varying[1:]])

    def backward(needed: Sequence[bool], *tensors: Tensor) -> Any:
        return vmap(functools.partial(op.backward, needed), axes)(*tensors)

    batch.values.add(step.out)
    value = args[0] if varying[0] else stretched(args[0], batch.size).clone()
    return apply(Attached(op.name, backward), value, *args[1:])


def _hooked(hook: Hook, value: Value, batch: Batch, g: Tensor) -> Tensor | None:
    def one(g: Tensor) -> Tensor:
        changed = hook(g)
        return g if changed is None else changed

    return vmap(one)(g) if value in batch.values else hook(g)
