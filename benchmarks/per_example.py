"""Per-example gradients of a 30-64-64-2 network: vmap(grad(loss)), ours beside torch.func's.

Run ``python benchmarks/per_example.py``. Each contender has a process of its own, starts from the
same weights, and must agree with the others before it is timed.
"""

import argparse
import itertools
import multiprocessing
import statistics
import timeit
from concurrent.futures import ProcessPoolExecutor

import numpy as np

SIZES = [30, 64, 64, 2]


def problem(batch):
    rng = np.random.default_rng(0)
    weights = {}
    for i, (inputs, outputs) in enumerate(itertools.pairwise(SIZES)):
        weights[f"{2 * i}.weight"] = rng.normal(0, inputs**-0.5, (outputs, inputs)).astype("f")
        weights[f"{2 * i}.bias"] = np.zeros(outputs, "f")
    return weights, rng.normal(size=(batch, SIZES[0])).astype("f"), rng.integers(0, 2, batch)


def contender(name, batch):
    """A function of no arguments that gives the gradients. The model's code is the same for all."""
    if name == "torch.func":
        import torch as lib
        import torch.nn.functional as F
        from torch import func, nn
    else:
        import tinygrad_mlp as lib
        import tinygrad_mlp.nn.functional as F
        from tinygrad_mlp import nn

        func = lib
    first, second, third = map(nn.Linear, SIZES, SIZES[1:])
    model = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), third)
    weights, x, y = problem(batch)
    params, x, y = {k: lib.tensor(w) for k, w in weights.items()}, lib.tensor(x), lib.tensor(y)

    def loss(params, x, y):
        return F.cross_entropy(func.functional_call(model, params, (x[None],)), y[None])

    gradients = func.vmap(func.grad(loss), (None, 0, 0))
    if name == "ours, compiled":
        gradients = lib.compile(gradients, strict="pure")
    return lambda: gradients(params, x, y)


def measure(name, batch):
    """The gradients, and the median microseconds of a call."""
    run = contender(name, batch)
    for _ in range(20):
        gradients = run()
    times = timeit.repeat(run, number=5, repeat=30)
    return {key: g.numpy() for key, g in gradients.items()}, statistics.median(times) / 5 * 1e6


def compare(batch, rounds, pool):
    times = {name: [] for name in ("torch.func", "ours", "ours, compiled")}
    expected = None
    for name in list(times) * rounds:
        gradients, time = pool.submit(measure, name, batch).result()
        expected = expected or gradients
        for key, gradient in expected.items():
            np.testing.assert_allclose(gradients[key], gradient, atol=1e-4, err_msg=name)
        times[name].append(time)
    peer = statistics.median(times["torch.func"])
    for name, found in times.items():
        time = statistics.median(found)
        print(f"{batch:5} {name:15} {time:8.0f} {peer / time:8.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, nargs="+", default=[64, 512])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print("batch contender             µs  speed-up over torch.func")
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for batch in options.batch:
            compare(batch, options.rounds, pool)


if __name__ == "__main__":
    main()
