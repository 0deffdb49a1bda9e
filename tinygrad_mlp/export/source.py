"""``to_numpy_source``: a function's forward and backward passes, written out as plain NumPy."""

from __future__ import annotations

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, cast

import numpy as np

from tinygrad_mlp.core.backward import reverse_order
from tinygrad_mlp.core.modes import enable_grad
from tinygrad_mlp.core.node import Node
from tinygrad_mlp.core.tensor import Tensor, constant
from tinygrad_mlp.export.expressions import expression_for
from tinygrad_mlp.export.standalone import ExportError, Namespace
from tinygrad_mlp.functions.construction import tensor
from tinygrad_mlp.nn.preserving import preserved
from tinygrad_mlp.ops.op import Op
from tinygrad_mlp.support.signatures import positional_parameters
from tinygrad_mlp.support.tree import labelled_leaves, leaves, map_leaves, rebuild
from tinygrad_mlp.support.variables import stored_names
from tinygrad_mlp.trace.steps import Event, Step, Value, needed
from tinygrad_mlp.trace.tracer import Replayable, Trace
from tinygrad_mlp.transforms.custom import Attached

_LONGEST_INLINE = 56  # characters; a longer expression gets a line of its own
_IDLE = ("reshape", "broadcast_to", "detach", "clone", "graft")  # when the shape stays the same
_MAKE_ZEROS = ("masked", "where", "scatter", "setitem")


def to_numpy_source(fn: Callable[..., Any], *inputs: Any) -> str:
    """The source of a module that needs only NumPy, and computes ``fn`` and its gradients.

    It defines one public function, named after ``fn`` and with the same arguments, for inputs of
    the same shapes. That returns ``(value, gradients)``, with one gradient for each argument:
    for those that require grad or, if none does, for all floating-point ones. The others get None.
    An argument may be a list or dict of arrays. If the value is not a scalar, a further argument
    ``grad_output`` weighs its elements.

    Raises:
        ExportError: If ``fn`` branches on a tensor's values, or uses an op that cannot be written.
    """
    given = leaves(inputs)
    chosen = any(isinstance(x, Tensor) and x.requires_grad for x in given)
    copies = [_own_leaf(x, chosen) for x in given]
    variables = [x for x in copies if isinstance(x, Tensor) and x.requires_grad]
    if not variables:
        raise ExportError("There is nothing to differentiate: give a floating-point input.")

    trace = Trace(policy := _Export())
    with preserved(fn, inputs), trace, enable_grad():
        starts = [trace.value_of(x) if isinstance(x, Tensor) else x for x in copies]
        policy.private.update(x for x in starts if isinstance(x, Value))
        output = fn(*rebuild(inputs, copies))
        if not isinstance(output, Tensor) or output.dtype.kind != "f":
            raise ExportError(f"The function must return one float Tensor, not {type(output)}.")
        result, forward = trace.value_of(output), len(trace.steps)
        seed = constant(np.ones(output.shape, output.dtype)).clone()
        nodes = reverse_order([output._node]) if output._node and output.requires_grad else []
        if nodes:
            output.backward(seed, retain_graph=True, inputs=variables)
        gradients = [_gradient(trace, x) for x in copies]
        writer = _Writer(trace, forward, result, trace.value_of(seed), nodes)
    if trace.escapes:
        reason, site = trace.escapes[0].reason, trace.escapes[0].site
        raise ExportError(
            f"Cannot export this function: at {site}, {reason}, so the source would be right for "
            "these inputs alone. Keep to tensor ops, such as tg.where in place of an if."
        )
    return writer.module(fn, rebuild(inputs, starts), rebuild(inputs, gradients))


def _own_leaf(x: Any, chosen: bool) -> Any:
    """A copy to differentiate, so that the caller's ``.grad`` stays as it is."""
    if x is None or isinstance(x, int | str):
        return x
    leaf = tensor(x, name=x.name if isinstance(x, Tensor) else None)
    wanted = isinstance(x, Tensor) and x.requires_grad if chosen else leaf.dtype.kind == "f"
    return leaf.requires_grad_(wanted)


def _gradient(trace: Trace, x: Any) -> Value | None:
    if not (isinstance(x, Tensor) and x.requires_grad):
        return None
    return trace.value_of(constant(np.zeros(x.shape, x.dtype)) if x.grad is None else x.grad)


class _Export(Replayable):
    """Notes where a zero gradient had to beat an infinite factor."""

    def __init__(self) -> None:
        self.rescued: set[int] = set()  # the ids of the steps' params
        self.private: set[Value] = set()

    def observe(self, event: Event) -> None:
        if type(event) is Step:
            self.private.add(event.out)

    def evaluate(self, op: Op, operands: Any, args: list[Any], params: dict[str, Any]) -> Any:
        if op.name == "keep_zeros" and not np.isfinite(args[0]).all():
            self.rescued.add(id(params))
        return super().evaluate(op, operands, args, params)


