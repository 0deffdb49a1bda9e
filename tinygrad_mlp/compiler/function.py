"""``tg.compile``, and what it returns."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, overload

import numpy as np

from tinygrad_mlp.compiler.frontend.arguments import is_array
from tinygrad_mlp.compiler.report import Report
from tinygrad_mlp.compiler.runtime.dispatch import Dispatcher, Strictness
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.support import tree

if TYPE_CHECKING:
    from tinygrad_mlp.nn import Module
    from tinygrad_mlp.stubs.calls import CompiledFunction, CompiledModule, Decorator, P, R


class Compiled:
    """A function that runs as native code where it can. Make one with ``tg.compile``."""

    # With ``__call__`` as a slot, a call goes straight to the dispatcher.
    __slots__ = (
        "__call__",
        "__dict__",
        "__weakref__",
        "_compile_settings",
        "_on_arguments",
        "_on_gathered_rows",
    )
    __call__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], strict: Strictness, warn: bool) -> None:
        run: Callable[..., Any]
        if isinstance(self, type(function)):
            self.__dict__ = vars(function)
            run = self._as_module
        else:
            functools.update_wrapper(self, function, updated=())
            run = function
        self._compile_settings = function, strict, warn
        name = getattr(function, "__name__", type(function).__name__)
        self._on_arguments = Dispatcher(run, name, strict, warn)
        self._on_gathered_rows = Dispatcher(functools.partial(_on_rows, run), name, strict, warn)
        self.__call__ = self._on_arguments.call

    def _as_module(self, *args: Any, **kwargs: Any) -> Any:
        """Call the module's own code on this object, so that its hooks are given this."""
        module: Any = self._compile_settings[0]
        kind: Any = type(module)
        if type(self).__bases__[1] is not kind or vars(self) is not vars(module):
            self.__class__, self.__dict__ = _also_compiled(kind), vars(module)
        return kind.__call__(self, *args, **kwargs)

    def report(self) -> Report:
        """How the latest call ran: which way, where it paused, and which ops were fused."""
        return Report.of(self._on_arguments.latest)

    def over_batches(self, arrays: Sequence[np.ndarray], rows: np.ndarray) -> Any:
        """Call the function once for each row of ``rows``, on ``array[row]`` of each array.

        Native code gathers the batches and runs all the calls in one go where it can. The results
        come back as NumPy arrays, stacked on a new first axis.
        """
        rows = np.ascontiguousarray(rows, np.int64)
        if rows.ndim != 2 or not len(rows):
            raise ValueError(f"rows must have the shape (steps, batch), not {rows.shape}.")
        self._on_arguments.reproducible = self._on_gathered_rows.reproducible = True
        in_place = all(is_array(array) and array.flags.c_contiguous for array in arrays)
        whole = [as_tensor(array) for array in arrays if in_place]
        pieces, done = [], 0
        while done < len(rows):
            if in_place:
                result = self._on_gathered_rows.call(as_tensor(rows[done]), *whole)
                self._on_arguments.latest = self._on_gathered_rows.latest
            else:
                result = self(*[as_tensor(array[rows[done]]) for array in arrays])
            pieces.append([np.asarray(as_tensor(x)._array)[None] for x in tree.leaves(result)])
            done += 1
            if in_place and done < len(rows):
                leaves = as_tensor(rows[done]), *whole
                count, stacks = self._on_gathered_rows.repeat(leaves, len(rows) - done)
                pieces += [stacks] if count else []
                done += count
        return tree.rebuild(result, map(np.concatenate, zip(*pieces, strict=True)))

    def _is_replayed(self, already: bool) -> bool:
        """Whether ``over_batches`` has given up on purity. A resumed job may ``already`` have."""
        dispatchers = self._on_arguments, self._on_gathered_rows
        impurity = self._on_arguments.impurity or self._on_gathered_rows.impurity
        for dispatcher in dispatchers if impurity or already else ():
            dispatcher.impurity = impurity or "it was not pure before the checkpoint"
        return bool(impurity or already)

    def __traced_as__(self) -> Callable[..., Any]:
        return self._compile_settings[0]

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce_ex__(self, protocol: Any) -> Any:
        function, strict, warn = self._compile_settings
        if isinstance(function, types.FunctionType):
            return vars(self)["__qualname__"]
        return functools.partial(compile, strict=strict, warn=warn), (function,)


@functools.cache
def _also_compiled(kind: type) -> type:
    return type(kind.__name__, (Compiled, kind), {"__slots__": (), "__module__": __name__})


def _compiled(function: Any, strict: Strictness, warn: bool) -> Compiled:
    """A compiled module is a module still, and shares its attributes with the plain one."""
    if isinstance(function, Compiled):
        function = function.__traced_as__()
    kind: Any = type(function)
    is_module = hasattr(kind, "named_parameters")
    return (_also_compiled(kind) if is_module else Compiled)(function, strict, warn)


def _on_rows(function: Callable[..., Any], rows: Tensor, *arrays: Tensor) -> Any:
    return function(*[array[rows] for array in arrays])


class TorchOptions(TypedDict, total=False):
    """The options of ``torch.compile``. Only ``disable`` has an effect."""

    backend: Any
    disable: bool
    dynamic: bool | None
    fullgraph: bool
    mode: str | None
    options: Any


@overload
def compile(
    function: Module,
    *,
    strict: Strictness = False,
    warn: bool = True,
    **options: Unpack[TorchOptions],
) -> CompiledModule: ...
@overload
def compile(
    function: Callable[P, R],
    *,
    strict: Strictness = False,
    warn: bool = True,
    **options: Unpack[TorchOptions],
) -> CompiledFunction[P, R]: ...
@overload
def compile(
    function: None = None,
    *,
    strict: Strictness = False,
    warn: bool = True,
    **options: Unpack[TorchOptions],
) -> Decorator: ...
def compile(
    function: Callable[..., Any] | None = None,
    *,
    strict: Strictness = False,
    warn: bool = True,
    **options: Unpack[TorchOptions],
) -> Any:
    """Run a function of tensors, or a module, as native code: ``@tg.compile``.

    A whole training step compiles, with its backward pass and update. The results and effects are
    the plain function's, to rounding. A pure function's Python is skipped. Any other is replayed:
    its Python runs on each call, and its arithmetic runs natively.

    Args:
        function: What to compile. Without it, the result is a decorator.
        strict: Raise a ``CompileError`` if this process cannot run native code. With "pure", also
            raise one instead of replaying.
        warn: Say once if this process cannot run native code, or if the function is too long.
        options: Those of ``torch.compile``. ``disable=True`` gives the function itself, and
            ``mode``, ``backend``, ``fullgraph``, ``dynamic`` and ``options`` have no effect.
    """
    if unknown := options.keys() - TorchOptions.__optional_keys__:
        raise TypeError(f"tg.compile got an unexpected keyword argument {min(unknown)!r}.")
    if function is None:
        return functools.partial(compile, strict=strict, warn=warn, **options)
    if not callable(function):
        raise TypeError(f"tg.compile needs a function or a module, not {type(function).__name__}.")
    return function if options.get("disable") else _compiled(function, strict, warn)
