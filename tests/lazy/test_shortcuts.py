"""The native routines that stand in for replay's Python, and when they must stand back."""

import gc
import sys
import weakref

import numpy as np
import pytest

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tests.lazy.loops import replaying
from tests.lazy.test_effects import Job, both_ways
from tinygrad_mlp import nn
from tinygrad_mlp.compiler.shortcuts.routines import Routine
from tinygrad_mlp.core.backward import ancestors
from tinygrad_mlp.lazy.replayer import Replayer


class Box:
    __slots__ = ("__weakref__", "content", "label")


def boxed(content):
    box = Box()
    box.content = content
    return box


@pytest.fixture
def moving():
    """Copies a box's content into a new one, and empties the old, if it is no negative number."""
    r = Routine(1)
    content = r.field(r.arguments[0], Box, "content")
    r.same(r.attempt(TypeError, lambda x: x >= 0, content), True)
    new = r.new(Box, content=r.pack(content, r.call(int, content)), label="new")
    r.put(r.arguments[0], Box, content=None)
    return r.returning(new)


def test_a_routine_makes_and_changes_objects(moving):
    new = moving(old := boxed(2.5))
    assert (type(new), new.content, new.label, old.content) == (Box, (2.5, 2), "new", None)


@pytest.mark.parametrize("given", [(), (1, 2), (None,), (7,), (Box(),), (boxed(-1),), (boxed(""),)])
def test_a_routine_gives_none_for_anything_unexpected(moving, given):
    assert moving(*given) is None


def test_a_routine_raises_what_it_calls_raises_and_keeps_nothing(moving):
    class Number(float):
        pass

    with pytest.raises(OverflowError):
        moving(box := boxed(Number("inf")))
    assert box.content == np.inf
    held = [weakref.ref(x) for x in (box, box.content, moving(boxed(Number(1))).content[0])]
    del box
    assert [x() for x in held] == [None] * 3


def test_a_routine_tells_arrays_by_dtype_shape_and_strides():
    r, sample = Routine(1), np.zeros((3, 3), np.float32)[::-1]
    r.like(r.arguments[0], sample)
    is_like = r.returning(r.pack())
    others = sample.T, sample[:2], sample[0], sample[::-1], sample.view(np.int32), np.float32(0)
    assert is_like(np.ones((3, 3), np.float32)[::-1]) == ()
    assert [is_like(x) for x in others] == [None] * 6


def residuals(job, scale=1.0):
    x = job.x.detach().requires_grad_()
    u = job.model(x * scale)
    (slopes,) = tg.autograd.grad(u, x, tg.ones_like(u), create_graph=True)
    (bends,) = tg.autograd.grad(slopes[:, 0].sum(), x, create_graph=True)
    return (bends[:, 0] + slopes[:, 1] ** 2).square().mean()


def looked_up(job):
    job.table = getattr(job, "table", None) or nn.Embedding(3, 4)
    rows = tg.zeros(2, 6, 3)
    rows[0], rows[1] = job.model(job.table(job.y)), job.model(job.x).cumsum(0) ** 1.5
    return F.cross_entropy(rows.nan_to_num().sum(0), job.model(job.x).argmax(1))


def train(job, loss_of):
    job.optimizer.zero_grad()
    loss = loss_of(job)
    loss.backward()
    job.optimizer.step()
    return loss


@pytest.mark.parametrize("loss_of", [Job.loss, residuals, looked_up])
def test_a_step_that_has_recurred_is_looked_up_and_walked_no_more(loss_of, monkeypatch):
    job, slow = Job(), []
    with replaying(patience=1):
        for _ in range(6):
            train(job, loss_of)
        monkeypatch.setattr("tinygrad_mlp.lazy.stretch.Stretch.extend_key", slow.append)
        monkeypatch.setattr(Replayer, "watch_pass", slow.append)
        assert np.isfinite(train(job, loss_of).item())
    assert slow == []


def test_a_recorded_pass_that_is_repeated_makes_the_graph_of_eager_mode():
    def outline(scope):
        return scope and (type(scope[0]).__name__, outline(scope[1]))

    def story():
        job = Job()
        for _ in range(6):
            loss = train(job, residuals)
        nodes = [node for node in ancestors([loss._node]) if node.op]
        stories.append([(n.op, n.params, n.site, outline(n.scope), n.value.shape) for n in nodes])
        stories.append(tg.draw(loss).source.count("\n"))
        return np.concatenate([np.ravel(x) for n in nodes for x in (n.value, n.gradient)])

    stories = []
    with replaying(patience=100):  # where the sums of slices are recorded alike
        expected = story()
    with replaying(patience=1):
        np.testing.assert_allclose(story(), expected, rtol=1e-3, atol=1e-5)
    assert stories[:2] == stories[2:]


