"""The first trace of a large call leaves its arrays blank, and nobody can tell."""

import threading
import tracemalloc
import types

import numpy as np
import pytest

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp import nn
from tinygrad_mlp.compiler.frontend import rehearsal


@pytest.fixture(autouse=True)
def blanks(monkeypatch):
    """Rehearse even small calls, and count the blank results."""
    made, blank_result = [], rehearsal.blank_result

    def counted(*args):
        made.append(blank_result(*args))
        return made[-1]

    monkeypatch.setattr(rehearsal, "LEAST_ELEMENTS", 2)
    monkeypatch.setattr(rehearsal, "LEAST_LATER", 2)
    monkeypatch.setattr(rehearsal, "blank_result", counted)
    others = [thread.name for thread in threading.enumerate()[1:]]  # such as the test runner's
    monkeypatch.setattr(rehearsal, "_HARMLESS_THREADS", (*rehearsal._HARMLESS_THREADS, *others))
    return lambda: sum(x is not None for x in made)


EFFECTS = [
    "pass",
    "scheduler.step()",
    "box.count += 1",
    "box.last = h",
    "del box.count; box.count = 7",
    "log.append(h.detach())",
    "log[:] = [h.detach(), *log[1:]]",
    "table[len(table)] = h.detach()",
    "table['a'] = table.pop('a') + 1",
    "extra.append(h.detach())",
    "global total; total = total + h.detach()",
    "Config.seen = h.detach()",
    "h = h * 2 if h.sum() > 0 else h * 3",
    "h = h[h > 0]",
    "model.eval(); h = h + model(x); model.train()",
    "h = Twice.apply(h)",
    "try: box.count += float(h.sum())\n    except BaseException: pass",
]


class Twice(tg.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, g):
        return g * 2


def outcome(effect, prepare):
    tg.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout())
    optimizer = tg.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    names = dict(model=model, optimizer=optimizer, box=types.SimpleNamespace(count=0), total=0)
    names |= dict(log=[1, 2], table={"a": 1, "b": 2}, Twice=Twice, Config=type("Config", (), {}))
    names["scheduler"] = tg.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    lines = "optimizer.zero_grad()", "h = model(x)", effect, "(loss := (h * h).mean()).backward()"
    exec("\n    ".join(["def step(x, extra):", *lines, "optimizer.step()", "return loss"]), names)
    step, x, extra = prepare(names["step"]), tg.randn(5, 3), []
    losses = [step(x, extra).item() for _ in range(3)]
    held = [*names["log"], *names["table"].values(), *vars(names["box"]).values(), *extra]
    held += names["total"], getattr(names["Config"], "seen", 0), *model.state_dict().values()
    return list(names["table"]), [losses, *[tg.as_tensor(x).detach().numpy() for x in held]]


@pytest.mark.filterwarnings("ignore:.*scheduler")
@pytest.mark.parametrize(
    "effect", [*EFFECTS[:3], *[pytest.param(x, marks=pytest.mark.slow) for x in EFFECTS[3:]]]
)
def test_each_effect_happens_once_and_with_the_real_values(blanks, effect):
    (keys, got), (expected_keys, expected) = (
        outcome(effect, tg.compile),
        outcome(effect, lambda f: f),
    )
    assert blanks()
    assert keys == expected_keys
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5)


def test_an_error_that_depends_on_values_is_raised_and_one_on_blanks_is_not(blanks):
    factor = tg.compile(lambda x: tg.linalg.cholesky(x * 4))
    assert factor(tg.eye(2)).tolist() == [[2, 0], [0, 2]]
    with pytest.raises(IndexError):
        tg.compile(lambda x, i: x[i + 5])(tg.ones(3), tg.tensor([0, 1]))
    assert blanks()


def test_no_other_thread_can_see_a_blank(blanks):
    done = threading.Event()
    threading.Thread(target=done.wait, name="reader").start()
    try:
        assert tg.compile(lambda x: (x + 1) * 2 - 1)(tg.ones(4)).tolist() == [3] * 4
    finally:
        done.set()
    assert blanks() == 1  # which was not used


def test_the_first_call_of_attention_holds_no_scores():
    attention = tg.compile(tg.grad(lambda q: F.scaled_dot_product_attention(q, q, q).sum()))
    attention(tg.randn(4, 4))  # which loads the compiler
    q = tg.randn(2048, 4)
    tracemalloc.start()
    try:
        attention(q)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2048 * 2048 * 4


@pytest.mark.parametrize(("fifth", "expected"), [(4.0, 44), (-4.0, 41)])
def test_a_loop_is_left_blank_though_its_body_may_fail(blanks, fifth, expected):
    def step(total, a):
        try:
            return total + tg.linalg.cholesky(a), total
        except tg.linalg.LinAlgError:
            return total - 1, total

    xs = tg.full((20, 1, 1), 4.0)
    xs[5] = fifth
    assert tg.compile(lambda xs: tg.scan(step, xs[0], xs))(xs)[0].item() == expected
    assert blanks()
