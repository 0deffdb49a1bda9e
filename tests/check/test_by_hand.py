"""Hand-written gradients, in the forms that people write them in, get the right verdict."""

from functools import partial

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse

import tinygrad_mlp as tg
from tests.check import programs
from tests.check.bugs import check
from tests.check.cases import leaf, op, verdict
from tinygrad_mlp import nn
from tinygrad_mlp.support import progress

RNG = np.random.default_rng(0)
X, W, B = RNG.normal(size=(6, 3)), RNG.normal(size=(3, 2)), RNG.normal(size=2)
Y = RNG.normal(size=(6, 2))


def names(report):
    return [row.name for row in report.rows]


def headline(report):
    return str(report).splitlines()[0]


@pytest.mark.parametrize("program", programs.PROGRAMS)
def test_right_programs(program):
    report = check(program)
    assert (report.verdict, report.unchecked) == ("ok", [])
    assert "Checked: the hand-written gradient" in headline(report)


def affine(x, w, b):
    return x @ w + b, (x, w)


@pytest.mark.parametrize(
    "backward",
    [
        lambda dout, cache, k: (dout @ cache[1].T, k * cache[0].T @ dout, dout.sum(0)),
        lambda cache, dout, k: (dout @ cache[1].T, k * cache[0].T @ dout, dout.sum(0)),
        lambda g, x, w, k: [g @ w.T, k * x.T @ g, g.sum(0, keepdims=True)],
        lambda g, x, w, b, k: {"dx": g @ w.T, "dW": k * x.T @ g, "db": g.sum(0), "dz": g},
        lambda g, c, k: (g @ c[1].T, {"grad_w": k * c[0].T @ g, "b_grad": g.sum(0)[:, None]}),
    ],
)
def test_the_forms_of_a_backward_pass(backward):
    assert names(tg.gradcheck(affine, (X, W, B), backward=partial(backward, k=1))) == [
        "x",
        "w",
        "b",
    ]
    wrong = verdict(affine, X, W, B, backward=partial(backward, k=2))
    assert [row.verdict for row in wrong.rows] == ["ok", "wrong", "ok"]


def test_several_outputs_and_none_cached():
    def step(h, c):
        return h * c, np.sin(c), (h, c)

    def step_backward(dh, dc, cache):
        return dh * cache[1], dh * cache[0] + dc * np.cos(cache[1])

    assert tg.gradcheck(step, (X, X + 1), backward=step_backward)
    assert tg.gradcheck(np.sin, X, backward=lambda dout, x: dout * np.cos(x))
    assert tg.gradcheck(lambda x: (np.sum(x**2), x), X, backward=lambda cache: 2 * cache)
    ignored = verdict(np.sin, X, backward=lambda dout, x: np.cos(x))
    assert ignored.culprit.mistake == "upstream gradient ignored"


def squares(x, y, w, b):
    error = x @ w + b - y
    return np.sum(error**2), 2 * x.T @ error, 2 * error.sum(0)


def test_gradients_that_skip_the_data_and_what_went_unchecked():
    report = tg.gradcheck(squares, (X, Y, W, B), grad=True)
    assert names(report) == ["w", "b"]
    assert "Not checked: x, y." in headline(report)
    short = tg.gradcheck(affine, (X, W, B), backward=lambda g, c: (g @ c[1].T, c[0].T @ g))
    assert "Not checked: b." in headline(short)
    keyed = tg.gradcheck(
        lambda p: p["a"] * p["b"], {"a": 1.0, "b": 2.0}, grad=lambda p: {"a": p["b"]}
    )
    assert "Not checked: p['b']." in headline(keyed)
    assert tg.gradcheck(lambda x, w: x @ w, (X, leaf(W))).unchecked == ["x"]


def test_a_forgotten_grad_is_no_bare_ok():
    def pair(factor):
        return lambda x: (np.sum(x**2), factor * x)

    assert "hand-written" in verdict(pair(2), X).backward
    assert not verdict(pair(3), X)
    assert "grad=True" in headline(verdict(pair(3), X))
    assert "grad=True" in headline(verdict(pair(3), leaf(X)))
    assert verdict(lambda x: list(pair(3)(x)), X).verdict == "ok"


class Parameter:
    def __init__(self, value):
        self.value, self.grad = value.copy(), np.ones_like(value)


class Model:
    def __init__(self, factor=2):
        self.weight, self.params = Parameter(W), {"b": B.astype(np.float32)}
        self.factor, self.calls, self.running = factor, 0, np.zeros(2)

    def loss(self):
        self.calls += 1
        self.error = X @ self.weight.value + self.params["b"] - Y
        self.running += self.error.mean(0)
        return np.sum(self.error**2)

    def backward(self):
        self.weight.grad += self.factor * X.T @ self.error
        self.grads = {"b": 2 * self.error.sum(0)}
        self.weight.value -= 0.1 * self.weight.grad


