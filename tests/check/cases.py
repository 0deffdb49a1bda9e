"""Families of right and wrong gradients, written so that any engine can run them.

A case's ``run(lib, *inputs)`` takes its functions from ``lib``: NumPy's names, and ``custom``,
which makes an op of a NumPy function and its rules.
"""

import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

import tinygrad_mlp as tg


class Case(NamedTuple):
    name: str
    run: Callable
    inputs: list[np.ndarray]
    #: For a wrong gradient: the op, the argument, and the mistake if it is a usual one.
    culprit: tuple[str, int, str | None] | None = None


NAMES = ("tanh", "sin", "exp", "log", "sqrt", "abs", "maximum", "where")
OURS = SimpleNamespace(
    **{name: getattr(np, name) for name in NAMES},
    relu=lambda x: x.relu(),
    sigmoid=lambda x: x.sigmoid(),
    softmax=lambda x: x.softmax(-1),
    rowmax=lambda x: x.amax(-1, keepdim=True),
    custom=lambda forward, rules: tg.primitive(forward).defvjp(*rules),
)


def check(case, **options):
    inputs = [tg.tensor(x, requires_grad=True) for x in case.inputs]
    return tg.gradcheck(lambda *xs: case.run(OURS, *xs), inputs, raise_exception=False, **options)


# Right gradients

SMOOTH = [
    lambda lib, x, y: lib.tanh(x),
    lambda lib, x, y: lib.sin(x),
    lambda lib, x, y: lib.sigmoid(x),
    lambda lib, x, y: lib.softmax(x),
    lambda lib, x, y: lib.exp(lib.tanh(x)),
    lambda lib, x, y: lib.log(1 + x * x),
    lambda lib, x, y: lib.sqrt(1 + x * x),
    lambda lib, x, y: x + y,
    lambda lib, x, y: x - 0.5 * y,
    lambda lib, x, y: x * y,
    lambda lib, x, y: x / (1 + y * y),
    lambda lib, x, y: x - x.mean(0),
    lambda lib, x, y: (x @ y.T) @ y / x.shape[1],
    lambda lib, x, y: x * y[0],
]
KINKED = [
    lambda lib, x, y: lib.relu(x),
    lambda lib, x, y: lib.abs(x),
    lambda lib, x, y: lib.maximum(x, y),
    lambda lib, x, y: x - lib.rowmax(x),
    lambda lib, x, y: lib.where(x > 0, x, 0.1 * x),
    lambda lib, x, y: lib.relu(x + 1) - lib.relu(x - 1),
]
STYLES = ("plain", "kinks", "bad scaling", "float32")


def correct(seed):
    """A random graph of built-in ops with shared values. One in eight is large."""
    rng = np.random.default_rng(seed)
    style = STYLES[seed % 4]
    shape = rng.integers(9, 16, 2) if rng.random() < 1 / 8 else rng.integers(1, 5, 2)
    inputs = [rng.normal(size=shape) for _ in range(2)]
    ops, factors = SMOOTH + KINKED, np.ones(8)
    if style == "kinks":  # exactly on kinks and ties, or a hair away
        ops = SMOOTH + 3 * KINKED
        inputs = [np.round(x) + rng.choice([0, 0, 1e-7, -1e-5, 0.3], shape) for x in inputs]
    elif style == "bad scaling":
        inputs = [x * 10.0 ** rng.integers(-8, 5, rng.choice([1, shape[1]])) for x in inputs]
        factors = 10.0 ** rng.choice([-6, -3, 0, 0, 0, 3], 8)
    elif style == "float32":
        inputs = [(x * rng.choice([1, 1, 30])).astype(np.float32) for x in inputs]
    steps = [
        (ops[rng.integers(len(ops))], int(rng.integers(i + 2)), float(factors[i]))
        for i in range(rng.integers(2, 9))
    ]
    reduce = rng.random() < 0.5

    def run(lib, *values):
        values = list(values)
        for op, other, factor in steps:
            values.append(op(lib, values[-1], values[other]) * factor)
        return values[-1].sum() if reduce else values[-1]

    return Case(f"{style} {seed}", run, inputs)


