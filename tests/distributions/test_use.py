"""Distributions as programs use them: subclassed, kept between steps, masked and misused."""

import math

import numpy as np
import pytest
import scipy.special as sp
from tinygrad_mlp.distributions.normal import Normal

import tinygrad_mlp as tg
from tests.ops.oracle import assert_derivatives
from tinygrad_mlp import distributions as d
from tinygrad_mlp import nn, optim
from tinygrad_mlp.distributions import constraints
from tinygrad_mlp.distributions.utils import broadcast_all, lazy_property

INF = math.inf


class Logistic(d.Distribution):
    arg_constraints = {"loc": constraints.real, "double": constraints.real}  # noqa: RUF012
    support = constraints.real
    has_rsample = True

    def __init__(self, loc, validate_args=None):
        (self.loc,) = broadcast_all(loc)
        super().__init__(self.loc.size(), validate_args=validate_args)

    @lazy_property
    def double(self):
        return 2 * self.loc

    def rsample(self, sample_shape=tg.Size()):  # noqa: B008
        return self.double / 2 + tg.rand(self._extended_shape(sample_shape)).logit(1e-6)

    def log_prob(self, value):
        self._validate_sample(value)
        return -nn.functional.softplus(value - self.loc) - nn.functional.softplus(self.loc - value)


class Coupling(d.Transform, nn.Module):
    domain = codomain = constraints.real_vector
    bijective = True

    def __init__(self):
        super().__init__()
        self.net = nn.Linear(1, 1)

    def _call(self, x):
        return tg.cat([x[..., :1], x[..., 1:] * self.net(x[..., :1]).exp()], -1)

    def _inverse(self, y):
        return tg.cat([y[..., :1], y[..., 1:] / self.net(y[..., :1]).exp()], -1)

    def log_abs_det_jacobian(self, x, y):
        return self.net(x[..., :1]).sum(-1)


class Squashed(d.TransformedDistribution):
    def __init__(self, loc, scale):
        self.loc = loc
        super().__init__(Normal(loc, scale), [d.TanhTransform(cache_size=1)])

    @property
    def mean(self):
        return self.transforms[0](self.loc)


def flow_step(wrap):
    tg.manual_seed(0)
    coupling, loc = Coupling(), nn.Parameter(tg.zeros(2))
    optimizer = optim.Adam([loc, *coupling.parameters()], lr=0.05)
    prior = d.Independent(Normal(tg.zeros(2), 1), 1)

    def step(x):
        optimizer.zero_grad()
        flow = d.TransformedDistribution(Logistic(loc), coupling)
        policy = Squashed(flow.rsample((4,)), 0.5)
        loss = policy.log_prob(policy.rsample()).mean() - flow.log_prob(x).mean()
        loss = loss + d.kl_divergence(d.Independent(Normal(loc, 2), 1), prior)
        loss.backward()
        optimizer.step()
        return loss

    step = wrap(step)
    losses = [step(tg.randn(8, 2)).item() for _ in range(4)]
    prior.base_dist.scale = tg.full((2,), 3.0)
    return [*losses, *[step(tg.randn(8, 2)).item() for _ in range(3)]]


def test_a_step_with_subclasses_compiles_and_sees_a_changed_prior():
    native = flow_step(lambda step: tg.compile(step, strict="pure"))
    np.testing.assert_allclose(native, flow_step(lambda step: step), rtol=1e-4)


def test_compiled_code_sees_a_divergence_that_is_registered_later(monkeypatch):
    class Wide(Normal):
        pass

    monkeypatch.setattr(d.Distribution, "_divergences", dict(d.Distribution._divergences))
    run = tg.compile(lambda x: d.kl_divergence(Wide(x, 1), Normal(0, 1)), strict="pure")
    assert [run(tg.tensor(2.0)).item() for _ in range(3)] == [2] * 3
    factor = [5]
    d.register_kl(Wide, Normal)(lambda p, q: p.loc * factor[0])
    assert [run(tg.tensor(2.0)).item() for _ in range(3)] == [10] * 3
    factor[0] = 7
    assert run(tg.tensor(2.0)).item() == 14


