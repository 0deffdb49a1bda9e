"""Running a user's function in float64, and undoing whatever it did."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tinygrad_mlp.core.modes import active_trace
from tinygrad_mlp.core.node import Node
from tinygrad_mlp.core.tensor import Tensor, wrap
from tinygrad_mlp.core.trace import Trace, Value
from tinygrad_mlp.ops.op import Array, Op


class Sandbox(Trace):
    """A trace in which every op works in float64, and whose writes are undone at its end.

    Generators keep their counter in a tensor, so each run draws the same dropout mask.
    ``frozen`` replaces the results of some steps, by position. Experiments choose another dtype.
    """

    def __init__(
        self, dtype: Any, frozen: Mapping[int, Array] | None = None, watch: int | None = None
    ) -> None:
        super().__init__()
        self.dtype, self.frozen, self.watch = np.dtype(dtype), frozen or {}, watch
        #: The operands and the result of the step at position ``watch``.
        self.watched: tuple[list[Array], Array] | None = None
        #: The results of the steps that took a tensor off the graph, by position.
        self.cuts: dict[int, Array] = {}
        #: The precision of the coarsest result. A user's op may round, whatever it is given.
        self.eps = precision(self.dtype)
        #: The values that Python has read.
        self.peeked: dict[Value, Array] = {}
        self._undo: dict[object, Callable[[], None]] = {}

    def __enter__(self) -> Sandbox:
        super().__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        active_trace.set(self.outer)  # unlike a plain trace, it hands no write or escape outside
        for undo in reversed(self._undo.values()):
            undo()
        self._undo.clear()

    def read(self, x: Tensor) -> np.ndarray:
        """Before a tensor from outside is first used, note how to put it back."""
        if x not in self._undo and not self.known(x._array):
            self._undo[x] = _restorer(x)
            if x._alias and (storage := x._alias.storage) not in self._undo:
                self._undo[storage] = partial(_move_back, storage, storage.array)
                for member, _ in storage.tensors():
                    self._undo.setdefault(member, _restorer(member))
        return super().read(x)

    def escape(self, reason: str, x: Tensor | None = None) -> None:
        """Keep what Python reads."""
        super().escape(reason, x)
        if x is not None:
            self.peeked[self.value_of(x)] = x._array

    def note_grad(self, node: Node, reads: bool = False, writes: bool = False) -> None:
        """Note how to put ``.grad`` back."""
        self._undo.setdefault(node, partial(setattr, node, "grad", node.grad))

    def constant(self, array: Array, lent: bool = False) -> np.ndarray:
        """Buffers that the function makes and then fills must not round either."""
        if self._odd(array.dtype) and any(is_copy(array, read) for read in self.peeked.values()):
            self.eps = max(self.eps, precision(array.dtype))  # it came back through Python, rounded
        return super().constant(array.astype(self.dtype) if self._odd(array.dtype) else array, lent)

    def run(
        self, op: Op, operands: Sequence[Any], params: dict[str, Any], recorded: bool
    ) -> tuple[list[Array], np.ndarray]:
        """Run an op in the sandbox's dtype."""
        if "dtype" in params and op.family != "custom" and self._odd(np.dtype(params["dtype"])):
            params["dtype"] = self.dtype
        cast = [self._cast(x) if self._odd(x.dtype) else x for x in operands]
        args, result = super().run(op, cast, params, recorded)
        position, value = len(self.steps) - 1, self.steps[-1].out
        if self._odd(result.dtype):
            self.eps = max(self.eps, precision(result.dtype))
            result = self.register(result.astype(self.dtype), value)
        if not recorded and result.dtype.kind == "f" and any(map(on_graph, operands)):
            self.cuts[position] = result
        if position in self.frozen and self.frozen[position].shape == result.shape:
            result = self.register(self.frozen[position], value)
        if position == self.watch:
            self.watched = args, result
        return args, result

    def _odd(self, dtype: np.dtype) -> bool:
        return dtype.kind == "f" and dtype != self.dtype

    def _cast(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return self.dtype.type(x)
        return wrap(self.register(self.read(x).astype(self.dtype), self.value_of(x)))


def precision(dtype: np.dtype) -> float:
    """The relative size of a rounding error in ``dtype``. Integers count as float64."""
    return float(np.finfo(dtype if dtype.kind == "f" else np.float64).eps)


def is_copy(array: Array, original: Array) -> bool:
    """Whether two arrays hold the same numbers, to rounding."""
    return array.size == original.size and np.allclose(array.ravel(), original.ravel())


def on_graph(x: Any) -> bool:
    """Whether ``x`` is a tensor that requires grad."""
    return isinstance(x, Tensor) and x.requires_grad


def _move_back(storage: Any, array: np.ndarray) -> None:
    storage.array, storage.held = array, not storage.loans


def _restorer(x: Tensor) -> Callable[[], None]:
    state = x._array, x._node, x._alias

    def restore() -> None:
        x._array, x._node, x._alias = state

    return restore


@contextlib.contextmanager
def borrowed(tensors: Iterable[Tensor], modules: Iterable[Any] = ()) -> Iterator[None]:
    """Whatever the block does to these tensors, or to these modules' attributes, is undone."""
    with contextlib.ExitStack() as stack:
        for x in tensors:
            stack.callback(_restorer(x))
        for module in modules:
            stack.callback(vars(module).update, dict(vars(module)))
            stack.callback(vars(module).clear)
        yield


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Put NumPy's and Python's global random state back afterwards, and warn of no NaN."""
    numpy_state, python_state = np.random.get_state(), random.getstate()  # noqa: NPY002
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        np.random.set_state(numpy_state)  # noqa: NPY002
        random.setstate(python_state)
