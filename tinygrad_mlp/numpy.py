"""NumPy, except that what it builds from tensors stays on the graph.

After ``import tinygrad_mlp.numpy as np``, ``np.array([t, u])``, ``np.r_[t, u]`` and
``np.sum([t, u])`` keep their gradients, and so does what is written into ``np.zeros(n)``.
"""

import importlib as _importlib
import sys as _sys
import types as _types
from typing import TYPE_CHECKING, Any

import numpy as _numpy

from tinygrad_mlp.interop.namespace import names_for as _names_for

if TYPE_CHECKING:
    from numpy import *  # noqa: F403
else:
    globals().update(_names_for(_numpy))
    __all__, __version__ = _numpy.__all__, _numpy.__version__

    linalg = _sys.modules[f"{__name__}.linalg"] = _types.ModuleType(f"{__name__}.linalg")
    vars(linalg).update(_names_for(_numpy.linalg))
    random = _sys.modules[f"{__name__}.random"] = _importlib.import_module("numpy.random")

    def __getattr__(name: str) -> Any:  # NumPy loads some of its packages on first use
        if name.startswith("__"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, getattr(_numpy, name))
