"""Exact values where the textbook formula overflows, cancels or divides by zero."""

import math

import numpy as np
import pytest

import tinygrad_mlp as tg
from tinygrad_mlp.core.record import apply
from tinygrad_mlp.ops import TABLE

INF, NAN, TAIL = math.inf, math.nan, math.exp(-40)


def cross_entropy(label, rows=True):
    op = TABLE["cross_entropy"]
    return lambda x: apply(op, x[None], [label])[0] if rows else apply(op, x, label)


# name: function, input, value (or None), gradient of the summed result
DOUBLE = {
    "repeated indices": (lambda x: x[[0, 0, 2, -1]], [1, 2, 3], None, [2, 0, 2]),
    "broadcast branch": (lambda x: tg.where([True, True, False], x, 0), [1], None, [2]),
    "ties in max": (tg.max, [3, 3, 1], 3, [0.5, 0.5, 0]),
    "ties in max along a dim": (lambda x: x.max(0).values, [3, 3, 1], 3, [1, 0, 0]),
    "ties in median": (tg.median, [3, 3, 1], 3, [0.5, 0.5, 0]),
    "ties in maximum": (lambda x: tg.maximum(x, x), 2, 2, 1),
    "power 0": (lambda x: x**0.0, 0, 1, 0),
    "base 0": (lambda y: 0**y, 2, 0, 0),
    "unused element": (lambda x: x.sqrt()[1], [0, 4], 2, [0, 0.25]),
    "branch not taken": (lambda x: tg.where(x > 0, x.sqrt(), x), [-1, 0, 4], None, [1, 1, 0.25]),
    "harmless overflow": (lambda x: 1 / (1 + (-x).exp()), -1000, 0, 0),
    "one zero in a product": (tg.prod, [0, 2, 3], 0, [6, 0, 0]),
    "two zeros in a product": (tg.prod, [0, 0, 3], 0, [0, 0, 0]),
    "zero in a running product": (lambda x: x.cumprod(0), [2, 0, 3], [2, 0, 0], [1, 8, 0]),
    "infinity in a product": (tg.prod, [INF, 2], INF, [2, INF]),
    "norm of zeros": (tg.norm, [0, 0], 0, [0, 0]),
    "3-norm of zeros": (lambda x: x.norm(3), [0, 0], 0, [0, 0]),
    "half-norm with a zero": (lambda x: x.norm(0.5), [0, 4], 4, [0, 1]),
    "infinite norm": (lambda x: x.norm().detach() + x.sum(), [INF, 1], INF, [1, 1]),
    "std of equal values": (tg.std, [0.1] * 3, 0, [0] * 3),
    "variance far from zero": (tg.var, [1e15 + 1, 1e15 + 2, 1e15 + 3], 1, [-1, 0, 1]),
    "distance to itself": (lambda x: tg.cdist(x, x), [[1, 2]], [[0]], [[0, 0]]),
    "fully masked": (tg.logsumexp, [-INF, -INF], -INF, [0, 0]),
    "fully masked pair": (lambda x: tg.logaddexp(*x), [-INF, -INF], -INF, [0, 0]),
    "half masked pair": (lambda x: tg.logaddexp(*x), [-INF, 2], 2, [0, 1]),
    "fully masked softmax": (lambda x: x.softmax(0), [-INF, -INF], [0, 0], [0, 0]),
    "masked logit": (lambda x: x.log_softmax(0)[1], [-INF, 0, 0], -math.log(2), [0, 0.5, -0.5]),
    "softmax tail": (lambda x: x.softmax(0)[1], [40, 0], TAIL, [-TAIL, TAIL]),
    "softmax rounded to 1": (lambda x: x.softmax(0)[0], [40, 0], 1, [0, 0]),
    "log_softmax tail": (lambda x: x.log_softmax(0)[0], [40, 0], -TAIL, [TAIL, -TAIL]),
    "logit loss tail": (lambda x: TABLE["logit_cross_entropy"](x, 1.0), 40, TAIL, -TAIL),
    "logit loss at 0": (lambda x: TABLE["logit_cross_entropy"](x, 0.0), 0, math.log(2), 0.5),
    "sigmoid tail": (tg.sigmoid, -40, TAIL, TAIL),
    "expm1 tail": (tg.expm1, -40, -1, TAIL),
    "hypot at the origin": (lambda x: tg.hypot(*x), [0, 0], 0, [0, 0]),
    "atan2 at the origin": (lambda x: tg.atan2(*x), [0, 0], 0, [0, 0]),
    "xlogy at zero": (lambda x: tg.xlogy(*x), [0, 0], 0, [0, 0]),
    "singular determinant": (tg.det, [[1, 2], [2, 4]], None, [[4, -2], [-2, 1]]),
    "real NaN in relu": (lambda x: x.relu() * x, NAN, NAN, NAN),
    "real NaN in max": (tg.max, [1, NAN], NAN, [NAN, NAN]),
    "real NaN in sqrt": (tg.sqrt, -1, NAN, NAN),
    "real NaN in det": (tg.det, [[NAN]], NAN, [[NAN]]),
}
for rows in (True, False):
    DOUBLE |= {
        f"large logits {rows}": (cross_entropy(1, rows), [1000, 0], 1000, [1, -1]),
        f"cross-entropy tail {rows}": (cross_entropy(0, rows), [40, 0], TAIL, [-TAIL, TAIL]),
        f"masked class {rows}": (cross_entropy(0, rows), [0, 0, -INF], math.log(2), [-0.5, 0.5, 0]),
        f"masked label {rows}": (cross_entropy(1, rows), [0, -INF], INF, [1, -1]),
    }
