import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import tinygrad_mlp as tg
from tinygrad_mlp import optim
from tinygrad_mlp.optim.line_search import Trial, strong_wolfe


def problem(function, start, **options):
    x = tg.tensor(start, np.float64, requires_grad=True)
    opt = optim.LBFGS([x, tg.ones(2, requires_grad=True)], **options)  # the second is unused

    def closure():
        opt.zero_grad()
        loss = function(x).sum()
        loss.backward()
        return loss

    return x, opt, closure


def rosenbrock(x):
    return 100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2


def test_rosenbrock():
    x, opt, closure = problem(
        rosenbrock,
        [-1.2, 1],
        max_iter=60,
        tolerance_change=1e-14,
        history_size=5,
        line_search_fn="strong_wolfe",
    )
    assert opt.step(closure).item() == pytest.approx(24.2)
    assert_allclose(x.tolist(), 1, atol=1e-5)
    assert len(opt.state[x]["ro"]) == 5


def test_a_quadratic_needs_no_search_and_its_minimum_stays_put():
    x, opt, closure = problem(lambda x: (x - 2) ** 2, [0, 1])
    for _ in range(2):
        opt.step(closure)
        assert_allclose(x.tolist(), 2)
    assert opt.state[x]["n_iter"] == 2


def test_the_search_backs_out_of_nan():
    x, opt, closure = problem(lambda x: x - x.log(), [5], lr=50, line_search_fn="strong_wolfe")
    opt.step(closure)
    assert x.item() == pytest.approx(1, abs=1e-3)


def test_an_interrupt_does_not_leave_a_trial_point():
    x, opt, closure = problem(rosenbrock, [-1.2, 1], line_search_fn="strong_wolfe")

    def interrupted():
        if x.tolist() != [-1.2, 1]:
            raise KeyboardInterrupt
        return closure()

    with pytest.raises(KeyboardInterrupt):
        opt.step(interrupted)
    assert x.tolist() == [-1.2, 1]


@given(st.floats(0.1, 10), st.floats(0, 3), st.floats(-4, 3), st.integers(0, 3))
def test_the_search_meets_the_wolfe_conditions(centre, ripple, exponent, short_budget):
    def probe(t):
        loss = (t - centre) ** 4 - ripple * math.sin(3 * t)
        return Trial(t, loss, 4 * (t - centre) ** 3 - 3 * ripple * math.cos(3 * t), None)

    start = probe(0)
    found = strong_wolfe(probe, start, 10**exponent, 1e-12, 60, decrease=0.01, curvature=0.5)
    assert found.loss <= start.loss + 0.01 * found.t * start.slope
    assert abs(found.slope) <= 0.5 * abs(start.slope)
    assert strong_wolfe(probe, start, 10**exponent, 1e-12, short_budget).loss <= start.loss
