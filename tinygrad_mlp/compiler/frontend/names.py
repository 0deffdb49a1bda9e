"""Which attributes a function may read, going by the names in all the code that it can run."""

from __future__ import annotations

import re
import types
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from tinygrad_mlp.compiler.frontend import allowed
from tinygrad_mlp.compiler.frontend.allowed import Trust
from tinygrad_mlp.compiler.frontend.bytecode import CodeSummary
from tinygrad_mlp.compiler.frontend.facts import Fact
from tinygrad_mlp.compiler.frontend.refusal import Refusal
from tinygrad_mlp.support.callsite import PACKAGE, Position, Site, is_ours

_REFLECTIVE_METHODS = ("__dict__", "__getattribute__", "__getattr__", *allowed.SETTERS)
_ON_DEMAND = allowed.CONSTRUCTORS | allowed.TEXT | allowed.SETTERS


def _package(file: str) -> str:
    return re.split(r"[\\/]", file.removeprefix(PACKAGE))[0]


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _is_our_property(thing: Any) -> bool:
    getter = thing.fget if type(thing) is property else None
    return type(getter) is types.FunctionType and is_ours[getter.__code__.co_filename]


class AttributeSet:
    """The attributes of an instance of ``owner``, or of ``owner`` itself, not yet within reach."""

    def __init__(self, owner: type, facts: list[Fact]) -> None:
        self.owner, self.is_record = owner, allowed.is_record(owner)
        self.waiting = [fact for fact in facts if fact.key not in allowed.METADATA]
        files = {file: allowed.trust_in_file(file) for file in map(allowed.file_of, owner.__mro__)}
        #: The engine's code is not read, so it may use any attribute of its own classes.
        self.of_engine = Trust.ENGINE in files.values()
        #: The layers use names only on instances of the classes in their own package.
        self.packages = {_package(file) for file, trust in files.items() if trust is Trust.LAYERS}


