import platform

import pytest

import tinygrad_mlp as tg
from tinygrad_mlp.compiler.codegen import jit
from tinygrad_mlp.compiler.runtime import executable
from tinygrad_mlp.compiler.schedule import plan

X86 = platform.machine() in ("x86_64", "AMD64")
FEATURES = jit.host().features.split(",")
TARGETS = {
    "host": jit.host(),
    "baseline": X86 and jit.Target(jit.host().triple, "x86-64", ""),
    "avx2": "+avx2" in FEATURES and jit.Target(jit.host().triple, "x86-64", "+avx,+avx2,+fma"),
}


@pytest.fixture(params=[name for name, target in TARGETS.items() if target])
def target(request, monkeypatch):
    monkeypatch.setattr(executable.options, "target", TARGETS[request.param])
    if request.param != "baseline":  # share out even the smallest kernels
        monkeypatch.setattr(plan, "CYCLES_PER_PART", 20)
        tg.set_num_threads(3)


@pytest.fixture(autouse=True)
def canaries(monkeypatch):
    monkeypatch.setattr(executable.options, "gap", 64)
    threads = tg.get_num_threads()
    yield
    tg.set_num_threads(threads)
