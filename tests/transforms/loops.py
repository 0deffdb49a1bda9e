"""Functions that loop with ``scan``, of rows of shape (steps, batch, 3) and a 3 by 3 weight."""

import contextlib
import importlib
import math

import pytest

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp import nn

scans = importlib.import_module("tinygrad_mlp.transforms.scan")


@contextlib.contextmanager
def unrolled():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scans, "LEAST_ROLLED", math.inf)
        yield


def zeros(xs):
    return xs.new_zeros(xs.shape[1:])


def plain(xs, w):
    last, ys = tg.scan(lambda h, x: ((h @ w + x).tanh(),) * 2, zeros(xs), xs)
    return ys + last


def backwards(xs, w):
    def step(h, x):
        h = F.linear(h, w / w.norm(), w[0]).sigmoid() * x
        return h, h.sin() ** 2

    return tg.scan(step, xs.sum(0), xs, reverse=True)[1]


def swapped_carries(xs, w):
    def step(carry, x):
        a, b, c, same, _, time = carry
        return (b, (a @ w + c * time).tanh(), x, same, w[1], time + 0.25), (a, x, same * 2, 1.5)

    start = zeros(xs), zeros(xs) + w[0], zeros(xs) + w[2], w[2], w[0], 0.0
    last, ys = tg.scan(step, start, xs)
    return sum(y.sin().sum() for y in (*last, *ys))


def no_rows(xs, w):
    return tg.scan(lambda h, _: (h + (h @ w).sin() / 4, None), xs.sum(0), length=len(xs))[0]


def two_biases(xs, w):
    last, ys = tg.scan(lambda h, x: ((h + w[0]).sin() + x, h + w[0]), zeros(xs), xs)
    return ys * last


def no_carry(xs, w):
    return tg.scan(lambda _, x: (None, (x @ w).softmax(1)), None, xs)[1]


def one_vector(xs, w):
    return tg.scan(lambda h, x: ((w @ h + x).tanh(), h.sum()), w[0], xs.sum(1))[1]


def rows_that_meet(xs, w):
    def step(h, x):
        h = (h @ w + x).tanh()
        return h - h.mean(0), h.amax()

    last, ys = tg.scan(step, zeros(xs), xs)
    return last * ys.sum()


def dropout(xs, w):
    def step(h, x):
        return (F.dropout(h, 0.3) @ w + x).relu() / 2 + tg.rand(3), h

    return tg.scan(step, zeros(xs), xs, reverse=True)[1] * tg.rand(3)


def nested(xs, w):
    def outer(h, x):
        h, ys = tg.scan(lambda c, _: ((c @ w + x).tanh(), c), h, length=3)
        return h, ys.sum(0)

    return tg.scan(outer, zeros(xs), xs)[1]


def greedy(xs, w):
    def step(carry, x):
        h, token = carry
        h = (F.embedding(token, w) + h * x).tanh()
        return (h, h.argmax(1)), (h, h > 0)

    (_, token), (ys, signs) = tg.scan(step, (zeros(xs), zeros(xs)[:, 0].long()), xs)
    return ys * signs + token[:, None]


def two_precisions(xs, w):
    def step(carry, x):
        h, halves = carry
        return ((h @ w + x * halves).tanh(), halves / 2 + (h > 0)), h

    return tg.scan(step, (zeros(xs), zeros(xs).float()), xs)[1]


def writes(xs, w):
    def step(carry, x):
        h, i = carry
        h[:, i] = (x @ w).tanh().sum(1) * h[:, i - 1].cos()
        return (h, (i + 1) % 3), h

    return tg.scan(step, (zeros(xs), 0), xs)[1]


def stopped(xs, w):
    def step(h, x):
        with tg.no_grad():
            scale = (h * w[0]).cos()
        return (h @ w * scale + x).tanh(), h * x

    return tg.scan(step, zeros(xs), xs)[1]


def inner_gradient(xs, w):
    force = tg.grad(lambda q, x: ((q @ w).tanh() * x).sum())
    return tg.scan(lambda q, x: (q - force(q, x) / 4, q), zeros(xs), xs)[1]


def unused_infinity(xs, w):
    return tg.scan(lambda h, x: ((h @ w + x).tanh(), h * x * math.inf), zeros(xs), xs)[0]


def masked_infinity(xs, w):
    def step(h, x):
        return tg.where(x > 0, (h @ w + 9).relu().mul(x > 0).sqrt(), x), h

    return tg.scan(step, zeros(xs), xs)[1]


def on_numpy(xs, w):
    return tg.scan(lambda h, x: ((h @ w + x).cumsum(1).atan(), h), zeros(xs), xs)[1]


def _layer(kind, **settings):
    layer = kind(3, 4, dtype=tg.float64, **settings)

    def through_layer(xs, w):
        weights = {
            name: p.detach() * w.flatten()[i % 9]
            for i, (name, p) in enumerate(layer.named_parameters())
        }
        ys, last = tg.func.functional_call(layer, weights, (xs,))
        return ys.sum(2) + last[-1].sum()

    return through_layer


def _seeded_layers():
    state = tg.get_rng_state()
    tg.manual_seed(0)
    yield "lstm", _layer(nn.LSTM, proj_size=2)
    yield "gru", _layer(nn.GRU, bidirectional=True)
    tg.set_rng_state(state)


LOOPS = {
    f.__name__: f
    for f in (
        *(plain, backwards, swapped_carries, no_rows, no_carry, one_vector, rows_that_meet),
        *(dropout, nested, greedy, two_precisions, writes, stopped, inner_gradient),
        *(unused_infinity, masked_infinity, on_numpy, two_biases),
    )
} | dict(_seeded_layers())
