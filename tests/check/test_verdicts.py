"""Right gradients pass and wrong ones do not, however the function is scaled or bent."""

import math

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tinygrad_mlp as tg
from tests.check.cases import SLIPS, check, correct, leaf, op, planted, verdict

RNG = np.random.default_rng(0)


def test_tiny_function_with_flipped_sign():
    report = verdict(op(lambda x: 1e-6 * x, lambda g, out, x: -1e-6 * g), leaf([1.0, 2.0]))
    assert (report.verdict, report.culprit.mistake) == ("wrong", "flipped sign")
    assert not report


def test_rule_that_is_slightly_off():
    report = verdict(op(np.sin, lambda g, out, x: 1.0005 * g * np.cos(x)), leaf([1.0, 2.0]))
    assert report.verdict == "wrong"
    assert "1.0005 times" in str(report)


def test_zero_rule_on_many_values():
    report = verdict(op(np.sin, lambda g, out, x: 0 * g), leaf(RNG.normal(size=200_000)))
    assert (report.verdict, report.method) == ("wrong", "random projections")


@settings(max_examples=8)
@given(st.integers(0, 999), st.sampled_from([-1, 0, 1.01]), st.sampled_from([1.0, 1e-9]))
def test_one_bad_element_among_many(bad, factor, size):
    x, factors = np.random.default_rng(bad).uniform(-1.4, 1.4, 1000), np.ones(1000)
    x[bad], factors[bad] = x[bad] * size, factor
    sin = op(np.sin, lambda g, out, x: g * np.cos(x) * factors)
    report = verdict(lambda x: sin(x).sum(), leaf(x))
    assert (report.verdict, report.culprit.element) == ("wrong", (bad,))


def test_detached_output():
    report = verdict(lambda x: (2 * x, 3 * x.detach()), leaf([1.0, 2.0]))
    assert (report.verdict, report.culprit.op) == ("wrong", "detach")
    assert "3 * x.detach()" in report.culprit.line


@pytest.mark.parametrize(
    ("fn", "x", "expected"),
    [
        (tg.relu, [0.0], "kink"),
        (tg.relu, [1e-7], "ok"),
        (tg.abs, [0.0, 1.0], "kink"),
        (tg.sign, [0.0], "kink"),
        (tg.floor, [1.0, 1.5], "kink"),
        (tg.max, [3.0, 3.0, 1.0], "kink"),
        (tg.norm, [0.0, 0.0], "kink"),
        (tg.relu, np.round(RNG.normal(size=3000)), "kink"),
        (lambda x: x.sort().values, [2.0, 2.0, 2.0], "kink"),
        (lambda x: x.relu() - (-x).relu(), [0.0], "kink"),
        (lambda x: tg.where(x > 0, x.sqrt(), x), [-1.0, 0.0, 4.0], "kink"),
        (tg.sin, np.float32([10, 30, 100]), "ok"),
        (lambda x: x, [1e12], "ok"),
        (tg.log, [1e-7], "ok"),
        (tg.log, np.logspace(-30, 30, 300), "ok"),
        (tg.exp, [-300.0, 0.0, 300.0], "ok"),
        (tg.sin, [1e8], "ok"),
        (tg.acos, [1 - 1e-7], "ok"),
        (tg.cos, [0.0], "ok"),
        (tg.tanh, [30.0], "ok"),
        (lambda x: x**5, [0.0], "ok"),
        (lambda x: (1e5 * x).sin(), [0.3], "ok"),
        (lambda x: x + 1e8, [1e-3], "ok"),
        (lambda x: x * 0.1 * 3 - x * 0.3, [0.0, 1.0], "ok"),
        (lambda x: x.softmax(0).sum(), [0.1, 0.2, 3.0], "ok"),
        (lambda x: (x + np.array([0, -np.inf, 0])).log_softmax(0), [0.1, 0.2, 3.0], "ok"),
        (lambda x: x[x > 0], [1e-6, -1.0, 2.0], "ok"),
        (lambda x: x.sum(), np.zeros((0, 3)), "ok"),
    ],
)
def test_right_gradients(fn, x, expected):
    report = tg.gradcheck(fn, leaf(x))
    assert report.verdict == expected
    assert report


@pytest.mark.parametrize(
    ("fn", "x", "reason"),
    [
        (tg.log, [-1.0], "outside the domain"),
        (tg.log, [0.0], "outside the domain"),
        (tg.sqrt, [0.0, 1.0], "outside the domain"),
        (tg.sqrt, np.arange(200.0), "outside the domain"),
        (lambda x: x**2.5, [0.0], "outside the domain"),
        (lambda x: (x * x).sqrt(), [0.0], "outside the domain"),
        (lambda x: x + np.random.default_rng().normal(), [1.0], "not deterministic"),
        (lambda x: x + 1e20, [1.0], "lost in rounding"),
        (lambda x: (x + 1e17) - 1e17, [1.0], "lost in rounding"),
        (tg.sin, [1e18], "lost in rounding"),
        (op(lambda x: 1 + 1e-20 * x, lambda g, out, x: -1e-20 * g), [1.0], "lost in rounding"),
    ],
)
def test_inconclusive(fn, x, reason):
    report = verdict(fn, leaf(x))
    assert report.verdict == "inconclusive"
    assert report.reason.startswith(reason)
    assert not report


