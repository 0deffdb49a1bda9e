"""Finding the user's own inputs behind the data that ops have read.

Ops on data leave no nodes. So what a node holds may be a copy, a reshaping or a slice of an input,
or the patches that a convolution cut from it. Its arrow is to come from the input itself.
"""

from __future__ import annotations

import ast
import functools
import math
import re
from collections import Counter, defaultdict
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tinygrad_mlp.core.pending import computed
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.viz.formatting import has_values
from tinygrad_mlp.viz.graph.items import MADE_FROM, Vertex, groups_in, is_library_module, members
from tinygrad_mlp.viz.graph.naming import Variables, of_type
from tinygrad_mlp.viz.graph.snapshot import Snapshot

_LOCAL_LABELS = {"b": "mask", "i": "indices"}
_TAKES_INDICES = re.compile("gather|scatter|index|take|put|embedding|loss|entropy|log_prob|item")
_MOST_TRIED = 20  # inputs, for each leaf; a loop may have thousands of one size
_MOST_SLICED = 1 << 22  # elements, of an input in which slices are looked for

Sources: TypeAlias = dict[Vertex, tuple[Vertex, str | None] | None]
"""For each leaf of data: the input that it comes from and its portion of that, if it has one."""


def find_inputs(graph: Snapshot, variables: Variables) -> None:
    """Point the ops of ``graph`` at the user's inputs, and mark the data that is local."""
    known = _KnownInputs()
    for name, x in of_type(variables, Tensor):
        if not x.requires_grad:
            vertex = Vertex("input", x._node, computed(x._array), "input", x.name or name)
            is_shared = x._alias and (x._alias.path or x._alias.storage.loans)  # see ``keep``
            known.add(vertex, is_copied=bool(is_shared))
    for name, array in of_type(variables, np.ndarray):
        if type(array) is np.ndarray and array.dtype.kind in "biuf":
            known.add(Vertex("input", None, array, "input", name), is_copied=True)
    groups = [group for group in groups_in(graph.root) if group.kind != "function"]
    calls = [x for group in groups for x in group.children if x.kind in ("op", "function")]
    given = {call: known.given_to(call) for call in calls}

    data = [leaf for leaf in graph.leaves() if leaf.kind == "input" and has_values(leaf.value)]
    alike = Counter(leaf.value.shape for leaf in data)
    sources = {leaf: known.source_of(leaf, alike[leaf.value.shape] > 1) for leaf in data}
    for call, inputs in given.items():
        if inputs or call.kind == "function":
            _settle_function(call, inputs, sources, known)
    for group in groups:
        if group.kind == "module" and data:
            _settle_module(group, sources, first=data[0])
    for vertex in graph.ops:
        for position, leaf in enumerate(vertex.inputs):
            while found := sources.get(leaf):
                leaf, portion = found
                vertex.inputs[position] = leaf
                if portion:
                    vertex.portions = {**(vertex.portions or {}), position: portion}
    graph.outputs = [_whole(x, sources) for x in graph.outputs]
    _mark_buffers(graph)
    for leaf in {found[0] for found in sources.values() if found}:
        leaf.value = np.array(leaf.value)  # the user may go on to write to it


def _whole(leaf: Vertex, sources: Sources) -> Vertex:
    while found := sources.get(leaf):
        leaf = found[0]
    return leaf


def _settle_function(
    call: Any, inputs: list[Vertex], sources: Sources, known: _KnownInputs
) -> None:
    """Of the data in a function that is still unexplained, say what came from its arguments."""
    ops = members(call)
    read = [x for op in ops for x in op.inputs if x in sources]
    loose = [leaf for leaf in read if not sources[leaf] and leaf not in inputs]
    if call.label in ("nll_loss", "cross_entropy") and all(x.value.dtype == bool for x in read):
        inputs = inputs + [known.labels_of(x) for x in loose if _is_one_hot(x.value)][:1]
    for whole in inputs:
        if all(_whole(leaf, sources) is not whole for leaf in read):
            for leaf in [x for x in loose if x.value.dtype != bool][:1] or loose[:1]:
                is_copy = _has_same_values(leaf.value, whole.value)
                sources[leaf] = whole, None if is_copy else MADE_FROM
                loose.remove(leaf)
    if loose := [leaf for leaf in loose if leaf.name is None]:
        outside = {x for op in ops for x in op.inputs if x and x.index < ops[0].index}
        given = {_whole(x, sources) for x in outside.difference(loose)}
        count = sum(x.kind != "constant" and not x.owned for x in given)
        for leaf in loose:
            is_index = leaf.value.dtype.kind == "i" and not _TAKES_INDICES.search(call.label)
            if leaf.value.dtype == bool or is_index or _most_arguments(call) <= count:
                leaf.local, leaf.label = True, _LOCAL_LABELS.get(leaf.value.dtype.kind, "data")