class _Writer:
    """Turns a trace into lines of Python."""

    def __init__(
        self, trace: Trace, forward: int, result: Value, seed: Value, nodes: list[Node]
    ) -> None:
        self.trace, self.namespace = trace, Namespace()
        self.forward = {step.out for step in trace.steps[:forward]}
        self.same = _no_ops(trace, forward, seed)
        self.result, self.seed = self.find(result), seed
        self.wishes = _variable_names(trace.steps[:forward])
        for value in [*trace.inputs, *(step.out for step in trace.steps[:forward])]:
            if wish := value.name or self.wishes.get(value):
                self.wishes[self.find(value)] = wish
        self.wishes.setdefault(self.result, "out")
        #: The forward value of which a value is the gradient.
        self.of: dict[Value, Value] = {}
        for node in nodes:
            primal, gradient = trace.known(node.value), trace.known(node.gradient)
            if node.op and primal and gradient:
                self.of.setdefault(self.find(gradient), self.find(primal))
        self.texts: dict[Value, str] = {}
        self.lines: list[str] = []
        self.numbers: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))

    def find(self, value: Value) -> Value:
        return self.same.get(value, value)

    def module(self, fn: Any, starts: tuple[Any, ...], gradients: tuple[Any, ...]) -> str:
        label = getattr(fn, "__name__", type(fn).__name__.lower())
        name = self.namespace.fresh("f" if label == "<lambda>" else label)
        parameters = list(map(self.namespace.fresh, _parameter_names(fn, starts)))
        described = [
            line for pair in zip(parameters, starts, strict=True) for line in self.take(*pair)
        ]
        gradients = map_leaves(lambda value: value and self.find(value), gradients)
        for start, gradient in zip(leaves(starts), leaves(gradients), strict=True):
            if gradient is not None:
                self.of[gradient] = start
        results = [self.result, *filter(None, leaves(gradients))]
        steps = [
            replace(step, args=list(map(self.find, step.args)))
            for step in self.trace.steps
            if step.out not in self.same and step.out is not self.seed
        ]
        steps = needed(_with_plain_sums(steps), results)
        uses = Counter([arg for step in steps for arg in step.args] + 2 * results)

        self.lines += ["", "# Forward"]
        self.write([step for step in steps if step.out in self.forward], uses)
        value = self.text(self.result)
        self.lines += ["", "# Backward: d_v is the gradient of the result with respect to v"]
        seed = self.namespace.literal(self.seed.dtype.type(1))
        if self.seed.shape:
            weights = self.namespace.fresh("grad_output")
            parameters.append(f"{weights}=1.0")
            seed = f"np.full({self.seed.shape}, {weights}, np.{self.seed.dtype})"
        self.assign(self.seed, f"d_{self.wishes[self.result]}", seed)
        self.write([step for step in steps if step.out not in self.forward], uses)
        owned = {step.out for step in steps if not step.op.view} - {self.result}
        self.lines.append(f"return {value}, {self.structure(gradients, owned)}")

        notes = ["The value, and its gradient with respect to each argument.", "", *described]
        if any(step.op.family == "random" for step in steps):
            notes += ["", "Random draws are the same in every call."]
        body = ['"""' + notes[0], *notes[1:], '"""', *self.lines]
        function = f"def {name}({', '.join(parameters)}):\n"
        function += "\n".join(f"    {line}".rstrip() for line in body)
        imports = "\n".join(sorted(self.namespace.imports))
        return "\n\n\n".join([imports, function, *self.namespace.definitions]) + "\n"

    def take(self, parameter: str, tree: Any) -> list[str]:
        """Give a variable to each array of one argument, and describe them."""
        described = []
        for path, leaf in labelled_leaves(tree):
            if not isinstance(leaf, Value):
                self.require(parameter + path, leaf)
                continue
            name = self.namespace.fresh(leaf.name or parameter + path) if path else parameter
            self.texts[leaf] = self.wishes[leaf] = name
            self.lines.append(f"{name} = np.asarray({parameter}{path}, np.{leaf.dtype})")
            described.append(f"{name}: shape {leaf.shape}")
        return described

    def write(self, steps: list[Step], uses: Counter[Value]) -> None:
        """A line for each value that has a name or is used twice. The rest go within those."""
        for step in steps:
            expression = expression_for(step, list(map(self.text, step.args)), self.namespace)
            value, wish = step.out, self.wishes.get(step.out)
            if wish is None and value in self.of:
                primal = self.texts.get(self.of[value], "")
                wish = f"d_{primal}" if primal.isidentifier() else None
            masked = step.op.name == "getitem" and any(x.dtype == bool for x in step.args[1:])
            if wish or masked or uses[value] > 1 or len(expression) > _LONGEST_INLINE:
                stem = step.op.name if value in self.forward else "t"
                self.assign(value, wish or f"{stem}{next(self.numbers[stem])}", expression)
            else:
                self.texts[value] = expression
            if masked:  # how much a mask picks depends on its values, but later shapes are fixed
                self.require(f"{self.texts[value]}.shape", value.shape)

    def require(self, expression: str, expected: object) -> None:
        complaint = f"This was written for {expression} = {expected!r}."
        self.lines += [f"if {expression} != {expected!r}:", f"    raise ValueError({complaint!r})"]

    def assign(self, value: Value, wish: str, expression: str) -> None:
        self.texts[value] = self.namespace.fresh(wish)
        self.lines.append(f"{self.texts[value]} = {expression}")

    def text(self, value: Value) -> str:
        """The expression for a value. One that came from outside the function is written out."""
        if value not in self.texts:
            data: Any = self.trace.sources[value]._array if value.data is None else value.data
            if np.size(data) > 4 or value.name:
                self.texts[value] = self.namespace.refer(data, value.name or "constant")
            else:
                self.texts[value] = self.namespace.literal(data)
        return self.texts[value]

    def structure(self, tree: Any, owned: set[Value]) -> str:
        """The gradients, nested as the arguments are. Each gets memory of its own."""
        if isinstance(tree, Value):
            copy = "" if tree in owned else ".copy()"
            owned.discard(tree)
            return self.text(tree) + copy
        if isinstance(tree, dict):
            pairs = (
                f"{self.namespace.literal(k)}: {self.structure(v, owned)}" for k, v in tree.items()
            )
            return f"{{{', '.join(pairs)}}}"
        if not isinstance(tree, list | tuple):
            return "None"
        items = ", ".join(self.structure(item, owned) for item in tree)
        return f"[{items}]" if isinstance(tree, list) else f"({items}{',' * (len(tree) == 1)})"


