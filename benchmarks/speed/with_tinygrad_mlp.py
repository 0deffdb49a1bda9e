"""Our contenders. Each function returns what is to be timed: see ``contest.py``."""

import itertools
import time

import numpy as np
from workloads import LEARNING_RATE, VISCOSITY

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp import optim


def network(work, library=tg):
    """The model, in this library or in PyTorch, which spells it the same way."""
    nn = library.nn
    activations = dict(relu=nn.ReLU, tanh=nn.Tanh, sigmoid=nn.Sigmoid, gelu=nn.GELU, silu=nn.SiLU)
    layers = []
    for (weight, bias), activation in itertools.zip_longest(work.weights(), work.hidden()):
        layers.append(nn.Linear(*weight.shape[::-1]))
        layers[-1].weight.data, layers[-1].bias.data = library.tensor(weight), library.tensor(bias)
        if activation:
            norms = {"layer": nn.LayerNorm, "batch": nn.BatchNorm1d}
            layers += [norms[work.norm](len(bias))] if work.norm else []
            layers.append(activations[activation]())
            layers += [nn.Dropout(work.dropout)] if work.dropout else []
    return nn.Sequential(*layers).to(getattr(library, work.dtype))


def training_step(work, library=tg, **adam):
    model = network(work, library)
    optimizer = library.optim.Adam(model.parameters(), lr=LEARNING_RATE, **adam)
    grad, functional = library.autograd.grad, library.nn.functional

    def burgers(points, _):
        points = points.detach().requires_grad_()
        u = model(points)
        (slopes,) = grad(u.sum(), points, create_graph=True)
        (bends,) = grad(slopes[:, 0].sum(), points, create_graph=True)
        return ((slopes[:, 1] + u[:, 0] * slopes[:, 0] - VISCOSITY * bends[:, 0]) ** 2).mean()

    loss_of = {
        "cross_entropy": lambda x, y: functional.cross_entropy(model(x), y),
        "mse": lambda x, y: functional.mse_loss(model(x), y),
        "burgers": burgers,
    }[work.loss]

    def step(x, y):
        optimizer.zero_grad()
        loss = loss_of(x, y)
        loss.backward()
        optimizer.step()
        return loss

    return step


def stepping(step, work, library=tg):
    batches = [(library.tensor(x), library.tensor(y)) for x, y in zip(*work.data(), strict=True)]
    batches = itertools.cycle(batches)

    def run(count):
        for x, y in itertools.islice(batches, count):
            loss = step(x, y)
        return loss.item()

    return run


def eager(work):
    return stepping(training_step(work), work)


def compiled(work):
    return stepping(tg.compile(training_step(work), strict="pure"), work)


def fit(work):
    """Times whole epochs between two callbacks, so shuffling and gathering count."""
    model, steps = network(work), work.steps_per_epoch()
    optimizer = optim.Adam(model.parameters(), lr=LEARNING_RATE)
    x, y = (array.reshape(-1, *array.shape[2:]) for array in work.data(steps))

    def run(count):
        ends = []
        settings = dict(epochs=count + 1, batch_size=work.batch, compile=True, progress=False)
        settings["shuffle"] = hasattr(run, "seconds")  # the first run must agree with JAX's
        settings["callbacks"] = lambda *_: ends.append(time.perf_counter())
        history = tg.fit(model, x, y, loss=F.cross_entropy, optimizer=optimizer, **settings)
        run.seconds = (ends[-1] - ends[0]) / steps
        return history["loss"][0]

    return run


def inference(work):
    model, row = tg.compile(network(work).eval(), strict="pure"), tg.tensor(work.data()[0][0, :1])

    @tg.no_grad()
    def run(count):
        for _ in range(count):
            result = model(row)
        return result.sum().item()

    return run


def scalar_graph(ops, library=tg):
    def run(count):
        for _ in range(count):
            x = y = library.tensor(0.5, requires_grad=True)
            for _ in range(ops // 4):
                y = (y * x + 0.25).tanh() - x
            y.backward()
        return x.grad.item()

    return run


def gradcheck(work):
    model, x = network(work), work.data()[0][0]
    return lambda count: float(np.all([tg.gradcheck(model, (x,)) for _ in range(count)]))
