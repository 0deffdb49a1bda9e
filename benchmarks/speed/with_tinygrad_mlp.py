"""Our contenders. Each function returns what is to be timed: see ``contest.py``."""

import dataclasses
import itertools
import time

import networks
import numpy as np
from workloads import BATCHES, LEARNING_RATE, VISCOSITY, Custom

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
    if isinstance(work, Custom):
        parameters, model = networks.build(work, library)
    else:
        model = network(work, library)
        parameters = model.parameters()
    optimizer = library.optim.Adam(parameters, lr=LEARNING_RATE, **adam)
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


def ordinary_loop(work, library=tg, sizes=None, prepare=None, **adam):
    """Each step indexes a fresh batch, and appends the loss to a list."""
    step, losses, counter = training_step(work, library, **adam), [], itertools.count()
    X, Y = (library.tensor(a.reshape(-1, *a.shape[2:])) for a in work.data())
    sizes = itertools.cycle(sizes or [work.batch])

    def counted_step(x, y):
        losses.append(step(x, y).item())

    logged = prepare(counted_step) if prepare else counted_step

    def run(count):
        losses.clear()
        for _ in range(count):
            start = next(counter) % BATCHES * work.batch
            rows = slice(start, start + next(sizes))
            logged(X[rows], Y[rows])
        return losses[-1]

    return run


def _accelerated(loop):
    def run(count):
        with tg.accelerate():
            return loop(count)

    return run


def accelerated(work):
    return _accelerated(ordinary_loop(work))


def replayed(work):
    return ordinary_loop(work, prepare=tg.compile)


def changing_shapes(work):
    """The batch has one of a thousand sizes, at random."""
    sizes = np.random.default_rng(0).integers(1, 1001, 10_000).tolist()
    return ordinary_loop(dataclasses.replace(work, batch=1000), sizes=sizes)


def changing_branches(work):
    """Each of twelve layers has one of three activations, at random."""
    tg.manual_seed(0)
    layers = tg.nn.ModuleList(tg.nn.Linear(16, 16) for _ in range(12))
    activations, rng = [tg.tanh, tg.relu, tg.sigmoid], np.random.default_rng(0)
    optimizer, x = optim.Adam(layers.parameters()), tg.randn(work.batch, 16)

    def run(count):
        for choices in rng.integers(0, 3, (count, len(layers))).tolist():
            h = x
            for layer, choice in zip(layers, choices, strict=True):
                h = activations[choice](layer(h))
            optimizer.zero_grad()
            loss = h.square().mean()
            loss.backward()
            optimizer.step()
        return loss.item()

    return run


def accelerated_shapes(work):
    return _accelerated(changing_shapes(work))


def accelerated_branches(work):
    return _accelerated(changing_branches(work))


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


def looping(job):
    """A compiled training step of a small recurrent network, with its loop in some form."""
    form, steps = job
    tg.manual_seed(0)
    layer = tg.nn.LSTM(16, 32) if form == "layer" else tg.nn.RNNCell(16, 32)
    optimizer, x = optim.Adam(layer.parameters()), tg.randn(steps, 8, 16)

    def states(x):
        h = x.new_zeros(8, 32)
        if form == "layer":
            return layer(x)[0]
        if form == "scan":
            return tg.scan(lambda h, row: (layer(row, h),) * 2, h, x)[1]
        out = x.new_zeros(steps, 8, 32) if form.endswith("rows") else None
        for t in range(steps):
            h = layer(x[t], h)
            if out is not None:
                out[t] = h
        return h if out is None else out

    def step(x):
        optimizer.zero_grad()
        loss = states(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    ready = step if form == "eager rows" else tg.compile(step, strict="pure")
    return lambda count: [ready(x).item() for _ in range(count)][-1]


def gradcheck(work):
    model, x = network(work), work.data()[0][0]
    return lambda count: float(np.all([tg.gradcheck(model, (x,)) for _ in range(count)]))
