"""The parts of PyTorch that libraries import at once, and then use seldom or never.

Each such package has every name and submodule, as a stand-in that raises when it is called.
"""

from __future__ import annotations

import contextlib
import re
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from tinygrad_mlp.support.absent import absent, absent_from
from tinygrad_mlp.support.locks import load

_PACKAGES = """_C _dynamo _inductor _jit_internal _tensor _utils _vmap_internals ao fft futures fx
    hub overrides package profiler quantization serialization sparse storage autograd.profiler
    nn._reduction nn.parallel.distributed utils.benchmark utils.cpp_extension utils.flop_counter
    utils.model_zoo""".split()  # noqa: SIM905
#: These are ours, but their submodules are stand-ins.
_PARENTS = ("cuda", "distributed", "jit", "nn.attention", "onnx")
#: Names of TorchScript, of GPUs and of other kinds of tensor, met in annotations and in tables.
_NAMES = """BFloat16Tensor Event Graph Node PyTorchFileReader ScriptFunction ScriptModule
    ScriptObject Storage Stream SymBool SymFloat SymInt TensorType TypedStorage Value complex imag
    polar sparse_coo sparse_coo_tensor sparse_csr sparse_csr_tensor view_as_complex
    view_as_real""".split()  # noqa: SIM905


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _undecorated(fn: Any = None, *args: Any, **kwargs: Any) -> Any:
    return _undecorated if fn is None else fn


def _vmap(func: Any, in_dims: Any = 0, out_dims: Any = 0) -> Any:
    return load("tinygrad_mlp.transforms").vmap(func, in_dims, out_dims)


def _reduction(size_average: Any, reduce: Any, emit_warning: bool = True) -> str:
    return load("tinygrad_mlp.nn.functional.losses").chosen_reduction("mean", size_average, reduce)


def _strong_wolfe(
    evaluate: Any, x: Any, t: Any, d: Any, f: Any, g: Any, gtd: Any,
    c1: float = 1e-4, c2: float = 0.9, tolerance_change: float = 1e-9, max_ls: int = 25,
) -> tuple[Any, Any, float, int]:  # fmt: skip
    """LBFGS's line search, which libraries of optimisers borrow."""
    search, losses = load("tinygrad_mlp.optim.line_search"), {0.0: f}

    def probe(t: float) -> Any:
        losses[t], grad = evaluate(x, t, d)
        return search.Trial(t, float(losses[t]), float(grad @ d), grad.clone())

    start = search.Trial(0.0, float(f), float(gtd), g.clone())
    resolution = tolerance_change / (float(d.abs().max()) or 1.0)
    best = search.strong_wolfe(probe, start, float(t), resolution, max_ls, c1, c2)
    return losses[best.t], best.grad, best.t, len(losses) - 1


class _Unprofiled(contextlib.ContextDecorator, contextlib.nullcontext[None]):
    def __init__(self, name: str, args: Any = None) -> None:
        super().__init__()


#: What libraries do call: switches of tools that are not at work here, and older spellings.
_WORKING: dict[str, dict[str, Any]] = {
    "_C": {
        "_get_tracing_state": _nothing,
        "_log_api_usage_once": _nothing,
        "_functorch": SimpleNamespace(is_functorch_wrapped_tensor=_nothing),
        "_LinAlgError": np.linalg.LinAlgError,
    },
    "_dynamo": {
        **dict.fromkeys(("allow_in_graph", "assume_constant_result", "disable"), _undecorated),
        **dict.fromkeys(("graph_break", "mark_dynamic", "reset"), _nothing),
        "is_compiling": bool,
    },
    "_vmap_internals": {"_vmap": _vmap},
    "nn._reduction": {"legacy_get_string": _reduction},
    "optim.lbfgs": {"_strong_wolfe": _strong_wolfe},
    "autograd.profiler": {"record_function": _Unprofiled},
    "profiler": {"record_function": _Unprofiled},
}


def covers(name: str) -> bool:
    """Whether the module of this name, such as "torch.fft", is a stand-in."""
    path = name.removeprefix("torch.")
    is_child = any(path.startswith(f"{parent}.") for parent in _PARENTS) and path != "cuda.amp"
    return is_child or any(f"{path}.".startswith(f"{package}.") for package in _PACKAGES)


def fill(module: ModuleType) -> ModuleType:
    """Make an empty module the stand-in of its name."""
    path = module.__name__.removeprefix("torch.")
    vars(module).update(_WORKING.get(path, {}), __getattr__=absent_from(path))
    return module


def complete(module: ModuleType, name: str) -> None:
    """Give our module of this name the stand-ins below it, and one for any private name."""
    own, path = vars(module).get("__getattr__"), name.removeprefix("torch.")

    def find(attribute: str) -> Any:
        if f"{path}.{attribute}" in _PACKAGES:
            return load(f"{name}.{attribute}")
        if re.fullmatch(r"_[^_].*[^_]", attribute):
            return absent(f"{path}.{attribute}")
        if own is None:
            raise AttributeError(f"module {name!r} has no attribute {attribute!r}")
        return own(attribute)

    vars(module).update(_WORKING.get(path, {}), __getattr__=find)
    if covers(f"{name}.distributed"):
        vars(module).setdefault("__path__", [])  # so that it may have submodules


def attach_to(torch: ModuleType) -> None:
    """Add the stand-ins that need no import of their own."""
    vars(torch).update({name: absent(name) for name in _NAMES})
    for name in _PACKAGES:
        if "." not in name:
            setattr(torch, name, fill(ModuleType(f"torch.{name}")))
