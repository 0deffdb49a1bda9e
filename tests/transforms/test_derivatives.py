"""grad, vjp, jvp, jacobian, hessian and hvp: their values, and how they nest."""

import math
import tracemalloc
from collections import namedtuple

import numpy as np
import pytest
from hypothesis import given, settings
from numpy.testing import assert_allclose

import tinygrad_mlp as tg
from tests.graphs import finite_differences, programs
from tinygrad_mlp.support.tree import leaves
from tinygrad_mlp.transforms import jacobians

X = np.array([1.0, 2.0])


@settings(max_examples=30)
@given(programs(max_lines=6, writes=True))
def test_all_transforms_agree_with_finite_differences(program):
    xs = tuple(program.inputs)
    vs, everything = tuple(np.cos(9 * x) for x in xs), range(len(xs))

    def along(function):
        ahead, behind = (
            function(*[x + h * v for x, v in zip(xs, vs, strict=True)]) for h in (1e-6, -1e-6)
        )
        return [(np.array(a) - np.array(b)) / 2e-6 for a, b in zip(ahead, behind, strict=True)]

    def times_vs(rows):
        return [
            sum(np.tensordot(m, v, v.ndim) for m, v in zip(row, vs, strict=True)) for row in rows
        ]

    gradient = tg.grad(program, everything)
    checks = [
        (gradient(*xs), finite_differences(program, xs)),
        (tg.jvp(program.values, xs, vs)[1], along(program.values)),
        (times_vs(tg.jacobian(program.values, everything)(*xs)), along(program.values)),
        (times_vs(tg.hessian(program, everything)(*xs)), along(gradient)),
        (leaves(tg.hvp(program, xs, vs)), along(gradient)),
        (tg.jvp(gradient, xs, vs)[1], along(gradient)),
    ]
    for found, expected in checks:
        for ours, theirs in zip(found, expected, strict=True):
            assert_allclose(np.array(ours), theirs, rtol=1e-5, atol=1e-5)


def test_containers_argnums_keywords_and_aux():
    Pair = namedtuple("Pair", "a b")

    def loss(label, params, shift, *, scale):
        y = (params["w"] * params["rest"].a[0] + shift).sum() * scale
        return y, {"label": label, "y": y}

    params = {"w": X, "rest": Pair([3.0], None), "unused": tg.ones(3)}
    (value, aux), (by_shift, found) = tg.value_and_grad(loss, (-1, 1), True)(
        "l", params, 1.0, scale=2
    )
    assert (value.item(), aux["label"], by_shift.item()) == (22, "l", 4)
    assert (found["w"].tolist(), found["rest"].a[0].item(), found["rest"].b) == ([6, 6], 6, None)
    assert found["unused"].tolist() == [0, 0, 0] and found["unused"].dtype == np.float32
    assert not value.requires_grad and not aux["y"].requires_grad
    assert tg.grad(loss, 2, has_aux=True)("l", params, 1.0, scale=2)[1]["label"] == "l"


def test_vjp_and_jvp_over_containers():
    def function(x, y):
        return {"product": x * y, "best": x.argmax(), "nothing": None, "fixed": 1.0}, "aux"

    _, pullback, aux = tg.vjp(function, X, 3.0, has_aux=True)
    for _ in range(2):
        found = pullback({"fixed": 1, "nothing": None, "best": 0, "product": [1, 10]})
        assert [g.tolist() for g in found] == [[3, 30], 21] and aux == "aux"
    _, tangent, aux = tg.jvp(function, [X, 3.0], [[1, 0], 1], has_aux=True)
    assert [y if y is None else y.tolist() for y in tangent.values()] == [[4, 2], 0, None, 0]


def test_the_shapes_of_jacobians():
    found, aux = tg.jacobian(lambda p: ([p["a"] * p["b"], None], 7), has_aux=True)(
        {"a": X, "b": 2.0}
    )
    assert (found[0]["a"].tolist(), found[0]["b"].tolist(), aux) == ([[2, 0], [0, 2]], [1, 2], 7)
    assert tg.jacobian(lambda x: x[:0, None] * x)(X).shape == (0, 2, 2)
    assert tg.jacobian(lambda x: np.ones(3))(X).tolist() == [[0, 0]] * 3
    assert tg.hessian(lambda x: x.sum())(X).tolist() == [[0, 0]] * 2
    assert tg.hvp(lambda p: (p["x"] ** 3).sum(), {"x": X}, {"x": X})["x"].tolist() == [6, 24]


