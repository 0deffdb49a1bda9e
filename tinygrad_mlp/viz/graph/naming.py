"""Giving the values and modules of a snapshot the names that they have in the user's code.

A name given with ``name=`` comes first. Then come a parameter's path, a variable that holds the
value when it is drawn, the variable that it was assigned to, and what its readers call it.
"""

from __future__ import annotations

import ast
import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from tinygrad_mlp.core.backward import ancestors
from tinygrad_mlp.core.node import Node
from tinygrad_mlp.core.scopes import Derivative
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.functions.registry import FUNCTIONS
from tinygrad_mlp.nn import Module, functional
from tinygrad_mlp.support.callsite import is_ours
from tinygrad_mlp.viz.formatting import printable
from tinygrad_mlp.viz.graph.items import (
    Group,
    Item,
    Vertex,
    arguments,
    groups_in,
    is_library_module,
    members,
)
from tinygrad_mlp.viz.graph.places import Place
from tinygrad_mlp.viz.graph.snapshot import Snapshot

_LONGEST_EXPRESSION = 32  # characters, of one that names a leaf
_FUNCTION_NAMES = {*FUNCTIONS, *vars(Tensor), *functional.__all__}
_RESHAPING = ("reshape", "transpose", "getitem", "broadcast_to", "astype")
_POWERS = {2: "²", 3: "³", 4: "⁴"}

Variables = list[tuple[str, Any]]


def callers_variables() -> Variables:
    """The variables of the code that asks for a picture, innermost first, and arguments last."""
    assigned: Variables = []
    passed: Variables = []
    frame: Any = sys._getframe()
    while is_ours[frame.f_code.co_filename] and frame.f_back:
        frame = frame.f_back
    shared = list(frame.f_globals.items())
    while frame is not None:
        code = frame.f_code
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        for name, value in () if is_ours[code.co_filename] else list(frame.f_locals.items()):
            (passed if name in parameters else assigned).append((name, value))
        frame = frame.f_back
    # An argument of a helper that only draws, as in ``show(a + b)``, is no name for an op.
    passed = [(name, x) for name, x in passed if not (issubclass(type(x), Tensor) and x.grad_fn)]
    everything = [*assigned, *shared, *passed]
    return [(name, x) for name, x in everything if str(name).isidentifier() and name[0] != "_"]


def of_type(variables: Variables, kind: Any) -> Variables:
    """Those that hold a ``kind``. Unlike ``isinstance``, this runs none of a proxy's code."""
    return [(name, value) for name, value in variables if issubclass(type(value), kind)]


def name_modules(graph: Snapshot, variables: Variables) -> None:
    """Name modules and parameters by their paths. Among several models, each has its variable."""
    calls = [group for group in groups_in(graph.root) if group.kind == "module"]
    candidates = {id(call.owner): ("", call.owner) for call in calls}
    candidates |= {id(x): (name, x) for name, x in reversed(of_type(variables, Module))}
    unnamed = {id(call.owner) for call in calls}
    unnamed |= {id(leaf.node) for leaf in graph.leaves() if leaf.kind == "parameter"}
    models = []
    contents = [(name, model, [*model.named_modules()]) for name, model in candidates.values()]
    for name, model, modules in sorted(contents, key=lambda found: -len(found[2])):
        parts = [*modules, *((path, x._node) for path, x in model.named_parameters())]
        if paths := {id(part): path for path, part in parts if id(part) in unnamed}:
            unnamed -= paths.keys()
            models.append((name, paths, modules[1:] or len(parts) > 1))
    several = sum(bool(has_parts) for _, _, has_parts in models) > 1
    paths = {
        key: ".".join(filter(None, [name if several else "", path]))
        for name, found, _ in models
        for key, path in found.items()
    }
    for call in calls:
        call.name = paths[id(call.owner)] or None
    # A gradient check runs a model on copies of its parameters, which it names by their paths.
    copies = {path for _, model in candidates.values() for path, _ in model.named_parameters()}
    copies = {path for path in copies if "." in path}  # a plain "weight" may be any tensor's name
    for leaf in graph.leaves():
        is_copy = leaf.kind == "parameter" and leaf.name in copies
        if (id(leaf.node) in paths or is_copy) and leaf not in graph.outputs:
            leaf.owned, leaf.name = True, leaf.name or paths[id(leaf.node)]


