"""Tracing one real call of a function, and deciding whether a program can repeat it."""

from __future__ import annotations

import functools
import inspect
import itertools
import numbers
import traceback
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tinygrad_mlp.compiler.frontend import rehearsal
from tinygrad_mlp.compiler.frontend.arguments import (
    as_leaf,
    check_result,
    exchange,
    is_array,
    journal_of,
    layout_of,
    real,
    roots_in,
    unwrap_items,
)
from tinygrad_mlp.compiler.frontend.arrays import TracedArray
from tinygrad_mlp.compiler.frontend.bytecode import returns_item
from tinygrad_mlp.compiler.frontend.facts import Fact, FactKind, TensorFacts, fingerprint
from tinygrad_mlp.compiler.frontend.objects import Scanner
from tinygrad_mlp.compiler.frontend.refusal import Refusal, TooLong
from tinygrad_mlp.compiler.frontend.state import ClassOf, State
from tinygrad_mlp.core import dtypes
from tinygrad_mlp.core.modes import grad_enabled, no_grad, quiet
from tinygrad_mlp.core.node import Node
from tinygrad_mlp.core.storage import Alias, links
from tinygrad_mlp.core.tensor import Tensor, as_tensor, wrap
from tinygrad_mlp.functions.generator import default_generator
from tinygrad_mlp.interop.graph_array import GraphArray, as_array
from tinygrad_mlp.ops.elementwise import detach
from tinygrad_mlp.ops.indexing import getitem
from tinygrad_mlp.ops.op import Op
from tinygrad_mlp.support import progress, tree
from tinygrad_mlp.support.callsite import Position, is_ours, user_position, user_site
from tinygrad_mlp.support.collector import collector_paused
from tinygrad_mlp.trace.journal import Journal
from tinygrad_mlp.trace.steps import Escape, Event, GradUse, Pass, Step, Value, Write
from tinygrad_mlp.trace.tracer import Policy, Trace

MAX_OPS = 200_000  # with those of backward passes and updates

_IN_GRAD_MODE = no_grad(lambda: None).__code__
_ENGINE_STATE = [
    ("the default generator", default_generator),
    ("the default dtype", dtypes.settings),
    ("Tensor", ClassOf(Tensor)),
]


class Setting(NamedTuple):
    """A float that is read afresh on each call, with the value that it had."""

    settings: Any
    key: str
    #: Which item it is, if the setting is a tuple of floats; otherwise -1.
    item: int
    value: Any
    tensor: Tensor


