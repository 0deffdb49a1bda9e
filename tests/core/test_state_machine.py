"""Ops, views, writes and backward passes in any order, against a naive engine.

The naive engine is NumPy on complex numbers. Each leaf carries a tiny imaginary part along a
random direction, so the imaginary part of every value is its derivative along that direction.
NumPy itself does the views and the writes, and ``.real`` is a view with no history.
"""

import contextlib
import itertools
import operator

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from numpy.testing import assert_allclose

import tinygrad_mlp as tg
from tests.lazy.loops import replaying
from tinygrad_mlp.trace.tracer import Trace

STEP = 1e-40
VIEWS = [
    lambda x: x[0, ...],
    lambda x: x[-1, ...],
    lambda x: x[1:],
    lambda x: x[..., ::-1],
    lambda x: x[..., ::2],
    lambda x: x[..., 1],
    lambda x: x[None],
    lambda x: x.mT,
    lambda x: x.reshape(-1),
    lambda x: x.reshape(2, -1),
]
OPS = [
    lambda x, y: np.sin(x),
    lambda x, y: np.sin(x * y),
    lambda x, y: (x + y) / 2,
    lambda x, y: np.sin(x @ y.mT),
    lambda x, y: x[[0, 0, -1]] * 1,
    lambda x, y: x * np.cos(y.sum()),
]
KEYS = [..., 0, -1, slice(1, None), (..., 0), (0, 1), [0, -1, 0], np.array(1)]
UPDATES = [operator.iadd, operator.isub, operator.imul]
pick = st.integers(0, 30)


class Pair:
    """One value in both engines. ``history`` says whether a recorded write to it is allowed."""

    def __init__(self, tensor, naive, history):
        self.tensor, self.history = tensor, history
        self.naive = np.asarray(naive)


class Engines(RuleBasedStateMachine):
    traced_throughout = False

    @initialize(seed=st.integers(0, 99), period=st.sampled_from([1, 4]))
    def start(self, seed, period):
        self.due = itertools.cycle([True] + [False] * (period - 1))
        self.rng = np.random.default_rng(seed)
        self.pairs, self.leaves, self.arrays, self.releases = [], [], [], 0
        for shape in [(4, 3), (3,), ()]:
            values, direction = self.rng.uniform(-1, 1, (2, *shape))
            leaf = tg.tensor(np.array(values), requires_grad=True)
            self.leaves.append((leaf, direction))
            self.pairs.append(Pair(leaf, values + STEP * 1j * direction, history=False))
        plain, lent = self.rng.uniform(-1, 1, (2, 4, 3))
        self.pairs.append(Pair(tg.tensor(plain), plain + 0j, history=True))
        self.pairs.append(Pair(tg.from_numpy(lent), lent + 0j, history=True))
        self.arrays.append((lent, self.pairs[-1].naive.real))
        self.pairs.append(Pair(self.pairs[0].tensor * 1, self.pairs[0].naive * 1, history=True))
        for x in self.pairs[3:]:  # from the start, a graph holds every tensor's array
            self.pairs.insert(
                0, Pair(x.tensor * self.pairs[-5].tensor, x.naive * self.pairs[-5].naive, True)
            )
        self.stack = contextlib.ExitStack()
        if self.traced_throughout:
            self.stack.enter_context(Trace())

    def teardown(self):
        if hasattr(self, "stack"):
            self.stack.close()
            self.arrays_agree()

    def pair(self, i):
        return self.pairs[-1 - i % len(self.pairs)]

    def maybe_traced(self, traced):
        return Trace() if traced and not self.traced_throughout else contextlib.nullcontext()

    @rule(i=pick, j=pick, op=st.sampled_from(OPS), traced=st.booleans())
    def compute(self, i, j, op, traced):
        x, y = self.pair(i), self.pair(j)
        with contextlib.suppress(Unfit), self.maybe_traced(traced):
            naive = fitting(op, x.naive, y.naive)
            self.pairs.append(
                Pair(op(x.tensor, y.tensor).clone(), np.array(naive, complex, order="C"), True)
            )

    @rule(i=pick, view=st.sampled_from(VIEWS), traced=st.booleans())
    def view(self, i, view, traced):
        x = self.pair(i)
        with contextlib.suppress(Unfit), self.maybe_traced(traced):
            naive = fitting(view, x.naive)
            self.pairs.append(Pair(view(x.tensor), naive, x.history))

    @rule(i=pick)
    def detach(self, i):
        x = self.pair(i)
        self.pairs.append(Pair(x.tensor.detach(), x.naive.real, history=False))

    @rule(
        i=pick,
        j=pick,
        key=st.sampled_from(KEYS),
        update=st.sampled_from([None, *UPDATES]),
        whole=st.booleans(),
        recorded=st.booleans() | st.just(True),
        traced=st.booleans(),
    )
    def write(self, i, j, key, update, whole, recorded, traced):
        x, y = self.pair(i), self.pair(j)
        recorded = recorded and x.history

        def act(target, source):
            if update and whole:
                update(target, source)
            elif update:
                target[key] = update(target[key], source)
            else:
                target[key] = source

        target, source = (x.naive, y.naive) if recorded else (x.naive.real, y.naive.real)
        with contextlib.suppress(Unfit):
            trial = target.copy()
            fitting(lambda: (act(trial, source.copy()), trial)[1])
            if np.ndim(source) > np.ndim(target if update and whole else target[key]):
                return
            act(target, source.copy())
            with tg.set_grad_enabled(recorded), self.maybe_traced(traced):
                act(x.tensor, y.tensor)

    @precondition(lambda self: not self.traced_throughout)
    @rule(i=pick)
    def hand_out(self, i):
        self.arrays.append((self.pair(i).tensor.numpy(), self.pair(i).naive.real))

    @precondition(lambda self: self.arrays and not self.traced_throughout)
    @rule(i=pick, drop=st.booleans())
    def write_through_numpy(self, i, drop):
        array, naive = self.arrays[i % len(self.arrays)]
        array[...] = naive[...] = self.rng.uniform(-1, 1, array.shape)
        if drop:
            del self.arrays[i % len(self.arrays)]

    @precondition(lambda self: len(self.pairs) > 4)
    @rule(i=pick)
    def forget(self, i):
        self.pairs.remove(self.pair(i))

    @rule(
        picks=st.lists(pick, min_size=1, max_size=4),
        how=st.sampled_from([{"retain_graph": True}] * 2 + [{"create_graph": True}, {}]),
        traced=st.booleans(),
    )
    def backward(self, picks, how, traced):
        loss, expected = tg.tensor(0.0, np.float64), 0j
        for x in map(self.pair, picks):
            weights = self.rng.uniform(-1, 1, x.naive.shape)
            loss, expected = loss + (x.tensor * weights).sum(), expected + (x.naive * weights).sum()
            if x.naive.ndim:  # a small piece takes a short cut
                loss = loss + x.tensor[(0,) * x.naive.ndim]
                expected += x.naive.flat[0]
            loss, expected = loss + x.tensor.sum(), expected + x.naive.sum()
        for leaf, _ in self.leaves:
            leaf.grad = None
        if loss.requires_grad:
            self.releases += not how
            try:
                with self.maybe_traced(traced):
                    loss.backward(**how)
            except RuntimeError as error:
                assert "released" in str(error) and self.releases >= 2
                return
        found = sum((x.grad._array * way).sum() for x, way in self.leaves if x.grad is not None)
        assert_allclose(found, expected.imag / STEP, rtol=1e-8, atol=1e-9)

    @invariant()
    def gradients_agree(self):
        if next(self.due):  # not always, as the check's own graph takes hold of every array
            self.backward(range(len(self.pairs)), {"retain_graph": True}, traced=False)

    @invariant()
    def values_agree(self):
        for x in self.pairs:
            assert x.tensor.shape == x.naive.shape
            assert (abs(x.tensor._array - x.naive.real) < 1e-9).all()
        if not self.traced_throughout:
            self.arrays_agree()

    def arrays_agree(self):
        for array, naive in self.arrays:
            assert (abs(array - naive) < 1e-9).all()


