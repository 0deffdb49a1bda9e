"""Small edits of one statement: the ones that would undo the usual slips."""

from __future__ import annotations

import ast
import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.export.syntax import substitute

_OPERATORS: dict[type, tuple[type, ...]] = {
    ast.Add: (ast.Sub, ast.Mult),
    ast.Sub: (ast.Add, ast.Mult),
    ast.Mult: (ast.Div, ast.Add, ast.Sub, ast.MatMult),
    ast.Div: (ast.Mult, ast.FloorDiv),
    ast.FloorDiv: (ast.Div, ast.Mod, ast.Mult),
    ast.Mod: (ast.FloorDiv,),
    ast.MatMult: (ast.Mult,),
    ast.Pow: (ast.Mult,),
    ast.BitAnd: (ast.BitOr,),
    ast.BitOr: (ast.BitAnd,),
}
_COMPARISONS = (ast.Gt, ast.Lt, ast.GtE, ast.LtE, ast.Eq, ast.NotEq)
_ALIKE = [
    "sum mean max min",
    "argmax argmin",
    "maximum minimum",
    "sin cos tanh exp log sqrt square",
]
_ALIKE += ["dot multiply outer", "zeros ones", "zeros_like ones_like", "reshape transpose"]
_OF_SHAPES = ("reshape", "transpose")
_PARTS = (ast.expr, ast.keyword, ast.comprehension)
_REFERENCES = (ast.Name, ast.Attribute, ast.Subscript)


class Edit(NamedTuple):
    """A piece of code as it might have been meant, and the mistake that it would then hold."""

    node: Any
    mistake: str


