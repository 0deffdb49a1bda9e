"""``autograd.functional`` and ``func``: the transforms with PyTorch's arguments."""

import pytest
from numpy.testing import assert_allclose

import tinygrad_mlp as tg
from tinygrad_mlp import func, nn
from tinygrad_mlp.autograd import functional
from tinygrad_mlp.support.tree import map_leaves

X, Y = tg.tensor([1.0, 2.0]), tg.tensor(3.0)


def values(tree):
    return map_leaves(tg.Tensor.tolist, tree)


def product(x, y):
    return (x * x * y).sum()


def test_functional():
    assert values(functional.jacobian(tg.square, X)) == [[2, 0], [0, 4]]
    assert values(functional.jacobian(lambda x, y: (x * y, y), (X, Y))) == (
        ([[3, 0], [0, 3]], [1, 2]),
        ([0, 0], 1),
    )
    assert values(functional.hessian(product, (X, Y))) == (([[6, 0], [0, 6]], [2, 4]), ([2, 4], 0))
    assert values(functional.vjp(product, (X, Y))) == (15, ([6, 12], 5))
    assert values(functional.jvp(lambda y: y * X, Y)) == ([3, 6], [1, 2])
    for product_with in (functional.vhp, functional.hvp):
        assert values(product_with(product, (X, Y), (X, Y))) == (15, ([12, 24], 10))


@pytest.mark.parametrize("create_graph", [False, True])
def test_results_have_a_history_only_if_asked(create_graph):
    y = tg.tensor(2.0, requires_grad=True)
    for name in functional.__all__:
        found = getattr(functional, name)(lambda y: y**4, y, create_graph=create_graph)
        assert (found[1] if isinstance(found, tuple) else found).requires_grad is create_graph


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: functional.jacobian(lambda x, y: (x * y, y), (X, Y), strict=True), "independent"),
        (lambda: functional.vjp(lambda x, y: y * 2, (X, Y), strict=True), "independent"),
        (lambda: functional.hessian(tg.sum, X, strict=True), "independent"),
        (lambda: functional.hvp(tg.sum, X, X, strict=True), "independent"),
        (lambda: func.jvp(lambda x: (x, Y), (X,), (X,), strict=True), "independent"),
        (lambda: functional.vjp(tg.sin, X), "single element"),
        (lambda: functional.hessian(tg.sin, X), "one element"),
        (lambda: functional.jacobian(tg.sin, [X]), "Tensor or a tuple"),
        (lambda: functional.jacobian(tg.sin, X, strategy="up"), "strategy"),
        (lambda: func.vmap(lambda x: x + tg.rand(()))(X), "randomness"),
        (lambda: func.vmap(tg.sin, randomness="some")(X), "some"),
        (lambda: func.jacfwd(tg.sin, randomness="different"), "once"),
        (lambda: func.stack_module_state([nn.Linear(1, 1), nn.Linear(1, 1).eval()]), "same mode"),
        (
            lambda: func.stack_module_state([nn.Linear(1, 1), nn.Linear(1, 1, False)]),
            "same tensors",
        ),
    ],
)
def test_errors(call, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        call()


def test_func():
    assert values(func.grad_and_value(product, 1)(X, Y)) == (5, 15)
    assert values(func.vjp(product, X, Y)[1](Y)) == ([18, 36], 15)
    assert values(func.jvp(product, (X, Y), (X, Y))) == (15, 45)
    assert values(func.jacfwd(func.jacrev(product))(X, Y)) == values(func.hessian(product)(X, Y))
    assert values(func.vmap(func.grad(product))(X, y=X)) == [6, 12]
    outer = tg.vmap(tg.mul, in_dims=(0, None), out_dims=1, chunk_size=1)(X, X + 1)
    assert values(outer) == [[2, 4], [3, 6]]


def test_randomness():
    def draws(randomness):
        tg.manual_seed(0)
        noise = func.vmap(lambda x: tg.rand(()), randomness=randomness)(X)
        return [*noise.tolist(), tg.rand(()).item()]

    first, second, _ = draws("different")
    assert draws("same") == [first, first, second] and first != second


def test_an_ensemble():
    models = [nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)).eval() for _ in range(3)]
    state, x = func.stack_module_state(models), tg.randn(4, 2)
    outputs = func.vmap(lambda *state: func.functional_call(models[0], state, x))(*state)
    assert_allclose(outputs.detach(), tg.stack([model(x) for model in models]).detach(), atol=1e-6)
    outputs.sum().backward()
    assert state[0]["0.bias"].grad.shape == (3, 3) and models[0][0].bias.grad is None


@pytest.mark.parametrize("hooked", [False, True])
def test_a_batch_of_gradients(hooked):
    x, unused = tg.tensor([1.0, 2.0], requires_grad=True), tg.ones(1, requires_grad=True)
    y, seeds = x**3, tg.tensor([[1.0, 0], [0, 1], [1, 1]])
    if hooked:  # which cannot run on a whole batch
        y.register_hook(lambda g: g if g.sum() > 0 else None)
    options = dict(is_grads_batched=True, allow_unused=True, create_graph=True)
    rows, nothing = tg.autograd.grad([y, x.sum()], [x, unused], [seeds, tg.ones(3)], **options)
    assert rows.tolist() == [[4, 1], [1, 13], [4, 13]] and nothing is None
    assert tg.autograd.grad(rows.sum(), x)[0].tolist() == [12, 24]
    assert not tg.autograd.grad(y, x, seeds, is_grads_batched=True)[0].requires_grad
    with pytest.raises(ValueError, match="grad_outputs"):
        tg.autograd.grad(y.sum(), x, is_grads_batched=True)