def test_a_recorded_pass_follows_a_number_that_changes():
    def story():
        job = Job()
        scales = [1.0] * 5 + [2.0] * 3 + [0.5, 3.0, 1.0]
        return [train(job, lambda job, s=s: residuals(job, s)).item() for s in scales]

    both_ways(story)


def test_the_same_graph_with_other_targets_and_seeds():
    def story():
        a, b = (tg.full((3,), n, requires_grad=True) for n in (1.0, 2.0))
        seen = []
        for x, seed in [(a, 1.0)] * 5 + [(b, 1.0), (a, 3.0), (a, None), (a, 1.0)]:
            for create_graph in False, True:
                total, g = (a * b.sin()).sum(), seed and tg.tensor(seed)
                seen += tg.autograd.grad(total, x, g, create_graph=create_graph)[0].tolist()
        return seen

    both_ways(story)


def test_a_repeated_pass_releases_the_graph_before_it():
    job = Job()
    with replaying(patience=1):
        losses = [job.step() for _ in range(7)]
        assert [loss.grad_fn.released for loss in losses] == [True] * 6 + [False]
        with pytest.raises(RuntimeError, match="released"):
            losses[-2].backward()


@pytest.mark.parametrize("loss_of", [Job.loss, residuals])
def test_shortcuts_leak_nothing(loss_of):
    def blocks_after(steps):
        for _ in range(steps):
            train(job, loss_of)
        gc.collect()
        return sys.getallocatedblocks()

    job = Job()
    with replaying(patience=1):
        before = blocks_after(300)
        assert blocks_after(300) - before < 100


def test_a_model_that_holds_its_own_output_is_collected():
    job = Job()
    with replaying(patience=1):
        for _ in range(6):
            job.step()
            job.model.latest = job.logits
    model = weakref.ref(job.model)
    del job
    gc.collect()
    assert model() is None


def test_a_call_of_one_of_our_functions_is_repeated_whole(monkeypatch):
    def story():
        tg.manual_seed(0)
        block, x = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0), tg.randn(3, 2, 4)
        optimizer = tg.optim.SGD(block.parameters(), 0.1)
        for _ in range(7):
            calls.clear()
            optimizer.zero_grad()
            loss = block(x.sin())[0].exp().mean()
            loss.backward()
            optimizer.step()
        nodes = [node for node in ancestors([loss._node]) if node.op]
        seen.append((len(calls), tg.draw(loss).source.count("\n"), {n.site for n in nodes}))
        return np.concatenate([np.ravel(x) for n in nodes for x in (n.value, n.gradient)])

    calls, seen, dropout = [], [], tg.nn.functional.attention.dropout
    monkeypatch.setattr(
        "tinygrad_mlp.nn.functional.attention.dropout", lambda *a: calls.append(0) or dropout(*a)
    )
    with replaying(patience=100):
        expected = story()
    with replaying(patience=1):
        np.testing.assert_allclose(story(), expected, rtol=1e-3, atol=1e-5)
    assert (seen[0][0], seen[1][0], seen[0][1:]) == (1, 0, seen[1][1:])


def dropping(x, w, n):
    return F.dropout(x, 0.5)


def in_place(x, w, n):
    F.leaky_relu(x, 0.1, inplace=True)
    return x


def viewing(x, w, n):
    x.diagonal().mul_(2)
    return x


def changing(x, w, n):
    return F.layer_norm(x, (3,), w if n != 6 else None, eps=0.1 * (1 + n // 8))


def freezing(x, w, n):
    with tg.set_grad_enabled(n != 5):
        y = F.linear(x[None], x.detach() if n == 7 else x, w.requires_grad_(n != 8))
    return x * y.requires_grad + y


def on_rows_that_are_written(x, w, n):
    rows = tg.zeros(8, 3)
    rows[:2] = max(n - 7, 1)
    return F.layer_norm(x, (3,), rows[0]) + F.mse_loss(x, tg.full((3, 3), float(max(n, 7))))


def keeping_statistics(x, w, n):
    mean, variance = tg.zeros(3), tg.ones(3)
    return F.batch_norm(x, mean, variance, w, training=n != 9) + mean * variance


def writing_to_the_result(x, w, n):
    y = F.linear(x[None], x, w)
    y[0, 1] = w * n
    return y.mul_(x)


CALLS = [dropping, in_place, viewing, changing, freezing]
CALLS += [on_rows_that_are_written, keeping_statistics, writing_to_the_result]


@pytest.mark.parametrize("call", CALLS)
def test_a_call_that_has_recurred_keeps_its_effects_and_follows_its_arguments(call):
    def story():
        tg.manual_seed(0)
        a, w, seen = tg.randn(3, 3, requires_grad=True), tg.randn(3, requires_grad=True), []
        for n in range(11):
            a.grad = None
            call(a.sin(), w, n).cos().sum().backward()
            seen += a.grad.flatten().tolist()
        return seen + ([] if w.grad is None else w.grad.tolist())

    both_ways(story)