@pytest.mark.parametrize(
    "run",
    [
        lambda m: verdict(m.loss, backward=m.backward),
        lambda m: verdict(m.loss, grad=m.backward),
        lambda m: verdict(Model.loss, m, grad=Model.backward),
        lambda m: verdict(
            lambda _: m.loss(), m.weight.value, grad=lambda _: m.factor * X.T @ m.error
        ),
    ],
)
def test_a_model_that_owns_its_weights_is_checked_and_left_as_it_was(run):
    model = Model()
    model.loss()
    arrays = [model.weight.value, model.weight.grad, model.params["b"], model.running, model.error]
    before = [x.tolist() for x in arrays]
    assert run(model).verdict == "ok"
    now = [model.weight.value, model.weight.grad, model.params["b"], model.running, model.error]
    assert [x.tolist() for x in now] == before
    assert all(x is y for x, y in zip(arrays, now, strict=True))
    assert (model.calls, hasattr(model, "grads")) == (1, False)
    wrong = Model(factor=3)
    assert run(wrong).culprit.mistake == "constant factor"
    assert wrong.weight.value.tolist() == W.tolist()


def test_weights_that_are_views_of_one_vector_and_a_constant_that_is_the_input():
    flat = RNG.normal(size=6)
    parts = flat[:3], flat[3:]
    assert tg.gradcheck(lambda _: parts[0] @ parts[1], flat, grad=lambda _: np.r_[parts[::-1]])
    assert tg.gradcheck(lambda w: w @ flat, flat, grad=lambda w: flat).rows[0].largest > 0


def test_hessians():
    f, g, x = scipy.optimize.rosen, scipy.optimize.rosen_der, RNG.normal(size=4)
    hess, hessp = scipy.optimize.rosen_hess, scipy.optimize.rosen_hess_prod
    assert tg.gradcheck(f, x, grad=g, hess=hess, hessp=hessp).order == 2
    assert tg.gradcheck(
        lambda x: (f(x), g(x)), x, grad=True, hess=lambda x: scipy.sparse.csr_array(hess(x))
    )
    assert tg.gradcheck(
        lambda x, k: k * np.sum(x**3), (x, 2.0), hess=lambda x, k: np.diag(6 * k * x)
    )
    for wrong in (
        {"hess": lambda x: np.triu(hess(x))},
        {"hessp": lambda x, p: hessp(x, p[::-1])},
        {"hess": lambda x: hess(x).sum(0)},
    ):
        report = verdict(f, x, grad=g, **wrong)
        assert (report.verdict, report.order) == ("wrong", 2)
    assert verdict(f, x, grad=lambda x: -g(x), hess=hess).order == 1


def test_a_sum_that_hides_the_outputs():
    wrong = verdict(
        programs.softmax, X, grad=lambda x: programs.softmax(x) * (1 - programs.softmax(x))
    )
    assert wrong.verdict == "wrong"
    assert "backward=" in wrong.culprit.explanation
    assert verdict(programs.softmax, X, grad=np.zeros_like).reason.startswith("nothing to compare")
    assert tg.gradcheck(np.cos, np.zeros(3), grad=lambda x: -np.sin(x))


def both_ways(forward, rule, *inputs):
    """The verdict by hand, which has to be that of the graph."""
    rules = [lambda g, out, *xs, i=i: rule(g, *xs)[i] for i in range(len(inputs))]
    on_graph = verdict(op(forward, *rules), *map(leaf, inputs))
    by_hand = verdict(forward, *inputs, backward=rule)
    assert by_hand.verdict == on_graph.verdict
    return by_hand.verdict


TIED = np.array([[3.0, 3.0, 1.0], [0.5, 2.0, 1.0]])


@pytest.mark.parametrize("x", [TIED, np.tile(TIED, (40, 1))])
@pytest.mark.parametrize(
    ("shares", "expected"),
    [
        (lambda top: top, "wrong"),
        (lambda top: top / top.sum(1, keepdims=True), "kink"),
        (lambda top: top & (top.cumsum(1) == 1), "kink"),
    ],
)
def test_ties_in_a_maximum(x, shares, expected):
    def rule(g, x):
        return (g[:, None] * shares(x == x.max(1, keepdims=True)),)

    assert both_ways(lambda x: x.max(1), rule, x) == expected


@pytest.mark.parametrize(("second", "expected"), [(np.less_equal, "wrong"), (np.less, "kink")])
def test_ties_between_two_operands(second, expected):
    def rule(g, a, b):
        return g * (a >= b), g * second(a, b)

    assert both_ways(lambda a, b: np.maximum(a, b), rule, TIED[0], np.full(3, 3.0)) == expected