def _settle_module(call: Any, sources: Sources, first: Vertex) -> None:
    """A module makes masks and zeros for itself, and one of ours may copy an argument often."""
    is_ours = is_library_module(call)
    ops = members(call) if is_ours else [op for op in call.children if op.kind == "op"]
    copies: dict[object, Vertex] = {}
    for leaf in dict.fromkeys(x for op in ops for x in op.inputs if x in sources):
        if leaf.name is not None or leaf.local:
            continue
        if leaf.value.dtype == bool or _is_uniform(leaf.value):
            whole = _whole(leaf, sources)  # which the module may have passed to a function
            if whole is leaf or (is_ours and whole.name is None and _is_uniform(whole.value)):
                whole.local = leaf is not first or leaf.value.dtype == bool
        elif is_ours and leaf.value.size <= _MOST_SLICED:
            original = copies.setdefault((leaf.value.dtype, leaf.value.tobytes()), leaf)
            if not sources[leaf] and _whole(original, sources) is not leaf:
                sources[leaf] = original, None


def _most_arguments(call: Any) -> float:
    """How many tensors the user may have passed to a function, as far as the source tells."""
    syntax = call.place and call.place.syntax
    if not isinstance(syntax, ast.Call):
        return math.inf
    passed = [*syntax.args, *(keyword.value for keyword in syntax.keywords)]
    if call.place.callee == call.label and isinstance(syntax.func, ast.Attribute):
        base = ast.unparse(syntax.func.value).partition(".")[0]
        passed += [] if base in call.place.code.imports else [syntax.func.value]
    passed = [x for x in passed if any(isinstance(y, ast.Name | ast.List) for y in ast.walk(x))]
    takes_a_list = call.label.endswith(("cat", "stack", "einsum", "concatenate"))
    is_unpacked = any(isinstance(x, ast.Starred) for x in passed)
    return math.inf if takes_a_list or is_unpacked else len(passed)


def _mark_buffers(graph: Snapshot) -> None:
    """Name the data that modules hold, which belongs inside them."""
    buffers = {}
    for group in groups_in(graph.root):
        if group.kind == "module":
            for name, x in group.owner.named_buffers(recurse=False):
                path = f"{group.name}.{name}" if group.name else name
                buffers[id(_memory(computed(x._array)))] = path
    for leaf in graph.leaves() if buffers else ():
        if leaf.kind == "input" and has_values(leaf.value) and id(_memory(leaf.value)) in buffers:
            leaf.local, leaf.name = True, leaf.name or buffers[id(_memory(leaf.value))]


