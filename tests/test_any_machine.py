"""Installing and running where a compiled dependency has no wheel, or does not load."""

import os
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging import tags
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
ALL = {"llvmlite", "pygraphviz", "safetensors"}
GLIBC = [f"manylinux_2_{minor}_{{}}" for minor in range(36, 16, -1)]


def required(abi, platforms):
    """The compiled requirements of a wheel that is built by such a Python."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    installable = runpy.run_path(ROOT / "scripts/dependencies.py")["installable"]
    accepted = tags.cpython_tags((3, int(abi[3:5])), [abi], platforms)
    found = installable(settings["tool"]["hatch"]["metadata"]["hooks"]["custom"], accepted)
    return [x for x in map(Requirement, found) if x.name in ALL]


@pytest.mark.parametrize(
    ("abi", "system", "machine", "platforms", "lacks"),
    [
        ("cp311", "linux", "x86_64", GLIBC, ""),
        ("cp314", "linux", "aarch64", GLIBC, ""),
        ("cp316", "linux", "x86_64", GLIBC, "llvmlite"),
        ("cp312", "linux", "ppc64le", GLIBC, "llvmlite pygraphviz"),
        ("cp311", "linux", "x86_64", ["manylinux_2_17_{}"], "llvmlite pygraphviz"),
        ("cp312", "linux", "x86_64", ["musllinux_1_2_{}"], "llvmlite pygraphviz"),
        ("cp314t", "linux", "x86_64", GLIBC, "llvmlite pygraphviz safetensors"),
        ("cp313", "darwin", "arm64", list(tags.mac_platforms((15, 0), "arm64")), ""),
        ("cp313", "darwin", "x86_64", list(tags.mac_platforms((15, 0), "x86_64")), "llvmlite"),
        ("cp311", "win32", "AMD64", ["win_amd64"], ""),
        ("cp311", "win32", "AMD64", ["win32"], "llvmlite pygraphviz"),
        ("cp311", "win32", "ARM64", ["win_arm64"], "llvmlite pygraphviz"),
        ("cp313", "win32", "ARM64", ["win_arm64"], "pygraphviz"),
    ],
)
def test_only_what_has_a_wheel_is_required(abi, system, machine, platforms, lacks):
    markers = {"sys_platform": system, "platform_machine": machine}
    markers["python_version"] = f"3.{abi[3:5]}"
    requirements = required(abi, [platform.format(machine) for platform in platforms])
    names = {x.name for x in requirements if not x.marker or x.marker.evaluate(markers)}
    assert names == ALL - set(lacks.split())


def run(folder, script, *options, **modules):
    """Run a script where each of ``modules`` has the given source, in place of the real one."""
    for name, source in (modules | {"script": script}).items():
        (folder / f"{name}.py").write_text(source)
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}
    command = [sys.executable, "-W", "always", *options, "script.py"]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


ABSENT = "raise ModuleNotFoundError(f'No module named {__name__!r}', name=__name__)"
BROKEN = "raise ImportError('libX11.so.6: cannot open shared object file')"

EVERYTHING = """
import numpy as np, tinygrad_mlp as tg, tinygrad_mlp.nn.functional as F
from tinygrad_mlp.sklearn import MLPClassifier

tg.manual_seed(0)
tg.set_num_threads(2)
assert tg.get_num_threads() == 2
x = tg.randn(64, 2)
y = (x[:, 0] > 0).long()
model = tg.nn.Linear(2, 2)
optimizer = tg.optim.SGD(model.parameters(), lr=0.5)
tg.fit(model, x, y, loss=F.cross_entropy, optimizer=optimizer, epochs=20, compile=True,
       progress=False)
compiled = tg.compile(model)
assert (compiled(x).argmax(1) == y).float().mean() > 0.9
assert compiled.report().way == "eager" and "llvmlite" in str(compiled.report())
assert tg.compile(lambda x: x + 1)(tg.ones(1)).item() == 2
try:
    tg.compile(model, strict=True)(x)
    raise SystemExit("strict did not raise")
except tg.CompileError as error:
    assert "llvmlite" in str(error)
with tg.accelerate():
    assert {(x * 2 - x - x).sum().item() for _ in range(2000)} == {0}
estimator = MLPClassifier((8,), batch_size=8, learning_rate_init=0.01, random_state=0)
assert estimator.fit(x.numpy(), y.numpy()).score(x.numpy(), y.numpy()) > 0.9

picture = tg.draw(model(x).sum())
assert picture.save("graph.html").exists() and picture.save("graph.dot").exists() and str(picture)
for fails in (lambda: picture.save("graph.png"), lambda: tg.save({"x": x}, "x.safetensors")):
    try:
        fails()
    except ImportError as error:
        print(error)
"""


def test_with_no_compiled_dependency_all_runs_on_numpy_and_says_so_once(tmp_path):
    done = run(tmp_path, EVERYTHING, llvmlite=ABSENT, pygraphviz=ABSENT, safetensors=ABSENT)
    assert done.stderr.count("CompileWarning") == 1
    assert "runs on NumPy, and so more slowly, as llvmlite is not installed" in done.stderr
    assert "pip install pygraphviz" in done.stdout and "pip install safetensors" in done.stdout
    assert not [*tmp_path.glob("*.png"), *tmp_path.glob("*.safetensors")]


SCRIPT = """
import torch
x = torch.ones(8)
print(sum((x * 2).sum().item() for _ in range(10_000)))
try:
    torch.draw(x).svg()
except ImportError as error:
    print(error)
"""


def test_the_command_runs_where_the_libraries_do_not_load(tmp_path):
    done = run(
        tmp_path,
        SCRIPT,
        *("-m", "tinygrad_mlp"),
        llvmlite="raise OSError('no libstdc++')",
        pygraphviz=BROKEN,
    )
    assert done.stdout.startswith("160000.0\n") and "apt install libglib2.0-0" in done.stdout
    assert done.stderr.count("llvmlite failed to load (no libstdc++)") == 1


ANOTHER_PYTHON = """
import ctypes, sys, tinygrad_mlp as tg

del ctypes.pythonapi
sys.implementation.name = "pypy"
x = tg.ones(8)
with tg.accelerate():
    print(sum((x * 2).sum().item() for _ in range(2000)), tg.compile(tg.sum)(x).item())
"""


@pytest.mark.slow
def test_a_python_without_cpythons_api_runs_on_numpy(tmp_path):
    done = run(tmp_path, ANOTHER_PYTHON)
    assert done.stdout == "32000.0 8.0\n" and done.stderr.count("not a 64-bit") == 1


def test_an_old_llvmlite_is_not_used(monkeypatch):
    from tinygrad_mlp.compiler.codegen import jit

    monkeypatch.setattr(jit.llvmlite, "__version__", "0.45.1")
    assert jit.problem.__wrapped__() == "llvmlite 0.45.1 is older than 0.50"
