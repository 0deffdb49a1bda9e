"""Python objects written as source that runs without this package."""

from __future__ import annotations

import ast
import builtins
import inspect
import keyword
import math
import re
import sys
import unicodedata
from types import ModuleType
from typing import Any

import numpy as np

from tinygrad_mlp.export.notation import notation_for
from tinygrad_mlp.export.syntax import definition, inline_calls, substitute
from tinygrad_mlp.ops.op import Op

_MOST_ELEMENTS = 100_000


class ExportError(ValueError):
    """A function cannot be written as standalone NumPy."""


class Namespace:
    """The names of a module being written, and the imports and definitions that it needs.

    An op is written out from the source of its expansion, or else of its forward, so every op can
    be exported.
    """

    def __init__(self) -> None:
        self.imports = {"import numpy as np"}
        self.definitions: list[str] = []
        self._uses = dict.fromkeys(["np", "math", "operator", *keyword.kwlist, *dir(builtins)], 1)
        self._defined: dict[int, tuple[Any, str]] = {}

    def fresh(self, wish: str) -> str:
        """An identifier as near to ``wish`` as is valid and free."""
        letters = unicodedata.normalize("NFKC", wish)
        stem = "".join(c if f"_{c}".isidentifier() else " " for c in letters)
        stem = re.sub(" +", "_", stem.strip())[:60]
        name = stem = stem if stem.isidentifier() else f"v{stem}"
        while name in self._uses:
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem]}"
        self._uses[name] = 1
        return name

    def refer(self, thing: Any, wish: str) -> str:
        """An expression for ``thing``. If it needs a definition, that is named after ``wish``."""
        if isinstance(thing, Op):
            thing = thing.expansion or thing.forward
        if imported := self._imported(thing):
            return imported
        if isinstance(thing, type) and issubclass(thing, Exception):
            return next(base.__name__ for base in thing.__mro__ if base.__module__ == "builtins")
        thing = inspect.unwrap(thing) if callable(thing) else thing
        if imported := self._imported(thing):
            return imported
        if id(thing) not in self._defined:
            name = self.fresh(wish)
            self._defined[id(thing)] = thing, name
            is_function = inspect.isfunction(thing)
            self.definitions.append(
                self._function(thing, name) if is_function else f"{name} = {self.literal(thing)}"
            )
        return self._defined[id(thing)][1]

    def _imported(self, thing: Any) -> str | None:
        """The dotted name of something in NumPy, SciPy or the standard library."""
        if isinstance(thing, ModuleType):
            path = module = thing.__name__
        elif isinstance(getattr(thing, "__self__", None), np.ufunc):
            return f"{self.refer(thing.__self__, '')}.{thing.__name__}"
        else:
            name = getattr(thing, "__name__", "")
            homes = ["numpy", "operator", "scipy.special", getattr(thing, "__module__", None) or ""]
            loaded = [home for home in homes if home in sys.modules]
            module = next((h for h in loaded if vars(sys.modules[h]).get(name, homes) is thing), "")
            path = f"{module}.{name}"
        package = module.partition(".")[0]
        if package == "numpy":
            return "np" + path.removeprefix("numpy")
        if package != "scipy" and package not in sys.stdlib_module_names:
            return None
        self.imports.add(f"import {module}")
        self._uses.setdefault(package, 1)
        return path

    def _function(self, function: Any, name: str) -> str:
        tree = definition(function)
        if tree is None:
            raise ExportError(f"The source of {name} cannot be found. Define it in a file.")
        outside = function.__globals__ | inspect.getclosurevars(function).nonlocals
        inline_calls(tree, lambda name: notation_for(outside.get(name)))
        parts = list(ast.walk(tree))
        names = [part for part in parts if isinstance(part, ast.Name)]
        local = {part.id for part in names if not isinstance(part.ctx, ast.Load)}
        local |= {part.arg for part in parts if isinstance(part, ast.arg)}
        references = {}
        for used in dict.fromkeys(part.id for part in names):
            if used in outside and used not in local:
                reference = self.refer(outside[used], used)
                if reference in local:  # the function uses that name for something of its own
                    alias = self.fresh(f"_{reference}")
                    self.definitions.append(
                        f"def {alias}(*a, **k):\n    return {reference}(*a, **k)"
                    )
                    reference = alias
                references[used] = reference
        tree.name = name
        return ast.unparse(substitute(tree, references))

    def literal(self, value: Any) -> str:
        """An expression that makes ``value``."""
        if isinstance(value, np.dtype):
            return f"np.dtype({value.name!r})"
        if isinstance(value, np.ndarray | np.generic):
            return self._array(value)
        if isinstance(value, float) and not math.isfinite(value):
            return str(value).replace("inf", "np.inf").replace("nan", "np.nan")
        if value is None or type(value) in (bool, int, float, str, range):
            return repr(value)
        if value is ...:
            return "..."
        if isinstance(value, slice):
            return f"slice{self.literal((value.start, value.stop, value.step))}"
        if isinstance(value, dict):
            pairs = (f"{self.literal(key)}: {self.literal(item)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        if isinstance(value, list | tuple):
            items = ", ".join(map(self.literal, value))
            return (
                f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
            )
        if inspect.isfunction(value) or self._imported(value):
            return self.refer(value, value.__name__)
        raise ExportError(
            f"An op uses {type(value).__name__} {getattr(value, '__name__', '')!s:.60}".rstrip()
            + ", which cannot be written as plain NumPy. A custom op can be exported if it is a "
            "@tg.primitive that uses only NumPy, SciPy, numbers, arrays and plain functions."
        )

    def _array(self, array: Any) -> str:
        kind = f"np.{array.dtype.name}"
        if not array.ndim:
            return f"{kind}({self.literal(array.item())})"
        if not array.size or (array.size > 4 and (array == array.flat[0]).all()):
            fill = array.flat[0].item() if array.size else 0
            return f"np.full({array.shape}, {self.literal(fill)}, {kind})"
        if array.ndim == 1 and array.dtype.kind == "i" and (array == np.arange(array.size)).all():
            return f"np.arange({array.size}, dtype={kind})"
        if array.size > _MOST_ELEMENTS:
            raise ExportError(
                f"The function uses an array of shape {array.shape} that is not among its "
                "arguments, and is too large to write out. Pass it as an argument."
            )
        return f"np.array({self.literal(array.tolist())}, {kind})"
