"""Find a classic slip in hand-written NumPy backpropagation: a `+ b` on a line of its own.

Python reads that line as a statement that does nothing, so the forward pass drops the hidden
biases, while the backward pass still computes their gradients. The network trains all the same.
"""

import argparse
from pathlib import Path

import numpy as np

import tinygrad_mlp as tg


# fmt: off
def slipped(params, x):
    z = x @ params["W1"]
    + params["b1"]
    return np.tanh(z)
# fmt: on


def mended(params, x):
    return np.tanh(x @ params["W1"] + params["b1"])


def check(hidden_layer, params, x, y):
    def loss(params):
        return np.mean((hidden_layer(params, x) @ params["W2"] + params["b2"] - y) ** 2)

    def backward(params):
        hidden = hidden_layer(params, x)
        d_out = 2 * (hidden @ params["W2"] + params["b2"] - y) / y.size
        d_z = d_out @ params["W2"].T * (1 - hidden**2)
        return {"W1": x.T @ d_z, "b1": d_z.sum(0), "W2": hidden.T @ d_out, "b2": d_out.sum(0)}

    return tg.gradcheck(loss, params, grad=backward, raise_exception=False)


def main(quick=False, out=Path("out")):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(20, 4)), rng.normal(size=(20, 1))
    shapes = {"W1": (4, 8), "b1": (8,), "W2": (8, 1), "b2": (1,)}
    params = {name: rng.normal(size=shape) / 2 for name, shape in shapes.items()}
    reports = {layer.__name__: check(layer, params, x, y) for layer in (slipped, mended)}
    print(*reports.values(), sep="\n\n")
    return reports


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("out"))
    main(**vars(parser.parse_args()))
