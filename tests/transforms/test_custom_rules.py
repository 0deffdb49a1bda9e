"""What a user's own backward sees, and when it can be differentiated in turn."""

import math

import numpy as np
import pytest

import tinygrad_mlp as tg
from tinygrad_mlp import nn
from tinygrad_mlp.autograd import Function


def function(forward, backward):
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Custom", (Function,), methods).apply


def saving_product(ctx, x, p):
    ctx.save_for_backward(x, p)
    return x * p


def product_rule(ctx, g):
    x, p = ctx.saved_tensors
    return g * p if x.requires_grad else None, g * x if p.requires_grad else None


def by_backward(f, create_graph=False):
    def slope(x):
        x = x.clone().requires_grad_()
        return tg.autograd.grad(f(x), x, create_graph=create_graph)[0]

    return slope


FIRST_ORDER = {
    "backward": by_backward,
    "create_graph": lambda f: by_backward(f, create_graph=True),
    "grad": tg.grad,
    "jvp": lambda f: lambda x: tg.jvp(f, (x,), (1.0,))[1],
    "jacobian": lambda f: lambda x: tg.jacobian(lambda x: f(x).expand(2))(x)[0],
    "checkpoint": lambda f: tg.grad(tg.checkpoint(f)),
}
TRACED = {
    "vmap of grad": lambda f: lambda x: tg.vmap(tg.grad(f))(tg.stack([x + 1, x]))[1],
    "grad of vmap": lambda f: tg.grad(lambda x: tg.vmap(f)(x[None]).sum()),
    "compile": lambda f: lambda x: [*map(tg.compile(tg.grad(f), strict="pure"), (x + 1, x))][1],
}
SECOND_ORDER = {
    "create_graph": lambda f: by_backward(
        lambda x: tg.autograd.grad(f(x), x, create_graph=True)[0]
    ),
    "grad of grad": lambda f: tg.grad(tg.grad(f)),
    "hessian": tg.hessian,
    "hvp": lambda f: lambda x: tg.hvp(f, x, 1.0),
    "jvp of grad": lambda f: lambda x: tg.jvp(tg.grad(f), (x,), (1.0,))[1],
    "grad of jvp": lambda f: tg.grad(FIRST_ORDER["jvp"](f)),
}


@pytest.mark.parametrize("way", FIRST_ORDER | TRACED)
def test_saved_tensors_require_grad_as_they_did(way):
    product = function(saving_product, product_rule)
    assert (FIRST_ORDER | TRACED)[way](lambda p: product(tg.tensor(3.0), p))(tg.tensor(2.0)) == 3


@pytest.mark.parametrize("transform", [lambda f: f, tg.compile(strict="pure")])
def test_backward_can_differentiate_with_respect_to_a_saved_parameter(transform):
    p = nn.Parameter(tg.tensor([2.0, 3.0]))

    def again(ctx, g):
        x, saved = ctx.saved_tensors
        assert saved is p and not x.requires_grad
        with tg.enable_grad():
            return None, *tg.autograd.grad(x * p, saved, g)

    product = function(saving_product, again)
    slope = transform(lambda x: tg.autograd.grad(product(x, p).sum(), p)[0])
    for x in [1.0, 2.0], [4.0, 5.0]:
        assert slope(tg.tensor(x)).tolist() == x


def test_a_graph_that_forward_builds_can_be_differentiated_in_backward():
    def forward(ctx, x):
        with tg.enable_grad():
            inner = x.detach().requires_grad_()
            ctx.save_for_backward(inner, inner**3)
        return ctx.saved_tensors[1].detach()

    cube = function(forward, lambda ctx, g: tg.autograd.grad(*ctx.saved_tensors[::-1], g))
    assert tg.grad(cube)(2.0) == 12


@pytest.mark.parametrize("keep", [lambda x: x, lambda x: [x], lambda x: x.detach().numpy()])
def test_a_later_write_leaves_the_gradient(keep):
    def forward(ctx, x):
        ctx.x = keep(x)
        return x * x

    x = tg.tensor([2.0], requires_grad=True)
    y = function(forward, lambda ctx, g: g * 2 * ctx.x[0])(x)
    x.data[0] = 9
    y.backward()
    assert x.grad.item() == 4


def test_the_writes_of_backward_arrive_or_raise():
    def forward(ctx, x, total, log):
        ctx.total, ctx.log = total, log
        return x.clone()

    def backward(ctx, g):
        ctx.total += g
        ctx.log.append(g)
        return g, None, None

    spy, x = function(forward, backward), tg.tensor(1.0, requires_grad=True)
    total, log = tg.tensor(0.0), []
    for _ in range(2):
        y = 3 * spy(x, total, log)
        y.backward(retain_graph=True)
    y.backward()
    assert total == 9 and log == [3, 3, 3]
    y = spy(x, total, log)
    total += 1
    with pytest.raises(RuntimeError, match="changed since forward"):
        y.backward()


def cube_that_keeps(keep, slope=lambda kept, x: kept):
    """x³, whose backward gets 3x² as ``slope(keep(x), x)``."""

    def forward(ctx, x):
        ctx.kept, ctx.x = keep(x), x
        return x * x * x

    return function(forward, lambda ctx, g: g * slope(ctx.kept, ctx.x))


def cube_with_closure(keep):
    store = {}

    def forward(ctx, x):
        store["slope"] = keep(x)
        return x * x * x

    return function(forward, lambda ctx, g: g * store["slope"])


def saving_an_intermediate(ctx, x):
    ctx.save_for_backward(3 * x, x)
    return x**3


def filled(x):
    slope = tg.zeros(1)
    slope[0] = 3 * x * x
    return slope[0]


