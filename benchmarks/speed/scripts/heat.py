"""A physics-informed network for the heat equation, at fresh points on each step."""

import math

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(
    *[layer for n in (2, 32, 32) for layer in (nn.Linear(n, 32), nn.Tanh())], nn.Linear(32, 1)
)
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)


def u(x, t):
    return model(torch.cat([x, t], 1))


def slope(y, x):
    return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0]


for step in range(3000):
    x, t = torch.rand(400, 1, requires_grad=True), torch.rand(400, 1, requires_grad=True)
    inside = u(x, t)
    residual = slope(inside, t) - 0.1 * slope(slope(inside, x), x)
    edge = torch.rand(50, 1)
    start = u(edge, torch.zeros_like(edge)) - torch.sin(math.pi * edge)
    ends = u(torch.randint(2, (50, 1)).float(), edge)
    loss = (residual**2).mean() + (start**2).mean() + (ends**2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 500 == 0:
        print(step, loss.item())

assert loss.item() < 0.01