class Unfit(Exception):
    """The shapes do not allow this step, or its result is too large."""


def fitting(function, *args):
    try:
        result = function(*args)
    except (ValueError, IndexError, TypeError) as error:
        raise Unfit from error
    if not 0 < result.size <= 50 or result.ndim > 4 or abs(result).max() > 20:
        raise Unfit
    return result


class TracedEngines(Engines):
    traced_throughout = True


class ReplayedEngines(Engines):
    """Every stretch runs natively. Values are looked at only now and then, as that ends one."""

    @initialize(seed=st.integers(0, 99), period=st.sampled_from([3, 7]))
    def start(self, seed, period):
        super().start(seed, period)
        self.looks = itertools.cycle([False] * period + [True])
        self.stack.enter_context(replaying())

    def maybe_traced(self, traced):
        return contextlib.nullcontext()

    @rule(i=pick, j=pick, op=st.sampled_from(OPS), create_graph=st.booleans())
    def recur(self, i, j, op, create_graph):
        """The same ops and pass again and again, so that shortcuts take over."""
        for _ in range(4):
            count = len(self.pairs)
            self.compute(i, j, op, False)
            self.backward([0], {"create_graph": create_graph, "retain_graph": True}, False)
            del self.pairs[count:]

    @invariant()
    def values_agree(self):
        if next(self.looks):
            super().values_agree()

    def teardown(self):
        super().teardown()
        if hasattr(self, "stack"):
            Engines.values_agree(self)


TestReplayed = ReplayedEngines.TestCase
TestReplayed.settings = settings(max_examples=6, stateful_step_count=20)
TestEager, TestTraced = Engines.TestCase, TracedEngines.TestCase
TestEager.settings = settings(max_examples=40, stateful_step_count=25)
TestTraced.settings = settings(max_examples=10, stateful_step_count=20)
