"""How long large graphs take to draw, and how heavy their pages are.

    python benchmarks/pictures.py

A time is the best of three, from ``tg.draw`` to the saved file, after ``backward()``.
"""

import gc
import tempfile
import timeit
from pathlib import Path

import numpy as np

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp import nn

OPS = 100_000


def chain(choices):
    y = x = tg.tensor(0.5, requires_grad=True, name="x")
    for choice in choices:
        y = y.sin() if choice == 0 else y * 1.01 if choice == 1 else y + x
    return y


def rnn():
    W, h = (tg.randn(16, 16) / 5).requires_grad_(), tg.zeros(8, 16)
    for _ in range(OPS // 3):
        h = (h @ W + tg.randn(8, 16)).tanh()
    return h.sum()


def mlp(sizes):
    return F.cross_entropy(nn.MLP(sizes, "tanh")(tg.randn(64, sizes[0])), np.arange(64) % 10)


GRAPHS = {
    "100,000 scalar ops in a loop": lambda: chain(np.arange(OPS) % 3),
    "100,000 scalar ops in random order": lambda: chain(
        np.random.default_rng(0).integers(3, size=OPS)
    ),
    "100,000 ops of an unrolled RNN": rnn,
    "784-1024-256-10 MLP, 1.07 M parameters": lambda: mlp([784, 1024, 256, 10]),
    "250 layers of 64, 1.04 M parameters": lambda: mlp([64] * 251),
}


def seconds(loss, path):
    return min(timeit.repeat(lambda: tg.draw(loss).save(path), gc.enable, number=1, repeat=3))


def main():
    tg.manual_seed(0)
    print("| Graph | SVG | HTML | Size of the HTML |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        svg, html = Path(folder, "graph.svg"), Path(folder, "graph.html")
        for name, build in GRAPHS.items():
            loss = build()
            loss.backward()
            times = f"{seconds(loss, svg):.2f} s | {seconds(loss, html):.2f} s"
            print(f"| {name} | {times} | {html.stat().st_size / 1e6:.2f} MB |")


if __name__ == "__main__":
    main()
