"""Running copies of the user's functions, in which some statements are rewritten.

The functions themselves never change. A copy makes copies of those that it calls in turn.
"""

from __future__ import annotations

import ast
import contextlib
import copy
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from tinygrad_mlp.check.lines.rewriting import HOOKS, Rewriter, Statement
from tinygrad_mlp.export.syntax import definition
from tinygrad_mlp.nn.preserving import is_library_file
from tinygrad_mlp.support.callsite import Site

_SIMPLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Return)
_HEADERS = (ast.For, ast.If, ast.While)
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_DERIVATIVE = re.compile("backward|prime|deriv|_grad$|^d_?(sigm|tanh|relu)")
#: An edit may make a ``while`` loop endless.
_MOST_TURNS = 100_000
#: Or it may turn a size into a huge one. These tell how many elements a call would make.
_MOST_ELEMENTS = 10**8
_SIZES: dict[int, Callable[..., Any]] = {
    id(np.tile): lambda A, reps: np.size(A) * np.prod(reps, dtype=float),
    id(np.repeat): lambda a, repeats, axis=None: np.size(a) * float(np.max(repeats, initial=0)),
    id(np.eye): lambda N, M=None, *_, **__: float(N) * (M or N),
    **dict.fromkeys(
        (id(np.zeros), id(np.ones), id(np.empty), id(np.full)),
        lambda shape, *_, **__: np.prod(shape, dtype=float),
    ),
}

Versions = Callable[[Statement], list[Any]]
"""Gives the code that is to take a statement's place."""


class Source:
    """The statements of one function."""

    def __init__(self, function: FunctionType, tree: ast.FunctionDef) -> None:
        self.code, self.tree, self.globals = function.__code__, tree, function.__globals__
        self.statements: dict[ast.AST, Statement] = {}
        if not hasattr(tree.body[0], "lineno"):  # a lambda
            ast.copy_location(tree.body[0], tree.body[0].value)  # type: ignore[attr-defined]
        self._find(tree, None)
        # A copy is compiled within a function that has its closure's names, and within a class
        # that mangles private names as its own does.
        closure = dict.fromkeys(
            name for name in (HOOKS, *self.code.co_freevars) if name != "__class__"
        )
        owner = ["", *self.code.co_qualname.split(".")][-2]
        self._outer: Any = ast.parse(
            f"def outer({', '.join(closure)}):\n"
            f" class {'_' + owner if owner.isidentifier() else '_'}:\n"
            f"  def _function():\n"
            f"   with {HOOKS}.frame({HOOKS}.locals()): pass"
        )

    def _find(self, node: Any, parent: Statement | None) -> None:
        for child in (child for block in _blocks(node).values() for child in block):
            if isinstance(child, _SIMPLE + _HEADERS):
                head: Any = copy.copy(child)
                if isinstance(child, _HEADERS):
                    head.body, head.orelse = [], []
                site = Site(self.code.co_filename, child.lineno, self.code.co_name)
                self.statements[child] = Statement(head, site, parent)
            if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                self._find(child, self.statements.get(child, parent))

    def _rebuilt(self, node: Any, versions: Versions) -> list[Any]:
        if (
            isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
            and node is not self.tree
        ):
            return [node]
        *before, last = versions(self.statements[node]) if node in self.statements else [node]
        last = copy.copy(last)
        for name, block in _blocks(node).items():
            start = last.body if name == "body" and node in self.statements else []
            setattr(
                last, name, start + [x for child in block for x in self._rebuilt(child, versions)]
            )
        return [*before, last]

    def compiled(self, versions: Versions) -> CodeType:
        """The function's code with other statements. Its closure has the hooks as well."""
        outer = self._outer
        function = outer.body[0].body[0].body[0]
        function.args, function.body[0].body = (
            self.tree.args,
            self._rebuilt(self.tree, versions)[0].body,
        )
        code = compile(outer, self.code.co_filename, "exec", dont_inherit=True)
        for name in ("outer", outer.body[0].body[0].name, "_function"):
            code = next(x for x in code.co_consts if isinstance(x, CodeType) and x.co_name == name)
        return code.replace(co_name=self.code.co_name)


