"""Functions of PyTorch and of JAX, checked through their own backward passes.

Neither library is imported here unless the user's code has done so already.
"""

from __future__ import annotations

import contextlib
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial, wraps
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.autograd.function import Function
from tinygrad_mlp.check.numeric.arguments import (
    argument_names,
    is_instance,
    is_torch,
    labelled,
    modules_of,
    parameters_of,
    to_numpy,
    with_arrays,
)
from tinygrad_mlp.check.numeric.flat_function import Point, Subject, flatten, rounding, split
from tinygrad_mlp.check.numeric.sandbox import precision
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.nn.preserving import is_library_file, reachable
from tinygrad_mlp.support import tree
from tinygrad_mlp.support.callsite import Site
from tinygrad_mlp.support.signatures import name_of
from tinygrad_mlp.trace.journal import Journal


class CustomCall(NamedTuple):
    """One call of an op whose derivative the user wrote."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    site: Site | None


class Foreign(Subject):
    """A function that another library differentiates."""

    #: Where each variable is among the arguments, if it is.
    positions: list[int | None]

    @abstractmethod
    def custom_calls(self, x: np.ndarray) -> list[CustomCall]:
        """The calls of custom ops that the function makes at ``x``."""

    def custom_rules(self) -> list[str]:
        """The user's Functions, or ``custom_vjp`` functions, that ran."""
        return [*{call.name: None for call in self.custom_calls(self.x)}]

    def _point(self, x: np.ndarray, outputs: list[np.ndarray], kept: Any) -> Point:
        if not outputs:
            raise TypeError("The function must return at least one floating-point tensor.")
        return Point(x, flatten(outputs), max(precision(y.dtype) for y in outputs), kept=kept)


def foreign_subject(fn: Any, args: tuple[Any, ...], stack: contextlib.ExitStack) -> Foreign | None:
    """The subject for a function of PyTorch or JAX. ``stack`` undoes what that has to change."""
    if "torch" not in sys.modules and "jax" not in sys.modules:
        return None
    given = [getattr(fn, "__self__", fn), *tree.leaves(args)]
    library = next(filter(None, map(_library, given)), None)
    found = [item for item, _ in reachable(fn, *tree.leaves(args))]
    if not (library or any(map(_is_ours, found))):
        # With plain arrays, any sign of a library will do. In code that uses us, it takes a rule.
        is_open = not any(isinstance(x, Tensor) or _package(x) == "tinygrad_mlp" for x in found)
        clues = found if is_open else filter(_has_rule, found)
        library = next(filter(None, map(_library, clues)), None)
    if library == "torch":
        return TorchSubject(fn, args, stack, found)
    return JaxSubject(fn, args, stack) if library else None


def _is_ours(x: Any) -> bool:
    return isinstance(x, Module) or (isinstance(x, type) and issubclass(x, Function))


def _is_torch_function(x: Any) -> bool:
    return is_instance(x, "torch", "autograd", "function", "FunctionMeta")


def _has_rule(x: Any) -> bool:
    is_jax = is_instance(x, "jax", "custom_vjp") or is_instance(x, "jax", "custom_jvp")
    return is_jax or _is_torch_function(x) or is_instance(x, "torch", "nn", "Module")


def _library(x: Any) -> str | None:
    """The library that a tensor, a module, a function or a layer belongs to."""
    if is_torch(x) or _is_torch_function(x) or is_instance(x, "torch", "nn", "Module"):
        return "torch"
    if is_instance(x, "jax", "Array") or _has_rule(x):
        return "jax"
    return _package(x) if _package(x) in ("torch", "jax") else None


def _package(x: Any) -> str:
    """The package of a module or of a function."""
    home = getattr(x, "__module__", "") if callable(x) else ""
    home = x.__name__ if isinstance(x, ModuleType) else home
    is_jitted = type(x).__module__.startswith("jaxlib")
    return "jax" if is_jitted else str(home).partition(".")[0]


def _callers_site() -> Site | None:
    """The user's line that has called into the library."""
    frame: Any = sys._getframe()
    while frame and is_library_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame and Site.at(frame.f_code, frame.f_lasti)


