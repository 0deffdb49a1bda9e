"""Lowering a recurrence to the graph's loop.

If the rows of a batch never meet in the body, each chunk takes some of them through all the steps,
and threads need not wait for each other.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tinygrad_mlp.compiler.ir.graph import (
    BOOL,
    IRGraph,
    IRNode,
    IRView,
    Selection,
    c_strides,
    live_nodes,
    long_axes,
    squeezed,
)
from tinygrad_mlp.compiler.ir.loops import Loop
from tinygrad_mlp.compiler.ir.rows import Split, rebuilt, resized, splits
from tinygrad_mlp.trace.recurrence import Recurrence
from tinygrad_mlp.trace.steps import Value

# Work is counted in multiply-adds, of which a core does about 16 in a cycle.
_ELEMENTWISE = 8  # the work of one element of any other op
_LEAST_CHUNK = 2**14  # the work of one step of a chunk
_LEAST_SHARED = 2**19  # the work of a step whose kernels are worth sharing among threads
_CACHED_BYTES = 2**16  # each chunk reads all the weights, so larger ones need more rows to repay it
_MOST_CHUNKS = 8

Block = tuple[IRNode, int | None]
"""A node cut along one axis, or whole."""


class _Body(NamedTuple):
    """A body in a graph of its own. None of its views has axes of size 1."""

    nodes: list[IRNode]
    inputs: dict[IRNode, Value]
    #: The next carry, the outputs, and then each array that says where a check fails.
    ends: list[IRView]


class _Chunks(NamedTuple):
    """Blocks of ``block`` rows, ``stride`` apart. Where two overlap, both compute the same."""

    number: int
    rows: int = 1
    block: int = 1
    stride: int = 0

    def of(self, x: IRView, axis: int | None) -> IRView:
        """The blocks of ``x``, along a new first axis."""
        if axis is None:
            return x.broadcast((self.number, *x.shape))
        unit, source = x.shape[axis] // self.rows, x.axes[axis]
        first = x.slice(axis, range(self.block * unit))
        across = source and (source[0], source[1] * self.stride * unit)
        return IRView(x.node, (self.number, *first.shape), (across, *first.axes), x.starts)


def lower_scan(
    graph: IRGraph, recurrence: Recurrence, operands: list[IRView], lower: Callable[..., Any]
) -> list[IRView]:
    """Add the loop to ``graph``, and return its results. ``lower`` is for the body."""
    given = dict(zip(recurrence.inputs, operands, strict=True))
    body = _lowered(IRGraph(), recurrence, given, lower)
    work, cut = sum(map(_work, body.nodes)), None
    chunks = _chunks(recurrence, body, work)
    if chunks.number > 1:
        cut = _cut(recurrence, body, chunks.rows)
    scan = _Scan(graph, recurrence, given, chunks if cut else _Chunks(1))
    if cut:
        ends = scan.in_blocks(body, *cut)
    else:
        body = _lowered(scan.loop.body, recurrence, given, lower, scan.port)
        ends = [(view, None, view.shape) for view in body.ends]
        scan.loop.is_spelled_out = work >= _LEAST_SHARED or any(
            node.kind == "call" or (node.kind == "loop" and node.data.is_spelled_out)
            for node in body.nodes
        )
    return scan.finish(ends)


def _lowered(
    graph: IRGraph,
    recurrence: Recurrence,
    given: dict[Value, IRView],
    lower: Callable[..., Any],
    port: Callable[[Value], IRView] | None = None,
) -> _Body:
    views = {}
    for value in recurrence.inputs:
        if value in recurrence.fixed and given[value].literal is not None:
            view = graph.constant(given[value].literal).broadcast(value.shape)
        else:
            view = port(value) if port else graph.new("input", "", (), value.shape, value.dtype)
        views[value] = graph.reshape(view, value.shape)
    inputs = {view.node: value for value, view in views.items() if view.node.kind == "input"}
    view_of = lower(graph, recurrence.steps, views)
    ends = [view_of(value) for value in (*recurrence.carry.values(), *recurrence.outputs)]
    # A loop cannot stop, and reads safely whatever its indices are. So checks come after it.
    for node in [node for node in graph.nodes if node.kind == "check"]:
        graph.nodes.remove(node)
        failure = node.args[0]
        ends.append(failure.node.args[0] if failure.node.kind == "reduce" else failure)
    ends = [view.pick(long_axes(view.shape)) for view in ends]
    return _Body(live_nodes(graph, [view.node for view in ends]), inputs, ends)


def _work(node: IRNode) -> int:
    if node.kind == "product":
        return math.prod(node.shape) * node.args[0].shape[-1]
    return _ELEMENTWISE * math.prod(node.shape) * (node.kind == "map")


def _chunks(recurrence: Recurrence, body: _Body, work: int) -> _Chunks:
    """How to share out the first axis of the largest carry. Threads have no say in it."""
    shapes = [view.shape for view in body.ends[: len(recurrence.carry)] or body.ends]
    rows = max(shapes, key=math.prod, default=())[:1] or (1,)
    factors = {arg.node for node in body.nodes if node.kind == "product" for arg in node.args}
    weights = sum(node.nbytes for node in factors if body.inputs.get(node) in recurrence.fixed)
    least = 4 * math.isqrt(1 + weights // _CACHED_BYTES)
    most = min(rows[0] // least, work // _LEAST_CHUNK)
    if most < 2:
        return _Chunks(1)
    count = 1 << min(_MOST_CHUNKS, max(2, most // 4)).bit_length() - 1
    stride = rows[0] // count
    return _Chunks(count, rows[0], rows[0] - (count - 1) * stride, stride)


def _cut(
    recurrence: Recurrence, body: _Body, rows: int
) -> tuple[list[int | None], dict[Block, Split]] | None:
    """The axis along which to cut each end, and how to compute the blocks that those need."""
    axes = [0 if view.shape[:1] == (rows,) else None for view in body.ends]
    carried = dict(zip(recurrence.carry, axes, strict=False))
    wanted: dict[IRNode, dict[int | None, None]] = {node: {} for node in body.nodes}
    for view, axis in zip(body.ends, axes, strict=True):
        source = None if axis is None else view.axes[0]
        if source and (source[1], view.node.shape[source[0]]) != (1, rows):
            return None
        wanted[view.node][source and source[0]] = None
    ways: dict[Block, Split] = {}
    for node in reversed(body.nodes):
        for axis in wanted[node]:
            if node.kind in ("call", "loop", "result"):
                return None
            if node.kind == "input" and carried.get(body.inputs[node], axis) != axis:
                return None
            options = [way for way in splits(node) if way.axis == axis and not way.length % rows]
            if axis is None or not node.args:
                options = [Split(axis, rows, (None,) * len(node.args))]
            if not options:
                return None
            ways[node, axis] = options[0]
            for operand, along in options[0].sources(node):
                wanted[operand][along] = None
    return axes, dict(reversed(ways.items()))


End = tuple[IRView, int | None, tuple[int, ...]]
"""A block of one of a body's ends, the axis along which it is cut, and the shape of the whole."""


