"""Differentiation as ``torch.autograd`` spells it."""

from __future__ import annotations

import copy
import importlib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_mlp.core.backward import unbroadcast
from tinygrad_mlp.core.modes import grad_enabled, no_grad
from tinygrad_mlp.core.mutation import assign
from tinygrad_mlp.core.node import spec_of
from tinygrad_mlp.core.passes import backward, grad
from tinygrad_mlp.core.tensor import Tensor, as_tensor, constant, snapshot
from tinygrad_mlp.core.tree import leaves, map_leaves
from tinygrad_mlp.transforms.custom import attach

__all__ = ["Function", "FunctionCtx", "backward", "grad"]


def __getattr__(name: str) -> Any:
    if name != "gradcheck":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("tinygrad_mlp.check").gradcheck  # which loads on first use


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
    ``backward`` made of Tensor ops.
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
        if any(isinstance(x, Tensor) and x.requires_grad for x in kwargs.values()):
            raise TypeError(f"Pass tensors that require grad to {cls.__name__}.apply by position.")
        if cls.setup_context is not None:  # which is handed the defaults too
            bound = inspect.signature(cls.forward).bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        ctx = FunctionCtx(tuple(isinstance(x, Tensor) and x.requires_grad for x in args))
        inputs = {i: snapshot(x) for i, x in enumerate(args) if isinstance(x, Tensor)}
        with no_grad():
            if cls.setup_context is None:
                result = cls.forward(ctx, *args, **kwargs)
            else:
                result = cls.forward(*args, **kwargs)
                cls.setup_context(ctx, args, result)
        results = list(result) if isinstance(result, tuple) else [result]
        if not any(isinstance(y, Tensor) for y in results):
            raise TypeError(f"{cls.__name__}.forward must return a Tensor, not {result!r:.40}.")
        if grad_enabled.get() and any(ctx.needs_input_grad):
            results = _Call(cls, ctx, args, results).recorded(list(inputs.values()), results)
        return tuple(results) if isinstance(result, tuple) else results[0]


@dataclass(frozen=True)
class _Slot:
    """Where a tensor of a ctx is found among the outputs and operands of its op."""

    position: int


class _Call:
    """One call of a Function. The tensors of its ctx become operands, for the graph to keep."""

    def __init__(
        self, function: type[Function], ctx: FunctionCtx, args: Sequence[Any], results: list[Any]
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

        def slot(x: Tensor) -> _Slot:
            if id(x) not in positions:
                positions[id(x)] = len(tensors) + len(self.extras)
                self.extras.append(x)
            return _Slot(positions[id(x)])

        self.ctx = _with_leaves(ctx, Tensor, slot)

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
        tensors = [*outputs, *operands]
        ctx = _with_leaves(self.ctx, _Slot, lambda slot: tensors[slot.position])
        if grad_enabled.get():  # so that ``guarded`` can tell whether they stay on the graph
            gradients = [g if g.requires_grad else g.clone().requires_grad_() for g in gradients]
        given = dict(zip(self.outputs, gradients, strict=True))
        full = [
            given[i] if i in given else spec and constant(np.zeros(*spec))
            for i, spec in enumerate(self.specs)
        ]
        found = self.function.backward(ctx, *full)
        found = found if isinstance(found, tuple) else (found,)
        count = len(ctx.needs_input_grad)
        if len(found) < count or any(part is not None for part in found[count:]):
            raise RuntimeError(
                f"{self.name}.backward gave {len(found)} gradients for {count} inputs. Give one "
                "for each argument of apply, and None where there is none."
            )
        parts: list[Tensor | None] = [None] * len(operands)
        for k, i in enumerate(self.inputs):
            if needed[k] and found[i] is not None:
                part, shape = as_tensor(found[i]), operands[k].shape
                part = part if part.shape == shape else unbroadcast(part, shape, self.name)
                parts[k] = self.guarded(part, [*gradients, *operands])
        return parts

    def guarded(self, part: Tensor, sources: list[Tensor]) -> Tensor:
        """A gradient that left the graph on its way must not pass for a constant."""
        if not grad_enabled.get() or part.requires_grad or not part._array.any():
            return part

        def refuse(*_: Any) -> Any:
            raise RuntimeError(
                f"{self.name}.backward cannot be differentiated, as its result is not on the "
                "graph. Write it with Tensor ops, without .numpy(), .item() or .detach()."
            )

        return attach(f"{self.name}.backward", [part], sources, refuse)[0]


def _with_leaves(ctx: FunctionCtx, kind: type, change: Callable[[Any], Any]) -> FunctionCtx:
    """A copy of ``ctx``, with ``change`` applied to everything of one ``kind`` in it."""
    changed = copy.copy(ctx)
    for name, item in vars(ctx).items():
        if any(isinstance(leaf, kind) for leaf in leaves(item)):
            new = map_leaves(lambda leaf: change(leaf) if isinstance(leaf, kind) else leaf, item)
            setattr(changed, name, new)
    return changed
