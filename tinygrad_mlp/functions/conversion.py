"""Taking values out of a tensor, as Python numbers, arrays or text."""

from __future__ import annotations

import contextlib
import inspect
import math
import traceback
from collections.abc import Collection, Iterable, Iterator
from contextvars import ContextVar
from itertools import takewhile
from typing import Any

import numpy as np

from tinygrad_mlp.core.backward import reverse_order
from tinygrad_mlp.core.cuts import DroppedGradient, note_cut
from tinygrad_mlp.core.dtypes import get_default_dtype
from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.modes import active_trace, check_thread, grad_enabled
from tinygrad_mlp.core.node import Node
from tinygrad_mlp.core.storage import lend
from tinygrad_mlp.core.tensor import Tensor, as_tensor, method
from tinygrad_mlp.functions.registry import public

#: The nodes that the running transforms differentiate with respect to. Their functions may hand
#: work to other threads, so these are of the whole process.
_variables: set[Node] = set()
_is_differentiating = ContextVar("is_differentiating", default=False)

_LIBRARIES = ("tinygrad_mlp.", "numpy.", "scipy.")
_INSTEAD_OF = {
    "scipy.stats": "tg.distributions, as in Normal(loc, scale).log_prob(x) for norm.logpdf",
    "scipy.special": "tg.logsumexp (or np.logaddexp.reduce), tg.softmax or tg.special",
    "scipy.linalg": "np.linalg or tg.linalg, which has solve_triangular and matrix_exp",
    "scipy.signal": "np.convolve, or tg.nn.functional.conv1d and conv2d",
    "scipy.spatial": "tg.cdist",
    "scipy.interpolate": "np.interp",
    "scipy.integrate": "np.trapezoid, or a solver written with tg.scan",
    "scipy": "NumPy's functions, or give it a derivative with tg.primitive",
}


@contextlib.contextmanager
def differentiating(variables: Iterable[Tensor | None]) -> Iterator[None]:
    """Within the block, nothing that depends on ``variables`` may become a float unasked."""
    nodes = {x._leaf() for x in variables if x is not None} - _variables
    token = _is_differentiating.set(True)
    try:
        _variables.update(nodes)
        yield
    except ValueError as error:  # in ``array[i] = x``, NumPy hides our error behind its own
        if isinstance(error.__cause__, DroppedGradient):
            raise error.__cause__.with_traceback(error.__traceback__) from None
        raise
    finally:
        _variables.difference_update(nodes)
        _is_differentiating.reset(token)


def is_differentiating() -> bool:
    """Whether a transform is running its function."""
    return _is_differentiating.get()


def depends_on(x: Tensor, nodes: Collection[Node]) -> bool:
    """Whether the gradient of ``x`` flows to one of ``nodes``."""
    return bool(nodes and x.requires_grad and reverse_order([x._leaf()], nodes))


print_options: dict[str, Any] = {"precision": 4}
"""What ``set_printoptions`` has chosen, as arguments of ``np.array2string``."""


def _number(self: Tensor, how: str, kind: str = "values") -> Any:
    if self._array.size != 1:
        raise ShapeError(
            f"{how} needs a tensor with one element, but this one has shape {self.shape}. "
            "Reduce it first, with .sum(), .mean(), .any() or .all(), or use .tolist()."
        )
    return self._peek(how, kind).item()


@method
def numpy(self: Tensor, *, force: bool = False) -> np.ndarray:
    """An array on the same memory. Gradients do not flow through it."""
    check_thread(self)
    trace = active_trace.get()
    return lend(self) if trace is None else trace.lend(self)


