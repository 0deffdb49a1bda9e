"""The compiler's graph: a few kinds of node, which read each other through strided views.

Nodes have no axes of size 1, and no memory layout until one is chosen for them. Equal nodes are
made only once, so common subexpressions are shared as the graph is built.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from tinygrad_mlp.compiler.ir import simplify

Shape = tuple[int, ...]
NodeKind = Literal[
    "input",  # in C order, unless its op is "strided"
    "constant",
    "iota",  # each element is its own position in C order
    "alias",  # the same C-ordered memory in another shape
    "map",  # elementwise; the op "take" reads its first operand at computed offsets
    "reduce",
    "product",
    "blank",  # memory for puts to fill
    "put",  # writes its second operand into part of its first, in place
    "check",  # abandons the run if its operand is true
    "call",  # a NumPy function
    "loop",  # runs a graph of its own, which writes into some of its operands in place
    "result",  # its first operand, once the loop that is its second has run
]
BOOL, INT64 = np.dtype(bool), np.dtype(np.int64)


@dataclass(eq=False, slots=True)
class IRNode:
    """One array to compute."""

    kind: NodeKind
    op: str
    args: tuple[IRView, ...]
    shape: Shape
    dtype: np.dtype
    data: Any
    index: int
    #: It must be stored, and in C order.
    pinned: bool = False

    @property
    def nbytes(self) -> int:
        """The memory that it takes, if it is stored."""
        return math.prod(self.shape) * self.dtype.itemsize


class IRView(NamedTuple):
    """A node, sliced, transposed and broadcast."""

    node: IRNode
    shape: Shape
    #: For each axis of the view: (the node's axis, the step along it), or None if it repeats.
    axes: tuple[tuple[int, int] | None, ...]
    #: For each axis of the node: where the view starts.
    starts: tuple[int, ...]

    @classmethod
    def of(cls, node: IRNode, shape: Shape | None = None) -> IRView:
        """The whole node. ``shape`` may add axes of size 1."""
        shape = node.shape if shape is None else shape
        return cls(node, shape, *_whole(shape)[1:])

    @property
    def dtype(self) -> np.dtype:
        """The type of the elements."""
        return self.node.dtype

    @property
    def is_whole(self) -> bool:
        """Whether this is the node itself, apart from axes of size 1."""
        return (self.node.shape, self.axes, self.starts) == _whole(self.shape)

    @property
    def literal(self) -> Any:
        """The one number that fills the view, or None."""
        return self.node.data[()] if self.node.kind == "constant" and not self.node.shape else None

    def pick(self, axes: Iterable[int]) -> IRView:
        """These axes, in this order. Any other axis stays at its start."""
        axes = list(axes)
        shape = tuple([self.shape[i] for i in axes])
        return IRView(self.node, shape, tuple([self.axes[i] for i in axes]), self.starts)

    def spread(self, shape: Shape, positions: Sequence[int]) -> IRView:
        """Put the axes at ``positions`` within ``shape``, and repeat along the rest."""
        axes: list[Any] = [None] * len(shape)
        for i, axis in zip(positions, self.axes, strict=True):
            axes[i] = axis
        return IRView(self.node, shape, tuple(axes), self.starts)

    def broadcast(self, shape: Shape) -> IRView:
        """Stretch to ``shape`` by NumPy's rule."""
        if shape == self.shape:
            return self
        return IRView(
            self.node, shape, (None,) * (len(shape) - len(self.axes)) + self.axes, self.starts
        )

    def fitted(self, shape: Shape) -> IRView:
        """As values to write to ``shape``. NumPy lets further leading axes of size 1 through."""
        extra = max(len(self.shape) - len(shape), 0)
        return self.pick(range(extra, len(self.shape))).broadcast(shape)

    def through(self, other: IRView) -> IRView:
        """This view, of the array that ``other`` shows in place of its node."""
        starts = list(other.starts)
        for start, source in zip(self.starts, other.axes, strict=True):
            if source:
                starts[source[0]] += start * source[1]
        axes = [
            (source[0], source[1] * axis[1]) if axis and (source := other.axes[axis[0]]) else None
            for axis in self.axes
        ]
        return IRView(other.node, self.shape, tuple(axes), tuple(starts))

    def cut(self, axis: int, pieces: int, length: int) -> IRView:
        """Consecutive pieces of ``axis``, stacked along a new first axis."""
        first, source = self.slice(axis, range(length)), self.axes[axis]
        across = (source[0], source[1] * length) if source and pieces > 1 else None
        return IRView(self.node, (pieces, *first.shape), (across, *first.axes), self.starts)

    def slice(self, axis: int, taken: range) -> IRView:
        """Only the positions ``taken`` along ``axis``."""
        shape, axes, starts = list(self.shape), list(self.axes), list(self.starts)
        shape[axis] = len(taken)
        if (source := axes[axis]) is not None:
            starts[source[0]] += taken.start * source[1]
            axes[axis] = (source[0], source[1] * taken.step) if len(taken) > 1 else None
        return IRView(self.node, tuple(shape), tuple(axes), tuple(starts))


