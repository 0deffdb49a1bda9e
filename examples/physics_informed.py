"""Solve the heat equation with no data: the loss is how badly the network breaks the equation.

u_t = k u_xx on the unit square, with u(x, 0) = sin(πx) and cold ends. The exact solution is
exp(-kπ²t) sin(πx). The loss holds second derivatives, so its gradient is a third.
"""

import math
from pathlib import Path

from common import run, save
from matplotlib.figure import Figure

import tinygrad_mlp as tg
from tinygrad_mlp import nn, optim

K = 0.2


class Temperature(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.MLP([2, 20, 20, 1], activation="tanh")

    def forward(self, x, t):
        # The start and both ends are right whatever the network gives.
        return tg.sin(math.pi * x) + t * x * (1 - x) * self.net(tg.cat([x, t], dim=1))


def derivative(u, x):
    return tg.autograd.grad(u.sum(), x, create_graph=True)[0]


def main(quick=False, out=Path("out")):
    tg.manual_seed(0)
    steps = 300 if quick else 5000
    model = Temperature()
    optimizer = optim.Adam(model.parameters(), lr=0.02)
    scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    @tg.compile
    def step():
        x, t = tg.rand(128, 1, requires_grad=True), tg.rand(128, 1, requires_grad=True)
        u = model(x, t)
        residual = derivative(u, t) - K * derivative(derivative(u, x), x)
        loss = residual.square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    losses = []
    for _ in range(steps):
        losses.append(step().item())
        scheduler.step()

    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    x, error = tg.linspace(0, 1, 41).unsqueeze(1), 0.0
    for t in 0.0, 0.25, 0.5, 1.0:
        with tg.no_grad():
            u = model(x, tg.full_like(x, t))
        exact = math.exp(-K * math.pi**2 * t) * tg.sin(math.pi * x)
        error = max(error, (u - exact).abs().max().item())
        left.plot(x, exact, color="black", linewidth=0.8)
        left.plot(x, u, ".", label=f"t = {t}")
    print(f"Largest error against the exact solution: {error:.1e}")
    left.set(title="The network (dots) and the exact solution (lines)", xlabel="x", ylabel="u")
    left.legend()
    right.semilogy(losses, linewidth=0.6)
    right.set(title="Mean squared residual", xlabel="step")
    save(figure, out / "physics_informed.png")
    return {"error": error}


if __name__ == "__main__":
    run(main)
