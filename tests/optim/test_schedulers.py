import json
import math

import pytest

import tinygrad_mlp as tg
from tests.optim.cases import SCHEDULERS
from tinygrad_mlp import nn, optim
from tinygrad_mlp.optim import lr_scheduler as schedulers

FORMULAS = {
    "step": lambda n: 0.5 ** (n // 3),
    "multistep": lambda n: 0.5 ** ((n >= 2) + 2 * (n >= 5)),
    "exponential": lambda n: 0.9**n,
    "cosine": lambda n: 0.01 + 0.99 * (1 + math.cos(math.pi * n / 4)) / 2,
    "linear": lambda n: 0.25 + 0.5 * min(n, 4) / 4,
    "lambda": lambda n: 1 / (2 + n),
    "sequential": lambda n: 0.5 + n / 4 if n < 3 else (1 + math.cos(math.pi * (n - 3) / 6)) / 2,
}


def sgd():
    return optim.SGD([nn.Parameter([0.0])], lr=1)


def rate(opt):
    return opt.param_groups[0]["lr"]


@pytest.mark.parametrize("name", SCHEDULERS)
def test_rates_follow_the_formula_across_saving_and_loading(name):
    opt = sgd()
    scheduler = SCHEDULERS[name](schedulers, opt)
    for epoch in range(14):
        assert [rate(opt)] == scheduler.get_last_lr() == [pytest.approx(FORMULAS[name](epoch))]
        scheduler.step()
        saved = json.loads(json.dumps([opt.state_dict(), scheduler.state_dict()]))
        opt = sgd()
        scheduler = SCHEDULERS[name](schedulers, opt)
        opt.load_state_dict(saved[0])
        scheduler.load_state_dict(saved[1])


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_schedule_inside_a_compiled_step(name):
    opt = sgd()
    (w,), scheduler = opt.param_groups[0]["params"], SCHEDULERS[name](schedulers, opt)

    @tg.compile(strict=True)
    def step():
        opt.zero_grad()
        w.sum().backward()
        opt.step()
        scheduler.step()

    for _ in range(10):
        step()
    assert scheduler.last_epoch == 10
    assert -w.item() == pytest.approx(sum(map(FORMULAS[name], range(10))))


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("exponential", lambda opt, last: schedulers.ExponentialLR(opt, 0.9, last)),
        ("cosine", lambda opt, last: schedulers.CosineAnnealingLR(opt, 4, 0.01, last)),
    ],
)
def test_resuming_by_last_epoch(name, make):
    opt = sgd()
    first = make(opt, -1)
    first.step(), first.step()
    make(opt, 1).step()
    assert rate(opt) == pytest.approx(FORMULAS[name](3))


def test_schedules_chain():
    opt = sgd()
    for scheduler in [schedulers.ExponentialLR(opt, 0.9), schedulers.StepLR(opt, 2, 0.5)] * 2:
        scheduler.step()
    assert rate(opt) == pytest.approx(0.81 * 0.5)


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_plateau(mode, sign):
    opt, rates = sgd(), []
    plateau = schedulers.ReduceLROnPlateau(opt, mode, 0.5, 1, 0.1, cooldown=1, min_lr=0.3)
    for metric in [5, 4, 3.9, math.nan, 4, 4, 4, 1, 4, 4]:
        plateau.step(tg.tensor(sign * metric))
        rates.append(rate(opt))
    assert rates == [1, 1, 1, 0.5, 0.5, 0.5, 0.3, 0.3, 0.3, 0.3]
    assert plateau.best == sign


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda opt: schedulers.StepLR(nn.ReLU(), 1), "optimiser"),
        (lambda opt: schedulers.StepLR(opt, 0), "step_size"),
        (lambda opt: schedulers.StepLR(opt, 1, last_epoch=3), "initial_lr"),
        (lambda opt: schedulers.LinearLR(opt, 0), "start_factor"),
        (lambda opt: schedulers.LambdaLR(opt, [abs, abs]), "2 entries"),
        (lambda opt: schedulers.StepLR(opt, 1).load_state_dict({"gamma": 1}), "step_size"),
        (schedulers.LRScheduler, "get_lr"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        call(sgd())
