"""A two-layer network with hand-written backpropagation: from a wrong line to a passing check.

The checker takes the NumPy code as it is. It names the line, and says what belongs there.
"""

import argparse
from pathlib import Path

import numpy as np

import tinygrad_mlp as tg


def forward(x, params):
    z1 = x @ params["W1"] + params["b1"]
    a1 = np.tanh(z1)
    scores = a1 @ params["W2"] + params["b2"]
    return scores, (x, a1, params["W2"])


def backward(dscores, cache):
    x, a1, W2 = cache
    dW2 = a1.T @ dscores
    db2 = dscores.sum(axis=0)
    da1 = dscores @ W2.T
    dz1 = da1 * (1 - a1)
    dW1 = x.T @ dz1
    db1 = dz1.sum(axis=0)
    return {"dW1": dW1, "db1": db1, "dW2": dW2, "db2": db2}


def mended(dscores, cache):
    x, a1, W2 = cache
    da1 = dscores @ W2.T
    dz1 = da1 * (1 - a1**2)
    return {"dW1": x.T @ dz1, "db1": dz1.sum(0), "dW2": a1.T @ dscores, "db2": dscores.sum(0)}


def main(quick=False, out=Path("out")):
    rng = np.random.default_rng(0)
    shapes = {"W1": (4, 8), "b1": (8,), "W2": (8, 3), "b2": (3,)}
    params = {name: rng.normal(size=shape) / 2 for name, shape in shapes.items()}
    inputs = rng.normal(size=(10, 4)), params

    wrong = tg.gradcheck(forward, inputs, backward=backward, raise_exception=False)
    print(wrong, end="\n\n")
    out.mkdir(parents=True, exist_ok=True)
    tg.draw(wrong).save(out / "wrong_line.html")

    right = tg.gradcheck(forward, inputs, backward=mended)
    print(right)
    return {"wrong": wrong, "mended": right}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("out"))
    main(**vars(parser.parse_args()))
