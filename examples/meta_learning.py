"""Learn weights from which one gradient step fits a new sine wave (MAML: Finn et al., 2017).

The loss is measured after a step of gradient descent, so its gradient passes through a gradient.
"""

import math
from pathlib import Path

from common import run, save
from matplotlib.figure import Figure

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp import nn, optim

SHOTS, INNER_RATE = 10, 0.01


def waves(tasks, x=None):
    """Points on a new wave for each task: the first SHOTS to learn from, the rest to test."""
    amplitude, phase = 0.5 + 4.5 * tg.rand(tasks, 1, 1), 2 * math.pi * tg.rand(tasks, 1, 1)
    x = 10 * tg.rand(tasks, 2 * SHOTS, 1) - 5 if x is None else x
    return x, amplitude * tg.sin(x + phase)


def main(quick=False, out=Path("out")):
    tg.manual_seed(0)
    model = nn.MLP([1, 40, 40, 1], activation="tanh")
    weights = dict(model.named_parameters())
    optimizer = optim.Adam(model.parameters(), lr=5e-3)

    def loss(weights, x, y):
        return F.mse_loss(tg.functional_call(model, weights, (x,)), y)

    def adapted(x, y):
        gradients = tg.grad(loss)(weights, x[:SHOTS], y[:SHOTS])
        return {name: weights[name] - INNER_RATE * gradients[name] for name in weights}

    def loss_after_adapting(x, y):
        return loss(adapted(x, y), x[SHOTS:], y[SHOTS:])

    @tg.compile
    def step():
        optimizer.zero_grad()
        tg.vmap(loss_after_adapting)(*waves(16)).mean().backward()
        optimizer.step()

    for _ in range(1000 if quick else 10_000):
        step()

    x, y = waves(200)
    before, after = loss(weights, x, y).item(), tg.vmap(loss_after_adapting)(x, y).mean().item()
    print(f"Squared error on new waves: {before:.2f} before the step, and {after:.2f} after it")

    figure = Figure(figsize=(12, 3.6), layout="constrained")
    line = tg.linspace(-5, 5, 100).unsqueeze(1)
    points = tg.cat([x[:3, :SHOTS], line.expand(3, -1, -1)], dim=1)
    for ax, x, y in zip(figure.subplots(1, 3, sharey=True), *waves(3, points), strict=True):
        ax.plot(line, y[SHOTS:], color="grey", label="a new wave")
        ax.plot(x[:SHOTS], y[:SHOTS], "k.", label="the points shown")
        ax.plot(line, model(line).detach(), ":", label="before")
        ax.plot(line, tg.functional_call(model, adapted(x, y), (line,)).detach(), label="one step")
    figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    save(figure, out / "meta_learning.png")
    return {"before": before, "after": after}


if __name__ == "__main__":
    run(main)
