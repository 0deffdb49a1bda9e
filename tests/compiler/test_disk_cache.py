"""Object code on disk: it saves compiling, and whatever state it is in, changes nothing else."""

import gc
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tinygrad_mlp.compiler.codegen import disk_cache, jit
from tinygrad_mlp.compiler.codegen.builder import I64, FunctionBuilder

posix = pytest.mark.skipif(os.name == "nt", reason="needs Unix permissions")

TRAIN = """
import tinygrad_mlp as tg
from tinygrad_mlp.compiler.codegen import jit

compiled, compile = [], jit._object_code
jit._object_code = lambda *args: compiled.append(1) or compile(*args)
tg.manual_seed(0)
tg.set_num_threads(2)
layer, x = tg.nn.Linear(256, 256), tg.randn(256, 256)
optimizer = tg.optim.SGD(layer.parameters(), lr=0.1)

@tg.compile(strict="pure")
def step(x):
    optimizer.zero_grad()
    layer(x).tanh().square().mean().backward()
    optimizer.step()

for _ in range(3):
    step(x)
print(len(compiled), layer.weight.double().sum().item().hex())
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TINYGRAD_MLP_CACHE", str(tmp_path))
    return Path(disk_cache.folder())


def entries(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def train(hash_seed):
    variables = os.environ | {"PYTHONHASHSEED": str(hash_seed)}
    output = subprocess.check_output([sys.executable, "-c", TRAIN], env=variables, text=True)
    count, result = output.split()
    return int(count), result


def test_a_later_process_compiles_nothing_and_gives_the_same_bits(folder):
    with ThreadPoolExecutor() as pool:
        racing = list(pool.map(train, [1, 2]))
    assert len(entries(folder)) >= 3  # the kernels, the launcher and the workers' loop
    assert max(count for count, _ in racing) > 0
    assert train(3) == (0, racing[0][1]) == (0, racing[1][1])


def test_other_code_another_processor_or_another_version_is_another_entry(folder, monkeypatch):
    def library(number, target=jit.host(), optimise=True):  # noqa: B008
        f = FunctionBuilder(I64, returns="i64")
        f.give(f.args[0] + number)
        jit.Library({"add": f}, target, optimise)
        return len(entries(folder))

    assert [library(1), library(1), library(2), library(1, optimise=False)] == [1, 1, 2, 3]
    assert library(1, jit.host()._replace(cpu="")) == 4
    monkeypatch.setattr(jit.llvmlite, "__version__", "0.50.99")
    assert library(1) == 5


def test_the_collector_may_free_a_library():
    f = FunctionBuilder(I64, returns="i64")
    f.give(f.args[0])
    cycle = [jit.Library({"same": f}, jit.host())]
    cycle.append(cycle)
    library = weakref.ref(cycle[0])
    del cycle
    gc.collect()
    assert library() is None


@pytest.mark.parametrize(
    "damage",
    [lambda x: b"", lambda x: x[:-1], lambda x: x + b"\0", lambda x: x[:-1] + b"?"],
    ids=["empty", "short", "long", "changed"],
)
def test_a_damaged_entry_is_made_again(folder, damage):
    disk_cache.cached("key", lambda: b"first")
    (entry,) = entries(folder)
    entry.write_bytes(damage(entry.read_bytes()))
    assert disk_cache.cached("key", lambda: b"second") == b"second"
    assert disk_cache.cached("key", lambda: b"third") == b"second"


def test_an_entry_is_of_no_use_under_another_name(folder):
    disk_cache.cached("one", lambda: b"1")
    disk_cache.cached("two", lambda: b"2")
    first, second = entries(folder)
    first.write_bytes(second.read_bytes())
    assert disk_cache.cached("one", lambda: b"1") == b"1"
    assert disk_cache.cached("two", lambda: b"2") == b"2"


@posix
def test_only_the_user_can_read_or_write_it(folder):
    before = os.umask(0)
    try:
        disk_cache.cached("key", lambda: b"code")
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o077 for path in (folder, *folder.rglob("*"))] == [0, 0, 0]


@posix
def test_what_others_could_have_written_is_not_used(folder, monkeypatch):
    disk_cache.cached("key", lambda: b"first")
    entries(folder)[0].chmod(0o666)
    assert disk_cache.cached("key", lambda: b"second") == b"second"
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert disk_cache.cached("key", lambda: b"third") == b"third"
    disk_cache.cached("another", lambda: b"code")
    assert len(entries(folder)) == 1


def test_the_least_recently_used_go_first(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 40_000)
    monkeypatch.setattr(disk_cache, "_SHARD_DIGITS", 0)
    for i in range(50):
        for entry in entries(folder):  # as a file's clock is coarse
            os.utime(entry, (0, entry.stat().st_mtime - 1))
        disk_cache.cached("often", lambda i=i: bytes([i]))
        disk_cache.cached(str(i), lambda: bytes(5000))
        assert sum(entry.stat().st_size for entry in entries(folder)) <= 40_000
    assert disk_cache.cached("often", bytes) == b"\0"
    assert (disk_cache.cached("49", bytes), disk_cache.cached("0", bytes)) == (bytes(5000), b"")
    assert disk_cache.cached("huge", lambda: bytes(50_000)) == bytes(50_000)
    assert disk_cache.cached("often", bytes) == b"\0"


@pytest.mark.parametrize("call", ["makedirs", "open", "replace"])
def test_a_read_only_or_full_disk_is_a_miss(folder, monkeypatch, call):
    def refuse(*args, **kwargs):
        raise OSError("read-only, or full")

    with monkeypatch.context() as patch:
        patch.setattr(os, call, refuse)
        code = disk_cache.cached("key", lambda: b"code")
    assert (code, entries(folder)) == (b"code", [])


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have folders of their own")
def test_where_it_is(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TINYGRAD_MLP_CACHE", "")
    monkeypatch.chdir(tmp_path)
    assert disk_cache.cached("key", lambda: b"code") == b"code"
    assert not entries(tmp_path)
    monkeypatch.delenv("TINYGRAD_MLP_CACHE")
    disk_cache.cached("key", lambda: b"code")
    assert len(entries(tmp_path / "tinygrad_mlp")) == 1
