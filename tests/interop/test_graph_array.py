"""A transform never changes the value of NumPy code, and gives arrays for arrays."""

import copy
import math

import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import tinygrad_mlp as tg
from tests.graphs import finite_differences
from tinygrad_mlp import nn

X = np.array([[0.3, -1.2, 2.0], [1.1, 0.7, -0.4]])
SINGLE = np.array([0.1, 0.2, 0.3], np.float32)

#: Each is the body of a function of ``x``, whose last line is its result.
BODIES = [
    "x.std() + x.var(0) + x.std(axis=0, ddof=1) + x.var(1, keepdims=True)",
    "x.max(0)[0] + x.min(1)[1] + x.max(1, keepdims=True)",
    "y = x * 2; y.sort(); z = x.copy(); z.sort(0); y * z",
    "y = x.flatten(); y.partition(2); y[2] * x",
    "x.transpose(0, 1) + x.transpose(1, 0).T + x.transpose().mT + x.transpose((0, 1))",
    "x.repeat(2) + x.repeat(2, 1).ravel()",
    "x[(x > 0).nonzero()] + x[x > 0] + x.flat[4]",
    "y = x.flatten(); y[0] = 9; z = x.astype(float); z[0] = 0; x",
    "y = x.ravel(); y[0] = y[1] ** 2; x.T[1] *= 3; x",
    "x.flatten('F') + x.reshape(6, order='F') + x.reshape((-1,))",
    "total = x[0, 0]; total += x[0, 1]; total *= total; total * x",
    "x[0, 0], x[0, 1] = x[0, 1], x[0, 0]; x",
    "a, b, c = x[0]; x[0] = 0; a * b + c",
    "s = x.sum(); t = s; t += 1; s * t",
    "y = copy.deepcopy(x); y += 1; copy.copy(x) * y",
    "y = np.zeros_like(x); y.fill(x[0, 0]); y[0] += x[1]; y",
    "x.sum(0, None) + x.mean(0, float) + x.cumsum(1) + x.clip(max=0.5) + x.trace()",
    "x.take([0, 1], 1) + x.compress([1, 0, 1], 1) + x.dot(x.T) + x.round(1)[:, :2]",
    "x.real + x.imag + x.conj() + x.itemsize + x.nbytes + x.size + len(x)",
    "x * (2 if isinstance(x, np.ndarray) else 3) * (2 if isinstance(x[0, 0], np.ndarray) else 3)",
    "x * (2 if np.isscalar(x.sum()) else 3) * (2 if np.isscalar(x) else 3)",
    "x * {0: 1, 1: 2, 2: 3}[x.argmax()] * math.floor(x[0, 2] + 0.5) * math.ceil(x[0, 0])",
    "x[[0], np.int64(x[1])[:1]]",
    "y = x.copy(); y @= np.ones((3, 3)); y",
    # Nothing is rounded to float32.
    "np.where(x > 0, 1, 0.1) * x + np.mean(x > 1) + (x > 0) * 0.1 + (x > 0).sum() / 7",
    "np.append(x, 0.1) + np.hstack([x[0], 0.1, x[1]]) + np.stack([x[0, 0], 0.1]).sum()",
    "np.dot(x, [0.1, 0.2, 0.3]) + (x * [0.1, 0.2, 0.3]).sum(1) + np.average(x, 1, [0.1, 0.2, 0.7])",
    "np.fmod(0.47, x) + np.fmax(0.1, x) + np.heaviside(x, 0.1)",
    "x[0, 0] * SINGLE + np.sqrt(np.argmax(x) + 1) + np.full_like(x, 0.1)",
    "x.astype(np.float32).round(1) * np.arange(3) / 7 + x",
]


def function_of(body):
    *steps, result = body.split("; ")
    namespace = {"np": np, "copy": copy, "math": math, "SINGLE": SINGLE}
    exec(f"def f(x):\n    {'; '.join([*steps, f'return {result}'])}", namespace)
    return lambda x: namespace["f"](x.copy())


