"""Long sums keep their digits, and float16 does not overflow on the way to a result that fits."""

import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp import nn

HALF = np.finfo(np.float16).eps
both_ways = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])


def run(function, *arrays, compiled=False):
    step = tg.compile(function, strict="pure") if compiled else function
    for _ in range(3 if compiled else 1):
        result = step(*map(tg.as_tensor, arrays))
    return result


def exact_sum(array, axis):
    others = [i for i in range(array.ndim) if i not in axis]
    rows = array.transpose(*others, *axis).reshape(math.prod(array.shape[i] for i in others), -1)
    return np.reshape([math.fsum(row) for row in rows.tolist()], [array.shape[i] for i in others])


LAYOUTS = {
    "C": lambda x: x,
    "Fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "reversed": lambda x: x[::-1],
    "expanded": lambda x: np.broadcast_to(x[:1], x.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("shape", [(50_003, 2), (2, 50_003), (3, 5_000, 3), (150, 3, 150)], ids=str)
def test_sums_over_every_axis(shape, dtype, layout):
    values = np.random.default_rng(0).normal(0.1, 1e-5, shape)  # whose errors do not cancel
    array = LAYOUTS[layout](values.astype(dtype))
    for count in range(1, len(shape) + 1):
        for axis in itertools.combinations(range(len(shape)), count):
            found = tg.as_tensor(array).sum(axis)
            assert found.dtype == dtype
            allowed = np.finfo(dtype).eps * (1 if dtype == "float16" else 16)
            assert_allclose(found.numpy(), exact_sum(array, axis), rtol=allowed)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((200_003, 2), (0,)), ((2, 200_003), (0, 1)), ((200, 2, 200), (0, 2)), ((300, 700), (0, 1))],
)
def test_compiled_sums(shape, axis, dtype):
    array = np.random.default_rng(0).normal(0.1, 1e-5, shape).astype(dtype)
    array[..., 0] = 0.1
    found = run(lambda x: x.sum(axis), array, compiled=True)
    assert_allclose(found.numpy(), exact_sum(array, axis), rtol=20 * np.finfo(dtype).eps)


@both_ways
@pytest.mark.parametrize("name", ["mean", "var", "std", "norm", "logsumexp", "cumsum"])
def test_a_million_rows_near_1000(name, compiled):
    array = np.random.default_rng(0).normal(1000, 1, (10**6, 2)).astype(np.float32)
    function = lambda x: getattr(x, name)(dim=0)  # noqa: E731
    found, wanted = run(function, array, compiled=compiled), run(function, array.astype(float))
    assert_allclose(found.numpy(), wanted.numpy(), rtol=1e-6)


@both_ways
@pytest.mark.parametrize("layer", [lambda x, b: F.linear(x, tg.eye(2), b), tg.add])
def test_the_gradient_of_a_bias_over_two_million_rows(layer, compiled):
    slope = tg.grad(lambda b, x: (layer(x, b) * x).mean())
    found = run(slope, np.zeros(2, "f"), np.full((2 * 10**6, 2), 0.3, "f"), compiled=compiled)
    assert_allclose(found.numpy(), 0.15, rtol=1e-6)


def test_adaptive_pooling_of_a_long_axis_and_beside_an_infinity():
    long = F.adaptive_avg_pool2d(tg.full((1, 10**6, 2), 0.1), (3, 1))
    assert_allclose(long.numpy(), 0.1, rtol=1e-6)
    for size, wanted in (2, [math.inf, 2.5]), (3, [math.inf, 1.5, 2.5]):
        assert F.adaptive_avg_pool2d([[[math.inf, 1, 2, 3]]], (1, size)).tolist() == [[wanted]]


def test_a_long_running_product():
    array = np.full(100_000, 1.0001, np.float32)
    assert_allclose(tg.cumprod(array, 0).numpy(), array.astype(float).cumprod(), rtol=2e-7)


