"""A loop that is one op gives what its Python gives."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tests.transforms.loops import LOOPS, plain, scans, unrolled
from tests.transforms.test_scan import pulled, total
from tinygrad_mlp import nn
from tinygrad_mlp.support.tree import leaves
from tinygrad_mlp.trace.recurrence import Recurrence
from tinygrad_mlp.viz.graph.gradients import backpropagate
from tinygrad_mlp.viz.graph.snapshot import Snapshot

RNG = np.random.default_rng(0)
XS, W = tg.tensor(RNG.normal(size=(4, 2, 3))), tg.tensor(RNG.normal(size=(3, 3)))


@pytest.fixture
def runs(monkeypatch):
    """Roll even short loops, also in eager mode. The result lists those that have run."""
    monkeypatch.setattr(scans, "LEAST_ROLLED", 2)
    monkeypatch.setattr(scans, "_pays_to_prove", lambda length: True)
    seen, run = [], Recurrence.on_arrays
    monkeypatch.setattr(Recurrence, "on_arrays", lambda *args: seen.append(args[0]) or run(*args))
    with tg.accelerate(False):
        yield seen


def agree(function, *args):
    tg.manual_seed(0)
    found = [*leaves(function(*args)), tg.get_rng_state()]
    tg.manual_seed(0)
    with unrolled():
        expected = [*leaves(function(*args)), tg.get_rng_state()]
    for a, b in zip(found, expected, strict=True):
        assert (a.dtype, a.requires_grad) == (b.dtype, b.requires_grad)
        assert_allclose(a.tolist(), b.tolist(), rtol=1e-9, atol=1e-11, equal_nan=False)


TRANSFORMS = {
    "value": lambda f: f,
    "grad": pulled,
    "grad of the weight": lambda f: tg.grad(total(f), 1),
    "second order": lambda f: pulled(tg.grad(total(f), 1)),
    "jacobian": lambda f: tg.jacobian(f, (0, 1)),
    "jvp": lambda f: lambda xs, w: tg.jvp(f, (xs, w), (xs.flip(0), w.T)),
    "hessian": lambda f: tg.hessian(total(f), 1),
    "third order": lambda f: tg.grad(total(tg.grad(total(tg.grad(total(f), 1)), 1)), 1),
    "vmap of grad": lambda f: lambda xs, w: tg.vmap(pulled(f), (None, 0))(xs, tg.stack([w, w.T])),
    "grad of vmap": lambda f: pulled(lambda xs, w: tg.vmap(f, (0, None))(tg.stack([xs, -xs]), w)),
}
QUICK = "value", "grad", "second order"


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in TRANSFORMS]
)
def test_each_loop_under_each_transform(runs, loop, name):
    agree(TRANSFORMS[name](LOOPS[loop]), XS, W)
    assert runs or (loop == "dropout" and "vmap" in name)


@pytest.mark.parametrize("name", [name for name in TRANSFORMS if name not in QUICK])
def test_the_other_transforms(runs, name):
    agree(TRANSFORMS[name](plain), XS, W)
    assert runs


def test_only_results_that_depend_on_a_parameter_require_grad(runs):
    def counted(w):
        return tg.scan(lambda c, x: ((c[0] @ w, c[1] + 0.5), x * 2), (XS[0], 0.0), XS)

    agree(counted, W.clone().requires_grad_())
    assert runs


def test_hooks_and_retained_gradients_of_the_results(runs):
    def doubled(w):
        last, ys = tg.scan(lambda h, x: ((h @ w + x).tanh(), h * x), XS[0], XS)
        ys.register_hook(lambda g: 2 * g)
        last.retain_grad()
        ys *= last
        w.grad = None
        ys.sum().backward()
        return w.grad, last.grad

    agree(doubled, W.clone().requires_grad_())
    assert runs


def test_a_buffer_that_the_body_writes_to(runs):
    def normalised(xs):
        norm = nn.BatchNorm1d(3, dtype=tg.float64)
        ys = tg.scan(lambda h, x: (norm(h + x), h), xs[0], xs)[1]
        return ys, list(norm.buffers())

    agree(normalised, XS)
    assert runs


def appending():
    seen = []
    return lambda h, x: (h + x, seen.append(h)), lambda: tg.stack(seen)


def counting():
    count = 0

    def step(h, x):
        nonlocal count
        count += 1
        return h + count * x, None

    return step, lambda: tg.tensor(count)


def drawing_from_numpy():
    rng = np.random.default_rng(0)
    return lambda h, x: (h + rng.normal() * x, None), lambda: tg.tensor(rng.normal())


def branching():
    return lambda h, x: (h + x if x.sum() > 0 else h - x, None), lambda: ()


def masking():
    return lambda h, x: (h + x[x > 0].sum(), None), lambda: ()


def accumulating():
    w = W.clone().requires_grad_()
    return lambda h, x: (h, (x @ w).sum().backward()), lambda: w.grad


def writing_to_its_row():
    return lambda h, x: (h + x.mul_(2), None), lambda: ()


def writing_through_the_carry():
    outside = XS[0].clone()

    def step(h, x):
        h += x
        return outside, None

    return step, lambda: outside


def asking_for_the_graph():
    w = W.clone().requires_grad_()
    return lambda h, x: (h @ w * (2 if h.requires_grad else 1), None), lambda: ()


def calling_a_primitive():
    calls = []
    twice = tg.primitive(lambda x: calls.append(0) or 2 * x)
    return lambda h, x: (h + twice(x), None), lambda: tg.tensor(len(calls))


def scheduling():
    optimizer = tg.optim.SGD([W.clone().requires_grad_()], 1.0)
    optimizer.step()
    schedule = tg.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return lambda h, x: (h, schedule.step()), lambda: tg.tensor(schedule.get_last_lr())


@pytest.mark.parametrize(
    "make",
    [
        *(appending, counting, drawing_from_numpy, branching, masking, accumulating),
        *(writing_to_its_row, writing_through_the_carry, asking_for_the_graph),
        *(calling_a_primitive, scheduling),
    ],
)
def test_a_body_with_effects_runs_for_each_step(runs, make):
    def looped():
        step, effects = make()
        return tg.scan(step, XS[0], xs := XS.clone())[0], xs, effects()

    agree(looped)
    assert not runs


def test_a_bad_index_at_a_later_step_raises_as_it_does_in_python(runs):
    def looked_up(ids):
        return tg.scan(lambda h, i: (h + W[i], None), W[0], ids)[0]

    for function in (looked_up, compiled := tg.compile(looked_up, strict="pure")):
        function(tg.tensor([0, 1, 2]))
        with pytest.raises(IndexError, match=r"^getitem of \(3, 3\).*: index 7"):
            function(tg.tensor([0, 1, 7]))
    assert runs and "loop" in str(compiled.report())


def test_the_body_may_catch_an_error_at_a_later_step(runs):
    def step(total, a):
        try:
            return total + tg.linalg.cholesky(a), None
        except tg.linalg.LinAlgError:
            return total - 1, None

    function = tg.compile(lambda xs: tg.scan(step, xs[0], xs)[0])
    assert function(tg.tensor([4.0, -4.0, 9.0]).view(3, 1, 1)).item() == 8 and runs


def test_a_loss_on_probabilities_finds_a_sigmoid_that_has_rounded_to_one(runs):
    def loss(logit, column):
        def step(p, x):
            return (logit * x).sigmoid(), column((logit * x).sigmoid())

        last, ys = tg.scan(step, tg.zeros(1), tg.ones(4, 1))
        return sum(F.binary_cross_entropy(p, tg.zeros_like(p)) for p in (last, ys))

    for column, rolls in (lambda p: p[0], False), (tg.squeeze, True):
        assert tg.grad(loss)(tg.tensor(20.0), column).item() == pytest.approx(2)
        assert bool(runs) == rolls


def test_explain_finds_the_op_within_a_loop(runs):
    w = tg.tensor(2.0, requires_grad=True)
    loss = tg.scan(lambda h, _: ((h * w).exp(), None), tg.tensor(1.0), length=4)[0]
    found = str(tg.explain(loss))
    assert runs and "exp" in found and "scan" not in found.replace("tg.scan", "")


@pytest.mark.slow
def test_a_long_layer_passes_gradcheck():
    layer = nn.LSTM(2, 2)
    assert tg.gradcheck(lambda x: layer(x)[0], tg.randn(20, 1, 2))


@pytest.mark.parametrize(("loop", "order"), [("lstm", 1), ("plain", 2), ("nested", 1)])
def test_pictures_show_each_step_with_its_gradient(runs, loop, order):
    w = W.clone().requires_grad_()
    function = tg.grad(total(LOOPS[loop]), 1) if order == 2 else LOOPS[loop]

    def tanhs():
        w.grad = None
        (loss := total(function)(XS, w)).backward()
        graph = Snapshot([loss])
        (leaf,) = [step for step in backpropagate(graph) if step.vertex.node is w._node]
        assert_allclose(leaf.incoming, w.grad, 1e-9)
        assert "scan" not in [op.label for op in graph.ops] and tg.draw(loss).html()
        return [op.gradient for op in graph.ops if op.label == "tanh"]

    found = tanhs()
    with unrolled():
        assert_allclose(*[np.concatenate(gs, None) for gs in (found, tanhs())], 1e-9)
    assert runs