class _Scan:
    """Builds the loop. A carry has two slices for each chunk: one is read, the other written."""

    def __init__(
        self, graph: IRGraph, recurrence: Recurrence, given: dict[Value, IRView], chunks: _Chunks
    ) -> None:
        self.graph, self.recurrence, self.given, self.chunks = graph, recurrence, given, chunks
        self.loop = Loop(chunks.number, recurrence.length)
        self.carries: dict[Value, IRView] = {}

    def port(self, value: Value, axis: int | None = None) -> IRView:
        """One step's block of an input, within the body."""
        x, is_row = self.given[value], value in self.recurrence.rows
        if value in self.recurrence.carry:
            return self.loop.read(self._carry(value, axis))
        x = x.pick([*range(is_row), *[i + is_row for i in long_axes(value.shape)]])
        in_order = x.node.pinned or x.node.kind in ("input", "alias", "result")
        if in_order and x.node.op != "strided" and x.axes[-1:] == ((len(x.starts) - 1, 1),):
            x.node.pinned = True
        elif x.is_whole or x.node.kind == "iota" or (is_row and all(x.axes)):
            x = self.graph.dense(x)
        return self.loop.read(self._sliced(x, axis) if is_row else self._shared(x, axis))

    def _shared(self, x: IRView, axis: int | None) -> IRView:
        return self._sliced(x.broadcast((self.recurrence.length, *x.shape)), axis)

    def _sliced(self, x: IRView, axis: int | None) -> IRView:
        steps = range(self.recurrence.length)[:: -1 if self.recurrence.reverse else 1]
        return self.chunks.of(x.slice(0, steps), None if axis is None else axis + 1)

    def _carry(self, value: Value, axis: int | None) -> IRView:
        if value not in self.carries:
            first = self.chunks.of(self.given[value].pick(long_axes(value.shape)), axis)
            shape = (first.shape[0], 2, *first.shape[1:])
            both = self.graph.copy(first.spread(shape, [0, *range(2, len(shape))]))
            self.carries[value] = both
            self.loop.alternating.add(both.node)
        return self.carries[value]

    def in_blocks(self, body: _Body, axes: list[int | None], ways: dict[Block, Split]) -> list[End]:
        """Make the loop's body do the work of ``body`` on one block of rows."""
        inner, (_, rows, block, _) = self.loop.body, self.chunks
        made: dict[Block, IRView] = {}

        def part(view: IRView, i: int | None) -> IRView:
            axis = None if i is None else view.axes[i]
            source = made[view.node, axis and axis[0]]
            return view._replace(shape=resized(view.shape, i, block, rows)).through(source)

        for (node, axis), way in ways.items():
            if node.kind == "input":
                made[node, axis] = self.port(body.inputs[node], axis)
            elif node.kind in ("constant", "iota"):
                graph = self.graph
                is_constant = node.kind == "constant"
                x = graph.constant(node.data) if is_constant else graph.iota(node.shape, node.dtype)
                x = graph.dense(x) if x.node.kind == "iota" else x
                made[node, axis] = self.loop.read(self._shared(x, axis))
            else:
                args = list(map(part, node.args, way.along))
                if node.kind == "put" and node.args[0].node.kind not in ("blank", "put"):
                    args[0] = inner.copy(args[0])
                shape = resized(node.shape, axis, block, rows)
                made[node, axis] = rebuilt(inner, node, args, shape)
        return [(part(x, axis), axis, x.shape) for x, axis in zip(body.ends, axes, strict=True)]

    def finish(self, ends: list[End]) -> list[IRView]:
        """Store the ends, add the loop to the graph, and return the recurrence's results."""
        graph, loop, recurrence = self.graph, self.loop, self.recurrence
        loop.body.rewrite(self._with_weights_in_order)
        axes, stacks = {}, []
        for value, (view, axis, _) in zip(recurrence.carry, ends, strict=False):
            loop.write(self._carry(value, axis).slice(1, range(1, -1, -1)), view)
            axes[value] = axis
        for view, axis, shape in ends[len(axes) :]:
            stacks.append(graph.new("blank", "", (), (recurrence.length, *shape), view.dtype))
            loop.write(self._sliced(stacks[-1], axis), view)
        after = loop.finish(graph)
        stacks = [x.through(after[x.node]) for x in stacks]
        for failures in stacks[len(recurrence.outputs) :]:
            anywhere = graph.reduce("bitwise_or", failures, range(len(failures.shape)))
            graph.shared("check", "check", [anywhere.pick(())], (), BOOL)
        finals = [self._last(value, axes[value], after) for value in recurrence.finals]
        return [*finals, *stacks[: len(recurrence.outputs)]]

    def _with_weights_in_order(self, body: IRGraph, node: IRNode) -> IRView | None:
        """A product would rather turn the carry at each step than a large weight. But the weight
        is turned only once, before the loop."""
        if node.kind != "product" or (operand := self.loop.reads.get(node.args[1].node)) is None:
            return None
        left, right = node.args
        if any(operand.axes[:2]) or operand.node in self.loop.alternating or not all(right.axes):
            return None
        weight = right.through(operand.pick(range(2, len(operand.shape))))
        if weight.is_whole:
            return None
        return body.product(left, self.loop.read(self._shared(self.graph.dense(weight), None)))

    def _last(self, value: Value, axis: int | None, after: dict[IRNode, IRView]) -> IRView:
        """A carry at the end, put together from its chunks."""
        graph, both, turn = self.graph, self.carries[value], self.recurrence.length % 2
        blocks = both.through(after[both.node]).slice(1, range(turn, turn + 1))
        blocks = blocks.pick([0, *range(2, len(blocks.shape))])
        if axis is None:
            return blocks.pick(range(1, len(blocks.shape)))
        whole = graph.new("blank", "", (), squeezed(value.shape), value.dtype)
        (count, _, block, stride), strides = self.chunks, c_strides(whole.shape)
        overlap = blocks.slice(0, range(count - 1, count)).slice(1, range(stride, block))
        for part, row in (blocks.slice(1, range(stride)), 0), (overlap, count * stride):
            place = Selection(part.shape, (stride * strides[0], *strides), row * strides[0])
            whole = graph.indexed("put", "store", whole, part, place) if all(part.shape) else whole
        return whole
