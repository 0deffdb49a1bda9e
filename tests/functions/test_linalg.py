"""Decompositions where they are hard: repeated values, low rank, odd shapes and bad input."""

import numpy as np
import pytest
import scipy.linalg

import tinygrad_mlp as tg
from tests.ops.oracle import assert_derivatives
from tinygrad_mlp import linalg

RNG = np.random.default_rng(0)


def with_singular_values(values, m, n, turned=True):
    u, v = (np.linalg.qr(RNG.normal(size=(k, k))).Q if turned else np.eye(k) for k in (m, n))
    return u[:, : len(values)] * values @ v[:, : len(values)].T


def with_eigenvalues(values, turned):
    q = with_singular_values([1] * len(values), len(values), len(values), turned)
    return q * values @ q.T


def projector(columns):
    return columns @ columns.mT


def polar_factor(a):
    u, _, vh = linalg.svd(a, False)
    return u @ vh


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda a: linalg.eigvalsh(a).exp().sum(),
        lambda a: linalg.eigh(a).eigenvalues[2:].sum(),
        lambda a: projector(linalg.eigh(a).eigenvectors[:, :2]),
    ],
)
def test_repeated_eigenvalues(function, turned):
    assert_derivatives(function, [with_eigenvalues([-1, -1, 2, 2], turned)])


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("shape", [(3, 3), (5, 3), (3, 4)])
@pytest.mark.parametrize(
    ("function", "order"),
    [
        (lambda a: linalg.svdvals(a).log().sum(), 1),
        (lambda a: linalg.matrix_norm(a, "nuc"), 2),
        (lambda a: linalg.matrix_norm(a, 2), 1),
        (lambda a: projector(linalg.svd(a).U[:, 1:]), 1),
        (lambda a: linalg.pinv(a, rtol=0.1), 1),
        (polar_factor, 1),
        (linalg.pinv, 2),
        (lambda a: linalg.lstsq(a, a[:, 0] + 1).solution, 2),
        (lambda a: linalg.matrix_exp(a[:3, :3]), 2),
    ],
)
def test_repeated_singular_values(function, order, shape, turned):
    assert_derivatives(function, [with_singular_values([3, 1, 1], *shape, turned)], order)


def of_eigenvalues(a, f):
    values, vectors = linalg.eigh(a)
    return vectors * f(values) @ vectors.mT


def of_singular_values(a, f):
    u, values, vh = linalg.svd(a, full_matrices=False)
    return u * f(values) @ vh


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("values", [[2, 2, 2], [3, 2, 2, 0.5, 0.5]])
@pytest.mark.parametrize("matrix", [of_eigenvalues, of_singular_values])
@pytest.mark.parametrize(
    "loss",
    [
        lambda matrix, a: matrix(a, tg.rsqrt),
        lambda matrix, a: matrix(a, tg.sqrt).sum(),
        lambda matrix, a: matrix(a, lambda x: x).sin(),
    ],
)
def test_functions_of_a_matrix_at_repeated_values(loss, matrix, values, turned):
    assert_derivatives(lambda a: loss(matrix, a), [with_eigenvalues(values, turned)], order=1)


WEIGHTS = tg.tensor(RNG.normal(size=(2, 4, 4)))


def two_functions(a):
    values, vectors = linalg.eigh(a)
    root, logarithm = (vectors * f(values) @ vectors.mT for f in (tg.sqrt, tg.log))
    return (root * WEIGHTS[0] + logarithm.sin() * WEIGHTS[1]).sum() + values.log().sum()


def by_halves(a):
    values, vectors = linalg.eigh(a)
    half = vectors * values.sqrt()
    return (half @ half.mT * WEIGHTS[0]).sin().sum()


HARD = {
    "zero there": lambda a: of_eigenvalues(a, tg.log).sum(),
    "flat there": lambda a: (of_eigenvalues(a, lambda w: (w - 1) ** 2) * WEIGHTS[0]).sum(),
    "two functions": two_functions,
    "by halves": by_halves,
    "one after another": lambda a: (
        (of_eigenvalues(of_eigenvalues(a, tg.sqrt), tg.log) * WEIGHTS[0]).sin().sum()
    ),
    "values alone": lambda a: ((linalg.eigvalsh(a) - 1) ** 2).sum(),
    "singular values": lambda a: (of_singular_values(a, tg.log) * WEIGHTS[0]).sin().sum(),
    "polar": lambda a: (polar_factor(a) * WEIGHTS[0]).sum(),
}


@pytest.mark.parametrize("values", [[1, 1, 1, 1], [3, 3, 1, 1]])
@pytest.mark.parametrize("name", HARD)
def test_two_orders_at_repeated_values(name, values):
    assert_derivatives(HARD[name], [with_eigenvalues(values, turned=values[0] == 3)])


