"""One real call of a function, with all that is needed to repeat it or to know that we cannot."""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.compiler.capture.arrays import TracedArray
from tinygrad_mlp.compiler.capture.spy import Spy
from tinygrad_mlp.compiler.capture.state import Fact, State, TensorFacts, is_trusted
from tinygrad_mlp.core import dtypes, tree
from tinygrad_mlp.core.errors import Site, is_ours, user_position
from tinygrad_mlp.core.node import Node
from tinygrad_mlp.core.random import default_generator
from tinygrad_mlp.core.storage import Alias, keep, links, store
from tinygrad_mlp.core.tensor import Tensor, as_tensor, wrap
from tinygrad_mlp.core.trace import Step, Trace, Value
from tinygrad_mlp.ops.elementwise import detach
from tinygrad_mlp.ops.op import Op
from tinygrad_mlp.transforms.tape import Tape


class Refusal(Exception):
    """Why a call cannot be compiled, and where."""

    def __init__(self, reason: str, site: Site | None = None) -> None:
        super().__init__(reason)
        self.reason, self.site = reason, site


class Setting(NamedTuple):
    """A float that is read afresh on each call, with the value that it had."""

    settings: Any
    key: str
    tensor: Tensor


def is_array(leaf: Any) -> bool:
    """Whether an argument is a NumPy array that native code can read."""
    return (
        type(leaf) in (np.ndarray, np.memmap) and leaf.dtype.kind in "biuf" and leaf.dtype.isnative
    )


