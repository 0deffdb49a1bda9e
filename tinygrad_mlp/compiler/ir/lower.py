"""From the steps of a trace to the compiler's graph. An op with no lowering becomes a call."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.compiler.codegen.elementwise import has_native_form
from tinygrad_mlp.compiler.ir.graph import BOOL, INT64, IRGraph, IRView, Selection, Shape, c_strides
from tinygrad_mlp.compiler.ir.repeats import repeat
from tinygrad_mlp.compiler.ir.scans import lower_scan
from tinygrad_mlp.compiler.ir.tiles import Box, Tiles
from tinygrad_mlp.ops.indexing import ARRAY, Index
from tinygrad_mlp.trace.expansion import expanded
from tinygrad_mlp.trace.script import on_arrays
from tinygrad_mlp.trace.steps import Step, Value


class NumpyCall(NamedTuple):
    """What a "call" node runs, and why it is not native code."""

    step: Step
    reason: str


def lower(
    graph: IRGraph, steps: Iterable[Step], views: dict[Value, IRView]
) -> Callable[[Value], IRView]:
    """Add ``steps`` to the graph, given the views of the inputs. Return each value's view."""
    folded: dict[Value, Any] = {}
    tiled: dict[Value, Tiles] = {}

    def data_of(value: Value) -> Any:
        return (
            np.zeros(value.shape, value.dtype)
            if 0 in value.shape
            else folded.get(value, value.data)
        )

    def view_of(value: Value) -> IRView:
        if value not in views:
            tiles = tiled.pop(value, None)
            views[value] = tiles.whole() if tiles else graph.constant(data_of(value))
        return views[value]

    def by_tiles(step: Step) -> bool:
        """Do a step that only touches one tile of its operand, and say whether it is one."""
        name, x, out = step.op.name, step.args[0], step.out
        if name in _SAME and x in tiled:
            tiled[out] = tiled[x]
        elif name == "getitem" and x in tiled and (box := _box(step, 1)):
            if part := tiled[x].read(box):
                views[out] = graph.reshape(part, out.shape)
        elif name == "setitem" and x.dtype.char in "fd" and (box := _box(step, 2)):
            values = _filling(
                graph, graph.map("astype", view_of(step.args[1]), dtype=x.dtype), step, box
            )
            after = tiled[x].written(box, values) if x in tiled else None
            if after := after or Tiles(graph, view_of(x), values.shape).written(box, values):
                tiled[out] = after
        return out in tiled or out in views

    for step in expanded(steps):
        if step.out in views or step.out in folded or step.out.data is not None:
            continue  # an expansion that had nothing to do
        if step.op is repeat:
            results = lower_scan(graph, step.params["loop"], [*map(view_of, step.args)], lower)
            for value, view in zip(step.params["results"], results, strict=True):
                views[value] = graph.reshape(view, value.shape)
            continue
        if step.op.name in _BY_TILES and step.op.family != "custom" and by_tiles(step):
            continue
        data = [data_of(arg) for arg in step.args]
        if all(array is not None for array in data) and _is_worth_folding(step):
            folded[step.out] = on_arrays(step, data)
            continue
        args = [view_of(arg) for arg in step.args]
        result = _lower_step(graph, step, args)
        if isinstance(result, str):
            call = NumpyCall(step, result)
            args = [graph.dense(arg) if arg.node.kind == "iota" else arg for arg in args]
            result = graph.new("call", step.op.name, args, step.out.shape, step.out.dtype, call)
        assert (result.shape, result.dtype) == (step.out.shape, step.out.dtype), step.op
        if 0 not in step.out.shape:
            views[step.out] = result
    return view_of


def _is_worth_folding(step: Step) -> bool:
    """A large table of comparisons, such as a causal mask, is better computed where it is used."""
    if step.op.name not in ("lt", "le", "gt", "ge"):
        return step.op.family not in ("custom", "loop")
    return math.prod(step.out.shape) <= 64 * sum(math.prod(arg.shape) for arg in step.args)