SINGLE = {
    "huge norm": (tg.norm, [3e20, 4e20], 5e20, [0.6, 0.8]),
    "tiny norm": (tg.norm, [3e-30, 4e-30], 5e-30, [0.6, 0.8]),
    "huge 3-norm": (lambda x: x.norm(3), [0, 4e20], 4e20, [0, 1]),
    "huge std": (tg.std, [-1e30, 1e30], 2**0.5 * 1e30, [-(0.5**0.5), 0.5**0.5]),
    "huge variance": (tg.var, [2e19, -2e19, 0, 0, 0], 2e38, [1e19, -1e19, 0, 0, 0]),
    "huge mean": (tg.mean, [3e38, 3e38], 3e38, [0.5, 0.5]),
    "product via overflow": (tg.prod, [1e30, 1e30, 1e-30, 1e-30], 1, [1e-30, 1e-30, 1e30, 1e30]),
    "product that vanishes": (tg.prod, [1e-30, 1e-30], 0, [1e-30, 1e-30]),
    "huge atan2": (lambda x: tg.atan2(*x), [3e20, 4e20], math.atan2(3, 4), [1.6e-21, -1.2e-21]),
    "huge logaddexp": (lambda x: tg.logaddexp(*x), [1e30, 1e30], 1e30, [0.5, 0.5]),
    "huge logsumexp": (tg.logsumexp, [1e30, 1e30], 1e30, [0.5, 0.5]),
    "huge asinh": (tg.asinh, 1e30, math.asinh(1e30), 1e-30),
    "tiny divisor": (lambda x: x[0] / x[1], [1e-30, 1e-25], 1e-5, [1e25, -1e20]),
}


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", DOUBLE | SINGLE)
def test_value_and_gradient(name, compiled):
    function, data, value, gradient = (DOUBLE | SINGLE)[name]
    dtype, tolerance = (tg.float64, 1e-13) if name in DOUBLE else (tg.float32, 1e-6)

    def run(x):
        result = function(x)
        return result.detach(), tg.autograd.grad(result.sum(), x)[0]

    step = tg.compile(run, strict="pure") if compiled else run
    for _ in range(3 if compiled else 1):
        result, slope = step(tg.tensor(data, dtype, requires_grad=True))
    np.testing.assert_allclose(slope.numpy(), gradient, rtol=tolerance)
    if value is not None:
        np.testing.assert_allclose(result.numpy(), value, rtol=tolerance)


@pytest.mark.parametrize("bad", [NAN, INF, 0.0])
@pytest.mark.parametrize(
    "expression",
    [
        *[
            "rsqrt()",
            "reciprocal()",
            "logit()",
            "square()",
            "exp2()",
            "erf()",
            "acos()",
            "log()",
            "sigmoid()",
        ],
        *[
            "norm(2,1)",
            "norm(3,1)",
            "std(1)",
            "var(1)",
            "prod(1)",
            "amax(1)",
            "logsumexp(1)",
            "mean(1)",
        ],
        *[
            "cumprod(1)",
            "softmax(1)",
            "log_softmax(1)",
            "hypot(x)",
            "atan2(x)",
            "xlogy(x)",
            "logaddexp(x)",
        ],
    ],
)
def test_a_row_that_nobody_uses_gets_zeros(expression, bad):
    x = tg.tensor([[bad, bad], [0.25, 0.5]], requires_grad=True)
    eval(f"x.{expression}")[1].sum().backward()
    assert x.grad[0].tolist() == [0, 0]
    assert x.grad.isfinite().all()


