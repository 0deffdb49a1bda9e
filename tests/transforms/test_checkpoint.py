"""checkpoint changes the memory that a graph takes, and nothing else."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from numpy.testing import assert_allclose

import tinygrad_mlp as tg
from tests.graphs import programs
from tinygrad_mlp import nn


@settings(max_examples=30)
@given(programs(kinks=True, writes=True))
def test_random_programs_to_second_order(program):
    def derivatives(values):
        leaves = program.tensors()
        loss = sum(y.sin().sum() for y in values(*leaves))
        first = tg.autograd.grad(loss, leaves, create_graph=True)
        return [loss, *first, *tg.autograd.grad(sum((g * g).sum() for g in first), leaves)]

    pairs = zip(
        derivatives(tg.checkpoint(program.values)), derivatives(program.values), strict=True
    )
    for found, expected in pairs:
        assert_allclose(found.numpy(), expected.numpy(), rtol=1e-9, atol=1e-9)


def test_parameters_draws_and_statistics_are_as_without():
    def train(call):
        tg.manual_seed(0)
        block = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Tanh())
        x = np.arange(15.0).reshape(5, 3) ** 0.5
        loss = call(block, x).square().sum()
        block.eval()  # none of this may reach the second run
        block[0].weight.data.zero_()
        x[:] = tg.rand(()).item()
        loss.backward()
        return [tg.rand(2), *[p.grad for p in block.parameters()], *block.buffers()]

    for found, expected in zip(train(tg.checkpoint), train(lambda f, x: f(x)), strict=True):
        assert_allclose(found.numpy(), expected.numpy(), atol=1e-6)


def test_it_keeps_nothing_in_between():
    def block(x):
        for _ in range(20):
            x = x.sin()
        return x

    def kept(function):
        x = tg.ones(50_000, requires_grad=True)
        tracemalloc.start()
        y = function(x)
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert y.requires_grad
        return size / x.numpy().nbytes

    assert kept(tg.checkpoint(block)) < 1.5 and kept(block) > 20


def test_results_of_any_form():
    x = tg.tensor([1.0, 2.0], requires_grad=True)

    def block(x, *, scale):
        y = x * scale
        y.register_hook(lambda g: 10 * g)
        return {"y": y, "again": y, "wide": y.double().sum(), "x": x, "i": x.argmax(), "s": "text"}

    found = tg.checkpoint(block, x, scale=2, use_reentrant=False)
    assert found["x"] is x and found["y"] is found["again"] and found["s"] == "text"
    assert (found["y"].dtype, found["wide"].dtype, found["i"].item()) == ("f", "d", 1)
    (found["y"][0] + found["wide"]).backward()
    assert x.grad.tolist() == [40, 20]


def test_it_nests_and_is_a_plain_call_where_there_is_nothing_to_save():
    cube = tg.checkpoint(lambda x: x * tg.checkpoint(tg.square, x))
    assert tg.vmap(tg.grad(cube))(np.array([1.0, 2.0])).tolist() == [3, 12]
    assert tg.hessian(lambda x: cube(x).sum())(np.array([1.0, 2.0])).tolist() == [[6, 0], [0, 12]]
    assert tg.jvp(cube, (2.0,), (1.0,))[1].item() == 12
    assert not cube(tg.ones(1)).requires_grad
    with tg.no_grad():
        assert not cube(tg.ones(1, requires_grad=True)).requires_grad


def test_the_reentrant_form_is_refused():
    with pytest.raises(ValueError, match="use_reentrant"):
        tg.checkpoint(tg.sin, tg.ones(1), use_reentrant=True)


def test_a_tensor_that_is_stored_away_gets_its_whole_gradient():
    x, kept = tg.ones(2, requires_grad=True), []

    def function(x):
        kept.append(2 * x)
        return kept[0].square()

    y = tg.checkpoint(function, x)
    kept[0].retain_grad()
    kept[0].register_hook(tg.neg)
    (y + kept[0]).sum().backward()
    assert kept[0].grad.tolist() == [-5, -5] and x.grad.tolist() == [-10, -10]


def test_a_primitive_that_does_not_repeat_itself_is_refused():
    noise = iter([1.0, 2.0])
    noisy = tg.primitive(lambda x: x + next(noise))
    noisy.defvjp(lambda g, out, x: g)
    y = tg.checkpoint(lambda x: noisy(x).exp(), tg.ones((), requires_grad=True))
    with pytest.raises(ValueError, match="other values this time"):
        y.backward()
