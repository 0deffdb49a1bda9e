"""Telling which input each of the gradients that a user's code returns belongs to."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.check.by_hand.names import likeness
from tinygrad_mlp.check.by_hand.objects import Leaf
from tinygrad_mlp.support import tree

Reading = dict[int, tree.Path]
"""For each input that has a gradient, by its number: the path to that within the result."""


def fits(found: tuple[int, ...], expected: tuple[int, ...]) -> bool:
    """Whether two shapes are the same but for axes of length one."""
    return [n for n in found if n != 1] == [n for n in expected if n != 1]


def part_at(result: Any, path: tree.Path) -> Any:
    """The part of a nested result that ``path`` leads to."""
    for key in path:
        result = result[key]
    return result


def match(result: Any, args: tuple[Any, ...], inputs: Sequence[Leaf], outer: Any = ()) -> Reading:
    """The likeliest reading of ``result``, which is empty if there is none.

    ``inputs`` are the leaves of ``args``, and then those of any objects. ``outer`` is the shape
    of the output, which whole Jacobians start with.
    """

    def misfits(reading: Reading) -> int:
        shapes = [
            (_shape(part_at(result, p)), np.shape(inputs[i].value)) for i, p in reading.items()
        ]
        return sum(not (fits(got, own) or got == outer + own) for got, own in shapes)

    parts = [(p, x) for p, x in tree.walk(result) if not isinstance(x, (*tree.CONTAINERS, str))]
    parts = [(path, x) for path, x in parts if x is not None]
    named = by_name([p for p, _ in parts if any(isinstance(k, str) for k in p)], inputs)
    positional = list(_by_position(result, args))
    # The gradients of a layer may come in two parts: dx, and a dict for the weights.
    if isinstance(result, tuple) and named and not isinstance(result[0], tree.CONTAINERS):
        named = {0: (0,)} | named
    readings = [*positional, named, _in_order(parts, inputs)]
    floats = [{i: p for i, p in each.items() if is_float(inputs[i].value)} for each in readings]
    best = min(filter(None, floats), key=misfits, default={})
    # Dropping a gradient of the wrong shape is no way to make the others fit.
    return floats[0] if positional and len(floats[0]) > len(best) else best


def is_float(x: Any) -> bool:
    """Whether ``x`` is an array of floats."""
    return isinstance(x, np.ndarray) and x.dtype.kind == "f"


def _shape(x: Any) -> tuple[int, ...]:
    try:
        return tuple(np.shape(x))
    except ValueError:  # a list of arrays of several shapes
        return (-1,)


def by_name(paths: Iterable[tree.Path], inputs: Sequence[Leaf], stored: bool = False) -> Reading:
    """Pair gradients with the inputs that they are named after. Other keys are passed over.

    Those that are ``stored`` in objects, among the weights, must be named as gradients.
    """
    reading: Reading = {}
    for path in paths:
        # The first key may only say which object, or which part of a tuple, this is.
        variants = [path, path[1:]] if stored or isinstance(path[0], int) else [path]
        scores = [
            max(likeness(each, x.path, stored) for each in variants) if is_float(x.value) else 0
            for x in inputs
        ]
        if any(scores) and scores.count(max(scores)) == 1:
            reading.setdefault(scores.index(max(scores)), path)
    return reading


def _by_position(result: Any, args: tuple[Any, ...]) -> Iterator[Reading]:
    """The readings in which the result is nested as the arguments are, or as the first is."""
    starts: list[list[tree.Path]] = [[()]] if args else []
    if isinstance(result, list | tuple) and len(result) <= len(args):
        starts.insert(len(args) == 1, [(i,) for i in range(len(result))])
    for paths in starts:
        with contextlib.suppress(KeyError, TypeError, ValueError):
            pairs = zip(args, paths, strict=False)
            found = [p for arg, path in pairs for p in _aligned(arg, part_at(result, path), path)]
            yield {i: path for i, path in enumerate(found) if path is not None}


def _aligned(arg: Any, gradient: Any, path: tree.Path) -> list[tree.Path | None]:
    """The path to the gradient of each leaf of ``arg``. A dict of gradients may leave keys out."""
    if gradient is None:
        return [None] * len(tree.leaves(arg))
    if not isinstance(arg, tree.CONTAINERS):
        if isinstance(gradient, dict) or _shape(gradient) == (-1,):
            raise TypeError
        return [path]
    parts = dict(tree.items(arg))
    if isinstance(arg, dict) != isinstance(gradient, dict):
        raise TypeError
    given = gradient if isinstance(arg, dict) else dict(zip(parts, gradient, strict=True))
    if not given.keys() <= parts.keys():
        raise KeyError
    return [p for key, part in parts.items() for p in _aligned(part, given.get(key), (*path, key))]


def _in_order(parts: list[tuple[tree.Path, Any]], inputs: Sequence[Leaf]) -> Reading:
    """Gradients in the inputs' order that skip the data, if their shapes leave no doubt."""

    def pair(step: int) -> Reading:
        remaining = iter([(i, x.value) for i, x in enumerate(inputs) if is_float(x.value)][::step])
        return {
            next((i for i, x in remaining if fits(_shape(g), x.shape)), -1): path
            for path, g in parts[::step]
        }

    first, is_keyed = pair(1), any(isinstance(key, str) for path, _ in parts for key in path)
    return first if first == pair(-1) and -1 not in first and not is_keyed else {}
