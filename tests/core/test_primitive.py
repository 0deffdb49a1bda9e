"""A user's own op, in plain NumPy."""

import math

import numpy as np
import pytest

import tinygrad_mlp as tg


@tg.primitive
def power(x, scale, exponent=3):
    """A scaled power."""
    return scale * x**exponent


power.defvjp(
    lambda g, out, x, scale, exponent=3: g * scale * exponent * x ** (exponent - 1),
    lambda g, out, x, scale, exponent=3: g * out / scale,
)


@pytest.fixture
def x():
    return tg.tensor([1.0, 2.0], requires_grad=True)


def test_settings_broadcasting_and_second_derivatives(x):
    scale = tg.tensor(2.0, requires_grad=True)
    power(x, scale, exponent=2).sum().backward()
    assert (x.grad.tolist(), scale.grad.item()) == ([4, 8], 5)
    assert tg.hessian(lambda x: power(x, 1.0).sum())(x).tolist() == [[6, 0], [0, 12]]
    assert tg.jvp(lambda x: power(x, 1.0), (x,), ([1.0, 1.0],))[1].tolist() == [3, 12]


@pytest.mark.parametrize("scale", [2, 2.0, np.float64(2), [2.0, 2.0], np.full(2, 2, "f")])
def test_arguments_of_any_kind_keep_the_dtype(x, scale):
    y = power(x, scale)
    y.sum().backward()
    assert y.dtype == np.float32 and x.grad.tolist() == [6, 24]


def test_on_arrays_it_is_the_plain_function():
    assert type(power(np.ones(2), 2)) is np.ndarray and power.__doc__ == "A scaled power."


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_rule_may_give_a_number_or_nothing(create_graph):
    a, b, c = (tg.tensor(1.0, requires_grad=True) for _ in range(3))
    total = tg.primitive(lambda *xs: float(sum(xs))).defvjp(lambda *_: 2.0, None, lambda *_: None)
    total(a, b, c).backward(create_graph=create_graph)
    assert (a.grad.item(), b.grad, c.grad.item()) == (2, None, 0)


def test_it_cannot_change_the_graph_behind_its_back(x):
    buffer = np.zeros(2)
    y = tg.primitive(lambda x: np.add(x, 1, out=buffer))(x)
    buffer[:] = 0
    assert y.tolist() == [2, 3]
    with pytest.raises(ValueError, match="read-only"):
        tg.primitive(lambda x: np.add(x, 1, out=x))(x)
    with pytest.raises(ValueError, match="read-only"):
        tg.primitive(np.sin).defvjp(lambda g, out, x: g.__imul__(2))(x).sum().backward()


def test_a_rule_that_needs_arrays_gives_first_derivatives_only(x):
    sine = tg.primitive(np.sin).defvjp(lambda g, out, x: g * np.vectorize(math.cos)(x))
    slope = tg.grad(lambda x: sine(x).sum())(x)
    assert slope.tolist() == pytest.approx(np.cos([1, 2]))
    with pytest.raises(RuntimeError, match="rule of sin cannot be differentiated"):
        slope.sum().backward()


def test_an_integer_result_has_no_gradient(x):
    assert not tg.primitive(np.argsort)(x).requires_grad


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tg.primitive(np.sin)(x), r"sin has no derivative.*defvjp"),
        (lambda x: tg.primitive(np.add).defvjp(None)(x, x), "no rule for argument 1"),
        (lambda x: tg.primitive(np.sin).defvjp(lambda g, *_: g[:1].sum())(x), r"sin gave.*\(2,\)"),
        (lambda x: tg.primitive(np.modf)(x), "one array"),
        (lambda x: tg.primitive(lambda x: None)(x), "one array"),
        (lambda x: power(x, scale=x), "by position"),
        (lambda x: power(x, "two"), "keyword"),
        (lambda x: power(x, None), "keyword"),
        (lambda x: tg.primitive(np.sin).defvjp(3), "function or None"),
    ],
)
def test_errors(x, call, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        call(x).sum().backward()


def test_an_error_in_a_rule_names_the_line_of_the_call(x):
    y = tg.primitive(np.sin).defvjp(lambda *_: 1 / 0)(x)
    with pytest.raises(ZeroDivisionError, match=r"differentiating sin, from .*test_primitive.py"):
        y.sum().backward()
