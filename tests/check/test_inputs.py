"""What gradcheck accepts, and that it leaves everything as it was."""

import random

import numpy as np
import pandas as pd
import pytest

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
import tinygrad_mlp.numpy as tg_numpy
from tests.check.cases import leaf, verdict
from tinygrad_mlp import nn, optim

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(6, 3)), RNG.normal(size=(3, 2))


def names(report):
    return [row.name for row in report.rows]


def test_nested_inputs_and_several_outputs():
    def fn(layer, x, label):
        y = x @ layer["w"] + layer["b"][0]
        return {"y": y, "rest": [y.sum(), y.argmax(), label]}

    report = tg.gradcheck(fn, ({"w": leaf(W), "b": [leaf([1.0, 2.0])]}, X, "text"))
    assert (names(report), report.method) == (["layer['w']", "layer['b'][0]"], "full Jacobian")
    assert len(report.output) == 2


@pytest.mark.parametrize(
    "x", [X, X.tolist(), pd.DataFrame(X), np.asfortranarray(X), tg.tensor(X, dtype="float16")]
)
def test_without_requires_grad_every_float_input_is_checked(x):
    report = tg.gradcheck(lambda x, k, rows: k * x[rows].sin(), (x, 2.0, [0, 1]))
    assert [row[:2] for row in report.rows] == [("x", (6, 3)), ("k", ())]


def test_aliased_closed_over_and_non_leaf_inputs():
    x = leaf(X)
    assert names(tg.gradcheck(lambda a, b: a * b, (x, x))) == ["a"]
    assert tg.gradcheck(lambda _: x.sin(), x).rows[0].largest > 0.9
    assert tg.gradcheck(tg.exp, (x * 2)[1:, ::2]).verdict == "ok"
    with tg.no_grad():
        assert tg.gradcheck(tg.exp, x).verdict == "ok"


def test_float32_models_buffers_and_casts_do_not_cost_precision():
    model = nn.MLP([3, 8, 2], activation="tanh")

    def fn(x):
        buffer = tg.zeros(6, 2)
        buffer[:3] = model(x.float())[3:]
        return buffer

    assert tg.gradcheck(fn, leaf(X)).detectable < 1e-6
    assert tg.gradcheck(tg.compile(lambda x: model(x).sum()), leaf(X)).detectable < 1e-6
    assert tg.gradcheck(tg.vmap(model), leaf(X)).detectable < 1e-6


def test_modules_as_function_input_or_method():
    model, labels = nn.MLP([3, 4, 2]), [0, 1] * 3
    model[0].bias.requires_grad_(False)
    expected = [name for name, p in model.named_parameters() if p.requires_grad]
    assert names(tg.gradcheck(model, X)) == names(tg.gradcheck(model.forward, X)) == expected
    assert names(tg.gradcheck(lambda m: F.cross_entropy(m(X), labels), model)) == expected
    both = tg.gradcheck(lambda a, b: b(a(X)), (nn.Linear(3, 2), nn.Linear(2, 1)))
    assert names(both) == ["a.weight", "a.bias", "b.weight", "b.bias"]


class Stateful(nn.Module):
    def __init__(self, fail_at=None, error=RuntimeError):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
        self.calls, self.log, self.fail_at, self.error = 0, [], fail_at, error

    def forward(self, x):
        self.calls += 1
        y = self.layers(x).tanh() * self.calls
        self.log.append((random.random(), np.random.rand()))  # noqa: NPY002
        if len(self.log) == self.fail_at:
            raise self.error("half way")
        return y


@pytest.mark.parametrize(
    ("fail_at", "error"), [(None, None), (1, RuntimeError), (9, KeyboardInterrupt), (9, ValueError)]
)
def test_everything_is_as_it_was(fail_at, error):
    model, x = Stateful(), leaf(X.astype(np.float32))
    optimizer = optim.Adam(model.parameters())
    model(x).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    loss = model(x).sum()
    loss.backward()
    memory = x.detach().numpy()
    model.fail_at, model.error, model.log = fail_at, error, []

    def state():
        tensors = [x, *model.state_dict().values(), *(p.grad for p in (x, *model.parameters()))]
        tensors.append(tg.default_generator.get_state())
        generators = random.getstate(), np.random.get_state()[2]  # noqa: NPY002
        return [(t.dtype, t.tolist()) for t in tensors], generators, model.calls

    before = state()
    if error is None:
        assert tg.gradcheck(model, x).verdict == "ok"
    else:
        with pytest.raises(error, match="half way"):
            tg.gradcheck(model, x)
    assert state() == before
    assert np.shares_memory(memory, x.detach().numpy())
    assert not loss.grad_fn.released
    weight = model.layers[0].weight.tolist()
    optimizer.step()
    assert model.layers[0].weight.tolist() != weight


