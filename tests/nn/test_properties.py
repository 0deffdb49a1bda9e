"""Every layer and loss: against finite differences, at second order, and compiled."""

import copy
import inspect

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import tinygrad_mlp as tg
from tests.nn.cases import LAYERS, LOSSES, case_name, layer_input, loss_data
from tests.nn.catalogue import CASES
from tinygrad_mlp import nn

SEEDS = st.integers(0, 2**32)
REDUCTIONS = st.sampled_from(["mean", "sum", "none"])


def check_two_orders(function, arrays, rng, step=1e-6):
    """Slope and Hessian-vector product along a random direction, against central differences."""
    direction = [rng.normal(size=a.shape) for a in arrays]
    mix = rng.normal(size=function(*map(tg.tensor, arrays)).shape)

    def at(t, create_graph=False):
        xs = [
            tg.tensor(a + t * d, requires_grad=True) for a, d in zip(arrays, direction, strict=True)
        ]
        value = (function(*xs).sin() * mix).sum()  # so that even a linear layer has curvature
        return xs, value, tg.autograd.grad(value, xs, create_graph=create_graph)

    xs, _, grads = at(0, create_graph=True)
    slope = sum((g * d).sum() for g, d in zip(grads, direction, strict=True))
    curvature = tg.autograd.grad(slope, xs)
    (_, above, grads_above), (_, below, grads_below) = at(step), at(-step)
    assert_allclose(slope.item(), (above - below).item() / (2 * step), rtol=1e-6, atol=1e-7)
    for found, a, b in zip(curvature, grads_above, grads_below, strict=True):
        assert_allclose(found.numpy(), (a - b).numpy() / (2 * step), rtol=1e-5, atol=1e-6)


def build(case):
    name, args, kwargs, _ = case
    layer = getattr(nn, name)(*args, **kwargs).double()
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.5)
    return layer


def test_every_layer_and_loss_has_a_case():
    modules = {n for n, c in vars(nn).items() if inspect.isclass(c) and issubclass(c, nn.Module)}
    holders = {"Module", "Sequential", "MLP", "Lambda", "RNNBase", "RNNCellBase"}
    holders |= {kind + form for kind in ("Module", "Parameter") for form in ("List", "Dict")}
    in_catalogue = {case.module.partition("(")[0] for case in CASES}
    assert modules - holders - in_catalogue <= set(map(case_name, LAYERS + LOSSES))


@pytest.mark.parametrize("case", LAYERS, ids=case_name)
@settings(max_examples=5)
@given(seed=SEEDS, batch=st.integers(3, 5), training=st.booleans())
def test_layer_derivatives(case, seed, batch, training):
    tg.manual_seed(seed)
    rng = np.random.default_rng(seed)
    layer, x = build(case).train(training), layer_input(case, rng, batch)
    parameters = {name: p.detach().numpy() for name, p in layer.named_parameters()}
    if case[0] == "Embedding" and layer.padding_idx is not None:
        x = x % layer.padding_idx  # that row's gradient is withheld on purpose

    def function(*tensors):
        tg.manual_seed(seed)
        given = dict(zip(parameters, tensors, strict=False))
        return nn.functional_call(layer, given, tensors[-1] if x.dtype.kind == "f" else x)

    check_two_orders(function, [*parameters.values(), *[x] * (x.dtype.kind == "f")], rng)


@pytest.mark.parametrize("case", LOSSES, ids=case_name)
@settings(max_examples=8)
@given(SEEDS, st.integers(1, 4), st.sampled_from([(), (2,), (1, 2)]), REDUCTIONS)
def test_loss_derivatives(case, seed, batch, extra, reduction):
    rng = np.random.default_rng(seed)
    loss = getattr(nn, case[0])(**case[1], reduction=reduction)
    x, target = loss_data(case, rng, batch, extra)
    if case[3] in ("label", "bit"):
        check_two_orders(lambda x: loss(x, target), [x], rng)
    else:
        check_two_orders(loss, [x, target], rng)


def check_compiled(module, draw):
    """Results, gradients and buffers agree over calls on new data."""

    def stepper(module):
        def step(x, *rest):
            module.zero_grad()
            x = x.detach().requires_grad_(x.dtype.kind == "f")
            out = module(x, *rest)
            out.sin().sum().backward()
            return [out.detach(), *[x.grad] * x.requires_grad]

        return step

    twin = copy.deepcopy(module)
    runs = [(module, stepper(module)), (twin, tg.compile(stepper(twin), strict="pure"))]
    for call in range(4):
        data, seen = draw(), []
        for owner, step in runs:
            tg.manual_seed(call)
            results = step(*map(tg.tensor, data))
            seen.append([*results, *[p.grad for p in owner.parameters()], *owner.buffers()])
        for eager, compiled in zip(*seen, strict=True):
            assert_allclose(compiled.numpy(), eager.numpy(), rtol=1e-10, atol=1e-12, strict=True)


@pytest.mark.parametrize("case", LAYERS, ids=case_name)
def test_compiled_layer(case):
    rng = np.random.default_rng(0)
    check_compiled(build(case), lambda: [layer_input(case, rng, 5)])


@pytest.mark.parametrize("case", LOSSES, ids=case_name)
def test_compiled_loss(case):
    rng = np.random.default_rng(0)
    check_compiled(getattr(nn, case[0])(**case[1]), lambda: loss_data(case, rng, 5))


@pytest.mark.parametrize("case", [c for c in LAYERS if c[0] != "Identity"], ids=case_name)
def test_layers_take_data_as_people_hold_it(case):
    layer = build(case).float().eval()
    x = np.abs(layer_input(case, np.random.default_rng(0), 3)).round()
    expected = layer(x.astype(np.float32))
    assert expected.dtype == np.float32
    forms = [x.tolist(), np.asfortranarray(x, np.float32), x.astype(np.uint8)]
    for form in forms + [x] * bool(list(layer.parameters())):
        assert_allclose(layer(form).tolist(), expected.tolist(), rtol=1e-5, atol=1e-6)
    if list(layer.parameters()):
        assert layer(x).dtype == np.float32


@pytest.mark.parametrize(
    "case", [case for case in LAYERS if "track_running_stats" not in case[2]], ids=case_name
)
def test_layers_take_an_empty_batch(case):
    layer, rng = build(case).eval(), np.random.default_rng(0)
    full, empty = (layer(layer_input(case, rng, batch)) for batch in (2, 0))
    assert empty.shape == (0, *full.shape[1:])
