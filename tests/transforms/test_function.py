"""autograd.Function, on its own and under the transforms."""

import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_mlp as tg
from tinygrad_mlp.autograd import Function
from tinygrad_mlp.transforms import BatchingError

X = np.array([[0.5, -1.0], [2.0, 0.25]])


class ScaledExp(Function):
    @staticmethod
    def forward(ctx, x, w):
        y = w * x.exp()
        ctx.save_for_backward(y, None, x)
        return y

    @staticmethod
    def backward(ctx, g):
        y, _, x = ctx.saved_tensors
        return g * y, g * x.exp() if ctx.needs_input_grad[1] else None


class Moments(Function):
    @staticmethod
    def forward(x, power=2):
        return x**power, x.argmax(), x.sum().float(), "text", x * 2

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.kept = {"x": inputs[0], "power": inputs[1]}
        ctx.mark_non_differentiable(output[-1])

    @staticmethod
    def backward(ctx, g, by_position, by_total, by_text, by_double):
        assert by_text is None and (by_position.shape, by_double.shape) == ((), g.shape)
        x, power = ctx.kept.values()
        return g * power * x ** (power - 1) + by_total, None


class StraightThrough(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.inside = x.abs() <= 1
        return x.sign()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.inside


class InNumpy(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = np.cos(x.numpy())
        return tg.from_numpy(np.sin(x.numpy()))

    @staticmethod
    def backward(ctx, g):
        return tg.from_numpy(g.numpy() * ctx.slope)


def moments(x):
    powers, _, total, _, _ = Moments.apply(x)
    return powers * total


PAIRS = {
    "saved": (lambda x: ScaledExp.apply(x, x[0]), lambda x: x[0] * x.exp()),
    "constant": (lambda x: ScaledExp.apply(x, 2.0), lambda x: 2 * x.exp()),
    "several": (moments, lambda x: x**2 * x.sum()),
}
USES = {
    "jacobian": tg.jacobian,
    "hessian": tg.hessian,
    "jvp": lambda f: lambda x: tg.jvp(f, (x,), (x,))[1],
    "vmap of grad": lambda f: tg.vmap(tg.grad(lambda x: f(x).sum())),
    "grad of vmap": lambda f: tg.grad(lambda x: tg.vmap(f)(x).sin().sum()),
    "hessian of vmap": lambda f: tg.hessian(lambda x: tg.vmap(f)(x).sin().sum()),
    "checkpoint": lambda f: tg.hessian(tg.checkpoint(f)),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("pair", PAIRS)
def test_it_is_differentiated_like_the_ops_that_it_stands_for(pair, use):
    found, expected = (USES[use](function)(X) for function in PAIRS[pair])
    assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


def test_under_vmap_each_example_has_its_own_ctx_and_shared_inputs_add_up():
    x, w = tg.tensor(X, requires_grad=True), tg.tensor(1.0, np.float64, requires_grad=True)
    tg.vmap(StraightThrough.apply)(x).sum().backward()
    assert x.grad.tolist() == [[1, 1], [0, 1]]
    tg.vmap(ScaledExp.apply, (0, None))(tg.tensor(X), w).sum().backward()
    assert w.grad.item() == pytest.approx(np.exp(X).sum())


def test_which_results_are_differentiable():
    x = tg.tensor(X, requires_grad=True)
    found = Moments.apply(x, power=3)
    assert [getattr(y, "requires_grad", y) for y in found] == [True, False, True, "text", False]
    assert not Moments.apply(x.detach())[0].requires_grad
    assert not tg.no_grad(Moments.apply)(x)[0].requires_grad
    found[2].backward()
    assert x.grad.tolist() == [[1, 1], [1, 1]]


def test_saved_tensors_are_safe_from_writes_and_are_released():
    x = tg.zeros(2, requires_grad=True)
    y = ScaledExp.apply(x, 2.0)
    loss, saved = y.sum(), weakref.ref(y.grad_fn.value)
    y += 5
    loss.backward()
    assert x.grad.tolist() == [2, 2]
    del y
    x.sum().backward()
    assert saved() is None and loss.grad_fn.released


def test_inputs_that_are_returned_or_written():
    class Reverse(Function):
        forward = staticmethod(lambda ctx, x: x)
        backward = staticmethod(lambda ctx, g: -g)

    class ExpInPlace(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x.exp_())
            ctx.save_for_backward(x)
            return x

        backward = staticmethod(lambda ctx, g: g * ctx.saved_tensors[0])

    w = tg.ones(1, requires_grad=True)
    y = Reverse.apply(w)
    assert y is not w and w.is_leaf and ExpInPlace.apply(y) is y
    y.backward()
    assert w.tolist() == [1] and w.grad.item() == pytest.approx(-np.e)


def test_numpy_code_works_at_first_order_and_is_refused_beyond():
    assert_allclose(tg.jacobian(InNumpy.apply)(X[0]), np.diag(np.cos(X[0])))
    with pytest.raises(RuntimeError, match=r"InNumpy.backward cannot be differentiated"):
        tg.jvp(InNumpy.apply, (X,), (X,))
    with pytest.raises(RuntimeError, match=r"InNumpy.backward cannot be differentiated"):
        tg.grad(tg.grad(InNumpy.apply))(1.0)
    with pytest.raises(BatchingError, match="numpy"):
        tg.vmap(InNumpy.apply)(X)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({}, "needs a static method forward"),
        ({"forward": lambda ctx, x: x}, "needs a static method backward"),
        ({"forward": lambda ctx, x: x.numpy()}, "must return a Tensor"),
        ({"forward": lambda ctx, x: ctx.save_for_backward(1)}, "takes Tensors"),
        ({"forward": lambda ctx, x: ctx.set_materialize_grads(False)}, "get zeros"),
        ({"forward": lambda ctx, x: x, "backward": lambda ctx, g: (g, g)}, "2 gradients for 1"),
        ({"forward": lambda ctx, x: x, "backward": lambda ctx, g: g[0, 0]}, "Faulty gave"),
    ],
)
def test_errors(methods, message):
    faulty = type("Faulty", (Function,), {k: staticmethod(f) for k, f in methods.items()})
    with pytest.raises((RuntimeError, TypeError), match=message):
        faulty.apply(tg.tensor(X, requires_grad=True)).sum().backward()


def test_a_keyword_cannot_drop_a_gradient():
    with pytest.raises(TypeError, match="by position"):
        ScaledExp.apply(tg.ones(1), w=tg.ones(1, requires_grad=True))


FACTOR, FACTORS, LEFT = 3.0, {}, 0.0


class LeftInAGlobal(tg.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        global LEFT
        LEFT = x.item()
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return g * 3 * LEFT * ctx.saved_tensors[0]


class LeftInADict(tg.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        FACTORS["x"] = float(x)
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return g * 3 * FACTORS["x"] * ctx.saved_tensors[0]


class ReadsAGlobal(tg.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return tg.tensor(x.item() ** FACTOR)

    @staticmethod
    def backward(ctx, g):
        return g * FACTOR * ctx.saved_tensors[0] ** (FACTOR - 1)


def test_a_number_that_forward_leaves_outside_the_ctx_is_no_constant():
    x = tg.tensor(2.0)
    for function in LeftInAGlobal, LeftInADict:
        assert tg.grad(function.apply)(x) == 12
        with pytest.raises(RuntimeError, match="a value that forward computed"):
            tg.grad(tg.grad(function.apply))(x)
    assert tg.grad(tg.grad(ReadsAGlobal.apply))(x) == 12
