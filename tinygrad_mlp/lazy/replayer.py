"""The replayer, to which the engine offers each op, backward pass and optimiser's step.

Each is looked up in the tree of the sequences seen so far. On the way to a compiled stretch, it is
put off. Anywhere else NumPy computes it at once, and it is only counted.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from tinygrad_mlp.core.backward import walk
from tinygrad_mlp.core.dtypes import FLOATS
from tinygrad_mlp.core.modes import Scope, active_trace, current_scope, grad_enabled
from tinygrad_mlp.core.node import Node, Spec, clock
from tinygrad_mlp.core.pending import Layout, Pending
from tinygrad_mlp.core.storage import keep
from tinygrad_mlp.core.tensor import Tensor, wrap
from tinygrad_mlp.lazy.choice import (
    check_indices,
    indices_in,
    is_large_loan,
    may_fail,
    runs_at_once,
)
from tinygrad_mlp.lazy.entries import BACKWARD, PER_ELEMENT, PER_OP, Call, Entry, frozen
from tinygrad_mlp.lazy.keeper import Keeper, Update
from tinygrad_mlp.lazy.links import Links, NodeGradients, describe, operands_of
from tinygrad_mlp.lazy.samples import (
    PassKind,
    SampleCall,
    SamplePass,
    Span,
    hidden_tensors,
    is_layer,
    is_only_ops,
    needs_python,
)
from tinygrad_mlp.lazy.stretch import Stretch
from tinygrad_mlp.ops import TABLE
from tinygrad_mlp.ops.indexing import setitem
from tinygrad_mlp.ops.op import Array, Op
from tinygrad_mlp.support.callsite import Position, user_position
from tinygrad_mlp.support.tree import leaves

MAX_LENGTH, MAX_BYTES = 4000, 2**28  # of one stretch, before it is ended
GRAPHS = 5  # times as long a stretch may be, so that a graph and its backward pass stay together
_WITHIN = 4  # times as many bytes within a function, whose largest arrays native code never stores
MAX_BRANCHES = 16  # more ways to go on than this, and the next op is surely different each time
MAX_WRITES = 4  # to parts of tensors, in a graph whose backward pass is replayed

_TURN = 1000.0  # microseconds of ops, that repay a stretch of their own
_BUSY_FOR = 1000.0  # microseconds of ops that a finaliser may run while a stretch is worked on
_DTYPE = attrgetter("dtype")
_PLAIN = {op for op in TABLE.values() if not (op.view or op.prepare or op.family == "index")}
"""On floats, these can always be put off."""


class Replayer(Keeper):
    """Adds to the open stretch whatever the engine offers."""

    def __init__(self, compile: Callable[..., Any], patience: int | None = None) -> None:
        super().__init__(compile, patience)
        #: Whether views, or all ops that gain nothing by it, are put off for a shortcut's sake.
        self.defers_views = self._defers_all = False
        #: How many ops have run at once that a shortcut could not leave out.
        self._at_once = 0
        #: How much more a recorded op takes in the end, if backward passes have been seen.
        self._in_graph = 1

    # Ops

    def defer(
        self, op: Op, inputs: Any, args: list[Array], params: Any, position: Position | None
    ) -> Pending | None:
        """The result of an op, or None if the caller is to compute it.

        ``args`` are the arrays of ``inputs``. An op that is recorded has a ``position``.
        """
        stretch = self.stretch
        if stretch is None:
            time = PER_OP + args[0].size * PER_ELEMENT
            self._left -= time * self._in_graph if position else time
            # The sleep is over, or Ctrl-C has left no stretch open.
            if self._left < -_BUSY_FOR - self._slowest and self.is_own():
                self.wake(midway=True)
            return None
        if not self.is_own():
            return None
        if op.on_tensors and type(args[0]) is Pending:
            return args[0]
        is_plain, recorded = op in _PLAIN and args[0].dtype in FLOATS, position is not None
        gains = is_plain or not runs_at_once(op, args, recorded, stretch)
        if not gains:
            on_floats = not FLOATS.isdisjoint(map(_DTYPE, args))
            is_wanted = self._defers_all or (self.defers_views and op.view and on_floats)
            if not is_wanted or runs_at_once(op, args, recorded, None):
                self._at_once += self._defers_all or on_floats
                return None
        if not recorded:  # or the node keeps them already
            if any(map(is_large_loan, inputs)):
                self._at_once += 1
                return None
            args = [keep(x) if isinstance(x, Tensor) else x for x in inputs]
        self.stretch = None
        try:
            key: Any = [frozen(op, params) if params else op]
            stretch.extend_key(key, op, args)
            entry, array = stretch.tip.next.get(key := tuple(key)), None
            if entry is None:
                if _is_full(stretch, op, inputs, recorded):
                    self._end(stretch)
                    return self.defer(op, inputs, args, params, position)
                entry, array = self._add_op(stretch, key, Call(op, params), args)
                entry.recorded |= recorded
            elif not entry.hot and not (stretch.deferred and self._keeps_waiting(stretch)):
                arrays = [x.array if type(x) is Pending else x for x in args]
                array = entry.function.on_arrays(arrays)
            elif entry.hot and gains and active_trace.get() is None:
                make = partial(self._shortcuts.for_op, stretch, entry, inputs, args, recorded)
                stretch.tip.expect(op, entry, (recorded, grad_enabled.get()), make)
            if entry.fallible:
                stretch.fallible[entry] = position or user_position()
            elif not is_plain and array is None and indices_in(op, args):
                check_indices(op, args, params)
            stretch.values.append(None)
            stretch.tip = entry
            result = stretch.pending(entry.first, entry.layouts[0], array)  # type: ignore[arg-type]
        except BaseException:
            self._recover(stretch)
            raise
        self.stretch = stretch
        return result

    def _add_op(
        self, stretch: Stretch, key: Any, call: Call, args: list[Array]
    ) -> tuple[Entry, Array]:
        """The entry of an op that is new here, and its result unless that is to wait."""
        waits = self._keeps_waiting(stretch)
        entry = Entry(stretch.tip, call, stretch.operands(call.op, args), len(stretch.values))
        (array,) = entry.compute(arrays := stretch.arguments(entry))
        is_view = call.op.view and (array.size <= 1 or np.may_share_memory(array, arrays[0]))
        entry.layouts = [Layout.of(array, is_view and len(args) == 1)]
        entry.fallible, entry.opening = may_fail(call.op, args), entry.opening or call.op
        largest = max(array, arrays[0], key=np.size)
        self._add(stretch, key, entry, 1, [] if is_view else [largest], 1)
        return entry, None if waits else array

    # Calls of our own functions

    def composite(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call a function that is made of ops, or repeat what such a call has done here before."""
        if (stretch := self.stretch) is None:  # another thread has just ended it
            return function(*args, **kwargs)
        shortcut = stretch.tip.expected.get(function)
        if shortcut is not None and (result := shortcut(stretch, args, kwargs)) is not None:
            return result
        is_outermost = not _is_function(current_scope.get()[1])  # type: ignore[index]
        if is_outermost and _comes_round(stretch, args) and is_layer(function) and self.is_own():
            self.finish()
            return self.composite(function, args, kwargs)
        tensors = hidden_tensors(stretch, function, args, kwargs)
        if not (tensors and self.is_own()) or active_trace.get():
            return function(*args, **kwargs)
        before = [(x, x._array, x._node) for x in tensors]
        run = partial(function, *args, **kwargs)
        result, span = self._watched(stretch, run, True, self._defers_all)
        if span is not None:
            make = partial(self._shortcuts.for_call, SampleCall(span, args, kwargs, before, result))
            span.start.expect(
                function, stretch.tip, (span.start, function, grad_enabled.get()), make
            )
        return result

    def _watched(
        self, stretch: Stretch, run: Callable[[], Any], views: bool, everything: bool
    ) -> tuple[Any, Span | None]:
        """What ``run`` gives, and what it has added if it only added, on the way to a program."""
        span = Span(stretch, stretch.tip, next(clock), current_scope.get())
        at_once, before = self._at_once, (self.defers_views, self._defers_all)
        try:
            self.defers_views, self._defers_all = views, everything
            result = run()
        finally:
            self.defers_views, self._defers_all = before
        is_whole = self.stretch is stretch and self._at_once == at_once
        return (
            result,
            span if is_whole and stretch.tip.hot and stretch.tip is not span.start else None,
        )

    # Backward passes

    def suits(self, order: list[Node]) -> bool:
        """Whether to replay a pass. Only on NumPy does the gradient of a written row cost a row."""
        writes = [node for node in order if node.op is setitem and type(node.value) is Spec]
        return len(writes) <= MAX_WRITES and self.is_own()

    def repeat_pass(
        self, outputs: Any, gradients: Any, targets: set[Node] | None, kind: tuple[bool, ...]
    ) -> dict[Node, Tensor] | None:
        """The results of a pass, if it is as one has been here before."""
        if (stretch := self.stretch) is None or not (shortcut := stretch.tip.expected.get(kind)):
            return None
        results = shortcut(stretch, outputs, gradients, targets)
        if results and stretch.fallible and not kind[0]:
            stretch.leaves = [*stretch.leaves, *results]
        return results

    def watch_pass(
        self,
        run: Callable[[], dict[Node, Tensor]],
        order: list[Node],
        gradients: Sequence[Any],
        seeds: dict[Node, Array],
        targets: set[Node] | None,
        settings: tuple[bool, ...],
    ) -> dict[Node, Tensor]:
        """Run a pass, and learn to repeat it."""
        stretch, kind = self.stretch, PassKind(*settings)
        if stretch is None or (kind.create_graph and not is_only_ops(order)):
            return run()
        seeds = {root: g._array if kind.create_graph else g for root, g in seeds.items()}
        results, span = self._watched(stretch, run, kind.create_graph, kind.create_graph)
        if span is not None:
            sample = SamplePass(span, kind, order, gradients, seeds, targets, results)
            make = partial(self._shortcuts.for_pass, sample)
            span.start.expect(settings, stretch.tip, (span.start, kind), make)
        return results

    def walk(
        self, order: list[Node], gradients: dict[Node, Array], targets: Any, shown: bool
    ) -> dict[Node, Array]:
        """As ``core.backward.walk``. The nodes that need no Python are one entry."""
        if self.stretch is not None and self.stretch.tip.length > GRAPHS * MAX_LENGTH:
            self.finish()
        if self.stretch is None:
            return walk(order, gradients, targets, shown)
        wanted = set(order)
        results: dict[Node, Array] = {}
        leaves: list[Node] = []
        plain: list[Node] = []
        for node in order:
            if node.op is None:
                leaves.append(node)
            elif needs_python(node, targets):
                self._pass_back(plain, gradients, wanted, shown)
                results |= _walk_one(node, gradients, targets, shown, wanted)
                plain = []
            else:
                plain.append(node)
                if len(plain) == GRAPHS * MAX_LENGTH:
                    self._pass_back(plain, gradients, wanted, shown)
                    self.finish()
                    plain = []
        self._pass_back(plain, gradients, wanted, shown)
        if (stretch := self.stretch) is not None and stretch.fallible and stretch.deferred:
            stretch.leaves = [*stretch.leaves, *leaves]
        return results | walk(leaves, gradients, targets, shown)

    def _pass_back(
        self, nodes: list[Node], gradients: dict[Node, Array], wanted: Container[Any], shown: bool
    ) -> None:
        stretch = self.stretch
        if stretch is None or not nodes:
            walk(nodes, gradients, (), shown, None, wanted)  # type: ignore[arg-type]
            return
        self.stretch = None
        try:
            key, numbers = describe(stretch, nodes, gradients, wanted)
            entry, arrays = stretch.tip.next.get(key), None
            if entry is None or not entry.hot:
                entry, arrays = self._count_links(stretch, entry, key, nodes, numbers, gradients)
                entry.differentiated |= shown
            first, layouts = entry.first, entry.layouts
            stretch.values += [None] * len(layouts)
            stretch.tip = entry
            found = None
            if shown and not arrays:
                found = NodeGradients(stretch, first, [node.order for node in nodes])
            for node, i in numbers.items():
                layout, array = layouts[i], arrays[i] if arrays else None
                if layout is not None and i >= len(nodes):
                    gradients[node] = stretch.pending(first + i, layout, array)
                elif layout is not None and shown:
                    node._gradient = found or array
        except BaseException:
            self._recover(stretch)
            raise
        self.stretch = stretch

    def _count_links(
        self,
        stretch: Stretch,
        entry: Entry | None,
        key: Any,
        nodes: list[Node],
        numbers: dict[Node, int],
        gradients: dict[Node, Array],
    ) -> tuple[Entry, Any]:
        waits = self._keeps_waiting(stretch)
        if entry is not None:
            return entry, None if waits else entry.compute(stretch.arguments(entry))
        seeded = {number: gradients[node] for node, number in numbers.items() if node in gradients}
        operands = operands_of(stretch, nodes, list(seeded.values()))
        links = Links(nodes, numbers, list(seeded))
        entry = Entry(stretch.tip, links, operands, len(stretch.values))
        arrays = entry.compute(stretch.arguments(entry))
        entry.layouts = [None if x is None else Layout.of(x) for x in arrays]
        self._add(stretch, key, entry, len(nodes), arrays, BACKWARD)
        self._in_graph = 1 + BACKWARD
        return entry, None if waits else arrays

    # Optimisers

    def update(
        self, rule: Update, operands: list[Array], state: list[np.ndarray]
    ) -> Sequence[np.ndarray] | None:
        """End the stretch with an update, and return its results; or None if it is not done."""
        if (stretch := self.stretch) is None or not self.is_own():
            return None
        if not ((shortcut := stretch.tip.expected.get(rule.key)) and shortcut(stretch, operands)):
            self._add_update(stretch, rule.key, operands)
        stretch.values += state
        results = self._end(stretch, None, rule)
        for x in operands if results is None else ():
            if type(x) is Pending and x.stretch is stretch:
                x.stretch = None  # the caller's use of it is no reason for a program to store it
        return results

    def _add_update(self, stretch: Stretch, rule: Any, operands: list[Array]) -> None:
        self.stretch = None
        try:
            key: Any = [rule]
            stretch.extend_key(key, None, operands)
            entry = stretch.tip.next.get(key := tuple(key))
            if entry is None:
                places = stretch.operands(None, operands)
                entry = Entry(stretch.tip, None, places, len(stretch.values))
                self._add(stretch, key, entry, len(operands), operands, 1)
            elif entry.hot:
                make = partial(self._shortcuts.for_update, stretch, entry, operands)
                stretch.tip.expect(rule, entry, None, make)
            stretch.tip = entry
        except BaseException:
            self._recover(stretch)
            raise


