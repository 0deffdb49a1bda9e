"""Ways for Python code to reach a value, and to change what it finds. They can be chained.

Each holder wraps a value. ``read`` is the expression that gets it out of ``{0}`` again, and
``write`` the statement that puts ``{1}`` in its place.
"""

# ruff: noqa: F401  (the texts below use these modules)

import abc
import argparse
import array
import collections
import contextvars
import ctypes
import dataclasses
import enum
import functools
import importlib
import io
import itertools
import multiprocessing
import operator
import os
import queue
import sys
import threading
import types
import weakref
from typing import NamedTuple

import numpy as np
import pandas as pd

import tinygrad_mlp as tg
from tinygrad_mlp import nn


class Holder(NamedTuple):
    make: str
    read: str
    write: str
    #: Whether a function that reads it has to compile.
    pure: bool = True


def new_class(*bases, **entries):
    return type("Made", bases, entries)


def with_attribute(thing, value, name="value"):
    object.__setattr__(thing, name, value)
    return thing


def module(value, name=None):
    made = types.ModuleType(name or f"settings{next(_numbers)}")
    made.value = value
    if name is None:
        sys.modules[made.__name__] = made
    return made


_numbers = itertools.count()


class Box:
    def __init__(self, value):
        self.value = value

    def get(self):
        return self.value

    def __call__(self):
        return self.value

    def __getitem__(self, key):
        return self.value

    def __iter__(self):
        yield self.value

    def __enter__(self):
        return self.value

    def __exit__(self, *exception):
        pass

    @property
    def shown(self):
        return self.value

    def unused(self):
        print(os.environ)


class Plain:
    __match_args__ = ("value",)

    def __init__(self, value):
        self.value = value


class Derived(Box):
    def get(self):
        return super().get()


class Abstract(abc.ABC, Plain):
    pass


class Slotted:
    __slots__ = ("__weakref__", "value")


class Forwarding:
    def __init__(self, value):
        self.table = {"anything": value}

    def __getattr__(self, name):
        return self.table[name]


class Descriptor:
    def __init__(self, value):
        self.kept = value

    def __get__(self, instance, owner):
        return self.kept


class Cached(Plain):
    @functools.cached_property
    def cached(self):
        return self.value


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


@dataclasses.dataclass
class Settings:
    value: object
    log: object = None


@dataclasses.dataclass(order=True)
class Ordered:
    value: object


class Pair(NamedTuple):
    first: object
    second: int = 0


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


def closure(value):
    return lambda: value


def with_default(value):
    return lambda found=value, *, named=value: (found, named)


def with_global(value):
    return eval("lambda: FOUND", {"FOUND": value})


def importing(value, statement, expression):
    package = module(None)
    package.__path__, package.config = [], module(value)
    sys.modules[f"{package.__name__}.config"] = package.config
    names = {"__package__": package.__name__}
    source = f"def read():\n {statement}\n return {expression}".replace("PACKAGE", package.__name__)
    exec(source, names)
    return with_attribute(names["read"], package.config, "config")


def matched(thing):
    match thing:
        case Plain(found):
            return found


def entered(thing):
    with thing as found:
        return found


def caught(thing):
    try:
        raise ValueError(thing.value)
    except ValueError as error:
        return error.args[0]


def reorder(ordered, value):
    ordered[last := next(reversed(ordered))] = value
    ordered.move_to_end(last, last=False)


def rename(thing, value):
    """Leave the number of attributes as it is."""
    vars(thing).pop("spare", None)
    thing.value = value


def variable(value):
    made = contextvars.ContextVar("made")
    made.set(value)
    return made


def filled(container, value):
    container.put(value)
    return container


def assigned(thing, value):
    thing.value = value
    return thing


def objects(value):
    made = np.empty(1, object)
    made[0] = value
    return made


def refilled(stream, number):
    stream.seek(0)
    stream.write(str(number))
    return stream


def patched(number):
    kind = new_class(nn.LeakyReLU)
    return kind(number)


SET, ITEM = "{0}.value = {1}", "{0}[0] = {1}"

