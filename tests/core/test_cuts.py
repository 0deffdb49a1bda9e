"""A tensor may become a plain number for a log, but never on the way to a gradient."""

import logging
import math
import sys
import warnings
from math import sqrt
from types import SimpleNamespace

import numpy as np
import pytest

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp import nn
from tinygrad_mlp.core.cuts import DroppedGradient


def filled(w):
    array = np.zeros(2)
    for i in range(2):
        array[i] = 2 * w[i]
    return array


def scaled(w, factor):
    return (w * factor).sum()


def by_a_buffer(w):
    array = np.zeros((2, 2))
    array[0][1] += w[0]
    derived = np.exp(array.T).sum(0)
    return (tg.from_numpy(derived) * w).sum()


def by_a_variable(w):
    a, b = 2 * math.exp(w[0]), 3
    c = -a if b else a
    return (c * w).sum()


def by_an_attribute(w):
    state = SimpleNamespace(parts={"sizes": []})
    for x in w:
        state.parts["sizes"].append(sqrt(x))
    return F.mse_loss(w, target=np.array(state.parts["sizes"]))


def by_a_list(w):
    turn = tg.tensor([[w[0].cos(), -w[0].sin()], [w[0].sin(), w[0].cos()]])
    return (turn.float() @ w).sum()


class Model(nn.Module):
    def __init__(self, w):
        self.gain = math.exp(w[0])

    def forward(self, w, array):
        return (w * array * self.gain).sum()


class Outer(Model):
    def __init__(self, w):
        super().__init__(w.detach())
        self.parts, self.cache = [Model(w.detach())], np.zeros(2)

    def set_level(self, *, level):
        self._level = 2 * level

    @property
    def level(self):
        return self._level

    def remember(self, w):
        row = self.cache
        row[0] = w[0]

    def recall(self, w):
        return w @ self.cache

    def forward(self, *args, **kwargs):
        return self.parts[0](*args, **kwargs)


def by_a_setter(w):
    model = Outer(w)
    model.set_level(level=math.exp(w[0]))
    return w.sum() * model.level


def by_two_methods(w):
    model = Outer(w)
    model.remember(w)
    return model.recall(w)


def fill(w, out):
    out["first"][0] = w[0]


def weigh(w, parts):
    return w @ parts["first"]


def by_an_argument(w):
    parts = {"first": np.zeros(2)}
    fill(w, parts)
    return weigh(w, parts)


def by_a_closure(w):
    size = math.exp(w[0])
    return w @ np.array([size * i for i in range(2)])


def by_a_global(w):
    global SIZE
    SIZE = math.exp(w[0])
    return times_size(w)


def times_size(w):
    return w.sum() * SIZE


def by_a_function_in_a_variable(w, function=scaled):
    return function(w, factor=math.exp(w[0]))


def by_a_handler(w):
    parts = {}
    parts["size"] = math.exp(w[0])
    try:
        return parts["absent"]
    except KeyError:
        return sum(w.sum() * x for x in parts.values())


def by_a_buffer_of_a_module(w):
    module = nn.Module()
    module.register_buffer("offset", tg.tensor(math.exp(w[0])))
    return w.sum() + module.offset


def by_shared_memory(w):
    array = np.zeros(2)
    shared = tg.from_numpy(array)
    array[0] = w[0]
    return (w * shared).sum()


def by_a_loop_over_layers(w):
    x = filled(w)
    for layer in lambda x: w * x, tg.sum:
        x = layer(x)
    return x


LOSSES = [
    by_a_handler,
    by_a_buffer_of_a_module,
    by_shared_memory,
    by_a_loop_over_layers,
    by_a_setter,
    by_two_methods,
    by_an_argument,
    by_a_closure,
    by_a_global,
    by_a_function_in_a_variable,
    lambda w: Model(w)(w, 1),
    lambda w: Model(w.detach())(w, filled(w)),
    lambda w: Outer(w)(w, array=filled(w)),
    by_a_buffer,
    by_a_variable,
    by_an_attribute,
    by_a_list,
    lambda w: math.exp(w[0]) * w[0],
    lambda w: np.float64(w[0]) * w[1],
    lambda w: w.sum() + sum(math.sin(x) for x in w),
    lambda w: w.sum() * max([math.sin(x) for x in w]),
    lambda w: w @ filled(w),
    lambda w: scaled(w, filled(w)),
    lambda w: nn.Linear(2, 1)(filled(w)).sum(),
    lambda w: w.new_tensor([w[1], w[0]]) @ w,
    lambda w: tg.Tensor([w[0], w[1]]).sum() + w[0],
]


def weights():
    return tg.tensor([1.0, 2.0], requires_grad=True)


@pytest.mark.parametrize(
    "prepare",
    [lambda f: f, *[pytest.param(f, marks=pytest.mark.slow) for f in (tg.compile, tg.checkpoint)]],
)
@pytest.mark.parametrize("loss", LOSSES)
def test_a_number_that_comes_back_into_the_loss_is_refused(loss, prepare):
    loss, w = prepare(loss), weights()
    for _ in range(3):
        with pytest.raises(DroppedGradient, match=r"test_cuts.py:\d+ .* used at .*test_cuts.py"):
            loss(w).backward()
    assert w.grad is None


