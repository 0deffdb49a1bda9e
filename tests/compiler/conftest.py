import platform

import pytest

import tinygrad_mlp as tg
from tinygrad_mlp.compiler.codegen import jit
from tinygrad_mlp.compiler.runtime import executable
from tinygrad_mlp.compiler.schedule import loops, plan

X86 = platform.machine() in ("x86_64", "AMD64")
FEATURES = jit.host().features.split(",")
TARGETS = {
    "host": jit.host(),
    "baseline": X86 and jit.Target(jit.host().triple, "x86-64", ""),
    "avx2": "+avx2" in FEATURES and jit.Target(jit.host().triple, "x86-64", "+avx,+avx2,+fma"),
}


class Wide(jit.Target):
    """The kernels of AVX-512, which LLVM fits to narrower registers."""

    vector_bytes, registers = 64, 32


NAMES = [name for name, target in TARGETS.items() if target]
if TARGETS["avx2"] and jit.host().vector_bytes < 64:
    TARGETS["wide"] = Wide(jit.host().triple, "haswell", "+avx,+avx2,+fma")
    NAMES.append(pytest.param("wide", marks=pytest.mark.slow))


@pytest.fixture(params=NAMES)
def target(request, monkeypatch):
    monkeypatch.setattr(executable.options, "target", TARGETS[request.param])
    if request.param != "baseline":  # share out even the smallest kernels
        monkeypatch.setattr(plan, "CYCLES_PER_PART", 20)
        tg.set_num_threads(3)


@pytest.fixture(autouse=True)
def canaries(monkeypatch):
    monkeypatch.setattr(executable.options, "gap", 64)
    monkeypatch.setattr(loops, "APART", 0)  # which would hide a write past the end
    threads = tg.get_num_threads()
    yield
    tg.set_num_threads(threads)
