"""Threads, processes, memory, and running many batches in one call."""

import gc
import multiprocessing
import os
import subprocess
import sys
import threading
import time
import weakref

import numpy as np
import pytest

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp import nn, optim
from tinygrad_mlp.compiler.runtime import dispatch, executable
from tinygrad_mlp.compiler.runtime import threads as workers
from tinygrad_mlp.compiler.runtime.program import Program
from tinygrad_mlp.support import threads as limits


def trainer(sizes=(300, 200, 10), strict="pure", **settings):
    tg.manual_seed(0)
    model = nn.MLP(list(sizes), **settings)
    optimizer = optim.Adam(model.parameters())

    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return tg.compile(step, strict=strict), model


def batch(rows=96, width=300):
    rng = np.random.default_rng(0)
    return rng.normal(size=(rows, width)).astype(np.float32), rng.integers(0, 10, rows)


def bits(model):
    return b"".join(p.detach().numpy().tobytes() for p in model.parameters())


def trained(threads):
    tg.set_num_threads(threads)
    step, model = trainer(dropout=0.1)
    for _ in range(20):
        step(*batch())
    assert max(kernel.threads for kernel in step.report().kernels) == threads
    return bits(model)


def test_the_same_seed_gives_the_same_bits_with_any_number_of_threads():
    assert trained(2) == trained(2) == trained(1) == trained(5)


