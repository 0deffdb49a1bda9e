"""What holds for every distribution, transform and divergence, however it is run."""

import copy
import pickle

import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.distributions import cases
from tests.distributions.cases import available, builder
from tests.ops import oracle
from tinygrad_mlp import distributions as d

EACH = pytest.mark.parametrize("expression", cases.DISTRIBUTIONS)
N = 4000


def made(expression, dtype="float64"):
    return builder(expression, tg)(*cases.tensors(expression, tg, dtype))


def objective(expression):
    """A function of the parameters that uses a draw, its log probability and the entropy."""
    build, has_entropy = builder(expression, tg), available(made(expression).entropy) is not None
    fixed = made(expression).sample((2,))

    def loss(*parameters):
        p = build(*parameters)
        is_smooth = p.has_rsample and not p.support.is_discrete
        draws = p.rsample((2,)) if is_smooth else p.sample((2,))
        if not (is_smooth or p.support.is_discrete):  # it must not move with the parameters
            draws = 0 * draws + fixed
        total = p.log_prob(draws).sum() + (draws.atan().sum() if is_smooth else 0)
        return total + p.entropy().sum() if has_entropy and "Binomial" not in expression else total

    return loss


def seeded(function):
    def run(*args):
        tg.manual_seed(1)
        return function(*args)

    return run


def test_no_class_goes_untested():
    text = " ".join([*cases.DISTRIBUTIONS, *cases.TRANSFORMS])
    others = {"AbsTransform", "SoftmaxTransform", "LowerCholeskyTransform"}  # in test_use.py
    classes = {name for name in d.__all__ if name[0].isupper()} - {"Distribution", "Transform"}
    assert {name for name in classes if f"d.{name}(" not in text} == others


@EACH
def test_draws_follow_the_distribution(expression):
    p = made(expression)
    draws = p.sample((N,))
    assert draws.shape == (N, *p.batch_shape, *p.event_shape) and not draws.requires_grad
    assert p.support.check(draws).all()
    mean, variance = available(lambda: p.mean), available(lambda: p.variance)
    if "VonMises" in expression:  # whose moments are circular
        assert (abs((draws - mean).sin().mean(0)) < 4.5 / N**0.5).all()
        assert (abs(1 - (draws - mean).cos().mean(0) - variance) < 3.5 / N**0.5).all()
    elif mean is not None and mean.isfinite().all():
        assert (abs(draws.mean(0) - mean) < 4.5 * (variance / N).sqrt()).all()
        squares = (draws - mean) ** 2
        assert (abs(squares.mean(0) - variance) < 5 * squares.std(0) / N**0.5).all()
    if (entropy := available(p.entropy)) is not None:
        logs = p.log_prob(draws)
        assert (abs(logs.mean(0) + entropy) < 4.5 * logs.std(0) / N**0.5 + 1e-12).all()
    if not p.event_shape and (ranks := available(lambda: p.cdf(draws))) is not None:
        gaps = ranks.sort(0).values.movedim(0, -1) - tg.arange(N) / N
        assert abs(gaps).max() < 2.3 / N**0.5  # Kolmogorov
        back = available(lambda: p.icdf(ranks[:9]))
        assert back is None or tg.allclose(back, draws[:9])