def _lower_step(graph: IRGraph, step: Step, args: list[IRView]) -> IRView | str:
    """The step's result, or the reason that it has to be a NumPy call."""
    name, out = step.op.name, step.out
    if step.op.family == "custom":
        return "it is written in NumPy"
    if step.op.family == "loop":
        results = lower_scan(graph, step.params["loop"], args, lower)
        flat = [graph.reshape(x, (math.prod(x.shape),)) for x in results]
        return _concatenate(graph, out, *flat, axis=0)
    if 0 in out.shape and step.op.family != "index":
        return graph.constant(np.zeros(out.shape, out.dtype))
    for value in (out, *step.args):
        if 0 in value.shape and name != "concatenate":
            return "it involves an empty array"
        if value.dtype.char == "e" and name not in _MOVES:
            return "float16 has no native arithmetic"
    if step.op.family == "index" and any(
        arg.dtype == BOOL for arg in args[1 + (name == "setitem") :]
    ):
        return "it indexes with a mask"
    if lowering := _MOVES.get(name) or _OTHERS.get(name):
        result: IRView | None = lowering(graph, out, *args, **step.params)
    elif step.op.family == "elementwise" and has_native_form(name, args[-1].dtype):
        result = graph.map(name, *args, dtype=out.dtype)
    else:
        result = None
    return "it has no native form" if result is None else result


def _power(graph: IRGraph, out: Value, x: IRView, y: IRView) -> IRView | None:
    exponent = y.literal
    floating = out.dtype.kind == "f"
    if exponent is not None and (exponent in (0, 1, 2, 3, 4) or (floating and exponent == -1)):
        factors = [x] * abs(int(exponent))
        power = functools.reduce(
            functools.partial(graph.map, "mul"), factors, graph.constant(1, x.dtype)
        )
        return (graph.map("div", 1, power) if exponent < 0 else power).broadcast(out.shape)
    if exponent == 0.5 and x.shape:  # as in NumPy
        return graph.map("sqrt", x).broadcast(out.shape)
    return graph.map("pow", x, y) if floating else None


def _reduction(op: str) -> Callable[..., IRView]:
    def lowering(graph: IRGraph, out: Value, x: IRView, axis: Any, keepdims: bool) -> IRView:
        widened = graph.map("astype", x, dtype=out.dtype)
        axes = [i % len(x.shape) for i in ([axis] if isinstance(axis, int) else axis)]
        return graph.reshape(graph.reduce(op, widened, axes), out.shape)

    return lowering


def _position(op: str) -> Callable[..., IRView]:
    def lowering(graph: IRGraph, out: Value, x: IRView, axis: int) -> IRView:
        best = graph.map("eq", x, graph.reduce(op, x, [axis]), dtype=BOOL)
        best = graph.map("bitwise_or", best, graph.map("ne", x, x, dtype=BOOL))
        positions = graph.iota((x.shape[axis],)).spread(x.shape, [axis])
        return graph.reduce("minimum", graph.map("where", best, positions, x.shape[axis]), [axis])

    return lowering


def _matmul(graph: IRGraph, out: Value, a: IRView, b: IRView) -> IRView | None:
    return graph.product(a, b) if out.dtype.kind == "f" else None


def _abandon_if(graph: IRGraph, wrong: IRView) -> None:
    anywhere = graph.reduce("bitwise_or", wrong, range(len(wrong.shape)))
    graph.shared("check", "check", [anywhere.pick(())], (), BOOL)


def _checked(graph: IRGraph, indices: IRView, low: int, high: int) -> IRView:
    """The indices as int64. The run is abandoned unless all are in ``range(low, high)``."""
    wide = graph.map("astype", indices, dtype=INT64)
    below = graph.map("lt", wide, 0 if indices.dtype.kind == "u" else low, dtype=BOOL)
    _abandon_if(graph, graph.map("bitwise_or", below, graph.map("ge", wide, high, dtype=BOOL)))
    return wide


