"""Turning a user's function and its nested inputs into a ``Subject``."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tinygrad_mlp.check.layer_names import is_module
from tinygrad_mlp.check.numeric.flat_function import (
    GraphSubject,
    MisshapenGradient,
    Point,
    Subject,
    flatten,
    rounding,
)
from tinygrad_mlp.check.numeric.sandbox import on_graph, precision
from tinygrad_mlp.core.dtypes import to_array
from tinygrad_mlp.core.tensor import Tensor, wrap
from tinygrad_mlp.nn.preserving import save_global_generators
from tinygrad_mlp.support import tree
from tinygrad_mlp.support.signatures import positional_parameters
from tinygrad_mlp.trace.journal import Journal


@contextlib.contextmanager
def subject_of(fn: Callable[..., Any], inputs: Any, grad: Any = None) -> Iterator[Subject]:
    """The function under test. Its tensors and the random state are restored after the block."""
    if not callable(fn):
        raise TypeError(
            f"The first argument must be a function or a Module, not a {type(fn).__name__}. "
            "Pass the function and its inputs, rather than its result."
        )
    args = tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,)
    with Journal() as journal, np.errstate(all="ignore"):
        save_global_generators(journal)
        subject = _graph_subject(fn, args) if grad is None else NumpySubject(fn, grad, args)
        if not subject.variables:
            raise ValueError(
                "There is nothing to check: no input is a floating-point tensor or array. Write "
                "1.0 rather than 1, and pass a Module among the inputs to have its parameters "
                "checked."
            )
        for x in subject.tensors if isinstance(subject, GraphSubject) else ():
            journal.save_tensor(x)
        yield subject


def name_of(fn: Any) -> str:
    """What to call a function or Module in a report."""
    return getattr(fn, "__name__", type(fn).__name__)


def _graph_subject(fn: Any, args: tuple[Any, ...]) -> GraphSubject:
    """What requires grad is checked. If nothing does, every floating-point input is."""
    holders = [("", getattr(fn, "__self__", fn)), *_labelled(fn, args)]
    models = [(label, x) for label, x in holders if is_module(x)]
    parameters = [
        (f"{label}.{name}" if len(models) > 1 and label else name, x)
        for label, model in models
        for name, x in model.named_parameters()
        if x.requires_grad
    ]
    if parameters or any(map(on_graph, tree.leaves(args))):
        given = [(label, x) for label, x in _labelled(fn, args) if on_graph(x)]
    else:
        args = tree.map_leaves(_float_tensor, _with_arrays(args))
        given = [(label, x) for label, x in _labelled(fn, args) if _is_float(x)]
    tensors: dict[Tensor, str] = {}
    for label, x in [(x.name or label, x) for label, x in given] + parameters:
        tensors.setdefault(x, label)
    modules = [module for _, model in models for module in model.modules()]
    return GraphSubject(lambda: fn(*tree.map_leaves(lambda x: x, args)), tensors, modules)


def _labelled(fn: Any, args: tuple[Any, ...]) -> list[tuple[str, Any]]:
    """Each leaf of the arguments, named after the function's own parameters."""
    names = [p.name for p in positional_parameters(fn)]
    names += [f"input {i}" for i in range(len(names), len(args))]
    return [pair for each in zip(args, names, strict=False) for pair in tree.labelled_leaves(*each)]


def _with_arrays(x: Any) -> Any:
    """Nested inputs, with floats, lists of floats and DataFrames turned into arrays."""
    kinds = set(map(type, tree.leaves(x))) if isinstance(x, list) else set()
    if isinstance(x, float | np.floating) or (kinds - {int} and kinds <= {int, float, np.float64}):
        return np.array(x, np.float64)
    if isinstance(x, tree.CONTAINERS):
        return tree.like(x, [(key, _with_arrays(item)) for key, item in tree.items(x)])
    return to_array(x) if hasattr(x, "__array__") and not isinstance(x, Tensor) else x


def _is_float(x: Any) -> bool:
    return isinstance(x, Tensor | np.ndarray) and x.dtype.kind == "f"


def _float_tensor(x: Any) -> Any:
    return wrap(x) if isinstance(x, np.ndarray) and _is_float(x) else x


def _plain(x: Any) -> Any:
    return np.array(x._array) if isinstance(x, Tensor) else x


