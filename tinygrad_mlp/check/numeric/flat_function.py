"""The function under test, as a map from one flat float64 vector to another."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.passes import grad
from tinygrad_mlp.check.numeric.sandbox import Sandbox
from tinygrad_mlp.core.backward import reverse_order
from tinygrad_mlp.core.modes import enable_grad
from tinygrad_mlp.core.node import Node, Spec
from tinygrad_mlp.core.passes import run_pass
from tinygrad_mlp.core.tensor import Tensor, constant, snapshot, wrap
from tinygrad_mlp.interop.graph_array import unwrapped
from tinygrad_mlp.ops.op import Array
from tinygrad_mlp.support.locks import cached_property
from tinygrad_mlp.support.tree import leaves
from tinygrad_mlp.trace.tracer import Trace

EPS = float(np.finfo(np.float64).eps)


@dataclass(eq=False)
class Variable:
    """One input or parameter, and its place in the flat vector."""

    name: str
    shape: tuple[int, ...]
    span: slice

    def of(self, flat: np.ndarray) -> np.ndarray:
        """This variable's part of a flat vector, in its own shape."""
        return flat[self.span].reshape(self.shape)

    def locate(self, element: int) -> tuple[int, ...]:
        """The index within this variable of an element of the flat vector."""
        return tuple(map(int, np.unravel_index(element - self.span.start, self.shape)))


@dataclass
class Point:
    """An input vector ``x``, the output ``y`` there, and what is needed to differentiate it."""

    x: np.ndarray
    y: np.ndarray
    #: The precision of the arithmetic.
    eps: float = EPS
    outputs: list[Tensor] = field(default_factory=list)
    #: The trace of the evaluation, whose policy is a ``Sandbox``.
    trace: Trace | None = None
    #: For a single op: the op with the operands of this evaluation.
    node: Node | None = None
    #: If ``y`` is a sum of the outputs: their norm.
    size: float = 0.0
    #: Whatever else the subject needs for a backward pass.
    kept: Any = None
    #: Whether the function returned a tuple.
    is_tuple: bool = False


class MisshapenGradient(Exception):
    """A gradient does not have the shape of its variable."""

    def __init__(self, variable: Variable, shape: tuple[int, ...]) -> None:
        self.variable, self.shape = variable, shape


class Subject(ABC):
    """The function under test, and the gradient that is claimed for it."""

    #: Whether the gradient takes an upstream gradient. If not, the output is one number.
    weighable = True
    #: The dtype in which the function runs.
    dtype: Any = np.float64
    #: The name of a hand-written gradient.
    name = ""
    #: Whose backward pass gives the gradient.
    backward = "tinygrad_mlp's own backward pass"
    #: The inputs for which a hand-written backward pass gives no gradient.
    unchecked: Sequence[str] = ()

    def __init__(self, arrays: Iterable[tuple[str, Array]]) -> None:
        self.variables: list[Variable] = []
        parts, start = [], 0
        for name, array in arrays:
            self.variables.append(Variable(name, array.shape, slice(start, start + array.size)))
            parts.append(array)
            start += array.size
        self.x = flatten(parts)

    @abstractmethod
    def at(self, x: np.ndarray) -> Point:
        """Evaluate the function."""

    @abstractmethod
    def pullback(self, point: Point, u: np.ndarray) -> tuple[np.ndarray, float]:
        """The claimed gradient of ``u @ y``, and how far rounding may have moved ``u @ y``."""

    @cached_property
    def first(self) -> Point:
        """The function at its own inputs."""
        return self.at(self.x)

    def custom_rules(self) -> list[str]:
        """The names of the ops in the backward pass whose rules the user wrote."""
        return []

    def derivative(self, rng: np.random.Generator) -> Subject:
        """The gradient as a function of the variables and of the upstream gradient."""
        raise ValueError(
            f"order= is not available for {self.backward}. Pass a function that returns the "
            "gradient, and that will be checked."
        )

    def try_at(self, x: np.ndarray) -> Point | None:
        """Evaluate the function, or return None if it raises as it would outside its domain."""
        try:
            return self.at(x)
        except (ValueError, ArithmeticError):
            return None

    def variable_of(self, element: int) -> Variable:
        """The variable that holds an element of the flat vector."""
        return next(v for v in self.variables if element < v.span.stop)


