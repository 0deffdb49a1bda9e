"""A Python loop that repeats the same ops compiles to one loop, and gives what it gave."""

import numpy as np
import pytest

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tests.compiler import test_scans
from tests.compiler.test_blocks import executable_of, loops_of
from tests.transforms.loops import LOOPS, unrolled
from tinygrad_mlp.compiler.ir import repeats

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def short_runs_roll(monkeypatch):
    for name, least in {"LEAST_TURNS": 4, "LEAST_STEPS": 8, "_LEAST_ELEMENTWISE": 8}.items():
        monkeypatch.setattr(repeats, name, least)
    monkeypatch.setattr(repeats, "_STRIDE", 5)
    with unrolled():
        yield


def agree(function, steps=9, rows=2):
    return test_scans.agree(function, steps, rows)


def stacked(xs, w):
    h, found = xs[0] * 0, []
    for x in xs.unbind(0):
        h = (h @ w.T + x).tanh()
        found.append(h)
    return tg.stack(found, 1) + found[3][:, None]


def by_columns_backwards(xs, w):
    xs, h = xs.transpose(0, 1), w[0]
    for t in reversed(range(xs.shape[1])):
        h = (xs[..., t : t + 1, ::-1] @ w * h).sin()
    return h


def with_the_time(xs, w):
    h, loss = xs[0], 0
    for t in range(1, len(xs)):
        h = h + (h @ w + t / 8).sin() * tg.tensor(np.arange(3.0) + t) / 32
        loss = loss + ((h - xs[t - 1]) * xs[t]).square().mean()
    return loss


def every_other_row(xs, w):
    h = xs[1]
    for t in range(len(xs) // 2):
        h = (h @ w + xs[2 * t] * xs[2 * t + 1]).tanh()
    return h


def cached_by_the_first_turn(xs, w):
    h, first = xs[0], None
    for x in xs:
        scaled = h @ w
        first = scaled if first is None else first
        h = (scaled * first + x).tanh()
    return h


def total_that_is_read(xs, w):
    total = xs[0].T @ xs[1]
    for x in xs:
        total = total + x.T @ (x @ total @ w).tanh()
    return total


def two_loops(xs, w):
    h, found = xs[0], []
    for x in xs:
        found.append(h := (h @ w + x).tanh())
    for y in reversed(found):
        h = (h * y).sin() @ w
    return h


def independent_turns(xs, w):
    return tg.stack([(x @ w).tanh().sum(0) for x in xs])


def one_odd_turn(xs, w):
    h = xs[0]
    for t, x in enumerate(xs):
        h = (h @ w + (h if t == 2 else x)).tanh()
    return h


def from_two_turns_ago(xs, w):
    a, b = xs[0], xs[1]
    for x in xs:
        a, b = b, (a @ w + b * x).tanh()
    return b


def from_the_end(xs, w):
    h = xs[0]
    for t in range(len(xs)):
        h = (h @ w + xs[t - 4]).tanh()
    return h


def another_weight_at_each_turn(xs, w):
    weights, h = [w * i for i in range(len(xs))], xs[0]
    for weight in weights:
        h = (h @ weight / 4).tanh()
    return h


def filling(xs, w):
    h, out = xs[0], tg.zeros_like(xs)
    for t in range(len(xs)):
        out[t] = h = (h @ w + xs[t]).tanh()
    return out


def reading_what_it_wrote(xs, w):
    out = xs.transpose(0, 1).clone()
    for t in range(1, len(xs)):
        out[:, t, :] += (out[:, t - 1] @ w).tanh()
    return out


def writing_here_and_there(xs, w):
    out, kept = xs * 2, []
    for t in range(len(xs)):
        out[3 * t % 7 - 2] = (out[t] @ w).tanh() if t % 3 else w[0]
        kept += [out.clone(), out[:, 0].clone(), out[3 * t % 7 - 2] * 2] if t in (3, 6) else []
    return out * sum(x.sin().sum() for x in kept)


ROLLED = [
    stacked,
    filling,
    by_columns_backwards,
    with_the_time,
    every_other_row,
    cached_by_the_first_turn,
]
ROLLED += [total_that_is_read, two_loops, independent_turns, one_odd_turn, reading_what_it_wrote]


@pytest.mark.parametrize("loop", [*ROLLED[:2], *[pytest.param(f, marks=slow) for f in ROLLED[2:]]])
def test_loops_that_roll_forwards_and_backwards(loop):
    assert len(loops_of(agree(loop, 16))) >= 2


@slow
@pytest.mark.parametrize(
    "loop",
    [
        from_two_turns_ago,
        from_the_end,
        another_weight_at_each_turn,
        writing_here_and_there,
        *LOOPS.values(),
    ],
)
def test_other_loops(loop):
    agree(loop)


@slow
def test_every_vector_width(target):
    assert loops_of(agree(with_the_time, 9, 5))


@slow
def test_threads_share_the_rows_wherever_the_backward_pass_starts_to_repeat(monkeypatch):
    monkeypatch.setattr(test_scans.lowering, "_LEAST_CHUNK", 1)

    def fed_back(xs, w):
        h, v, b, c = xs[0], w.T / 2, w[0], w[1]
        for x in [*xs, *[None] * 3]:
            h = F.linear(F.linear(h if x is None else x, w, b) + h, v, c).tanh()
        return h

    loops = loops_of(agree(fed_back, 16, 8))
    assert [chunks for chunks, turns in loops if turns > 12] == [2, 2], loops


def test_the_program_does_not_grow_with_the_turns():
    short, long = (executable_of(agree(cached_by_the_first_turn, n)).tasks for n in (12, 40))
    assert len(short) == len(long)


def test_a_bad_index_in_a_rolled_loop_raises():
    w = tg.randn(3, 3)

    @tg.compile(strict="pure")
    def looked_up(ids):
        h = w[:2]
        for i in ids:
            h = (h @ w + w[i]).tanh()
        return h

    looked_up(ids := tg.zeros(9, 2).long())
    assert loops_of(looked_up)
    ids[5, 1] = 3
    with pytest.raises(IndexError, match="index 3"):
        looked_up(ids)