class Recording(Tape):
    """Runs ``function`` for real. ``result`` is what it returned."""

    def __init__(
        self, function: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        super().__init__()
        self.expand = True
        self.name = name
        self.settings: list[Setting] = []
        self.actions: list[Callable[[], object]] = []
        self._set_up: set[int] = set()  # the facts that setting up has changed
        self.rebound: set[Tensor] = set()
        #: The inputs that ``derive_views`` took out, and the steps that stand for them.
        self.views: dict[Value, Tensor] = {}
        self.view_steps: list[Step] = []
        #: For each node whose ``.grad`` was used: what it was, and whether that mattered.
        self.grads: dict[Node, tuple[Tensor | None, bool]] = {}
        self._other_values: dict[Tensor, np.ndarray] = {}
        #: The tensor whose ``.item()`` the function returns.
        self.item: Tensor | None = None

        self.leaves = tree.leaves((args, kwargs))
        self._roots = [("the function", function), ("", default_generator), ("", dtypes.settings)]
        for leaf in self.leaves:
            hooks = leaf._node and leaf._node.hooks if isinstance(leaf, Tensor) else None
            self._roots.append(
                ("an argument", hooks if isinstance(leaf, Tensor) or is_array(leaf) else leaf)
            )
        self.state = State(self._roots)
        #: The arguments' leaves, with a Tensor for each array.
        self.arguments = [as_tensor(leaf) if is_array(leaf) else leaf for leaf in self.leaves]
        #: What each of those tensors was before the call.
        self.facts = {x: TensorFacts.of(x) for x in self.arguments if isinstance(x, Tensor)}
        stand_ins = (
            TracedArray(leaf, tensor, self) if is_array(leaf) else leaf
            for leaf, tensor in zip(self.leaves, self.arguments, strict=True)
        )
        given = _exchange((args, kwargs), lambda _: next(stand_ins))
        try:
            with self, Spy(self.state) as self.spy:
                for argument in self.facts:
                    self.read(argument)
                self.traced_result = function(*given[0], **given[1])
                #: What each written input has become. Lent memory forgets that on leaving.
                self.final = {old: self.value_of(x) for old, x in self.written.items()}
        finally:
            _exchange(given, _real)
        self.flipped = {
            x: facts.requires_grad
            for x, facts in (*self.state.tensors.values(), *self.facts.items())
            if x.is_leaf and x.requires_grad != facts.requires_grad
        }
        after = tree.leaves((args, kwargs))
        self._arguments_changed = list(map(id, after)) != list(map(id, self.leaves))
        stood_in = any(type(leaf) is TracedArray for leaf in tree.leaves(self.traced_result))
        self.result = tree.map_leaves(_real, self.traced_result) if stood_in else self.traced_result

    # What the engine reports

    constant = Trace.constant

    def read(self, x: Tensor) -> np.ndarray:
        """As in ``Tape``, but with no copy: an input may be a whole data set."""
        count = len(self.inputs)
        array = Trace.read(self, x)
        if len(self.inputs) > count:
            self.add_source(next(reversed(self.inputs)), x, x._node)
        return array

    def escape(self, reason: str, x: Tensor | None = None) -> None:
        """See ``Trace.escape``."""
        if reason.startswith(".numpy()"):  # the caller may write to it, so get out of the way
            super().escape(reason)
            self.__exit__()
        elif x is not None and _is_returned_item():
            self.item = x
        else:
            super().escape(reason, x)

    def run(self, op: Op, operands: Sequence[Any], params: dict[str, Any], recorded: bool) -> Any:
        """See ``Trace.run``."""
        if op.family == "custom" and op.expansion is None:
            with self.spy.paused():
                return super().run(op, operands, params, recorded)
        if op.name == "getitem" and any(x.dtype == bool for x in operands[1:]):
            masks = [self.value_of(x) for x in operands[1:] if x.dtype == bool]
            if any(mask.data is None for mask in masks):
                self.escape("indexing with a mask gives a shape that depends on the data")
        return super().run(op, operands, params, recorded)

    def note_write(self, x: Tensor) -> None:
        """See ``Trace.note_write``."""
        if not self.known(x._array):
            lent = x._alias is not None and x._alias.storage.loans
            self._other_values[x] = np.array(x._array, copy=bool(lent) or None)
        Trace.note_write(self, x)

    def note_rebinding(self, x: Tensor, source: Tensor) -> None:
        """See ``Trace.note_rebinding``."""
        if (x.shape, x.dtype) != (source.shape, source.dtype):
            self.escape("it changes the shape or dtype of a tensor")
        self.rebound.add(x)
        super().note_rebinding(x, source)

    def note_grad(self, node: Node, reads: bool = False, writes: bool = False) -> None:
        """See ``Trace.note_grad``."""
        self.grads.setdefault(node, (node.grad, reads))

    def note_pass(self, order: list[Node]) -> None:
        """See ``Trace.note_pass``."""
        if any(node.op is not None and node.order < self.start for node in order):
            self.escape("it differentiates through a graph that was built before the call")

    def setting(self, settings: Mapping[str, Any], key: str) -> Any:
        """See ``live_setting``."""
        if self.actions:
            self.escape(f"it reads {key!r} after a scheduler's step")
        if not isinstance(settings, dict) or isinstance(settings[key], Tensor):
            return settings[key]
        self.settings.append(Setting(settings, key, wrap(np.array(settings[key], np.float64))))
        return self.settings[-1].tensor

    def set_up(self, action: Callable[[], object]) -> None:
        """See ``setting_up``."""
        with self.spy.paused():
            earlier = set(map(id, self.state.changes()))
            super().set_up(action)
            self._set_up |= set(map(id, self.state.changes())) - earlier

    def repeat(self, action: Callable[[], object], owner: object) -> None:
        """See ``every_call``."""
        with self.spy.paused():
            action()
        self.actions.append(action)

    # The verdict

    def judge(self) -> str | None:
        """Raise a Refusal if the call cannot be repeated. Else name any state that it changed.

        Such a change may be a one-off, as when a step switches a model to training mode.
        """
        if self.escapes:
            raise Refusal(self.escapes[0].reason, self.escapes[0].site)
        if self.spy.impurity:
            raise Refusal(*self.spy.impurity)
        if self.spy.drew_from_numpy():
            raise Refusal("it draws random numbers from NumPy (use tg.rand or tg.randn)")
        if self._arguments_changed:
            raise Refusal("it changes a list or dict that was passed to it")
        self._free_settings(self.state)
        changed = None
        for change in self.state.changes():
            if id(change) in self._set_up:
                continue
            changed = f"it changes {change.label}"
            if not isinstance(change, Fact) or isinstance(change.holder, list):
                raise Refusal(changed)
        if changed or self._set_up:
            self.state = self._state_now()
        return changed

    def _state_now(self) -> State:
        """The state that the same code would reach if it ran again."""
        state = State(self._roots)
        for code, namespace in self.state.entered.values():
            state.enter(code, namespace)
        state.tensors.update(self.state.tensors)
        self._free_settings(state)
        return state

    def _free_settings(self, state: State) -> None:
        """Stop watching the floats that are read afresh, unless the user's code reads them too."""
        if state.problem:
            raise Refusal(state.problem)
        users = [
            code for code, space in state.entered.values() if not is_trusted(space.get("__name__"))
        ]
        mentioned = {c for code in users for c in code.co_consts if type(c) is str}
        free = {(id(settings), key) for settings, key, _ in self.settings if key not in mentioned}
        state.facts = [
            fact
            for fact in state.facts
            if type(fact.key) is not str or (id(fact.holder), fact.key) not in free
        ]

    def derive_views(self, tensors: list[Tensor]) -> dict[Tensor, Alias]:
        """Make those of ``tensors`` that are views of written memory no inputs of their own.

        Steps are added that take them from the whole. Return every tensor that this relies on.
        """
        wholes = {
            x._alias.storage: (value, x)
            for value, x in self.written.items()
            if x._alias and x not in self.rebound and x not in self.facts
        }
        first_values = {x: value for value, x in self.inputs.items()}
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
                for op, params in links(x._alias.path):
                    array = op.forward(array, **params)
                    out = Value(array.shape, array.dtype)
                    steps.append(Step(op, [value], params, out, False, None, user_position()))
                    value = out
                steps.append(
                    Step(detach, [value], {}, first_values[x], False, None, user_position())
                )
                self.views[first_values[x]] = self.inputs.pop(first_values[x])
        self.view_steps = steps
        return aliases

    def undo(self) -> None:
        """Put the tensors and gradients back as they were before the call. Twice is no change."""
        for tensor, old in self._other_values.items():
            self._other_values[tensor] = keep(tensor)
            store(tensor, old)
        for node, (grad, read) in self.grads.items():
            self.grads[node], node.grad = (node.grad, read), grad
        for tensor, flag in self.flipped.items():
            self.flipped[tensor], tensor.requires_grad = tensor.requires_grad, flag

    def again(self, run: Callable[[], Any], failure: object) -> Any:
        """Have ``run`` redo the call from the state before it. If it fails, the call stands."""
        self.undo()
        now = [settings[key] for settings, key, _ in self.settings]
        result = failure
        try:
            for settings, key, tensor in self.settings:
                settings[key] = tensor.item() if self.actions else settings[key]
            result = run()
        finally:
            for (settings, key, _), value in zip(self.settings, now, strict=True):
                settings[key] = value
            if result is failure:
                self.undo()
        return result


def _is_returned_item() -> bool:
    """Whether the function being recorded is at ``return tensor.item()``."""
    frame: Any = sys._getframe()
    while is_ours[frame.f_back.f_code.co_filename] and frame.f_back.f_back:
        frame = frame.f_back
    user = frame.f_back
    outermost = user.f_back and user.f_back.f_code is Recording.__init__.__code__
    if frame.f_code is not Tensor.item.__code__ or not outermost:
        return False
    following = (i for i in dis.get_instructions(user.f_code) if i.offset > user.f_lasti)
    return next(following).opname == "RETURN_VALUE"


def _real(leaf: Any) -> Any:
    return leaf.array if type(leaf) is TracedArray else leaf


def _exchange(thing: Any, swap: Callable[[Any], Any]) -> Any:
    """Swap the leaves of a tree. Lists and dicts stay the caller's own objects."""
    if type(thing) is TracedArray:
        return swap(thing)
    if isinstance(thing, list | dict):
        for key, item in list(thing.items() if isinstance(thing, dict) else enumerate(thing)):
            if (new := _exchange(item, swap)) is not item:
                thing[key] = new
        return thing
    if isinstance(thing, tuple):
        items = [_exchange(item, swap) for item in thing]
        same = all(new is old for new, old in zip(items, thing, strict=True))
        return thing if same else type(thing)(*items) if hasattr(thing, "_fields") else tuple(items)
    return swap(thing)