def _within_memory(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if _SIZES[id(function)](*args, **kwargs) > _MOST_ELEMENTS:
        raise MemoryError("an array is too large")
    return function(*args, **kwargs)


def _blocks(node: Any) -> dict[str, list[Any]]:
    names = ("body", "orelse", "finalbody", "handlers", "cases")
    return {name: block for name in names if isinstance(block := getattr(node, name, None), list)}


class Sources:
    """The user's functions that have been met, and the things that their copies refer to."""

    def __init__(self) -> None:
        self.things: list[Any] = []
        self.found: dict[tuple[str, CodeType], Source | None] = {}
        self._plain: dict[Source, CodeType] = {}

    def of(self, function: FunctionType) -> Source | None:
        """The source of a function, if it is the user's own and can be read."""
        code = function.__code__
        if (key := (code.co_filename, code)) not in self.found:
            is_open = not (is_library_file(code.co_filename) or code.co_flags & _SUSPENDS)
            tree = definition(function) if is_open else None
            self.found[key] = Source(function, tree) if tree else None
        return self.found[key]

    def helpers(self) -> list[str]:
        """The functions that one may have been mistaken for: those met, and their derivatives."""
        sources = [source for source in self.found.values() if source]
        met = [source.code.co_name for source in sources if source.code.co_name.isidentifier()]
        others = {n: x for source in sources for n, x in source.globals.items()}
        return met + [
            n
            for n, x in others.items()
            if type(x) is FunctionType and _DERIVATIVE.search(n) and n not in met
        ]

    def _number(self, thing: Any) -> int:
        self.things.append(thing)
        return len(self.things) - 1

    def version(self, statement: Statement, reports: bool, edited: Any = None) -> list[Any]:
        """The code for a statement, or for an edited form of it."""
        rewriter = Rewriter(statement, self._number, reports)
        if edited is not None:
            return rewriter.rewrite(ast.copy_location(edited, statement.node))
        if reports not in statement.rewritten:
            statement.rewritten[reports] = rewriter.rewrite(statement.node)
        return statement.rewritten[reports]

    def plain(self, source: Source) -> CodeType:
        """A function's code, changed only to make copies of the functions that it calls."""
        if source not in self._plain:
            self._plain[source] = source.compiled(lambda statement: self.version(statement, False))
        return self._plain[source]


class Hooks:
    """What the copies call. As it stands, they compute what the functions do.

    ``changed`` has other code for some statements. If it is None, every statement reports.
    """

    index, locals = np.s_, staticmethod(locals)

    def __init__(self, sources: Sources, changed: Mapping[Statement, list[Any]] | None) -> None:
        self.sources, self.things, self.changed = sources, sources.things, changed
        self._code = functools.cache(self._compile)
        self._cell, self._turns = CellType(self), 0

    def _compile(self, source: Source) -> CodeType:
        changed, version = self.changed, self.sources.version
        if changed is None:
            return source.compiled(lambda statement: version(statement, True))
        if changed.keys().isdisjoint(source.statements.values()):
            return self.sources.plain(source)
        return source.compiled(lambda s: changed.get(s) or version(s, False))

    def call(self, function: Any, *args: Any) -> Any:
        """Call the copy of a function."""
        return self.callee(function)(*args)

    def callee(self, function: Any) -> Any:
        """The copy of something that is about to be called, if it is the user's."""
        kind = type(function)
        if kind is MethodType:
            return MethodType(self.callee(function.__func__), function.__self__)
        if kind is functools.partial:
            return functools.partial(
                self.callee(function.func), *function.args, **function.keywords
            )
        if id(function) in _SIZES:
            return functools.partial(_within_memory, function)
        if kind is not FunctionType:  # an object may have a ``__call__`` of the user's
            method = next(
                (vars(c)["__call__"] for c in kind.__mro__ if "__call__" in vars(c)), None
            )
            is_python = type(method) is FunctionType
            return MethodType(self.callee(method), function) if is_python else function
        if (source := self.sources.of(function)) is None:
            return function
        code = self._code(source)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        closure = tuple(self._cell if name == HOOKS else cells[name] for name in code.co_freevars)
        twin = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
        twin.__kwdefaults__ = function.__kwdefaults__
        return twin

    def looping(self, test: Any) -> Any:
        """A ``while`` loop has made its test."""
        self._turns += 1
        if self._turns > _MOST_TURNS:
            raise RuntimeError("a loop does not end")
        return test

    def frame(self, arguments: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
        """A function runs for the length of the block."""
        return contextlib.nullcontext()

    def begin(self, statement: int) -> None:
        """A statement starts."""

    def iterate(self, statement: int, items: Iterable[Any]) -> Iterable[Any]:
        """A ``for`` loop starts."""
        return items

    def read(self, reference: int, value: Any) -> Any:
        """A value has been read, or a call has returned it."""
        return value

    def mark(self) -> int:
        """An expression with a slot starts. ``made`` is given the result of this."""
        return 0

    def made(self, mark: int, slot: int, value: Any) -> Any:
        """An expression has given a value. The result is used in its place."""
        return self.assigned(slot, value)

    def assigned(self, slot: int, value: Any) -> Any:
        """A variable or an attribute has been given a value. The result is stored in its place."""
        return value

    def stored(self, slot: int, holder: Any, index: Any) -> None:
        """``holder[index]`` has been given a value."""
