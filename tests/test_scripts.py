"""Programs as people write them give the same numbers compiled as they do eagerly.

Each script takes a decorator, which is either ``tg.compile`` or one that does nothing, and yields
whatever a user could look at after each step.
"""

import copy
import functools

import numpy as np
import pytest

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp import nn, optim

STEPS = 4


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


def gan_with_two_optimisers(compiled):
    forger, critic = nn.MLP([3, 8, 2]), nn.MLP([2, 8, 1])
    forging = optim.Adam(forger.parameters(), lr=0.01, betas=(0.5, 0.999))
    judging = optim.RMSprop(critic.parameters())
    bce = nn.BCEWithLogitsLoss()

    @compiled
    def step(real):
        fake, ones = forger(tg.randn(len(real), 3)), tg.ones(len(real), 1)
        judged = descend(judging, bce(critic(real), ones) + bce(critic(fake.detach()), 1 - ones))
        return judged, descend(forging, bce(critic(fake), ones))

    for _ in range(STEPS):
        yield from step(tg.randn(5, 2))
        yield from forger.parameters()
        yield from (p.grad for p in critic.parameters())


def recurrent_network_with_carried_state(compiled):
    embed, cell, head = nn.Embedding(6, 3, padding_idx=0), nn.Linear(7, 4), nn.Linear(4, 6)
    model = nn.ModuleList([embed, cell, head])
    optimizer = optim.AdamW(model.parameters(), lr=0.01)

    @compiled
    def step(tokens, state):
        logits = []
        for column in embed(tokens[:, :-1]).unbind(1):
            state = cell(tg.cat([column, state], dim=1)).tanh()
            logits.append(head(state))
        loss = F.cross_entropy(tg.stack(logits, dim=2), tokens[:, 1:], ignore_index=0)
        model.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        return loss, state.detach()

    state = tg.zeros(3, 4)
    for _ in range(STEPS):
        loss, state = step(tg.randint(6, (3, 4)).numpy(), state)
        yield from (loss, state, embed.weight)


def accumulated_gradients_and_averaged_weights(compiled):
    model = nn.MLP([3, 5, 1], dropout=0.2)
    average = copy.deepcopy(model).eval()
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler = optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.5)

    @compiled
    def accumulate(x, y):
        F.mse_loss(model(x), y).backward()

    @compiled
    def update():
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
            mean.data = 0.9 * mean.data + 0.1 * weight.data

    for _ in range(STEPS):
        for _ in range(3):
            accumulate(tg.randn(4, 3), tg.randn(4, 1))
        update()
        yield average(tg.ones(1, 3))


def burgers_equation_on_fresh_points(compiled):
    model = nn.MLP([2, 6, 1], activation="tanh")
    optimizer = optim.Adam(model.parameters(), lr=0.01)

    def slope(u, x):
        return tg.autograd.grad(u, x, tg.ones_like(u), create_graph=True)[0]

    @compiled
    def step(x, t):
        u = model(tg.cat([x, t], dim=1))
        u_x = slope(u, x)
        return descend(optimizer, (slope(u, t) + u * u_x - 0.01 * slope(u_x, x)).square().mean())

    for _ in range(STEPS):
        x, t = tg.rand(9, 1, requires_grad=True), tg.rand(9, 1, requires_grad=True)
        yield step(x, t)
        yield x.grad


def convolutions_in_a_trainer_class(compiled):
    class Trainer:
        def __init__(self):
            self.model = nn.Sequential(
                nn.Conv1d(2, 3, 3, bias=False),
                nn.BatchNorm1d(3),
                nn.MaxPool1d(9, 2),
                nn.Flatten(),
                nn.Linear(12, 3),
            )
            self.optimizer = optim.SGD(self.model.parameters(), lr=0.1)
            self.losses = []

        @compiled
        def step(self, x, y):
            return descend(self.optimizer, F.cross_entropy(self.model(x), y)).item()

    trainer = Trainer()
    for _ in range(STEPS):
        trainer.losses.append(trainer.step(tg.randn(4, 2, 17), y=tg.randint(3, (4,))))
        yield from trainer.model.state_dict().values()
    yield tg.tensor(trainer.losses)


def per_example_clipping_on_a_dict_of_weights(compiled):
    def loss_of(weights, x, y):
        return ((x @ weights["w"] + weights["b"]).tanh() - y).square().sum()

    @compiled
    def step(weights, x, y):
        grads = tg.vmap(tg.grad(loss_of), (None, 0, 0))(weights, x, y)
        norms = sum(g.flatten(1).square().sum(1) for g in grads.values()).sqrt()
        shrink = (1 / norms).clamp(max=1)
        clipped = {name: tg.einsum("n,n...->...", shrink, g) for name, g in grads.items()}
        return {name: w - 0.1 * (clipped[name] + tg.randn_like(w)) for name, w in weights.items()}

    weights = {"w": tg.randn(3, 2), "b": tg.zeros(2)}
    for _ in range(STEPS):
        weights = step(weights, tg.randn(4, 3), tg.randn(4, 2))
        yield from weights.values()


def observed(script, decorator):
    tg.manual_seed(0)
    return [x.detach().numpy().copy() for x in script(decorator)]


@pytest.mark.parametrize(
    "script",
    [
        gan_with_two_optimisers,
        recurrent_network_with_carried_state,
        accumulated_gradients_and_averaged_weights,
        burgers_equation_on_fresh_points,
        convolutions_in_a_trainer_class,
        per_example_clipping_on_a_dict_of_weights,
    ],
)
def test_a_script_compiles_and_gives_its_eager_results(script):
    eager = observed(script, lambda function: function)
    native = observed(script, functools.partial(tg.compile, strict="pure"))
    assert len(eager) >= STEPS
    for found, expected in zip(native, eager, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5, strict=True)