@method
def __array__(self: Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    whole_numbers = dtype is not None and np.dtype(dtype).kind in "biu"  # these have no gradient
    if self.requires_grad and grad_enabled.get() and not whole_numbers:
        raise RuntimeError(
            f"Turning this tensor into an array would drop its gradient. {_what_to_use()} If no "
            "gradient should flow, use .detach()."
        )
    return np.array(self._peek("np.array()") if copy else self.numpy(), dtype, copy=copy)


def _what_to_use() -> str:
    """The differentiable form of the call that asked for an array."""
    stack = traceback.walk_stack(inspect.currentframe())
    callers = (frame.f_globals.get("__name__", "") for frame, _ in stack)
    libraries = list(takewhile(lambda name: name.startswith(_LIBRARIES), callers))
    for package, advice in _INSTEAD_OF.items():
        if any(name.startswith(package) for name in libraries):
            return f"{package} works on arrays only: use {advice}."
    return (
        "For np.array([t, u]) or a buffer to write into, use tg.stack, or import "
        "tinygrad_mlp.numpy as np. For array.dot(t), write array @ t or np.dot(array, t)."
    )


@method
def __dlpack__(self: Tensor, **options: Any) -> Any:
    if self.requires_grad:
        raise BufferError("A tensor that requires grad cannot be exported. Use .detach() first.")
    return self.numpy().__dlpack__(**options)


@method
def __dlpack_device__(self: Tensor) -> tuple[int, int]:
    return np.empty(0).__dlpack_device__()


@public(method=False)
def from_dlpack(ext_tensor: Any) -> Tensor:
    """A tensor that shares the memory of another library's array, such as PyTorch's or JAX's."""
    return as_tensor(np.from_dlpack(ext_tensor))


@method
def item(self: Tensor) -> float | Any:
    """The only element, as a Python number."""
    return _number(self, ".item()", "item")


@method
def tolist(self: Tensor) -> list[Any] | Any:
    """The values as nested Python lists."""
    return self._peek(".tolist()").tolist()


@method
def __bool__(self: Tensor) -> bool:
    return bool(_number(self, "A branch (if, while, and, or)", "branch"))


@method
def __float__(self: Tensor) -> float:
    if self.requires_grad and grad_enabled.get():
        check_cut(self)
    return float(_number(self, "float()"))


@method
def __int__(self: Tensor) -> int:
    return int(_number(self, "int()"))


@method
def __floor__(self: Tensor) -> int:
    return math.floor(_number(self, "math.floor()"))


@method
def __ceil__(self: Tensor) -> int:
    return math.ceil(_number(self, "math.ceil()"))


@method
def __index__(self: Tensor) -> int:
    if self._array.dtype.kind == "f" or self._array.shape:
        raise TypeError("Only a 0-d integer tensor can stand in for an int.")
    return int(self._peek("int()").item())


@method
def __format__(self: Tensor, spec: str) -> str:
    return format(self.item(), spec) if spec or not self.ndim else repr(self)


@method
def __repr__(self: Tensor) -> str:
    array = np.asarray(self._peek("Printing", "text"))
    parts = [np.array2string(array, separator=", ", prefix="tensor(", **print_options)]
    if array.size == 0 and array.ndim > 1:
        parts.append(f"shape={array.shape}")
    if array.dtype not in (get_default_dtype(), np.int64, np.bool_):
        parts.append(f"dtype={array.dtype}")
    if self.requires_grad:
        parts.append("requires_grad=True" if self.is_leaf else f"grad_fn={self.grad_fn}")
    if self.name is not None:
        parts.append(f"name={self.name!r}")
    return f"tensor({', '.join(parts)})"


def check_cut(x: Tensor) -> None:
    """``x`` is losing its history unasked. Under a transform that is always a wrong result."""
    if depends_on(x, _variables.copy()):
        raise DroppedGradient(
            "A value that is being differentiated cannot become a plain number, as in float(x), "
            "math.exp(x), array[i] = x or tensor([x, y]): its gradient would be lost. Use np.exp "
            "for math.exp, np.zeros_like(x) or tinygrad_mlp.numpy for a buffer, tg.stack for a "
            "list, or x.item() if only the number is wanted."
        )
    note_cut(x)
