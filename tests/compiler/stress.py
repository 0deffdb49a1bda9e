"""Threads that predict, train, load, compile and fork, all at once, on one model.

Run ``python -m tests.compiler.stress SECONDS [WIDTH]``. It prints how often each job ran, and fails
if a value was wrong or a job hung. A wide model uses native threads. In a narrow one, the threads
interrupt each other's Python far more often.
"""

import copy
import faulthandler
import gc
import itertools
import multiprocessing
import os
import sys
import threading
import time
import warnings

import numpy as np
from numpy.testing import assert_allclose

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp import nn, optim

PATIENCE = 120  # seconds, after which a job counts as hung


def training_step(model, optimizer):
    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def jobs(width):
    """Each writes the values that the shared model already has, so no result may ever change."""
    tg.manual_seed(0)
    shared, x, y = nn.MLP([8, width, width, 2]), tg.randn(600, 8), tg.randint(0, 2, (600,))
    weights = copy.deepcopy(shared.state_dict())
    expected = shared(x).detach().clone()
    expected_loss = F.cross_entropy(expected[:64], y[:64])
    serve = tg.compile(shared, warn=False)
    resting = training_step(shared, optim.SGD(shared.parameters(), lr=0.0))
    resting_compiled = tg.compile(resting, warn=False)
    sizes, turns = itertools.cycle(range(1, 600)), itertools.count()

    def close(got, wanted):
        assert_allclose(got.tolist(), wanted.tolist(), 1e-4, 1e-4)

    def predict():
        with tg.no_grad():
            close(serve(x), expected)

    def predict_with_history():
        close(serve(x[:32]), expected[:32])

    def load():
        shared.load_state_dict(weights)
        for parameter in shared.parameters():
            parameter.data = parameter.detach().clone()
        np.full((width, width), 1e3, np.float32)  # which takes the memory that was freed
        time.sleep(width * 8e-6)

    def train_shared():
        step = resting_compiled if next(turns) % 5 else resting
        close(step(x[:64], y[:64]), expected_loss)

    def trained():
        model = nn.MLP([8, width, width, 2])
        model.load_state_dict(weights)
        step = tg.compile(training_step(model, optim.Adam(model.parameters())), strict="pure")
        return [step(x, y).item() for _ in range(10)]

    losses = trained()

    def train_own():
        assert trained() == losses

    def compile_another():
        size = next(sizes)
        with tg.no_grad():
            close(
                tg.compile(lambda x: shared(x) * size, warn=False)(x[:size]) / size, expected[:size]
            )

    def in_child():
        faulthandler.dump_traceback_later(PATIENCE / 2, exit=True)
        assert gc.isenabled()
        for job in (predict, compile_another, train_shared, train_own):
            job()

    def fork():
        child = multiprocessing.get_context("fork").Process(target=in_child)
        child.start()
        child.join(PATIENCE)
        child.kill()
        assert child.exitcode == 0, f"a child ended with {child.exitcode}"

    threads = [predict, predict_with_history, load, train_shared, train_own, compile_another]
    return [*threads, fork] if hasattr(os, "fork") else threads


def main(seconds, width=256):
    warnings.filterwarnings("ignore", ".*(fork|zero_grad|step)")
    faulthandler.enable()
    tg.set_num_threads(2)
    sys.setswitchinterval(width * 4e-7)
    work, stop = jobs(width), threading.Event()

    def repeat(job):
        try:
            for count in itertools.count(1):
                job()
                if stop.is_set():
                    return count
        finally:
            stop.set()

    results = {}
    threads = [
        threading.Thread(
            target=lambda job=job: results.update({job.__name__: repeat(job)}), daemon=True
        )
        for job in work
    ]
    for thread in threads:
        thread.start()
    stop.wait(seconds)
    stop.set()
    for thread in threads:
        thread.join(PATIENCE + 10)
    print(results)
    if len(results) < len(work):
        faulthandler.dump_traceback()
        sys.exit(1)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