class Names:
    """What the code that has been read so far may ask of an object."""

    def __init__(self) -> None:
        self._of_anything: dict[str, Position | None] = dict.fromkeys(allowed.DUCK_TYPED)
        self._of_package: dict[str, set[str]] = defaultdict(set)
        #: The classes, and packages of ours, whose instances may have all their attributes read.
        self._listed: set[Any] = set()
        self._constructed: set[type] = set()
        self._records: set[Any] = set()
        self._constructs_any = False
        #: Where the user's code can first read data by a computed name, or call a method by one.
        self._reads_any: Position | None = None
        self._calls_any = False
        self._strings: set[str] = set()
        #: The attributes that some code sets.
        self.stored: set[str] = set()

    def add_code(
        self, function: types.FunctionType, summary: CodeSummary, caller: Position | None
    ) -> None:
        """Add the names in a function that is not trusted. Messages give ``caller``, if any."""
        for name, position in summary.names.items():
            # A base's constructor comes with the class itself.
            if name not in allowed.CONSTRUCTORS or function.__code__.co_name != name:
                self.add(name, caller or position)
        self._strings |= summary.strings
        self.stored |= summary.stores
        if summary.stores:
            self._of_anything.update(dict.fromkeys(allowed.SETTERS))
        if summary.formats:
            self.add_formatting(caller or summary.formats)
        if summary.matches_class:
            self.add_reflection(caller or summary.matches_class, calls=False)

    def add_layer_code(self, function: types.FunctionType, summary: CodeSummary) -> None:
        """Add the names in a function of our layers or optimisers."""
        code, package = function.__code__, _package(function.__code__.co_filename)
        names = {*summary.names, *(name for r in summary.references for name in r.attributes)}
        self._of_package[package] |= names - allowed.CONSTRUCTORS
        self._of_package[package] |= allowed.SETTERS if summary.stores else set()
        self.stored |= summary.stores
        builtins = {r.name for r in summary.references if not r.by_constant}
        reflects = "__dict__" in names or not builtins.isdisjoint(("vars", "getattr"))
        if reflects and code.co_name not in _REFLECTIVE_METHODS:  # those get a name from code
            owner = function.__globals__.get(code.co_qualname.partition(".")[0])
            self._listed.add(owner if isinstance(owner, type) else package)

    def add(self, name: str, position: Position | None) -> None:
        """The user's code may read this attribute of anything."""
        if name in allowed.FORBIDDEN or (_is_special(name) and name not in allowed.PROTOCOL):
            raise Refusal(
                f"it uses .{name}, which is not followed", position and Site.at(*position)
            )
        self._of_anything.setdefault(name, position)
        if name == "__class__":
            self.add_construction(None)
        elif name in _REFLECTIVE_METHODS or name in ("format", "format_map"):
            self.add_reflection(position, calls=name in _REFLECTIVE_METHODS)

    def add_string(self, text: str) -> None:
        """This text is within reach, and so could be used as a name."""
        self._strings.add(text)

    def add_formatting(self, position: Position | None) -> None:
        """The user's code may turn anything into text."""
        for name in allowed.TEXT:
            self._of_anything.setdefault(name, position)

    def add_reflection(self, position: Position | None, calls: bool) -> None:
        """The user's code may read any attribute of anything, and perhaps call it."""
        self._reads_any = self._reads_any or position or (self.add.__code__, 0)
        self._calls_any |= calls
        self.add_formatting(position)
        if calls:
            self._of_anything.update(dict.fromkeys(allowed.SETTERS))

    def add_construction(self, kind: type | None) -> None:
        """The code may make an instance of ``kind``; or, with None, of any class within reach."""
        if kind is None:
            self._constructs_any = True
        else:
            self._constructed.add(kind)
            self._listed.update(allowed.NAMESPACES if issubclass(kind, allowed.NAMESPACES) else ())

    def add_record(self, kind: type, attributes: Iterable[Any]) -> None:
        """A record is within reach. ``==`` reads its attributes, if there is another like it."""
        is_namespace = issubclass(kind, allowed.NAMESPACES)
        form = frozenset(attributes) if is_namespace else kind
        if form in self._records:
            self._listed.update(allowed.NAMESPACES if is_namespace else [kind])
        self._records.add(form)

    def user_may_read(self, name: str) -> bool:
        """Whether code other than that of our layers may read this attribute."""
        return self._reads_any is not None or name in self._of_anything

    def is_named(self, name: str) -> bool:
        """Whether code other than that of our layers spells this attribute."""
        return name in self._of_anything

    def may_set(self, name: str) -> bool:
        """Whether the code may set this attribute."""
        return self._calls_any or name in self.stored

    def check_strings(self) -> None:
        """Where names are computed, each text within reach counts as the names in it."""
        while self._reads_any and self._strings:
            for name in re.findall(r"(?:^|\.)(\w+)", self._strings.pop()):
                self.add(name, self._reads_any)

    def take(self, space: AttributeSet) -> list[tuple[Fact, Position | None]]:
        """Take out the attributes that are now within reach, each with a line that names it."""
        if not space.waiting:
            return []
        keys = {fact.key for fact in space.waiting}
        named = keys.intersection(self._of_anything)
        named.update(*[keys & self._of_package[package] for package in space.packages])
        every_method = space.of_engine or self._calls_any
        constructed = self._constructs_any or space.owner in self._constructed
        all_data = (
            self._reads_any
            or not self._listed.isdisjoint((*space.packages, *space.owner.__mro__))
            or (space.is_record and (constructed or "__repr__" in self._of_anything))
        )

        def within_reach(fact: Fact) -> bool:
            name = fact.key
            if name in named:
                return True
            if name in _ON_DEMAND:
                return constructed and name in allowed.CONSTRUCTORS
            is_data = type(fact.value) not in (types.FunctionType, staticmethod, classmethod)
            if _is_our_property(fact.value) and not self._reads_any:
                return every_method  # our layers read their own properties only by name
            # Python calls methods such as __call__ and __getitem__ without naming them.
            return bool(every_method or (all_data and is_data) or _is_special(name))

        taken, waiting = [], []
        for fact in space.waiting:
            if within_reach(fact):
                taken.append((fact, self._of_anything.get(fact.key) or self._reads_any))
            else:
                waiting.append(fact)
        space.waiting = waiting
        return taken