@pytest.mark.parametrize(
    ("forward", "slope", "x"),
    [
        (lambda x: np.maximum(x, 0), lambda x: 2.0 * (x == 0) + (x > 0), [0.0]),
        (lambda x: np.maximum(x, 0), lambda x: x > 1e-3, [5e-4]),
        (lambda x: np.maximum(x, 0), lambda x: 0.5 + 0 * x, [-1e-7]),
        (np.abs, lambda x: np.sign(x) * np.where(x > 2, 2, 1), np.round(RNG.normal(size=3000))),
        (lambda x: np.clip(x, -1e-3, 1e-3), lambda x: 0 * x, [1e-4]),
        (lambda x: np.sin(1e4 * x), lambda x: 0 * x, [0.3]),
        (lambda x: x + 1e-4 * np.sin(1e4 * x), lambda x: 1 + 0 * x, [0.3]),
        (lambda x: 1e-20 * x, lambda x: 1 + 0 * x, [1.0]),
        (lambda x: 1e-200 * x, lambda x: 2e-200 + 0 * x, [1.0]),
        (lambda x: x + 1e9, lambda x: 1.01 + 0 * x, [1.0]),
        (np.round, lambda x: 1 + 0 * x, [0.3]),
        (np.exp, lambda x: np.exp(x) * np.where(x == x.min(), -1, 1), np.linspace(-20, 20, 500)),
        (np.log, lambda x: 1 / (x + 1e-8), [1e-6]),
        (np.sin, lambda x: np.cos(x) + np.inf, [1.0]),
    ],
)
def test_wrong_gradients(forward, slope, x):
    report = verdict(op(forward, lambda g, out, x: g * slope(x)), leaf(x))
    assert (report.verdict, report.culprit.argument) == ("wrong", 0)


CANCELLING = [
    (lambda x: np.tanh(x) - 1, lambda x: 1 / np.cosh(x) ** 2),
    (lambda x: 1 - np.cos(x), np.sin),
    (lambda x: np.exp(x) - 1 - x, np.expm1),
    (lambda x: np.log(1 + np.exp(-x)), lambda x: -1 / (1 + np.exp(x))),
    (lambda x: 3.3 * ((x + 1e6) - 1e6), lambda x: 3.3 + 0 * x),
    (lambda x: np.sqrt(x * x + 1) - x, lambda x: x / np.sqrt(x * x + 1) - 1),
    (lambda x: np.sin(x.astype(np.float32)), np.cos),
    (lambda x: x + 0.7 * np.sin(x.astype(np.float32)).astype(float), lambda x: 1 + 0.7 * np.cos(x)),
]


@settings(max_examples=60)
@given(st.sampled_from(CANCELLING), st.floats(-10, 1.6), st.booleans())
def test_rounding_that_no_graph_shows_is_not_called_wrong(pair, exponent, by_hand):
    (forward, slope), x = pair, np.array([10.0**exponent])
    if by_hand:
        assert verdict(forward, x, grad=slope).verdict != "wrong"
    else:
        scaled = op(forward, lambda g, out, x: g * slope(x))
        assert verdict(lambda x: 1e3 * scaled(x), leaf(x)).verdict != "wrong"


@settings(max_examples=10)
@given(st.integers(0, 10**6), st.sampled_from([5, 400]), st.sampled_from([0, 1e4, 1e8]))
@example(824566, 400, 0)  # in an element so small that it is measured only as far as the goal
@example(8, 5, 1e4)  # seen, but not far above its tolerance
def test_an_error_of_the_stated_size_is_found(seed, size, offset):
    rng = np.random.default_rng(seed)
    x, error = rng.normal(size=size), np.zeros(size)
    fn = op(lambda x: np.sin(x).sum() + offset, lambda g, out, x: g * (np.cos(x) + error))
    error[rng.integers(size)] = tg.gradcheck(fn, leaf(x)).detectable
    assert verdict(fn, leaf(x)).verdict in ("wrong", "close")


def test_a_function_that_raises_outside_its_domain():
    log = op(lambda x: np.array(math.log(1 - x.item())), lambda g, out, x: -g / (1 - x))
    assert verdict(log, leaf(1 - 1e-6)).verdict == "ok"
    root = op(lambda x: np.array(math.sqrt(x.item()) ** 3), lambda g, out, x: 1.5 * g * x**0.5)
    assert verdict(root, leaf(0.0)).reason.startswith("outside the domain")


def test_planted_rules_are_caught_and_named():
    cases = planted()
    cases = cases[: len(SLIPS)] + cases[len(SLIPS) :: 2]  # the benchmark runs them all
    assert len(cases) >= 60
    for case in cases:
        report, (name, argument, mistake) = check(case), case.culprit
        assert report.verdict == "wrong", case.name
        assert (report.culprit.op, report.culprit.argument) == (name, argument), case.name
        assert mistake in (None, report.culprit.mistake), case.name


def test_random_correct_graphs():
    """The first of the thousand that benchmarks/gradcheck.py runs."""
    verdicts = [check(correct(seed)).verdict for seed in range(60)]
    assert "wrong" not in verdicts
    assert verdicts.count("inconclusive") < 0.02 * len(verdicts)
    assert "kink" in verdicts
