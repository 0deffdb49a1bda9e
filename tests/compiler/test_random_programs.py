"""Compiled code against eager code, on programs that nobody wrote by hand."""

import ctypes
import os
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings

import tinygrad_mlp as tg
from tests import graphs
from tests.compiler.programs import EXACT, ROUNDED, fenced, programs
from tinygrad_mlp.compiler.codegen import jit
from tinygrad_mlp.compiler.runtime import executable
from tinygrad_mlp.compiler.schedule import blocks

EXAMPLES = int(os.environ.get("COMPILER_EXAMPLES", 30))


def both_ways(function, program):
    compiled = tg.compile(function, strict="pure")
    with mock.patch.object(blocks, "BLOCK_BYTES", program.block_bytes):
        compiled(*program.arguments())
    results = compiled(*[fenced(x) for x in (program.rows, *program.inputs)])
    assert compiled._on_arguments.latest.executable.canaries_intact()
    for got, expected in zip(results, function(*program.arguments()), strict=True):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        yield got.numpy(), expected.numpy()


@settings(max_examples=EXAMPLES)
@given(programs(EXACT, special=True))
def test_exact_ops_give_equal_values_with_nan_and_infinity(target, program):
    for got, expected in both_ways(program.function(), program):
        np.testing.assert_array_equal(got, expected)


@settings(max_examples=EXAMPLES * 2 // 3)
@given(programs(ROUNDED))
def test_values_and_gradients_agree_to_rounding(target, program):
    forward = program.function()

    def with_gradients(rows, *inputs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        results = forward(rows, *leaves)
        loss = sum(x.tanh().sum() for x in results)
        gradients = tg.autograd.grad(loss, leaves, materialize_grads=True)
        return [x.detach() for x in (*results, *gradients)]

    for got, expected in both_ways(with_gradients, program):
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(got, expected, 0, 2000 * np.finfo(got.dtype).eps * scale)


@settings(max_examples=EXAMPLES // 2)
@given(graphs.programs(max_lines=6, kinks=True, writes=True))
def test_graphs_with_shared_nodes_to_second_order(program):
    def derivatives(*inputs):
        first = tg.autograd.grad(program(*inputs), inputs, create_graph=True)
        sum((g * g).sum() for g in first).backward()
        return [g.detach() for g in first]

    ours, theirs = program.tensors(), program.tensors()
    compiled = tg.compile(derivatives, strict="pure")
    for _ in range(3):  # the gradients add up
        for got, expected in zip(compiled(*ours), derivatives(*theirs), strict=True):
            np.testing.assert_allclose(got, expected, 1e-10, 1e-10)
    for got, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(got.grad, expected.grad, 1e-9, 1e-9)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "sizes", [(1, 300, 70), (130, 1, 9), (67, 131, 150), (5, 700, 3), (50, 4099, 60)]
)
def test_products_of_every_orientation(target, dtype, sizes):
    m, k, n = sizes
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(m, k)).astype(dtype), rng.normal(size=(k, n)).astype(dtype)

    def products(a, b, at, bt):
        return a @ b, at.T @ b, a @ bt.T, at.T @ bt.T

    compiled = tg.compile(products, strict="pure")
    for result in compiled(*[fenced(np.ascontiguousarray(x)) for x in (a, b, a.T, b.T)]):
        np.testing.assert_allclose(
            result, a.astype(float) @ b, 0, 50 * k**0.5 * np.finfo(dtype).eps
        )
    assert compiled._on_arguments.latest.executable.canaries_intact()


@pytest.mark.parametrize(
    ("foreign", "mark"),
    [
        (jit.Target("aarch64-unknown-linux-gnu", "generic", "+neon"), "fmla"),
        (jit.Target("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512f"), "zmm"),
    ],
)
def test_code_for_other_processors_compiles(monkeypatch, foreign, mark):
    model = tg.nn.MLP([33, 70, 5], activation="gelu", dropout=0.1)
    optimizer = tg.optim.Adam(model.parameters())

    def step(x, y):
        optimizer.zero_grad()
        tg.nn.functional.cross_entropy(model(x.sin()), y).backward()
        optimizer.step()

    plans = []
    real_plan = executable._plan

    def plan_for_both(steps, inputs, outputs, target):
        plans.append(real_plan(steps, inputs, outputs, foreign)[0])
        return real_plan(steps, inputs, outputs, target)

    monkeypatch.setattr(executable, "_plan", plan_for_both)
    tg.compile(step, strict="pure")(tg.randn(37, 33), tg.randint(0, 5, (37,)))
    kernels = [task.work for task in plans[0] if task.work]
    texts = jit.sources({f"k{i}": k.write(foreign) for i, k in enumerate(kernels)}, foreign)
    assert mark in "".join([foreign.machine().emit_assembly(jit.parse(text)) for text in texts])


def test_a_write_out_of_bounds_would_be_noticed():
    compiled = tg.compile(lambda x: (x - x.mean(0)).amax(1), strict="pure")
    compiled(tg.randn(5, 7))
    program = compiled._on_arguments.latest.executable
    assert program.canaries_intact()
    ctypes.memset(program._arena.ctypes.data + max(program._offsets.values()) - 1, 0, 1)
    assert not program.canaries_intact()