def _no_ops(trace: Trace, forward: int, seed: Value) -> dict[Value, Value]:
    """The results of steps that change nothing, each with the value that it is equal to.

    The guard that lets a zero gradient beat an infinite factor stays where it had an effect, and
    behind any op that makes zeros, and where the zero may be an operand, as an exponent may.
    Elsewhere only an overflow on other inputs could need it.
    """
    same: dict[Value, Value] = {}
    zeroed: set[Value] = set()
    operands = {x for step in trace.steps[:forward] for x in step.args}
    rescued = cast(_Export, trace.policy).rescued
    for step in trace.steps:
        name, first, out = step.op.name, same.get(step.args[0], step.args[0]), step.out
        if name in _MAKE_ZEROS or not zeroed.isdisjoint(step.args):
            zeroed.add(out)
        if name == "keep_zeros":
            guard = step.args[1]
            if guard.data is None:
                idle = not (id(step.params) in rescued or guard in zeroed or guard in operands)
            else:
                idle = bool(np.all(guard.data))
        elif name == "pow":  # the slope of a square is 2 * x ** 1
            idle = bool(np.all(step.args[1].data == 1))
        else:
            idle = name in _IDLE or isinstance(step.op, Attached)
        if idle and first.shape == out.shape and out is not seed:
            same[out] = first
    return same


def _with_plain_sums(steps: list[Step]) -> list[Step]:
    """Undoing a broadcast sums with ``keepdims`` and then reshapes. People write just the sum."""
    sums = {step.out: step for step in steps if step.op.name == "sum"}

    def plain(step: Step) -> Step:
        total = sums.get(step.args[0]) if step.op.name == "reshape" else None
        if total is None:
            return step
        axes = total.params["axis"]
        rest = tuple(n for i, n in enumerate(total.args[0].shape) if i not in axes)
        merged = replace(total, params={"axis": axes, "keepdims": False}, out=step.out)
        return merged if rest == step.out.shape else step

    return list(map(plain, steps))


def _variable_names(steps: list[Step]) -> dict[Value, str]:
    """The names of the user's variables: what the instruction after each op stores to."""
    stores = functools.cache(stored_names)
    names = {}
    for (code, offset), group in itertools.groupby(steps, lambda step: step.position):
        if name := stores(code).get(offset):
            names[list(group)[-1].out] = name
    return names


def _parameter_names(fn: Any, starts: tuple[Any, ...]) -> list[str]:
    names = [p.name for p in positional_parameters(fn)]
    return [
        names[i] if i < len(names) else getattr(start, "name", None) or f"x{i}"
        for i, start in enumerate(starts)
    ]
