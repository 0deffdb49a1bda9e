"""The short lists of what a pure function may reach. Whatever is not here is refused."""

from __future__ import annotations

import abc
import argparse
import builtins
import collections.abc
import dataclasses
import enum
import functools
import itertools
import math
import operator
import os
import reprlib
import sys
import sysconfig
import types
import typing
from collections.abc import Iterable
from typing import Any

import numpy as np

from tinygrad_mlp.interop.protocols import FUNCTIONS  # which fills it
from tinygrad_mlp.support.callsite import PACKAGE, is_ours
from tinygrad_mlp.support.locks import cached_property
from tinygrad_mlp.support.publishing import defining_module


class Trust(enum.Enum):
    """How much of a function has to be proved. It goes by the file that the code is from."""

    #: Every instruction, global and builtin must be safe.
    NONE = enum.auto()
    #: Our layers and optimisers call only what is safe, but what they read is guarded.
    LAYERS = enum.auto()
    #: The engine tells the trace all that it does. Only what it was handed is looked at.
    ENGINE = enum.auto()


_ENGINE = (
    "ops/",
    "core/",
    "functions/",
    "interop/",
    "trace/",
    "support/",
    "transforms/",
    "autograd/",
    "linalg.py",
    "numpy.py",
    "func.py",
    "compiler/function.py",
)
_LAYERS = ("nn/", "optim/", "distributions/")
INSTALLED = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), "<frozen")
# A scheduler is plain Python, and is judged as such, so that its reading of a rate is seen.
_PLAIN_PYTHON = ("optim/lr_scheduler/",)
# The mixins of ``collections.abc`` call only the methods of the container that inherits them.
_MIXINS = collections.abc.Mapping.get.__code__.co_filename
# These only keep a ``repr`` from calling itself without end, by a set of thread ids.
REPR_WRAPPERS = (
    reprlib.recursive_repr()(lambda self: "").__code__,
    dataclasses.make_dataclass("Empty", ()).__repr__.__code__,
)
# What these read is guarded as for any record.
_NAMESPACE_METHODS = (argparse.Namespace.__eq__.__code__, argparse.Namespace.__contains__.__code__)


@functools.lru_cache(maxsize=4096)
def trust_in_file(file: str) -> Trust:
    """The trust in the code of a source file."""
    path = file.removeprefix(PACKAGE).replace(os.sep, "/") if file.startswith(PACKAGE) else ""
    if path.startswith(_ENGINE) or file == enum.Enum.__new__.__code__.co_filename:
        return Trust.ENGINE
    is_layer = path.startswith(_LAYERS) and not path.startswith(_PLAIN_PYTHON)
    return Trust.LAYERS if is_layer or file == _MIXINS else Trust.NONE


def trust_in(code: types.CodeType) -> Trust:
    """The trust in a function's code."""
    file = code.co_filename
    # These only load a submodule on first use, which shows as a change to their module.
    is_loader = code.co_qualname == "__getattr__" and (file == np.__file__ or is_ours[file])
    is_known = is_loader or code in REPR_WRAPPERS or code in _NAMESPACE_METHODS
    return Trust.ENGINE if is_known else trust_in_file(file)


def is_foreign(file: str) -> bool:
    """Whether a file is neither the user's nor one whose names a message may show."""
    is_layer = trust_in_file(file) is Trust.LAYERS
    return not is_layer and (file.startswith(INSTALLED) or is_ours[file])


def file_of(kind: type) -> str:
    """The file that a class says it is from. A class that lies about it only gets more guards."""
    name = defining_module(kind, vars(kind).get("__module__", ""))
    if name == "collections.abc":
        return _MIXINS
    module = sys.modules.get(name)
    return vars(module).get("__file__") or "" if type(module) is types.ModuleType else ""


def _ids(*things: Any) -> frozenset[int]:
    return frozenset(map(id, things))


def _named(module: Any, names: str) -> list[Any]:
    return [getattr(module, name) for name in names.split()]


def _public(module: Any) -> list[Any]:
    return [thing for name, thing in vars(module).items() if name[0] != "_" and callable(thing)]


# Values

_NUMPY_NUMBERS = [kind for kind in np.sctypeDict.values() if issubclass(kind, np.number | np.bool_)]
IMMUTABLE = frozenset(
    [type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range]
    + _NUMPY_NUMBERS
    + [type(np.dtype(kind)) for kind in _NUMPY_NUMBERS]
)
"""The exact types whose instances hold nothing and never change."""

