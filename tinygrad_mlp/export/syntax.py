"""The source of a function as a syntax tree: what formulas and exported code are made from."""

from __future__ import annotations

import ast
import copy
import functools
import inspect
import linecache
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any


def definition(function: Any) -> ast.FunctionDef | None:
    """A def or a lambda as a bare def (no decorators, annotations or docstring), if it is found."""
    code = getattr(function, "__code__", None)
    if code is None:
        return None
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    found = [node for node in _functions(source) if _compiles_to(node, code)]
    if not found:
        return None
    node = copy.deepcopy(min(found, key=lambda node: len(ast.dump(node))))  # the innermost
    bare: Any = ast.parse("def f(): pass").body[0]
    bare.args = node.args
    for part in ast.walk(node.args):
        if isinstance(part, ast.arg):
            part.annotation = None
    if isinstance(node, ast.Lambda):
        bare.body = [ast.Return(node.body)]
    else:
        bare.body = node.body[ast.get_docstring(node) is not None :] or bare.body
    return bare


@functools.lru_cache(maxsize=32)
def _functions(source: str) -> list[ast.FunctionDef | ast.Lambda]:
    try:
        tree = ast.parse(source)
    except SyntaxError:  # the file has changed since it ran, or is a notebook cell with magics
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda)]


def _compiles_to(node: Any, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        first = node.decorator_list[0].lineno if node.decorator_list else node.lineno
        return (node.name, first) == (code.co_name, code.co_firstlineno)
    if (code.co_name, code.co_firstlineno) != ("<lambda>", node.lineno):
        return False
    # Several lambdas may share a line. Ours spans all of its instructions.
    start, stop = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
    return all(
        start <= (line, column) and (end_line, end_column) <= stop
        for line, end_line, column, end_column in code.co_positions()
        if column or end_column
    )


def substitute(tree: ast.AST, names: Mapping[str, str]) -> Any:
    """A copy of ``tree``, with each of ``names`` replaced by the expression that it maps to."""

    class Substitute(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return ast.parse(names[node.id], mode="eval").body if node.id in names else node

    return Substitute().visit(copy.deepcopy(tree))


def fill_in(template: str, operands: Sequence[str], settings: Mapping[str, str]) -> str:
    """The expression ``template``, with ``operands`` for a, b and c, and its settings by name."""
    names = {**settings, **dict(zip("abc", operands, strict=False))}
    return ast.unparse(substitute(ast.parse(template, mode="eval"), names))


def inline_calls(tree: ast.AST, template_for: Callable[[str], str | None]) -> None:
    """Replace each call by its function's template, where the function's name has one."""

    class Inline(ast.NodeTransformer):
        def visit_Call(self, node: Any) -> ast.expr:
            self.generic_visit(node)
            template = isinstance(node.func, ast.Name) and template_for(node.func.id)
            if not template:
                return node
            settings = {keyword.arg: ast.unparse(keyword.value) for keyword in node.keywords}
            text = fill_in(template, list(map(ast.unparse, node.args)), settings)
            return ast.parse(text, mode="eval").body

    Inline().visit(tree)


def formula(rule: Any) -> str:
    """A derivative rule in its own words."""
    rule = inspect.unwrap(rule)
    tree = definition(rule)
    if tree is None:
        return f"{getattr(rule, '__name__', 'rule')}(g, …)"
    *before, last = tree.body
    ending = last.value if isinstance(last, ast.Return) and last.value else last
    return "\n".join(ast.unparse(part) for part in (*before, ending))
