"""The tracer: a log of everything that a function does to tensors while it really runs.

The graph holds only what gradients need. A trace holds every op, those of backward passes and
optimiser steps too. It is in single-assignment form: a write gives its target a new value.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from threading import get_ident
from typing import Any

import numpy as np

from tinygrad_mlp.core.limits import are_mixed
from tinygrad_mlp.core.modes import (
    active_trace,
    check_thread,
    current_scope,
    no_grad,
    private_traces,
    quiet,
)
from tinygrad_mlp.core.mutation import put_back
from tinygrad_mlp.core.node import Node, Spec, clock
from tinygrad_mlp.core.pending import Pending
from tinygrad_mlp.core.storage import (
    Path,
    Storage,
    alias_of,
    follower,
    keep,
    leave_if_alone,
    lend,
    links,
    on_array,
)
from tinygrad_mlp.core.tensor import Tensor, wrap
from tinygrad_mlp.ops.elementwise import detach
from tinygrad_mlp.ops.op import Array, Op
from tinygrad_mlp.support.callsite import Position, user_position
from tinygrad_mlp.trace.journal import Journal
from tinygrad_mlp.trace.script import Script
from tinygrad_mlp.trace.steps import Escape, Event, GradUse, Pass, Step, Value, Write, graft, needed

Views = dict[int, tuple[Path, Value]]
"""The value of each view of a storage, by the id of its path."""


class Policy:
    """What the owner of a trace may decide. As it stands, the function runs as it always does."""

    #: Whether the trace keeps its steps, and a journal of its writes.
    keeps_log = True
    #: Whether it keeps what its inputs were when it first saw them.
    keeps_inputs = False
    #: Whether ``.numpy()`` may be written to, which the trace cannot see.
    lends_memory = True
    #: Whether replay may put its ops off, as it needs none of their values.
    may_wait = False
    #: Whether a long ``scan`` may be one step, and not the steps of each pass.
    keeps_loops = False
    #: Whether its steps are to stand for the Python, so that it pays to prove a loop's body pure.
    skips_python = False
    #: Whether a pass raises for a gradient that ``math.exp(x)`` and the like have cut off.
    refuses_cuts = True
    #: The values that no other thread may use, as the trace would log none of its ops.
    private: Container[Value] | None = None

    def evaluate(self, op: Op, operands: Any, args: list[Array], params: dict[str, Any]) -> Array:
        """The result of an op. This may change ``args`` and ``params``."""
        return quiet.copy().run(op.forward, *args, **params)

    def constant(self, array: Array, lent: bool) -> Array:
        """What to use for an array that no op made. A ``lent`` one is the user's own memory."""
        return array

    def observe(self, event: Event) -> None:
        """Take note of what the function does, or raise to stop it."""

    def setting(self, settings: Mapping[str, Any], key: str) -> Any:
        """What a rule is to use for a setting (``hooks.live_setting``)."""
        return settings[key]

    def set_up(self, action: Callable[[], object]) -> None:
        """Run an action that makes missing state (``hooks.setting_up``)."""
        action()

    def repeat(self, action: Callable[[], object], settings: Sequence[Any]) -> None:
        """Run an action that no call may skip (``hooks.every_call``)."""
        action()

    def note_call(self, function: Callable[..., Any]) -> None:
        """A user's function is about to run outside any op (``hooks.about_to_call``)."""


class Replayable(Policy):
    """The policy of a trace that will be replayed on Tensors."""

    keeps_inputs, lends_memory = True, False