@pytest.mark.parametrize(("at_zero", "expected"), [(0, "kink"), (1, "kink"), (2, "wrong")])
@pytest.mark.parametrize("relu", [lambda z: np.maximum(z, 0), lambda z: z * (z > 0)])
def test_relu_at_zero_weights(relu, at_zero, expected):
    def backward(w):
        z = X @ w
        return X.T @ (Y * np.where(z == 0, at_zero, z > 0))

    assert verdict(lambda w: np.sum(relu(X @ w) * Y), 0 * W, grad=backward).verdict == expected


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("slip", [1, 1.05])
def test_float32_that_returns_python_floats(seed, slip):
    rng = np.random.default_rng(seed)
    x, y = X.astype(np.float32), Y.astype(np.float32)

    def loss(w1, w2):
        w1, w2 = np.float32(w1), np.float32(w2)
        h = np.maximum(x @ w1, 0)
        error = h @ w2 - y
        dw1 = slip * x.T @ (error @ w2.T * (h > 0)) + 0.1 * w1
        return (
            float(np.sum(error**2)) / 2 + 0.05 * float(np.sum(w1**2)),
            dw1.tolist(),
            (h.T @ error).tolist(),
        )

    report = verdict(loss, rng.normal(size=(3, 8)), rng.normal(size=(8, 2)), grad=True)
    assert report.verdict == ("ok" if slip == 1 else "wrong")


@pytest.mark.parametrize(("factor", "expected"), [(2, "ok"), (1, "wrong")])
def test_at_a_minimum(factor, expected):
    best = np.linalg.lstsq(X, Y)[0]
    loss = lambda w: np.sum((X @ w - Y) ** 2)  # noqa: E731
    assert both_ways(loss, lambda g, w: (g * factor * X.T @ (X @ w - Y),), best) == expected


def test_a_bias_before_batch_norm():
    net = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))
    assert tg.gradcheck(lambda net: (100 * net(X) - Y).square().mean(), net).verdict == "ok"


def test_an_epsilon_is_close():
    labels = np.eye(3)[[0, 1, 2] * 2]

    def loss(z):
        return -np.sum(labels * np.log(programs.softmax(z) + 1e-8))

    assert both_ways(loss, lambda g, z: (g * (programs.softmax(z) - labels),), X) == "close"
    report = tg.gradcheck(loss, X, grad=lambda z: programs.softmax(z) - labels)
    assert report.digits in (6, 7)
    assert "the 1e-08 in loss" in report.reason
    assert not verdict(loss, X, grad=lambda z: 1.0001 * (programs.softmax(z) - labels))


def test_a_solver_that_stops_early_is_close():
    def solve(a):
        x = np.zeros_like(a)
        while abs(x - (new := np.cos(a * x) / 2 + a)).max() > 1e-8:
            x = new
        return x

    def implicit(a):
        x = solve(a)
        return (1 - x * np.sin(a * x) / 2) / (1 + a * np.sin(a * x) / 2)

    assert tg.gradcheck(solve, np.array([0.9, 1.2, 0.4]), grad=implicit).verdict == "close"


def test_no_row_is_ok_unless_it_was_measured():
    flip = op(np.sin, lambda g, out, x: -g * np.cos(x))
    model = nn.Sequential(*[nn.Linear(4, 4) for _ in range(14)])
    report = verdict(lambda model: model[3:](flip(model[:3](X[:, [0, 1, 2, 0]]))), model)
    assert {row.verdict for row in report.rows[:6]} == {"wrong", "unchecked"}
    assert {row.verdict for row in report.rows[6:]} == {"ok"}


def test_a_long_check_shows_progress(monkeypatch, capsys):
    tg.gradcheck(np.sin, X, grad=np.cos)
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    tg.gradcheck(np.sin, X, grad=np.cos)
    assert "measuring slopes" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"grad": True}, TypeError, r"must return \(loss, gradients\)"),
        ({"grad": np.cos, "backward": np.cos}, ValueError, "not as both"),
        ({"grad": X}, ValueError, "takes a function"),
        ({"backward": X}, ValueError, "takes a function"),
        ({"backward": lambda a, b, c, d: a}, TypeError, "Cannot tell how to call"),
        ({"backward": lambda g: g, "hess": np.cos}, ValueError, "go with grad="),
        ({"grad": np.cos, "hessp": "cs"}, ValueError, "take functions"),
        ({"grad": lambda x: {"dW": x}}, TypeError, "one gradient for each"),
    ],
)
def test_bad_calls(options, error, text):
    with pytest.raises(error, match=text):
        tg.gradcheck(lambda x: np.sin(x), X, **options)
