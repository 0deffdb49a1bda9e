import itertools
import json
import math

import pytest

import tinygrad_mlp as tg
from tests.optim.cases import CYCLES, SCHEDULERS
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
    "constant": lambda n: 0.25 if n < 4 else 1,
    "multiplicative": lambda n: 1 / (n + 1),
    "polynomial": lambda n: max(1 - n / 10, 0) ** 2,
    "chained": lambda n: (0.5 if n < 2 else 1) * 0.5 ** (n // 3),
    "restarts": lambda n: (
        0.01 + 0.99 * math.sin(math.pi * (n + 2) / 2 ** int(math.log2(n + 2)) / 2) ** 2
    ),
    "cyclic": lambda n: 0.1 + 0.4 * [0, 1, 0.5][n % 3] / 2 ** (n // 3),
    "one cycle": lambda n: 0.1 + n / 10 if n < 5 else 0.5 - (0.5 - 1e-5) * (n - 4) / 15,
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


def nested(s, opt):
    inner = s.SequentialLR(opt, [s.LinearLR(opt, 0.1, 1, 3), s.CosineAnnealingLR(opt, 5)], [3])
    return [s.SequentialLR(opt, [inner, s.ExponentialLR(opt, 0.5)], [7])]


SETS = {name: lambda s, opt, make=make: [make(s, opt)] for name, make in SCHEDULERS.items()} | {
    "nested": nested,
    "chained": lambda s, opt: [s.LinearLR(opt, 0.1), s.StepLR(opt, 2), s.LinearLR(opt, 0.5, 1, 9)],
    "plateau": lambda s, opt: [s.LinearLR(opt, 0.1), s.ReduceLROnPlateau(opt, patience=1)],
}
ORDERS = ["make optimizer scheduler", "make scheduler optimizer", "optimizer make scheduler"]


def two_groups():
    return optim.SGD([{"params": [nn.Parameter([0.0])], "lr": lr} for lr in (1, 0.3)], lr=1)


def run(opt, chain, epochs):
    rates = []
    for _ in range(epochs):
        rates.append([group["lr"] for group in opt.param_groups])
        for scheduler in chain:
            scheduler.step(*[1.0] * isinstance(scheduler, schedulers.ReduceLROnPlateau))
    return rates


@pytest.mark.parametrize("order", [*ORDERS, "make scheduler"])
@pytest.mark.parametrize("name", SETS)
def test_any_order_of_making_and_loading_gives_the_runs_own_rates(name, order):
    for epochs, by_hand in itertools.product([0, 1, 3, 4, 8], {False, order in ORDERS}):
        opt = two_groups()
        chain = SETS[name](schedulers, opt)
        run(opt, chain, epochs)
        if by_hand:
            opt.param_groups[1]["lr"] = 0.123
        saved = json.loads(json.dumps([part.state_dict() for part in (opt, *chain)]))
        expected, opt = run(opt, chain, 8), two_groups()
        for action in order.split():
            if action == "make":
                chain = SETS[name](schedulers, opt)
            elif action == "optimizer":
                opt.load_state_dict(saved[0])
            else:
                for scheduler, state in zip(chain, saved[1:], strict=True):
                    scheduler.load_state_dict(state)
        assert run(opt, chain, 8) == expected


def test_loading_leaves_a_rate_that_was_chosen_since():
    opt = sgd()
    first = schedulers.LinearLR(opt, 0.5)
    run(opt, [first], 5)
    second = schedulers.LinearLR(opt, 0.25)  # a new warm-up, from the current rate
    second.load_state_dict(second.state_dict())
    assert rate(opt) == pytest.approx(0.25)
    opt.param_groups[0]["lr"] = 7
    second.load_state_dict(first.state_dict())
    assert rate(opt) == 7
    opt = optim.SGD([nn.Parameter([0.0])], lr=4)
    schedulers.LinearLR(opt, 0.5).load_state_dict(first.state_dict())
    assert rate(opt) == 2


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_schedule_inside_a_compiled_step(name):
    opt = sgd()
    (w,), scheduler = opt.param_groups[0]["params"], SCHEDULERS[name](schedulers, opt)

    @tg.compile(strict="pure")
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


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_step_to_a_given_epoch(name):
    opt = sgd()
    scheduler = SCHEDULERS[name](schedulers, opt)
    for epoch in 0, 1, 5, 5, 2, 9:
        scheduler.step(epoch)
        assert rate(opt) == pytest.approx(FORMULAS[name](epoch))


def test_only_warm_restarts_take_a_fraction_of_an_epoch():
    restarts = SCHEDULERS["restarts"](schedulers, sgd())
    restarts.step(2.5)
    assert restarts.get_last_lr() == [pytest.approx(FORMULAS["restarts"](2.5))]
    restarts.step()
    assert restarts.get_last_lr() == [pytest.approx(FORMULAS["restarts"](3.5))]
    with pytest.raises(ValueError, match="Only ReduceLROnPlateau takes a loss"):
        schedulers.StepLR(sgd(), 2).step(0.37)


def test_a_subclass_that_overrides_step_is_stepped_when_it_is_made():
    class Inverse(schedulers._LRScheduler):
        def step(self, epoch=None):
            self.last_epoch += 1
            self.optimizer.param_groups[0]["lr"] = 1 / (self.last_epoch + 2)

    assert rate(Inverse(sgd()).optimizer) == 0.5


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("kind", [optim.SGD, optim.Adam])
def test_a_cycled_momentum_needs_one_program(kind, inside):
    def run(prepare):
        w = nn.Parameter(tg.tensor([1.0, -2.0], tg.float64))
        opt = kind([w])
        scheduler = CYCLES["one cycle"](schedulers, opt)

        @prepare
        def step():
            opt.zero_grad()
            (w**4).sum().backward()
            opt.step()
            if inside:
                scheduler.step()

        for _ in range(30):
            step()
            if not inside:
                scheduler.step()
        with pytest.raises(ValueError, match="all its 30 steps"):
            scheduler.step()
        return w.tolist(), step

    compiled, step = run(tg.compile(strict="pure"))
    assert compiled == pytest.approx(run(lambda f: f)[0], rel=1e-12)
    assert len(step._on_arguments.programs) == 1


def test_a_loaded_cycle_has_its_momentum():
    first, second = (schedulers.OneCycleLR(optim.Adam([nn.Parameter([0.0])]), 1, 10) for _ in "ab")
    first.step(), first.step()
    second.load_state_dict(first.state_dict())
    group = second.optimizer.param_groups[0]
    assert (group["lr"], *group["betas"]) == pytest.approx((1, 0.85, 0.999))