def _check_range(
    graph: IRGraph, out: Value, indices: IRView, size: int, what: str
) -> IRView | None:
    if indices.dtype.kind == "f":
        return None
    _checked(graph, indices, 0, size)
    return indices


def _checked_values(graph: IRGraph, out: Value, x: IRView, holds: IRView, demand: str) -> IRView:
    _abandon_if(graph, graph.map("eq", holds, 0, dtype=BOOL))
    return x.broadcast(out.shape)


def _without_ellipsis(index: Index, ndim: int) -> list[Any]:
    skipped = ndim - sum(part is not None and part is not ... for part in index)
    at = index.index(...)
    return [*index[:at], *[slice(None)] * skipped, *index[at + 1 :]]


def _box(step: Step, arity: int) -> Box | None:
    """What a step's index takes of its first operand, if that is a box with something in it."""
    shape = step.args[0].shape
    if len(step.args) != arity or step.args[-1].dtype == np.float16:
        return None
    parts = [
        part for part in _without_ellipsis(step.params["index"], len(shape)) if part is not None
    ]
    taken = [range(n)[part] for n, part in zip(shape, parts, strict=True)]
    box = [at if isinstance(at, range) else range(at, at + 1) for at in taken]
    return box if all(box) else None


def _filling(graph: IRGraph, values: IRView, step: Step, box: Box) -> IRView:
    """What a write puts in each element of its box."""
    shape = _select(graph, step.out.shape, step.params["index"], ()).shape
    return graph.reshape(values.fitted(shape), tuple(map(len, box)))


def _select(graph: IRGraph, shape: Shape, index: Index, arrays: Iterable[IRView]) -> Selection:
    dims: list[tuple[int, int]] = []  # the size and stride of each sliced or new axis
    start, offsets, first = 0, None, None
    axes, remaining = zip(shape, c_strides(shape), strict=True), iter(arrays)
    for part in _without_ellipsis(index, len(shape)):
        size, stride = (1, 0) if part is None else next(axes)
        if part is None or isinstance(part, slice):
            taken = range(size)[part or slice(None)]
            start += taken.start * stride
            dims.append((len(taken), taken.step * stride))
            continue
        first = len(dims) if first is None else first
        if part != ARRAY:
            start += range(size)[part] * stride
            continue
        at = _checked(graph, next(remaining), -size, size)
        at = graph.map("where", graph.map("lt", at, 0, dtype=BOOL), graph.map("add", at, size), at)
        # Clamping makes the access safe by itself, wherever the check is scheduled.
        at = graph.map("mul", graph.map("minimum", graph.map("maximum", at, 0), size - 1), stride)
        offsets = at if offsets is None else graph.map("add", offsets, at)
    if offsets is not None:
        # NumPy's rule: the arrays' axes stay in place if they are neighbours, or else go first.
        picks = [i for i, part in enumerate(index) if part == ARRAY or isinstance(part, int)]
        where = (first or 0) if picks[-1] - picks[0] == len(picks) - 1 else 0
        dims[where:where] = [(n, 0) for n in offsets.shape]
        positions = range(where, where + len(offsets.shape))
        offsets = offsets.spread(tuple(n for n, _ in dims), positions)
    return Selection(tuple(n for n, _ in dims), tuple(stride for _, stride in dims), start, offsets)


def _getitem(graph: IRGraph, out: Value, x: IRView, *arrays: IRView, index: Index) -> IRView:
    if arrays:
        selection = _select(graph, x.shape, index, arrays)
        return graph.indexed("map", "take", graph.dense(x), None, selection)
    kept = []
    parts = [part for part in _without_ellipsis(index, len(x.shape)) if part is not None]
    for axis, part in enumerate(parts):
        taken = range(x.shape[axis])[part]
        x = x.slice(axis, taken if isinstance(taken, range) else range(taken, taken + 1))
        kept += [axis] if isinstance(taken, range) else []
    return graph.reshape(_piece(x.pick(kept)), out.shape)


