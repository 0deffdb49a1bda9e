"""The parts of PyTorch that libraries import at once, and then use seldom or never.

Each such package has every name and submodule, as a stand-in that raises when it is called.
"""

from __future__ import annotations

import contextlib
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from tinygrad_mlp.support.absent import absent, absent_from

_PACKAGES = """_C _dynamo _inductor _jit_internal _utils ao fft fx hub overrides package profiler
    quantization serialization sparse storage autograd.profiler nn.parallel.distributed
    utils.benchmark utils.cpp_extension utils.flop_counter utils.model_zoo""".split()  # noqa: SIM905
#: These are ours, but their submodules are stand-ins.
_PARENTS = ("cuda", "distributed", "jit", "nn.attention", "onnx")
_CLASSES = ("BFloat16Tensor", "PyTorchFileReader", "ScriptModule", "sparse_coo", "sparse_csr")


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _undecorated(fn: Any = None, *args: Any, **kwargs: Any) -> Any:
    return _undecorated if fn is None else fn


class _Unprofiled(contextlib.ContextDecorator, contextlib.nullcontext[None]):
    def __init__(self, name: str, args: Any = None) -> None:
        super().__init__()


#: What libraries do call, for tools that are not at work here.
_IDLE: dict[str, dict[str, Any]] = {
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
    vars(module).update(_IDLE.get(path, {}), __getattr__=absent_from(path))
    return module


def attach_to(torch: ModuleType) -> None:
    """Add the stand-ins that need no import of their own."""
    vars(torch).update({name: absent(name) for name in _CLASSES})
    for name in _PACKAGES:
        if "." not in name:
            setattr(torch, name, fill(ModuleType(f"torch.{name}")))