def _is_full(stretch: Stretch, op: Op, inputs: Sequence[Any], recorded: bool) -> bool:
    """Whether to end a stretch rather than go on in a new way."""
    tip, is_within = stretch.tip, _is_function(current_scope.get())
    if recorded and tip.differentiated:
        return True  # the next pass of a training loop begins
    if op.family == "stacked" and not is_within and _comes_round(stretch, inputs):
        return True
    longest = MAX_LENGTH * (GRAPHS if tip.recorded else 1)
    most = MAX_BYTES * (_WITHIN if is_within else 1)
    if tip.length < longest and tip.nbytes < most:
        return len(tip.next) >= MAX_BRANCHES and tip.previous is not None
    # Waiting for the op that it began with cuts a long loop at the same place each time.
    return op is tip.opening or tip.length > 2 * longest or tip.nbytes > 2 * most


def _comes_round(stretch: Stretch, operands: Sequence[Any]) -> bool:
    """Whether a layer uses a parameter again with no graph being made, as loops of inference do.

    Such a loop may read no value until its end. As one stretch it would seldom recur.
    """
    tip = stretch.tip
    if tip.recorded or tip.differentiated or tip.cost < _TURN or grad_enabled.get():
        return False
    weights = (x._array for x in leaves(operands) if isinstance(x, Tensor) and x.requires_grad)
    return any(map(stretch.has_used, weights))


def _is_function(scope: Scope) -> bool:
    return scope is not None and type(scope[0]) is str


def _walk_one(
    node: Node, gradients: dict[Node, Array], targets: Any, shown: bool, wanted: set[Node]
) -> dict[Node, Array]:
    """Pass a gradient back through one node. If its rule works on Tensors, the sums wait too."""
    if not (node.op.on_tensors and node in gradients):  # type: ignore[union-attr]
        return walk([node], gradients, targets, shown, None, wanted)
    parts = {node: gradients.pop(node)}
    results = walk([node], parts, targets, shown, None, wanted)
    for parent, part in parts.items():
        total = gradients.get(parent)
        gradients[parent] = part if total is None else (wrap(total) + wrap(part))._array
    return results