#: These hold anything.
HOLDERS = {
    "list": Holder("[{}]", "{0}[0]", ITEM),
    "list that grows": Holder("[{}]", "{0}[-1]", "{0}.append({1})"),
    "dict": Holder("{{0: {}}}", "{0}[0]", ITEM),
    "dict's order": Holder("{{0: {}}}", "[*{0}.values()][-1]", "{0}[len({0})] = {1}"),
    "bound dict method": Holder("{{0: {}}}.get", "{0}(0)", "{0}.__self__[0] = {1}"),
    "tuple": Holder("([{}],)", "{0}[0][0]", "{0}[0][0] = {1}"),
    "named tuple": Holder("Pair([{}])", "{0}.first[0]", "{0}.first[0] = {1}"),
    "deque": Holder("collections.deque([{}], 1)", "{0}[0]", "{0}.append({1})"),
    "ordered dict": Holder(
        "collections.OrderedDict(dict.fromkeys('ab', {}))",
        "next(iter({0}.values()))",
        "reorder({0}, {1})",
    ),
    "default factory": Holder(
        "collections.defaultdict(closure({}))",
        "{0}.default_factory()",
        "{0}.default_factory = closure({1})",
    ),
    "mapping proxy": Holder("types.MappingProxyType({{0: [{}]}})", "{0}[0][0]", "{0}[0][0] = {1}"),
    "dict subclass": Holder("AttributeDict(value={})", "{0}.value", "{0}['value'] = {1}"),
    "list's attribute": Holder("with_attribute(new_class(list)(), {})", "{0}.value", SET),
    "float's attribute": Holder("with_attribute(new_class(float)(), {})", "{0}.value", SET),
    "parsed arguments": Holder("argparse.Namespace(value={}, log=sys.stdout)", "{0}.value", SET),
    "settings beside a file": Holder("Settings({}, sys.stdout)", "{0}.value", SET),
    "namespace": Holder("types.SimpleNamespace(value={})", "{0}.value", SET),
    "attribute": Holder("Box({})", "{0}.value", SET),
    "replaced __dict__": Holder("Box({})", "{0}.value", "{0}.__dict__ = dict(value={1})"),
    "method": Holder("Box({})", "{0}.get()", SET),
    "bound method": Holder("Box({}).get", "{0}()", "{0}.__self__.value = {1}"),
    "shadowed method": Holder("Box({})", "{0}.get()", "{0}.get = closure({1})"),
    "super": Holder("Derived({})", "{0}.get()", SET),
    "call": Holder("Box({})", "{0}()", SET),
    "subscript": Holder("Box({})", "{0}['any']", SET),
    "generator method": Holder("Box({})", "[*{0}][0]", SET),
    "with": Holder("Box({})", "entered({0})", SET),
    "except": Holder("Box({})", "caught({0})", SET),
    "property": Holder("Box({})", "{0}.shown", SET),
    "cached property": Holder("Cached({})", "{0}.cached", "{0}.cached = {1}", pure=False),
    "slot": Holder("with_attribute(Slotted(), {})", "{0}.value", SET),
    "abstract class": Holder("Abstract({})", "{0}.value", SET),
    "dataclass": Holder("Frozen({})", "{0}.value", "with_attribute({0}, {1})"),
    "enum": Holder("enum.Enum('Mode', dict(A=[{}])).A", "{0}.value[0]", "{0}.value[0] = {1}"),
    "__getattr__": Holder("Forwarding({})", "{0}.anything", "{0}.table['anything'] = {1}"),
    "class": Holder("new_class(value=[{}])", "{0}.value[0]", "{0}.value = [{1}]"),
    "base class": Holder(
        "new_class(new_class(value=[{}]))()", "{0}.value[0]", "type({0}).__base__.value = [{1}]"
    ),
    "overriding class": Holder(
        "new_class(new_class(value=[{}]))()", "{0}.value[0]", "type({0}).value = [{1}]"
    ),
    "overriding instance": Holder(
        "with_attribute(new_class(value=[{}])(), 0, 'spare')", "{0}.value[0]", "rename({0}, [{1}])"
    ),
    "assigned __class__": Holder(
        "new_class(value=[{}])()", "{0}.value[0]", "{0}.__class__ = new_class(value=[{1}])"
    ),
    "assigned __bases__": Holder(
        "new_class(new_class(value=[{}]))()",
        "{0}.value[0]",
        "type({0}).__bases__ = (new_class(value=[{1}]),)",
    ),
    "metaclass": Holder(
        "new_class(type, value=[{}])('Made', (), {{}})", "{0}.value[0]", "type({0}).value = [{1}]"
    ),
    "descriptor": Holder(
        "new_class(value=Descriptor({}))()", "{0}.value", "vars(type({0}))['value'].kept = {1}"
    ),
    "added __getattribute__": Holder(
        "with_attribute(new_class()(), {})",
        "{0}.value",
        "type({0}).__getattribute__ = lambda self, name, found={1}: found",
    ),
    "getattr": Holder("Box({})", "getattr({0}, 'value', None)", SET),
    "computed getattr": Holder("Plain({})", "getattr({0}, 'VALUE'.lower())", SET),
    "vars": Holder("Plain({})", "[*vars({0}).values()][0]", SET),
    "__dict__": Holder("Plain({})", "{0}.__dict__['VALUE'.lower()]", SET),
    "attrgetter": Holder("Plain({})", "operator.attrgetter('value')({0})", SET),
    "kept attrgetter": Holder(
        "(operator.attrgetter('value'), Plain({}))",
        "(lambda f, x: f(x))(*{0})",
        "{0}[1].value = {1}",
    ),
    "match": Holder("Plain({})", "matched({0})", SET),
    "closure": Holder("closure({})", "{0}()", "{0}.__closure__[0].cell_contents = {1}"),
    "default": Holder("with_default({})", "{0}()[0]", "{0}.__defaults__ = ({1},)"),
    "keyword default": Holder("with_default({})", "{0}()[1]", "{0}.__kwdefaults__['named'] = {1}"),
    "global": Holder("with_global({})", "{0}()", "{0}.__globals__['FOUND'] = {1}"),
    "function's attribute": Holder("with_attribute(lambda: 0, {})", "{0}.value", SET),
    "compiled function's attribute": Holder(
        "with_attribute(tg.compile(lambda: 0), {})", "{0}.value", SET
    ),
    "decorated function": Holder(
        "tg.no_grad(closure({}))", "{0}()", "{0}.__wrapped__.__closure__[0].cell_contents = {1}"
    ),
    "partial": Holder("functools.partial(dict, a={})", "{0}()['a']", "{0}.keywords['a'] = {1}"),
    "module": Holder("module({})", "{0}.value", SET),
    "module named like a standard one": Holder("module({}, 'code')", "{0}.value", SET),
    "module named like ours": Holder("module({}, 'tinygrad_mlp.config')", "{0}.value", SET),
    "getattr of a module": Holder("module({})", "getattr({0}, 'VALUE'.lower())", SET),
    "relative import": Holder(
        "importing({}, 'from . import config', 'config.value')", "{0}()", "{0}.config.value = {1}"
    ),
    "dotted import": Holder(
        "importing({}, 'import PACKAGE.config', 'PACKAGE.config.value')",
        "{0}()",
        "{0}.config.value = {1}",
    ),
    "import as": Holder(
        "importing({}, 'import PACKAGE.config as c', 'c.value')", "{0}()", "{0}.config.value = {1}"
    ),
    "import of a value": Holder(
        "importing({}, 'from PACKAGE.config import value', 'value')",
        "{0}()",
        "{0}.config.value = {1}",
    ),
    "layer's attribute": Holder("with_attribute(nn.ReLU(), {})", "{0}.value", SET),
    "parameter's attribute": Holder("with_attribute(nn.Parameter(), {})", "{0}.value", SET),
    "tensor's attribute": Holder("with_attribute(tg.ones(1), {})", "{0}.value", SET),
    # What follows cannot be followed.
    "__globals__": Holder(
        "with_global({})", "{0}.__globals__['FOUND']", "{0}.__globals__['FOUND'] = {1}", False
    ),
    "__globals__ by name": Holder(
        "with_attribute(with_global(0), {})",
        "getattr({0}, '__globals__'[:]).get('LATER', {0}.value)",
        "{0}.__globals__['LATER'] = {1}",
        False,
    ),
    "sys.modules": Holder("module({})", "sys.modules[{0}.__name__].value", SET, False),
    "import_module": Holder(
        "module({})", "importlib.import_module({0}.__name__).value", SET, False
    ),
    "eval": Holder("Box({})", "eval('box.value', dict(box={0}))", SET, False),
    "thread": Holder("assigned(threading.local(), {})", "{0}.value", SET, False),
    "context": Holder("variable({})", "{0}.get()", "{0}.set({1})", False),
    "queue": Holder("filled(queue.Queue(), {})", "{0}.queue[-1]", "{0}.put({1})", False),
    "exception": Holder("ValueError({})", "{0}.args[0]", "{0}.args = ({1},)", False),
    "object array": Holder("objects({})", "{0}[0]", ITEM, False),
    "weak reference": Holder(
        "(box := Box({}), weakref.ref(box))", "{0}[1]().value", "{0}[0].value = {1}", False
    ),
    "cache": Holder(
        "functools.cache(Box({}))",
        "{0}()",
        "{0}.__wrapped__.value = {1}; {0}.cache_clear()",
        False,
    ),
}


