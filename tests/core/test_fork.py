"""Forking while other threads compute. Each case has its own process, in case it hangs."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")

PROGRAM = """
import io, os, signal, threading, time
from concurrent.futures import ThreadPoolExecutor
import tinygrad_mlp as tg
from tinygrad_mlp.support import progress

w = tg.randn(300, 300, requires_grad=True)
loss, done = (w @ w).sum(), threading.Event()
inverse = tg.compile(lambda x: x.inverse() * 2, strict=True)
helper = ThreadPoolExecutor(1)

def wait_for_another_thread_in_a_hook():
    y = w * 2
    y.register_hook(lambda gradient: helper.submit(tg.matmul, gradient, gradient).result())
    y.sum().backward()

class Slow:
    @tg.distributions.utils.lazy_property
    def value(self):
        time.sleep(0.004)

def show_progress():
    with progress.bar(file=io.StringIO()) as bar, bar.get_lock():
        time.sleep(0.002)

def work():
    while not done.is_set():
        {job}

{job}
thread = threading.Thread(target=work, daemon=True)
thread.start()
for _ in range(20):
    time.sleep(0.002)
    if (child := os.fork()) == 0:
        signal.alarm(20)
        {in_child}
        os._exit(int((w @ w).shape != w.shape))
    assert os.waitpid(child, 0)[1] == 0
assert thread.is_alive()
done.set()
thread.join()
"""


@pytest.mark.parametrize(
    "job",
    [
        "w @ w",
        "loss.backward(retain_graph=True)",
        "inverse(w.detach())",
        "wait_for_another_thread_in_a_hook()",
    ],
)
def test_a_fork_while_another_thread_is_in_blas(job):
    run(PROGRAM.format(job=job, in_child=""))


@pytest.mark.parametrize("job", ["Slow().value", "show_progress(); time.sleep(0.001)"])
def test_a_child_can_do_what_another_thread_was_doing(job):
    run(PROGRAM.format(job=job, in_child=job))


def run(program):
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "2"}
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