def test_compiled_code_checks_parameters_and_values():
    run = tg.compile(lambda rate, x: d.Exponential(rate).log_prob(x), strict="pure")
    one = tg.ones(2)
    for _ in range(3):
        assert run(one, one * 2).tolist() == [-2, -2]
    with pytest.raises(ValueError, match="rate of Exponential"):
        run(-one, one)
    with pytest.raises(ValueError, match="value of Exponential"):
        run(one, -one)
    with pytest.raises(ValueError, match="rate of Exponential"):
        tg.vmap(lambda rate: d.Exponential(rate).mean)(tg.tensor([1.0, -1.0]))


def test_a_cached_transform_that_outlives_a_compiled_call():
    def results(wrap):
        squash = d.TanhTransform(cache_size=1)
        forward, back = wrap(lambda x: squash(x)), wrap(lambda y: squash.inv(y))
        found = [back(forward(tg.tensor(x))).item() for x in (0.5, 20.0, 30.0, 40.0, 1.0)]
        return [*found, back(tg.tensor(0.0)).item()]

    assert results(tg.compile) == results(lambda f: f) == [0.5, 20, 30, 40, 1, 0]


@pytest.mark.parametrize("name", ["probs", "logits"])
def test_a_kept_distribution_follows_its_parameter(name):
    x = nn.Parameter(tg.tensor(0.5))
    coin, optimizer = d.Bernoulli(**{name: x}), optim.SGD([x], lr=0.05)
    for _ in range(3):
        optimizer.zero_grad()
        (coin.entropy() - coin.log_prob(1)).backward()
        optimizer.step()
    fresh = d.Bernoulli(**{name: x})
    assert x > 0.53 and (coin.probs, coin.logits) == (fresh.probs, fresh.logits)


def test_a_subclass_reads_the_given_logits_through_super():
    class Mixed(d.OneHotCategorical):
        def lowest(self):
            return super().logits.min()

    assert Mixed(logits=[0.0, -50]).lowest() == -50


def test_masked_classes():
    logits = tg.tensor([[0.0, 1, -INF], [-INF, 2, -INF]], requires_grad=True)
    p, even = d.Categorical(logits=logits), d.Categorical(tg.ones(3))
    assert set(p.sample((200,))[:, 0].tolist()) == {0, 1} and p.sample()[1] == 1
    (p.entropy() + p.log_prob(tg.tensor(1)) + d.kl_divergence(p, even)).sum().backward()
    np.testing.assert_allclose(logits.grad, [[-0.268941, 0.268941, 0], [0, 0, 0]], atol=1e-6)
    assert d.kl_divergence(even, p).tolist() == [INF, INF]
    assert d.kl_divergence(p, p).tolist() == [0, 0]
    assert d.Multinomial(2, logits=logits).log_prob([0, 2, 0])[1].item() == pytest.approx(0)


def test_certain_and_impossible_outcomes():
    never, fair = d.Bernoulli(0.0), d.Bernoulli(0.5)
    assert d.kl_divergence(fair, never) == INF
    assert d.kl_divergence(never, fair).item() == pytest.approx(math.log(2))
    assert d.kl_divergence(fair, d.Bernoulli(logits=-200.0)).item() == pytest.approx(99.30685)
    assert d.Bernoulli(logits=INF).entropy() == 0 == d.Binomial(3, logits=INF).log_prob(3)
    assert d.Poisson(0).log_prob(0) == 0 == d.Poisson(0).sample()
    assert d.kl_divergence(Normal(0, 1), d.Uniform(-9, 9)) == INF
    assert d.kl_divergence(d.Binomial(3, 0.5), d.Binomial(2, 0.5)) == INF
    assert d.Uniform(0, 1, validate_args=False).log_prob(2) == -INF