def primitive_cube(rule):
    store = {}

    @tg.primitive
    def cube(x):
        store["slope"] = 3 * x * x
        return x**3

    return cube.defvjp(lambda g, out, x: g * rule(x, store))


HIDDEN = {
    "tensor": cube_that_keeps(lambda x: 3 * x * x),
    "one factor": cube_that_keeps(lambda x: 3 * x, lambda kept, x: kept * x),
    "saved": function(saving_an_intermediate, lambda ctx, g: g * math.prod(ctx.saved_tensors)),
    "detached input": cube_that_keeps(tg.detach, lambda kept, x: 3 * kept * x),
    "copied input": cube_that_keeps(tg.tensor, lambda kept, x: 3 * kept * x),
    "written": cube_that_keeps(filled),
    "inner gradient": cube_that_keeps(tg.grad(lambda x: x**3)),
    "inner vmap": cube_that_keeps(lambda x: tg.vmap(tg.square)(x[None])[0] * 3),
    "compiled": cube_that_keeps(tg.compile(lambda x: 3 * x * x)),
    "float": cube_that_keeps(lambda x: 3 * x.item(), lambda kept, x: kept * x),
    "array": cube_that_keeps(lambda x: 3 * x.detach().numpy() ** 2),
    "through NumPy": cube_that_keeps(lambda x: tg.tensor(3 * x.numpy()), lambda kept, x: kept * x),
    "function": cube_that_keeps(lambda x: (3 * x * x).clone, lambda kept, x: kept()),
    "closure": cube_with_closure(lambda x: 3 * x * x),
    "closure over a float": cube_with_closure(lambda x: 3 * x.item() ** 2),
    "detach in backward": cube_that_keeps(lambda x: None, lambda _, x: 3 * x * x.data),
    "item in backward": cube_that_keeps(lambda x: None, lambda _, x: 3 * x * x.item()),
    "primitive that stores": primitive_cube(lambda x, store: store["slope"]),
    "primitive with a float": primitive_cube(lambda x, store: 3 * x * float(x)),
}


@pytest.mark.parametrize("kind", HIDDEN)
def test_what_the_graph_cannot_see_gives_first_derivatives_and_refuses_second(kind):
    for way in "backward", "grad", "jvp":
        assert FIRST_ORDER[way](HIDDEN[kind])(tg.tensor(2.0)) == 12, way
    for second in SECOND_ORDER.values():
        with pytest.raises(RuntimeError, match="cannot be differentiated"):
            second(HIDDEN[kind])(tg.tensor(2.0))


def test_a_slope_of_zero_is_no_excuse():
    def forward(ctx, x):
        ctx.slope = 2 * x.item()
        return x * x

    with pytest.raises(RuntimeError, match="cannot be differentiated"):
        tg.hessian(function(forward, lambda ctx, g: tg.tensor(g.item() * ctx.slope)))(0.0)


@pytest.mark.parametrize("way", TRACED)
def test_the_refusal_survives_a_trace(way):
    assert TRACED[way](HIDDEN["tensor"])(tg.tensor(2.0)) == 12
    with pytest.raises(RuntimeError, match="cannot be differentiated"):
        TRACED[way](tg.grad(HIDDEN["tensor"]))(tg.tensor(2.0))


def in_numpy(ctx, x, power):
    ctx.x, ctx.power = x, power
    return tg.tensor(x.numpy() ** power)


def recorded_slope(x):
    with tg.enable_grad():
        return 3 * x * x


numpy_power = function(
    in_numpy, lambda ctx, g: (g * ctx.power * numpy_power(ctx.x, ctx.power - 1), None)
)
SOUND = {
    "number": cube_that_keeps(lambda x: 3.0, lambda kept, x: kept * x * x),
    "constant": cube_that_keeps(lambda x: tg.full_like(x, 3), lambda kept, x: kept * x * x),
    "mask": cube_that_keeps(lambda x: (x > 0).float(), lambda kept, x: 3 * kept * x * x),
    "sign": cube_that_keeps(tg.sign, lambda kept, x: 3 * kept * x * x),
    "printed": cube_that_keeps(repr, lambda _, x: 3 * x * x if repr(x) else 0),
    "with a history": cube_that_keeps(recorded_slope),
    "forward in NumPy": lambda x: numpy_power(x, 3.0),
    "primitive": primitive_cube(lambda x, store: 3 * x * x),
}


@pytest.mark.parametrize("way", SECOND_ORDER)
@pytest.mark.parametrize("kind", SOUND)
def test_constants_masks_and_saved_inputs_allow_second_derivatives(kind, way):
    assert SECOND_ORDER[way](SOUND[kind])(tg.tensor(2.0)) == 12


def test_a_leftover_does_not_stop_derivatives_with_respect_to_later_weights():
    w = tg.tensor(5.0, requires_grad=True)
    slope = tg.grad(lambda x: w * HIDDEN["tensor"](x))(2.0)
    assert tg.autograd.grad(slope, w)[0] == 12


def test_the_checker_passes_no_second_order_that_it_cannot_see():
    x = tg.tensor([2.0], np.float64, requires_grad=True)
    assert tg.gradcheck(HIDDEN["tensor"], (x,)).verdict == "ok"
    with pytest.raises((RuntimeError, tg.GradcheckError), match="cannot be differentiated"):
        tg.gradcheck(HIDDEN["tensor"], (x,), order=2)


def test_a_setting_that_changes_before_the_backward_pass_keeps_its_value():
    scaled = tg.primitive(lambda x, by: x * by).defvjp(lambda g, out, x, by: g * by)
    x, by = tg.ones(2, requires_grad=True), np.array([2, 3], np.float32)
    y = scaled(x, by=by)
    by[:] = 9
    y.sum().backward()
    assert x.grad.tolist() == [2, 3]