@pytest.mark.parametrize("loss", LOSSES)
def test_a_transform_refuses_it_too(loss):
    with pytest.raises((DroppedGradient, RuntimeError), match=r"be lost|drop its gradient"):
        tg.grad(loss)(weights())


def test_only_a_gradient_that_the_number_depends_on_is_refused():
    w, other = weights(), weights()
    loss = (math.log(w[1]) * other * w).sum()
    assert tg.autograd.grad(loss, other)[0].tolist() == pytest.approx([math.log(2), math.log(4)])
    with pytest.raises(DroppedGradient):
        tg.autograd.grad(loss, w)


def test_the_loss_of_an_earlier_step_may_weigh_this_one():
    w, losses = weights(), np.ones(3)
    for step in range(3):
        losses[step] = loss = w.sum() / losses[step - 1]
        (gradient,) = tg.autograd.grad(loss, w)
    assert gradient.tolist() == [1, 1]


def report(w, losses):
    print(f"{losses[-1]:.2f}")
    return w * 1


def test_logs_and_constants_that_were_asked_for_are_left_alone():
    w, history = weights(), {"loss": np.ones(3), "x": np.ones(2)}
    after = np.ones(3)
    with warnings.catch_warnings(action="error"):
        for epoch in range(3):
            loss = (report(w, after) * history["x"]).sum() * (after[epoch - 1] > 0)
            perplexity = math.exp(loss)
            if not math.isnan(loss) and perplexity > 1:
                loss = loss / float(loss) * w[0].item() * len([perplexity])
            perplexity = 3
            loss = loss * perplexity * after[epoch - 1] / history["loss"][epoch - 1]
            history["loss"][epoch] = loss
            loss.backward()
            after[epoch] = loss
        assert tg.tensor([loss, loss]).tolist() == [3, 3]
        (2 * tg.tensor([w[0], w[1]], requires_grad=True)).sum().backward()
    assert w.grad.tolist() == pytest.approx([3, 3])
    assert history["loss"].tolist() == after.tolist() == [3, 3, 3]


class Meter:
    def __init__(self):
        self.sum, self.values, self.on_change = 0, [], print

    def update(self, value):
        self.sum += value
        self.values.append(value)
        self.on_change(f"{value}")

    def mean(self):
        return self.sum / len(self.values)


def test_a_log_may_go_through_methods_and_libraries():
    w, meter, model = weights(), Meter(), Model(weights().detach())
    with warnings.catch_warnings(action="error"):
        for _ in range(2):
            perplexity = math.exp(model(w, 1))  # as when a validation is not under no_grad
            meter.update(perplexity)
            logging.getLogger("job").debug("%f %f", perplexity, meter.mean())
            (model(w, 2) + w.sum() * 0.5 + tg.mean(w) * 2 + w.mean() * 2).backward()
    assert w.grad.tolist() == pytest.approx([4 * math.e + 5] * 2)


class Patience:
    def __call__(self, loss):
        self.best = loss


class Trainer:
    def __init__(self):
        self.w, self.meter = weights(), Meter()
        self.scheduler = tg.optim.lr_scheduler.ReduceLROnPlateau(tg.optim.SGD([self.w]))

    def step(self, batch):
        return self.update(batch)

    def update(self, batch):
        return (self.w * batch).sum()

    def run(self, on_epoch):
        perplexity = math.exp(self.step(1))
        self.scheduler.step(perplexity)
        self.meter.update(perplexity)
        on_epoch(perplexity)
        stop = Patience()
        stop(perplexity)
        self.step(2).backward()
        return self.w.grad


def test_a_method_is_not_taken_for_its_namesake():
    assert Trainer().run(print).tolist() == [2, 2]


def test_a_program_for_pytorch_gets_pytorchs_gradient(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", tg)
    w = weights()
    with pytest.warns(UserWarning, match="gradient would be lost"):
        (w @ filled(w)).backward()
    assert w.grad.tolist() == [2, 4]


def test_the_checker_still_gives_its_report():
    assert tg.gradcheck(by_a_variable, weights(), raise_exception=False).verdict == "wrong"


@pytest.mark.parametrize("convert", [tg.tensor, tg.Tensor, tg.FloatTensor, tg.ones(1).new_tensor])
def test_an_array_that_becomes_a_tensor_under_a_transform_keeps_its_gradient(convert):
    assert tg.grad(lambda x: convert(x).square().sum())(np.ones(2)).tolist() == [2, 2]


def test_it_cannot_become_a_leaf():
    with pytest.raises(DroppedGradient):
        tg.grad(lambda x: tg.tensor(x, requires_grad=True).sum())(np.ones(2))


def test_the_order_of_a_norm_gets_a_gradient_even_at_2():
    assert tg.gradcheck(lambda p: tg.tensor([1.0, -2.0, 0.0]).norm(p), tg.tensor(2.0))