@pytest.mark.parametrize("body", BODIES)
def test_the_value_and_the_gradient_are_those_of_the_plain_function(body):
    function = function_of(body)
    assert_allclose(tg.vjp(function, X)[0], function(X), rtol=1e-14, strict="pure")

    def total(x):
        return np.sin(function(x)).sum()

    assert_allclose(tg.grad(total)(X), finite_differences(total, [X])[0], atol=1e-6)


READ_IN_PYTHON = ("partition", "nonzero", "math.", "int64")


@pytest.mark.parametrize("body", [b for b in BODIES if not any(s in b for s in READ_IN_PYTHON)])
def test_vmap_gives_what_a_loop_gives(body):
    function, batch = function_of(body), np.stack([X, -X, X * X])
    expected = np.stack([function(x) for x in batch])
    assert_allclose(tg.vmap(function)(batch), expected, rtol=1e-14, strict="pure")


TRANSFORMS = {
    "grad": lambda f, x: tg.grad(f)(x),
    "value": lambda f, x: tg.value_and_grad(f)(x)[0],
    "aux": lambda f, x: tg.grad(lambda x: (f(x), [x * 2]), has_aux=True)(x)[1][0],
    "vjp": lambda f, x: tg.vjp(f, x)[1](1.0)[0],
    "jvp": lambda f, x: tg.jvp(f, (x,), (x,))[1],
    "jacobian": lambda f, x: tg.jacobian(f)(x),
    "hessian": lambda f, x: tg.hessian(f)(x),
    "hvp": lambda f, x: tg.hvp(f, x, x),
    "vmap": lambda f, x: tg.vmap(tg.grad(f))(x),
    "scan": lambda f, x: tg.scan(lambda total, row: (total + f(row), total), 0.0, x)[1],
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("function", [lambda x: x.var(), lambda x: tg.tanh(x).sum()])
def test_arrays_give_arrays_and_tensors_give_tensors(name, function):
    def transformed(x):
        return TRANSFORMS[name](function, x)

    expected = transformed(X)
    assert type(expected) is (np.ndarray if expected.ndim else np.float64)
    assert type(transformed(tg.tensor(X))) is tg.Tensor
    compiled = tg.compile(transformed, strict="pure")
    for _ in range(3):
        found = compiled(X)
        assert type(found) is type(expected)
        assert_allclose(found, expected, atol=1e-12)


def test_what_decides_the_kind_of_a_result():
    w = tg.tensor(2.0, requires_grad=True)
    assert tg.grad(lambda x: (w * x).sum())(X).requires_grad
    assert type(tg.no_grad(tg.grad(lambda x: (w * x).sum()))(X)) is np.ndarray
    assert type(tg.grad(lambda x, y: (x * y).sum())(X, tg.ones(3))) is tg.Tensor
    assert type(tg.vjp(np.sin, X)[1](tg.ones(2, 3))[0]) is tg.Tensor
    assert tg.grad(np.sin)(1.0) == math.cos(1.0)
    assert tg.grad(np.sum)(SINGLE).dtype == np.float32


def test_an_inner_result_acts_as_an_array_too():
    def by_argument(x):
        return tg.grad(lambda y: tg.sin(y).sum())(x).std()

    def by_closure(x):
        return tg.grad(lambda y: (y * x).sum())(X).std()

    def scanned(x):
        return tg.scan(lambda _, row: (None, row.std()), None, x)[1].std()

    for function in (by_argument, by_closure, lambda x: tg.vmap(np.sin)(x).std(), scanned):
        assert_allclose(tg.value_and_grad(function)(X)[0], function(X))
    assert_allclose(scanned(X), X.std(1).std())
    assert tg.scan(lambda c, _: (c / 10, None), 1.0, length=1)[0] == 0.1


class Double(tg.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, g):
        return 2 * g


cube = tg.primitive(lambda x: x**3).defvjp(lambda g, out, x: 3 * g * x**2)
norm = nn.LayerNorm(3).double().requires_grad_(False)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tg.sin(x).std() + (x + tg.ones(3)).var() + tg.flatten(x[0]).std(),
        lambda x: norm(x).max(1).values.std(),
        lambda x: cube(x).std(),
        lambda x: tg.checkpoint(np.sin, x).std(),
        lambda x: tg.as_tensor([x[0, 0], x[1, 1]], tg.float64).std(),
    ],
)
def test_where_an_array_would_become_a_tensor_the_meaning_is_pytorchs(function):
    value, gradient = tg.value_and_grad(function)(X)
    assert_allclose(value, float(function(X)))
    assert_allclose(gradient, finite_differences(function, [X])[0], atol=1e-6)