@EACH
def test_the_score_has_mean_zero(expression):
    """That holds only if ``sample`` and ``log_prob`` describe the same distribution."""
    inputs, build = cases.tensors(expression, tg), builder(expression, tg)
    draws = build(*inputs).sample((N // 4,))
    directions = tuple(tg.rand_like(x) for x in inputs)
    if "Uniform" in expression or "Tanh" in expression or "Pareto" in expression:  # supports move
        directions = tuple(
            x * (name == ("a" if "Pareto" in expression else "x"))
            for x, name in zip(directions, cases.names_in(expression), strict=True)
        )
    _, scores = tg.jvp(lambda *xs: build(*xs).log_prob(draws), tuple(inputs), directions)
    assert (abs(scores.mean(0)) <= 4.5 * scores.std(0) / len(draws) ** 0.5).all()


@EACH
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_shapes_and_dtypes(expression, dtype):
    if dtype == "float16" and "Multivariate" in expression:  # NumPy factors no such matrices
        return
    p = made(expression, dtype)
    larger = p.expand((2, *p.batch_shape))
    for q, shape in (p, ()), (p, (0,)), (larger, ()), (larger, (3, 1)):
        draws = q.sample(shape)
        assert draws.shape == (*shape, *q.batch_shape, *q.event_shape)
        assert draws.dtype in (dtype, tg.int64)
        logs = q.log_prob(draws)
        assert (logs.shape, logs.dtype) == ((*shape, *q.batch_shape), dtype)
    assert repr(p).startswith(type(p).__name__ + "(")


@EACH
def test_copies_and_pickles(expression):
    p = made(expression)
    draws = p.sample()
    for other in copy.deepcopy(p), pickle.loads(pickle.dumps(p)):
        assert tg.allclose(other.log_prob(draws), p.log_prob(draws))


@pytest.mark.slow
@EACH
def test_first_and_second_derivatives(expression):
    arrays = [cases.ARRAYS[name] for name in cases.names_in(expression)]
    oracle.assert_derivatives(seeded(objective(expression)), arrays)


@pytest.mark.slow
@EACH
def test_gradcheck_and_a_picture(expression):
    loss, inputs = objective(expression), cases.tensors(expression, tg)
    assert tg.gradcheck(loss, tuple(inputs)).verdict == "ok"
    (total := loss(*inputs)).backward()
    assert "log_prob" in tg.draw(total).svg()


@EACH
def test_vmap_equals_a_loop(expression):
    inputs = cases.tensors(expression, tg)
    batch = [tg.stack([x, x * 0.9]).detach() for x in inputs]
    run = tg.value_and_grad(objective(expression))
    together = seeded(tg.vmap(run))(*batch)
    apart = seeded(lambda: [run(*xs) for xs in zip(*batch, strict=True)])()
    for found, wanted in zip(together, zip(*apart, strict=True), strict=True):
        assert tg.allclose(found, tg.stack(wanted))


def assert_compiles(loss, inputs, way="pure"):
    def step(*parameters):
        return tg.value_and_grad(loss, tuple(range(len(parameters))))(*parameters)

    def results(function):
        return [function(*[x.detach() * scale for x in inputs]) for scale in (1, 0.99, 0.98)]

    compiled = tg.compile(step, strict=True)
    native, eager = seeded(results)(compiled), seeded(results)(step)
    assert compiled.report().way == way
    for (value, slopes), (wanted, wanted_slopes) in zip(native, eager, strict=True):
        for pair in zip((value, *slopes), (wanted, *wanted_slopes), strict=True):
            assert tg.allclose(*pair, rtol=1e-8)


@pytest.mark.slow
@EACH
def test_compiled_equals_eager(expression):
    assert_compiles(objective(expression), cases.tensors(expression, tg))


@pytest.mark.slow
@EACH
def test_replayed_equals_eager(expression):
    loss, inputs = objective(expression), cases.tensors(expression, tg)

    def impure(*parameters):
        calls.append(None)
        return loss(*parameters)

    calls = []
    assert_compiles(impure, inputs, "replayed")


@pytest.mark.slow
@pytest.mark.parametrize("expression", cases.DIVERGENCES)
def test_a_divergence_is_the_mean_log_ratio(expression):
    p, q = made(expression)
    draws = p.sample((N,))
    ratios = p.log_prob(draws) - q.log_prob(draws)
    assert (abs(ratios.mean(0) - d.kl_divergence(p, q)) < 4.5 * ratios.std(0) / N**0.5 + 1e-9).all()


@pytest.mark.slow
@pytest.mark.parametrize("expression", cases.DIVERGENCES)
def test_a_divergence_compiles(expression):
    build = builder(expression, tg)
    assert_compiles(lambda *xs: d.kl_divergence(*build(*xs)).sum(), cases.tensors(expression, tg))


@pytest.mark.slow
@pytest.mark.parametrize("expression", cases.DIVERGENCES)
def test_a_divergence_has_two_derivatives(expression):
    build = builder(expression, tg)
    arrays = [cases.ARRAYS[name] for name in cases.names_in(expression)]
    oracle.assert_derivatives(lambda *xs: d.kl_divergence(*build(*xs)), arrays)


@pytest.mark.parametrize("expression", cases.TRANSFORMS)
def test_a_transform_has_its_inverse_and_its_jacobian(expression):
    transform, x = made(expression), tg.tensor(cases.ARRAYS["p"])
    y = transform(x)
    assert y.shape == transform.forward_shape(x.shape) and transform.inv.inv == transform
    assert tg.allclose(transform.inv(y), x)
    free = (lambda x: transform(x)[..., :-1]) if "Stick" in expression else transform
    free = (lambda x: transform(x)[:, [1, 2, 2], [0, 0, 1]]) if "Corr" in expression else free
    wanted = tg.jacobian(free)(x).reshape(6, 6).slogdet().logabsdet
    assert transform.log_abs_det_jacobian(x, y).sum().item() == pytest.approx(wanted.item())
    np.testing.assert_allclose(
        transform.inv.log_abs_det_jacobian(y, x).sum().item(), -wanted.item()
    )