class Recording(Policy):
    """One traced call of ``function``. If that is not provably pure, a Refusal comes first.

    When the call passes ``MAX_OPS``, ``too_long`` is given the refusal. If it raises that, the call
    is undone. Otherwise it runs on, with no log. ``run_loop`` may give the result of a loop's op.

    If it ``may_rehearse``, large results are left blank. It then raises ``NeedsValues``, with the
    call undone, at anything that the values could bear on.
    """

    keeps_loops = skips_python = True

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        too_long: Callable[[TooLong], None],
        run_loop: Callable[..., Any],
        may_rehearse: bool,
    ) -> None:
        self.trace = trace = Trace(weakref.proxy(self))
        self.name = name
        self._ops, self._too_long, self._run_loop = 0, too_long, run_loop
        #: Whether some results were left blank, so that none of the values can be trusted.
        self.is_rehearsal, self._may_rehearse = False, may_rehearse
        self.settings: list[Setting] = []
        self.actions: list[Callable[[], object]] = []
        self._set_up: set[int] = set()  # the facts that setting up has changed
        #: The inputs that ``derive_views`` took out, and the steps that stand for them.
        self.views: dict[Value, Tensor] = {}
        self.view_steps: list[Step] = []
        #: For each node whose ``.grad`` was used: what it was, and whether that mattered.
        self.grads: dict[Node, tuple[Tensor | None, bool]] = {}
        #: The value whose ``.item()`` the function returns.
        self.item: Value | None = None
        self._number: Any = None
        #: The flags, such as ``training``, that the call changed, with their new values.
        self.switches: list[Fact] = []
        self._lent_arrays: list[np.ndarray] = []
        self._lent_written: list[np.ndarray] = []

        passed = args, kwargs
        originals, layout = tree.leaves(passed), layout_of(passed)
        self._passed = journal_of(passed)
        self.leaves = tuple(map(as_leaf, originals))
        self._roots = [(name, function), *_ENGINE_STATE, *roots_in(passed)]
        self._scanner = Scanner(self._roots)
        self.state = self._scanner.state
        # An array has a stand-in, and a list is taken for any other with the same items.
        anonymous = any(map(is_array, self.leaves)) or any(
            isinstance(x, dict | list | tuple) for x in (*args, *kwargs.values())
        )
        if anonymous and self.state.identity_test:
            raise self.state.identity_test.refusal(
                "could tell one array or list argument from another"
            )
        #: The arguments' leaves, with a Tensor for each array.
        self.arguments = [as_tensor(leaf) if is_array(leaf) else leaf for leaf in self.leaves]
        #: What each of those tensors was before the call.
        self.facts = {x: TensorFacts.of(x) for x in self.arguments if isinstance(x, Tensor)}
        stand_ins = (
            TracedArray(original, tensor, trace) if is_array(leaf) else original
            for original, leaf, tensor in zip(originals, self.leaves, self.arguments, strict=True)
        )
        given = exchange((args, kwargs), lambda _: next(stand_ins))
        mode = grad_enabled.get()
        try:
            # Finalisers would be taken for the function's work.
            with collector_paused(), trace:
                for argument in self.facts:
                    trace.value_of(argument)
                self.traced_result = function(*given[0], **given[1])
                if grad_enabled.get() != mode:
                    trace.escape("it changes the grad mode for its caller")
                #: What each written input has become.
                self.final = {old: trace.value_of(x) for old, x in trace.written.items()}
        except BaseException as error:
            if not self.is_rehearsal:
                if isinstance(error, TooLong):
                    trace.journal.undo()
                raise
            grad_enabled.set(mode)
            self._note_flipped()
            self.take_back()
            raise rehearsal.NeedsValues if isinstance(error, Exception) else error from None
        finally:
            exchange(given, real)
            for change in self.state.changes():  # the function may have kept a stand-in
                if isinstance(change, Fact) and isinstance(change.holder, dict | list):
                    unwrap_items(change.holder)
        self._note_flipped()
        self._layout, self._arguments_changed = layout, layout_of(passed) != layout
        stood_in = any(
            type(x) in (TracedArray, GraphArray) for x in tree.leaves(self.traced_result)
        )
        self.result = (
            tree.map_leaves(_returned, self.traced_result) if stood_in else self.traced_result
        )

    def _note_flipped(self) -> None:
        self.flipped = {
            x: facts.requires_grad
            for x, facts in (*self.state.tensors.values(), *self.facts.items())
            if x.is_leaf and x.requires_grad != facts.requires_grad
        }
        for x, flag in self.flipped.items():
            self.trace.journal.save_attribute(x, "requires_grad", flag)

    def take_back(self) -> None:
        """Undo a rehearsal, and whatever it has changed in Python, apart from setting up."""
        self.trace.journal.undo()
        self._passed.undo()
        changes: Any = [c for c in self._scanner.state.changes() if id(c) not in self._set_up]
        rehearsal.put_back(changes)

    def _needs_values(self) -> None:
        """Something is about to happen that cannot be taken back, or that depends on values."""
        self._may_rehearse = False
        if self.is_rehearsal:
            raise rehearsal.NeedsValues

    # The policy of the trace

    def evaluate(self, op: Op, operands: Any, args: list[Any], params: dict[str, Any]) -> Any:
        """See ``Policy.evaluate``."""
        result = None
        if op.family == "custom":
            self._needs_values()
        elif self._may_rehearse:
            result = quiet.copy().run(self._blank, op, args, params)
        if op.family == "loop" and result is None:
            result = self._run_loop(op, args, params)
        return quiet.copy().run(op.forward, *args, **params) if result is None else result

    def _blank(self, op: Op, args: list[Any], params: dict[str, Any]) -> Any:
        least = rehearsal.LEAST_LATER if self.is_rehearsal else rehearsal.LEAST_ELEMENTS
        result = rehearsal.blank_result(op, args, params, least)
        if result is not None and not self.is_rehearsal:
            self.is_rehearsal = self._may_rehearse = rehearsal.is_safe(self.state)
        return result if self.is_rehearsal else None

    def constant(self, array: Any, lent: bool) -> Any:
        """See ``Policy.constant``."""
        self._lent_arrays += [array] * lent
        return array

    def observe(self, event: Event) -> None:
        """Note the gradients that are used, and whatever no program could repeat."""
        trace = self.trace
        if type(event) is Step:
            self._ops += 1
            if self._ops % 16 == 1 or self._ops > MAX_OPS:
                self._note_length()
            masks = event.op is getitem and event.args[1:]
            if masks and any(mask.dtype == bool and mask.data is None for mask in masks):
                trace.escape("indexing with a mask gives a shape that depends on the data")
        elif type(event) is Escape:
            if event.kind == "item" and _is_returned(event.position, self._roots[0][1]):
                self.item, self._number = event.value, np.asarray(event.array).item()
            else:
                self._needs_values()
        elif type(event) is GradUse:
            self.grads.setdefault(event.node, (event.node.own_grad(), event.reads))
        elif type(event) is Pass:
            if any(node.op is not None and node.order < trace.start for node in event.order):
                trace.escape("it differentiates through a graph that was built before the call")
        elif type(event) is Write and (alias := event.tensor._alias) and alias.storage.loans:
            memory = alias.storage.array
            if event.is_input:
                self._lent_written.append(memory)
            elif not any(np.may_share_memory(memory, other) for other in self._lent_written):
                trace.escape("it writes to a NumPy array")

    def _note_length(self) -> None:
        progress.note("tracing", self._ops)
        if self._ops == MAX_OPS + 1:
            self._needs_values()
            self._too_long(TooLong(MAX_OPS, user_site()))
        if self._ops > MAX_OPS:
            self.trace.steps.clear()

    def setting(self, settings: Mapping[str, Any], key: str) -> Any:
        """See ``live_setting``."""
        if self.actions:
            self.trace.escape(f"it reads {key!r} after a scheduler's step")
        facts = [fact for fact in self.state.facts if fact.holder is settings]
        untouched = any(fact.key == key and fact.value is settings[key] for fact in facts)
        value = settings[key]
        items = dict(enumerate(value)) if type(value) is tuple else {-1: value}
        are_numbers = all(isinstance(x, numbers.Real) for x in items.values())
        if not untouched or self.state.user_may_read(settings) or not are_numbers:
            return value  # a constant, which is guarded like any other
        tensors = {i: wrap(np.array(x, np.float64)) for i, x in items.items()}
        self.settings += [Setting(settings, key, i, value, x) for i, x in tensors.items()]
        return tensors[-1] if -1 in tensors else tuple(tensors.values())

    def set_up(self, action: Callable[[], object]) -> None:
        """See ``setting_up``."""
        earlier = set(map(id, self.state.changes()))
        action()
        self._set_up |= set(map(id, self.state.changes())) - earlier

    def repeat(self, action: Callable[[], object], settings: Sequence[Any]) -> None:
        """See ``every_call``."""
        if any(map(self.state.user_may_read, settings)):
            self.trace.escape("it can read the settings that a scheduler in it changes")
        if not self.is_rehearsal:  # or else the program will do it
            self._needs_values()
            action()
        self.actions.append(action)

    def note_call(self, function: Callable[..., Any]) -> None:
        """See ``about_to_call``."""
        self._roots.append((getattr(function, "__name__", "a primitive"), function))
        try:
            self._scanner.extend(self._roots[-1:])
        except Refusal as refusal:
            self.trace.escapes.append(Escape(refusal.reason, user_position()))
        if self.trace.escapes or not rehearsal.is_safe(self.state):
            self._needs_values()

    # After the call

    def check(self) -> str | None:
        """Raise a Refusal if the call cannot be repeated. Else name any state that it changed.

        Such a change may be a one-off, as when a layer sets itself up on its first call.
        """
        if self.is_rehearsal and not self._may_rehearse:
            raise Refusal("it has caught the end of a rehearsal")
        escapes = self.trace.escapes
        returned = self.item is not None and fingerprint(self.result) == fingerprint(self._number)
        if len(escapes) > returned:
            raise Refusal(escapes[0].reason, escapes[0].site)
        if self._ops > MAX_OPS:
            raise TooLong(MAX_OPS)
        if any((old.shape, old.dtype) != (new.shape, new.dtype) for old, new in self.final.items()):
            raise Refusal("it changes the shape or dtype of a tensor")
        self._refuse_hidden_aliases()
        check_result(self.traced_result, self.state, self._layout)
        if self._arguments_changed:
            raise Refusal("it changes a list or dict that was passed to it")
        self._free_settings(self.state)
        changes = [change for change in self.state.changes() if id(change) not in self._set_up]
        switches: list[Any] = list(filter(self._is_switch, changes))
        others = [change for change in changes if not self._is_switch(change)]
        self.switches = [fact.now() for fact in switches]
        flags = Journal()
        for fact, journal in itertools.product(switches, (flags, self.trace.journal)):
            write = functools.partial(fact.holder.__setitem__, fact.key)
            journal.save((id(fact.holder), fact.key), fact.read, write, fact.value)
        changed = None
        for change in others:
            changed = f"it changes {change.label}"
            if not isinstance(change, Fact) or isinstance(change.holder, list):
                raise Refusal(changed)
            if isinstance(change.value, Tensor):
                changed += " (write to that tensor in place, with copy_)"
        if changed or self._set_up:
            flags.undo()
            try:
                before, self.state = self.state, Scanner(self._roots).state
                late = (change for change in before.changes() if id(change) not in self._set_up)
                changed = changed or next((f"it changes {change.label}" for change in late), None)
                self.state.tensors.update(before.tensors)
                self._free_settings(self.state)
            finally:
                flags.undo()
        return changed

    def _is_switch(self, change: Any) -> bool:
        """Whether an object's flag went from True to False or back. A program can repeat that."""
        if not (
            isinstance(change, Fact)
            and change.kind is FactKind.ITEM
            and type(change.holder) is dict
        ):
            return False
        by_itself = self.state.names.may_set(change.key)  # and not another thread's doing
        return by_itself and type(change.value) is type(change.read()) is bool

    def _refuse_hidden_aliases(self) -> None:
        """A program would not know that a write to one NumPy array changes another."""
        written = self.trace.written
        others = [x._array for value, x in self.trace.inputs.items() if value not in written]
        bounds = [byte_bounds(array) for array in self._lent_written]
        for other in (*others, *self._lent_arrays, *self.state.arrays) if bounds else ():
            low, high = byte_bounds(np.asarray(other))
            if any(low < stop and start < high for start, stop in bounds):
                raise Refusal("it writes to memory that it also reads in another way")

    def _free_settings(self, state: State) -> None:
        """Stop watching the floats that are read afresh."""
        free = {(id(d), key) for d, key, *_ in self.settings if not state.user_may_read(d)}
        state.facts = [
            fact
            for fact in state.facts
            if type(fact.key) is not str or (id(fact.holder), fact.key) not in free
        ]

    def derive_views(self, tensors: list[Tensor]) -> dict[Tensor, Alias]:
        """Compute each input that is a view of a written tensor from that, in ``view_steps``.

        Return the views and their bases, each with the alias that this relies on.
        """
        wholes = {
            x._alias.storage: (value, x)
            for value, x in self.trace.written.items()
            if x._alias and x not in self.trace.rebound and x not in self.facts
        }
        first_values = {x: value for value, x in self.trace.inputs.items()}
        aliases: dict[Any, Any] = {}
        steps: list[Step] = []
        for x in tensors:
            if x._alias is None or x._alias.storage not in wholes:
                continue
            value, whole = wholes[x._alias.storage]
            if x is whole:
                continue
            aliases |= {x: x._alias, whole: whole._alias}
            if x in first_values and x not in self.facts:
                array = whole._array
                for op, indices, params in links(x._alias.path):
                    array = op.forward(array, *[i._array for i in indices], **params)
                    args = [value, *[Value((), i.dtype, i._array) for i in indices]]
                    out = Value(array.shape, array.dtype)
                    steps.append(Step(op, args, params, out, False, None, user_position()))
                    value = out
                steps.append(
                    Step(detach, [value], {}, first_values[x], False, None, user_position())
                )
                self.views[first_values[x]] = self.trace.inputs.pop(first_values[x])
        self.view_steps = steps
        return aliases

    def rerun(self, run: Callable[[], Any], failure: object) -> Any:
        """Undo the call and have ``run`` do it. If that gives ``failure``, redo the traced one."""
        self.trace.journal.undo()
        now = [settings[key] for settings, key, *_ in self.settings]
        result = failure
        try:
            for settings, key, _, before, _ in self.settings:
                settings[key] = before if self.actions else settings[key]
            result = run()
        finally:
            for (settings, key, *_), value in zip(self.settings, now, strict=True):
                settings[key] = value
            if result is failure:
                self.trace.journal.undo()
        return result


def _returned(leaf: Any) -> Any:
    """What the function would return with no trace, for which arrays need no stand-ins."""
    return as_array(leaf._tensor) if type(leaf) is GraphArray else real(leaf)


def _is_returned(position: Position, function: Any) -> bool:
    """Whether the ``.item()`` at ``position`` goes straight to the caller of ``function``."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe()))
    inner = itertools.takewhile(lambda code: code is not Recording.__init__.__code__, codes)
    running = [id(code) for code in inner if not is_ours[code.co_filename]]
    return running == [id(_own_code(function))] and returns_item(*position)


def _own_code(function: Any) -> types.CodeType | None:
    """The code whose result is that of ``function``, if nothing in between can change it."""
    kind = type(function)
    if kind is functools.partial or kind is types.MethodType:
        return _own_code(function.func if kind is functools.partial else function.__func__)
    if kind is not types.FunctionType:
        call = inspect.getattr_static(kind, "__call__")
        return _own_code(call) if type(call) is types.FunctionType else None
    if function.__code__ is _IN_GRAD_MODE:
        return _own_code(function.__wrapped__)
    return function.__code__
