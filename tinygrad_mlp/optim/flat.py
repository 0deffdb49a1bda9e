"""Running an elementwise rule over many parameters at once, in eager mode.

On a small network a step costs what its NumPy calls cost, so all parameters share each call. On
a large one it costs what memory traffic costs, so the rule runs on blocks, in several threads.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.core.record import apply
from tinygrad_mlp.core.storage import Storage, aligned_empty, follower, leave_if_alone, store
from tinygrad_mlp.core.tensor import Tensor, wrap
from tinygrad_mlp.ops import blocks
from tinygrad_mlp.optim.replayed import ReplayedRule, is_our_rule
from tinygrad_mlp.support.threads import parallel_map

_LINE = 16  # elements, which fill whole lines of the cache
_SMALL = 1 << 12  # below this many elements, aligning an array costs more than it saves

FLUSH_EVERY = 64
"""Steps between sweeps for subnormal numbers."""

States = Mapping[Tensor, dict[str, Any]]


_VALUES, _GRADIENT = operator.attrgetter("_array"), operator.attrgetter("_node.grad._array")


def working_dtype(param: Tensor) -> np.dtype:
    """The dtype of a rule's arithmetic and state. In float16, ``eps`` and small squares are 0."""
    return np.promote_types(param.dtype, np.float32)


class _Block(NamedTuple):
    """A cache-sized slice of a bucket's flat arrays."""

    span: slice
    #: The parameters that lie in it, by number, and which of their elements do; none for all.
    parts: list[tuple[int, slice]]
    state: dict[str, Any]


class _Part(Storage):
    """The memory of one tensor of state, within a flat array. The bucket has one loan of it."""

    __slots__ = ()


