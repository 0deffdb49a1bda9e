"""Why the first weights matter.

Equal weights never separate. Too small a variance stalls a deep network. Different seeds find
different minima.
"""

from pathlib import Path

import numpy as np
from common import run, save
from matplotlib.figure import Figure

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp import nn, optim

X = np.linspace(-3, 3, 64)[:, None]
Y = np.sin(2 * X)


def train(model, optimizer, epochs):
    settings = {"epochs": epochs, "batch_size": None, "progress": False}
    return tg.fit(model, X, Y, loss=F.mse_loss, optimizer=optimizer, **settings)["loss"]


def symmetry(ax, epochs):
    """Neurons that start alike get the same gradient, so sixteen of them act as one."""
    results = {}
    ax.plot(X, Y, ".", color="grey")
    for start in "equal", "random":
        model = nn.MLP([1, 16, 1], activation="tanh")
        if start == "equal":
            for parameter in model.parameters():
                nn.init.constant_(parameter, 0.5)
        train(model, optim.Adam(model.parameters(), lr=0.03), epochs)
        results[f"{start}_spread"] = next(model.parameters()).std().item()
        ax.plot(X, model(X).detach(), label=f"{start} weights")
    ax.set(title="Equal weights never separate", xlabel="x")
    ax.legend()
    return results


def variance(ax, epochs):
    """Each of eight layers shrinks the signal, and the gradient with it."""
    results = {}
    for start in "small", "He":
        model = nn.MLP([1, *[32] * 8, 1], activation="relu")
        if start == "small":
            for name, parameter in model.named_parameters():
                nn.init.normal_(parameter, std=0.01 if name.endswith("weight") else 0.0)
        losses = train(model, optim.SGD(model.parameters(), lr=0.005, momentum=0.9), epochs)
        results[f"{start}_loss"] = losses[-1]
        ax.semilogy(losses, label="variance 0.0001" if start == "small" else "variance 2 / inputs")
    ax.set(title="A small variance stalls a deep network", xlabel="epoch", ylabel="loss")
    ax.legend()
    return results


def seeds(ax, epochs):
    """A network with no neurons to spare ends up wherever its start leads."""
    losses = []
    ax.plot(X, Y, ".", color="grey")
    for seed in range(4):
        tg.manual_seed(seed)
        model = nn.MLP([1, 3, 3, 1], activation="relu")
        losses.append(train(model, optim.Adam(model.parameters(), lr=0.05), epochs)[-1])
        ax.plot(X, model(X).detach(), label=f"seed {seed}: loss {losses[-1]:.2f}")
    ax.set(title="Different seeds find different minima", xlabel="x")
    ax.legend(fontsize="small")
    return {"best_seed_loss": min(losses), "worst_seed_loss": max(losses)}


def main(quick=False, out=Path("out")):
    tg.manual_seed(0)
    figure = Figure(figsize=(13, 4), layout="constrained")
    results = {}
    for ax, experiment in zip(figure.subplots(1, 3), (symmetry, variance, seeds), strict=True):
        results |= experiment(ax, 200 if quick else 2000)
    for name, value in results.items():
        print(f"{name}: {value:.4f}")
    save(figure, out / "initialisation.png")
    return results


if __name__ == "__main__":
    run(main)
