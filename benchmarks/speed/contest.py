"""Timing contenders fairly: each in its own process, in interleaved rounds, by the median.

A contender is ``module.function``. Called with a workload, it returns ``run(count)``, which does
the work ``count`` times and returns a number that all contenders must agree on. If ``run`` times
itself, it leaves the result in ``run.seconds``.
"""

import importlib
import math
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time

ROUNDS = 7
BURST_SECONDS = 0.15
_context = multiprocessing.get_context("spawn")


def _serve(pipe):
    run = None
    while True:
        command, argument = pipe.recv()
        if command == "count":
            start = time.perf_counter()
            result = run(argument)
            elapsed = time.perf_counter() - start
            pipe.send((result, getattr(run, "seconds", elapsed) / argument, elapsed / argument))
        elif command == "cache":
            os.environ["TINYGRAD_MLP_CACHE"] = argument
            pipe.send(None)
        else:
            module, function = command.split(".")
            run = getattr(importlib.import_module(f"with_{module}"), function)(argument)
            pipe.send(None)


class Process:
    def __enter__(self):
        self.pipe, theirs = _context.Pipe()
        self.process = _context.Process(target=_serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()
        return self

    def __exit__(self, *exception):
        self.process.kill()

    def ask(self, command, argument):
        self.pipe.send((command, argument))
        return self.pipe.recv()

    def time(self, count):
        """The result, the seconds for each count as it is quoted, and as it really passed."""
        return self.ask("count", count)


_processes = {}


def _process(contender):
    if contender not in _processes:
        _processes[contender] = Process().__enter__()
    return _processes[contender]


def check(contenders, work, count=3, tolerance=2e-3):
    results = {}
    for contender in contenders:
        _process(contender).ask(contender, work)
        results[contender] = _process(contender).time(count)[0]
    first = results[contenders[0]]
    assert all(math.isclose(x, first, rel_tol=tolerance) for x in results.values()), (work, results)


def race(contenders, work, agree_on=None, rounds=ROUNDS, warm_up=0.0, **checking):
    """The median seconds of each. They must first agree on ``agree_on``, or else on ``work``."""
    check(contenders, agree_on or work, **checking)
    counts = {}
    for contender in contenders:
        process = _process(contender)
        if agree_on:
            process.ask(contender, work)
            process.time(3)
        count, warm = 1, time.perf_counter() + warm_up
        while time.perf_counter() < warm:
            process.time(8)
        while (each := process.time(count)[2]) * count < BURST_SECONDS / 4:
            count *= 4
        counts[contender] = max(1, round(BURST_SECONDS / each))
    times = {contender: [] for contender in contenders}
    for _ in range(rounds):
        for contender in contenders:
            time.sleep(0.12)  # for the last one's threads to stop spinning
            times[contender].append(_process(contender).time(counts[contender])[1])
    return [statistics.median(times[contender]) for contender in contenders]


def first_and_second(contender, work, count, processes=2, rounds=3):
    """The median seconds of the first ``count`` steps in each of several new processes.

    The first finds our cache of object code empty, and the next finds what that one left.
    """
    times = [[] for _ in range(processes)]
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            for own in times:
                with Process() as process:
                    process.ask("cache", cache)
                    process.ask(contender, work)
                    own.append(process.time(count)[1] * count)
    return [statistics.median(own) for own in times]


def cold(contender, work, count):
    """The median seconds of the first ``count`` steps in a new process, with nothing cached."""
    return first_and_second(contender, work, count, processes=1)[0]


def whole(*arguments):
    """The seconds that Python takes with these arguments, with nothing cached."""
    with tempfile.TemporaryDirectory() as cache:
        start, variables = time.perf_counter(), {**os.environ, "TINYGRAD_MLP_CACHE": cache}
        subprocess.run([sys.executable, *arguments], env=variables, check=True, capture_output=True)
        return time.perf_counter() - start
