"""How long a graph lives, what it costs, and how both grow with the job."""

import functools
import gc
import sys
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp import nn, optim
from tinygrad_mlp.ops import TABLE
from tinygrad_mlp.support.collector import delay_collection
from tinygrad_mlp.trace.tracer import Trace


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_a_second_backward_adds_the_same_again():
    a = tg.tensor(1.0, requires_grad=True)
    y = (a + 2) * 1
    y.backward()
    first = a.grad
    y.backward()
    assert a.grad is first and first.item() == 2


def test_the_graph_outlives_backward():
    layer = nn.Linear(2, 1)
    y = layer(tg.ones(1, 2)).named("y")
    loss, line = (3 * y).sum(), sys._getframe().f_lineno
    loss.backward()
    node = y.grad_fn
    assert (node.op.name, node.name, node.scope[0]) == ("linear", "y", layer)
    assert node.gradient.tolist() == [[3]] and node.value.tolist() == y.tolist()
    assert loss.grad_fn.params == {"axis": (0, 1), "keepdims": False}
    assert loss.grad_fn.site[:2] == (__file__, line) and "3 * y" in loss.grad_fn.site.text


@pytest.mark.parametrize("read", [tg.exp, lambda x: x[0], lambda x: x[0] + x[1]])
def test_a_released_graph_says_so_and_changes_nothing(read):
    w = tg.ones(8, requires_grad=True)
    part = read(w)
    part.sum().backward()
    w.sum().backward()
    before = w.grad.tolist()
    assert part.grad_fn.released and part.grad_fn.value.shape == part.shape
    with pytest.raises(RuntimeError, match=r"test_graph_lifetime.py:\d+ were released"):
        (part.sum() + w.sum()).backward()
    assert w.grad.tolist() == before


def test_what_is_shared_or_retained_is_not_released():
    w = tg.tensor(0.0, requires_grad=True)
    trunk, kept = w.exp(), w.sin()
    kept.backward(retain_graph=True)
    for head in (trunk * 2, trunk * 3, trunk * 4, kept):
        head.backward()
    assert w.grad.item() == 11


def test_a_pass_within_a_hook_leaves_the_outer_graph_alone():
    w, other = tg.tensor(0.0, requires_grad=True), tg.tensor(0.0, requires_grad=True)
    y = w.exp() * 2
    y.register_hook(lambda g: tg.enable_grad(lambda: other.sin().backward())())
    y.backward()
    y.backward()
    assert (w.grad.item(), other.grad.item()) == (4, 2)


@pytest.mark.parametrize("habit", ["append", "+=", "+", "logits"])
def test_keeping_losses_keeps_little_memory(habit, no_collector):
    model = nn.MLP([784, 128, 10])
    optimizer = optim.SGD(model.parameters(), lr=0.01)
    x, y = np.ones((64, 784), np.float32), np.zeros(64, int)
    kept, total, sizes = [], 0, []
    tracemalloc.start()
    for _ in range(25):
        optimizer.zero_grad()
        logits = model(x)
        loss = F.cross_entropy(logits, y)
        loss.backward()
        optimizer.step()
        if habit == "+=":
            total += loss
        elif habit == "+":
            total = total + loss * len(x)
        else:
            kept.append(loss if habit == "append" else logits)
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert (sizes[-1] - sizes[4]) / 20 < 20_000


def test_a_million_ops_differentiate_and_are_freed(no_collector):
    y = x = tg.tensor(0.0, np.float64, requires_grad=True)
    first = weakref.ref((y := y + x).grad_fn)
    for _ in range(1_000_000):
        y = y + x
    y.backward()
    assert x.grad.item() == 1_000_002
    del y
    assert first() is None


def test_a_long_chain_of_views_is_written_differentiated_and_freed(no_collector):
    x = tg.ones(5001, requires_grad=True)
    view = base = x * 1
    for _ in range(5000):
        view = view[1:]
    view *= 3
    base.sum().backward()
    assert x.grad[-2:].tolist() == [1, 3]
    gone = weakref.ref(base)
    del view, base
    assert gone() is None


def long_step(keep=lambda loss: None):
    y = x = tg.tensor(0.5, requires_grad=True)
    for _ in range(1000):
        y = (y * x).sin()
    y.backward()
    keep(y)


def test_the_collector_seldom_scans_the_graphs_of_a_loop():
    def collections(steps):
        before = sum(generation["collections"] for generation in gc.get_stats())
        for _ in range(steps):
            long_step()
        return sum(generation["collections"] for generation in gc.get_stats()) - before

    gc.collect()
    first = collections(1)
    assert collections(18) < 5 * first