def name_values(graph: Snapshot, variables: Variables) -> None:
    """Name the values that have no name yet, and say what each recorded pass computes."""
    held: dict[Node | None, list[str]] = defaultdict(list)
    for variable, x in of_type(variables, Tensor):
        if x.requires_grad:
            held[x._node].append(variable)
    libraries = {name for name, _ in of_type(variables, ModuleType)}
    operand_names = functools.cache(functools.partial(_operand_names, libraries))
    written: dict[Vertex, str] = {}
    for call in _users_calls(graph.root):
        if (place := call.place) is None:
            continue
        texts = operand_names(place, call.kind, call.label)
        for source, name in zip(arguments(call) if texts else (), texts, strict=False):
            if source is not None and name is not None and _suits(name, source, place):
                is_better = name.isidentifier() and not written.get(source, "").isidentifier()
                written[source] = name if is_better else written.get(source, name)
        if place.target:
            written[call.result] = place.target
        is_attribute = isinstance(getattr(place.syntax, "func", None), ast.Attribute)
        if call.kind == "op" and is_attribute and place.callee in _FUNCTION_NAMES:
            call.label = place.callee  # view, and not reshape
        elif (
            call.kind == "op"
            and call.label == "getitem"
            and isinstance(place.syntax, ast.Subscript)
        ):
            call.label = printable(place.text, _LONGEST_EXPRESSION)
    for vertex in (*graph.ops, *graph.leaves()):
        holders, wish = held.get(vertex.node, ()), written.get(vertex)
        vertex.name = vertex.name or (holders[0] if holders and wish not in holders else wish)

    def name_of(node: Node) -> str | None:
        vertex, place = graph.vertex_of(node), graph.places(node.position)
        names: list[Any] = [
            vertex and vertex.name,
            node.name,
            *held.get(node, ()),
            place and place.target,
        ]
        return next(filter(None, names), None)

    def variable_of(derivative: Derivative) -> str:
        """What it is taken by. The ops that read that may not be in the graph that is drawn."""
        by = derivative.by
        readers: list[Any] = [] if name_of(by) else ancestors(derivative.of, by.order)
        for node in reversed(readers):
            if by in node.parents and (place := graph.places(node.position)):
                texts = dict(
                    zip(node.parents, operand_names(place, "op", node.op.name), strict=False)
                )
                if text := texts.get(by):
                    return text
        return name_of(by) or "input"

    _label_passes(graph, name_of, variable_of)


def _users_calls(group: Group) -> Iterator[Item]:
    """The ops, functions and modules that the user's code called itself."""
    for item in group.children:
        is_whole = is_library_module(item) and all(op.place is item.place for op in members(item))
        if (is_whole or item.kind in ("op", "function")) and not is_library_module(group):
            yield item
        elif item.kind == "module" and not is_whole:
            yield from _users_calls(item)


def _operand_names(libraries: set[str], place: Place, kind: str, label: str) -> list[str | None]:
    """The source text of the operands of the call at ``place``, in the order of ``arguments``."""
    operands: list[Any] = []
    match place.syntax:
        case ast.BinOp(left, _, right) | ast.AugAssign(left, _, right):
            operands = [left, right] if label != "setitem" else []
        case ast.UnaryOp(_, only) | ast.Subscript(only) | ast.Attribute(only):
            operands = [only]
        case ast.Call(callee, given):
            base = ast.unparse(callee).partition(".")[0]
            is_imported = base in libraries or base in place.code.imports
            if kind == "module":  # unless a function calls it, as functional_call does
                operands = [] if is_imported and not isinstance(callee, ast.Call) else given
            elif place.callee in _FUNCTION_NAMES and isinstance(callee, ast.Attribute):
                operands = given if is_imported else [callee.value, *given]
            elif place.callee in _FUNCTION_NAMES or (kind == "op" and label == place.callee):
                operands = given
            if (place.callee or "").endswith(("stack", "cat", "concatenate")):
                operands = getattr(operands[0], "elts", []) if operands else []
            elif place.callee in ("einsum", "where") and not (is_imported and label == "where"):
                operands = []
            elif kind != "module" and label != place.callee:  # what else it is given are settings
                operands = operands[:1] if label in _RESHAPING else []
    if any(isinstance(operand, ast.Starred) for operand in operands):
        return []
    return [None if isinstance(x, ast.Constant) else ast.unparse(x) for x in operands]


def _suits(name: str, source: Vertex, place: Place) -> bool:
    """Any short expression names a leaf. Otherwise it takes a variable that was assigned."""
    if source.kind in ("input", "parameter"):
        return len(name) <= _LONGEST_EXPRESSION
    is_argument = source.op is None or source.label == "clone"  # a transform passes a copy
    return name.isidentifier() and (is_argument or name not in place.code.parameters)


def _label_passes(
    graph: Snapshot, name_of: Callable[[Node], str | None], variable_of: Callable[[Derivative], str]
) -> None:
    """Label each recorded pass as ∂u/∂x, and a pass through that one as ∂²u/∂x²."""

    def label(derivative: Any) -> str:
        by: list[str] = []
        while isinstance(derivative, Derivative):
            by.insert(0, variable_of(derivative))
            node = derivative.of[0]
            while node.op and node.op.name == "sum" and not name_of(node):  # grad(u.sum(), x)
                node = node.parents[0]
            derivative = node.scope and node.scope[0]
        below = "".join(f"∂{name}{_power(by.count(name))}" for name in dict.fromkeys(by))
        return f"∂{_power(len(by))}{name_of(node) or _function_of(node)}/{below}"

    for group in groups_in(graph.root):
        if group.kind == "pass" and group.owner:
            rest = f" and {len(group.owner) - 2} more" if len(group.owner) > 2 else ""
            group.label = ", ".join(map(label, group.owner[:2])) + rest


def _function_of(node: Node) -> str:
    name = node.position[0].co_name if node.position else ""
    return "f" if name == "<lambda>" else "output" if name in ("", "forward", "<module>") else name


def _power(n: int) -> str:
    return "" if n == 1 else _POWERS.get(n, f"^{n}")
