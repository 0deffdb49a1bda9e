"""Reverse-mode autodiff on NumPy: build networks, see their graphs, check their gradients."""

import importlib
from math import e, inf, nan, pi
from types import SimpleNamespace
from typing import Any

from numpy import dtype, finfo, iinfo, newaxis

from tinygrad_mlp import autograd, linalg
from tinygrad_mlp.core import protocols as _protocols
from tinygrad_mlp.core.dtypes import NAMED as _NAMED_DTYPES
from tinygrad_mlp.core.dtypes import get_default_dtype, set_default_dtype
from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.functions import *
from tinygrad_mlp.core.modes import enable_grad, is_grad_enabled, no_grad, set_grad_enabled
from tinygrad_mlp.core.primitive import primitive
from tinygrad_mlp.core.random import (
    Generator,
    default_generator,
    get_rng_state,
    initial_seed,
    manual_seed,
    seed,
    set_rng_state,
)
from tinygrad_mlp.core.tensor import Tensor, as_tensor, from_numpy, tensor

__version__ = "0.1.0"

globals().update(_NAMED_DTYPES)  # tg.float32, tg.long and so on

# The rest loads on first use, so that importing this package costs little more than NumPy.
_PACKAGES = ("check", "compiler", "nn", "optim", "sklearn", "training", "transforms", "viz")
_EXPORTS = {
    "check": "gradcheck explain GradcheckError",
    "compiler": "compile get_num_threads set_num_threads CompileError CompileWarning",
    "training": "fit History save load DataLoader TensorDataset EarlyStopping CheckpointError",
    "transforms": "grad value_and_grad vjp jvp jacobian hessian hvp vmap checkpoint",
    "nn": "functional_call",
    "viz": "draw summary to_numpy_source",
}
_HOMES = {name: package for package, names in _EXPORTS.items() for name in names.split()}

cuda = SimpleNamespace(is_available=lambda: False)
"""For scripts that choose their device with ``cuda.is_available()``."""

Size = tuple  # a shape is a plain tuple
inference_mode = no_grad


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(__getattr__(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_PACKAGES, *_HOMES})