PARTS: dict[type, tuple[str, ...]] = {
    slice: ("start", "stop", "step"),
    property: ("fget", "fset", "fdel"),
    enum.property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    types.MethodType: ("__func__", "__self__"),
    types.UnionType: ("__args__",),
    functools.cached_property: ("func",),  # noqa: TID251
    cached_property: ("func",),
    type(vars(collections.namedtuple("Single", "field"))["field"]): (),
}
"""The exact types that only pass calls on, and the attributes that say to what."""

CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)

BASES = _ids(
    *(object, int, float, str, types.SimpleNamespace, functools.partial, typing.Generic),
    *(*CONTAINERS, collections.OrderedDict, collections.defaultdict),
)
"""The classes written in C that an object may be an instance of, directly or by inheritance."""

NAMESPACES = (types.SimpleNamespace, argparse.Namespace)


def is_record(kind: type) -> bool:
    """Whether ``==`` and ``repr`` go through the attributes of an instance. See ``Names``."""
    return dataclasses.is_dataclass(kind) or issubclass(kind, NAMESPACES)


METACLASSES = _ids(type, abc.ABCMeta, enum.EnumType)

# Callables

_EXCEPTIONS = [x for x in _public(builtins) if isinstance(x, type) and issubclass(x, BaseException)]
_BUILTINS = """abs all any bool bytes callable chr complex dict divmod enumerate filter float
    frozenset int isinstance issubclass iter len list map max min next object ord pow range reversed
    round set slice sorted sum super tuple zip"""
_NUMPY = """arange argwhere array array_equal asarray ascontiguousarray diag dtype eye finfo full
    full_like identity iinfo indices isscalar ix_ linspace logspace meshgrid ndarray ndim ones
    ones_like result_type shape size tri tril_indices triu_indices zeros zeros_like floating integer
    number generic"""

NUMPY = _ids(
    *_named(np, _NUMPY),
    *FUNCTIONS,
    *_NUMPY_NUMBERS,
    *[thing for thing in vars(np).values() if type(thing) is np.ufunc],
    np.linalg.LinAlgError,
)
"""NumPy's functions of their arguments alone. They may call the methods that arrays have."""

REFLECTIVE = _ids(
    *(getattr, hasattr, setattr, delattr, vars, operator.attrgetter, operator.methodcaller),
    *(dataclasses.asdict, dataclasses.astuple, dataclasses.fields),
)
"""These can read attributes that no code names."""

FORMATTING = _ids(str, repr, ascii, format, operator.mod, operator.imod)
BY_IDENTITY = _ids(type, operator.is_, operator.is_not)

CALLABLES = _ids(
    *_named(builtins, _BUILTINS),
    *_EXCEPTIONS,
    *_public(math),
    *_public(operator),
    *_public(itertools),
    functools.reduce,
).union(BASES, METACLASSES, NUMPY, REFLECTIVE, FORMATTING)
"""The ids of the functions and classes that need no looking into."""

# Names of attributes


def _special(names: str, prefixes: Iterable[str] = ("",)) -> set[str]:
    return {f"__{prefix}{name}__" for name in names.split() for prefix in prefixes}


PROTOCOL = _special(
    "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor", ("", "r", "i")
) | _special(
    """abs neg pos invert eq ne lt le gt ge bool int float index round floor ceil trunc len iter
    next reversed contains getitem setitem delitem missing call enter exit get set delete getattr
    getattribute setattr delattr init new post_init class name repr str format dict"""
)
"""The special names that a pure function may spell. Others lead to frames, globals or modules."""

FORBIDDEN = {
    *[name for name in dir(types.GeneratorType) if name.startswith("gi_")],
    *("tb_frame", "tb_next"),
    *("tofile", "fromfile", "dump", "ctypes", "buffer_info"),  # files and addresses
    *("_array", "_node", "_alias", "grad_fn"),  # what the trace does not follow of a tensor
}
"""The ordinary names that lead from an allowed type to something that is not."""

METADATA = {"_abc_impl"} | _special(
    """module qualname doc annotations annotate annotate_func annotations_cache dict weakref slots
    wrapped firstlineno static_attributes orig_bases parameters type_params abstractmethods
    dataclass_fields dataclass_params classcell classdictcell objclass slotnames builtins spec
    loader path file cached package all warningregistry init_subclass set_name class_getitem
    subclasshook reduce reduce_ex getstate setstate getnewargs getnewargs_ex copy deepcopy replace
    dir signature text_signature aenter aexit aiter anext await"""
)
"""The special names that neither the known instructions nor the allowed callables look at."""

CONSTRUCTORS = _special("new init post_init del")
TEXT = _special("repr str format")
SETTERS = _special("setattr delattr")
DUCK_TYPED = ("keys", "dtype", "shape", "ndim", "to_numpy")
"""What ``dict``, ``**`` and conversion to an array or a tensor may ask of any object."""