class _KnownInputs:
    """The arrays that the user is known to have, and which of them some data comes from."""

    def __init__(self) -> None:
        self.by_memory: dict[int, list[Vertex]] = defaultdict(list)
        self.by_size: dict[int, list[Vertex]] = defaultdict(list)
        self.by_slice_shape: dict[tuple[int, ...], list[tuple[Vertex, int]]] = defaultdict(list)
        #: The inputs of which an op takes a copy, as their memory is shared.
        self.copied: set[Vertex] = set()
        self.slices = functools.cache(_slices)

    def add(self, vertex: Vertex, is_copied: bool = False) -> Vertex:
        array = vertex.value
        self.by_memory[id(_memory(array))].append(vertex)
        self.by_size[array.size].append(vertex)
        for axis in range(array.ndim) if array.size <= _MOST_SLICED else ():
            self.by_slice_shape[array.shape[:axis] + array.shape[axis + 1 :]].append((vertex, axis))
        if is_copied:
            self.copied.add(vertex)
        return vertex

    def given_to(self, call: Any) -> list[Vertex]:
        """The data that the engine noted as the argument of a function."""
        notes = filter(None, (getattr(op.node, "data", None) for op in members(call)))
        given = [
            Vertex("input", node, _upright(x), "input", node and node.name) for node, x in notes
        ]
        return [(self.source_of(x, False) or [x])[0] for x in given if x.value.shape]

    def labels_of(self, mask: Vertex) -> Vertex:
        """The class labels that a loss has turned into a mask."""
        labels = mask.value.argmax(-1)
        same = (x for x in self.by_size[labels.size][:_MOST_TRIED] if x.value.dtype.kind == "i")
        found = (x for x in same if _has_same_values(labels, x.value))
        return next(found, None) or Vertex("input", None, labels, "input")

    def source_of(self, leaf: Vertex, has_siblings: bool) -> tuple[Vertex, str | None] | None:
        """The input that ``leaf`` shows, and what to call it if it is not the input as it is.

        Without one, the leaf counts as an input itself from now on.
        """
        array = leaf.value
        if has_siblings and (found := self._slice_of(leaf)):
            return found
        views = [x for x in self.by_memory[id(_memory(array))][:_MOST_TRIED] if _is_view(leaf, x)]
        copies = (x for x in self.by_size[array.size][:_MOST_TRIED] if self._is_copy(leaf, x))
        if matches := views or list(copies):
            whole = max(matches, key=lambda x: x.value.shape == array.shape)
            return whole, None if _has_same_values(array, whole.value) else MADE_FROM
        self.add(leaf)
        return None

    def _is_copy(self, leaf: Vertex, known: Vertex) -> bool:
        """Equal values prove nothing unless the engine had a reason to copy them."""
        if leaf.name is None:
            is_cast = leaf.value.dtype != known.value.dtype
            may_be = (is_cast or known in self.copied) and not _is_uniform(leaf.value)
        else:
            may_be = leaf.name == known.name
        return may_be and _has_same_values(leaf.value, known.value)

    def _slice_of(self, leaf: Vertex) -> tuple[Vertex, str] | None:
        array, candidates = leaf.value, self.by_slice_shape.get(leaf.value.shape, [])
        if candidates and leaf.name is None and not _is_uniform(array):
            for whole, axis in candidates[:_MOST_TRIED]:
                slices = self.slices(whole, axis, array.dtype)
                if (i := slices.get(array.tobytes())) is not None and len(slices) > 1:
                    return whole, f"[{':, ' * axis}{i}]"
        return None


def _slices(whole: Vertex, axis: int, dtype: np.dtype) -> dict[bytes, int]:
    with np.errstate(all="ignore"):
        rows = np.moveaxis(whole.value, axis, 0).astype(dtype)
    return {rows[i].tobytes(): i for i in reversed(range(len(rows)))}


def _is_view(leaf: Vertex, known: Vertex) -> bool:
    """Whether ``leaf`` shows all the elements of ``known``, which is on the same memory."""
    array, other = leaf.value, known.value
    if leaf.name not in (None, known.name) or array.size != other.size:
        return False
    return array is other or byte_bounds(array) == byte_bounds(other)


def _upright(array: Any) -> np.ndarray:
    """A layer may have moved the batch axis of its input before a function saw it."""
    array = computed(array)
    if array.ndim != 3 or array.base is None or array.flags.c_contiguous:
        return array
    upright = array.transpose(np.argsort([-stride for stride in array.strides], kind="stable"))
    return upright if upright.flags.c_contiguous else array


def _is_one_hot(mask: np.ndarray) -> bool:
    return mask.ndim > 1 and bool((mask.sum(-1) == 1).all())


def _has_same_values(array: np.ndarray, other: np.ndarray) -> bool:
    if array.size != other.size or array.dtype.kind not in (other.dtype.kind, "f"):
        return False
    with np.errstate(all="ignore"):
        return array.tobytes() == other.astype(array.dtype, copy=False).tobytes()


def _is_uniform(array: np.ndarray) -> bool:
    """Whether all elements are equal, so that an equal array may be so by chance."""
    return not array.size or bool((array == array.flat[0]).all())


def _memory(array: Any) -> Any:
    return array.base if isinstance(array.base, np.ndarray) else array
