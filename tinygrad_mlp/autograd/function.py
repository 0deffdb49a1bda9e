"""``Function``: an op with a forward and a backward that the user writes on Tensors."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.dependence import Dependents, as_one_op, following, handed_over
from tinygrad_mlp.core.backward import unbroadcast
from tinygrad_mlp.core.modes import active_trace, grad_enabled, no_grad
from tinygrad_mlp.core.mutation import assign
from tinygrad_mlp.core.node import Node, spec_of
from tinygrad_mlp.core.tensor import Tensor, as_tensor, constant, snapshot, wrap
from tinygrad_mlp.interop.graph_array import unwrapped
from tinygrad_mlp.support.tree import leaves, map_leaves
from tinygrad_mlp.transforms.custom import attach


class FunctionCtx:
    """What the ``forward`` of a Function leaves for its ``backward``. It takes any attribute."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self._marked: dict[int, str] = {}

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep tensors for ``backward``, which finds them in ``saved_tensors``."""
        if not all(x is None or isinstance(x, Tensor) for x in tensors):
            raise TypeError("save_for_backward takes Tensors. Keep the rest as ctx.name = value.")
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *outputs: Tensor) -> None:
        """No gradient flows through these outputs."""
        self._marked.update({id(y): "constant" for y in outputs})

    def mark_dirty(self, *inputs: Tensor) -> None:
        """``forward`` has written to these inputs, and returns them."""
        self._marked.update({id(x): "dirty" for x in inputs})

    def set_materialize_grads(self, value: bool) -> None:
        """An output that was not used always gets a gradient of zeros, never None."""
        if not value:
            raise NotImplementedError("Unused outputs get zeros. Remove set_materialize_grads.")


class Function:
    """An op with a backward function of its own. Subclass this, and call ``apply``.

    Define the static methods ``forward(ctx, *inputs)`` and ``backward(ctx, *gradients)``, or
    ``forward(*inputs)`` with ``setup_context(ctx, inputs, output)``. Second derivatives need a
    ``backward`` made of Tensor ops on saved inputs and outputs, and raise otherwise.
    """

    setup_context: Callable[..., None] | None = None

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        """Compute a Tensor or a tuple of results. Nothing is recorded in here."""
        raise NotImplementedError("A Function needs a static method forward(ctx, *inputs).")

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        """From a gradient for each output to one (or None) for each input."""
        raise NotImplementedError("This Function needs a static method backward(ctx, *gradients).")

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        """Run ``forward``, and record it as one op."""
        args, kwargs = tuple(map(unwrapped, args)), {k: unwrapped(x) for k, x in kwargs.items()}
        if any(isinstance(x, Tensor) and x.requires_grad for x in kwargs.values()):
            raise TypeError(f"Pass tensors that require grad to {cls.__name__}.apply by position.")
        if cls.setup_context is not None:  # which is handed the defaults too
            bound = inspect.signature(cls.forward).bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        ctx = FunctionCtx(tuple(isinstance(x, Tensor) and x.requires_grad for x in args))
        if not (grad_enabled.get() and any(ctx.needs_input_grad)):
            return _forward(cls, ctx, args, kwargs)
        inputs = [snapshot(x) for x in args if isinstance(x, Tensor)]
        variables = [x for x, need in zip(args, ctx.needs_input_grad, strict=True) if need]
        with as_one_op(args) as results:
            with following(variables) as (found,):
                result = _forward(cls, ctx, args, kwargs)
            results += result if isinstance(result, tuple) else [result]
            results[:] = _Call(cls, ctx, args, kwargs, results, found).recorded(inputs, results)
        return tuple(results) if isinstance(result, tuple) else results[0]


def once_differentiable(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a ``backward`` that records nothing, so that a second derivative is an error."""
    return no_grad(fn)


