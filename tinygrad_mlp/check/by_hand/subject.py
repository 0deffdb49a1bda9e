"""A function and its hand-written gradient, as a subject of the checker."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from tinygrad_mlp.check.by_hand.conventions import Convention
from tinygrad_mlp.check.by_hand.matching import by_name, fits, is_float, match, part_at
from tinygrad_mlp.check.by_hand.objects import Leaf
from tinygrad_mlp.check.by_hand.program import Program, Run
from tinygrad_mlp.check.numeric.arguments import to_numpy
from tinygrad_mlp.check.numeric.flat_function import (
    EPS,
    MisshapenGradient,
    Point,
    Subject,
    flatten,
    norm,
    rounding,
    scales,
    weights,
)
from tinygrad_mlp.check.numeric.sandbox import precision
from tinygrad_mlp.support import tree
from tinygrad_mlp.support.signatures import name_of

_SINGLE = precision(np.dtype(np.float32))


class HandWritten(Subject):
    """NumPy code that computes its own gradients. Its variables are the inputs that get one.

    Without an upstream gradient, a result with several elements is summed, unless the code gives
    whole Jacobians.
    """

    def __init__(self, convention: Convention, args: tuple[Any, ...]) -> None:
        self.program = program = Program(convention, args)
        self.name = name_of(convention.rule)
        self.backward = f"the hand-written gradient, {self.name}"
        inputs = program.inputs
        stores = by_name([x.path for x in inputs[program.passed :]], inputs, stored=True).values()
        program.totals = [i for i, x in enumerate(inputs) if x.path in stores]
        self.eps, self.jitter = EPS, np.zeros((0, 1))
        if not any(is_float(x.value) for x in inputs):
            super().__init__([])
            return
        candidates, found = self._find_gradients()
        self.chosen = sorted(self.returned | self.stored)
        super().__init__((inputs[i].label, inputs[i].value) for i in self.chosen)
        jacobians = [self.shape + variable.shape for variable in self.variables]
        self.gives_jacobians = bool(self.shape) and found == jacobians
        self.gives_jacobians &= not convention.takes_upstream
        if convention.is_hessian and self.shape and not convention.takes_upstream:
            self.gives_jacobians = True  # never the gradient of the sum
        self.weighable = self.gives_jacobians or convention.takes_upstream
        idle = self._without_effect(candidates)
        program.owned |= idle
        left_out = [i for i in candidates if i < program.passed or i not in idle]
        self.unchecked = [inputs[i].label for i in left_out if i not in self.chosen]
        self._measure_rounding()

    def _find_gradients(self) -> tuple[list[int], list[tuple[int, ...]]]:
        """Run both passes, to see which inputs get a gradient, and where it is returned or stored.

        Return the inputs that might have had one, and the shapes of those that were given.
        """
        program = self.program
        with program.run({}, wary=True) as run:
            self.shape = tuple(np.shape(run.outputs[0]))
            after = {x.path: x.value for x in program.attributes()}

            def is_weight(i: int, x: Leaf) -> bool:  # a forward pass writes to its caches
                is_kept = after.get(x.path) is x.value and program.surroundings.is_intact(x.value)
                return is_float(x.value) and (i < program.passed or is_kept)

            inputs = [
                x if is_weight(i, x) else x._replace(value=None)
                for i, x in enumerate(program.inputs)
            ]
            result = run.backward()
            self.returned = match(
                tree.map_leaves(to_numpy, result), program.args, inputs, self.shape
            )
            held = {x.path: x.value for x in program.attributes()}
            stored = by_name(held, inputs, stored=True)
            is_written = any(np.any(held[path]) for path in stored.values()) or not self.returned
            self.stored = {i: p for i, p in stored.items() if is_written and i not in self.returned}
            if not (self.returned or self.stored):
                raise TypeError(
                    f"{self.name} must return one gradient for each argument, nested as the "
                    "argument is or in a dict by name, or None for one that is not to be checked. "
                    f"It returned {result!r:.60}."
                )
            self.chosen = sorted(self.returned | self.stored)
            shapes = [np.shape(_array(g)) for g in self.gradients(result)]
        return [i for i, x in enumerate(inputs) if x.value is not None], shapes

    def _without_effect(self, candidates: list[int]) -> set[int]:
        """Those of the inputs that the code can reach by itself, and that change nothing.

        ``lambda _: model.loss()`` ignores its argument, and reads the same array from the model.
        """
        program, rng = self.program, np.random.default_rng(0)
        idle = [i for i in candidates if program.surroundings.holds(program.inputs[i].value)]
        idle = [i for i in idle if i < program.passed or i not in self.chosen]

        def moved(i: int) -> np.ndarray:
            x = program.inputs[i].value
            return x + 1e-2 * (scales(x.ravel()) * weights(rng, x.size)).reshape(x.shape)

        def outputs(values: Mapping[int, Any]) -> np.ndarray:
            # Some data has to be just what it is.
            with contextlib.suppress(Exception), program.run(values) as run:
                return flatten(map(_array, run.outputs))
            return np.full(1, np.nan)

        for values in ({}, {i: moved(i) for i in self.chosen}):  # zero weights hide much
            base = outputs(values) if idle else np.zeros(0)
            idle = [i for i in idle if np.array_equal(base, outputs(values | {i: moved(i)}))]
        return set(idle)

    def _measure_rounding(self) -> None:
        """Find how noisy the values are, since code may work in float32 and not show it.

        Over such short steps, third differences hold nothing but rounding.
        """
        step = 1e-6 * scales(self.x) * weights(np.random.default_rng(1), self.x.size)
        points = [self.try_at(self.x + i * step) for i in range(8)]
        found = [point.y for point in points[1:] if point]
        if points[0] and [y.shape for y in found] == [points[0].y.shape] * 7:
            ys = np.nan_to_num(found, posinf=0, neginf=0)
            jitter = np.diff(ys, 3, axis=0) / 20**0.5
            size = norm(ys[0]) + 1e6 * norm(ys[1] - ys[0])
            if _is_single(ys) or min(map(norm, jitter[::3])) > 1e-10 * size:
                self.eps, self.jitter = _SINGLE, jitter

    def values(self, x: np.ndarray) -> dict[int, np.ndarray]:
        """The value of each variable at ``x``, by its number among the program's inputs."""
        x = x if x.dtype.kind == "c" else x.astype(self.dtype, copy=False)
        return {i: v.of(x) for i, v in zip(self.chosen, self.variables, strict=True)}

    def gradients(self, result: Any) -> list[Any]:
        """Each variable's gradient, once the backward pass has given ``result``."""
        held = {x.path: x.value for x in self.program.attributes()} if self.stored else {}
        return [
            part_at(result, self.returned[i]) if i in self.returned else held[self.stored[i]]
            for i in self.chosen
        ]

    def arrays(self, results: list[Any]) -> list[np.ndarray]:
        """Copies of some outputs or gradients, which outlast the run."""
        return list(map(_array, results))

    def outputs(self, x: np.ndarray) -> list[np.ndarray]:
        """What the function returns."""
        with self.program.run(self.values(x)) as run:
            return list(map(_array, run.outputs))

    def at(self, x: np.ndarray) -> Point:
        """Call the function."""
        outputs = self.outputs(x)
        y, eps = flatten(outputs), max(self.eps, *(precision(y.dtype) for y in outputs))
        return Point(x, y if self.weighable else y.sum(keepdims=True), eps, size=norm(y))

    def claimed(self, run: Run, u: np.ndarray) -> list[np.ndarray]:
        """Each variable's gradient, from the backward pass of ``run``."""
        return [self.weighed(_array(g), u) for g in self.gradients(run.backward(u, self.dtype))]

    def weighed(self, gradient: np.ndarray, u: np.ndarray) -> np.ndarray:
        """The gradient of ``u @ y``, from what the code gives."""
        if self.gives_jacobians and gradient.shape[: len(self.shape)] == self.shape:
            return np.tensordot(u.reshape(self.shape), gradient, len(self.shape))
        return gradient if self.weighable or u[0] == 1 else u[0] * gradient

    def pullback(self, point: Point, u: np.ndarray) -> tuple[np.ndarray, float]:
        """Call the hand-written gradient."""
        with self.program.run(self.values(point.x)) as run:
            parts = self.claimed(run, u)
        for variable, part in zip(self.variables, parts, strict=True):
            if not fits(part.shape, variable.shape):
                raise MisshapenGradient(variable, part.shape)
            point.eps = max(point.eps, _SINGLE * _is_single(part), precision(part.dtype))
        gradient = flatten(parts)
        terms = (point.y, u) if self.weighable else (point.size, u)
        measured = 2 * abs(self.jitter @ u).max() if self.jitter.shape == (4, u.size) else 0.0
        return gradient, max(measured, rounding(point, [(point.x, gradient), terms]))

    def small_constants(self) -> list[str]:
        """Where the code has numbers that look like an epsilon or a tolerance."""
        return [
            f"the {number:g} in {function.__name__}"
            for function in self.program.surroundings.functions
            for number in (*function.__code__.co_consts, *(function.__defaults__ or ()))
            if isinstance(number, float) and 1e-14 < number < 1e-4
        ]

    def hidden_by_sum(self) -> str | None:
        """A variable that moves the outputs but not their sum, so that zeros would pass for it."""
        if self.weighable or not self.shape:
            return None
        here, rng = flatten(self.outputs(self.x)), np.random.default_rng(2)
        for variable in self.variables:
            x, part = self.x.copy(), self.x[variable.span]
            x[variable.span] += 0.1 * scales(part) * weights(rng, part.size)
            with contextlib.suppress(ValueError, ArithmeticError):
                change = flatten(self.outputs(x)) - here
                if abs(change.sum()) < max(1e-8, 1e3 * self.at(x).eps) * norm(change):
                    return variable.name
        return None


def _array(x: Any) -> np.ndarray:
    """A copy, which outlasts the run."""
    if isinstance(x, tree.CONTAINERS):
        return np.array(tree.map_leaves(to_numpy, x))
    return np.array(x.toarray() if hasattr(x, "toarray") else to_numpy(x))  # a sparse Jacobian


def _is_single(array: np.ndarray) -> bool:
    """Whether some floats, of any dtype, fill all the digits of float32 and no more."""
    if array.dtype.kind != "f":
        return False
    digits = np.frexp(array[np.isfinite(array)].astype(np.float64))[0] * 2.0**24
    return not (digits % 1).any() and bool((digits % 16).any())
