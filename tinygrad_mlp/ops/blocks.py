"""Running an op on large arrays a block at a time, in several threads.

A block's temporaries stay in the cache. The blocks depend only on shapes and layouts, so the
results are the same bits with any number of threads.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.support.threads import parallel_map

BLOCK = 1 << 19
"""The most elements in a block. Smaller ones would have threads queue for the interpreter."""

SPLIT_FROM = 300_000
"""The fewest elements whose forward is worth dividing."""

SPLIT_RULES_FROM = 1_000_000
"""The same for rules. Most are cheap, and gain only once their temporaries outgrow the cache."""


@functools.cache
def cores_of(signature: str | None, operands: int) -> list[int]:
    """How many core axes each operand of an op has, and then its result."""
    if signature is None:
        return [0] * (operands + 1)
    return [len(re.findall(r"\w+", core)) for core in re.findall(r"\(.*?\)", signature)]


def count_for(size: int) -> int:
    """How many blocks so many elements make: an even number, which two threads share equally."""
    return 2 * math.ceil(size / (2 * BLOCK))


class Blocks:
    """An op's work, divided along an axis on which its results do not depend on each other."""

    def __init__(self, whole: np.ndarray, core: int, axis: int, count: int) -> None:
        self._whole = whole
        self._length = length = whole.shape[axis]
        self._later = whole.ndim - core - 1 - axis
        edges = [length * i // count for i in range(count + 1)]
        self._spans = list(itertools.starmap(slice, itertools.pairwise(edges)))

    @classmethod
    def of(cls, args: Sequence[Any], cores: Sequence[int], params: dict[str, Any]) -> Blocks | None:
        """The blocks of the first operand, if it has the op's whole shape and can be divided.

        Sums of float16 blocks would lose digits, and complex numbers are only the checker's.
        """
        whole, plain = args[0], all(type(x) is np.ndarray or np.isscalar(x) for x in args)
        if not plain or 0 in whole.strides or any(np.result_type(x).char in "eFD" for x in args):
            return None
        stacks = [np.shape(x)[: np.ndim(x) - n] for x, n in zip(args, cores, strict=False)]
        used = np.ravel(params.get("axis", ())).tolist()
        free = [i for i, n in enumerate(stacks[0]) if n > 1 and i not in used]
        if not free or np.broadcast_shapes(*stacks) != stacks[0]:
            return None
        count = count_for(whole.size)
        axis = max(free, key=lambda i: (min(whole.shape[i], count), abs(whole.strides[i])))
        return cls(whole, cores[0], axis, min(count, whole.shape[axis]))

    def _key(self, x: Any, core: int, span: slice) -> Any:
        """Where one block is in ``x``, or None if all blocks share the whole of ``x``."""
        axis = np.ndim(x) - core - 1 - self._later
        return (slice(None),) * axis + (span,) if axis >= 0 and x.shape[axis] > 1 else None

    def _parts(self, arrays: Sequence[Any], cores: Sequence[int], span: slice) -> list[Any]:
        keys = [self._key(x, core, span) for x, core in zip(arrays, cores, strict=False)]
        return [x if key is None else x[key] for x, key in zip(arrays, keys, strict=True)]

    def _store(self, found: dict[int, Any], i: int, part: Any, core: int, span: slice) -> None:
        """Put one block's part in ``found[i]``, which the first thread to get here makes."""
        if i not in found:
            shape = list(part.shape)
            shape[part.ndim - core - 1 - self._later] = self._length
            found.setdefault(i, np.empty_like(self._whole, part.dtype, shape=shape))
        found[i][self._key(found[i], core, span)] = part

    def result(self, forward: Any, args: Sequence[Any], cores: Sequence[int]) -> np.ndarray:
        """``forward(*args)``. The last of ``cores`` is that of the result."""
        if isinstance(forward, np.ufunc) and len(args) == 1 and args[0].dtype.kind == "f":
            out = np.empty_like(args[0])  # which it fills with no copy
            parallel_map(lambda span: forward(*self._parts([*args, out], cores, span)), self._spans)
            return out
        found: dict[int, np.ndarray] = {}

        def block(span: slice) -> None:
            self._store(found, 0, forward(*self._parts(args, cores, span)), cores[-1], span)

        parallel_map(block, self._spans)
        return found[0]

    def gradients(
        self,
        rules: Callable[..., Iterable[tuple[int, Any]]],
        g: np.ndarray,
        out: np.ndarray,
        args: Sequence[Any],
        cores: Sequence[int],
    ) -> list[tuple[int, Any]]:
        """``rules(g, out, args)``: operands' positions, and gradients in those operands' shapes."""
        found: dict[int, Any] = {}

        def block(span: slice) -> list[tuple[int, Any]]:
            shared, results = [], self._parts([g, out], [cores[-1]] * 2, span)
            for i, part in rules(*results, self._parts(args, cores, span)):
                if self._key(args[i], cores[i], span) is None:
                    shared.append((i, part))
                else:
                    self._store(found, i, part, cores[i], span)
            return shared

        for parts in zip(*parallel_map(block, self._spans), strict=True):
            terms = [part for _, part in parts]
            found[parts[0][0]] = np.add.reduce(terms, dtype=np.float64).astype(terms[0].dtype)
        return sorted(found.items())


def in_blocks(forward: Callable[..., Any], signature: str | None) -> Callable[..., Any]:
    """``forward``, by blocks if its first operand is large."""

    @functools.wraps(forward)
    def divided(x: Any, /, *others: Any, **params: Any) -> Any:
        if type(x) is np.ndarray and x.size >= SPLIT_FROM:
            args, cores = (x, *others), cores_of(signature, 1 + len(others))
            if blocks := Blocks.of(args, cores, params):
                bound = functools.partial(forward, **params) if params else forward
                return blocks.result(bound, args, cores)
        return forward(x, *others, **params) if others or params else forward(x)

    return divided
