"""Higher derivatives of det and its relatives, where an inverse is missing or misleading."""

import functools
import itertools
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tinygrad_mlp as tg
from tests.ops.cases import EFFORT, SEEDS


def leibniz(a):
    """The determinant as a polynomial, whose derivatives need only those of sums and products."""
    size, total = a.shape[-1], 0
    for columns in itertools.permutations(range(size)):
        sign = (-1) ** sum(i > j for i, j in itertools.combinations(columns, 2))
        factors = [a[..., row, column] for row, column in enumerate(columns)]
        total = total + sign * functools.reduce(operator.mul, factors)
    return total


def derivative(function, a, directions):
    """The gradient of the function's derivative along each of the directions in turn."""
    x = tg.tensor(a, requires_grad=True)
    gradient = function(x)
    for direction in [1, *directions]:
        along = (gradient * direction).sum()
        if not along.requires_grad:
            return np.zeros_like(a)
        (gradient,) = tg.autograd.grad(along, x, create_graph=True, materialize_grads=True)
    return gradient.detach().numpy()


@pytest.mark.parametrize("gap", [0, 1e-16, 1e-15, 1e-12, 1e-8])
@pytest.mark.parametrize("a", [[[1, 2], [2, 4]], [[0.1, 0.3], [0.2, 0.6]], [[0, 0], [0, 0]]])
def test_the_hessian_of_a_singular_two_by_two(a, gap):
    hessian = tg.hessian(tg.det)(tg.tensor(np.array(a) + gap * np.eye(2)))
    wanted = np.fliplr(np.diag([1.0, -1, -1, 1]))
    np.testing.assert_allclose(hessian.numpy().reshape(4, 4), wanted, rtol=0, atol=1e-14)


@pytest.mark.parametrize(
    ("order", "dtype"), [*itertools.product([1, 2, 3], ["float64", "float32"]), (4, "float64")]
)
@settings(max_examples=12 * EFFORT)
@given(st.integers(1, 4), st.sampled_from([(), (3,), (2, 1)]), SEEDS)
def test_det_at_any_rank(order, dtype, size, stack, seed):
    rng = np.random.default_rng(seed)
    left, right = rng.integers(-3, 4, (2, *stack, size, size))
    kept = np.arange(size) < rng.integers(size + 1, size=(*stack, 1, 1))
    limits = np.finfo(dtype)
    gap = rng.choice([0, 0, 10 * limits.eps, limits.eps**0.5])
    a = (left * kept) @ right + gap * rng.normal(size=left.shape)
    scale, *lengths = 10.0 ** rng.choice([0, -5, 5], order)
    a = (a * scale).astype(dtype)
    directions = [(n * rng.normal(size=a.shape)).astype(dtype) for n in lengths]

    found = derivative(tg.det, a, directions)
    wanted = derivative(leibniz, a.astype(np.float64), directions)
    largest = np.abs(a).max((-2, -1), keepdims=True).astype(np.float64)
    natural = np.where(largest, largest, 1) ** (size - order) * np.prod(lengths)
    assert found.dtype == dtype
    assert (np.abs(found - wanted) <= 1e3 * limits.eps * natural + limits.tiny).all()


@pytest.mark.parametrize("lacking", [0, 1, 2, 3])
def test_the_hessian_of_a_larger_matrix(lacking):
    """At a diagonal matrix it holds products of all the diagonal but two elements."""
    diagonal = np.linspace(-2, 3, 40) * (np.arange(40) >= lacking)
    direction, wanted = np.zeros((2, 40, 40))
    direction[0, 1], wanted[1, 0] = 1, -diagonal[2:].prod()
    found = derivative(tg.det, np.diag(diagonal), [direction])
    np.testing.assert_allclose(found, wanted, rtol=1e-12, atol=1e-12)


def test_the_transforms_agree_at_a_singular_matrix():
    stack = tg.tensor(np.arange(18.0).reshape(2, 3, 3))
    wanted = tg.stack([tg.hessian(leibniz)(a) for a in stack]).numpy()
    together = tg.vmap(tg.hessian(tg.det))
    compiled = tg.compile(together, strict="pure")
    for run in together, compiled, compiled, compiled:
        np.testing.assert_allclose(run(stack).numpy(), wanted, rtol=0, atol=1e-12)


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e200])
def test_a_determinant_that_is_not_used_has_no_say(bad):
    stack = np.array([np.eye(3), bad * np.arange(1.0, 10).reshape(3, 3) ** 2])
    found = derivative(lambda a: tg.det(a)[0], stack, [])
    np.testing.assert_array_equal(found, [np.eye(3), np.zeros((3, 3))])


RELATIVES = {  # each beside its closed form for a 2×2 matrix
    "slogdet": (lambda a: tg.slogdet(a)[1], lambda a: leibniz(a).abs().log()),
    "inv": (lambda a: tg.linalg.inv(a)[0, 0], lambda a: a[1, 1] / leibniz(a)),
    "solve": (
        lambda a: tg.linalg.solve(a, a.new_ones(2))[0],
        lambda a: (a[1, 1] - a[0, 1]) / leibniz(a),
    ),
    "cholesky": (
        lambda a: tg.linalg.cholesky(a)[1, 1],
        lambda a: (leibniz((a + a.T) / 2) / a[0, 0]).sqrt(),
    ),
}


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("name", RELATIVES)
def test_relatives_are_right_near_a_singular_matrix_and_refuse_it(name, order):
    function, closed_form = RELATIVES[name]
    singular = np.array([[1.0, 2], [2, 4]])
    directions = np.random.default_rng(0).normal(size=(order - 1, 2, 2))
    near = singular + 1e-8 * np.eye(2)
    wanted = derivative(closed_form, near, directions)
    np.testing.assert_allclose(derivative(function, near, directions), wanted, rtol=1e-6)
    with pytest.raises(tg.linalg.LinAlgError):
        derivative(function, singular, directions)