def test_a_collection_puts_the_threshold_back():
    gc.collect()
    usual = gc.get_threshold()
    delay_collection(10**6)
    assert gc.get_threshold() == (10**6, *usual[1:])
    gc.collect(0)
    assert gc.get_threshold() == usual


@pytest.mark.parametrize("holds_graph", [False, True])
def test_a_loop_of_long_graphs_still_has_its_garbage_collected(holds_graph):
    class Cycle:
        def __init__(self, loss):
            self.itself, self.loss = self, holds_graph and loss
            alive.add(self)

    alive, most = weakref.WeakSet(), 0
    for _ in range(30):
        long_step(Cycle)
        most = max(most, len(alive))
    assert most <= 12


def test_nothing_makes_a_reference_cycle(no_collector):
    def work():
        x = tg.ones(2, 2, requires_grad=True)
        y = x.tanh()
        y[0] += y.T[1]
        y.register_hook(lambda g: g)
        array = y.numpy()
        tg.checkpoint(tg.sin, y).sum().backward()
        tg.hessian(lambda x: (x**3).sum())(array)
        tg.jvp(tg.sin, (array,), (array,))

    work()  # the first call imports
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    work()
    gc.collect()
    gc.set_debug(0)
    found = [x for x in gc.garbage if type(x).__module__.startswith("tinygrad_mlp")]
    gc.garbage.clear()
    assert not found


def read_rows(x):
    return sum((row * row).sum() for row in x)


def read_rows_by_tensors(x):
    return sum(x[i].sum() for i in tg.arange(len(x)))


def fill_rows(x):
    out = tg.zeros(x.shape)
    for i in range(1, len(x)):
        out[i] = (out[i - 1] + x[i]).tanh()
    return out.sum()


def update_halves_of_rows(x):
    out = x * 1
    for i in range(len(x)):
        out[i][1::2] += x[i, ::2]
    return out.sum()


def stack_rows(x):
    return tg.stack([2 * row for row in x]).sum()


def read_a_buffer_that_is_being_filled(x):
    buffer, total = tg.zeros(x.shape), 0
    for i in range(len(x)):
        buffer[i] = i
        total = total + (buffer[i] * x[i]).sum()
    return total


ROW_BY_ROW = [read_rows, read_rows_by_tensors, fill_rows, update_halves_of_rows, stack_rows]


def bytes_allocated(work):
    """The sum of the peaks between calls of the engine's functions: all that was ever allocated."""
    total = floor = 0

    def sample(frame, event, arg):
        nonlocal total, floor
        now, peak = tracemalloc.get_traced_memory()
        total, floor = total + max(peak - floor, 0), now
        tracemalloc.reset_peak()

    tracemalloc.start()
    sys.setprofile(sample)
    try:
        work()
    finally:
        sys.setprofile(None)
        tracemalloc.stop()
    return total


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("function", [*ROW_BY_ROW, read_a_buffer_that_is_being_filled])
def test_work_row_by_row_grows_with_the_rows(function, create_graph):
    def cost(rows):
        x = tg.ones(rows, 20_000, requires_grad=True)
        grad = functools.partial(tg.autograd.grad, inputs=x, create_graph=create_graph)
        for _ in range(2):  # under replay, these pay for compiling
            grad(function(x))[0][0, 0].item()
        return bytes_allocated(lambda: grad(function(x))[0][0, 0].item())

    assert cost(32) < 5 * cost(8)


@pytest.mark.parametrize("function", [*ROW_BY_ROW, read_a_buffer_that_is_being_filled])
def test_work_row_by_row_gives_what_the_rules_give(function):
    def derivatives():
        x = tg.linspace(0, 1, 12).reshape(6, 2).requires_grad_()
        (first,) = tg.autograd.grad(function(x.sin()) ** 2, x, create_graph=True)
        return tg.stack([first, *tg.autograd.grad((first * first).sum(), x)])

    with Trace() as trace:  # a trace adds nothing in place
        expected = derivatives()
    assert any(step.op in (TABLE["scatter"], TABLE["concatenate"]) for step in trace.steps)
    np.testing.assert_allclose(derivatives().numpy(), expected.numpy(), rtol=1e-4)


def test_modes_and_traces_belong_to_one_thread():
    w = tg.ones(2, requires_grad=True)
    with tg.no_grad(), Trace() as trace, ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: (w * 2).requires_grad).result()
        assert not tg.is_grad_enabled()
    assert not trace.steps


def test_threads_add_to_one_gradient_and_leave_each_others_graphs_alone():
    w, together = tg.ones(500, requires_grad=True), threading.Barrier(4)

    def train(_):
        together.wait()
        for _ in range(100):
            loss = (w * 1).sum()
            loss.backward()
            loss.backward()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(train, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert set(w.grad.tolist()) == {800}
