"""Forward and backward of each op family, beside PyTorch and beside the bare NumPy calls.

Run: python benchmarks/ops.py [NAME ...]. Everything is float32, on one thread.
"""

import argparse
import os
import statistics
import time

for variable in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ[variable] = "1"

import numpy as np  # noqa: E402
import torch  # noqa: E402

import tinygrad_mlp as tg  # noqa: E402

SHAPES = {"10": (2, 5), "1e6": (1000, 1000)}

# By hand in NumPy: from the inputs and the result's gradient g, to the result and the gradients.


def mul(a, b, rows, picks, g):
    return a * b, g * b, g * a


def add_row(a, b, rows, picks, g):
    db = np.zeros_like(b)
    db[0] = g.sum(0)
    return a + b[0], g.copy(), db


def tanh(a, b, rows, picks, g):
    out = np.tanh(a)
    return out, g * (1 - out * out)


def exp(a, b, rows, picks, g):
    out = np.exp(a)
    return out, g * out


def relu(a, b, rows, picks, g):
    return np.maximum(a, 0), g * (a > 0)


def where(a, b, rows, picks, g):
    mask = a > 0
    return np.where(mask, a, b), g * mask, g * ~mask


def total(a, b, rows, picks, g):
    return a.sum(1), np.broadcast_to(g[:, None], a.shape).copy()


def amax(a, b, rows, picks, g):
    out = a.max(1)
    winners = a == out[:, None]
    return out, winners * (g / winners.sum(1, dtype=g.dtype))[:, None]


def std(a, b, rows, picks, g):
    out = a.std(1, ddof=1)
    return out, (a - a.mean(1, keepdims=True)) * (g / out / (a.shape[1] - 1))[:, None]


def norm(a, b, rows, picks, g):
    out = np.linalg.norm(a, axis=1)
    return out, a * (g / out)[:, None]


def softmax(a, b, rows, picks, g):
    out = np.exp(a - a.max(1, keepdims=True))
    out = out / out.sum(1, keepdims=True)
    return out, out * (g - (g * out).sum(1, keepdims=True))


def log_softmax(a, b, rows, picks, g):
    shifted = a - a.max(1, keepdims=True)
    out = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    return out, g - np.exp(out) * g.sum(1, keepdims=True)


def cumsum(a, b, rows, picks, g):
    return a.cumsum(1), g[:, ::-1].cumsum(1)[:, ::-1].copy()


def sort(a, b, rows, picks, g):
    order, da = np.argsort(a, 1, stable=True), np.zeros_like(a)
    np.put_along_axis(da, order, g, 1)
    return np.take_along_axis(a, order, 1), da


def matmul(a, b, rows, picks, g):
    return a @ b.T, g @ b, g.T @ a


def einsum_rows(a, b, rows, picks, g):
    return np.einsum("ij,ij->i", a, b), g[:, None] * b, g[:, None] * a


def reshape(a, b, rows, picks, g):
    return a.T.reshape(-1), g.reshape(a.T.shape).T.copy()


def cat(a, b, rows, picks, g):
    return np.concatenate([a, b], 1), *[part.copy() for part in np.split(g, 2, 1)]


def sliced(a, b, rows, picks, g):
    da = np.zeros_like(a)
    da[:, 1:] = g
    return a[:, 1:], da


def index_rows(a, b, rows, picks, g):
    da = np.zeros_like(a)
    flat = rows[:, None] * a.shape[1] + np.arange(a.shape[1])  # np.add.at is fastest on one axis
    np.add.at(da.ravel(), flat.ravel(), g.ravel())
    return a[rows], da


def gather(a, b, rows, picks, g):
    da = np.zeros_like(a)
    np.add.at(da.ravel(), (picks + a.shape[1] * np.arange(len(a))[:, None]).ravel(), g.ravel())
    return np.take_along_axis(a, picks, 1), da


def masked(a, b, rows, picks, g):
    mask, da = a > 0, np.zeros_like(a)
    da[mask] = g
    return a[mask], da