class TorchSubject(Foreign):
    """A function of PyTorch's tensors, which for the length of the check hold float64."""

    backward = "PyTorch's backward pass"

    def __init__(
        self, fn: Any, args: tuple[Any, ...], stack: contextlib.ExitStack, found: Iterable[Any] = ()
    ) -> None:
        import torch

        self.torch, self.fn = torch, fn
        self.args = tree.map_leaves(self._tensor, args)
        models, leaves = modules_of(fn, args), labelled(fn, self.args)
        floats = [(name, x) for name, x in leaves if is_torch(x) and x.is_floating_point()]
        chosen = [pair for pair in floats if pair[1].requires_grad] + parameters_of(models)
        self.tensors: dict[Any, str] = {}
        for name, x in chosen or floats:
            self.tensors.setdefault(x, name)
        self.positions = [
            next((i for i, arg in enumerate(self.args) if arg is x), None) for x in self.tensors
        ]
        others = [*found, *(x for _, x in models), *(x for _, x in leaves)]
        self.modules = [
            module for x in others if isinstance(x, torch.nn.Module) for module in x.modules()
        ]
        held = [x for m in self.modules for x in (*m.parameters(False), *m.buffers(False))]
        held += [x for m in self.modules for x in vars(m).values()]
        journal = stack.enter_context(Journal())
        journal.save("dtype", torch.get_default_dtype, torch.set_default_dtype)
        journal.save("random", torch.get_rng_state, torch.set_rng_state)
        torch.set_default_dtype(torch.float64)
        self.random = torch.get_rng_state()
        #: What each tensor that the function can reach holds at the start of a call.
        self.contents = {}
        for x in {x: None for x in [*others, *held] if is_torch(x) and x.is_leaf}:
            self.contents[x] = x.data.double() if x.is_floating_point() else x.data
            journal.save_attribute(x, "requires_grad")
            journal.save_attribute(x, "data")
        for x in self.tensors:
            x.requires_grad_()
        super().__init__((name, to_numpy(self.contents[x])) for x, name in self.tensors.items())

    def _tensor(self, x: Any) -> Any:
        """An argument as a leaf of PyTorch's graph."""
        if is_torch(x):
            return x if x.is_leaf else x.detach().requires_grad_()
        if isinstance(x, Tensor | np.ndarray):
            return self.torch.tensor(to_numpy(x), requires_grad=getattr(x, "requires_grad", False))
        return x

    def _load(self, x: np.ndarray) -> None:
        moved = {
            tensor: self.torch.from_numpy(variable.of(x).astype(self.dtype))
            for tensor, variable in zip(self.tensors, self.variables, strict=True)
        }
        for tensor, content in self.contents.items():
            tensor.data = moved[tensor] if tensor in moved else content.clone()

    def at(self, x: np.ndarray) -> Point:
        """Call the function, with the same buffers and dropout masks each time."""
        self._load(x)
        self.torch.set_rng_state(self.random)
        with Journal() as journal, self.torch.enable_grad():
            for module in self.modules:
                journal.save_items(vars(module))
                journal.save_items(module._buffers)
            # Copies, since a Function may work in place.
            args = tree.map_leaves(
                lambda x: x.clone() if type(x) is self.torch.Tensor else x, self.args
            )
            result = tree.leaves(self.fn(*args))
        outputs = [y for y in result if is_torch(y) and y.is_floating_point()]
        return self._point(x, list(map(to_numpy, outputs)), outputs)

    def pullback(self, point: Point, u: np.ndarray) -> tuple[np.ndarray, float]:
        """Run PyTorch's backward pass on a new graph, as a Function may spoil what it saved."""
        outputs = self.at(point.x).kept
        seeds = split(u, [y.shape for y in outputs])
        pairs = [
            (y, y.new_tensor(g)) for y, g in zip(outputs, seeds, strict=True) if y.requires_grad
        ]
        gradient = np.zeros_like(point.x)
        if pairs:
            ends, starts = zip(*pairs, strict=True)
            parts = self.torch.autograd.grad(ends, [*self.tensors], starts, materialize_grads=True)
            gradient = flatten(map(to_numpy, parts))
        return gradient, rounding(point, [(point.x, gradient), (point.y, u)])

    def custom_calls(self, x: np.ndarray) -> list[CustomCall]:
        """The calls of the Functions that are in the graph."""
        nodes = list({y.grad_fn for y in self.at(x).kept} - {None})
        seen = {None, *nodes}
        for node in nodes:
            fresh = {parent for parent, _ in node.next_functions} - seen
            nodes += fresh
            seen |= fresh
        calls: list[CustomCall] = []

        def noting(cls: Any, forward: Any, *args: Any) -> Any:
            has_context = cls.setup_context is self.torch.autograd.Function.setup_context
            copies = tuple(
                x.detach().clone().requires_grad_(x.requires_grad) if is_torch(x) else x
                for x in args[has_context:]
            )
            calls.append(CustomCall(cls.__name__, cls.apply, copies, _callers_site()))
            return forward(*args)

        with contextlib.ExitStack() as stack:
            for cls in {node._forward_cls for node in nodes if hasattr(node, "_forward_cls")}:
                noted = wraps(cls.forward)(partial(noting, cls, cls.forward))
                stack.enter_context(_patched(cls, "forward", staticmethod(noted)))
            self.at(x)
        return calls