@pytest.mark.parametrize("shape", [(4, 4), (5, 3), (3, 5)])
@pytest.mark.parametrize("values", [[2, 1, 0], [2, 0, 0], [0, 0, 0]])
def test_odd_functions_of_singular_values_at_low_rank(values, shape):
    a = with_singular_values(values, *shape)
    assert_derivatives(lambda a: of_singular_values(a, tg.tanh), [a])
    assert_derivatives(lambda a: linalg.svdvals(a).square().sum(), [a])


@pytest.mark.parametrize("matrix", [of_eigenvalues, of_singular_values])
def test_values_that_repeat_only_to_within_lapacks_error(matrix):
    q, weights = with_singular_values([1] * 200, 200, 200), RNG.normal(size=(200, 200))
    weights += weights.T
    found = tg.grad(lambda a: (matrix(a, tg.sqrt) * weights).sum())(q @ q.T)
    np.testing.assert_allclose(found, weights / 2, atol=1e-11)


def test_qr_of_low_rank_is_right_or_raises():
    slope = tg.grad(lambda a: tg.matmul(*linalg.qr(a)).sin().sum())
    tall = with_singular_values([2, 1], 5, 3)
    np.testing.assert_allclose(slope(tall), np.cos(tall))
    with pytest.raises(linalg.LinAlgError):
        slope(tall.T)


def factored_apart(wrapper):
    factored = wrapper(linalg.eigh)

    def loss(a):
        values, vectors = factored(a)
        return (vectors * values.log() @ vectors.mT * WEIGHTS[0]).sum()

    return loss


def by_backward(loss):
    return lambda a: tg.autograd.grad(loss(a := a.clone().requires_grad_()), a)[0]


LOG = factored_apart(lambda f: f)


@pytest.mark.parametrize(
    "gradient",
    [
        by_backward(LOG),
        by_backward(tg.checkpoint(LOG)),
        by_backward(tg.compile(LOG, strict="pure")),
        by_backward(factored_apart(tg.checkpoint)),
        by_backward(factored_apart(tg.compile)),
        by_backward(lambda a: tg.vmap(LOG)(a[None]).sum()),
        tg.compile(tg.grad(LOG), strict="pure"),
        lambda a: tg.vmap(tg.grad(LOG))(tg.stack([a + tg.arange(4).diag(), a]))[1],
        lambda a: tg.jacobian(lambda a: LOG(a).expand(2))(a)[1],
        lambda a: tg.jacobian(lambda a: LOG(a).expand(200))(a.numpy())[1].copy(),
        lambda a: tg.grad(LOG)(a.float()),
    ],
)
def test_the_logarithm_of_the_identity_under_the_transforms(gradient):
    identity = tg.eye(4, dtype=tg.float64)
    for _ in range(3):
        gradient(identity + tg.arange(4).diag())
    np.testing.assert_allclose(gradient(identity), (WEIGHTS[0] + WEIGHTS[0].T) / 2, atol=1e-6)


def test_forward_mode_at_repeated_values_gives_arrays():
    direction = WEIGHTS[0].numpy() + WEIGHTS[0].numpy().T
    _, found = tg.jvp(lambda a: of_eigenvalues(a, tg.log), (np.eye(4),), (direction,))
    assert type(found) is np.ndarray and np.allclose(found, direction)


def test_what_cannot_be_had_at_repeated_values_raises():
    once = tg.primitive(lambda x: np.sin(x))
    once.defvjp(lambda g, out, x: g * np.cos(np.array(x)))
    slope = tg.grad(lambda a: once(of_eigenvalues(a, tg.log)).sum())
    third = tg.grad(tg.grad(tg.grad(lambda t, a: LOG(a + t * WEIGHTS[1]))))
    distinct = np.diag([1.0, 2, 3, 4])
    for derivative in slope, lambda a: third(0.0, tg.tensor(a)).item():
        assert np.isfinite(derivative(distinct)).all()
        with pytest.raises(ValueError, match="At repeated values"):
            derivative(np.eye(4))


@pytest.mark.parametrize("dtype", [tg.float32, tg.float64])
@pytest.mark.parametrize("scale", [0, 1])
@pytest.mark.parametrize("function", [linalg.eigh, linalg.svd, lambda a: linalg.svd(a[:2])])
def test_gradients_are_finite_where_all_values_are_equal(function, scale, dtype):
    a = (scale * tg.eye(3, dtype=dtype)).requires_grad_()
    sum((part + 1).sin().sum() for part in function(a)).backward()
    assert a.grad.isfinite().all()


