"""gradcheck on real PyTorch and JAX code runs their backward passes, and names the custom op."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import tinygrad_mlp as tg

X = np.random.default_rng(0).normal(size=(4, 3))


def verdict(fn, *inputs, **options):
    return tg.gradcheck(fn, inputs, raise_exception=False, **options)


def product(slip):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, power, x, y):
            ctx.save_for_backward(x, y)
            ctx.power = power
            return x * y**power

        @staticmethod
        def backward(ctx, g):
            x, y = ctx.saved_tensors
            return None, g * y**ctx.power, slip * g * x * ctx.power * y ** (ctx.power - 1)

    return Product


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return torch.from_numpy(np.sin(x.detach().numpy()))

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0].cos()


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.tensor(X, requires_grad=True),
        lambda: torch.tensor(X, dtype=torch.float32),
        lambda: torch.tensor(X, requires_grad=True).float() * 2,
        lambda: X,
        lambda: tg.tensor(X, requires_grad=True),
    ],
)
def test_a_function_is_checked_through_its_own_backward(make):
    def layer(function):
        return lambda x: Sine.apply(function.apply(2, x.tanh(), x + 1))

    report = tg.gradcheck(layer(product(1)), make())
    assert report.backward == "PyTorch's backward pass, with your rules for Product, Sine"
    culprit = verdict(layer(product(-99)), make()).culprit
    assert (culprit.op, culprit.argument, culprit.mistake) == ("Product", 2, "constant factor")
    assert "function.apply" in culprit.line
    assert verdict(product(-99).apply, 2, make(), make()).culprit.op == "Product"


class Net(torch.nn.Module):
    def __init__(self, slip):
        super().__init__()
        nn, self.function = torch.nn, product(slip)
        self.layers = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.ReLU(), nn.Dropout())
        self.gain, self.offset = nn.Parameter(torch.rand(5)), torch.rand(5, 2)

    def forward(self, x):
        return self.function.apply(3, self.layers(x), self.gain) @ self.offset


@pytest.mark.parametrize(("slip", "expected"), [(1, "ok"), (-1, "wrong")])
def test_a_module_is_checked_and_left_as_it_was(slip, expected):
    torch.manual_seed(0)
    net, x = Net(slip), torch.randn(4, 3)
    net(x).sum().backward()
    loss = net(x).sum()

    def state():
        tensors = [x, net.offset, *net.state_dict().values(), *(p.grad for p in net.parameters())]
        tensors.append(torch.get_rng_state())
        return [(t.dtype, t.requires_grad, t.tolist()) for t in tensors], torch.get_default_dtype()

    before = state()
    assert verdict(net, x).verdict == expected
    assert verdict(lambda net: net(x).square().mean(), net).verdict == expected
    assert verdict(lambda _: net(x), net.gain).verdict == expected
    assert state() == before
    loss.backward()
    assert net.gain.grad.dtype == torch.float32


def test_kinks_ties_and_cuts_in_pytorch():
    class Max(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.top = x == x.max()
            return x.max()

        @staticmethod
        def backward(ctx, g):
            return g * ctx.top

    tied = torch.tensor([2.0, 2.0, 0.0])
    assert verdict(Max.apply, tied).culprit.mistake == "ties not shared"
    assert verdict(torch.amax, tied).verdict == "kink"
    assert verdict(lambda x: x.relu() - (-x).relu(), tied).verdict == "kink"
    cut = verdict(lambda x: x * x.detach(), tied)
    assert (cut.verdict, cut.culprit) == ("wrong", None)
    with pytest.raises(ValueError, match="order="):
        verdict(torch.sin, tied, order=2)


def test_hand_written_backpropagation_on_pytorchs_tensors():
    def forward(x):
        return torch.tanh(x), torch.tanh(x)

    x = torch.randn(3, 2)
    assert verdict(forward, x, backward=lambda dout, y: dout * (1 - y.pow(2))).verdict == "ok"
    report = verdict(forward, x, backward=lambda dout, y: dout * (1 - y))
    assert (report.verdict, report.culprit.line) == ("wrong", None)


def cube(factor):
    @jax.custom_vjp
    def cube(x):
        return x**3

    cube.defvjp(lambda x: (x**3, x), lambda x, g: (factor * g * x**2,))
    return cube


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.vmap])
@pytest.mark.parametrize("x", [X[:2], jnp.asarray(X[:2])])
def test_a_custom_vjp(wrap, x):
    def model(op):
        return wrap(lambda p: jax.nn.relu(op(jnp.tanh(p["x"])) + 2))

    assert tg.gradcheck(model(cube(3)), {"x": x}).backward.startswith("JAX's")
    culprit = verdict(model(cube(2)), {"x": x}).culprit
    assert (culprit.op, culprit.argument, culprit.mistake) == ("cube", 0, "constant factor")
    assert jnp.ones(1).dtype == jnp.float32


def test_a_custom_jvp_and_a_stopped_gradient():
    @jax.custom_jvp
    def wave(x):
        return jnp.sin(x)

    wave.defjvp(lambda xs, ts: (wave(*xs), -jnp.cos(*xs) * ts[0]))
    assert verdict(wave, 0.3).culprit.mistake == "flipped sign"
    assert verdict(lambda x: x * jax.lax.stop_gradient(x), jnp.ones(2)).verdict == "wrong"


def test_our_own_code_stays_ours_though_both_are_loaded():
    reference = torch.ones(3)
    report = tg.gradcheck(lambda x: x.sin() * len(reference), tg.tensor(X, requires_grad=True))
    assert report.backward.startswith("tinygrad_mlp's")
    assert tg.gradcheck(lambda x: tg.sin(x) * len(reference), X).backward.startswith(
        "tinygrad_mlp's"
    )
