"""Exact gradients at the places where engines go wrong. Each is that of the summed output."""

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F


def written(x):
    y = tg.zeros(3, dtype=x.dtype)
    y[[0, 0, 2, -1]] = x
    return y


def logit_bce(target):
    return lambda x: F.binary_cross_entropy_with_logits(x, tg.full_like(x, target))


CASES = {
    "repeated reads": (lambda x: x[[0, 0, 2, -1]], [1, 2, 3], [2, 0, 2]),
    "repeated reads by a tensor": (lambda x: x[tg.tensor([[1, 1], [1, 0]])], [1, 2], [1, 3]),
    "repeated writes": (written, [1, 2, 3, 4], [0, 1, 0, 1]),
    "broadcast choice": (lambda x: tg.where([True, True, False], x, 0), [5], [2]),
    "broadcast condition": (lambda x: tg.where([[True], [False]], 0, x), [1, 2], [1, 1]),
    "tied max": (lambda x: x.max(), [3, 3, 1], [0.5, 0.5, 0]),
    "tied min": (lambda x: x.amin(0), [1, 3, 1], [0.5, 0, 0.5]),
    "tied maximum": (lambda x: tg.maximum(x, x), [2], [1]),
    "zeroth power": (lambda x: x**0.0, [0], [0]),
    "power of zero": (lambda y: 0**y, [2], [0]),
    "unused root": (lambda x: x.sqrt()[1], [0, 4], [0, 0.25]),
    "unused logarithm": (lambda x: x.log()[1:], [0, 4], [0, 0.25]),
    "untaken root": (lambda x: tg.where(x > 0, x.sqrt(), x), [-1, 0, 4], [1, 1, 0.25]),
    "untaken division": (lambda x: tg.where(x != 0, 1 / x, 0), [0, 2], [0, -0.25]),
    "untaken scalar": (lambda x: tg.where(x > 0, x.log(), x), 0, 1),
    "harmless overflow": (lambda x: 1 / (1 + tg.exp(-x)), [-1000], [0]),
    "harmless scalar overflow": (lambda x: 1 / (1 + tg.exp(-x)), -1000, 0),
    "real nan": (lambda x: x.sqrt(), [-1, 4], [nan, 0.25]),
    "real infinity": (lambda x: x.sqrt(), 0, inf),
    "one zero in a product": (tg.prod, [0, 2, 3], [6, 0, 0]),
    "two zeros in a product": (tg.prod, [0, 0, 3], [0, 0, 0]),
    "norm of zeros": (tg.norm, [0, 0], [0, 0]),
    "std of equals": (tg.std, [0.1, 0.1, 0.1], [0, 0, 0]),
    "fully masked": (lambda x: x.logsumexp(0), [-inf, -inf], [0, 0]),
    "bce in the tail": (logit_bce(1), [40], [-4.248354255291589e-18]),
    "bce at zero": (logit_bce(0), [0], [0.5]),
    "sigmoid in the tails": (tg.sigmoid, [-40, 40], [4.248354255291589e-18, 0]),
    "large logits": (lambda x: F.cross_entropy(x, [1]), [[1000, 0]], [[1, -1]]),
    "reuse": (lambda a: (lambda b: b + b)(a + a), 1, 4),
    "array plus": (lambda x: np.ones(2) + x, [1], [2]),
    "array times": (lambda x: np.array([2.0, 3.0]) * x, [1], [5]),
    "array matmul": (lambda x: np.array([[2.0, 3.0]]) @ x, [1, 1], [2, 3]),
    "relu at its kink": (tg.relu, [0], [0]),
    "abs at its kink": (tg.abs, [0], [0]),
}


def by_backward(function, x, **options):
    x = tg.tensor(x, requires_grad=True)
    function(x).sum().backward(**options)
    return x.grad.detach()


WAYS = {
    "arrays": by_backward,
    "tensors": lambda function, x: by_backward(function, x, create_graph=True),
    "vmap": lambda function, x: tg.vmap(tg.grad(lambda x: function(x).sum()))(np.stack([x, x]))[1],
    "checkpoint": lambda function, x: by_backward(tg.checkpoint(function), x),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("case", CASES)
def test_exact_gradient(case, way):
    function, x, expected = CASES[case]
    found = WAYS[way](function, np.array(x, np.float64))
    assert_allclose(found, np.array(expected, np.float64), rtol=1e-12, strict=True)


@pytest.mark.parametrize("scale", [1e20, 1e-30])
def test_a_norm_whose_squares_leave_the_range(scale):
    x = tg.tensor([3 * scale, 4 * scale], requires_grad=True)
    x.norm().backward()
    assert_allclose(x.norm().item(), 5 * scale, rtol=1e-6)
    assert_allclose(x.grad.numpy(), [0.6, 0.8], rtol=1e-6)


def test_extreme_values():
    assert tg.tensor([-inf, -inf]).logsumexp(0).item() == -inf
    assert F.cross_entropy(tg.tensor([[1000.0, 0.0]]), [1]).item() == 1000


@pytest.mark.parametrize("key", [[5], 3, -4, tg.tensor([0, -4]), (0, 0)])
def test_an_index_out_of_range(key):
    x = tg.ones(3)
    with pytest.raises(IndexError, match=r"getitem of \(3,\)"):
        x[key]
    with pytest.raises(IndexError, match=r"setitem of \(3,\)"):
        x[key] = 2
    assert x.tolist() == [1, 1, 1]


@pytest.mark.parametrize("label", [-1, 2])
def test_a_bad_label_is_named(label):
    with pytest.raises(IndexError, match=f"label {label} "):
        F.cross_entropy(tg.zeros(1, 2), [label])


def test_a_column_is_paired_with_a_vector():
    assert F.mse_loss(tg.tensor([[1.0], [2.0], [3.0]]), tg.tensor([1.0, 2.0, 3.0])).item() == 0
    with pytest.raises(ValueError):
        F.mse_loss(tg.zeros(3, 2), tg.zeros(2))


def test_a_zero_gradient_does_not_hide_the_curvature_at_a_minimum():
    assert tg.hessian(lambda x: ((x.exp() - 1) ** 2).sum())(np.zeros(2)).tolist() == [
        [2, 0],
        [0, 2],
    ]
