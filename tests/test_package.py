"""The top-level names, most of which load on first use."""

import ast
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

import tinygrad_mlp as tg
from tinygrad_mlp import functions
from tinygrad_mlp.core import dtypes


def test_type_checkers_see_every_name_that_loads_on_first_use():
    source = ast.parse(Path(tg.__file__).read_text("utf-8"))
    block = next(node for node in source.body if isinstance(node, ast.If))
    declared = {alias.name: node.module for node in block.body for alias in node.names}
    del declared["*"], declared["sklearn"]  # the stubs, and a package that needs an extra
    del declared["multiprocessing"], declared["random"], declared["version"]  # not for import *
    del declared["numpy"]  # which ``import *`` must not put in the place of NumPy
    assert tg._HOMES.keys() <= declared.keys() <= set(tg.__all__)
    for name, module in declared.items():
        assert getattr(tg, name) is getattr(importlib.import_module(module), name)


def test_every_listed_name_exists_once():
    assert all(hasattr(tg, name) for name in dir(tg))
    assert len(set(tg.__all__)) == len(tg.__all__)
    assert {*functions.__all__, *dtypes.NAMED} <= set(dir(tg))


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match=r"has no attribute 'nothing'$"):
        _ = tg.nothing


def test_importing_the_layers_leaves_the_transforms_for_later():
    later = ["tinygrad_mlp.autograd", "tinygrad_mlp.transforms", "statistics", "difflib"]
    script = f"import sys, tinygrad_mlp.nn; print(*sys.modules.keys() & {later})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "\n"


def test_importing_loads_nothing_heavy_and_drawing_prints_nothing():
    script = (
        "import sys, tinygrad_mlp as tg\n"
        "assert not {'llvmlite', 'pygraphviz', 'safetensors', 'sklearn'} & set(sys.modules)\n"
        "tg.draw(tg.ones(1)).svg()\n"
        "print('still heard', end='', file=sys.stderr)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "still heard")


def test_no_package_hides_a_function_once_it_is_loaded():
    code = """
import importlib, pkgutil, tinygrad_mlp as tg
functions = {name: x for name, x in vars(tg).items() if callable(x)}
for module in pkgutil.iter_modules(tg.__path__):
    if module.name in functions:
        importlib.import_module(f"tinygrad_mlp.{module.name}")
assert "trace" in functions and all(getattr(tg, name) is x for name, x in functions.items())
"""
    subprocess.run([sys.executable, "-c", code], check=True)
