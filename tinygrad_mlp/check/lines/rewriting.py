"""Rewriting one statement, so that it reports what it reads and what it computes.

``dz = da * f(z)`` becomes, with ``hooks`` for the object that is told::

    hooks.begin(statement)
    dz = hooks.read(..., da) * hooks.callee(f)(hooks.made(hooks.mark(), ..., hooks.read(..., z)))
    dz = hooks.assigned(slot, dz)
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from tinygrad_mlp.support.callsite import Site

HOOKS = "_tinygrad_mlp_hooks"
_REFERENCES = (ast.Name, ast.Attribute, ast.Subscript)
_LAYOUT = ("shape", "size", "ndim", "dtype")
_WRITERS = ("at", "copyto", "put", "put_along_axis", "putmask", "place", "fill_diagonal")


@dataclass(eq=False)
class Statement:
    """A simple statement, or the header of a loop or of an ``if``."""

    #: For a header, this has no body.
    node: Any
    site: Site
    #: The header that it is under, if any.
    parent: Statement | None
    #: Its rewritten forms, by whether they report.
    rewritten: dict[bool, list[Any]] = field(default_factory=dict, repr=False)


@dataclass(eq=False)
class Slot:
    """A place where a statement leaves a value."""

    statement: Statement
    label: str
    kind: Literal["assigned", "in place", "returned", "argument", "item", "increment"]
    line: int
    #: The expression that gives the value, if one does.
    source: Any = None


class Reference(NamedTuple):
    """A place where a statement reads a value."""

    text: str
    #: The variable, if it is a bare one.
    name: str | None
    #: Whether the value is used as it is, rather than for one of its parts.
    whole: bool
    #: Whether it is about to be written to.
    written: bool = False


class Rewriter(ast.NodeTransformer):
    """Rewrites statements. ``number`` gives the number by which a hook knows a thing."""

    def __init__(self, statement: Statement, number: Callable[[Any], int], reports: bool) -> None:
        self.statement, self.number, self.reports = statement, number, reports

    def rewrite(self, node: Any) -> list[Any]:
        """The statements that take the place of ``node``. The last is a header, if that is."""
        node = copy.deepcopy(node)
        before: list[Any] = []
        after: list[Any] = []
        if not self.reports:
            node = self.generic_visit(node)
        else:
            before, after = self._reporting(node)
            before.insert(0, ast.Expr(self.hook("begin", self.statement)))
        if isinstance(node, ast.While):
            node.test = self.hook("looping", node.test)
        if hasattr(node, "body"):
            node.body, after = after, []
        located = [ast.copy_location(part, node) for part in (*before, node, *after)]
        return list(map(ast.fix_missing_locations, located))

    def hook(self, name: str, *args: Any) -> ast.Call:
        """A call of one of the hooks."""
        given = [x if isinstance(x, ast.AST) else ast.Constant(self.number(x)) for x in args]
        call = ast.Call(ast.Attribute(ast.Name(HOOKS, ast.Load()), name, ast.Load()), given, [])  # type: ignore[arg-type]
        located = next((x for x in args[::-1] if hasattr(x, "lineno")), self.statement.node)
        return ast.copy_location(call, located)

    def _reporting(self, node: Any) -> tuple[list[Any], list[Any]]:
        """Change a statement, and return what goes before and after it."""
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            return [], self._assignment(node)
        if isinstance(node, ast.AugAssign):
            return self._update(node)
        if isinstance(node, ast.Return) and node.value:
            node.value = self._made(node.value, "", "returned")
            return [], []
        if isinstance(node, ast.For):
            node.iter = self.hook("iterate", self.statement, self.visit(node.iter))
            return [], self._written(node.target, None)
        target = copy.deepcopy(_target_of_call(node))
        self.generic_visit(node)
        if target is None:
            return [], []
        slot = Slot(self.statement, ast.unparse(target), "in place", node.lineno)
        after = ast.Expr(self.hook("assigned", slot, copy.deepcopy(target)))
        return [ast.Expr(self._reference(target, True, written=True))], [after]

    def _assignment(self, node: Any) -> list[Any]:
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        source, label = copy.deepcopy(node.value), ast.unparse(targets[0])
        after = [line for target in targets for line in self._written(target, source)]
        for target in targets:
            self._visit_target(target)
        is_display = isinstance(source, ast.Tuple | ast.List | ast.Dict)
        node.value = self._made(node.value, label, "item") if is_display else self.visit(node.value)
        return after

    def _update(self, node: ast.AugAssign) -> tuple[list[Any], list[Any]]:
        label, after = ast.unparse(node.target), self._written(node.target, None, "in place")
        old = self._reference(_loading(node.target), True, written=True)
        is_part = isinstance(node.target, ast.Subscript)
        before = ast.Expr(old) if is_part else ast.Assign([copy.deepcopy(node.target)], old)
        self._visit_target(node.target)
        if isinstance(node.op, ast.Add | ast.Sub):
            node.value = self._made(node.value, label, "increment")
        else:
            node.value = self.visit(node.value)
        return [before], after

    def _written(self, target: Any, source: Any, kind: Any = "assigned") -> list[Any]:
        """Statements that report what was stored in ``target``."""
        if isinstance(target, ast.Tuple | ast.List):
            return [line for part in target.elts for line in self._written(part, None, kind)]
        if isinstance(target, ast.Starred):
            return self._written(target.value, None, kind)
        slot = Slot(self.statement, ast.unparse(target), kind, self.statement.site.line, source)
        value = _loading(target)
        if isinstance(target, ast.Subscript):
            holder = ast.Attribute(ast.Name(HOOKS, ast.Load()), "index", ast.Load())
            index = ast.Subscript(holder, value.slice, ast.Load())
            return [ast.Expr(self.hook("stored", slot, value.value, index))]
        return [ast.Assign([copy.deepcopy(target)], self.hook("assigned", slot, value))]

    def _visit_target(self, target: Any) -> None:
        if isinstance(target, ast.Subscript):
            target.value = self._reference(target.value, False, written=True)
            target.slice = self.visit(target.slice)

    def _made(self, node: Any, label: str, kind: Any) -> Any:
        """Give an expression a slot, or each item of it if it is a tuple, a list or a dict."""
        if isinstance(node, ast.Tuple | ast.List):
            node.elts = [self._made(item, "", kind) for item in node.elts]
        elif isinstance(node, ast.Dict):
            keys = [f"{label}[{ast.unparse(key)}]" if key else "" for key in node.keys]
            node.values = [self._made(*pair, kind) for pair in zip(node.values, keys, strict=True)]
        elif isinstance(node, ast.Starred | ast.Constant | ast.GeneratorExp):
            return self.visit(node)
        else:
            source = copy.deepcopy(node)
            slot = Slot(self.statement, label or ast.unparse(node), kind, node.lineno, source)
            return self.hook("made", self.hook("mark"), slot, self.visit(node))
        return node

    def _reference(self, node: Any, whole: bool, written: bool = False) -> Any:
        if not (isinstance(node, _REFERENCES) and isinstance(node.ctx, ast.Load) and self.reports):
            return self.generic_visit(node) if isinstance(node, _REFERENCES) else self.visit(node)
        if isinstance(node, ast.Attribute) and node.attr in _LAYOUT:
            return node  # it does not depend on the values
        reference = Reference(ast.unparse(node), getattr(node, "id", None), whole, written)
        if not isinstance(node, ast.Name):
            node.value = self._reference(node.value, False, written)
        if isinstance(node, ast.Subscript):
            node.slice = self.visit(node.slice)
        return self.hook("read", reference, node)

    def visit_Name(self, node: Any) -> Any:
        """Report a read."""
        return self._reference(node, True)

    visit_Attribute = visit_Subscript = visit_Name

    def visit_Lambda(self, node: Any) -> Any:
        """Leave it as it is: it is rewritten if it is called."""
        return node

    def visit_Call(self, node: Any) -> Any:
        """Call the copy. The arguments of what may be the user's function get slots."""
        name = getattr(node.func, "attr", getattr(node.func, "id", ""))
        if name in ("super", "locals", "vars", "len"):
            return node
        is_numpys = name in vars(np) or hasattr(np.ndarray, name)
        if self.reports and isinstance(node.func, ast.Attribute):
            node.func.value = self._reference(node.func.value, hasattr(np.ndarray, name))
        else:
            node.func = self.visit(node.func)
        node.func = self.hook("callee", node.func)
        if not self.reports or (is_numpys and name not in ("append", "insert", "gradient")):
            self.generic_visit(arguments := ast.Call(ast.Constant(0), node.args, node.keywords))
            node.args = arguments.args
            return node
        node.args = [self._made(arg, "", "argument") for arg in node.args]
        for keyword in node.keywords:
            keyword.value = self._made(keyword.value, "", "argument")
        return self.hook("read", Reference("", None, True), node)


def _loading(target: Any) -> Any:
    node = copy.deepcopy(target)
    node.ctx = ast.Load()
    return node


def _target_of_call(statement: Any) -> Any:
    """The array that a call such as ``np.add.at(dW, i, g)`` writes to."""
    if not (isinstance(statement, ast.Expr) and isinstance(node := statement.value, ast.Call)):
        return None
    name = getattr(node.func, "attr", "")
    found = [keyword.value for keyword in node.keywords if keyword.arg == "out"]
    found += node.args[:1] if name in _WRITERS else [node.func.value] if name == "fill" else []  # type: ignore[attr-defined]
    return next((target for target in found if isinstance(target, _REFERENCES)), None)