def test_one_function_from_two_threads_and_two_functions_at_once():
    tg.set_num_threads(2)
    (shared, shared_model), (own, own_model), (alone, alone_model) = (trainer() for _ in range(3))
    data = batch()

    def work(step, count):
        for _ in range(count):
            step(*data)

    jobs = [(shared, 100), (shared, 100), (own, 200)]
    threads = [threading.Thread(target=work, args=job) for job in jobs]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    work(alone, 200)
    assert bits(shared_model) == bits(own_model) == bits(alone_model)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_goes_on_as_its_parent_does():
    tg.set_num_threads(2)
    step, _ = trainer()
    for _ in range(3):
        step(*batch())
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    child = context.Process(target=lambda: results.put([step(*batch()).item() for _ in range(5)]))
    with step._on_arguments._lock:  # as if another thread were in the middle of a call
        child.start()
    child.join(60)
    assert child.exitcode == 0
    assert results.get() == [step(*batch()).item() for _ in range(5)]


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "150000 100000"}, 2),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 64),
        (
            {
                "proc/self/cgroup": "0::/user/job",
                "sys/fs/cgroup/user/cpu.max": "300000 100000",
                "sys/fs/cgroup/user/job/cpu.max": "500000 100000",
            },
            3,
        ),
        (
            {
                "proc/self/cgroup": "5:memory:/a\n4:cpu,cpuacct:/a",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            1,
        ),
        ({}, 64),
    ],
)
def test_a_container_s_quota(files, quota, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert limits.cpu_quota(tmp_path) == quota


@pytest.mark.parametrize(
    ("variable", "quota", "count"),
    [("128", 64, 8), ("3,2", 64, 3), ("0", 64, 1), ("many", 64, 8), ("128", 2, 2)],
)
def test_the_default_number_of_threads_on_a_large_machine(variable, quota, count, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(128), raising=False)
    monkeypatch.setattr(limits, "cpu_quota", lambda: quota)
    monkeypatch.setitem(limits.settings, "threads", 0)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    step, _ = trainer()
    step(*batch())
    assert tg.get_num_threads() == count >= max(k.threads for k in step.report().kernels)


def test_idle_workers_go_to_sleep():
    trained(2)
    asleep = workers._pool[workers._ROW + workers._ASLEEP :]
    for _ in range(500):
        time.sleep(0.01)
        if asleep[0]:
            break
    assert asleep[0] == 1


def test_the_cache_is_bounded_and_frees_code_and_memory():
    f = tg.compile(lambda x: x * 0.123 + 1, strict="pure")
    f(tg.ones(100))
    first = f._on_arguments.latest.executable
    gone = [weakref.ref(x) for x in (first._arena, next(iter(first._code.values())).library)]
    del first
    gc.disable()
    try:
        for size in range(101, 102 + dispatch.MAX_PROGRAMS):
            assert f(tg.ones(size)).shape == (size,)
        assert [ref() for ref in gone] == [None, None]
    finally:
        gc.enable()
    assert len(f._on_arguments.programs) == dispatch.MAX_PROGRAMS


def test_equal_models_share_their_code(monkeypatch):
    trainer((300, 7, 10))[0](*batch())
    monkeypatch.setattr(executable, "Library", None)
    assert trainer((300, 7, 10))[0](*batch()).item() > 0


def test_a_layer_and_its_update_are_one_kernel_each():
    step, _ = trainer()
    step(*batch())
    kernels = step.report().kernels
    assert {kernel.kind for kernel in kernels} == {"native"}
    assert ["matmul", "add", "maximum"] in [kernel.ops for kernel in kernels]
    assert sum({"matmul", "sqrt"} <= set(kernel.ops) for kernel in kernels) == 2


@pytest.mark.parametrize("form", ["contiguous", "strided", "mapped", "plain Python"])
def test_over_batches_equals_calling_on_each_batch(form, tmp_path):
    x, y = batch(50, 9)
    rows = np.random.default_rng(0).integers(0, 50, (12, 7))
    one_by_one, expected_model = trainer((9, 5, 10))
    expected = [one_by_one(x[r], y[r]).item() for r in rows]
    step, model = trainer((9, 5, 10))
    if form == "mapped":
        np.save(tmp_path / "x.npy", x)
        x = np.load(tmp_path / "x.npy", mmap_mode="r")
    elif form == "plain Python":
        plain = step.__wrapped__
        step = tg.compile(lambda x, y: plain(x, y) if x.sum() < 1e9 else None, warn=False)
    losses = step.over_batches((np.asfortranarray(x) if form == "strided" else x, y), rows)
    np.testing.assert_allclose(losses, expected, 1e-5)
    for p, q in zip(model.parameters(), expected_model.parameters(), strict=True):
        np.testing.assert_allclose(p.detach(), q.detach(), 1e-4, 1e-6)


def test_over_batches_stops_at_a_bad_batch_with_the_earlier_ones_done():
    x, y = batch(50, 9)
    rows = np.arange(50).reshape(10, 5)
    (step, model), (shorter, expected) = trainer((9, 5, 10)), trainer((9, 5, 10))
    shorter.over_batches((x, y), rows[:7])
    y[37] = 10
    with pytest.raises(IndexError, match="10"):
        step.over_batches((x, y), rows)
    assert bits(model) == bits(expected)
    with pytest.raises(ValueError, match="steps, batch"):
        step.over_batches((x, y), rows[0])


@pytest.mark.parametrize("size", [("4", "256"), pytest.param(("15", "4"), marks=pytest.mark.slow)])
def test_threads_that_predict_train_load_compile_and_fork_at_once(size):
    command = [sys.executable, "-m", "tests.compiler.stress", *size]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("kind", ["fit", "a set", "MLPClassifier", "MLPRegressor"])
def test_training_runs_many_batches_in_one_native_call(kind, monkeypatch):
    runs, repeat = [], Program.repeat

    def counted(program, leaves, count):
        done, results = repeat(program, leaves, count)
        runs.append((done, count, len(program.state.contents)))
        return done, results

    monkeypatch.setattr(Program, "repeat", counted)
    monkeypatch.setattr("tinygrad_mlp.training.steps._GROUP_SECONDS", 1e6)
    x, sizes = np.random.default_rng(0).normal(size=(640, 4)), {2}
    y, model = (x[:, 0] > 0).astype(int), tg.nn.MLP([4, 8, 2])
    if kind == "a set":  # which only Python can check
        model.register_forward_hook(lambda module, args, out: out * max(sizes))
    if kind.startswith("MLP"):
        estimator = getattr(pytest.importorskip("tinygrad_mlp.sklearn"), kind)
        estimator((8,), batch_size=32, max_iter=10_000, tol=9, n_iter_no_change=1).fit(x, y)
    else:
        tg.fit(model, x, y, loss=tg.nn.functional.cross_entropy, epochs=150, progress=False)
    done, asked, contents = runs[-1]
    assert done == asked > 10
    assert contents == (kind == "a set")
