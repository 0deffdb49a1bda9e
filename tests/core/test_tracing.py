"""A trace follows writes to shared memory, and its journal undoes them."""

import numpy as np
import pytest

import tinygrad_mlp as tg
from tinygrad_mlp import nn
from tinygrad_mlp.trace.tracer import Trace

ROWS = [[1.0, 2.0], [10.0, 20.0]]


def failing_inner_vmap(x):
    def write_and_branch(row):
        x.add_(1)
        return bool(row)

    with pytest.raises(tg.BatchingError):
        tg.vmap(write_and_branch)(tg.ones(2))


@pytest.mark.parametrize(
    "undone",
    [
        lambda x: tg.summary(nn.Linear(2, 2), x),
        lambda x: tg.summary(nn.Lambda(lambda x: x.mul_(5)), x),
        failing_inner_vmap,
    ],
)
@pytest.mark.parametrize("written", [False, True])
def test_views_keep_their_values_through_an_undo_inside_the_trace(undone, written):
    def f(x):
        x = x * 1
        view = x[0]
        if written:
            x.add_(1)
        undone(x)
        return view * 2

    assert tg.vmap(f)(tg.tensor(ROWS)).tolist() == [2 + 2 * written, 20 + 2 * written]


def test_an_inner_and_an_outer_trace_write_to_one_array():
    total = tg.from_numpy(array := np.zeros(2, np.float32))
    mapped = tg.vmap(lambda row: row * total.add_(1))
    f = tg.compile(lambda x: (total.mul_(2), mapped(x))[1], strict="pure")
    assert [f(tg.ones(1, 2))[0, 0].item() for _ in range(3)] == [1, 3, 7] and array[0] == 7


@pytest.mark.parametrize("moved", ["view", "whole"])
def test_taking_a_tensor_off_memory_that_was_written(moved):
    def outcome(prepare):
        whole = tg.from_numpy(array := np.ones(2, np.float32))
        view = whole[:]

        def f(x):
            whole.add_(1)
            (view if moved == "view" else whole).data = x * 3

        prepare(f)(tg.full((2,), 10.0))
        return whole.tolist(), view.tolist(), array.tolist()

    assert outcome(tg.compile(warn=False)) == outcome(lambda f: f)
    with pytest.raises(tg.BatchingError, match="shared memory"):
        outcome(tg.vmap)


def test_vmap_gives_a_tensor_other_memory_as_a_loop_would():
    p = tg.ones(2)
    old = p.detach()

    def f(x):
        p.data = p.data * 2
        return x

    tg.vmap(f)(tg.ones(1))
    assert (p.tolist(), old.tolist()) == ([2, 2], [1, 1])


def test_a_refused_call_leaves_retain_grad_in_force():
    h = tg.ones(2, requires_grad=True) * 2
    h.retain_grad()
    with pytest.raises(tg.CompileError):
        tg.compile(lambda x: x.mul_(3) * x.sum().item(), strict="pure")(h)
    h.sum().backward()
    assert h.grad.tolist() == [1, 1]


def test_numpy_of_a_view_in_a_forward_function_is_no_write():
    class Sine(tg.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return tg.tensor(np.sin(x.detach().numpy()))

        @staticmethod
        def backward(ctx, g):
            return g * ctx.saved_tensors[0].cos()

    found = tg.hessian(lambda x: Sine.apply(x[:1]).sum())(tg.ones(2))
    np.testing.assert_allclose(found, [[-np.sin(1), 0], [0, 0]], 1e-6)


def test_writes_to_many_views_take_steps_in_proportion():
    def steps(rows):
        with Trace() as trace:
            for row in (tg.ones(rows, 2) * 1).unbind(0):
                row.mul_(2)
        return len(trace.steps)

    assert steps(100) < 11 * steps(10)


def test_float16_is_compared_with_a_number_as_it_would_hold_it():
    x = tg.full((1,), 1e-5, dtype=tg.float16, requires_grad=True)
    assert x == 1e-5 and not x.clamp(max=1e-6) > 1e-6
    assert tg.autograd.grad(x.clamp(max=1e-5), x)[0].item() == 1
