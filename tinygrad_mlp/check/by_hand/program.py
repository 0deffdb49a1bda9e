"""Running hand-written code on other values, without leaving a trace in the user's objects."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tinygrad_mlp.check.by_hand.conventions import Call, Convention
from tinygrad_mlp.check.by_hand.objects import Leaf, Surroundings, attributes, is_object
from tinygrad_mlp.check.numeric.arguments import argument_names, is_torch, to_numpy, with_arrays
from tinygrad_mlp.check.numeric.flat_function import split
from tinygrad_mlp.support import tree


class Program:
    """The user's functions, and their inputs: the leaves of the arguments, then objects' arrays."""

    def __init__(self, convention: Convention, args: tuple[Any, ...]) -> None:
        self.convention = convention
        self.for_torch = any(map(is_torch, tree.leaves(args)))
        self.args = with_arrays(tree.map_leaves(to_numpy, args))
        self.inputs = [
            Leaf((name, *path), name + "".join(f"[{key!r}]" for key in path), x)
            for name, arg in zip(argument_names(convention.fn, args), self.args, strict=True)
            for path, x in tree.walk(arg)
            if not isinstance(x, tree.CONTAINERS)
        ]
        #: How many of the inputs are among the arguments.
        self.passed = len(self.inputs)
        functions = convention.fn, convention.rule
        holders = [(x.label, x.value) for x in self.inputs]
        holders += [("self", getattr(f, "__self__", f)) for f in functions]
        self.owners = [*{id(x): (name, x) for name, x in holders[::-1] if is_object(x)}.values()][
            ::-1
        ]
        seen = {id(x.value) for x in self.inputs}
        for leaf in self.attributes():
            if isinstance(leaf.value, np.ndarray) and id(leaf.value) not in seen:
                seen.add(id(leaf.value))
                self.inputs.append(leaf)
        self.surroundings = Surroundings(functions, [x for _, x in self.owners])
        #: The inputs that the code reads from where they are kept, whatever it is passed.
        self.owned = set(range(self.passed, len(self.inputs)))
        #: The inputs in which the backward pass may add up gradients, and which so start at zero.
        self.totals: list[int] = []

    def attributes(self) -> list[Leaf]:
        """The arrays and floats that the objects hold now."""
        return [leaf for name, owner in self.owners for leaf in attributes(owner, name)]

    @contextlib.contextmanager
    def run(
        self, values: Mapping[int, Any], call: Call = operator.call, wary: bool = False
    ) -> Iterator[Run]:
        """Give some inputs other values, by number. Whatever the code changes is undone afterwards.

        A ``wary`` run allows for writes to arrays that earlier runs have left alone.
        """
        values = {i: np.zeros_like(self.inputs[i].value) for i in self.totals} | dict(values)
        owned = {id(self.inputs[i].value): _copy(values[i]) for i in self.owned & values.keys()}
        leaves = [values.get(i, x.value) for i, x in enumerate(self.inputs[: self.passed])]
        with self.surroundings.replaced(owned, wary):
            yield Run(self, call, lambda: self.converted(tree.rebuild(self.args, leaves)))

    def converted(self, arrays: Any) -> Any:
        """Copies, as hand-written code often works in place. Code for PyTorch gets its tensors."""
        copies = tree.map_leaves(_copy, arrays)
        if not self.for_torch:
            return copies
        import torch

        return tree.map_leaves(lambda x: torch.tensor(x) if type(x) is np.ndarray else x, copies)


class Run:
    """One forward pass, and the backward pass that may follow it."""

    def __init__(self, program: Program, call: Call, arguments: Callable[[], Any]) -> None:
        self.program, self.call, self.arguments = program, call, arguments
        self.outputs, self.kept = program.convention.forward(call, arguments())

    def backward(self, upstream: np.ndarray | None = None, dtype: Any = np.float64) -> Any:
        """What the backward pass returns, for one flat gradient of all the outputs."""
        convention, seeds = self.program.convention, []
        if convention.takes_upstream:
            shapes = [tuple(np.shape(y)) for y in self.outputs]
            flat = np.ones(sum(map(math.prod, shapes))) if upstream is None else upstream
            seeds = self.program.converted(split(flat.astype(dtype), shapes))
        return convention.backward(self.call, self.arguments(), self.kept, seeds)


def _copy(x: Any) -> Any:
    return x.copy("K") if issubclass(type(x), np.ndarray) else x