class JaxSubject(Foreign):
    """A function of JAX's arrays, with 64-bit floats switched on."""

    backward = "JAX's backward pass"

    def __init__(self, fn: Any, args: tuple[Any, ...], stack: contextlib.ExitStack) -> None:
        import jax

        self.jax, self.fn = jax, fn
        has_x64: Any = jax if hasattr(jax, "enable_x64") else import_module("jax.experimental")
        stack.enter_context(has_x64.enable_x64(True))
        self.form: Any
        paths, self.form = jax.tree_util.tree_flatten_with_path(args)
        self.leaves = [with_arrays(to_numpy(x)) if hasattr(x, "shape") else x for _, x in paths]
        self.chosen = [i for i, x in enumerate(self.leaves) if self._is_float(x)]
        if not self.chosen:  # beside arrays, a Python float is a setting
            self.chosen = [i for i, x in enumerate(self.leaves) if isinstance(x, float)]
        names, places = argument_names(fn, args), [paths[i][0] for i in self.chosen]
        self.positions = [path[0].idx for path in places]
        super().__init__(
            (names[path[0].idx] + jax.tree_util.keystr(path[1:]), np.asarray(self.leaves[i]))
            for i, path in zip(self.chosen, places, strict=True)
        )

    def _is_float(self, x: Any) -> bool:
        return hasattr(x, "dtype") and self.jax.numpy.issubdtype(x.dtype, np.floating)

    def _call(self, *values: Any) -> list[Any]:
        moved = dict(zip(self.chosen, values, strict=True))
        args = self.form.unflatten([moved.get(i, x) for i, x in enumerate(self.leaves)])
        return [y for y in self.jax.tree.leaves(self.fn(*args)) if self._is_float(y)]

    def _values(self, x: np.ndarray) -> list[Any]:
        return [self.jax.numpy.asarray(v.of(x), self.dtype) for v in self.variables]

    def at(self, x: np.ndarray) -> Point:
        """Call the function."""
        return self._point(x, list(map(np.asarray, self._call(*self._values(x)))), None)

    def pullback(self, point: Point, u: np.ndarray) -> tuple[np.ndarray, float]:
        """Run JAX's backward pass."""
        point.kept = outputs, backward = point.kept or self.jax.vjp(
            self._call, *self._values(point.x)
        )
        pairs = zip(split(u, [y.shape for y in outputs]), outputs, strict=True)
        gradient = flatten(map(np.asarray, backward([g.astype(y.dtype) for g, y in pairs])))
        return gradient, rounding(point, [(point.x, gradient), (point.y, u)])

    def custom_calls(self, x: np.ndarray) -> list[CustomCall]:
        """The calls of the user's ``custom_vjp`` and ``custom_jvp`` functions."""
        jax, calls = self.jax, []

        def noting(call: Any) -> Any:
            def noted(op: Any, *args: Any, **kwargs: Any) -> Any:
                if not (kwargs or _library(op.fun)):
                    site, sample = _callers_site(), partial(_concrete, jax)
                    calls.append(CustomCall(name_of(op), op, jax.tree.map(sample, args), site))
                return call(op, *args, **kwargs)

            return noted

        with contextlib.ExitStack() as stack, jax.disable_jit():
            for kind in jax.custom_vjp, jax.custom_jvp:
                stack.enter_context(_patched(kind, "__call__", noting(kind.__call__)))
            self.at(x)
        return [
            c
            for c in calls
            if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(c.args))
        ]


def _concrete(jax: Any, x: Any) -> Any:
    """The first example of a value that ``vmap`` has batched."""
    if not hasattr(x, "batch_dim"):
        return x
    whole = _concrete(jax, x.val)
    is_batch = x.batch_dim is not None and not isinstance(whole, jax.core.Tracer)
    return np.take(np.asarray(whole), 0, x.batch_dim) if is_batch else whole


@contextlib.contextmanager
def _patched(cls: type, name: str, value: Any) -> Iterator[None]:
    """Give a class another attribute for the length of the block."""
    own = vars(cls).get(name)
    setattr(cls, name, value)
    try:
        yield
    finally:
        delattr(cls, name) if own is None else setattr(cls, name, own)
