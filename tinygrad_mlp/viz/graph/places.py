"""The expression of the user's code that ran an op, found from the op's code position."""

from __future__ import annotations

import ast
import dis
import functools
import linecache
from collections import defaultdict
from dataclasses import dataclass
from types import CodeType
from typing import Any

from tinygrad_mlp.support.callsite import Position, Site
from tinygrad_mlp.support.locks import cached_property
from tinygrad_mlp.support.variables import stored_names

_OPERATIONS = (ast.BinOp, ast.UnaryOp, ast.AugAssign, ast.Call, ast.Subscript, ast.Attribute)
_Point = tuple[int, int]  # a line and a column


class UserCode:
    """One function of the user's, or the top level of a script or cell."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.stored = stored_names(code)
        self.positions = list(code.co_positions())
        self.parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        self.names = {*code.co_varnames, *code.co_names, *code.co_freevars, *code.co_cellvars}
        self.has_loop = any("BACKWARD" in i.opname for i in dis.get_instructions(code))
        self.operations, self.imports = _parsed("".join(linecache.getlines(code.co_filename)))


@dataclass(eq=False)
class Place:
    """One instruction of the user's code. Its source may be missing, as it is at a prompt."""

    code: UserCode
    offset: int

    @cached_property
    def site(self) -> Site:
        """Its line."""
        return Site.at(self.code.code, self.offset)

    @property
    def target(self) -> str | None:
        """The variable that its result is assigned to."""
        name = self.code.stored.get(self.offset, "")
        return name if name.isidentifier() and name != "_" else None

    @cached_property
    def syntax(self) -> Any:
        """Its expression, unless the source is gone or has changed."""
        line, end_line, column, end_column = self.code.positions[self.offset // 2]
        found = self.code.operations.get((end_line, end_column), ())
        # A method call that goes over several lines is said to start at the method's name.
        exact = [node for node in found if (node.lineno, node.col_offset) == (line, column)]
        calls = [node for node in found if isinstance(node, ast.Call | ast.Attribute)]
        for node in exact or calls:
            parts = list(ast.walk(node))
            has_own_scope = any(isinstance(x, ast.comprehension | ast.Lambda) for x in parts)
            if has_own_scope or {x.id for x in parts if isinstance(x, ast.Name)} <= self.code.names:
                return node
        return None

    @cached_property
    def text(self) -> str | None:
        """Its expression, on one line."""
        return self.syntax and ast.unparse(self.syntax)

    @cached_property
    def callee(self) -> str | None:
        """The name of the function, method or attribute that it calls."""
        called = self.syntax.func if isinstance(self.syntax, ast.Call) else self.syntax
        return getattr(called, "attr", None) or getattr(called, "id", None)

    @cached_property
    def _extent(self) -> tuple[_Point, _Point]:
        line, end_line, column, end_column = self.code.positions[self.offset // 2]
        if self.syntax:
            line, column = self.syntax.lineno, self.syntax.col_offset
        return (line or 0, column or 0), (end_line or 0, end_column or 0)

    def encloses(self, other: Place) -> bool:
        """Whether ``other`` computes a part of this expression."""
        if other.code is not self.code or other.offset >= self.offset:
            return False
        (start, stop), (inner_start, inner_stop) = self._extent, other._extent
        return start <= inner_start and inner_stop <= stop


class Places:
    """Gives the same Place for the same position."""

    def __init__(self) -> None:
        self._codes: dict[int, UserCode] = {}  # by id, as a code object is slow to hash
        self._places: dict[tuple[int, Any], Place] = {}

    def __call__(self, position: Position | None) -> Place | None:
        """The place of a node's position."""
        if position is None:
            return None
        code, offset = position
        if id(code) not in self._codes:
            self._codes[id(code)] = UserCode(code)
        known = self._codes[id(code)]
        # The offset of one call shifts as Python specialises it. Its lines and columns stay.
        extent = known.positions[offset // 2]
        key = id(code), offset if None in extent else extent
        if key not in self._places:
            self._places[key] = Place(known, offset)
        return self._places[key]


@functools.lru_cache(maxsize=32)
def _parsed(source: str) -> tuple[dict[Any, list[Any]], set[str]]:
    """The operations of a file, by where they end, and the names that it imports."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError):  # it has changed, or is a cell with magics
        nodes = []
    operations = defaultdict(list)
    for node in nodes:
        if isinstance(node, _OPERATIONS):
            operations[node.end_lineno, node.end_col_offset].append(node)
    aliases = [node for node in nodes if isinstance(node, ast.alias)]
    return dict(operations), {alias.asname or alias.name.partition(".")[0] for alias in aliases}