class Editor:
    """Edits a statement, given the value of all that it could refer to, by text."""

    def __init__(self, scope: Mapping[str, Any], functions: Iterable[str]) -> None:
        numbers = (np.ndarray, np.generic, float, int)
        self.scope, self.functions = scope, list(functions)
        # Of several ways to refer to a value, the plainest will do.
        plainest = {
            id(scope[text]): text
            for text in sorted(scope, key=lambda t: (not t.isidentifier(), len(t)), reverse=True)
        }
        self.choices = [
            t
            for t, x in scope.items()
            if t.isidentifier() or isinstance(x, int) or plainest[id(x)] == t
        ]
        self.numbers = [
            t for t in self.choices if isinstance(scope[t], numbers) and type(scope[t]) is not bool
        ]

    def corrections(self, statement: Any) -> Iterator[Edit]:
        """The edits that change or remove one thing."""
        yield from _of_assignment(statement)
        yield from _within(statement, self._changed)
        names = [
            node.id
            for node in ast.walk(statement)
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
        ]
        for name in dict.fromkeys(name for name in names if names.count(name) > 1):
            for other in self._alike(name):
                yield Edit(substitute(statement, {name: other}), "wrong variable throughout")
        if isinstance(statement, ast.Assign | ast.AugAssign | ast.Return) and statement.value:
            for mistake, template in (("missing minus", "-x"), ("missing copy", "x.copy()")):
                (edit,) = _filled(statement.value, mistake, template)
                yield Edit(_with(statement, value=edit.node), mistake)

    def additions(self, statement: Any) -> Iterator[Edit]:
        """The edits that add a factor or a term. There are many, so one that fits proves less."""
        return _within(statement, self._extended)

    def _changed(self, node: Any) -> Iterator[Edit]:
        if isinstance(node, ast.BinOp):
            yield from _of_operation(node)
        elif isinstance(node, ast.UnaryOp):
            yield Edit(node.operand, "flipped sign")
        elif isinstance(node, ast.Compare) and len(node.ops) == 1:
            for kind in _COMPARISONS:
                yield Edit(_with(node, ops=[kind()]), "wrong comparison")
        elif isinstance(node, ast.Constant):
            yield from (Edit(ast.Constant(x), "wrong constant") for x in _near(node.value))
        elif isinstance(node, ast.keyword) and node.arg in ("axis", "axes"):
            for axis in (0, 1, -1, 2, -2, None):
                yield Edit(_with(node, value=ast.Constant(axis)), "wrong axis")
        elif isinstance(node, ast.Call):
            yield from self._of_call(node)
        elif isinstance(node, ast.Tuple | ast.List):
            yield from (Edit(_with(node, elts=x), "wrong order") for x in _swaps(node.elts))
        elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            for index in _near(node.slice.value):
                yield Edit(_with(node, slice=ast.Constant(index)), "wrong index")
        elif isinstance(node, ast.Slice):
            for part in ("lower", "upper", "step"):
                if getattr(node, part):
                    yield Edit(_with(node, **{part: None}), "wrong index")
        if isinstance(node, _REFERENCES) and isinstance(node.ctx, ast.Load):
            yield from self._of_reference(node)

    def _of_reference(self, node: Any) -> Iterator[Edit]:
        text = ast.unparse(node)
        value = self.scope.get(text)
        if isinstance(node, ast.Attribute) and node.attr == "T":
            yield Edit(node.value, "transposed")
        elif isinstance(value, int | np.integer):
            yield from _filled(node, "wrong index", "x + 1", "x - 1")
        elif isinstance(value, np.ndarray | np.floating | float):
            yield from _filled(
                node, "transposed", *["x.T", "x.swapaxes(-1, -2)"][: max(0, np.ndim(value) - 1)]
            )
            yield from _filled(node, "missing square", "x ** 2")
        for other in self._alike(text):
            yield Edit(ast.parse(other, mode="eval").body, "wrong variable")

    def _alike(self, text: str) -> list[str]:
        """The things that one may have been mistaken for."""
        kind = int if ".shape[" in text or text.endswith(".size") else _kind(self.scope.get(text))
        return [t for t in self.choices if kind and t != text and _kind(self.scope[t]) == kind]

    def _of_call(self, node: Any) -> Iterator[Edit]:
        is_method = isinstance(node.func, ast.Attribute)
        name = node.func.attr if is_method else getattr(node.func, "id", "")
        for other in (x for group in map(str.split, _ALIKE) if name in group for x in group):
            function = _with(node.func, **{"attr" if is_method else "id": other})
            is_mean = {name, other} == {"sum", "mean"}
            mistake = "mean and sum mixed up" if is_mean else "wrong function"
            yield Edit(_with(node, func=function), mistake)
        for other in self.functions if name in self.functions and not is_method else ():
            yield Edit(_with(node, func=ast.Name(other, ast.Load())), "wrong function")
        for inner in [*node.args[:1], *([node.func.value] if is_method else [])]:
            yield Edit(inner, "needless step")
        yield from (Edit(_with(node, args=args), "wrong order") for args in _swaps(node.args))
        for dropped in node.keywords:
            yield Edit(
                _with(node, keywords=[k for k in node.keywords if k is not dropped]), "wrong axis"
            )
        if name in ("sum", "mean", "max"):
            for key, x in (("keepdims", True), ("axis", 0), ("axis", 1), ("axis", -1)):
                extra = ast.keyword(key, ast.Constant(x))
                yield Edit(_with(node, keywords=[*node.keywords, extra]), "wrong axis")

    def _extended(self, node: Any) -> Iterator[Edit]:
        if isinstance(node, ast.Assign | ast.AugAssign | ast.Return):
            if node.value and not isinstance(node.value, ast.Tuple | ast.Dict):
                for edit in self._joined(node.value):
                    yield Edit(_with(node, value=edit.node), edit.mistake)
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
            for side in ("left", "right"):
                for edit in self._joined(getattr(node, side), terms=side == "left"):
                    yield Edit(_with(node, **{side: edit.node}), edit.mistake)
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") not in _OF_SHAPES:
            for i, arg in enumerate(node.args):
                for edit in self._joined(arg) if isinstance(arg, (*_REFERENCES, ast.BinOp)) else ():
                    args = [*node.args[:i], edit.node, *node.args[i + 1 :]]
                    yield Edit(_with(node, args=args), edit.mistake)
        elif isinstance(node, ast.Name) and isinstance(self.scope.get(node.id), np.ndarray):
            steps = "1 - x", "x.sum(axis=0)", "x.sum(axis=-1, keepdims=True)"
            yield from _filled(node, "missing step", *steps if type(node.ctx) is ast.Load else ())

    def _joined(self, node: Any, terms: bool = True) -> Iterator[Edit]:
        for other in ["2", *self.numbers]:
            operand = ast.parse(other, mode="eval").body
            for kind in (ast.Mult, ast.Div):
                yield Edit(ast.BinOp(node, kind(), operand), "missing factor")
            for sign in (ast.Add, ast.Sub) if terms and other != "2" else ():
                yield Edit(ast.BinOp(node, sign(), operand), "missing term")


def _within(node: Any, edits_of: Any) -> Iterator[Edit]:
    """The edits of a node and of each thing in it, as edits of the node."""
    yield from edits_of(node)
    for name, child in ast.iter_fields(node):
        if isinstance(child, ast.expr):
            for edit in _within(child, edits_of):
                yield Edit(_with(node, **{name: edit.node}), _in_context(node, name, edit))
        elif isinstance(child, list):
            for i, item in enumerate(child):
                for edit in _within(item, edits_of) if isinstance(item, _PARTS) else ():
                    changed = [*child[:i], edit.node, *child[i + 1 :]]
                    yield Edit(_with(node, **{name: changed}), edit.mistake)


