"""Compiled and eager pieces of a training loop, mixed in any order on one model."""

import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tinygrad_mlp as tg
from tests.compiler.test_promises import same_both_ways, story
from tinygrad_mlp import nn, optim
from tinygrad_mlp.trace.journal import Journal


class Loop:
    def __init__(self, prepare):
        self.model = nn.Linear(3, 2)
        self.optimizer = optim.SGD(self.model.parameters(), lr=0.1, momentum=0.5)
        self.x, self.kept = tg.randn(4, 3), []
        self.compiled = {name: prepare(getattr(self, name)) for name in PIECES}

    def backward(self):
        self.model(self.x).tanh().mean().backward()

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def clear(self):
        self.optimizer.zero_grad(set_to_none=False)

    def whole(self):
        self.optimizer.zero_grad()
        self.backward()
        self.optimizer.step()

    def keep(self, how):
        if (grad := self.model.weight.grad) is not None:
            self.kept.append(
                grad if how == "tensor" else grad[0] if how == "view" else grad.numpy()
            )

    def do(self, action):
        kind, name = action
        if kind == "keep":
            self.keep(name)
        else:
            self.compiled[name]() if kind == "compiled" else getattr(self, name)()
        return [(p.clone(), p.grad is None or p.grad.tolist()) for p in self.model.parameters()]


PIECES = ["backward", "update", "clear", "whole"]
ACTIONS = [
    *[(kind, name) for kind in ("compiled", "compiled", "compiled", "eager") for name in PIECES],
    *[("keep", how) for how in ("tensor", "view", "array")],
]


@pytest.mark.filterwarnings("ignore:step.. changed nothing", "ignore:These gradients include")
@settings(max_examples=40)
@given(st.lists(st.sampled_from(ACTIONS), min_size=2, max_size=6))
def test_any_cycle_of_pieces(cycle):
    def looping(prepare):
        loop = Loop(prepare)
        yield from map(loop.do, cycle * 4)
        yield loop.kept

    same_both_ways(looping)


@pytest.mark.parametrize("cycle", [["backward"] * 3 + ["update"], ["whole", "backward"]])
def test_programs_that_take_turns_need_no_rebinding(cycle, monkeypatch):
    loop = Loop(functools.partial(tg.compile, strict="pure"))
    for name in cycle * 4:
        loop.compiled[name]()
    monkeypatch.setattr("tinygrad_mlp.compiler.runtime.binding.Binding.bind", None)
    before = loop.model.weight.tolist()
    for name in cycle * 2:
        loop.compiled[name]()
    assert loop.model.weight.tolist() != before


@pytest.mark.parametrize("piece", ["backward", "whole"])
def test_eager_code_that_reads_gradients_causes_no_rebinding(piece, monkeypatch):
    loop = Loop(functools.partial(tg.compile, strict="pure"))

    def cycle():
        loop.compiled[piece]()
        loop.keep("tensor")
        nn.utils.clip_grad_norm_(loop.model.parameters(), 0.01)
        if piece == "backward":
            loop.update()
        return loop.kept[-1].tolist()

    seen = [cycle() for _ in range(4)]
    monkeypatch.setattr("tinygrad_mlp.compiler.runtime.binding.Binding.bind", None)
    seen += [cycle() for _ in range(3)]
    assert [grad.tolist() for grad in loop.kept] == seen
    assert seen[-1] != seen[-2]


@story()
def test_gradients_that_only_a_graph_or_a_journal_holds(prepare):
    loop = Loop(prepare)
    step, weight = loop.compiled["whole"], loop.model.weight
    for _ in range(3):
        step()
    (weight**3).sum().backward(create_graph=True)
    total = weight.grad
    step(), step()
    yield total, tg.autograd.grad(total.sum(), weight)
    with Journal() as journal:
        journal.save_grad(weight._node)
        step()
    yield weight.grad


@story()
def test_a_returned_gradient_that_goes_on_adding_up(prepare):
    loop = Loop(prepare)
    f = prepare(lambda: loop.backward() or loop.model.weight.grad)
    for _ in range(3):
        loop.compiled["backward"]()
        grads = [f(), f()]
        yield grads, grads[0] is loop.model.weight.grad
        loop.compiled["update"]()
        yield grads


@story()
def test_results_whose_history_starts_within_the_call(prepare):
    w = tg.randn(3, requires_grad=True)
    of_argument = prepare(lambda x: (x.requires_grad_() ** 2).sum())
    of_nothing = prepare(lambda: tg.ones(2, requires_grad=True).sum() * 2)
    enabled = prepare(tg.enable_grad(lambda: (w * w).sum()))
    for _ in range(3):
        x = tg.randn(3)
        with tg.no_grad():
            recorded = enabled()
        for result in (of_argument(x), of_nothing(), recorded):
            result.backward()
        yield x.grad, w.grad
