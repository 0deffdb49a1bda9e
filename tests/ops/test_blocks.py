"""Large ops run on blocks, in several threads."""

import os
import threading

import numpy as np
import pytest

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp.core import backward
from tinygrad_mlp.ops import TABLE, blocks
from tinygrad_mlp.support import threads

SPLIT = [op for op in TABLE.values() if op.costly]


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    monkeypatch.setitem(threads.settings, "threads", 3)
    monkeypatch.setattr(threads, "_REST", 0)
    monkeypatch.setattr(threads._helpers, "rest_until", 0)


def with_gradients(op, arrays, params):
    tensors = [tg.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays]
    out = op(*tensors, **params)
    out.backward(tg.arange(out.numel()).reshape(out.shape) % 3)  # with zeros, which beat NaNs
    return [out.detach(), *[x.grad for x in tensors if x.grad is not None]]


@pytest.mark.parametrize("op", SPLIT, ids=lambda op: op.name)
def test_blocks_give_the_results_and_gradients_of_the_whole(op, monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.uniform(-0.3, 1, (5, 3, 4))
    params = {key: values[0] for key, values in op.settings.items()}
    for first, second in [(x, x[::-1]), (x.T, x.T[:1]), (x, x[0, 0]), (x[:, :1], x)]:
        arrays = [first, second][: len(op.rules) or 2]
        if op.name == "cross_entropy":
            arrays = [first, rng.integers(4, size=first.shape[1:-1])]
        elif op.family == "along":
            params = {"axis": int(rng.integers(3))}
        whole = with_gradients(op, arrays, params)
        with monkeypatch.context() as patch:
            patch.setattr(blocks, "BLOCK", 20)
            patch.setattr(blocks, "SPLIT_FROM", 9)
            patch.setattr(backward, "SPLIT_RULES_FROM", 9)
            split = with_gradients(op, arrays, params)
        for found, wanted in zip(split, whole, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-9, atol=1e-14, strict=True)


def test_the_bits_do_not_depend_on_the_threads(monkeypatch):
    x = np.random.default_rng(0).standard_normal((1100, 1000), np.float32)

    def run(count):
        monkeypatch.setitem(threads.settings, "threads", count)
        return with_gradients(lambda x, y: x.sin().atan2(y).softmax(1), [x, x[0]], {})

    with tg.accelerate(False):
        assert all(map(tg.equal, run(1), run(3)))


def test_a_bad_label_in_any_block_is_named():
    labels = tg.zeros(1000, dtype=tg.int64)
    labels[-1] = 700
    with pytest.raises(IndexError, match="700 is out of range"):
        F.cross_entropy(tg.zeros(1000, 600), labels)


def test_items_are_shared_among_threads_and_come_back_in_order():
    together = threading.Barrier(3, timeout=30)
    assert threads.parallel_map(lambda i: (together.wait(), i)[1], range(6)) == [*range(6)]


def test_helpers_rest_after_one_has_held_the_caller_up(monkeypatch):
    monkeypatch.setattr(threads, "_REST", 20)
    together, caller, clock = threading.Barrier(2, timeout=30), threading.get_ident(), [0.0]
    monkeypatch.setattr(
        threads, "perf_counter", lambda: clock[0] * (threading.get_ident() == caller)
    )

    def stalled(_):
        together.wait()
        clock[0] = 0.01

    threads.parallel_map(stalled, "ab")
    assert threads._helpers.rest_until == pytest.approx(0.21)
    assert threads.parallel_map(lambda _: threading.get_ident(), range(50)) == [caller] * 50


def test_an_error_in_a_helper_reaches_the_caller():
    together, caller = threading.Barrier(2, timeout=30), threading.get_ident()
    with pytest.raises(ZeroDivisionError):
        threads.parallel_map(
            lambda _: (together.wait(), 1 / (threading.get_ident() == caller)), "ab"
        )


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_helpers_of_its_own():
    test_items_are_shared_among_threads_and_come_back_in_order()
    if (child := os.fork()) == 0:
        status = 1
        try:
            test_items_are_shared_among_threads_and_come_back_in_order()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
