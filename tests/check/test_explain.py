"""explain finds what is amiss, and nothing in a healthy network."""

import numpy as np
import pytest

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tests.check.cases import leaf
from tinygrad_mlp import nn

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(64, 5)), RNG.integers(3, size=64)


def kinds(loss, model=None):
    return {finding.kind for finding in tg.explain(loss, model)}


@pytest.mark.parametrize("activation", ["relu", "tanh", "sigmoid"])
@pytest.mark.parametrize("rows", [1, 64])
def test_a_healthy_network(activation, rows):
    model = nn.MLP([5, 32, 32, 3], activation=activation)
    loss = F.cross_entropy(model(X[:rows]), Y[:rows])
    assert "Nothing" in tg.explain(loss)._repr_html_()
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize(
    ("fn", "kind", "op", "text"),
    [
        (lambda x: (x - 1).log().tanh(), "forward", "log", "made NaN"),
        (lambda x: (1e3 * x).exp() / (1e3 * x).exp(), "forward", "exp", "made an infinity"),
        (lambda x: (x * np.array([1, np.nan])).sin(), "forward", "mul", "in the data"),
        (lambda x: (x + np.array([0, -np.inf])).softmax(0).log(), "forward", "log", "infinity"),
        (lambda x: (x * x).sqrt().tanh(), "backward", "sqrt", "epsilon"),
        (lambda x: (x / 2).asin(), "backward", "asin", "infinity"),
    ],
)
def test_the_first_op_that_is_not_finite(fn, kind, op, text):
    (finding,) = tg.explain(fn(leaf([0.0, 2.0])).sum())
    assert (finding.kind, finding.op) == (f"not finite {kind}", op)
    assert text in str(finding)
    assert "lambda x:" in finding.site.text


def test_a_parameter_that_has_diverged():
    (finding,) = tg.explain(leaf([np.nan]).named("w") * 2)
    assert "w already holds NaN" in finding.message


def test_harmless_infinities_are_not_reported():
    x = leaf([-1.0, 2.0, 3.0])
    assert not kinds((x + np.array([0, -np.inf, 0])).softmax(0)[0])
    assert not kinds(tg.where(x > 0, x.sqrt(), x).sum())


def test_unreached_parameters():
    class Forgetful(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(5, 4), nn.Linear(4, 3)

        def forward(self, x):
            return self.second(self.first(x).detach())

    (finding,) = tg.explain(Forgetful()(X).mean())
    assert "first.weight, first.bias" in finding.message
    a, b = leaf([1.0]), leaf([2.0])
    assert "model['b']" in str(tg.explain(a * 2, {"a": a, "b": b}))
    assert kinds(a.detach()) == {"no graph"}
    with pytest.raises(TypeError, match="Tensor"):
        tg.explain(1.0)


@pytest.mark.parametrize(
    ("activation", "depth", "spoil", "kind"),
    [
        ("relu", 1, lambda model: model[0].bias.fill_(-9), "dead relu"),
        ("tanh", 1, lambda model: model[0].weight.mul_(30), "saturation"),
        ("sigmoid", 1, lambda model: model[0].weight.mul_(60), "saturation"),
        ("sigmoid", 9, lambda model: None, "vanishing"),
        ("relu", 4, lambda model: [p.mul_(20) for p in model.parameters()], "exploding"),
        ("tanh", 1, lambda model: [p.fill_(0.1) for p in model.parameters()], "symmetry"),
    ],
)
def test_sick_networks(activation, depth, spoil, kind):
    model = nn.MLP([5, *[16] * depth, 3], activation=activation)
    with tg.no_grad():
        spoil(model)
    first = tg.explain(F.cross_entropy(model(X), Y))[0]
    assert first.kind == kind
    assert first.fix and first.module


def test_equal_weights_with_different_gradients_are_not_symmetric():
    hidden, out = leaf(np.ones((5, 4))), leaf(np.zeros((4, 3)))
    assert "symmetry" not in kinds(F.cross_entropy(X[:, :4] @ out, Y))
    assert "symmetry" in kinds(F.cross_entropy((X @ hidden / 9).tanh() @ (out + 1), Y))


def test_zero_and_huge_gradients():
    x = leaf([0.3, 1.2])
    (finding,) = tg.explain((x * 3).round().exp().sum())
    assert (finding.kind, finding.op) == ("zero gradient", "round")
    assert kinds((x / 1e-9).sum()) == {"exploding"}