def test_a_compiled_function_takes_and_gives_what_acts_as_an_array():
    def spread(x):
        return x.var(0)

    compiled = tg.compile(spread, strict="pure")
    for x in (X, tg.tensor(X), X + 1, X * X, tg.tensor(X * X)):
        found, expected = (tg.grad(lambda x, f=f: f(x).std())(x) for f in (compiled, spread))
        assert_allclose(found, expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.tanh().sum() + x.view(x.size(0), -1).flatten(1).sum(dim=0, keepdim=True).sum(),
        lambda x: x.max(dim=1).values.sum() + x.max(1, True)[0].sum() + x.sum(0, True).sum(),
        lambda x: x[None].transpose(1, 2)[0, 0].sum() + x.var(unbiased=True),
        lambda x: tg.max(x, x.mean()).sum(),
        lambda x: Double.apply(x).square().sum(),
        lambda x: tg.autograd.grad((x**3).sum(), x, create_graph=True)[0].sum(),
    ],
)
def test_a_call_that_only_pytorch_has_still_works_on_arrays(function):
    assert_allclose(tg.grad(function)(X), tg.grad(function)(tg.tensor(X)))


def test_a_numpy_call_that_we_lack_is_not_taken_for_pytorchs():
    with pytest.raises(TypeError, match=r"np\.std with these arguments"):
        tg.grad(lambda x: x.std(where=True))(X)


def test_a_matrix_is_refused():
    with pytest.raises(TypeError, match="asarray"):
        tg.grad(lambda x: (x * x.T).sum())(X.view(np.matrix))


def test_printing_shows_the_array():
    shown = []
    tg.grad(lambda x: shown.extend([repr(x), str(x[0, 0]), f"{x.sum():.2f}"]) or x.sum())(X)
    assert shown == [repr(X), "0.3", "2.50"]


@pytest.mark.parametrize(
    "method", ["L-BFGS-B", "BFGS", "SLSQP", "TNC", "Newton-CG", "trust-exact", "trust-constr"]
)
def test_scipys_minimisers(method):
    def rosenbrock(x):
        return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    second = {"hess": tg.hessian(rosenbrock)} if "trust" in method else {}
    if method == "Newton-CG":
        second = {"hessp": lambda x, v: tg.hvp(rosenbrock, x, v)}
    both = tg.value_and_grad(rosenbrock)
    result = scipy.optimize.minimize(both, [0.8, 0.7], jac=True, method=method, **second)
    assert_allclose(result.x, 1, atol=1e-2)


def test_scipys_least_squares_and_roots():
    t = np.linspace(0, 1, 200)

    def residuals(p, y):
        return p[0] * np.exp(-p[1] * t) - y

    args = (2 * np.exp(-3 * t),)
    fit = scipy.optimize.least_squares(residuals, [1, 1], tg.jacobian(residuals), args=args)
    assert_allclose(fit.x, [2, 3])
    assert_allclose(scipy.optimize.newton(np.cos, 1.0, tg.grad(np.cos)), np.pi / 2)