PAIR = [[300, -300], [-300, 300]]
MANY = np.full((70_000, 2), 0.5)
LABELS = tg.zeros(len(MANY), dtype=tg.int64)
# name: function, input
IN_FLOAT16 = {
    "sum": (lambda x: x.sum(0), MANY),
    "sum via overflow": (lambda x: x.sum(0), [[6e4] * 2, [6e4] * 2, [-6e4] * 2]),
    "broadcast": (lambda x: (x + tg.zeros(5000, 2, dtype=x.dtype)).sum(0), [1, 2]),
    "index_add": (lambda x: x.new_zeros(1, 2).index_add(0, LABELS, x), MANY),
    "embedding": (lambda x: F.embedding(LABELS[:5000], x), PAIR),
    "cumsum": (lambda x: x.cumsum(0)[-1], MANY),
    "cumprod": (lambda x: x.cumprod(0)[-1], np.full(200, 1.001)),
    "prod": (lambda x: x.prod(0), np.full((3000, 2), 1.001)),
    "mean": (lambda x: x.mean(0) * 1024, MANY / 64),
    "nanmean": (lambda x: x.nanmean() * 1024, MANY),
    "var": (lambda x: x.var(0), np.tile([[100, 0.1], [-100, 0]], (5000, 1))),
    "std": (tg.std, [4e4, -4e4, 0]),
    "norm": (tg.norm, MANY * 2),
    "3-norm": (lambda x: x.norm(3), MANY),
    "logsumexp": (lambda x: x.logsumexp(0) * 64, MANY),
    "softmax": (lambda x: x.softmax(0)[0] * 1024, MANY),
    "log_softmax": (lambda x: x.log_softmax(0)[0], MANY),
    "matmul": (lambda x: x.T @ x, MANY[:20_000]),
    "mse_loss": (lambda x: F.mse_loss(x, tg.zeros(2)), [300, 0]),
    "cross_entropy": (lambda x: F.cross_entropy(x, LABELS, tg.ones(2)), MANY),
    "cross_entropy of many classes": (lambda x: F.cross_entropy(x.T, LABELS[:2]), MANY),
    "nll_loss": (lambda x: F.nll_loss(x, LABELS, tg.ones(2)), MANY),
    "avg_pool": (lambda x: F.avg_pool2d(x, 2), np.full((1, 2, 2), 4e4)),
    "adaptive pooling": (lambda x: F.adaptive_avg_pool2d(x, 2), np.full((1, 3, 4), 4e4)),
    "gelu": (F.gelu, [-3, -0.75, 2]),
    "silu": (F.silu, [-12, -1.25, 2]),
    "attention": (lambda x: F.scaled_dot_product_attention(x, x, x), PAIR),
    "layer_norm": (lambda x: F.layer_norm(x, 2), PAIR),
    "batch_norm": (lambda x: F.batch_norm(x, None, None, training=True), PAIR),
    "group_norm": (lambda x: F.group_norm(x, 1), PAIR),
    "rms_norm": (lambda x: F.rms_norm(x, 2, eps=1e-7), [*PAIR, [0.01, -0.01]]),
    "normalize": (F.normalize, [[6e4, -6e4], [3, 4]]),
    "normalize zeros": (lambda x: F.normalize(x * 0), PAIR),
    "cosine_similarity": (lambda x: F.cosine_similarity(x, x.flip(0)), [[6e4, 6e4], [3, 4]]),
}


@both_ways
@pytest.mark.parametrize("name", IN_FLOAT16)
def test_float16_is_rounded_only_at_the_end(name, compiled):
    function, data = IN_FLOAT16[name]

    def value_and_slope(x):
        value, pull = tg.vjp(function, x)
        return value, *pull(tg.ones_like(value))

    array = np.array(data, np.float16)
    found = run(value_and_slope, array, compiled=compiled)
    wanted = run(value_and_slope, array.astype(float))
    for ours, exact in list(zip(found, wanted, strict=True))[: 1 if "zeros" in name else 2]:
        assert ours.dtype == np.float16
        assert_allclose(ours.numpy(), exact.numpy(), rtol=2 * HALF, atol=1e-7)


NORMS = {
    "layer": lambda n, **options: nn.LayerNorm(n, **options),
    "group": lambda n, **options: nn.GroupNorm(1, n, **options),
    "batch": lambda n, **options: nn.Sequential(
        nn.Lambda(tg.t), nn.BatchNorm1d(2, **options), nn.Lambda(tg.t)
    ),
}


@both_ways
@pytest.mark.parametrize("size", [3, 100, 777])
@pytest.mark.parametrize("norm", NORMS)
def test_a_norm_far_from_zero(norm, size, compiled):
    array = np.full((2, size), 12345.678, np.float32)
    array[1] += np.random.default_rng(0).normal(0, 0.1, size)
    found = run(NORMS[norm](size), array, compiled=compiled).detach().numpy()
    row = array[1].astype(float)
    assert not found[0].any()
    assert_allclose(found[1], (row - row.mean()) / np.sqrt(row.var() + 1e-5), atol=1e-6)


@pytest.mark.parametrize("norm", [*NORMS.values(), nn.RMSNorm], ids=[*NORMS, "rms"])
def test_float16_norm_layers(norm):
    found = norm(2, dtype=tg.half)(PAIR)
    assert (found.dtype, found.tolist()) == (tg.half, [[1, -1], [-1, 1]])


@both_ways
@pytest.mark.parametrize("affine", [False, True])
def test_the_running_statistics_of_float16(affine, compiled):
    layer, x = nn.BatchNorm1d(2, affine=affine, dtype=tg.half), tg.tensor(PAIR, tg.half) + 1000
    step = tg.compile(layer, strict="pure") if compiled else layer
    for _ in range(150):
        step(x)
    assert_allclose([layer.running_mean, layer.running_var], [[1000] * 2, [180_000] * 2], 1e-5)
    found = layer.eval()(x).detach()
    assert found.dtype == tg.half
    assert_allclose(found.numpy(), np.divide(PAIR, 180_000**0.5), rtol=HALF)


def test_the_running_statistics_of_a_converted_model_stay_float32():
    model = nn.Sequential(nn.BatchNorm1d(2, momentum=1)).to(tg.half)
    assert model(PAIR).dtype == tg.half
    assert model[0].running_var.tolist() == [180_000, 180_000]
    assert model.double()[0].running_var.dtype == tg.float64


def test_running_statistics_that_are_given_in_float16():
    mean, variance = tg.zeros(2, dtype=tg.half), tg.ones(2, dtype=tg.half)
    F.batch_norm(tg.tensor(PAIR, tg.half), mean, variance, training=True)
    assert (mean.tolist(), variance.tolist()) == ([0, 0], [18_000, 18_000])


def test_clipping_float16_gradients():
    weight = tg.zeros(4, dtype=tg.half, requires_grad=True)
    weight.grad = tg.full((4,), 6e4)
    assert nn.utils.clip_grad_norm_(weight, 0.125).item() == 12e4
    assert weight.grad.tolist() == [0.0625] * 4
