"""Why depth and non-linearity matter: three networks of one size on two spirals.

Without an activation, any stack of layers is one straight line. With one, a deep network folds
the plane again and again, and learns far sooner than a shallow one with as many weights.
"""

from pathlib import Path

import numpy as np
from common import run, save
from matplotlib.figure import Figure

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp import nn, optim

NETWORKS = {
    "deep, linear": ([2, 16, 16, 16, 16, 2], "identity"),
    "shallow, ReLU": ([2, 180, 2], "relu"),
    "deep, ReLU": ([2, 16, 16, 16, 16, 2], "relu"),
}


def spirals(rng, points, turns=2.5):
    radius, arm = np.sqrt(rng.uniform(0.01, 1, points)), rng.integers(2, size=points)
    angle = 2 * np.pi * turns * radius + np.pi * arm
    X = 2 * radius[:, None] * np.c_[np.cos(angle), np.sin(angle)]
    return X + rng.normal(scale=0.04, size=X.shape), arm


def main(quick=False, out=Path("out")):
    tg.manual_seed(0)
    rng = np.random.default_rng(0)
    (X, y), test = spirals(rng, 1024), spirals(rng, 1024)
    grid = np.stack(np.meshgrid(*[np.linspace(-2.2, 2.2, 150)] * 2), axis=-1)

    results = {}
    figure = Figure(figsize=(12, 4.3), layout="constrained")
    for ax, name in zip(figure.subplots(1, 3), NETWORKS, strict=True):
        sizes, activation = NETWORKS[name]
        model = nn.MLP(sizes, activation=activation)
        history = tg.fit(
            model,
            X,
            y,
            loss=F.cross_entropy,
            optimizer=optim.Adam(model.parameters(), lr=5e-3),
            epochs=60 if quick else 100,
            batch_size=64,
            validation=test,
            metrics=["accuracy"],
            progress=False,
        )
        results[name] = history["val_accuracy"][-1]
        weights = sum(parameter.numel() for parameter in model.parameters())
        summary = f"{name}: {weights} weights, accuracy {results[name]:.2f}"
        print(summary)

        with tg.no_grad():
            chance = model(grid).softmax(-1)[..., 1]
        ax.contourf(
            *np.moveaxis(grid, -1, 0), chance, np.linspace(0, 1, 11), cmap="RdBu_r", alpha=0.5
        )
        ax.scatter(*X.T, c=y, s=4, cmap="RdBu_r")
        ax.set(title=summary, aspect="equal", xticks=[], yticks=[])
    save(figure, out / "spirals.png")
    return results


if __name__ == "__main__":
    run(main)