def test_writes_and_backward_passes_inside_the_function_are_undone():
    array, other = np.ones(3), leaf([1.0])
    shared = tg.from_numpy(array)

    def fn(x):
        shared[1:].mul_(2)
        (other * 3).sum().backward()
        return x * shared

    assert tg.gradcheck(fn, leaf(X)).rows[0].largest == pytest.approx(2)
    assert (array.tolist(), shared.tolist(), other.grad) == ([1, 1, 1], [1, 1, 1], None)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: tg.gradcheck(leaf(X).sum(), X), TypeError, "rather than its result"),
        (lambda: tg.gradcheck(tg.sin, np.arange(3)), ValueError, "nothing to check"),
        (lambda: tg.gradcheck(tg.argmax, X), TypeError, "floating-point"),
        (lambda: tg.gradcheck(tg.sin, X, order=0), ValueError, "order"),
        (lambda: tg.gradcheck(np.sin, X, grad=np.cos, order=2), ValueError, "first derivative"),
        (lambda: tg.gradcheck(np.sin, X, grad=lambda x: None), TypeError, "one gradient for each"),
        (lambda: tg.gradcheck(lambda x: (x, x), X, grad=np.cos), TypeError, "one number or array"),
    ],
)
def test_bad_calls(call, error, text):
    with pytest.raises(error, match=text):
        call()


def loss(params, x):
    x -= 1  # hand-written code often works in place
    return np.tanh(x @ params["w"] + params["b"]).sum()


def gradients(params, x):
    g = 1 - np.tanh((x - 1) @ params["w"] + params["b"]) ** 2
    return {"b": g.sum(0), "w": (x - 1).T @ g}, g @ params["w"].T


PARAMS = {"w": W, "b": np.array([0.1, 0.2])}


def test_hand_written_gradients():
    x = X.copy()
    assert names(tg.gradcheck(loss, (PARAMS, x), grad=gradients))[-1] == "x"
    first_only = tg.gradcheck(loss, (PARAMS, x), grad=lambda *a: gradients(*a)[0])
    assert names(first_only) == ["params['w']", "params['b']"]
    assert np.array_equal(x, X)
    assert tg.gradcheck(lambda a, b: a * b**2, (2.0, 3.0), grad=lambda a, b: (b**2, 2 * a * b))
    assert tg.gradcheck(lambda ws: ws[0] @ ws[1], [[X[0], X[1]]], grad=lambda ws: ws[::-1])
    assert tg.gradcheck(lambda x: x[0] * x[1], [[2.0, 3.0]], grad=lambda x: [x[1], x[0]])
    assert tg.gradcheck(np.sin, X, grad=np.cos)
    assert tg.gradcheck(lambda x: x @ W, X[0], grad=lambda x: W.T)
    assert not verdict(lambda x: x @ W, X[0], grad=lambda x: W.T[::-1])


@pytest.mark.parametrize(
    ("key", "spoil", "mistake"),
    [
        ("w", lambda g: -g, "flipped sign"),
        ("w", lambda g: g / 6, "constant factor"),
        ("w", lambda g: g.T, "transposed"),
        ("w", lambda g: g.T.reshape(3, 2), "transposed"),
        ("b", lambda g: np.tile(g, (6, 1)), "missing sum over a broadcast axis"),
    ],
)
def test_hand_written_mistakes(key, spoil, mistake):
    def backward(params, x):
        return {key: spoil(gradients(params, x)[0][key])}

    culprit = verdict(loss, PARAMS, X, grad=backward).culprit
    assert culprit.argument == f"params[{key!r}]"
    assert culprit.mistake == mistake


@pytest.mark.parametrize("fast_mode", [False, True])
def test_pytorchs_step_and_tolerances_decide_the_verdict(fast_mode):
    def passes(function, **options):
        return bool(tg.autograd.gradcheck(function, leaf(X), False, fast_mode=fast_mode, **options))

    def nearly(x):  # its gradient is 0.01 too small
        return x + 0.01 * x.detach()

    assert not passes(nearly) and not passes(nearly, atol=1e-4)
    assert passes(nearly, atol=0.02) and passes(nearly, rtol=0.02)
    assert passes(tg.exp, eps=1e-5) and not passes(tg.exp, eps=2.0)
    with pytest.raises(tg.GradcheckError, match="detach"):
        tg.autograd.gradcheck(nearly, leaf(X), atol=1e-4)
    with pytest.raises(ValueError, match="positive"):
        passes(tg.exp, eps=0)


def test_gradgradcheck_uses_the_upstream_gradient_that_it_is_given():
    def passes(upstream):
        x = leaf(X[0])
        scaled = tg.full_like(x, upstream)
        return tg.autograd.gradgradcheck(tg.exp, x, scaled, eps=0.5, rtol=0, raise_exception=False)

    assert passes(1e-9) and not passes(1.0)


def test_pytorchs_arguments_are_accepted():
    assert tg.autograd.gradcheck(tg.sin, (leaf(X),), eps=1e-6, atol=1e-4, fast_mode=True)
    assert tg.autograd.gradgradcheck(tg.sin, (leaf(X[0]),), rtol=1e-3).order == 2
    assert not tg.autograd.gradcheck(lambda x: x * x.detach(), leaf(X), raise_exception=False)
    with pytest.raises(TypeError, match="epsilon"):
        tg.autograd.gradcheck(tg.sin, leaf(X), epsilon=1e-6)


def test_a_function_that_fills_a_numpy_buffer():
    def fn(x):
        buffer = tg_numpy.zeros(3)
        buffer[0] = x[0] ** 2
        return buffer.sum()

    assert tg.gradcheck(fn, X[0]).rows[0].largest == pytest.approx(2 * abs(X[0, 0]))