class Trace:
    """Logs the ops of this thread inside ``with Trace() as trace:``.

    Each array that it meets is labelled with a value. An enclosing trace sees none of the steps,
    only what they do to the world outside.
    """

    def __init__(self, policy: Policy | None = None) -> None:
        self.policy = policy or Policy()
        #: Others that follow the events, as the policy does.
        self.observers: list[Callable[[Event], None]] = []
        self.steps: list[Step] = []
        self.escapes: list[Escape] = []
        self.journal = Journal()
        #: The tensors from before the trace that were used.
        self.inputs: dict[Value, Tensor] = {}
        #: A snapshot of each from its first use, if the policy ``keeps_inputs``.
        self.sources: dict[Value, Tensor] = {}
        #: The inputs that were written to, and those of them that got other memory by ``.data =``.
        self.written: dict[Value, Tensor] = {}
        self.rebound: set[Tensor] = set()
        #: What to make of some inputs, which keeps their values, before they are differentiated.
        self.preparations: dict[Value, Callable[[Tensor], Tensor]] = {}
        #: If its owner sets a list here: each result of an op.
        self.results: list[weakref.ref[Tensor]] | None = None
        #: If set, the line of every step that has no node. That saves looking for its own.
        self.position: Position | None = None
        self.start = next(clock)
        self.outer: Trace | None = None
        self._thread = get_ident()
        self._refusal: Exception | None = None
        self._labels: dict[int, tuple[weakref.ref[np.ndarray], Value, Views | None]] = {}
        self._input_values: dict[int, Value] = {}
        #: The value that gradients reaching each node flow to, and the set of those values.
        self._histories: dict[Node, Value] = {}
        self._differentiable: set[Value] = set()

    def __enter__(self) -> Trace:
        self.outer = active_trace.get()
        active_trace.set(self)
        if self.policy.private is not None:
            private_traces.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        active_trace.set(self.outer)
        if self in private_traces:
            private_traces.remove(self)
        if self._refusal is not None and exception[0] is None:  # the other thread has kept it
            raise self._refusal

    # Arrays and values

    def label(self, array: Array, value: Value, views: Views | None = None) -> np.ndarray:
        """A new array object on the same memory, which stands for ``value``."""
        waits = type(array) is Pending and self.policy.may_wait
        fresh = array if waits and self.known(array) in (None, value) else np.asarray(array).view()
        self._labels[id(fresh)] = weakref.ref(fresh), value, views
        return fresh

    def known(self, array: Array) -> Value | None:
        """The value that ``array`` stands for, if it is part of this trace."""
        entry = self._labels.get(id(array))
        return entry[1] if entry and entry[0]() is array else None

    def current(self, x: Tensor) -> Value | None:
        """The value of ``x``, unless it is from before the trace and has not been written to."""
        if x._alias is not None and (views := self._views_of(x._alias.storage)) is not None:
            return self._derived(x._alias.storage, x._alias.path, views)
        return self.known(x._array)

    def _views_of(self, storage: Storage) -> Views | None:
        """If the storage has been written to: the values of those of its views that are in use."""
        entry = self._labels.get(id(storage.array))
        return entry[2] if entry and entry[0]() is storage.array else None

    def _derived(self, storage: Storage, path: Path, views: Views) -> Value:
        """Add the steps that take a view from the storage's new value, when it is first used."""
        missing: list[Any] = []
        while id(path) not in views:
            missing.append(path)
            path = missing[-1][0]
        value, follow = views[id(path)][1], follower(storage.array, on_array)
        for link in reversed(missing):
            (op, indices, params), array = link[1], follow(link)
            args, value = [value, *map(self.value_of, indices)], Value(array.shape, array.dtype)
            views[id(link)] = link, value
            self._add(
                Step(op, args, {**params}, value, False, current_scope.get(), user_position())
            )
        return value

    def alive(self) -> set[Value]:
        """The values that some array still stands for."""
        return {value for array, value, _ in self._labels.values() if array() is not None}

    def constant(self, array: Array, lent: bool = False) -> np.ndarray:
        """Label an array that did not come from an op."""
        array = self.policy.constant(array, lent)
        if lent and self.outer is not None:
            self.outer.policy.constant(array, lent)
        data = array.copy() if lent and self.policy.keeps_log else array
        return self.label(array, Value(array.shape, array.dtype, data))

    def value_of(self, x: Tensor | np.generic) -> Value:
        """The value that ``x`` holds now. A tensor not seen before becomes an input."""
        if not isinstance(x, Tensor):
            return Value((), x.dtype, x)
        value = self.known(x._array) if x._alias is None else self.current(x)
        if value is None:
            value = self._input_values.get(id(x)) or self.add_input(x)
            if value in self.written:
                self.escape("another thread changed a tensor that it writes to")
        if x._node is not None and value.name is None:
            value.name = x._node.name
        return value

    def add_input(self, x: Tensor, source: Tensor | None = None) -> Value:
        """Make ``x`` an input. In a replay ``source`` takes its place, or else ``x`` as it is."""
        check_thread(x, source)
        leave_if_alone(x)  # or a write to it would be one to a whole that nobody holds
        value = self._input_values[id(x)] = Value(x.shape, x.dtype)
        self.inputs[value] = x
        if source is None and self.policy.keeps_inputs:
            array, outer = keep(x), self.outer
            source = wrap(outer.label(array, outer.value_of(x)) if outer else array, x._node)
        if source is not None:
            self.sources[value] = source
        if x._node is not None and x._node.requires_grad:
            self._histories.setdefault(x._node, value)
            self._differentiable.add(value)
        return value

    def prepare(self, node: Node, function: Callable[[Tensor], Tensor]) -> None:
        """Have the input with this node go through ``function``, whenever the trace is used."""
        if node in self._histories:
            self.preparations[self._histories[node]] = function

    def prepared_sources(self) -> dict[Value, Tensor]:
        """``sources``, for a replay whose results will be differentiated."""
        return self.sources | {v: f(self.sources[v]) for v, f in self.preparations.items()}

    def with_history(self, x: Tensor) -> Value:
        """A value that, when replayed, has the values of ``x`` and passes gradients as it does.

        After a write that is not recorded, a tensor's values come from one step and its history
        from another. This then adds a step that says so.
        """
        return self._tied(self.value_of(x), x._node)

    def _tied(self, value: Value, node: Node | None) -> Value:
        history = self._histories.get(node) if node is not None and node.requires_grad else None
        if history is value or (history is None and value not in self._differentiable):
            return value
        op, args = (detach, [value]) if history is None else (graft, [value, history])
        tied = Value(value.shape, value.dtype)
        self._add(Step(op, args, {}, tied, True, current_scope.get(), user_position()))
        return tied

    def script(self, results: Sequence[Value], also: Iterable[Value] = ()) -> Script:
        """What it takes to compute ``results`` again. It holds none of the arrays in between."""
        hooks = {
            value: [*node.hooks.values()]
            for node, value in self._histories.items()
            if node.hooks and value not in self.inputs
        }
        return Script(needed(self.steps, [*results, *also]), results, hooks)

    def hands_out_factors(self, results: Sequence[Value]) -> bool:
        """Whether the values and vectors of a factorisation both lead to arrays among ``results``.

        Their gradient may then need the graph that follows, and so cannot be that of one node.
        """
        factored = {step.out for step in self.steps if step.op.limit and step.recorded}
        steps = needed(self.steps, [y for y in results if y.shape]) if factored else []
        return any(are_mixed(s.out.shape for s in steps if x in s.args) for x in factored)

    # What the engine reports

    def evaluate(self, op: Op, operands: Any, args: list[Array], params: dict[str, Any]) -> Array:
        """Compute an op."""
        try:
            return self.policy.evaluate(op, operands, args, params)
        except Exception:
            self.escape(f"it goes on after an error in {op.name}")
            raise

    def log(self, op: Op, operands: Sequence[Any], params: dict[str, Any], result: Tensor) -> None:
        """An op has made ``result``."""
        values, node = list(map(self.value_of, operands)), result._node
        out = Value(result._array.shape, result._array.dtype)
        result._array = self.label(result._array, out)
        if self.results is not None:
            self.results.append(weakref.ref(result))
        if (alias := result._alias) and (views := self._views_of(alias.storage)) is not None:
            views.setdefault(id(alias.path), (alias.path, out))
        if node is None or node.op is None:
            scope, position = current_scope.get(), self.position
            if self.policy.skips_python and scope and type(scope[0]) is Node:
                position = scope[0].position  # deep in a backward pass, this is far quicker
            self._add(Step(op, values, params, out, False, scope, position or user_position()))
            return
        # The node's arrays are labelled too, for a backward pass within the trace.
        node.args = tuple(map(self._labelled, node.args, values))
        node.value = node.value if type(node.value) is Spec else result._array
        args = list(map(self._tied, values, node.parents))
        self._histories[node] = out
        self._differentiable.add(out)
        self._add(Step(op, args, params, out, True, node.scope, node.position))  # type: ignore[arg-type]

    def _labelled(self, array: Array, value: Value) -> Array:
        is_number = isinstance(array, np.generic) and array is value.data
        as_it_is = type(array) is Spec or self.known(array) is value or is_number
        return array if as_it_is else self.label(array, value)

    def _add(self, step: Step) -> None:
        if self.policy.keeps_log:
            self.steps.append(step)
        self._tell(step)

    def _tell(self, event: Event) -> None:
        self.policy.observe(event)
        for observe in self.observers:
            observe(event)

    def escape(
        self, reason: str, x: Tensor | None = None, kind: Any = "other", how: str = ""
    ) -> None:
        """Note something that a replay would not repeat, such as a read of ``x``."""
        value = None if x is None else self.value_of(x)
        if value is not None and value.data is not None:
            return
        escape = Escape(reason, user_position(), value, kind, how)
        if self.policy.keeps_log:
            self.escapes.append(escape)
        self._tell(escape._replace(array=None if x is None else x._array))
        if x is None and self.outer is not None:
            self.outer.escape(reason)

    def check_thread(self, operands: Sequence[Any]) -> None:
        """Some thread is about to use these. For another, that may be an escape."""
        trace = active_trace.get()  # a thread that has been given a copy of the context is logged
        while trace is not None and trace is not self:
            trace = trace.outer
        if trace is self or get_ident() == self._thread:
            return
        for x in [x for x in operands if isinstance(x, Tensor)]:
            whole = x._alias and self.known(x._alias.storage.array)
            value = self.known(x._array) or whole or self._input_values.get(id(x))
            if value in (self.policy.private or ()):
                try:
                    self.escape("another thread uses a tensor", x, how="thread")
                except Exception as error:
                    self._refusal = error
                    raise

    def note_grad(self, node: Node, reads: bool = False, writes: bool = False) -> None:
        """The ``.grad`` of a node is about to be looked at or replaced."""
        self._tell(GradUse(node, reads, writes))
        if self.policy.keeps_log:
            self.journal.save_grad(node)
        if self.outer is not None and node.order < self.start:
            self.outer.note_grad(node, reads, writes)

    def note_pass(self, order: list[Node]) -> None:
        """A backward pass is about to visit these nodes."""
        self._tell(Pass(order))
        if self.outer is not None:
            self.outer.note_pass([node for node in order if node.order < self.start])

    # Writes

    def write(self, x: Tensor, new: Tensor, perform: Callable[[], None]) -> None:
        """Call ``perform``, which writes ``new`` to ``x``, and so to all that shares its memory."""
        if x._alias is not None and self.current(x) is None:
            leave_if_alone(x)
        whole = self._whole(x)
        is_input, old = self.current(whole) is None, self.value_of(whole)
        if x._alias is not None and x._alias.path is not None:
            with no_grad():
                new = put_back(whole, links(x._alias.path), new)
        value, result = old, self.value_of(new)
        self._before_write(whole, is_input, result)
        try:
            perform()
            value = result
        except Exception:
            self.escape("it goes on after an error in a write")
            raise
        finally:  # even a write that failed may have moved the memory
            if whole._alias is None:
                whole._array = self.label(whole._array, value)
            else:
                storage = whole._alias.storage
                storage.array = self.label(storage.array, value, {id(None): (None, value)})
            if is_input:
                self.written[old] = whole

    def _whole(self, x: Tensor) -> Tensor:
        """A tensor that shows all the memory of ``x``. One that is already an input comes first."""
        if x._alias is None:
            return x
        storage = x._alias.storage
        is_rewritten = self._views_of(storage) is not None  # then any will do
        members = [(x, x._alias)] if is_rewritten else storage.tensors()
        wholes = [member for member, alias in members if alias.path is None]
        if not wholes:
            storage.join(made := wrap(storage.array))
            return made
        return next((whole for whole in wholes if id(whole) in self._input_values), wholes[0])

    def _before_write(self, whole: Tensor, is_input: bool, new: Value) -> None:
        self._tell(Write(whole, is_input, new))
        storage = whole._alias and whole._alias.storage
        for member, _ in (
            storage.tensors() if storage and is_input and self.policy.keeps_inputs else ()
        ):
            self.value_of(member)  # while it still has its first values
        # An array that the function has wrapped may be from outside too. A replay leaves it alone.
        is_lent = storage and storage.loans and not self.policy.keeps_inputs
        if self.policy.keeps_log and (is_input or is_lent):
            self.journal.save_tensor(whole)

    def rebind(self, x: Tensor, source: Tensor) -> np.ndarray:
        """``x.data = source`` is about to happen. Return the array that ``x`` is to show."""
        if self.current(source) is None:
            self.escape("it makes one tensor share the memory of another")
        storage = x._alias and x._alias.storage
        written = (whole._alias and whole._alias.storage for whole in self.written.values())
        if storage and (storage.loans or len(storage.tensors()) > 1) and storage in written:
            self.escape("it takes a tensor off shared memory that it has written to", how=".data")
        is_input, old = self.current(x) is None, self.value_of(x)
        self._before_write(x, is_input, self.value_of(source))
        if is_input:
            self.written[old] = x
        self.rebound.add(x)
        return self.label(source._array, self.value_of(source))

    def lend(self, x: Tensor) -> np.ndarray:
        """``x.numpy()``."""
        x._peek(".numpy()")
        if not self.policy.lends_memory:
            view = np.asarray(x._array).view()
            view.flags.writeable = False
            return view
        storage = alias_of(x).storage
        if not (storage.held or storage.has_copies):
            return lend(x)
        # The memory is about to move, and its labels have to move with it.
        labels = [(member, self.known(member._array)) for member, _ in storage.tensors()]
        whole, views = self.known(storage.array), self._views_of(storage)
        array = lend(x)
        for member, value in labels:
            member._array = member._array if value is None else self.label(member._array, value)
        storage.array = storage.array if whole is None else self.label(storage.array, whole, views)
        return array