def _forward(
    function: type[Function], ctx: FunctionCtx, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    with no_grad():
        if function.setup_context is None:
            result = function.forward(ctx, *args, **kwargs)
        else:
            result = function.forward(*args, **kwargs)
            function.setup_context(ctx, args, result)
    if not any(isinstance(y, Tensor) for y in (result if isinstance(result, tuple) else [result])):
        raise TypeError(f"{function.__name__}.forward must return a Tensor, not {result!r:.40}.")
    return result


class _Saved:
    """A tensor of a ctx. The graph keeps its values, as an output or an operand of the op."""

    def __init__(self, x: Tensor, position: int, is_output: bool) -> None:
        self.position = position
        self.requires_grad = is_output or x.requires_grad
        self.original = None if is_output else weakref.ref(x)
        self.node = x._node if x.requires_grad and not is_output else None
        #: Whether it is an attribute that ``backward`` updates, whose old values do not count.
        self.is_state = False

    def alive(self) -> Tensor | None:
        """The tensor that was saved, if anything else has kept it."""
        return self.original() if self.original else None

    def restored(self, kept: Tensor) -> Tensor:
        """The tensor itself if it is still what the graph ``kept``, and otherwise a stand-in."""
        node = kept._node if kept.requires_grad else None
        if node is None and self.requires_grad:
            # A pass that takes the graph's values as constants must not be led back into it.
            node = Node() if grad_enabled.get() or self.node is None else self.node
        x = self.alive()
        same_history = x is not None and (x._node if x.requires_grad else None) is node
        if x is not None and same_history and (self.is_state or _same(x, kept)):
            return x
        return wrap(snapshot(kept)._array, node)


def _same(x: Tensor, kept: Tensor) -> bool:
    """Whether ``x`` has the values of ``kept``. Under a trace, on every later call too."""
    trace = active_trace.get()
    if x._array is kept._array:
        return True
    if trace is None:
        return np.array_equal(x._array, kept._array, equal_nan=True)
    value = trace.known(kept._array)
    current = trace.current(x)
    return value is not None and (current is value if current else trace.inputs.get(value) is x)


class _Call:
    """One call of a Function. The tensors of its ctx become operands, for the graph to keep."""

    def __init__(
        self,
        function: type[Function],
        ctx: FunctionCtx,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        results: list[Any],
        found: Dependents,
    ) -> None:
        self.function, self.name = function, function.__name__
        self.marked = vars(ctx).pop("_marked")
        self.inputs = [i for i, x in enumerate(args) if isinstance(x, Tensor)]
        self.specs = [spec_of(y) if isinstance(y, Tensor) else None for y in results]
        self.outputs = [
            i
            for i, y in enumerate(results)
            if isinstance(y, Tensor)
            and y.dtype.kind == "f"
            and self.marked.get(id(y)) != "constant"
        ]
        tensors = [results[i] for i in self.outputs] + [args[i] for i in self.inputs]
        # An input that is returned as it came is saved as the input, unless it was written to.
        positions = {id(x): i for i, x in enumerate(tensors)}
        for i, y in enumerate(tensors[: len(self.outputs)]):
            if self.marked.get(id(y)) == "dirty":
                positions[id(y)] = i
        self.extras: list[Tensor] = []
        self.saved: dict[int, _Saved] = {}

        def save(item: Any) -> Any:
            if isinstance(item, np.ndarray):  # on an input's memory, it would follow later writes
                return item.copy() if _shows_any(item, tensors) else item
            if id(item) not in positions:
                positions[id(item)] = len(tensors) + len(self.extras)
                self.extras.append(item)
            at = positions[id(item)]
            return self.saved.setdefault(at, _Saved(item, at, at < len(self.outputs)))

        self.ctx = _with_leaves(ctx, Tensor | np.ndarray, save)
        #: The caller's own lists and dicts on the ctx, through which ``backward`` may report.
        self.containers = {
            name: item
            for name, item in vars(ctx).items()
            if isinstance(item, list | dict) and any(item is arg for arg in args)
        }
        #: Whether ``forward`` read its inputs in Python or NumPy.
        self.escaped = found.escaped
        passed = leaves([*args, *kwargs.values()])
        #: Whether it left anything behind that depends on them, but has no history to say so.
        self.has_leftovers = any(map(found.is_hidden, self.extras))
        if found.escaped:
            known = {*positions.keys() - map(id, self.extras), *map(id, passed)}
            others = [item for item in leaves(vars(ctx)) if id(item) not in known]
            self.has_leftovers |= any(map(_may_hold_floats, others))
            self.has_leftovers |= bool(
                handed_over(function.forward, function.backward) - {*vars(ctx)}
            )
        returned = [y for y in results if isinstance(y, Tensor)]
        bases = [y._alias.base for y in returned if y._alias]
        self.has_leftovers |= found.left_hidden([*passed, *returned, *bases])

    def recorded(self, inputs: list[Tensor], results: list[Any]) -> list[Any]:
        """The results, with their history."""
        operands, self.extras = inputs + self.extras, []
        values = [results[i] for i in self.outputs]
        results = [y.detach() if isinstance(y, Tensor) and y.requires_grad else y for y in results]
        attached = attach(self.name, values, operands, self.backward, self.function.backward)
        for i, value, y in zip(self.outputs, values, attached, strict=True):
            results[i] = assign(value, y) if self.marked.get(id(value)) == "dirty" else y
        return results

    def backward(
        self, needed: Sequence[bool], gradients: list[Tensor], outputs: Any, operands: Any
    ) -> list[Tensor | None]:
        """Call the user's ``backward``, and check what it gives."""
        kept = [*outputs, *operands]
        tensors = {at: saved.restored(kept[at]) for at, saved in self.saved.items()}
        recording = grad_enabled.get()
        if recording:  # so that ``guarded`` can tell whether they stay on the graph
            gradients = [g if g.requires_grad else g.clone().requires_grad_() for g in gradients]
        variables = [x for x in tensors.values() if x.requires_grad]
        with following(*[gradients, variables] if recording else []) as groups:
            found = self._users_backward(tensors, gradients)
        parts: list[Tensor | None] = [None] * len(operands)
        for k, i in enumerate(self.inputs):
            if needed[k] and found[i] is not None:
                part, shape = as_tensor(found[i]), operands[k].shape
                if recording:
                    part = self.guarded(part, gradients, operands, *groups)
                parts[k] = part if part.shape == shape else unbroadcast(part, shape, self.name)
        return parts

    def _users_backward(self, tensors: dict[int, Tensor], gradients: list[Tensor]) -> Any:
        ctx = _with_leaves(self.ctx, _Saved, lambda saved: tensors[saved.position])
        before = {at: x._array for at, x in tensors.items() if self.saved[at].alive() is not None}
        stand_ins = {at for at in before if tensors[at] is not self.saved[at].alive()}
        for name, container in self.containers.items():
            held = [x.position for x in leaves(vars(self.ctx)[name]) if isinstance(x, _Saved)]
            if stand_ins.isdisjoint(held):
                setattr(ctx, name, container)
        given = dict(zip(self.outputs, gradients, strict=True))
        full = [
            given[i] if i in given else spec and constant(np.zeros(*spec))
            for i, spec in enumerate(self.specs)
        ]
        found = self.function.backward(ctx, *full)
        for at, array in before.items():
            if tensors[at]._array is array or np.array_equal(tensors[at]._array, array, True):
                continue
            if at in stand_ins:  # the write has reached nobody
                raise RuntimeError(
                    f"{self.name}.backward writes to a saved tensor that has changed since "
                    "forward. Write to a clone(), or reach it through an object that holds it."
                )
            self.saved[at].is_state = self.saved[at] not in self.ctx.saved_tensors
        found = found if isinstance(found, tuple) else (found,)
        count = len(ctx.needs_input_grad)
        if len(found) < count or any(part is not None for part in found[count:]):
            raise RuntimeError(
                f"{self.name}.backward gave {len(found)} gradients for {count} inputs. Give one "
                "for each argument of apply, and None where there is none."
            )
        return found

    def guarded(
        self,
        part: Tensor,
        gradients: list[Tensor],
        operands: Sequence[Tensor],
        of_gradients: Dependents,
        of_saved: Dependents,
    ) -> Tensor:
        """``part``, which raises if it is differentiated along a way that the graph misses."""
        ignores_gradients = not part.requires_grad and part._array.any()
        if ignores_gradients or of_gradients.escaped or of_gradients.is_hidden(part):
            sources, cause = [*gradients, *operands], _OFF_THE_GRAPH
        elif of_saved.escaped or of_saved.is_hidden(part):
            sources, cause = list(operands), _OFF_THE_GRAPH
        elif self.has_leftovers or (self.escaped and part not in of_saved):
            sources, cause = list(operands), _LEFTOVERS
        else:
            return part
        return _refusing(part, sources, f"{self.name}.backward", cause)


def _refusing(x: Tensor, sources: Sequence[Tensor], name: str, cause: str) -> Tensor:
    """``x``, which raises if it is differentiated with respect to ``sources``."""

    def backward(needed: Sequence[bool], gradients: list[Tensor], _: Any, operands: Any) -> Any:
        if any(needed[1:]):
            raise RuntimeError(f"{name} cannot be differentiated, as {cause}")
        # What flows on meets the same hidden values, so its own derivative is unknown too.
        g = (
            _refusing(gradients[0], operands[1:], name, cause)
            if grad_enabled.get()
            else gradients[0]
        )
        return [g, *[None] * len(needed[1:])]

    return attach(name, [x], [x, *sources], backward)[0]


_OFF_THE_GRAPH = (
    "its result is not wholly on the graph. Write it with Tensor ops, without .numpy(), .item() "
    "or .detach()."
)
_LEFTOVERS = (
    "it may use a value that forward computed, which has no history. Save only inputs and outputs, "
    "and compute the rest from them in backward."
)


def _shows_any(array: np.ndarray, tensors: list[Tensor]) -> bool:
    return any(x._alias and np.may_share_memory(array, x._array) for x in tensors)


def _may_hold_floats(item: Any) -> bool:
    if isinstance(item, Tensor | np.ndarray | np.generic):
        return item.dtype.kind in "fcO"
    return not (item is None or isinstance(item, int | str | slice | type | np.dtype))


def _with_leaves(ctx: FunctionCtx, kind: Any, change: Callable[[Any], Any]) -> FunctionCtx:
    """A copy of ``ctx``, with ``change`` applied to everything of one ``kind`` in it."""
    changed = object.__new__(FunctionCtx)
    for name, item in vars(ctx).items():
        if [leaf for leaf in leaves(item) if isinstance(leaf, kind)]:
            item = map_leaves(lambda leaf: change(leaf) if isinstance(leaf, kind) else leaf, item)
        setattr(changed, name, item)
    return changed