def _in_context(node: Any, field: str, edit: Edit) -> str:
    if field in ("slice", "iter"):
        return "wrong index"
    return "wrong axis" if getattr(node, "arg", "") == "axis" else edit.mistake


def _of_assignment(node: Any) -> Iterator[Edit]:
    if isinstance(node, ast.For):
        for edit in _filled(node.iter, "wrong order", "reversed(x)", "reversed(list(x))"):
            yield Edit(_with(node, iter=edit.node), edit.mistake)
    if not isinstance(node, ast.Assign | ast.AugAssign | ast.Return) or node.value is None:
        return
    if isinstance(node, ast.Assign) and isinstance(node.targets[0], _REFERENCES):
        for kind in (ast.Add, ast.Sub, ast.Mult):
            mistake = "overwritten instead of accumulated" if kind is ast.Add else "wrong operator"
            yield Edit(ast.AugAssign(node.targets[0], kind(), node.value), mistake)
    elif isinstance(node, ast.AugAssign):
        yield Edit(
            ast.Assign([node.target], node.value, lineno=0), "accumulated instead of overwritten"
        )
        yield from (
            Edit(_with(node, op=kind()), "wrong operator")
            for kind in _OPERATORS.get(type(node.op), ())
        )
    target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", None)
    if isinstance(target, ast.Subscript) and ":" not in ast.unparse(target.slice):
        parts = map(ast.unparse, (target.value, target.slice, node.value))
        yield Edit(
            ast.parse("np.add.at({}, {}, {})".format(*parts)).body[0],
            "overwritten instead of accumulated",
        )


def _of_operation(node: ast.BinOp) -> Iterator[Edit]:
    mistake = "needless term" if isinstance(node.op, ast.Add | ast.Sub) else "needless factor"
    yield from (Edit(node.left, mistake), Edit(node.right, mistake))
    for kind in _OPERATORS.get(type(node.op), ()):
        is_sign = {kind, type(node.op)} == {ast.Add, ast.Sub}
        yield Edit(_with(node, op=kind()), "flipped sign" if is_sign else "wrong operator")
    if isinstance(node.op, ast.Sub | ast.Div | ast.MatMult):
        yield Edit(_with(node, left=node.right, right=node.left), "wrong order")
    if isinstance(node.op, ast.Add | ast.Sub):
        yield Edit(_with(node, left=ast.UnaryOp(ast.USub(), node.left)), "missing minus")


def _near(value: Any) -> list[Any]:
    """The constants that ``value`` may be a slip for."""
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        others = [value + 1, value - 1, 0, 1, 2, 0.5, 2 * value, value / 2, -value]
        return [x for x in dict.fromkeys(others) if x != value]
    if isinstance(value, str) and "->" in value:  # the subscripts of an einsum
        pairs = [i for i in range(len(value) - 1) if value[i : i + 2].isalpha()]
        return [value[:i] + value[i + 1] + value[i] + value[i + 2 :] for i in pairs]
    return []


def _kind(value: Any) -> Any:
    """What is the same for values that could be mistaken for each other."""
    if isinstance(value, int | np.integer):
        return int
    if isinstance(value, np.ndarray | np.generic | float):
        return np.shape(value), np.asarray(value).dtype.kind in "iu"
    return (type(value), len(value)) if isinstance(value, tuple | list | dict) else None


def _swaps(items: list[Any]) -> Iterator[list[Any]]:
    for i, j in itertools.combinations(range(len(items)), 2):
        swapped = list(items)
        swapped[i], swapped[j] = items[j], items[i]
        yield swapped


def _filled(node: Any, mistake: str, *templates: str) -> Iterator[Edit]:
    """Edits from templates, in which ``x`` stands for the node."""
    for template in templates:
        tree = ast.parse(template, mode="eval").body
        yield Edit(substitute(tree, {"x": f"({ast.unparse(node)})"}), mistake)


def is_at(node: Any, other: Any) -> bool:
    """Whether two nodes are the same stretch of the source."""
    where = ("lineno", "col_offset", "end_lineno", "end_col_offset")
    return all(getattr(node, name, None) == getattr(other, name) for name in where)


def replaced(statement: Any, old: Any, new: Any) -> Edit | None:
    """The statement with another expression in the place of one."""
    edits = _within(statement, lambda node: [Edit(new, "wrong formula")] * is_at(node, old))
    return next(edits, None)


def _with(node: Any, **fields: Any) -> Any:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed
