"""A scan compiles to one loop, and gives what its Python gives."""

import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.compiler.programs import fenced
from tests.compiler.test_blocks import executable_of, loops_of, with_gradients
from tests.transforms.loops import LOOPS, plain, scans, unrolled
from tests.transforms.test_scan import pulled, total
from tinygrad_mlp import nn
from tinygrad_mlp.compiler.ir import scans as lowering
from tinygrad_mlp.compiler.runtime import long_loops
from tinygrad_mlp.trace.recurrence import Recurrence

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def short_loops_roll(monkeypatch):
    monkeypatch.setattr(scans, "LEAST_ROLLED", 1)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(lowering, "_LEAST_CHUNK", 1)


def agree(function, steps, rows, prepare=with_gradients):
    """Compare with the unrolled loop in eager mode, and return the compiled function."""
    rng, function = np.random.default_rng(0), prepare(function)
    compiled = tg.compile(function, strict="pure")
    for _ in range(2):  # nothing may be left over from the run before
        inputs = [fenced(rng.normal(size=shape)) for shape in [(steps, rows, 3), (3, 3)]]
        tg.manual_seed(0)
        found = compiled(*inputs)
        tg.manual_seed(0)
        with unrolled():
            for got, expected in zip(found, function(*inputs), strict=True):
                np.testing.assert_allclose(got, expected, 1e-9, 1e-9, equal_nan=False)
    assert executable_of(compiled).canaries_intact()
    return compiled


@pytest.mark.parametrize("steps", [0, 1, *[pytest.param(n, marks=slow) for n in (2, 3)]])
def test_the_shortest_loops(target, steps):
    compiled = agree(lambda xs, w: plain(xs, w) + xs @ w, steps, 2)
    assert loops_of(compiled) == [(1, steps)] * 2 * bool(steps)


@pytest.mark.parametrize(
    "rows", [0, 9, *[pytest.param(n, marks=slow) for n in (1, 8, *range(128, 136))]]
)
def test_every_remainder_of_the_rows(target, small_chunks, rows):
    chunks = 1 if rows < 8 else 2 if rows < 128 else 8
    assert loops_of(agree(plain, 3, rows)) == [(chunks, 3)] * 2 * bool(rows)


QUICK = "dropout", "nested", "greedy", "on_numpy"


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=slow) for n in LOOPS])
def test_each_loop_in_chunks(small_chunks, name):
    assert bool(loops_of(agree(LOOPS[name], 4, 9))) == (name != "on_numpy")


@slow
@pytest.mark.parametrize("name", LOOPS)
def test_each_loop_whole(name):
    agree(LOOPS[name], 5, 2)


@pytest.mark.parametrize("name", ["backwards", pytest.param("nested", marks=slow)])
def test_a_large_body_is_shared_among_threads_at_each_step(target, monkeypatch, name):
    monkeypatch.setattr(lowering, "_LEAST_SHARED", 1)
    assert not loops_of(agree(LOOPS[name], 3, 5))


@slow
def test_second_order_and_batches(small_chunks):
    assert len(loops_of(agree(plain, 3, 9, lambda f: pulled(tg.grad(total(f), 1))))) == 4

    def per_example(f):
        return lambda xs, w: tg.vmap(pulled(f), (1, None))(xs[:, :, None], w)

    assert len(loops_of(agree(plain, 3, 9, per_example))) == 2


def test_a_long_loop_runs_natively_even_in_the_traced_call(monkeypatch):
    monkeypatch.setattr(long_loops, "LEAST_OPS", 1)
    monkeypatch.delattr(Recurrence, "on_arrays")
    xs, w, seen = tg.randn(4, 2, 3).double(), tg.randn(3, 3).double(), []
    tg.compile(lambda: seen.append(pulled(plain)(xs, w.T)))()  # impure, so this result is kept
    with unrolled():
        for got, expected in zip(seen[0], pulled(plain)(xs, w.T), strict=True):
            np.testing.assert_allclose(got, expected, 1e-9)


@slow
def test_a_compiled_result_can_be_differentiated():
    xs, w = tg.randn(4, 2, 3).double(), tg.randn(3, 3).double()
    found = pulled(tg.grad(total(tg.compile(plain, strict="pure")), 1))(xs, w)
    with unrolled():
        for got, expected in zip(found, pulled(tg.grad(total(plain), 1))(xs, w), strict=True):
            np.testing.assert_allclose(got, expected, 1e-9)


def test_the_program_does_not_grow_with_the_steps():
    layer, sizes = nn.RNN(3, 3), []
    for steps in (20, 60):
        compiled = tg.compile(tg.grad(lambda xs: layer(xs)[0].sum()), strict="pure")
        with tg.no_grad():
            compiled(tg.ones(steps, 2, 3))
        sizes.append(len(executable_of(compiled).tasks))
    assert sizes[0] == sizes[1]


def test_replay_has_one_program_for_a_number_that_changes(monkeypatch):
    monkeypatch.setattr(scans, "LEAST_REPLAYED", 1)
    xs, losses = tg.randn(5, 2).double(), []

    def step(rate):
        w = tg.ones(2, dtype=tg.float64, requires_grad=True)
        tg.scan(lambda h, x: ((rate * h + w * x).tanh(), None), xs[0], xs)[0].sum().backward()
        losses.append(w.grad.tolist())

    compiled = tg.compile(step)
    for rate in np.linspace(0, 1, 8).tolist():
        compiled(rate)
        with unrolled():
            step(rate)
        np.testing.assert_allclose(*losses[-2:], 1e-9)
    assert any("loop" in kernel.ops for kernel in compiled.report().kernels)