@pytest.mark.parametrize(
    "function",
    [
        lambda a: projector(linalg.svd(a).U[..., 2:]),
        lambda a: projector(linalg.svd(a.mT).Vh[..., 2:, :].mT),
        lambda a: projector(linalg.qr(a, "complete").Q[..., 2:]),
        lambda a: linalg.svd(a[..., :3, :].mT).Vh[..., -1, :].abs(),
    ],
)
def test_null_spaces_have_derivatives(function):
    assert_derivatives(function, [RNG.normal(size=(2, 5, 2))])


@pytest.mark.parametrize(
    "function",
    [
        lambda a: linalg.svd(a).U.square(),
        lambda a: linalg.eigh(a @ a.mT + tg.arange(3).diag()).eigenvectors.square(),
        lambda a: linalg.lu(a).L,
        lambda a: linalg.lstsq(a, a[:, 0].exp()).solution,
        lambda a: a.scatter_reduce(0, [[0, 1], [0, 1]], a * 2, "amax"),
        lambda a: a.scatter_reduce(0, [[0, 1], [0, 1]], a * 2, "prod").cummax(0).values,
    ],
)
def test_compositions_under_the_transforms(function):
    def loss(a):
        return function(a).sin().sum()

    stack = tg.randn(2, 3, 2, dtype=tg.float64)
    wanted = tg.stack([tg.grad(loss)(a) for a in stack])
    assert tg.allclose(tg.grad(lambda x: tg.vmap(loss)(x).sum())(stack), wanted)
    assert tg.allclose(tg.grad(lambda a: tg.checkpoint(loss, a))(stack[0]), wanted[0])
    compiled = tg.compile(tg.grad(loss), strict="pure")
    assert all(tg.allclose(compiled(stack[i]), wanted[i]) for i in (0, 0, 1))


def test_a_pseudoinverse_that_leaves_out_large_values():
    a = with_singular_values([4, 3, 1], 4, 3)
    for options in {"rtol": 0.5}, {"atol": 2}, {"rtol": tg.tensor(0.5)}:
        np.testing.assert_allclose(linalg.pinv(a, **options), np.linalg.pinv(a, 0.5), atol=1e-14)
        assert linalg.matrix_rank(a, **options) == 2
    assert_derivatives(lambda a: linalg.pinv(a, rtol=0.5), [a])


@pytest.mark.parametrize("shape", [(4, 4), (5, 3), (3, 5)])
def test_a_pseudoinverse_of_low_rank(shape):
    factors = [RNG.normal(size=(shape[0], 2)), RNG.normal(size=(2, shape[1]))]
    assert_derivatives(lambda u, v: linalg.pinv(u @ v, rtol=1e-14), factors)


@pytest.mark.parametrize("shape", [(2, 5, 3), (3, 5), (1, 1), (0, 3, 2), (3, 0), (0, 0)])
@pytest.mark.parametrize("dtype", [tg.float32, tg.float64])
def test_factors_have_numpys_shapes_and_multiply_back(shape, dtype):
    a = tg.randn(shape, dtype=dtype, requires_grad=True)
    values = a.detach().numpy()
    for ours, numpys in [
        (linalg.svd(a), np.linalg.svd(values)),
        (linalg.svd(a, False), np.linalg.svd(values, False)),
        (linalg.qr(a), np.linalg.qr(values)),
        (linalg.qr(a, "complete"), np.linalg.qr(values, "complete")),
        (linalg.eigh(a.mT @ a), np.linalg.eigh(values.mT @ values)),
    ]:
        assert [(x.shape, x.dtype) for x in ours] == [(x.shape, x.dtype) for x in numpys]
        sum(x.sum() for x in ours).backward()
    (u, s, vh), (q, r) = linalg.svd(a), linalg.qr(a, "complete")
    k = s.shape[-1]
    assert tg.allclose(u[..., :k] * s[..., None, :] @ vh[..., :k, :], a, atol=1e-5)
    assert tg.allclose(q @ r, a, atol=1e-5) and tg.equal(r, r.triu())
    for x in u, vh, q:
        assert tg.allclose(projector(x), tg.eye(x.shape[-1]), atol=1e-5)


def test_factors_can_be_written_to_apart():
    u, s, vh = linalg.svd(tg.randn(3, 3))
    assert all(x.is_contiguous() for x in (u, s, vh))
    assert not np.shares_memory(u.numpy(), s.numpy())


@pytest.mark.parametrize("triangle", "LU")
def test_eigh_reads_the_triangle_that_is_named(triangle):
    a = RNG.normal(size=(3, 3))
    np.testing.assert_allclose(linalg.eigvalsh(a, triangle), np.linalg.eigvalsh(a, triangle))
    assert_derivatives(lambda a: linalg.eigvalsh(a, triangle), [a])