class NumpySubject(Subject):
    """A plain NumPy function and its hand-written gradient.

    A result with several elements is summed, unless ``grad`` gives whole Jacobians.
    """

    def __init__(self, fn: Any, grad: Any, args: tuple[Any, ...]) -> None:
        self.fn, self.grad = fn, grad
        self.args = _with_arrays(tree.map_leaves(_plain, args))
        self.labelled = _labelled(fn, self.args)
        floats = [i for i, (_, x) in enumerate(self.labelled) if _is_float(x)]
        self._choose(floats)
        claimed = self._claimed(self.x) if floats else []
        self._choose([i for i in floats if claimed[i] is not None])
        shape = self.result(self.x).shape if self.chosen else ()
        self.weighable = bool(shape) and all(
            np.shape(claimed[i]) == shape + variable.shape
            for i, variable in zip(self.chosen, self.variables, strict=True)
        )
        self.jacobian_axes = shape if self.weighable else ()

    def _choose(self, chosen: list[int]) -> None:
        self.chosen = chosen
        super().__init__(self.labelled[i] for i in chosen)

    def _arguments(self, x: np.ndarray) -> tuple[Any, ...]:
        """The arguments at ``x``. They are copies, since hand-written code often works in place."""
        x = x if x.dtype.kind == "c" else x.astype(self.dtype, copy=False)
        values = {i: v.of(x) for i, v in zip(self.chosen, self.variables, strict=True)}
        items = [values.get(i, leaf) for i, (_, leaf) in enumerate(self.labelled)]
        return tree.rebuild(
            self.args, [a.copy() if isinstance(a, np.ndarray) else a for a in items]
        )

    def result(self, x: np.ndarray) -> np.ndarray:
        """What the function returns."""
        result = tree.map_leaves(_plain, self.fn(*self._arguments(x)))
        if result is None or isinstance(result, tuple | dict):
            raise TypeError(
                f"With grad=, the function must return one number or array, not {result!r:.60}."
            )
        return np.asarray(result)

    def _claimed(self, x: np.ndarray) -> list[Any]:
        """One gradient, or None, for each leaf of the arguments."""
        result = tree.map_leaves(_plain, self.grad(*self._arguments(x)))
        readings = [(result,)]  # the gradient of the first argument alone
        if isinstance(result, list | tuple) and len(result) <= len(self.args):
            readings.insert(len(self.args) == 1, tuple(result))
        fits = []
        for reading in readings:
            with contextlib.suppress(KeyError, TypeError, ValueError):
                fits.append(
                    _aligned(self.args, reading + (None,) * (len(self.args) - len(reading)))
                )
        if not fits or result is None:
            raise TypeError(
                "grad must return one gradient for each argument, nested as the argument is, "
                f"or None for one that is not to be checked. It returned {result!r:.60}."
            )
        return min(fits, key=self._misfits)

    def _misfits(self, claimed: list[Any]) -> int:
        pairs = zip(claimed, self.labelled, strict=True)
        return sum(g is not None and g.shape != np.shape(x) for g, (_, x) in pairs)

    def at(self, x: np.ndarray) -> Point:
        """Call the function."""
        y = self.result(x)
        eps = precision(y.dtype)
        return Point(x, flatten([y if self.weighable else y.sum(dtype=np.float64)]), eps)

    def pullback(self, point: Point, u: np.ndarray) -> tuple[np.ndarray, float]:
        """Call the hand-written gradient."""
        claimed, parts = self._claimed(point.x), []
        for i, variable in zip(self.chosen, self.variables, strict=True):
            part = claimed[i]
            single = part.size == 1 == u.size * np.prod(variable.shape)
            if part.shape != self.jacobian_axes + variable.shape and not single:
                raise MisshapenGradient(variable, part.shape)
            point.eps = max(point.eps, precision(part.dtype))
            parts.append(u @ part.reshape(u.size, part.size // u.size))
        gradient = flatten(parts)
        return gradient, rounding(point, [(point.x, gradient), (point.y, u)])


def _aligned(args: Any, gradients: Any) -> list[Any]:
    """The gradient of each leaf of ``args``. A dict of gradients may leave keys out."""
    if gradients is None:
        return [None] * len(tree.leaves(args))
    if not isinstance(args, tree.CONTAINERS):
        return [to_array(np.array(gradients))]
    parts = dict(tree.items(args))
    given = gradients if isinstance(args, dict) else dict(zip(parts, gradients, strict=True))
    if not (isinstance(given, dict) and given.keys() <= parts.keys()):
        raise KeyError
    return [g for key, part in parts.items() for g in _aligned(part, given.get(key))]
