"""backward() and autograd.grad: their arguments, hooks and errors."""

import numpy as np
import pytest

import tinygrad_mlp as tg
from tinygrad_mlp.autograd import backward, grad


@pytest.fixture
def x():
    return tg.tensor([1.0, 2.0], requires_grad=True)


def test_seeds_of_several_outputs_add_up(x):
    y = x * x
    backward([y, y, x.sum()], [[1.0, 0.0], np.array([0, 10]), None])
    assert x.grad.tolist() == [3, 41]
    assert grad(y, x, [1.0, 1.0])[0].tolist() == grad([y], [x], tg.ones(2))[0].tolist() == [2, 4]


def test_inputs_choose_whose_gradient_changes(x):
    w = tg.tensor(3.0, requires_grad=True)
    y = x * w
    y.sum().backward(inputs=[w, y])
    assert x.grad is None and w.grad.item() == 3 and y.grad.tolist() == [1, 1]


def test_grad_changes_no_grad_and_knows_unused_inputs(x):
    unused = tg.ones(1, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"Input 1 .*allow_unused"):
        grad(x.sum(), [x, unused])
    assert grad(x.sum(), [x, unused], allow_unused=True)[1] is None
    assert grad(x.sum(), unused, materialize_grads=True)[0].tolist() == [0]
    assert x.grad is None


def test_derivatives_of_any_order():
    x = tg.tensor(2.0, requires_grad=True)
    found = [x**4]
    for _ in range(4):
        found += grad(found[-1], x, create_graph=True)
    assert [y.item() for y in found] == [16, 32, 48, 48, 24]


def test_accumulated_gradients_can_be_differentiated(x):
    for _ in range(2):
        (x**3).sum().backward(create_graph=True)
    assert grad(x.grad.sum(), x)[0].tolist() == [12, 24]
    x.sum().backward()
    assert x.grad.tolist() == [7, 25] and not x.grad.requires_grad


@pytest.mark.parametrize("create_graph", [False, True])
def test_hooks_see_the_whole_gradient_in_turn(x, create_graph):
    seen, y = [], x * 2
    y.retain_grad()
    y.register_hook(lambda g: seen.append(g.tolist()))
    y.register_hook(lambda g: g.mul_(10))
    y.register_hook(lambda g: g * 0).remove()
    x.register_hook(lambda g: g.numpy() + 1)
    other = tg.zeros(2, requires_grad=True)
    (y + y + other).sum().backward(create_graph=create_graph)
    assert seen == [[2, 2]] and y.grad.tolist() == [20, 20]
    assert x.grad.tolist() == [41, 41] and other.grad.tolist() == [1, 1]


def test_gradients_that_are_kept_are_not_changed_by_what_follows():
    w, kept = tg.ones(8, requires_grad=True), []
    y = w * 1
    y[0] = 0
    y.register_hook(kept.append)
    y[1] = 0
    y.retain_grad()
    (y[0] + y[1] + y[[2, 2]].sum() + y[[2, 2]].sum()).backward()
    assert [g[:3].tolist() for g in (y.grad, *kept, w.grad)] == [[1, 1, 4], [1, 0, 4], [0, 0, 4]]


def test_a_failed_pass_changes_nothing(x):
    w = tg.ones(2, requires_grad=True)
    x.register_hook(lambda g: g[:1])
    with pytest.raises(ValueError, match="hook"):
        (x * w).sum().backward()
    assert x.grad is None and w.grad is None and tg.is_grad_enabled()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.backward(), r"scalar.*\.sum\(\)"),
        (lambda x: x.backward(tg.ones(3)), r"shape \(3,\)"),
        (lambda x: x.argmax().backward(), "does not require grad"),
        (lambda x: grad([1.0], x), "does not require grad"),
        (lambda x: grad(x.sum(), []), "no inputs"),
        (lambda x: grad(x.sum(), [x, x.detach()]), "Input 1"),
        (lambda x: grad([x, x], x, [None]), "1 gradients for 2"),
    ],
)
def test_errors(x, call, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        call(x)


@pytest.mark.parametrize("outside", [False, True])
def test_inference_mode_takes_a_flag(outside):
    with tg.set_grad_enabled(outside):
        for mode in False, True:
            with tg.inference_mode(mode):
                assert tg.is_grad_enabled() is not mode
            assert tg.inference_mode(mode=mode)(tg.is_grad_enabled)() is not mode
        assert not tg.inference_mode(tg.is_grad_enabled)()
        assert tg.is_grad_enabled() is outside


@pytest.mark.parametrize("mode", [tg.no_grad, tg.enable_grad])
def test_a_flag_is_not_taken_for_a_function(mode):
    with pytest.raises(TypeError, match="set_grad_enabled"):
        mode(False)


def test_the_later_positional_arguments_of_grad_are_pytorchs():
    x, unused = tg.ones(1, requires_grad=True), tg.ones(1, requires_grad=True)
    first_five = x * 2, unused, None, True, False
    with pytest.raises(RuntimeError, match="allow_unused"):
        tg.autograd.grad(*first_five, True)
    assert tg.autograd.grad(*first_five, True, True) == (None,)
    assert tg.autograd.grad(*first_five, True, True, False, True)[0].tolist() == [0]
    with pytest.raises(ValueError, match="is_grads_batched"):
        tg.autograd.grad(*first_five, True, True, True)
    with pytest.raises(TypeError, match="positional"):
        tg.autograd.backward(x * 2, None, None, False, [x])