class Selection(NamedTuple):
    """The elements of a C-ordered array that an index selects."""

    shape: Shape
    strides: Shape
    start: int
    #: The further offset of each element, where the index holds arrays.
    offsets: IRView | None = None


@functools.lru_cache(maxsize=256)
def _whole(shape: Shape) -> tuple[Shape, Any, Shape]:
    """For a view of ``shape`` that shows a whole node: that node's shape, its axes and starts."""
    counter = itertools.count()
    axes = tuple([None if n == 1 else (next(counter), 1) for n in shape])
    return squeezed(shape), axes, (0,) * next(counter)


_broadcast = functools.lru_cache(maxsize=256)(np.broadcast_shapes)


@functools.lru_cache(maxsize=256)
def squeezed(shape: Shape) -> Shape:
    """The shape without its axes of size 1."""
    return tuple([n for n in shape if n != 1])


def long_axes(shape: Shape) -> list[int]:
    """The axes that ``squeezed`` keeps."""
    return [i for i, n in enumerate(shape) if n != 1]


def c_strides(shape: Shape) -> Shape:
    """The strides of C order, in elements."""
    return tuple([math.prod(shape[i + 1 :]) for i in range(len(shape))])


class IRGraph:
    """Builds nodes, simplifying as it goes. ``nodes`` is in topological order."""

    def __init__(self) -> None:
        self.nodes: list[IRNode] = []
        self._made: dict[Any, IRNode] = {}

    def restart(self, nodes: Iterable[IRNode] = ()) -> None:
        """Hold just ``nodes``, in that order. New nodes will not be shared with them."""
        self.nodes, self._made = list(nodes), {}
        for index, node in enumerate(self.nodes):
            node.index = index

    def replace(self, node: IRNode, values: IRView) -> None:
        """Add ``node`` again, as the same as ``values``. Its readers need not change."""
        source = values.pick(long_axes(values.shape))
        made = source.node
        if source.is_whole and made.kind in ("result", "put"):  # which work in place
            node.kind, node.op, node.args, node.data = made.kind, made.op, made.args, made.data
        else:
            node.kind, node.op, node.args, node.data = "map", "copy", (source,), None
        node.index = len(self.nodes)
        self.nodes.append(node)

    def rewrite(self, rule: Callable[[IRGraph, IRNode], IRView | None]) -> None:
        """Replace each node for which ``rule`` builds something else."""
        nodes = self.nodes
        self.restart()
        for node in nodes:
            if values := rule(self, node):
                self.replace(node, values)
            else:
                node.index = len(self.nodes)
                self.nodes.append(node)

    def new(
        self,
        kind: NodeKind,
        op: str,
        args: Iterable[IRView],
        shape: Shape,
        dtype: Any,
        data: Any = None,
    ) -> IRView:
        """A node that is distinct from all others."""
        node = IRNode(
            kind, op, tuple(args), squeezed(shape), np.dtype(dtype), data, len(self.nodes)
        )
        self.nodes.append(node)
        return IRView.of(node, shape)

    def shared(
        self,
        kind: NodeKind,
        op: str,
        args: Iterable[IRView],
        shape: Shape,
        dtype: Any,
        data: Any = None,
    ) -> IRView:
        """A node, or the equal one that exists already."""
        args = tuple(args)
        identity = data.tobytes() if kind == "constant" else data
        key = (kind, op, args, squeezed(shape), np.dtype(dtype), identity)
        if node := self._made.get(key):
            return IRView.of(node, shape)
        view = self.new(kind, op, args, shape, dtype, data)
        self._made[key] = view.node
        return view

    def constant(self, values: Any, dtype: Any = None) -> IRView:
        """Fixed values. One number repeated, or a count, takes no memory."""
        array = np.asarray(values, dtype)
        if not array.ndim:
            return self.shared("constant", "", (), (), array.dtype, array.copy())
        bits = array.view(f"u{array.itemsize}")
        if array.size != 1 and (array.size == 0 or (bits == bits.flat[0]).all()):
            return self.constant(array.flat[0] if array.size else 0, array.dtype).broadcast(
                array.shape
            )
        counts = array.dtype.kind in "iu" and array.size > 1
        if counts and np.array_equal(array.ravel(), np.arange(array.size)):
            return self.iota(array.shape, array.dtype)
        data = np.array(array.reshape(squeezed(array.shape)), order="C")
        return self.shared("constant", "", (), array.shape, array.dtype, data)

    def iota(self, shape: Shape, dtype: Any = INT64) -> IRView:
        """0, 1, 2, ... in C order."""
        return self.shared("iota", "", (), shape, dtype)

    def map(self, op: str, *operands: Any, dtype: Any = None) -> IRView:
        """An elementwise op. Plain numbers take the dtype of the last view."""
        like = [x for x in operands if type(x) is IRView][-1].node.dtype
        views = [x if type(x) is IRView else self.constant(x, like) for x in operands]
        dtype = like if dtype is None else np.dtype(dtype)
        shape = _broadcast(*[view.shape for view in views])
        if (simpler := simplify.unchanged_operand(op, views, dtype)) is not None:
            return simpler.broadcast(shape)
        if op == "bitwise_not" and views[0].literal is not None:
            return self.constant(~views[0].literal).broadcast(shape)
        if op == "bitwise_and" and simplify.is_never_nan_from_zero(*views):
            return self.constant(False).broadcast(shape)
        if op == "add" and (terms := simplify.horner_step(*views)):
            op, views = "fma", terms
        if op == "where" and (zeros := simplify.zeros_kept(*views)):
            views[0] = zeros
        views = [self._untransposed(view).broadcast(shape) for view in views]
        # Along an axis on which no operand varies, the result is computed once and repeated.
        varies = list(map(any, zip(*[view.axes for view in views], strict=True)))
        if all(varies):
            return self.shared("map", op, views, shape, dtype)
        varying = list(itertools.compress(itertools.count(), varies))
        args = [view.pick(varying) for view in views]
        return self.shared("map", op, args, args[0].shape, dtype).spread(shape, varying)

    def reduce(self, op: str, x: IRView, axes: Sequence[int]) -> IRView:
        """Combine along ``axes`` with the elementwise ``op``. They stay, with size 1."""
        kept = long_axes(x.shape)
        reduced = tuple([i for i, axis in enumerate(kept) if axis in axes])
        shape = tuple([1 if axis in axes else n for axis, n in enumerate(x.shape)])
        return self.shared("reduce", op, [x.pick(kept)], shape, x.dtype, reduced) if reduced else x

    def product(self, a: IRView, b: IRView) -> IRView:
        """The matrix product of two stacks of matrices."""
        if a.shape[-1] == 1:
            return self.map("mul", a, b)
        stack = _broadcast(a.shape[:-2], b.shape[:-2])
        args = a.broadcast(stack + a.shape[-2:]), b.broadcast(stack + b.shape[-2:])
        return self.shared("product", "matmul", args, (*stack, a.shape[-2], b.shape[-1]), a.dtype)

    def _untransposed(self, x: IRView) -> IRView:
        """(AB)ᵀ as BᵀAᵀ, which its consumers can fuse with."""
        is_matrix = x.axes == ((1, 1), (0, 1)) and x.node.kind == "product"
        if is_matrix and len(x.node.args[0].shape) == 2 and x.pick((1, 0)).is_whole:
            return self.product(*[arg.pick((1, 0)) for arg in reversed(x.node.args)])
        return x

    def indexed(
        self, kind: Any, op: str, array: IRView, values: IRView | None, selection: Selection
    ) -> IRView:
        """A node that reads ``selection`` from a C-ordered array, or writes ``values`` there."""
        axes = long_axes(selection.shape)
        values = values and values.fitted(selection.shape)
        args = [array, *[x.pick(axes) for x in (values, selection.offsets) if x is not None]]
        where = selection.start, tuple(selection.strides[i] for i in axes)
        if values is None:
            return self.shared(kind, op, args, selection.shape, array.dtype, where)
        return self.new(kind, op, args, array.shape, array.dtype, where)

    def copy(self, x: IRView) -> IRView:
        """The values of ``x`` in C-ordered memory of their own."""
        source = self._untransposed(x).pick(long_axes(x.shape))
        copy = self.new("map", "copy", [source], x.shape, x.dtype)
        copy.node.pinned = True
        return copy

    def dense(self, x: IRView) -> IRView:
        """The values of ``x`` in C-ordered memory, which others may share."""
        if x.is_whole and x.node.kind != "iota" and x.node.op != "strided":
            x.node.pinned = True
            return x
        if ("dense", x) not in self._made:
            self._made["dense", x] = self.copy(x).node
        return IRView.of(self._made["dense", x], x.shape)

    def reshape(self, x: IRView, shape: Shape) -> IRView:
        """The same elements in another shape."""
        if not any(x.axes):
            return x.pick(()).broadcast(shape)
        if squeezed(x.shape) == squeezed(shape):
            return x.pick(long_axes(x.shape)).spread(shape, long_axes(shape))
        source = self.dense(x).node
        if source.kind == "alias":
            source = source.args[0].node
        if source.shape == squeezed(shape):
            return IRView.of(source, shape)
        return self.shared("alias", "", [IRView.of(source)], shape, x.dtype)


def live_nodes(graph: IRGraph, outputs: Iterable[IRNode]) -> list[IRNode]:
    """The nodes that the outputs need, and those that can fail, in order."""
    live = {*outputs, *(node for node in graph.nodes if node.kind in ("check", "call"))}
    for node in reversed(graph.nodes):
        if node in live:
            live.update(arg.node for arg in node.args)
    return [node for node in graph.nodes if node in live]


def readers_of(nodes: Iterable[IRNode]) -> dict[IRNode, list[IRNode]]:
    """For each node: those that read it, once for each operand."""
    readers: dict[IRNode, list[IRNode]] = defaultdict(list)
    for node in nodes:
        for arg in node.args:
            readers[arg.node].append(node)
    return readers
