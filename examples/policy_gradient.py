"""An agent learns to balance a pole on a cart, by the policy gradient with a learnt baseline.

The policy is a distribution over two pushes. Each update makes those pushes more likely after
which the pole stayed up for longer than the baseline expected.
"""

from pathlib import Path

import numpy as np
from common import run, save
from matplotlib.figure import Figure

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp import nn, optim
from tinygrad_mlp.distributions import Categorical

CARTS, STEPS, DISCOUNT = 32, 200, 0.98


def advance(states, pushes):
    """A fiftieth of a second for each cart (Barto, Sutton and Anderson, 1983)."""
    _, speed, angle, spin = states.T
    sin, cos = np.sin(angle), np.cos(angle)
    pull = (np.where(pushes, 10, -10) + 0.05 * spin**2 * sin) / 1.1
    turn = (9.8 * sin - cos * pull) / (0.5 * (4 / 3 - cos**2 / 11))
    return states + 0.02 * np.stack([speed, pull - turn * cos / 22, spin, turn], axis=1)


def play(policy, rng):
    """One episode on each cart: the states, the pushes, and which carts were still in play."""
    states, playing, steps = rng.uniform(-0.05, 0.05, (CARTS, 4)), np.ones(CARTS, bool), []
    while playing.any() and len(steps) < STEPS:
        with tg.no_grad():
            pushes = Categorical(logits=policy(states)).sample().numpy()
        steps.append((states, pushes, playing))
        states = np.where(playing[:, None], advance(states, pushes), states)
        playing = playing & (abs(states[:, 0]) < 2.4) & (abs(states[:, 2]) < 0.21)
    return map(np.array, zip(*steps, strict=True))


def main(quick=False, out=Path("out")):
    tg.manual_seed(0)
    rng = np.random.default_rng(0)
    policy, baseline = nn.MLP([4, 32, 2], "tanh"), nn.MLP([4, 32, 1], "tanh")
    optimizer = optim.Adam([*policy.parameters(), *baseline.parameters()], lr=0.02)
    lengths = []
    for update in range(25 if quick else 80):
        states, pushes, playing = play(policy, rng)
        lengths.append(playing.sum(0).mean())
        steps_left = playing[::-1].cumsum(0)[::-1]
        returns = tg.tensor(1 - DISCOUNT ** steps_left[playing], dtype=tg.float32)

        choice, expected = Categorical(logits=policy(states[playing])), baseline(states[playing])
        advantage = returns - expected.squeeze(1).detach()
        gain = choice.log_prob(pushes[playing]) * (advantage - advantage.mean()) / advantage.std()
        loss = F.mse_loss(expected, returns) - gain.mean() - 0.01 * choice.entropy().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if update % 10 == 0:
            print(f"Update {update:2}: the pole stays up for {lengths[-1]:.0f} of {STEPS} steps")

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(lengths)
    axes.set(title="Balancing a pole", xlabel="update", ylabel="mean steps before it falls")
    save(figure, out / "policy_gradient.png")
    return {"first": lengths[0], "last": np.mean(lengths[-3:])}


if __name__ == "__main__":
    run(main)
