from collections import namedtuple

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_mlp as tg
from tinygrad_mlp.support.tree import leaves
from tinygrad_mlp.trace.tracer import Replayable, Trace

RNG = np.random.default_rng(0)
W, XS = tg.tensor(RNG.normal(size=(3, 3))), tg.tensor(RNG.normal(size=(5, 3)))
State = namedtuple("State", "h count")


def closed_form(w, xs):
    """What ``scanned`` computes: each linear state is a sum of powers."""
    states = [sum(xs[j] @ w.matrix_power(i - j) for j in range(i + 1)) for i in range(len(xs))]
    return tg.stack(states).sin().sum(0) + states[-1]


def scanned(w, xs):
    def step(h, x):
        h = h @ w + x
        return h, h.sin()

    last, ys = tg.scan(step, tg.zeros(3, dtype=w.dtype), xs)
    return ys.sum(0) + last


def total(f):
    return lambda *args: f(*args).square().sum()


def pulled(f):
    return tg.grad(total(f), (0, 1))


def twice(f):
    return lambda *args: [f(*args) for _ in range(2)]


TRANSFORMS = {
    "plain": lambda f: f,
    "grad": pulled,
    "jvp": lambda f: lambda w, xs: tg.jvp(f, (w, xs), (w.T, xs.flip(0))),
    "jacobian": lambda f: tg.jacobian(f, (0, 1)),
    "hessian": lambda f: tg.hessian(total(f), 1),
    "third order": lambda f: tg.grad(total(tg.grad(total(tg.grad(total(f), 1)), 1)), 1),
    "vmap": lambda f: lambda w, xs: tg.vmap(f, (None, 1))(w, tg.stack([xs, -2 * xs], 1)),
    "vmap of grad": lambda f: lambda w, xs: tg.vmap(pulled(f), (0, None))(tg.stack([w, w.T]), xs),
    "checkpoint": lambda f: pulled(tg.checkpoint(f)),
    "compile": lambda f: twice(tg.compile(pulled(f), strict="pure")),
    "grad of compile": lambda f: twice(pulled(tg.compile(f, strict="pure"))),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_under_each_transform(name):
    found, expected = (leaves(TRANSFORMS[name](f)(W / 2, XS)) for f in (scanned, closed_form))
    for a, b in zip(found, expected, strict=True):
        assert_allclose(a.tolist(), b.tolist(), rtol=1e-9, atol=1e-12)


def test_the_step_may_be_checkpointed_and_scans_nest():
    def row_sums(xs):
        def step(total, row):
            return tg.scan(lambda c, x: (c + x * x, None), total, row)[0], None

        return tg.scan(tg.checkpoint(step), 0.0, xs)[0]

    assert_allclose(tg.grad(row_sums)(XS).tolist(), (2 * XS).tolist())


def test_trees_none_and_reverse():
    def step(state, x):
        h = state.h * 10 + x["digit"]
        return State(h, state.count + 1), {"h": h, "nothing": x["absent"], "pair": [1.5, -h]}

    xs = {"digit": tg.tensor([1, 2, 3]), "absent": None}
    last, ys = tg.scan(step, State(0, 0), xs, reverse=True, unroll=2)
    assert (last.h.item(), last.count.item()) == (321, 3) and type(last) is State
    assert ys["h"].tolist() == [321, 32, 3] and ys["nothing"] is None
    assert [y.tolist() for y in ys["pair"]] == [[1.5] * 3, [-321, -32, -3]]


def test_a_length_stands_in_for_xs():
    last, ys = tg.scan(lambda c, x: (c * 2, (c, x)), 1, length=4)
    assert last.item() == 16 and ys[0].tolist() == [1, 2, 4, 8] and ys[1] is None


def test_no_steps():
    w = tg.ones(3, requires_grad=True)
    last, ys = tg.scan(lambda c, x: (c + x, tg.stack([c, x])), w, tg.zeros(0, 3))
    last.sum().backward()
    assert ys.shape == (0, 2, 3) and w.grad.tolist() == [1, 1, 1]


def test_a_number_takes_the_dtype_that_the_step_gives_it():
    scale = tg.tensor(3.0, tg.float64)
    last, ys = tg.scan(lambda c, _: (c * scale, c), 0.1, length=2)
    assert last.item() == 0.1 * 3 * 3 and ys.tolist() == [0.1, 0.1 * 3]
    assert tg.scan(lambda c, x: (c + x, None), 0, tg.ones(2).half())[0].dtype == tg.float16


def test_a_step_that_writes_to_its_carry_changes_neither_init_nor_earlier_outputs():
    def step(c, x):
        c += x
        return c, c

    start = tg.zeros(1)
    assert tg.scan(step, start, tg.ones(3, 1))[1].tolist() == [[1], [2], [3]]
    assert start.tolist() == [0]


@pytest.mark.parametrize(
    ("step", "xs", "length", "message"),
    [
        (lambda c, x: c, XS, None, "must return a pair"),
        (lambda c, x: ((c, c), x), XS, None, "new carry"),
        (
            lambda c, x: (c + x, x),
            XS,
            None,
            r"is float64 of shape \(3,\), but was float32 of shape \(\)",
        ),
        (
            lambda c, x: (c, tg.ones(int(x))),
            tg.arange(3),
            None,
            r"output y is float32 of shape \(1,\)",
        ),
        (lambda c, x: (c, x), (XS, W), None, r"xs\[0\]: 5, xs\[1\]: 3"),
        (lambda c, x: (c, x), XS, 4, "length: 4, xs: 5"),
        (lambda c, x: (c, x), None, None, "neither xs nor length"),
        (lambda c, x: (c, x), None, -1, "length: -1"),
        (lambda c, x: (c, x), [1.0, 2.0], None, r"xs\[0\] has none"),
    ],
)
def test_mistakes(step, xs, length, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tg.scan(step, tg.tensor(0.0), xs, length)


@pytest.mark.parametrize(
    "transform", [pulled, TRANSFORMS["jvp"], lambda f: pulled(tg.grad(total(f), 1))]
)
def test_traced_work_is_linear_in_the_length(transform):
    def elements(length):
        with Trace(Replayable()) as trace:
            transform(scanned)(W / 4, tg.ones(length, 3, dtype=tg.float64))
        return sum(np.prod(step.out.shape) for step in trace.steps)

    assert elements(60) - elements(40) == elements(40) - elements(20)


def test_traced_gradients_of_slices_that_overlap_leave_gaps_or_cross():
    def f(x):
        parts = x[1], x[-1], x[1], x[2:4], x[3:5], x[:, 1], x[:, 2:], x[::2], x[None], x[2:2], x
        return sum((part * (i + 1)).sin().sum() for i, part in enumerate(parts))

    batched = tg.vmap(tg.grad(f))(XS[None])[0]
    assert_allclose(batched.tolist(), tg.grad(f)(XS).tolist(), rtol=1e-12)
