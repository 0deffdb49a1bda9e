"""``tinygrad_mlp.numpy`` is NumPy, but keeps what it builds from tensors on the graph."""

import copy
import pickle

import numpy
import pandas as pd
import pytest
import scipy.linalg
import scipy.optimize
from numpy.testing import assert_allclose

import tinygrad_mlp as tg
import tinygrad_mlp.numpy as np
from tests.graphs import finite_differences

X = numpy.array([0.3, -1.2, 2.0])

#: Each is the body of a function of ``x``, whose last line is its result.
BODIES = [
    "np.array([[x[0], 0.1], [1, x[1] * x[2]]])",
    "np.array([x, x * x], dtype=float, ndmin=3) + np.asarray(x) + np.ascontiguousarray(a=x)",
    "y = np.array(x); y[0] = 0; z = np.asarray(x); z[1] = 5; x * y",
    "np.r_[x, 0.1, x[0], 1:3] + np.r_[[x[1], 2], x, 0:1:2j]",
    "np.c_[x, X, x * x] + np.r_['0,2', x, x, X]",
    "np.sum([x[0], x[1]]) + np.mean([x, X], axis=0) + np.linalg.norm((x[0], 0.1))",
    "np.dot([x[0], 0.1, 2], x) + np.concatenate([[x[0]], [0.1, x[1]]]) + np.diag([x[2], 1, 1])",
    "np.vstack([[x[0], 1], [2, x[1]]]) + np.block([[x[0], 1], [2, x[1]]]) + np.squeeze([[x[2]]])",
    "h = np.zeros((2, 3)); h[0] = x; h[1][2] = x[0] ** 2; h[:, 0] += x[1:]; h",
    "h = np.ones(3); row = h[1:]; h *= x; h[1] = x[2]; row",
    "h = np.empty(4); h.reshape(2, 2).T[:] = x[:2]; h.std() * x",
    "h = np.eye(3); h[0, 1] = x[0]; np.fill_diagonal(h, x); np.linalg.inv(h)",
    "h = np.zeros_like(X); np.add.at(h, [0, 0, 1], x); np.add(h, x, out=h); h",
    "np.full(3, x[0]) + np.full((2, 3), fill_value=x) + np.full_like(X, x[1]) + np.full(3, 0.1)",
    "h = np.zeros(3); h[0] = 0.1; y = h * x; h[0] = x[1]; y + h",
]


def function_of(body, library):
    *steps, result = body.split("; ")
    namespace = {"np": library, "X": X}
    exec(f"def f(x):\n    {'; '.join([*steps, f'return {result}'])}", namespace)
    return lambda x: library.sin(namespace["f"](x * 1)).sum()


@pytest.mark.parametrize("body", BODIES)
def test_hand_written_code_keeps_its_gradient(body):
    plain, function = function_of(body, numpy), function_of(body, np)
    (gradient,) = finite_differences(plain, [X])
    assert type(function(X)) is numpy.float64 and function(X) == plain(X)
    assert_allclose(tg.value_and_grad(function)(X)[0], plain(X), rtol=1e-14)
    assert_allclose(tg.grad(function)(X), gradient, atol=1e-6)
    assert_allclose(tg.vmap(function)(numpy.stack([X, -X])), [plain(X), plain(-X)])
    x = tg.tensor(X, requires_grad=True)
    function(x).backward()
    assert_allclose(x.grad, gradient, atol=1e-6)


def test_it_compiles():
    def function(x):
        h = np.zeros((2, 2))
        h[0] = np.array([x[0] * x[1], 0.1])
        h[1] = np.r_[x[2], np.sum([x[0], x[1]])]
        return h.std()

    compiled = tg.compile(tg.grad(function), strict="pure")
    for i in range(3):
        assert_allclose(compiled(X + i), tg.grad(function)(X + i))


