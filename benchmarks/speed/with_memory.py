"""Contenders whose result is memory, in bytes. They need Linux."""

import importlib
import time
from pathlib import Path

import with_tinygrad_mlp as scripts

import tinygrad_mlp as tg


def _status(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def peak(job):
    """The peak of running a contender, less the process as it was after its imports."""
    contender, work = job
    module, function = contender.split(".")
    make = getattr(importlib.import_module(f"with_{module}"), function)
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before = _status("VmRSS")

    def run(count):
        make(work)(count)
        return _status("VmHWM") - before

    return run


def _growth(work):
    def run(count):
        work(count // 4)
        before = _status("VmRSS")
        work(count)
        return _status("VmRSS") - before

    return run


def growth(job):
    """What a contender gains in a run, after a quarter of one."""
    function, work = job
    run = getattr(scripts, function)(work)
    # In bursts, as a loop's list of a million losses would be 30 MB itself.
    return _growth(lambda count: [run(500) for _ in range(count // 500)])


def many_shapes(work):
    step = tg.compile(scripts.training_step(work), strict="pure")
    sizes = iter(range(10**6))

    def steps(count):
        for _ in range(count):
            rows = 1 + next(sizes) * 617 % 1301  # each size once, in a scattered order
            x, y = tg.randn(rows, work.sizes[0]), tg.randint(0, work.sizes[-1], (rows,))
            step(x, y), step(x, y)

    return _growth(steps)


def idle(work):
    """The CPU seconds used in one second after a step."""
    steps = scripts.compiled(work)

    def run(count):
        steps(count)
        time.sleep(0.3)  # BLAS, which the trace used, spins for a while too
        before = time.process_time()
        time.sleep(1)
        return time.process_time() - before

    return run