def long_output(p):
    t = np.linspace(1, 2, 200).reshape(50, 4)
    return {"curve": p["a"][0, 1] * np.sqrt(t * p["b"] ** 2), "none": None, "fixed": 1.0, **p}


def test_a_long_output_takes_forward_mode_and_gives_the_same(monkeypatch):
    p = {"a": X.astype(np.float32).reshape(1, 2), "b": 3.0, "c": None}
    forward = tg.jacobian(long_output)(p)
    monkeypatch.setattr(jacobians, "_FEW", 10**6)
    for ours, rows in zip(leaves(forward), leaves(tg.jacobian(long_output)(p)), strict=True):
        assert (ours is rows is None) or assert_allclose(ours, rows, 1e-6, strict=True) is None


def test_the_memory_of_a_tall_jacobian_is_near_its_size():
    t = np.linspace(0, 1, 4000)
    tracemalloc.start()
    try:
        found = tg.jacobian(lambda p: sum(p[i] * t**i for i in range(5)))(np.ones(5))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_allclose(found, np.vander(t, 5, increasing=True))
    assert peak < 40 * found.nbytes


def test_a_tall_jacobian_with_no_forward_mode():
    square = tg.primitive(np.square).defvjp(lambda g, out, x: 2 * np.asarray(g) * np.asarray(x))
    assert tg.jacobian(lambda x: square(x * np.ones(100)))(3.0).tolist() == [6] * 100

    def clipped(x):
        y = x * np.ones(100)
        y.register_hook(lambda g: g.clamp(max=0.5))
        return y

    assert tg.jacobian(clipped)(3.0).tolist() == [0.5] * 100


def test_a_tall_jacobian_can_be_differentiated():
    t = np.linspace(0, 1, 100)
    assert_allclose(tg.grad(lambda x: tg.jacobian(lambda x: x**3 * t)(x).sum())(2.0), 12 * t.sum())


def test_an_inner_derivative_is_not_confused_with_an_outer_one():
    def forward(function):
        return lambda x: tg.jvp(function, (x,), (1.0,))[1]

    for outer in (tg.grad, forward, tg.jacobian):
        for inner in (tg.grad, forward, tg.jacobian):
            assert outer(lambda x, d=inner: x * d(lambda y: x + y)(x))(1.0).item() == 1
            assert outer(lambda x, d=inner: x * d(lambda y: x * y)(2.0))(3.0).item() == 6
            assert outer(inner(outer(lambda x: x**4)))(2.0).item() == 48
    assert [g.item() for g in tg.grad(lambda a, b: a * b * b, (0, 1))(*[tg.tensor(2.0)] * 2)] == [
        4,
        8,
    ]


