"""Python imports this as it starts, once ``python -m tinygrad_mlp`` has put it on PYTHONPATH.

Child processes inherit that. One that is another Python, with packages of its own, is left alone.
"""

import importlib.machinery
import importlib.util
import os
import sys

_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _folder]

if os.environ.get("TINYGRAD_MLP_PYTHON") == repr((sys.prefix, sys.hexversion)):
    if "tinygrad_mlp" not in sys.modules:  # this very copy, which may not be an installed one
        _root = os.path.dirname(os.path.dirname(_folder))
        _spec = importlib.machinery.PathFinder.find_spec("tinygrad_mlp", [_root])
        assert _spec is not None and _spec.loader is not None
        sys.modules["tinygrad_mlp"] = importlib.util.module_from_spec(_spec)
        _spec.loader.exec_module(sys.modules["tinygrad_mlp"])
    from tinygrad_mlp.aliasing import stand_in_for_torch

    stand_in_for_torch(eager=bool(os.environ.get("TINYGRAD_MLP_EAGER")))

# This file hides any other of its name, which must run too. Python ignores it if there is none.
del sys.modules[__name__]
importlib.import_module(__name__)