@pytest.mark.parametrize("concentration", [1e-4, 1e-2, 1e6])
def test_draws_with_extreme_concentrations(concentration):
    a = tg.full((500, 3), concentration, requires_grad=True)
    for p in d.Gamma(a, 1), d.Beta(a, a), d.Dirichlet(a):
        draws = p.rsample()
        assert p.log_prob(draws).isfinite().all()
        assert tg.autograd.grad(draws.square().sum(), a)[0].isfinite().all()
    assert abs(draws.mean(0) - 1 / 3).max() < 0.08


def test_the_gradient_of_a_beta_draw_is_that_of_its_mean():
    a = tg.full((4000,), 0.7, requires_grad=True)
    d.Beta(a, 2.0).rsample().sum().backward()
    assert abs(a.grad.mean() - 2 / 2.7**2) < 4 * a.grad.std() / 4000**0.5


def test_the_gamma_cdf_has_a_gradient_in_its_concentration():
    assert_derivatives(lambda a: d.Gamma(a, 2.0).cdf(tg.tensor([0.3, 4.0])), [np.array([0.8, 3])])


def test_a_mixture_whose_weights_are_shared():
    p = d.MixtureSameFamily(d.Categorical([0.0, 1.0]), Normal([[0, 10], [0, 20]], 1e-3))
    assert p.sample((3,)).round().tolist() == [[10, 20]] * 3
    assert p.expand((4, 2)).mean.tolist() == [[10, 20]] * 4


def test_numbers_take_the_dtype_of_the_parameters():
    p = Normal(tg.zeros((), dtype=tg.float64), 0.1)
    assert p.scale.item() == 0.1 and p.cdf(0.1).item() == pytest.approx(0.8413447460685429, 1e-14)
    assert Normal(0, 1).log_prob(np.zeros(2)).dtype == tg.float64
    assert Normal(tg.tensor([0, 1]), 1).sample().dtype == tg.float32


@pytest.mark.parametrize(
    "constraint",
    [
        constraints.real,
        constraints.positive,
        constraints.unit_interval,
        constraints.simplex,
        constraints.lower_cholesky,
        constraints.real_vector,
        constraints.cat([constraints.positive, constraints.less_than(0)], -1, [2, 1]),
        constraints.stack([constraints.nonnegative] * 2 + [constraints.interval(2, 3)]),
    ],
    ids=repr,
)
def test_transform_to_leads_into_a_constraint(constraint):
    transform = d.transform_to(constraint)
    y = transform(tg.randn(3, 3))
    assert constraint.check(y).all() and tg.allclose(transform(transform.inv(y)), y, atol=1e-6)


