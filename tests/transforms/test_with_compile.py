"""The transforms inside and outside tg.compile."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tests.transforms.test_function import InNumpy, ScaledExp, moments

W = np.array([[0.5, -1.0], [2.0, 0.25]])


def loss(x):
    return (x @ W).tanh().square().sum()


TRANSFORMS = {
    "grad": tg.grad,
    "jvp": lambda f: lambda x: tg.jvp(f, (x,), (x.cos(),))[1],
    "hessian": tg.hessian,
    "vmap of grad": lambda f: tg.vmap(tg.grad(f)),
    "grad of vmap": lambda f: tg.grad(lambda x: tg.vmap(f)(x).prod()),
    "dropout": lambda f: tg.vmap(lambda x: f(F.dropout(x, 0.5) + tg.rand(2))),
    "checkpoint": lambda f: tg.grad(tg.checkpoint(f)),
    "Function": lambda f: tg.grad(lambda x: f(ScaledExp.apply(moments(x) / 9, 0.5))),
    "vmap of Function": lambda f: tg.grad(lambda x: f(tg.vmap(moments)(x) / 9)),
}


def calls(function):
    tg.manual_seed(0)
    return [function(tg.tensor(np.sin(W + i))).numpy() for i in range(4)]


@pytest.mark.parametrize("name", TRANSFORMS)
def test_compile_outside_and_inside(name):
    transform = TRANSFORMS[name]
    expected = calls(transform(loss))
    assert_allclose(calls(tg.compile(transform(loss), strict="pure")), expected, atol=1e-6)
    assert_allclose(calls(transform(tg.compile(loss))), expected, atol=1e-6)


def test_an_array_that_a_mapped_function_closes_over_is_not_stale():
    shift = np.zeros(2)
    shifted = tg.compile(tg.vmap(lambda x: x + shift))
    for i in range(4):
        shift[:] = i
        assert_allclose(shifted(tg.tensor(W)).numpy(), W + i)


@pytest.mark.filterwarnings("ignore::tinygrad_mlp.CompileWarning")
@pytest.mark.parametrize(
    "function",
    [
        tg.grad(lambda x: InNumpy.apply(x).sum()),
        lambda x: tg.vmap(lambda row: row * (x * 2).sum().item())(x),
        lambda x: tg.vmap(lambda row: row * tg.tensor((x * 2).numpy().sum()))(x),
    ],
)
def test_python_reads_are_never_stale(function):
    assert_allclose(calls(tg.compile(function)), calls(function), atol=1e-12)