class Bucket:
    """Parameters of one dtype and step count, whose state is kept in shared flat arrays."""

    def __init__(self, params: list[Tensor], states: States, keys: list[str]) -> None:
        self.params = params
        self.stored, self.dtype = params[0].dtype, working_dtype(params[0])
        edges = list(itertools.accumulate((p._array.size for p in params), initial=0))
        self.size = edges[-1]
        self.places = [
            (p, slice(*span), p.shape)
            for p, span in zip(params, itertools.pairwise(edges), strict=True)
        ]
        self.buffers = {
            key: aligned_empty((self.size,), self.dtype) for key in keys if key != "step"
        }
        for key, buffer in self.buffers.items():
            for p, place, shape in self.places:
                _move(states[p][key], buffer[place].reshape(shape))
        #: The parameters' values end to end, and the views of them that the last step gave out.
        self.values: Any = None
        self.views: list[Any] = [None]
        self.untouched = False
        self._rule = ReplayedRule(params, keys)
        self.counted = "step" in keys
        #: Each parameter's count. They are equal for as long as the bucket ``fits``.
        self.counts = np.zeros(len(params))
        for i, p in enumerate(params if self.counted else ()):
            _move(states[p]["step"], self.counts[i, ...])
        #: All the state, as the rule sees it: the counts, then each parameter's arrays.
        self.state = [self.counts] * self.counted + [
            buffer[place].reshape(shape)
            for _, place, shape in self.places
            for buffer in self.buffers.values()
        ]
        count = blocks.count_for(self.size) if self.size >= blocks.SPLIT_FROM else 1
        cuts = sorted({self.size, *[self.size * i // count // _LINE * _LINE for i in range(count)]})
        self.blocks = list(itertools.starmap(self._block, itertools.pairwise(cuts)))

    def _block(self, start: int, stop: int) -> _Block:
        parts = [
            (i, slice(max(start - place.start, 0), stop - place.start))
            for i, (_, place, _) in enumerate(self.places)
            if place.start < stop and place.stop > start and stop - start < self.size
        ]
        state = {key: buffer[start:stop] for key, buffer in self.buffers.items()}
        return _Block(slice(start, stop), parts, state)

    def fits(self) -> bool:
        """Whether the parameters still have one count, their shapes and dtype, and own memory."""
        if self.counted and len({*self.counts.tolist()}) > 1:
            return False
        self.untouched = all(map(operator.is_, map(_VALUES, self.params), self.views))
        return self.untouched or (
            all((p.shape, p.dtype) == (shape, self.stored) for p, _, shape in self.places)
            and not share_memory(self.params)
        )

    def replayed(self, replayer: Any, optimizer: Any, settings: dict[str, Any]) -> bool:
        """Offer the step to replay, and return whether that has done it."""
        if replayer.stretch is None:
            replayer.finish()
            return False
        arrays = [*map(_VALUES, self.params), *map(_GRADIENT, self.params)]
        new = self._rule.offer(replayer, optimizer, settings, arrays, self.state)
        if new is not None:
            self.values = None
            self._hand_out(new)
        return new is not None

    def step(self, optimizer: Any, settings: dict[str, Any]) -> None:
        """Apply the optimiser's rule, and give the parameters their new values."""
        self.counts.fill(count := self.counts.item(0) + 1)
        if self.values is None or not self.untouched:
            self.values = np.concatenate(list(map(_VALUES, self.params)), axis=None)
        grads = list(map(_GRADIENT, self.params))
        empty = np.empty if self.size < _SMALL else aligned_empty
        new = empty((self.size,), self.dtype)  # the last graph still holds the old values

        def update(block: _Block) -> None:
            span, parts, state = block
            param = new[span]
            grad = empty(param.shape, self.dtype)
            param[...] = self.values[span]
            np.concatenate([grads[i].ravel()[part] for i, part in parts] or grads, None, grad)
            given = {**state, "step": count} if self.counted else state
            if optimizer._run_rule(param, grad, given, settings):
                raise ValueError("An elementwise rule must name all its state in initial_state().")
            if count % FLUSH_EVERY == 0:
                flush_subnormals(state.values())

        if len(self.blocks) > 1 and is_our_rule(optimizer):  # a user's may not be thread-safe
            parallel_map(update, self.blocks)
        else:
            for block in self.blocks:
                update(block)
        flat = self.values = new.astype(self.stored, copy=False)
        self._hand_out(
            [flat[at] if len(to) == 1 else flat[at].reshape(to) for _, at, to in self.places]
        )

    def _hand_out(self, arrays: list[np.ndarray]) -> None:
        self.views, untouched = arrays, self.untouched
        for p, array in zip(self.params, arrays):  # noqa: B905  (a keyword costs time)
            if untouched and p._alias is None:  # what ``store`` would find out
                p._array = array
            else:
                store(p, array)


def share_memory(params: list[Tensor]) -> bool:
    """Whether two are tied, as by ``a.data = b.data``. Each must then see the other's update."""
    shared = {p: alias.storage for p in params if (alias := p._alias)}
    if len({*shared.values()}) == len(shared):
        return False
    spans = sorted(np.lib.array_utils.byte_bounds(np.asarray(p._array)) for p in shared)
    return any(start < stop for (_, stop), (start, _) in itertools.pairwise(spans))


def can_move(tensors: list[Tensor]) -> bool:
    """Whether no two tensors of state are tied, and none is part of another or of an array."""
    for x in tensors:
        leave_if_alone(x)
    return len({x._alias.storage if x._alias else x for x in tensors}) == len(tensors) and all(
        alias.path is None and alias.storage.loans == (type(alias.storage) is _Part)
        for x in tensors
        if (alias := x._alias)
    )


def _move(state: Tensor, memory: np.ndarray) -> None:
    """Put a tensor of state in ``memory``. The user's views of it go along."""
    alias, memory[...] = state._alias, state._array
    members = alias.storage.tensors() if alias else [(state, None)]
    _Part(memory, loans=1).join(whole := wrap(memory))
    follow = follower(whole, apply)
    for view, place in members:
        view.data = follow(place and place.path)


def flush_subnormals(arrays: Iterable[Any]) -> None:
    """A dead neuron's averages decay into subnormal numbers, which are slow, and stay there."""
    for array in arrays:
        array *= np.abs(array) >= np.finfo(array.dtype).tiny


class FlatBuffers:
    """The buckets of each parameter group, which are rebuilt when the group changes."""

    def __init__(self) -> None:
        self._groups: dict[int, tuple[list[Any], list[Bucket]]] = {}
        # For the advice on a loop's first steps. Here, a change to them recompiles nothing.
        self._checked_steps, self._was_zeroed = 0, False

    def __traced_as__(self) -> None:
        """Compiled steps do not use these, so they have nothing here to guard."""

    def is_current(self, group: int, params: list[Tensor], states: States, keys: Any) -> bool:
        """Whether the buckets still hold exactly these parameters and their state."""
        try:
            watched, buckets = self._groups[group]
            now = _watched(params, states, keys)
        except (KeyError, AttributeError):
            return False
        same = len(now) == len(watched) and all(map(operator.is_, now, watched))
        return same and all(map(Bucket.fits, buckets))

    def build(self, group: int, params: list[Tensor], states: States, keys: Any) -> None:
        """Sort the parameters into buckets."""
        alike: dict[Any, list[Tensor]] = {}
        for p in params:
            count = states[p]["step"].item() if "step" in keys else None
            alike.setdefault((p.dtype, count), []).append(p)
        buckets = [Bucket(members, states, list(keys)) for members in alike.values()]
        self._groups[group] = _watched(params, states, keys), buckets

    def buckets(self, group: int) -> list[Bucket]:
        """Those of one group."""
        return self._groups[group][1]


def _watched(params: list[Tensor], states: States, keys: Any) -> list[Any]:
    """The parameters, and the arrays of their state."""
    watched, entries = params.copy(), [*map(states.__getitem__, params)] if keys else ()
    for key in keys:
        watched += map(_VALUES, map(operator.itemgetter(key), entries))
    return watched
