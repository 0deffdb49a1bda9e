"""``autograd.functional`` and ``func`` give PyTorch's results, nested as PyTorch's are."""

import inspect

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import tinygrad_mlp as tg
from tinygrad_mlp.support.tree import labelled_leaves


def one(x):
    return (x**3).sum(0).sin()


def scalar(x):
    return (x**3).sum().sin()[None]


def pair(x, y):
    return (x * y).exp(), y.sum()


def joint(x, y):
    return (x * y**2).sin().sum()


def with_aux(x, y, scale=1):
    return scale * joint(x, y), {"y": y * 2}


CALLS = [
    "A.jacobian(one, x)",
    "A.jacobian(one, (x,), strict=True)",
    "A.jacobian(pair, (x, y))",
    "A.jacobian(pair, (x, y), vectorize=True, strategy='forward-mode')",
    "A.hessian(scalar, x, strict=True)",
    "A.hessian(joint, (x, y), vectorize=True)",
    "A.hessian(scalar, (x,))",
    "A.vjp(one, x, y)",
    "A.vjp(scalar, x)",
    "A.vjp(pair, (x, y), (x, y[0]), strict=True)",
    "A.jvp(one, x, x)",
    "A.jvp(m.sin, y[0])",
    "A.jvp(pair, (x, y), (x, y))",
    "A.vhp(scalar, x, x, strict=True)",
    "A.hvp(joint, (x, y), (x, y))",
    "m.autograd.grad(A.jacobian(one, w, create_graph=True).square().sum(), w)",
    "m.autograd.grad(A.hvp(scalar, w, x, create_graph=True)[1].sum(), w)",
    "F.grad(with_aux, (0, 1), has_aux=True)(x, y, scale=2)",
    "F.grad_and_value(joint)(x, y)",
    "F.grad_and_value(with_aux, has_aux=True)(x, y)",
    "F.vjp(pair, x, y)[1]((x, y[0]))",
    "F.vjp(with_aux, x, y, has_aux=True)[::2]",
    "F.jvp(with_aux, (x, y), (x, y), has_aux=True, strict=True)",
    "F.jacrev(pair, (1, 0), chunk_size=2)(x, y)",
    "F.jacfwd(with_aux, 1, True)(x, y)",
    "F.hessian(joint, (0, 1))(x, y)",
    "F.vmap(with_aux, (0, None), chunk_size=1)(x, y, scale=y)",
    "F.vmap(F.grad(joint), in_dims=(1, 0), out_dims=1)(x, y)",
]


def evaluate(call, m):
    x = np.array([[0.3, -0.2, 0.9], [0.1, 0.7, -0.4]])
    tensors = {"x": m.tensor(x), "y": m.tensor(x[0] * 2), "w": m.tensor(x, requires_grad=True)}
    return eval(call, {**globals(), "m": m, "A": m.autograd.functional, "F": m.func, **tensors})


@pytest.mark.parametrize("call", CALLS)
def test_results(call):
    ours, theirs = (dict(labelled_leaves(evaluate(call, m))) for m in (tg, torch))
    assert list(ours) == list(theirs)
    for label, x in ours.items():
        assert_allclose(x.numpy(), theirs[label].detach().numpy(), atol=1e-12, strict=True)


@pytest.mark.parametrize(
    ("ours", "theirs"), [(tg.func, torch.func), (tg.autograd.functional, torch.autograd.functional)]
)
def test_signatures(ours, theirs):
    def arguments(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters if p.name[0] != "_"]

    for name in set(ours.__all__) - {"functional_call"}:  # whose arguments default to ()
        assert arguments(getattr(ours, name)) == arguments(getattr(theirs, name)), name


def test_dlpack():
    x = torch.zeros(2)
    torch.from_dlpack(tg.from_dlpack(x).add_(1)).add_(1)
    assert x.tolist() == [2, 2]
