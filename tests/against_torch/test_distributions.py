"""Every distribution, transform and divergence against PyTorch's, in values and gradients."""

import importlib

import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.distributions import cases
from tests.distributions.cases import ARRAYS, available, builder

torch = pytest.importorskip("torch")

DTYPES = pytest.mark.parametrize("dtype", ["float64", "float32"])


def outcome(m, expression, dtype, ask):
    """What ``ask`` gives of the expression's value, and two orders of derivatives of that."""
    inputs = cases.tensors(expression, m, dtype)
    result = available(lambda: ask(m, builder(expression, m)(*inputs)))
    found = [] if result is None else [result]
    for _ in range(2):
        last = [x for x in found[-max(len(found) - 1, 1) :] if x.requires_grad]
        if not (last and all(x.isfinite().all() for x in last)):
            break
        total = sum((x * m.linspace(1, 2, x.numel()).reshape(x.shape)).sum() for x in last)
        found += m.autograd.grad(total, inputs, create_graph=True, materialize_grads=True)
    return [x.detach().clone().numpy() for x in found]


def assert_agree(expression, dtype, ask):
    ours, theirs = (outcome(m, expression, dtype, ask) for m in (tg, torch))
    assert ours or not theirs
    for place, (found, wanted) in enumerate(zip(ours, theirs, strict=False)):
        tolerance = 2e-6 if dtype == "float64" else 1e-3  # PyTorch's trigamma has 8 digits
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        np.testing.assert_allclose(
            found, wanted, 0, tolerance * scale, err_msg=str(place), strict=True
        )


@DTYPES
@pytest.mark.parametrize("expression", cases.DISTRIBUTIONS)
def test_distributions(expression, dtype):
    ours, theirs = (
        builder(expression, m)(*cases.tensors(expression, m, dtype)) for m in (tg, torch)
    )
    for name in "batch_shape", "event_shape", "has_rsample", "has_enumerate_support":
        assert getattr(ours, name) == getattr(theirs, name), name
    for name in "event_dim", "is_discrete":
        assert getattr(ours.support, name) == getattr(theirs.support, name), name
    draws, wanted = ours.sample((4,)).numpy(), theirs.sample((4,)).numpy()
    assert (draws.shape, draws.dtype) == (wanted.shape, wanted.dtype)
    shares = np.random.default_rng(0).uniform(0.1, 0.9, draws.shape).astype(dtype)

    for name in "mean", "variance", "stddev", "mode", "probs", "logits", "precision_matrix":
        is_broken = name == "mode" and "Kumaraswamy" in expression  # PyTorch's is always NaN
        if hasattr(type(theirs), name) and not is_broken:
            assert_agree(expression, dtype, lambda m, p, name=name: getattr(p, name))
    assert_agree(expression, dtype, lambda m, p: p.log_prob(m.tensor(draws)))
    assert_agree(expression, dtype, lambda m, p: p.entropy())
    assert_agree(expression, dtype, lambda m, p: p.enumerate_support().detach())
    larger = (4, *ours.batch_shape)
    assert_agree(expression, dtype, lambda m, p: p.expand(larger).log_prob(m.tensor(draws[0])))
    if not ours.event_shape:
        assert_agree(expression, dtype, lambda m, p: p.icdf(m.tensor(shares)))
        stop = "Gamma" in expression or "Chi2" in expression  # PyTorch has no gradient for it
        ask = lambda m, p: p.cdf(m.tensor(draws))  # noqa: E731
        assert_agree(expression, dtype, (lambda m, p: ask(m, p).detach()) if stop else ask)


def test_the_gradient_of_a_gamma_draw_is_pytorchs():
    a = tg.tensor(np.geomspace(0.2, 300, 200), requires_grad=True)
    draws = tg.distributions.Gamma(a, 1.0).rsample()
    draws.sum().backward()
    pair = [torch.tensor(x.detach().numpy()) for x in (a, draws)]
    np.testing.assert_allclose(a.grad, torch._standard_gamma_grad(*pair), rtol=2e-3)  # its is a fit


@DTYPES
@pytest.mark.parametrize("expression", cases.DIVERGENCES)
def test_divergences(expression, dtype):
    assert_agree(expression, dtype, lambda m, pair: m.distributions.kl_divergence(*pair))


@pytest.mark.parametrize(
    "expression",
    [*cases.TRANSFORMS, "d.SoftmaxTransform()", "d.AbsTransform()", "d.LowerCholeskyTransform()"],
)
def test_transforms(expression):
    name = "f" if "Cholesky" in expression else "p"
    both = f"{expression}, {name}"
    assert_agree(both, "float64", lambda m, t: t[0](t[1]))
    assert_agree(
        both, "float64", lambda m, t: t[0].inv(t[0](t[1]) * (1 if "Stick" in both else 0.99))
    )
    assert_agree(both, "float64", lambda m, t: t[0].log_abs_det_jacobian(t[1], t[0](t[1])))
    ours, theirs = (builder(both, m)(*cases.tensors(both, m))[0] for m in (tg, torch))
    for ask in (
        lambda t: (t.bijective, t.domain.event_dim, t.codomain.event_dim),
        lambda t: t.inverse_shape(t.forward_shape(ARRAYS[name].shape)),
        lambda t: t.forward_shape(ARRAYS[name].shape),
    ):
        assert ask(ours) == ask(theirs)


def test_constraints():
    eye = np.eye(2)
    values = [eye, eye / 2, -eye, 2 * eye, np.tri(2), (1 + eye) / 3, eye * np.nan]
    for name, ours in vars(tg.distributions.constraints).items():
        if isinstance(ours, tg.distributions.constraints.Constraint) and name != "dependent":
            theirs = getattr(torch.distributions.constraints, name)
            assert (ours.event_dim, ours.is_discrete) == (theirs.event_dim, theirs.is_discrete)
            for x in values:
                assert ours.check(tg.tensor(x)).tolist() == theirs.check(torch.tensor(x)).tolist()


def test_each_class_is_at_pytorchs_path():
    for name in tg.distributions.__all__:
        home = getattr(getattr(torch.distributions, name), "__module__", "")
        module = importlib.import_module(home.replace("torch", "tinygrad_mlp"))
        assert getattr(module, name) is getattr(tg.distributions, name)