@pytest.mark.parametrize(
    ("function", "data", "expected"),
    [
        (tg.prod, [0, 0, 3], [[0, 3, 0], [3, 0, 0], [0, 0, 0]]),
        (tg.prod, [0, 2, 3], [[0, 3, 2], [3, 0, 0], [2, 0, 0]]),
        (lambda x: (x**2).sum(), [0], [[2]]),
        (lambda x: (x**1).sum() + (x**0).sum(), [0], [[0]]),
        (tg.var, [1, 1], [[1, -1], [-1, 1]]),
        (tg.norm, [0, 0], [[0, 0], [0, 0]]),
        (cross_entropy(0), [40, 0], [[TAIL, -TAIL], [-TAIL, TAIL]]),
        (cross_entropy(0), [0, 0, -INF], [[0.25, -0.25, 0], [-0.25, 0.25, 0], [0, 0, 0]]),
        (lambda x: -x.log_softmax(0)[0], [40, 0], [[TAIL, -TAIL], [-TAIL, TAIL]]),
        (
            lambda x: -x.log_softmax(0)[0],
            [0, 0, -INF],
            [[0.25, -0.25, 0], [-0.25, 0.25, 0], [0] * 3],
        ),
        (tg.logsumexp, [1e3, 1e3], [[0.25, -0.25], [-0.25, 0.25]]),
        (lambda x: tg.logaddexp(*x), [1, 1], [[0.25, -0.25], [-0.25, 0.25]]),
    ],
)
def test_hessians(function, data, expected):
    found = tg.hessian(function)(tg.tensor(data, tg.float64))
    np.testing.assert_allclose(np.asarray(found), expected, rtol=1e-13)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_erf_and_erfc_are_good_to_a_few_ulp(dtype):
    x = np.concatenate([np.linspace(-7, 27, 5001), np.logspace(-30, 0, 300)]).astype(dtype)
    # Rounding x alone moves erfc by x² units in the last place.
    for name, allowed in {"erf": 5, "erfc": 5 * (1 + x * x)}.items():
        exact = np.array([getattr(math, name)(value) for value in x.tolist()])
        error = np.abs(getattr(tg, name)(x).numpy() - exact)
        assert (error / np.spacing(np.abs(exact).astype(dtype)) <= allowed).all()
    ends = np.array([-INF, INF, NAN], dtype)
    np.testing.assert_array_equal([tg.erf(ends), tg.erfc(ends)], [[-1, 1, NAN], [2, 0, NAN]])


def test_a_long_product_that_leaves_the_range_and_returns():
    assert tg.tensor([1e10] * 700 + [1e-10] * 700, tg.float64).prod().item() == pytest.approx(1)


def test_a_float16_mean_of_many():
    assert tg.ones(70000, dtype=tg.half).mean().item() == 1


@pytest.mark.parametrize("label", [-1, 2])
def test_a_bad_label_is_named(label):
    with pytest.raises(IndexError, match=f"class label {label} is out of range"):
        cross_entropy(label)(tg.zeros(2))


@pytest.mark.parametrize("shape", [(40, 3), (40, 2, 5), (5, 8, 40), (5000, 2), (33, 200)])
def test_the_routes_for_large_arrays_give_the_same_results(shape):
    rng = np.random.default_rng(0)
    array = rng.normal(size=shape)
    for values in (array, np.asfortranarray(array)):
        x = tg.tensor(values, requires_grad=True) if values is array else tg.as_tensor(values)
        for axis in {0, -1, (0, 1), tuple(range(1, len(shape))), (0, -1)}:
            for f in (np.sum, np.max, np.min, np.std, np.linalg.vector_norm):
                for keepdims in (False, True):
                    found = f(x, axis=axis, keepdims=keepdims).detach().numpy()
                    wanted = f(array, axis=axis, keepdims=keepdims)
                    np.testing.assert_allclose(found, wanted, atol=1e-11, strict=True)
    for low in (0, -1):
        x = tg.tensor(array, requires_grad=True)
        key = tuple(rng.integers(low, n, 2000) for n in shape)
        picked, counts = x[key], np.zeros(shape)
        picked.sum().backward()
        np.add.at(counts, key, 1)
        assert np.array_equal(picked, array[key]) and np.array_equal(x.grad, counts)
    with pytest.raises(IndexError):
        x[(*key[:-1], np.full(2000, shape[-1]))]
    labels = rng.integers(shape[-1], size=shape[:-1])
    exact = -np.take_along_axis(
        array - np.logaddexp.reduce(array, -1)[..., None], labels[..., None], -1
    )
    np.testing.assert_allclose(TABLE["cross_entropy"](array, labels), exact[..., 0], atol=1e-12)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tg.cat([x, x]),
        lambda x: tg.stack([x, x], 1),
        lambda x: x.cumsum(0),
        lambda x: x.log_softmax(1),
        lambda x: x.sum(1),
        lambda x: x.amax(1),
        lambda x: x[:, [0, 1]],
        lambda x: x.masked_fill(x > 3, 0),
        lambda x: x.index_add(1, tg.tensor([0, 1, 2]), x),
        lambda x: x.tril(),
        lambda x: tg.nn.functional.layer_norm(x, (2,)),
    ],
)
def test_a_write_through_a_reshape_reaches_the_result_of_a_transposed_operand(function):
    result = function(tg.arange(24.0).reshape(2, 3, 4).permute(2, 1, 0))
    result.reshape(-1)[0] = -77
    assert result.min() == -77
