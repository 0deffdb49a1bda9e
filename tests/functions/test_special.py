"""Special functions over their whole range, and the edges of the functions that came with them."""

import mpmath
import numpy as np
import pytest
import scipy.special as sp

import tinygrad_mlp as tg
from tinygrad_mlp import special
from tinygrad_mlp.ops.gamma import log_gamma_quantile

RNG = np.random.default_rng(0)
INF, NAN = np.inf, np.nan
REALS = np.r_[RNG.uniform(-30, 30, 500), 10 ** RNG.uniform(-20, 20, 500)]
SHARES = np.r_[RNG.random(300), 10 ** RNG.uniform(-15, 0, 100), 1 - 10 ** RNG.uniform(-15, 0, 100)]


@pytest.mark.parametrize("n", [1, 2, 3, 8])
def test_polygamma(n):
    np.testing.assert_allclose(special.polygamma(n, REALS), sp.polygamma(n, REALS), rtol=1e-12)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(
    ("name", "points"),
    [
        ("gammaln", [0, 1, 2, -1, -2, INF, NAN]),
        ("digamma", [0, -0.0, -1, INF, -INF, NAN]),
        ("erfinv", [0, 1, -1, 2, NAN]),
        ("ndtri", [0, 0.5, 1, -1, 2, NAN]),
        ("erfcx", [INF, -INF, 0, NAN]),
        ("log_ndtr", [INF, -INF, NAN]),
        ("entr", [0, 1, -1, NAN]),
    ],
)
def test_ends_and_poles(name, points, dtype):
    wanted = getattr(sp, name)(points).astype(dtype)
    found = getattr(special, name)(np.array(points, dtype))
    np.testing.assert_allclose(found.numpy(), wanted, rtol=1e-15, strict=True)


def test_log_ndtr_and_its_slope_in_both_tails():
    x = tg.tensor([-1e4, -40, -1, 0, 9, 30], dtype=tg.float64, requires_grad=True)
    (y := special.log_ndtr(x)).sum().backward()
    at = x.detach().numpy()
    np.testing.assert_allclose(y.detach(), sp.log_ndtr(at), rtol=1e-13)
    np.testing.assert_allclose(x.grad, np.sqrt(2 / np.pi) / sp.erfcx(-at / np.sqrt(2)), rtol=1e-12)


@pytest.mark.parametrize("a", [1e-3, 0.3, 1, 2.5, 40, 1e4])
def test_the_gamma_distribution_and_its_quantiles(a):
    x = np.where(SHARES < 0.5, sp.gammaincinv(a, SHARES), sp.gammainccinv(a, 1 - SHARES))
    x, p = x[x > 1e-300], SHARES[x > 1e-300]
    np.testing.assert_allclose(special.gammainc(a, x), sp.gammainc(a, x), rtol=1e-10)
    np.testing.assert_allclose(special.gammaincc(a, x), sp.gammaincc(a, x), rtol=1e-9)
    np.testing.assert_allclose(log_gamma_quantile(a, tg.tensor(p)), np.log(x), atol=1e-9)


@pytest.mark.parametrize("a", [0.05, 0.3, 1, 2.5, 40, 1e4])
def test_gamma_quantiles_and_their_slopes_in_float32(a):
    def found(dtype):
        p = tg.tensor([1e-7, 1e-3, 0.2, 0.5, 0.9, 0.999, 1 - 1e-7]).to(dtype)
        return tg.jvp(lambda a: log_gamma_quantile(a, p), (p * 0 + a,), (p * 0 + 1,))

    (value, slope), (wanted, wanted_slope) = found(tg.float32), found(tg.float64)
    np.testing.assert_allclose(value, wanted, rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(slope, wanted_slope, rtol=1e-4)


def test_the_incomplete_gamma_function_far_out_and_at_its_ends():
    a, x = np.float64(9e6), np.float64(9e6 + 15e3)
    wanted = float(mpmath.gammainc(a, x, regularized=True))
    assert special.gammaincc(np.array(a), x).item() == pytest.approx(wanted, rel=1e-9)
    a, x = np.meshgrid([0, 1, 3, -1, NAN], [0, 0.5, 7, INF, -1])
    np.testing.assert_allclose(special.gammainc(a, x), sp.gammainc(a, x), rtol=1e-13)
    a, x = tg.tensor([0.5, 1, 2], requires_grad=True), tg.zeros(3, requires_grad=True)
    tg.igamma(a, x).sum().backward()
    assert (a.grad.tolist(), x.grad.tolist()) == ([0, 0, 0], [INF, 1, 0])


def test_orders_must_make_sense():
    with pytest.raises(ValueError, match="at least 0"):
        tg.polygamma(-1, 2.0)
    with pytest.raises(ValueError, match="at least 1"):
        tg.mvlgamma(2.0, 0)


def test_running_extremes_keep_nan():
    values, indices = tg.tensor([1, 3, NAN, 4, NAN]).cummax(0)
    np.testing.assert_array_equal(values, [1, 3, NAN, NAN, NAN])
    assert indices.tolist() == [0, 1, 2, 2, 4]
    assert tg.zeros(2, 0).cummin(1).indices.shape == (2, 0)


@pytest.mark.parametrize(
    ("how", "src", "result", "gradient"),
    [
        ("amax", [0.1, 0.1, 0.1, -INF], [0.1, -INF, 9], [1 / 3, 1 / 3, 1 / 3, 1]),
        ("amin", [INF, 2, 2, NAN], [2, NAN, 9], [0, 0.5, 0.5, 1]),
        ("prod", [0, 2, 3, 0], [0, 0, 9], [6, 0, 0, 1]),
        ("mean", [1, 2, 6, 5], [3, 5, 9], [1 / 3, 1 / 3, 1 / 3, 1]),
    ],
)
def test_scatter_reduce_at_ties_zeros_and_infinities(how, src, result, gradient):
    x = tg.full((3,), 9.0, requires_grad=True)
    src = tg.tensor(src, dtype=tg.float32, requires_grad=True)
    out = x.scatter_reduce(0, [0, 0, 0, 1], src, how, include_self=False)
    out.sum().backward()
    np.testing.assert_array_equal(out.detach(), np.float32(result))
    np.testing.assert_allclose(src.grad, gradient)
    assert x.grad.tolist() == [0, 0, 1]


def test_scatter_reduce_of_integers_and_of_nothing():
    x, src = tg.tensor([1, 1], dtype=tg.int32), tg.tensor([-4, 2, 5], dtype=tg.int32)
    wanted = {"sum": [-1, 6], "prod": [-8, 5], "mean": [-1, 3], "amax": [2, 5], "amin": [-4, 1]}
    for how, result in wanted.items():
        out = x.scatter_reduce(0, [0, 0, 1], src, how)
        assert (out.tolist(), out.dtype) == (result, tg.int32)
        assert x.scatter_reduce(0, x[:0], x[:0], how, include_self=False).tolist() == [1, 1]
    with pytest.raises(ValueError, match="reduce must be"):
        x.scatter_reduce(0, [0], src, "max")


def test_promote_types():
    assert tg.promote_types(tg.int64, tg.float16) == tg.float16
    assert tg.promote_types(tg.uint8, tg.int8) == tg.int16
