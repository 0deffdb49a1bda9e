import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_mlp as tg
from tinygrad_mlp import nn
from tinygrad_mlp.nn import init, utils


@pytest.mark.parametrize(
    ("scheme", "mean", "variance"),
    [
        (lambda w: init.uniform_(w, 1, 4), 2.5, 0.75),
        (lambda w: init.normal_(w, -1, 3), -1, 9),
        (lambda w: init.trunc_normal_(w, a=0, b=math.inf), (2 / math.pi) ** 0.5, 1 - 2 / math.pi),
        (lambda w: init.trunc_normal_(w, a=10, b=20), 10.0981, 0.009445),
        (lambda w: init.xavier_uniform_(w, 2), 0, 8 / 600),
        (init.xavier_normal_, 0, 2 / 600),
        (lambda w: init.kaiming_uniform_(w, 1), 0, 1 / 200),
        (lambda w: init.kaiming_normal_(w, 0, "fan_out", "tanh"), 0, 25 / 9 / 400),
    ],
)
def test_moments(scheme, mean, variance):
    weight = nn.Parameter(np.zeros((100, 50, 4)))
    assert scheme(weight) is weight and weight.is_leaf
    assert weight.mean().item() == pytest.approx(mean, abs=0.03 * variance**0.5)
    assert weight.var().item() == pytest.approx(variance, rel=0.05)


@pytest.mark.parametrize("shape", [(3, 5), (5, 3), (3, 2, 2)])
def test_orthogonal(shape):
    w = init.orthogonal_(tg.zeros(shape), 2).numpy().reshape(shape[0], -1)
    assert_allclose(np.linalg.svd(w, compute_uv=False), 2, rtol=1e-6)


def test_fixed_values_and_seeds():
    assert init.eye_(tg.ones(2, 3)).tolist() == [[1, 0, 0], [0, 1, 0]]
    weights = []
    for dtype in np.float32, np.float64:
        tg.manual_seed(3)
        weights.append(nn.Linear(16, 9, dtype=dtype).weight.float().tolist())
    assert weights[0] == weights[1] and 0.2 < np.abs(weights).max() <= 0.25


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (init.xavier_normal_, "two axes"),
        (init.eye_, "matrix"),
        (lambda w: init.uniform_(w, 1, 0), "a <= b"),
        (lambda w: init.normal_(w, std=-1), "std"),
        (lambda w: init.trunc_normal_(w, a=3), "a < b"),
        (lambda w: utils.clip_grad_norm_(w, -1), "negative"),
        (lambda w: utils.clip_grad_value_(w, -1), "negative"),
        (lambda w: utils.vector_to_parameters([1, 2], [w]), "vector of 3"),
        (lambda w: utils.clip_grad_norm_(nn.ReLU(), 1), r"parameters\(\)"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(tg.ones(3))


def with_gradients(*gradients):
    params = [nn.Parameter([0.0]) for _ in gradients]
    for p, g in zip(params, gradients, strict=True):
        p.grad = g and [g]
    return params


@pytest.mark.parametrize("size", [1, 1e20])
def test_clipping_by_norm(size):
    a, b, _ = params = with_gradients(3 * size, -4 * size, None)
    assert utils.clip_grad_norm_(params, 10 * size).item() == pytest.approx(5 * size)
    assert utils.clip_grad_norm_(iter(params), 1).item() == pytest.approx(5 * size)
    assert (a.grad.item(), b.grad.item()) == pytest.approx((0.6, -0.8))


def test_clipping_by_value_and_without_finite_gradients():
    params = with_gradients(3, -4, 0.5)
    utils.clip_grad_value_(params, 1)
    assert [p.grad.item() for p in params] == [1, -1, 0.5]
    assert utils.clip_grad_norm_(with_gradients(None), 1).item() == 0
    with pytest.raises(RuntimeError, match="inf"):
        utils.clip_grad_norm_(with_gradients(math.inf), 1, error_if_nonfinite=True)


def test_compiled_clipping_takes_either_side():
    w = nn.Parameter([1.0, 1.0])

    @tg.compile(strict="pure")
    def clipped(x):
        w.grad = None
        (w * x).sum().backward()
        utils.clip_grad_norm_([w], 1)
        return w.grad

    for scale in 0.1, 0.1, 0.1, 7:
        found = clipped(tg.tensor([3.0, 4.0]) * scale).tolist()
        assert_allclose(found, np.array([3, 4]) * min(scale, 0.2), rtol=1e-6)


def test_to_and_from_a_vector():
    layer, vector = nn.Linear(2, 2), np.arange(6, dtype=np.float32)
    utils.vector_to_parameters(vector, layer.parameters())
    vector[:] = 9
    assert (layer.weight.tolist(), layer.bias.tolist()) == ([[0, 1], [2, 3]], [4, 5])
    (utils.parameters_to_vector(layer.parameters()) ** 2).sum().backward()
    assert layer.bias.grad.tolist() == [8, 10]
