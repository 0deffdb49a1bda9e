"""Each case of the catalogue: at second order, copied, compiled, replayed, checked and drawn."""

import copy
import pickle
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_mlp as tg
from tests.nn.catalogue import ATTENTION, CASES, NORMALISED, RECURRENT, ready
from tests.nn.test_properties import check_two_orders
from tinygrad_mlp import nn

each_case = pytest.mark.parametrize("case", CASES, ids=str)
QUICK = [RECURRENT[0], RECURRENT[7], ATTENTION[0], NORMALISED[2]]
each_case_slowly = pytest.mark.parametrize(
    "case", [c if c in QUICK else pytest.param(c, marks=pytest.mark.slow) for c in CASES], ids=str
)


class Whole(nn.Module):
    """A case as one module, with the same random draws in each call, and one result."""

    def __init__(self, case):
        self.inner, self.run, self.arrays = ready(case, tg)
        self.train("spectral" not in case.module)  # whose estimate would move between calls

    def forward(self, *xs):
        return tg.cat([y.flatten() for y in self.run(self.inner, *xs) if y.dtype.kind == "f"])


def assert_same(results, expected):
    for a, b in zip(results, expected, strict=True):
        assert_allclose(a.detach().numpy(), b.detach().numpy(), rtol=1e-9, atol=1e-11, strict=True)


@each_case
def test_two_orders(case):
    whole = Whole(case)
    parameters = {name: p.detach().numpy() for name, p in whole.named_parameters()}

    def function(*tensors):
        tg.manual_seed(0)
        given = dict(zip(parameters, tensors, strict=False))
        if "orthogonal(Linear(4, 5" in case.module:  # its diagonal holds signs, and must stay
            name = "inner.parametrizations.weight.original"
            given[name] = given[name].tril(-1) - tg.eye(5, 4)
        return nn.functional_call(whole, given, tensors[len(parameters) :])

    check_two_orders(function, [*parameters.values(), *whole.arrays], np.random.default_rng(1))


@each_case
def test_copies_and_pickles_work_the_same_and_float32_stays_float32(case):
    module, run, arrays = ready(case, tg)
    results = []
    for each in copy.deepcopy(module), pickle.loads(pickle.dumps(module)), module:
        tg.manual_seed(0)
        results.append(run(each, *map(tg.tensor, arrays)))
    assert not re.search(rb"nn\.(modules|hooks|utils\.computed)", pickle.dumps(module))
    assert_same(results[0] + results[1], results[2] * 2)
    narrow = run(module.float(), *[tg.tensor(a, tg.float32) for a in arrays])
    assert {y.dtype for y in narrow} <= {tg.float32, tg.int64}


def check_steps(case, faster):
    """Results, gradients and buffers agree with eager ones, over calls on new data."""

    def stepper(module):
        def step(*xs):
            module.zero_grad()
            xs = [x.detach().requires_grad_() for x in xs]
            ys = run(module, *xs)
            sum([y.sin().sum() for y in ys if y.requires_grad]).backward()
            return [y.detach() for y in ys] + [x.grad for x in xs]

        return step

    (module, run, _), (twin, *_) = ready(case, tg), ready(case, tg)
    runs, rng = [(module, stepper(module)), (twin, faster(stepper(twin)))], np.random.default_rng(2)
    for call in range(4):
        arrays, seen = case.inputs(rng), []
        for owner, step in runs:
            tg.manual_seed(call)
            results = step(*map(tg.tensor, arrays))
            seen.append([*results, *[p.grad for p in owner.parameters()], *owner.buffers()])
        assert_same(*seen)


@each_case_slowly
def test_compiled(case):
    check_steps(case, tg.compile(strict="pure"))


@each_case_slowly
def test_replayed(case):
    def replayed(step):
        def impure(*xs):
            calls.append(None)
            return step(*xs)

        compiled.append(tg.compile(impure, strict=True))
        return compiled[0]

    calls, compiled = [], []
    check_steps(case, replayed)
    assert len(calls) == 4 and compiled[0].report().way == "replayed"


@each_case_slowly
def test_gradcheck_and_picture(case):
    whole, rng = Whole(case).requires_grad_(False), np.random.default_rng(3)
    directions = case.inputs(rng)

    def along_a_line(t):
        return (
            whole(*[a + t * d for a, d in zip(whole.arrays, directions, strict=True)]).sin().sum()
        )

    t = tg.zeros((), dtype=tg.float64, requires_grad=True)
    assert tg.gradcheck(along_a_line, t).verdict == "ok"
    loss = along_a_line(t).named("total")
    loss.backward()
    assert "total" in tg.draw(loss).text()