@pytest.mark.filterwarnings("ignore::tinygrad_mlp.CompileWarning")
def test_compiled_code_sees_changes_to_a_buffer_and_new_draws():
    shift = np.zeros(3)
    shifted, added = tg.compile(lambda x: x + shift), tg.compile(lambda x, y: x + y)
    noisy = tg.compile(lambda x: x + np.random.rand())
    for i in range(4):
        shift[:] = i
        assert shifted(tg.zeros(3)).tolist() == added(tg.zeros(3), shift).tolist() == [i] * 3
    assert len({noisy(tg.zeros(())).item() for _ in range(4)}) == 4


def test_within_a_transform_any_new_array_of_floats_is_a_buffer():
    def function(x):
        h, g = np.array([1.0, 2.0, 3.0]), np.ones(3) * 2
        h[0], g[1] = x[0], x[1]
        return h.dot(x) + g.sum()

    assert_allclose(tg.grad(function)(X), [0.6, 3, 3])


def test_the_rest_is_numpy():
    import tinygrad_mlp.numpy.random as npr
    from tinygrad_mlp.numpy.linalg import LinAlgError

    assert npr is numpy.random and LinAlgError is numpy.linalg.LinAlgError
    assert np.sin is numpy.sin and np.fft is numpy.fft and np.__version__ == numpy.__version__
    assert all(hasattr(np, name) for name in ("pi", "float32", "ndarray", "newaxis", "savez"))
    made = [np.array([1.0]), np.zeros(2, int), np.zeros(2, complex), np.r_[1:3], np.zeros(2) + 1]
    assert {type(x) for x in made} == {numpy.ndarray} and np.asarray(X) is X
    functions = [np.mean, np.zeros, np.array, np.linalg.norm]
    assert pickle.loads(pickle.dumps(functions)) == functions
    with pytest.raises(AttributeError, match="zeroes"):
        _ = np.zeroes


def test_a_buffer_with_no_gradient_in_it_goes_wherever_an_array_does():
    h = np.zeros(3)
    h += X
    h[1:].sort()
    assert isinstance(h, np.ndarray) and repr(h) == repr(X) and h.tobytes() == X.tobytes()
    for twin in (pickle.loads(pickle.dumps(h)), copy.deepcopy(h), np.fft.ifft(np.fft.fft(h))):
        assert type(twin) is numpy.ndarray
        assert_allclose(twin, X)
    assert_allclose(pd.DataFrame({"h": h})["h"] + pd.Series(h) + h, 3 * X)
    assert_allclose(pd.DataFrame(np.eye(2)), scipy.linalg.inv(np.eye(2)))
    assert_allclose(scipy.optimize.minimize(lambda x: ((x - X) ** 2).sum(), np.zeros(3)).x, X, 1e-5)
    assert type(tg.grad(np.sum)(h)) is numpy.ndarray and (h * 1j).dtype == complex


def test_a_buffer_with_a_gradient_in_it_never_drops_that():
    h = np.zeros(3)
    h[0] = tg.tensor(1.0, requires_grad=True)
    for drop in (numpy.asarray, X.dot, pickle.dumps, lambda h: h.tobytes()):
        with pytest.raises(RuntimeError, match="drop its gradient"):
            drop(h)


@pytest.mark.filterwarnings("ignore:you are shuffling")
def test_shuffling_a_buffer_keeps_its_rows():
    def shuffled(x):
        rows = np.zeros((5, 2))
        rows += x
        np.random.default_rng(0).shuffle(rows)
        return rows

    x = np.arange(10.0).reshape(5, 2)
    wanted = np.random.default_rng(0).permutation(x)
    assert shuffled(x).tolist() == wanted.tolist()
    assert tg.grad(lambda x: (shuffled(x) * wanted).sum())(x).tolist() == x.tolist()


@pytest.mark.parametrize("write", [lambda h, x: h.__setitem__(0, x), lambda h, x: h.__iadd__(x)])
def test_no_gradient_is_written_behind_a_plain_view(write):
    def function(x):
        buffer = np.zeros(2)
        plain = np.asarray(buffer)
        write(buffer, x)
        return plain[0] * x

    with pytest.raises(TypeError, match="gradient would be lost"):
        tg.grad(function)(1.0)