def flatten(arrays: Iterable[Array]) -> np.ndarray:
    """The elements of all the arrays in one new float64 vector."""
    return np.concatenate([np.zeros(0), *map(np.ravel, arrays)], dtype=np.float64)


def split(flat: np.ndarray, shapes: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
    """Undo ``flatten``."""
    parts = np.split(flat, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def norm(array: Array) -> float:
    """The Euclidean norm of the finite elements, safe from overflow and underflow."""
    flat = np.ravel(array)
    square = float(flat.dot(flat))
    if 1e-200 < square < 1e200:
        return math.sqrt(square)
    flat = np.abs(flat[np.isfinite(flat)]).astype(np.float64)
    peak = flat.max(initial=0)
    return float(peak * np.linalg.norm(flat / peak)) if peak else 0.0


def scales(x: np.ndarray) -> np.ndarray:
    """How far to move each element in a step of 1: by its own size, so that it keeps its sign."""
    sizes = np.where(np.isfinite(x), abs(x), 0)
    usual = min(1.0, np.median(sizes[sizes > 0])) if sizes.any() else 1.0
    return np.where(sizes > 1e-290, sizes, usual)


def rounding(point: Point, pairs: Iterable[tuple[Array, Array]]) -> float:
    """The effect of one rounding of each value, from pairs of a value and its gradient."""
    return point.eps * math.hypot(*[norm(value * g) for value, g in pairs])


class Shifted(Subject):
    """Another subject as a function of one number, which is added to some of its elements.

    Elements that are tied stay so, and a maximum of them then has a slope that leaves no choice.
    """

    def __init__(self, whole: Subject, x: np.ndarray, elements: slice) -> None:
        super().__init__([("shift", np.zeros(()))])
        self.whole, self.start, self.elements = whole, x, elements
        self.weighable = whole.weighable

    def at(self, x: np.ndarray) -> Point:
        """Evaluate the whole function."""
        moved = self.start.copy()
        moved[self.elements] += x
        point = self.whole.at(moved)
        return Point(x, point.y, point.eps, kept=point)

    def pullback(self, point: Point, u: np.ndarray) -> tuple[np.ndarray, float]:
        """The sum of the elements' gradients."""
        gradient, noise = self.whole.pullback(point.kept, u)
        point.eps = point.kept.eps
        return gradient[self.elements].sum(keepdims=True), noise


class GraphSubject(Subject):
    """A function of Tensors, evaluated by putting other values into those very tensors.

    So it does not matter whether ``call`` is handed them or closes over them. The caller has to
    restore them afterwards, as ``subject_of`` does.
    """

    def __init__(
        self, call: Callable[[], Any], tensors: Mapping[Tensor, str], modules: Sequence[Any] = ()
    ) -> None:
        super().__init__((name, x._array) for x, name in tensors.items())
        self.call, self.tensors, self.modules = call, dict(tensors), modules
        self.leaves = [_stand_in(x, name) for x, name in tensors.items()]

    def load(self, x: np.ndarray) -> None:
        """Put the values of ``x`` into the tensors."""
        for tensor, variable, leaf in zip(self.tensors, self.variables, self.leaves, strict=True):
            tensor._array = variable.of(x).astype(self.dtype, copy=False)
            tensor._node, tensor._alias = leaf, None

    def at(self, x: np.ndarray, frozen: Any = None, capture: int | None = None) -> Point:
        """Evaluate the function. See ``Sandbox`` for ``frozen`` and ``capture``."""
        self.load(x)
        sandbox = Sandbox(self.dtype, frozen, capture)
        # Generators keep their counter in a tensor, so each run draws the same dropout mask.
        with enable_grad(), Trace(sandbox) as trace, trace.journal:
            for module in self.modules:
                trace.journal.save_items(vars(module))
            result = self.call()
            outputs = list(map(snapshot, float_outputs(result)))
        y = flatten(y._array for y in outputs)
        return Point(x, y, sandbox.eps, outputs, trace, is_tuple=type(result) is tuple)

    def custom_rules(self) -> list[str]:
        """The user's primitives and Functions that ran."""
        trace: Any = self.first.trace
        return [*{step.op.name: None for step in trace.steps if step.op.family == "custom"}]

    def nodes(self, point: Point) -> list[Node]:
        """The nodes between the outputs and the variables, consumers first."""
        roots: Any = [y._node for y in point.outputs if y.requires_grad]
        return reverse_order(roots, self.leaves)

    def gradients(self, point: Point, u: np.ndarray) -> dict[Node, np.ndarray]:
        """The gradient of ``u @ y`` at every node that it reaches."""
        self.load(point.x)
        seeds = split(u, [y.shape for y in point.outputs])
        pairs = [pair for pair in zip(point.outputs, seeds, strict=True) if pair[0].requires_grad]
        targets = {*self.nodes(point), *self.leaves}
        found = run_pass([y for y, _ in pairs], [g for _, g in pairs], targets, True, False)
        return {node: g._array for node, g in found.items()}

    def pullback(self, point: Point, u: np.ndarray) -> tuple[np.ndarray, float]:
        """The gradient that a backward pass finds. Every value on its way was rounded once."""
        found = self.gradients(point, u)
        gradient = flatten(
            found[leaf] if leaf in found else np.zeros(variable.shape)
            for leaf, variable in zip(self.leaves, self.variables, strict=True)
        )
        inner = [(n.value, g) for n, g in found.items() if n.op and not isinstance(n.value, Spec)]
        return gradient, rounding(point, [(point.x, gradient), (point.y, u), *inner])

    def derivative(self, rng: np.random.Generator) -> GraphSubject:
        """The gradient as a function of the variables and of the upstream gradient."""
        shapes = [y.shape for y in self.first.outputs]
        upstream = [wrap(weights(rng, shape)) for shape in shapes]

        def call() -> Any:
            pairs = zip(float_outputs(self.call()), upstream, strict=True)
            used = [pair for pair in pairs if pair[0].requires_grad]
            outputs, seeds = [y for y, _ in used], [g for _, g in used]
            return grad(outputs, [*self.tensors], seeds, create_graph=True, materialize_grads=True)

        taken = sum(name.startswith("upstream") for name in self.tensors.values())
        names = {g: f"upstream gradient {i}" for i, g in enumerate(upstream, taken)}
        return GraphSubject(call, self.tensors | names, self.modules)


def _stand_in(x: Tensor, name: str) -> Node:
    leaf = Node()
    leaf.name, leaf.hooks = name, x._node.hooks if x._node else None
    return leaf


def float_outputs(result: Any) -> list[Tensor]:
    """The parts of a function's result that can have a gradient."""
    parts = [
        y
        for y in map(unwrapped, leaves(result))
        if isinstance(y, Tensor | np.ndarray | np.floating | float)
    ]
    tensors = [y if isinstance(y, Tensor) else constant(np.array(y)) for y in parts]
    if not any(y.dtype.kind == "f" for y in tensors):
        raise TypeError(
            f"The function must return at least one floating-point tensor, not {result!r:.60}."
        )
    return [y for y in tensors if y.dtype.kind == "f"]


def weights(rng: np.random.Generator, shape: Any) -> np.ndarray:
    """Random numbers of either sign and of size 0.5 to 1, so that no element is overlooked."""
    draws = rng.uniform(-0.5, 0.5, shape)
    return np.asarray(draws + np.copysign(0.5, draws))