TRANSFORMS = {
    "grad": lambda f, x: tg.grad(f)(x),
    "vjp": lambda f, x: tg.vjp(f, x)[1](1.0)[0],
    "jvp": lambda f, x: tg.jvp(f, (x,), (1.0,))[1],
    "jacobian": lambda f, x: tg.jacobian(lambda x: f(x)[None])(x)[0],
    "hessian": lambda f, x: tg.hessian(lambda x: x * f(x))(x) / 4,
    "hvp": lambda f, x: tg.hvp(lambda x: x * f(x), x, 1.0) / 4,
    "vmap": lambda f, x: tg.vmap(tg.grad(f))(x[None])[0],
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("flags", [(a, b, c) for a in (0, 1) for b in (0, 1) for c in (0, 1)])
def test_results_are_differentiable_exactly_when_something_outside_is(name, flags):
    x, w = tg.tensor(2.0, requires_grad=flags[0]), tg.tensor(5.0, requires_grad=flags[1])
    with tg.set_grad_enabled(flags[2]):
        slope = TRANSFORMS[name](lambda x: w * x**3, x)
    assert slope.item() == 60 and x.grad is None and w.grad is None
    assert slope.requires_grad == bool(flags[2] and any(flags[:2]))
    if slope.requires_grad:
        slope.backward()
        assert x.grad.item() == 60 if flags[0] else x.grad is None
        assert w.grad.item() == 12 if flags[1] else w.grad is None


@pytest.mark.parametrize("name", TRANSFORMS)
def test_the_users_graph_is_not_released(name):
    w = tg.tensor(0.0, requires_grad=True)
    y = w.exp()
    y.backward()
    TRANSFORMS[name](lambda x: x * x * y, y)
    y.backward()
    assert w.grad.item() == 2


def test_a_pullback_is_differentiable_in_its_cotangent_alone():
    x = X.copy()
    y, pullback = tg.vjp(lambda x: x * x, x)
    x[:] = y[:] = 0
    found = tg.grad(lambda u: pullback(u)[0].sum())(X)
    assert found.tolist() == [2, 4] and type(found) is np.ndarray


def test_the_function_may_write_to_its_argument():
    x = tg.tensor(X)
    assert tg.grad(lambda x: x.mul_(x).sum())(x).tolist() == [2, 4] and x.tolist() == [1, 2]


def through_a_buffer(x):
    buffer = np.zeros(1)
    buffer[0] = x
    return x * buffer[0]


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize(
    "function", [through_a_buffer, lambda x: math.exp(2 * x) * x, lambda x: float(x) * x]
)
def test_a_variable_never_becomes_a_float(name, function):
    with pytest.raises(TypeError, match=r"gradient would be lost.*np\.exp"):
        TRANSFORMS[name](function, tg.tensor(2.0))


def test_other_values_may_become_floats():
    w, log = tg.tensor(3.0, requires_grad=True), []

    def function(x):
        log.extend([x.item(), float(x.detach()), float(w * 2)])
        return x * x

    assert tg.grad(function)(2.0).item() == 4 and log == [2, 2, 6]
    with pytest.raises(TypeError, match="gradient would be lost"):
        tg.grad(lambda x: tg.grad(lambda y: y * math.exp(x))(1.0))(1.0)


def test_a_number_to_a_power_keeps_float64_at_second_order():
    assert_allclose(tg.grad(tg.grad(lambda x: 3**x))(1.0), 3 * math.log(3) ** 2, rtol=1e-15)
    assert tg.grad(tg.grad(lambda x: 3**x))(np.float32(1)).dtype == np.float32


def test_forward_mode_at_the_edges():
    def tangent(function, x, v):
        return tg.jvp(function, (np.array(x),), (np.array(v),))[1].tolist()

    assert tangent(tg.sqrt, [0.0, 0.0], [1, 0]) == [np.inf, 0]
    assert tangent(lambda x: tg.where(x > 0, x.sqrt(), x), [-1.0, 0, 4], [1, 1, 1]) == [1, 1, 0.25]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tg.grad(tg.sin)(X), r"scalar, not float64 of shape \(2,\)"),
        (lambda: tg.grad(lambda x: (x, x))(1.0), "has_aux"),
        (lambda: tg.grad(tg.sin, has_aux=True)(1.0), "pair"),
        (lambda: tg.grad(tg.sin)({"n": 1}), r"\['n'\].*int64"),
        (lambda: tg.grad(tg.sin)(input=1.0), "0 positional"),
        (lambda: tg.grad(tg.sin, (0, -1))(1.0), "twice"),
        (lambda: tg.jvp(tg.sin, X, X), "tuples"),
        (lambda: tg.jvp(tg.sin, (X,), (X, X)), "sequence of 2"),
        (lambda: tg.jvp(tg.sin, (X,), (1.0,)), r"shape \(\) where \(2,\)"),
        (lambda: tg.vjp(lambda x: {"y": x}, X)[1]({"z": X}), "dict of 'z'"),
        (lambda: tg.jacobian(tg.argmax)(X), "int64"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_result_of_one_element_counts_as_a_scalar():
    assert tg.grad(lambda x: x[None, :1] ** 2)(np.array([3.0, 1.0])).tolist() == [6, 0]


def test_forward_mode_refuses_a_backward_pass_that_is_not_linear():
    def tangent(hook):
        def function(x):
            x.register_hook(hook)
            return 5 * x

        return tg.jvp(function, (tg.ones(2),), (tg.tensor([1.0, 2.0]),))[1].tolist()

    assert tangent(tg.neg) == [-5, -10]
    with pytest.raises(ValueError, match="linear in the gradient"):
        tangent(lambda g: g.clamp(-1, 1))