# Each case: the expression, for either library as ``m``, and the same by hand.
CASES = {
    "mul": (lambda m, a, b, rows, picks: a * b, mul),
    "broadcast": (lambda m, a, b, rows, picks: a + b[0], add_row),
    "tanh": (lambda m, a, b, rows, picks: a.tanh(), tanh),
    "exp": (lambda m, a, b, rows, picks: a.exp(), exp),
    "relu": (lambda m, a, b, rows, picks: a.relu(), relu),
    "where": (lambda m, a, b, rows, picks: m.where(a > 0, a, b), where),
    "sum": (lambda m, a, b, rows, picks: a.sum(1), total),
    "amax": (lambda m, a, b, rows, picks: a.amax(1), amax),
    "std": (lambda m, a, b, rows, picks: a.std(1), std),
    "norm": (lambda m, a, b, rows, picks: a.norm(dim=1), norm),
    "softmax": (lambda m, a, b, rows, picks: a.softmax(1), softmax),
    "log_softmax": (lambda m, a, b, rows, picks: a.log_softmax(1), log_softmax),
    "cumsum": (lambda m, a, b, rows, picks: a.cumsum(1), cumsum),
    "sort": (lambda m, a, b, rows, picks: a.sort(dim=1, stable=True).values, sort),
    "matmul": (lambda m, a, b, rows, picks: a @ b.T, matmul),
    "einsum": (lambda m, a, b, rows, picks: m.einsum("ij,kj->ik", a, b), matmul),
    "einsum_rows": (lambda m, a, b, rows, picks: m.einsum("ij,ij->i", a, b), einsum_rows),
    "reshape": (lambda m, a, b, rows, picks: a.T.reshape(-1), reshape),
    "cat": (lambda m, a, b, rows, picks: m.cat([a, b], 1), cat),
    "slice": (lambda m, a, b, rows, picks: a[:, 1:], sliced),
    "index_rows": (lambda m, a, b, rows, picks: a[rows], index_rows),
    "gather": (lambda m, a, b, rows, picks: a.gather(1, picks), gather),
    "mask": (lambda m, a, b, rows, picks: a[a > 0], masked),
}


def contender(m, expression, arrays, g):
    a, b, *indices = [m.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays]
    seed = m.tensor(g)

    def run():
        a.grad = b.grad = None
        out = expression(m, a, b, *indices)
        out.backward(seed)
        return out, a.grad, b.grad

    return run


def microseconds(functions, repeats, rounds=15):
    """The median time of each function, over interleaved rounds."""
    times = [[] for _ in functions]
    for _ in range(rounds):
        for function, found in zip(functions, times, strict=True):
            start = time.process_time()
            for _ in range(repeats):
                function()
            found.append((time.process_time() - start) / repeats * 1e6)
    return [statistics.median(found) for found in times]


def measure(name, shape):
    expression, by_hand = CASES[name]
    rng = np.random.default_rng(0)
    arrays = [
        *rng.standard_normal((2, *shape), np.float32),
        rng.integers(shape[0], size=shape[0]),
        rng.integers(shape[1], size=shape),
    ]
    g = rng.standard_normal(expression(tg, *map(tg.tensor, arrays)).shape, np.float32)
    runs = [contender(m, expression, arrays, g) for m in (tg, torch)]
    for run in runs:
        for found, expected in zip(run(), by_hand(*arrays, g), strict=False):
            np.testing.assert_allclose(found.detach().numpy(), expected, rtol=1e-3, atol=1e-3)
    return microseconds([*runs, lambda: by_hand(*arrays, g)], 100 if arrays[0].size < 100 else 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES), help="the cases to run")
    names = parser.parse_args().names
    print("| Op | Elements | Ours, µs | torch, µs | NumPy, µs | Ours / torch | Ours / NumPy |")
    print("|---|---|---|---|---|---|---|")
    for size, shape in SHAPES.items():
        for name in names:
            ours, theirs, bare = measure(name, shape)
            times = f"{ours:.0f} | {theirs:.0f} | {bare:.0f}"
            print(f"| {name} | {size} | {times} | {ours / theirs:.2f} | {ours / bare:.2f} |")


if __name__ == "__main__":
    main()