#: These hold a whole number from 1 to 9.
ENDS = {
    "nothing": Holder("[{}]", "{0}[0]", ITEM),
    "set": Holder("{{{}}}", "max({0})", "{0}.clear(); {0}.add({1})"),
    "array": Holder("np.full(2, {})", "int({0}[1])", "{0}[1] = {1}"),
    "array's base": Holder("np.full(2, {})[:1]", "int({0}.base[1])", "{0}.base[1] = {1}"),
    "array's shape": Holder(
        "np.zeros(2520).reshape({}, -1)", "len({0})", "{0}.resize({1}, 2520 // {1})"
    ),
    "array module": Holder("array.array('i', [{}])", "{0}[0]", ITEM),
    "bytearray": Holder("bytearray([{}])", "{0}[0]", ITEM),
    "tensor": Holder("tg.tensor([{}])", "{0}[0]", ITEM),
    "tensor's name": Holder("tg.tensor(0.0, name={})", "int({0}.name)", "{0}.name = {1}"),
    "function's name": Holder(
        "with_attribute(lambda: 0, str({}), '__name__')",
        "int({0}.__name__)",
        "{0}.__name__ = str({1})",
    ),
    "class's name": Holder(
        "type(str({}), (), {{}})", "int({0}.__name__)", "{0}.__name__ = str({1})"
    ),
    "code": Holder(
        "eval('lambda: {}')", "{0}()", "{0}.__code__ = eval('lambda: %d' % {1}).__code__"
    ),
    "str.format": Holder("Plain({})", "int('{{0.value}}'.format({0}))", SET),
    "repr": Holder("Frozen({})", "int(repr({0})[-2])", "with_attribute({0}, {1})"),
    "percent": Holder("Frozen({})", "int(('%s' % {0})[-2])", "with_attribute({0}, {1})"),
    "equality": Holder("Frozen({})", "1 + ({0} == Frozen(2))", "with_attribute({0}, {1})"),
    "order of records": Holder(
        "(Ordered({}), Ordered(2))", "1 + (min({0}) is {0}[1])", "{0}[0].value = {1}"
    ),
    "repr of a namespace": Holder("types.SimpleNamespace(value={})", "int(repr({0})[-2])", SET),
    "equal namespaces": Holder(
        "[types.SimpleNamespace(value=n) for n in ({}, 2)]",
        "{0}.count({0}[1])",
        "{0}[0].value = {1}",
    ),
    "equal parsed arguments": Holder(
        "[argparse.Namespace(value=n) for n in ({}, 2)]", "{0}.count({0}[1])", "{0}[0].value = {1}"
    ),
    "a namespace and a new one": Holder(
        "argparse.Namespace(value={})", "1 + ({0} == argparse.Namespace(value=2))", SET
    ),
    "a simple namespace and a new one": Holder(
        "types.SimpleNamespace(value={})", "1 + ({0} == types.SimpleNamespace(value=2))", SET
    ),
    "activation": Holder("nn.LeakyReLU({})", "{0}(-tg.ones(()))", "{0}.negative_slope = {1}"),
    "loss": Holder(
        "nn.HuberLoss(delta={})", "{0}(tg.zeros(1), tg.ones(1) * 20)", "{0}.delta = {1}"
    ),
    "derived layer": Holder("patched({})", "{0}(-tg.ones(()))", "{0}.negative_slope = {1}"),
    "patched layer": Holder(
        "patched({})", "{0}(-tg.ones(()))", "type({0}).forward = lambda self, x, n={1}: x * n"
    ),
    "primitive on arrays": Holder("tg.primitive(Box({}))", "{0}()", "{0}.__wrapped__.value = {1}"),
    "memoryview": Holder("memoryview(bytearray([{}]))", "{0}[0]", ITEM, False),
    "ctypes": Holder("ctypes.c_int({})", "{0}.value", SET, False),
    "shared memory": Holder("multiprocessing.Value('i', {})", "{0}.value", SET, False),
    "stream": Holder("io.StringIO('{}')", "int({0}.getvalue())", "refilled({0}, {1})", False),
    "iterator": Holder("itertools.count({})", "next({0})", "next({0})", False),
    "series": Holder("pd.Series([{}])", "int({0}.sum())", "{0}.iloc[0] = {1}", False),
    "NumPy's generator": Holder(
        "np.random.default_rng({})", "int({0}.integers(99))", "pass", False
    ),
}

#: How the function gets the outermost holder, which is ``root`` where it is defined.
ENTRANCES = {
    "global": "def f(x, given):\n {}",
    "closure": "def outer(root):\n def f(x, given):\n  {}\n return f\nf = outer(root)",
    "default": "def f(x, given, root=root):\n {}",
    "argument": "def f(x, root):\n {}",
    "builtin": "__builtins__ = dict(__builtins__, root=root)\ndel root\ndef f(x, given):\n {}",
}