def test_validation_can_be_switched_off(monkeypatch):
    assert Normal(0, -1, validate_args=False).entropy().isnan()
    monkeypatch.setattr(d.Distribution, "_validate_args", True)  # so that it is restored
    d.Distribution.set_default_validate_args(False)
    assert d.Bernoulli(0.5).log_prob(0.3).item() == pytest.approx(-math.log(2))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: Normal(math.nan, 1), ValueError, "loc of Normal must be in real, and not NaN"),
        (lambda: Normal(0, 0), ValueError, r"scale of Normal must be in greater_than\(0.0\)"),
        (lambda: d.LogNormal(0, -1), ValueError, "scale of LogNormal"),
        (lambda: Normal(tg.zeros(3), 1).log_prob(tg.zeros(2)), ValueError, r"shape \(2,\)"),
        (lambda: Normal(0, 1).sample(5), TypeError, r"such as \(5,\)"),
        (lambda: d.Uniform(1, 1), ValueError, "below its high"),
        (lambda: d.Bernoulli(0.5, 0.0), ValueError, "exactly one of probs, logits"),
        (lambda: d.Bernoulli(0.5).log_prob(0.5), ValueError, "boolean"),
        (lambda: d.Geometric(0.0), ValueError, "probs of Geometric"),
        (lambda: d.Categorical([1, -2.0]), ValueError, "simplex"),
        (lambda: d.Categorical(logits=[-INF, -INF]), ValueError, "logits of Categorical"),
        (lambda: d.Categorical([1, 1]).log_prob(2), ValueError, r"integer_interval\(0, 1\)"),
        (lambda: d.Categorical(0.5), ValueError, "need a dimension"),
        (lambda: d.Categorical([1, 1]).rsample(), NotImplementedError, "has no rsample"),
        (lambda: d.Dirichlet([1, 1]).log_prob([0.5, 0.6]), ValueError, "simplex"),
        (lambda: d.MultivariateNormal([0, 0], [[1, 2], [2, 1]]), ValueError, "positive definite"),
        (lambda: d.MultivariateNormal([0, 0], [[1, 0], [0.5, 1]]), ValueError, "symmetric"),
        (lambda: d.MultivariateNormal([0, 0, 0], tg.eye(2)), tg.ShapeError, "square matrices"),
        (lambda: d.Independent(Normal(0, 1), 1), ValueError, "cannot take 1"),
        (lambda: d.MixtureSameFamily(d.Categorical([1]), Normal([0, 0], 1)), ValueError, "weights"),
        (lambda: d.TransformedDistribution(Normal(0, 1), tg.exp), ValueError, "a Transform"),
        (lambda: d.TransformedDistribution(Normal(0, 1), Coupling()), ValueError, "1 dimension"),
        (lambda: d.kl_divergence(Logistic(0), Normal(0, 1)), NotImplementedError, "register_kl"),
        (lambda: d.kl_divergence(d.LogNormal(0, 1), Squashed(0, 1)), NotImplementedError, "equal"),
        (lambda: d.biject_to(constraints.boolean), NotImplementedError, "boolean"),
    ],
)
def test_mistakes(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize("logit", [-800, -0.021, -0.019, 0, 1e-9, 0.019, 0.021, 3, 800])
def test_a_continuous_bernoulli_keeps_its_digits(logit):
    p = d.ContinuousBernoulli(logits=tg.tensor(logit, tg.float64))
    nodes, weights = map(tg.tensor, np.polynomial.legendre.leggauss(200))
    x = (nodes + 1) / 2
    masses = p.log_prob(x).exp() * weights / 2
    found = [masses.sum(), masses @ x, masses @ (x - p.mean) ** 2]
    np.testing.assert_allclose(found, [1, p.mean.item(), p.variance.item()], rtol=1e-10)
    np.testing.assert_allclose(p.cdf(p.icdf(x)), x, rtol=1e-9)


def test_von_mises_at_any_concentration():
    k = np.geomspace(1e-8, 1e8, 33)
    p = d.VonMises(0, tg.tensor(k))
    np.testing.assert_allclose(p.log_prob(0), -np.log(2 * np.pi * sp.i0e(k)), rtol=0, atol=1e-13)
    np.testing.assert_allclose(p.variance, 1 - sp.i1e(k) / sp.i0e(k), rtol=0, atol=1e-14)
    np.testing.assert_allclose((1 - p.sample((400,)).cos()).mean(0), p.variance, rtol=0.3)


def test_the_mode_of_a_kumaraswamy_is_where_its_density_is_level():
    p = d.Kumaraswamy(tg.tensor([2.0, 5.0]).double(), 3)
    assert tg.grad(lambda x: p.log_prob(x).sum())(p.mode).abs().max() < 1e-12


@pytest.mark.parametrize("dtype", [tg.float32, tg.float64])
@pytest.mark.parametrize("way", ["sample", "rsample"])
def test_both_ways_to_draw_gammas_follow_the_distribution(way, dtype):
    a, count = np.array([0.15, 1, 7, 3000]), 3000
    draws = getattr(d.Gamma(tg.tensor(a, dtype), 1), way)((count,)).double().sort(0).values.numpy()
    assert abs(sp.gammainc(a, draws).T - np.arange(count) / count).max() < 2.1 / count**0.5
