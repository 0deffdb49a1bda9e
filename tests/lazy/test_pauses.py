"""What goes on without ending a stretch: writes, lookups, Functions and users' update rules."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tests.lazy.loops import Halved, Scaled, replaying
from tests.lazy.test_effects import Job, both_ways
from tinygrad_mlp import nn, optim
from tinygrad_mlp.utils.data import DataLoader


def clipped(job):
    F.cross_entropy(job.model(job.x), (job.y * 1.0).long()).backward()
    nn.utils.clip_grad_norm_(job.model.parameters(), 0.1)


def filled(job):
    rows, logits = tg.zeros(6, 3), job.model(job.x)
    for i in range(6):
        rows[i] = logits[i] * i
    rows[tg.tensor([1, 2])] = logits[0]
    with tg.no_grad():
        weights = logits.exp()
        weights[:, 0] = 1
    (rows * weights).square().mean().backward()


def looked_up(job):
    (job.model(job.x) * tg.arange(4.0)[tg.randint(0, 4, (6, 3))]).mean().backward()


def through_functions(job):
    logits = job.model(job.x)
    (Halved.apply(Halved.apply(logits)) * logits).mean().backward()


class Lion(optim.Optimizer):
    elementwise, decay = True, 0.01

    def __init__(self, params, lr):
        super().__init__(params, dict(lr=lr))

    def initial_state(self, group):
        return {"trend": 0}

    def update(self, param, grad, state, group):
        param -= group["lr"] * np.tanh(9 * state["trend"] + grad)
        state["trend"] += self.decay * (grad - state["trend"])


def plainly(job):
    job.loss().backward()


@pytest.mark.parametrize(
    ("differentiate", "optimizer"),
    [(f, optim.SGD) for f in (clipped, filled, looked_up, through_functions)]
    + [(plainly, Lion), (plainly, Scaled)],
)
def test_a_step_is_one_native_stretch(differentiate, optimizer):
    def story():
        job = Job(optimizer)
        for _ in range(8):
            logs[-1].clear()
            job.optimizer.zero_grad()
            differentiate(job)
            job.optimizer.step()
        return job

    logs = [{}]
    expected = story()
    with replaying(patience=1) as replayer:
        logs.append(replayer.log)
        job = story()
        assert list(replayer.log.values()) == [True]
    assert_allclose(job.weights(), expected.weights(), rtol=2e-4, atol=1e-6)


def test_groups_with_other_state_are_all_updated_natively():
    def grouped(params, lr):
        first, *others = params
        return optim.Adam([{"params": [first], "amsgrad": True}, {"params": others}], lr)

    job = Job(grouped)
    with replaying(patience=1) as replayer:
        job.run(5)
        replayer.log.clear()
        job.step()
    assert [(end.function, native) for end, native in replayer.log.items()] == [(None, True)] * 2


def test_the_writes_after_an_op_that_fails_are_undone_and_those_before_it_stay():
    before, after, table = tg.zeros(3), tg.zeros(3), tg.arange(3.0)
    view, w = after[1:], tg.ones(3, requires_grad=True)

    def step(scale):
        before.add_(table[(table * 1).long()])
        picked = table[(table * scale).long()]
        after.add_(table * w.detach())
        after.add_(picked * w)
        after.tolist()
        after.detach_()

    with replaying(patience=1):
        for _ in range(4):
            step(1)
        with pytest.raises(IndexError):
            step(5)
        assert (before.tolist(), after.tolist()) == ([0, 5, 10], [0, 8, 16])
        assert (view.tolist(), after.requires_grad) == ([8, 16], False)


WRITES = {
    "draw": lambda held, n: tg.randn(3),
    "seed": lambda held, n: tg.manual_seed(n),
    "count": lambda held, n: held.count.add_(1),
    "count twice": lambda held, n: held.count.add_(1).mul_(2),
    "fill": lambda held, n: held.small.fill_(n),
    "item": lambda held, n: held.small.__setitem__(1, n),
    "view": lambda held, n: held.small[1:].fill_(n),
    "fill, then add": lambda held, n: held.small.fill_(n).add_(held.weight.detach().exp()),
    "add, then fill": lambda held, n: held.small.add_(held.weight.detach().exp()).fill_(n),
    "row of a large tensor": lambda held, n: held.large.__setitem__(n, 1.0),
    "lent memory": lambda held, n: held.lent.fill_(n),
    "parameter": lambda held, n: held.weight.data.fill_(n),
    "new data": lambda held, n: setattr(held.weight, "data", held.weight.data * 2),
    "optimiser": lambda held, n: held.optimizer.step(),
    "optimiser of aliases": lambda held, n: held.aliased.step(),
    "shuffling": lambda held, n: list(DataLoader(range(4), shuffle=True)),
    "pure function": lambda held, n: held.double(held.count),
    "lent afterwards": lambda held, n: setattr(held, "loan", held.small.fill_(n).numpy()),
    "batch norm": lambda held, n: held.norm(held.small[:, None] + n),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_no_kind_of_write_outlasts_an_earlier_op_that_fails(write):
    def story():
        tg.manual_seed(0)
        held = SimpleNamespace(
            count=tg.tensor(0),
            small=tg.arange(3.0),
            large=tg.zeros(8, 5000),
            lent=tg.from_numpy(np.zeros(3)),
            weight=tg.ones(3, requires_grad=True),
            norm=nn.BatchNorm1d(1),
        )
        held.weight.grad, held.optimizer = tg.ones(3), optim.SGD([held.weight], 0.1)
        shared = tg.zeros(3)
        aliases = [nn.Parameter(shared[:2]), nn.Parameter(shared[1:])]
        aliases[0].grad = aliases[1].grad = tg.ones(2)
        held.aliased = optim.SGD(aliases, 0.1)
        held.double = tg.compile(lambda count: count.add_(1).mul_(2))
        states, scale = [], tg.ones(3)
        for n in range(8):
            with pytest.raises(ValueError, match="scale") if n == 5 else nullcontext():
                law = tg.distributions.Normal(scale, scale * (-1.0 if n == 5 else 1.0))
                write(held, n)
                law.entropy().tolist()
            tensors = held.count, held.small, held.large.sum(1), held.lent, held.weight, shared
            states.append([x.tolist() for x in (*tensors, *held.norm.buffers())])
            states[-1].append(tg.get_rng_state().item())
        return states

    expected = story()
    with replaying(patience=1) as replayer:
        replayer.log = None  # as under accelerate(), where a compiled function runs by itself
        states = story()
    for state, wanted in zip(states, expected, strict=True):
        assert state.pop() == wanted.pop()
        assert_allclose(np.hstack(state), np.hstack(wanted), rtol=1e-5)


def test_a_write_at_a_bad_index_raises_on_its_own_line():
    with replaying(patience=1):
        for last in 1, 1, 1, 1, 1, 3:
            x, index = tg.ones(3).exp(), tg.tensor([0, last])
            if last == 3:
                with pytest.raises(IndexError):
                    x[index] = 0
            else:
                x[index] = 0
            assert (x == 0).sum().item() == 2 * (last == 1)


class Counting(Lion):
    calls = 0

    def update(self, param, grad, state, group):
        self.calls += 1
        super().update(param, grad, state, group)


class Branching(Scaled):
    calls = 0

    def update(self, param, grad, state, group):
        if state["step"] % 3 == 0:
            self.calls += 1
            param -= grad


class Standardising(Scaled):
    def update(self, param, grad, state, group):
        param -= group["lr"] * grad / grad.std()


class Noisy(Scaled):
    def update(self, param, grad, state, group):
        param -= group["lr"] * (grad + np.asarray(tg.randn(param.shape)))


class Remembering(Scaled):
    def update(self, param, grad, state, group):
        state["sum"] = state.get("sum", 0) + grad
        param -= group["lr"] * state["sum"]


class Peeking(Scaled):
    def update(self, param, grad, state, group):
        param -= group["lr"] * grad * float(group["params"][-1].detach()[0])


@pytest.mark.parametrize("rule", [Counting, Branching, Standardising, Noisy, Remembering, Peeking])
def test_a_rule_whose_python_matters_runs_on_every_step(rule):
    def story():
        job = Job(rule)
        job.run(14)
        return [*job.weights(), getattr(job.optimizer, "calls", 0)]

    both_ways(story)


def test_a_setting_that_is_an_array_may_change_in_place():
    def story():
        momentum = np.array(0.9, np.float32)
        job = Job(lambda params, lr: tg.optim.SGD(params, lr, momentum))
        job.run(6)
        momentum /= 2
        return job.run(4)

    both_ways(story)


def test_a_rule_that_is_skipped_follows_all_that_it_can_read(monkeypatch):
    def story():
        job, other = Job(Lion), Job(Lion)
        other.optimizer.decay = 0.3
        for change in [
            lambda: None,
            lambda: job.optimizer.param_groups[0].update(lr=0.03),
            lambda: monkeypatch.setattr(Lion, "decay", 0.5),
            lambda: setattr(job.optimizer, "decay", 0.1),
            monkeypatch.undo,
        ]:
            change()
            job.run(5), other.run(5)
        return [*job.weights(), *other.weights()]

    both_ways(story)