# Wrong gradients


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def _scatter(g, x, add):
    out = np.zeros_like(x)
    if add:
        np.add.at(out, _rows(x), g)
    else:
        out[_rows(x)] = g
    return out


def _rows(x):
    return np.arange(len(x)) // 2


def _one_element(gradient, factor):
    gradient = gradient.copy()
    gradient.flat[gradient.size * 5 // 7] *= factor
    return gradient


#: Each op on square matrices ``x`` and ``y``, or a row ``b``: its forward and its right rules.
OPS = {
    "cube": (lambda x: x**3, lambda g, out, x: 3 * g * x**2),
    "wave": (lambda x: np.sin(2 * x), lambda g, out, x: 2 * g * np.cos(2 * x)),
    "logistic": (lambda x: _sigmoid(x), lambda g, out, x: g * out * (1 - out)),
    "leaky": (lambda x: np.where(x > 0, x, x / 10), lambda g, out, x: np.where(x > 0, g, g / 10)),
    "swish": (
        lambda x: x * _sigmoid(x),
        lambda g, out, x: g * (out + _sigmoid(x) * (1 - out)),
    ),
    "normalise": (
        lambda x: _softmax(x),
        lambda g, out, x: out * (g - (g * out).sum(-1, keepdims=True)),
    ),
    "running": (lambda x: x.cumsum(0), lambda g, out, x: g[::-1].cumsum(0)[::-1]),
    "lookup": (lambda x: x[_rows(x)], lambda g, out, x: _scatter(g, x, add=True)),
    "product": (lambda x, y: x @ y, lambda g, out, x, y: g @ y.T, lambda g, out, x, y: x.T @ g),
    "ratio": (
        lambda x, y: x / (2 + y),
        lambda g, out, x, y: g / (2 + y),
        lambda g, out, x, y: -g * out / (2 + y),
    ),
    "shift": (lambda x, b: x + b, lambda g, out, x, b: g, lambda g, out, x, b: g.sum(0)),
    "gain": (lambda x, b: x * b, lambda g, out, x, b: g * b, lambda g, out, x, b: (g * x).sum(0)),
}

#: Ways to spoil any rule, and the mistake that each is.
MUTATIONS = {
    "sign": (lambda rule, g, *rest: -rule(g, *rest), "flipped sign"),
    "doubled": (lambda rule, g, *rest: 2 * rule(g, *rest), "constant factor"),
    "0.05% off": (lambda rule, g, *rest: 1.0005 * rule(g, *rest), "constant factor"),
    "zero": (lambda rule, g, *rest: 0 * rule(g, *rest), "no gradient"),
    "no upstream": (
        lambda rule, g, *rest: rule(0 * g + 1 + np.eye(len(g)), *rest),
        "upstream gradient ignored",
    ),
    "abs upstream": (
        lambda rule, g, *rest: rule(abs(g), *rest),
        "not linear in the upstream gradient",
    ),
    "one element": (lambda rule, g, *rest: _one_element(rule(g, *rest), -1), None),
    "rolled": (lambda rule, g, *rest: np.roll(rule(g, *rest), 1), None),
}

#: Slips that belong to one op: the op, the argument, the wrong rule and the mistake.
SLIPS = [
    ("cube", 0, lambda g, out, x: 3 * g * out**2, None),
    ("cube", 0, lambda g, out, x: 3 * g * x**3, None),
    ("cube", 0, lambda g, out, x: 3 * g * x**2 * np.log(x) / np.log(abs(x)), "not finite"),
    ("wave", 0, lambda g, out, x: g * np.cos(2 * x), "constant factor"),
    ("wave", 0, lambda g, out, x: 2 * g * np.sqrt(1 - out**2), None),
    ("logistic", 0, lambda g, out, x: g * x * (1 - x), None),
    ("leaky", 0, lambda g, out, x: g * (x > 0), None),
    ("leaky", 0, lambda g, out, x: np.where(g > 0, g, g / 10), None),
    ("swish", 0, lambda g, out, x: g * _sigmoid(x), None),
    ("normalise", 0, lambda g, out, x: g * out * (1 - out), None),
    ("normalise", 0, lambda g, out, x: out * (g - (g * out).sum(0)), None),
    ("running", 0, lambda g, out, x: g.cumsum(0), "transposed"),
    ("lookup", 0, lambda g, out, x: _scatter(g, x, False), "overwritten instead of accumulated"),
    ("product", 0, lambda g, out, x, y: g @ y, "transposed"),
    ("product", 1, lambda g, out, x, y: g.T @ x, "transposed"),
    ("product", 1, lambda g, out, x, y: g @ x.T, None),
    ("ratio", 1, lambda g, out, x, y: -g * out, None),
    ("shift", 1, lambda g, out, x, b: g[0], "missing sum over a broadcast axis"),
    ("shift", 1, lambda g, out, x, b: g.mean(0), "constant factor"),
    ("shift", 1, lambda g, out, x, b: g.sum(1), None),
    ("gain", 1, lambda g, out, x, b: (g * x)[-1], "missing sum over a broadcast axis"),
]


def buried(name, rules, seed):
    """A graph with layers before, after and beside the op, at one of several sizes and scales."""
    rng = np.random.default_rng(seed)
    n, scale = int(rng.choice([4, 4, 5, 16])), float(rng.choice([1, 1, 1e-6, 1e4]))
    dtype = np.float32 if rng.random() < 0.25 else np.float64
    before, after = (SMOOTH[i] for i in rng.choice([0, 1, 7, 8, 10, 11], 2))
    forward = OPS[name][0]
    forward.__name__ = name

    def run(lib, x, w):
        hidden, other = 1.5 * lib.tanh(before(lib, x @ w, x)), lib.sin(w + x)
        second = {2: other[0] if name in ("shift", "gain") else other}.get(len(rules))
        y = lib.custom(forward, rules)(*[hidden, second][: len(rules)])
        y = after(lib, y / n, other) @ w + lib.relu(x)
        return (y * lib.sigmoid(y)).sum() * scale

    inputs = [rng.normal(size=(n, n)), rng.normal(size=(n, n)) / n**0.5]
    return run, [x.astype(dtype) for x in inputs]


def planted(seed=0):
    """Every op with every mutation, and every slip."""
    wrong = [(op, argument, rule, mistake, "slip") for op, argument, rule, mistake in SLIPS]
    for i, (op, label) in enumerate(itertools.product(OPS, MUTATIONS)):
        mutate, mistake = MUTATIONS[label]
        argument = i % (len(OPS[op]) - 1)
        if (op, label) == ("lookup", "one element"):
            continue  # that element is never looked up
        rule = OPS[op][1 + argument]
        wrong.append((op, argument, lambda *a, m=mutate, r=rule: m(r, *a), mistake, label))
    cases = []
    for i, (op, argument, rule, mistake, label) in enumerate(wrong):
        rules = list(OPS[op][1:])
        rules[argument] = rule
        run, inputs = buried(op, rules, (seed, i))
        cases.append(Case(f"{op}, {label} {i}", run, inputs, (op, argument, mistake)))
    return cases


# Shorthands for tests


def leaf(values):
    array = np.asarray(values)
    return tg.tensor(array if array.dtype.kind == "f" else array * 1.0, requires_grad=True)


def op(forward, *rules):
    return tg.primitive(forward).defvjp(*rules)


def verdict(fn, *inputs, **options):
    return tg.gradcheck(fn, inputs, raise_exception=False, **options)
