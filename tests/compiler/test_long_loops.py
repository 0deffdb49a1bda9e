"""In a compiled loop, reading or writing one row costs one row."""

import math

import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.compiler.test_blocks import agree, executable_of


def filled(x, w):
    out = tg.zeros_like(x)
    for t in range(len(x)):
        out[t] = (x[t] @ w).tanh()
    return out


def recurrence(x, w):
    out = x.clone()
    for t in range(2, len(x)):
        out[t] = (out[t - 1] @ w + out[t - 2] * out[t]).tanh()
    return out


def by_columns(x, w):
    out = tg.ones_like(x.mT)
    for t in range(0, len(x) - 1, 2):
        out[:, t : t + 2] += w @ x[t : t + 2].mT * out[:, t - 1, None].sin() / 9
    return out


LOOPS = [filled, recurrence, by_columns]


@pytest.mark.slow
@pytest.mark.parametrize("steps", [1, 2, 3])
@pytest.mark.parametrize("loop", LOOPS)
def test_short_loops(target, loop, steps):
    agree(lambda x, w: loop(x, w) * (x @ w).sum(), (steps, 3), (3, 3))


@pytest.mark.parametrize("loop", LOOPS)
def test_work_and_memory_grow_with_the_steps(loop):
    costs = []
    for steps in (16, 64):
        program = executable_of(agree(loop, (steps, 9), (9, 9)))
        costs.append((sum(math.prod(task.shape) for task in program.tasks), program.nbytes))
    for short, long in zip(*costs, strict=True):
        assert long < 5.5 * short


def test_each_version_keeps_its_own_values():
    def versions(x):
        first = x.clone()
        first[1] = x[0] * 2
        second, third = first.clone(), first.clone()
        second[1] = x[2] * 3
        third[2] = second[1, ::-1]
        third[:, 0] = 5.0
        second[1:3][::-1] = third[None, :2]
        second[::2] = first[1]
        return tg.cat([first[1:2], first[2:3], second[1:2], first, second, third])

    agree(versions, (4, 3))


@pytest.mark.parametrize("seed", range(3))
def test_reads_and_writes_of_any_boxes(seed):
    rng = np.random.default_rng(seed)

    def box():
        starts, sizes = rng.integers(0, 5, 2).tolist(), rng.integers(1, 4, 2).tolist()
        steps = rng.choice([1, 1, 1, 2, -1], 2).tolist()
        return tuple(
            slice(at, at + n, step) if step > 0 else slice(at + n, at, step)
            for at, n, step in zip(starts, sizes, steps, strict=True)
        )

    moves = [(box(), box()) for _ in range(12)]

    def shuffled(x):
        out = x.clone()
        out[:2, 3:6] = 1.0
        for source, destination in moves:
            out[destination] = out[destination] * out[source].sin().mean() + 1
        return out

    agree(shuffled, (7, 7))


def test_the_gradient_of_a_weight_is_not_stored_for_each_step():
    assert executable_of(agree(filled, (30, 2, 64), (64, 64))).nbytes < 15 * 64 * 64 * 8


@pytest.mark.slow
def test_every_other_element_up_to_the_very_end(target):
    def halves(*xs):
        return tg.cat([x[::2].exp() for x in xs])

    agree(halves, *[(length,) for length in range(1, 36, 2)])


def test_a_stack_of_slices_is_a_view():
    def windows(x):
        return tg.stack([x[3:], x[2:-1], x[1:-2]], 1).sum(1)

    agree(windows, (9, 2))
    compiled = tg.compile(windows, strict="pure")
    compiled(tg.randn(9, 2))
    assert [kernel.ops for kernel in compiled.report().kernels] == [["sum"]]