def _piece(x: IRView) -> IRView:
    """A slice of a concatenation on one axis may be just one of the arrays that were joined."""
    node, start = x.node, x.starts[0] if x.starts else 0
    is_run = len(node.shape) == 1 == len(x.shape) and x.axes[0] in (None, (0, 1))
    while is_run and (node.op, len(node.args)) == ("store", 2) and node.data[1] in ((), (1,)):
        first, size = node.data[0], math.prod(node.args[1].shape)
        if (first, size) == (start, x.shape[0]) and (x.axes[0] or size == 1):
            return node.args[1]
        if first < start + x.shape[0] and start < first + size:
            break
        node = node.args[0].node
    return x


def _scatter(
    graph: IRGraph, out: Value, values: IRView, *arrays: IRView, index: Index, shape: Shape
) -> IRView:
    zeros = graph.copy(graph.constant(0, out.dtype).broadcast(shape))
    selection = _select(graph, shape, index, arrays)
    return graph.indexed("put", "accumulate" if arrays else "store", zeros, values, selection)


def _setitem(
    graph: IRGraph, out: Value, x: IRView, values: IRView, *arrays: IRView, index: Index
) -> IRView:
    values = graph.map("astype", values, dtype=out.dtype)
    selection = _select(graph, x.shape, index, arrays)
    return graph.indexed("put", "store", graph.copy(x), values, selection)


def _concatenate(graph: IRGraph, out: Value, *xs: IRView, axis: int) -> IRView:
    parts: list[IRView] = []
    for _, alike in itertools.groupby(xs, lambda x: x[:3]):
        windows = _windows(run := tuple(alike), axis)
        parts += [windows] if windows else run
    if len(parts) == 1 < len(xs):
        return parts[0]
    result = graph.new("blank", "", (), out.shape, out.dtype)
    strides, start = c_strides(out.shape), 0
    for x in parts:
        if math.prod(x.shape):
            result = graph.indexed("put", "store", result, x, Selection(x.shape, strides, start))
        start += x.shape[axis] * strides[axis]
    return result


def _windows(xs: tuple[IRView, ...], axis: int) -> IRView | None:
    """A stack of slices of one array, each a fixed step on from the last, is a view of it."""
    first = xs[0]
    if len(xs) < 2 or first.shape[axis] != 1:
        return None
    steps = {tuple(map(operator.sub, b.starts, a.starts)) for a, b in itertools.pairwise(xs)}
    moving = [(i, n) for step in steps for i, n in enumerate(step) if n]
    if len(steps) > 1 or len(moving) != 1:
        return None
    shape, axes = list(first.shape), list(first.axes)
    shape[axis], axes[axis] = len(xs), moving[0]
    return IRView(first.node, tuple(shape), tuple(axes), first.starts)


def _diagonal(graph: IRGraph, out: Value, x: IRView) -> IRView:
    *stack, n = out.shape
    return graph.reshape(x, (*stack, n * n)).slice(len(stack), range(0, n * n, n + 1))


_SAME = ("clone", "detach", "graft")
_BY_TILES = {*_SAME, "getitem", "setitem"}
_MOVES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_SAME, lambda graph, out, x, *_: x),
    "reshape": lambda graph, out, x, shape: graph.reshape(x, out.shape),
    "transpose": lambda graph, out, x, axes: x.pick(axes),
    "broadcast_to": lambda graph, out, x, shape: x.broadcast(out.shape),
    "diagonal": _diagonal,
    "concatenate": _concatenate,
    "getitem": _getitem,
}
_OTHERS: dict[str, Callable[..., Any]] = {
    "pow": _power,
    "sum": _reduction("add"),
    "prod": lambda graph, out, x, axis: graph.reduce(
        "mul", graph.map("astype", x, dtype=out.dtype), [axis]
    ),
    "amax": _reduction("maximum"),
    "amin": _reduction("minimum"),
    "argmax": _position("maximum"),
    "argmin": _position("minimum"),
    "matmul": _matmul,
    "check_range": _check_range,
    "checked": _checked_values,
    "scatter": _scatter,
    "setitem": _setitem,
}