@pytest.mark.parametrize("upper", [False, True])
def test_large_triangular_systems(upper):
    a, b = RNG.normal(size=(130, 130)) + 30 * np.eye(130), RNG.normal(size=(2, 130, 3))
    wanted = [scipy.linalg.solve_triangular(a, each, lower=not upper) for each in b]
    np.testing.assert_allclose(linalg.solve_triangular(a, b, upper=upper), wanted, atol=1e-14)


def test_least_squares_keeps_the_digits_of_a_badly_conditioned_fit():
    a = np.vander(np.linspace(0, 1, 50), 12)
    x, residuals, rank, values = linalg.lstsq(a, a.sum(1), driver="gelsd")
    assert abs(a @ x - a.sum(1)).max() < 1e-13 and residuals < 1e-26
    assert (rank, values.shape) == (12, (12,))


def test_matrix_exp_at_all_sizes_in_one_stack():
    a = RNG.normal(size=(4, 4))
    stack = np.stack([0 * a, 1e-9 * a, a, 40 * a, 1e3 * (a - a.T), np.nan * a])
    found = linalg.matrix_exp(stack).numpy()
    np.testing.assert_allclose(found[:-1], scipy.linalg.expm(stack[:-1]), rtol=1e-10)
    assert np.isnan(found[-1]).all()
    assert_derivatives(linalg.matrix_exp, [np.zeros((2, 2))], order=3)


def test_cholesky_ex_says_where_each_matrix_fails():
    a = (
        tg.tensor([[4.0, 1, 1], [1, 0, 1], [1, 1, np.nan], [-1, 1, 1]])
        .diag_embed()
        .requires_grad_()
    )
    factor, info = linalg.cholesky_ex(a)
    assert info.tolist() == [0, 2, 3, 1] and factor[1:].isnan().all()
    factor[0].sum().backward()
    assert a.grad[0, 0, 0] == 0.25 and not a.grad[1:].any()
    with pytest.raises(linalg.LinAlgError):
        linalg.cholesky_ex(a[1], check_errors=True)


@pytest.mark.parametrize("shape", [(3, 3), (4, 2), (2, 4), (0, 3, 3)])
def test_lu_of_singular_and_empty_matrices(shape):
    for a in tg.ones(shape), tg.zeros(shape):
        p, lower, upper = linalg.lu(a)
        assert tg.equal(p @ lower @ upper, a)


def test_the_condition_number_in_other_norms():
    a = RNG.normal(size=(2, 3, 3))
    for p in 1, np.inf, "fro", "nuc":
        np.testing.assert_allclose(linalg.cond(a, p), np.linalg.cond(a, p))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: linalg.svd(tg.ones(3)), tg.ShapeError, "needs a matrix"),
        (lambda: linalg.eigh(tg.ones(3, 2)), tg.ShapeError, "square"),
        (lambda: linalg.matrix_exp(tg.ones(3, 2)), tg.ShapeError, "square"),
        (lambda: linalg.eigh(tg.eye(2), "X"), ValueError, "UPLO"),
        (lambda: linalg.qr(tg.eye(2), "raw"), ValueError, "mode"),
        (lambda: linalg.svd(tg.eye(2) / 0), linalg.LinAlgError, "NaN or infinity"),
        (lambda: linalg.lstsq(tg.ones(3, 2), tg.ones(2)), tg.ShapeError, "as many rows"),
        (lambda: linalg.lstsq(tg.eye(2), tg.ones(2), driver="x"), ValueError, "driver"),
        (lambda: linalg.solve_triangular(tg.eye(2), [1, 1], upper=True), tg.ShapeError, "vector"),
        (lambda: linalg.cross(tg.ones(3, 3), tg.ones(3, 1)), tg.ShapeError, "size 3"),
        (lambda: tg.cross(tg.ones(2), tg.ones(2)), tg.ShapeError, "size 3"),
        (lambda: linalg.matrix_norm(tg.eye(2), 3), ValueError, "order"),
        (lambda: linalg.multi_dot([tg.eye(2)]), ValueError, "at least two"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_the_third_derivative_of_det_bears_factors_whose_ratio_overflows():
    def third_derivative(a, h, g):
        a = tg.tensor(a, requires_grad=True)
        (first,) = tg.autograd.grad(linalg.det(a), a, create_graph=True)
        (second,) = tg.autograd.grad(first, a, tg.tensor(h), create_graph=True)
        return tg.autograd.grad(second, a, tg.tensor(g))[0].numpy()

    a, h, g = np.random.default_rng(0).normal(size=(3, 3, 3)).astype(np.float32)
    wanted = 1e-32 * third_derivative(a, h, g)  # of a 3 x 3 matrix it does not depend on a
    np.testing.assert_allclose(third_derivative(1e35 * a, 1e-27 * h, 1e-5 * g), wanted, rtol=1e-3)
