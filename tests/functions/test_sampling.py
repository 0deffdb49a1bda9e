import math

import numpy as np
import pytest

import tinygrad_mlp as tg

N = 20000
normal_cdf = np.vectorize(lambda x: math.erfc(-x / math.sqrt(2)) / 2)

CONTINUOUS = {
    "rand": (lambda: tg.rand(N), lambda x: x),
    "rand_like": (lambda: tg.rand_like(tg.zeros(N).double()), lambda x: x),
    "uniform_": (lambda: tg.zeros(N).uniform_(-1, 3), lambda x: (x + 1) / 4),
    "randn": (lambda: tg.randn(N), normal_cdf),
    "randn_like": (lambda: tg.randn_like(tg.zeros(N).half()), normal_cdf),
    "normal": (lambda: tg.normal(tg.ones(N), 2.0), lambda x: normal_cdf((x - 1) / 2)),
    "normal_": (lambda: tg.zeros(N).normal_(1, 2), lambda x: normal_cdf((x - 1) / 2)),
    "exponential_": (lambda: tg.zeros(N).exponential_(2), lambda x: -np.expm1(-2 * x)),
    "wide randint": (lambda: tg.randint(2**40, (N,)), lambda x: x / 2**40),
    "widest randint": (lambda: tg.randint(2**63, (N,)), lambda x: x / 2**63),
}
WEIGHTS = [0.0, 1.0, 0.0, 3.0, 4.0, 0.0]
DISCRETE = {
    "randint": (lambda: tg.randint(1, 3, (N,)), [0, 1, 1]),
    "randint_like": (lambda: tg.randint_like(tg.zeros(N), 3), [1, 1, 1]),
    "random_": (lambda: tg.zeros(N).random_(2), [1, 1]),
    "bernoulli": (lambda: tg.bernoulli(tg.full((N,), 0.25)), [3, 1]),
    "bernoulli_": (lambda: tg.zeros(N).bernoulli_(0.75), [1, 3]),
    "poisson": (lambda: tg.poisson(tg.ones(N)).clamp_max(2), [1, 1, math.e - 2]),
    "binomial": (lambda: tg.binomial(tg.full((N,), 2.0), tg.tensor(0.25)), [9, 6, 1]),
    "with replacement": (lambda: tg.multinomial(WEIGHTS, N, True), WEIGHTS),
    "without": (lambda: tg.multinomial(tg.tensor(WEIGHTS).expand(N, 6), 2)[:, 0], WEIGHTS),
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_draws_follow_their_distribution(name):
    draw, cdf = CONTINUOUS[name]
    ranks = cdf(np.sort(draw().double().numpy()))
    assert np.abs(ranks - np.arange(N) / N).max() < 2 / math.sqrt(N)  # Kolmogorov, p = 0.001


@pytest.mark.parametrize("name", DISCRETE)
def test_choices_have_their_frequencies(name):
    draw, weights = DISCRETE[name]
    shares = np.divide(weights, sum(weights))
    found = np.bincount(draw().long().numpy(), minlength=len(shares)) / N
    assert (np.abs(found - shares) <= 4 * np.sqrt(shares * (1 - shares) / N)).all()


def test_draws_without_replacement_are_distinct():
    assert sorted(tg.multinomial(WEIGHTS, 3).tolist()) == [1, 3, 4]
    order = tg.randperm(50).tolist()
    assert order != sorted(order) == list(range(50))


def test_state_can_be_saved_and_restored():
    state, first = tg.get_rng_state(), tg.randn(3)
    assert not tg.equal(first, tg.randn(3))
    tg.set_rng_state(state)
    assert tg.equal(first, tg.randn(3))
    seed, first = tg.seed(), tg.rand(3)
    assert tg.initial_seed() == seed
    assert tg.equal(first, tg.rand(3, generator=tg.Generator().manual_seed(seed)))


def test_streams_of_neighbouring_seeds_are_unrelated():
    a, b = (tg.rand(N, generator=tg.Generator().manual_seed(seed)).numpy() for seed in (0, 1))
    assert max(abs(np.corrcoef(a, b)[0, 1]), abs(np.corrcoef(a[1:], a[:-1])[0, 1])) < 0.03


def test_compiled_code_draws_and_checks_as_eager_code_does():
    def draw(p):
        whole = tg.randint(9, (2,)), tg.randperm(2), p.multinomial(2, True), p.bernoulli()
        return tg.stack([*whole, tg.randn(2)])

    runs = []
    for function in (draw, tg.compile(draw, strict="pure")):
        tg.manual_seed(1)
        runs.append([function(tg.tensor([0.3, 0.7])).numpy() for _ in range(4)])
        with pytest.raises(ValueError, match="at least 0"):
            function(tg.tensor([-0.3, 0.7]))
    np.testing.assert_allclose(*runs, atol=1e-5)
