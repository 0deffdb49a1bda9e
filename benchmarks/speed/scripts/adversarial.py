"""A generative adversarial network for points on a ring."""

import math

import torch
from torch import nn


def network(inputs, *last):
    hidden = [layer for n in (inputs, 64) for layer in (nn.Linear(n, 64), nn.LeakyReLU(0.2))]
    return nn.Sequential(*hidden, *last)


torch.manual_seed(0)
generator, critic = network(8, nn.Linear(64, 2)), network(2, nn.Linear(64, 1), nn.Sigmoid())
generator_optimizer = torch.optim.Adam(generator.parameters(), 3e-4, (0.5, 0.999))
critic_optimizer = torch.optim.Adam(critic.parameters(), 3e-4, (0.5, 0.999))
criterion, ones, zeros = nn.BCELoss(), torch.ones(128, 1), torch.zeros(128, 1)

for step in range(4000):
    angles = torch.rand(128) * 2 * math.pi
    real = torch.stack([angles.cos(), angles.sin()], 1) + 0.05 * torch.randn(128, 2)
    fake = generator(torch.randn(128, 8))

    critic_optimizer.zero_grad()
    critic_loss = criterion(critic(real), ones) + criterion(critic(fake.detach()), zeros)
    critic_loss.backward()
    critic_optimizer.step()

    generator_optimizer.zero_grad()
    loss = criterion(critic(fake), ones)
    loss.backward()
    generator_optimizer.step()
    if step % 500 == 0:
        print(step, critic_loss.item(), loss.item())

assert abs(fake.norm(dim=1).mean().item() - 1) < 0.25
