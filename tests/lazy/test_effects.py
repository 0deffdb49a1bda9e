"""What replay promises, in loops that have become native code."""

import asyncio
import bdb
import contextlib
import gc
import multiprocessing
import pickle
import subprocess
import sys
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tests.lazy.loops import replaying
from tinygrad_mlp import acceleration, nn, optim
from tinygrad_mlp.core.backward import ancestors
from tinygrad_mlp.core.modes import active_replayer, current_scope
from tinygrad_mlp.core.pending import Pending
from tinygrad_mlp.lazy import keeper
from tinygrad_mlp.lazy import replayer as limits
from tinygrad_mlp.lazy.replayer import Replayer
from tinygrad_mlp.nn.turns import turns


class Job:
    def __init__(self, optimizer=optim.Adam):
        tg.manual_seed(0)
        self.model = nn.MLP([4, 8, 3], "tanh")
        self.optimizer = optimizer(self.model.parameters(), lr=0.01)
        self.x, self.y = tg.randn(6, 4), tg.randint(0, 3, (6,))

    def loss(self, y=None):
        self.optimizer.zero_grad()
        self.logits = self.model(self.x)
        return F.cross_entropy(self.logits, self.y if y is None else y)

    def step(self, y=None):
        loss = self.loss(y)
        loss.backward()
        self.optimizer.step()
        return loss

    def run(self, steps=4):
        return [self.step().item() for _ in range(steps)]

    def weights(self):
        return np.concatenate([np.ravel(p.tolist()) for p in self.model.parameters()])


class ByHand(optim.Optimizer):
    """Written as PyTorch's users write theirs."""

    def __init__(self, params, lr):
        super().__init__(params, dict(lr=lr))

    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                state["n"] = state.get("n", 0) + 1
                mean = state.setdefault("mean", tg.zeros_like(p.data))
                mean.mul_(0.9).add_(p.grad.data, alpha=0.1)
                p.data.add_(mean, alpha=-group["lr"] / (1 - 0.9 ** state["n"]))


def is_waiting(x):
    return type(x._array) is Pending and x._array.array is None


def both_ways(story):
    expected = story()
    with replaying(patience=1) as replayer:
        found = story()
    assert any(replayer.log.values())
    assert_allclose(found, expected, rtol=2e-4, atol=1e-6)


@pytest.fixture
def own_replayer(monkeypatch):
    monkeypatch.setattr(acceleration._own, "replayer", Replayer(acceleration._compile))
    return acceleration._own.replayer


def test_accelerate_is_a_call_and_a_block_for_this_thread_only():
    before, elsewhere = active_replayer.get(), []
    with tg.accelerate(False):
        tg.accelerate()
        with tg.accelerate(False):
            assert active_replayer.get() is None
        assert active_replayer.get() is not None
        thread = threading.Thread(target=lambda: elsewhere.append(active_replayer.get()))
        thread.start()
        thread.join()
    assert (active_replayer.get(), elsewhere) == (before, [None])
    with pytest.raises(TypeError, match="For a function"):
        tg.accelerate(print)


@pytest.mark.slow
def test_a_loop_is_compiled_once_it_has_recurred_enough_and_always_at_the_same_step():
    def first_native_step():
        job, replayer = Job(), Replayer(acceleration._compile)
        replayer.log, losses = {}, []
        while not any(replayer.log.values()):
            losses.append(replayer.call(job.step, (), {}).item())
        return losses

    losses = first_native_step()
    assert 100 < len(losses) < 2000
    assert losses == first_native_step()
    assert_allclose(losses, Job().run(len(losses)), rtol=1e-3, atol=1e-6)


def test_blocks_add_up_what_they_have_seen(own_replayer):
    job = Job()
    for _ in range(1000):
        with tg.accelerate():
            waited = is_waiting(job.loss())
            job.step()
    assert waited


@pytest.mark.parametrize("optimizer", [optim.Adam, optim.SGD, optim.RMSprop, ByHand])
def test_changing_numbers_are_inputs_of_one_program(optimizer):
    def story():
        job = Job(optimizer)
        for n in range(12):
            job.optimizer.param_groups[0]["lr"] = 0.01 / (1 + n)
            (job.loss() * (1 + n / 5)).backward()
            job.optimizer.step()
            job.logits.sum().item()
        return job.weights()

    both_ways(story)
    with replaying(patience=1) as replayer:
        story()
    assert replayer._programs <= 3


def test_a_loop_that_reads_nothing_is_cut_into_stretches_that_recur():
    def story():
        job = Job(ByHand)
        for _ in range(12):
            job.step()
        return job.weights()

    both_ways(story)


def test_a_long_loop_without_gradients_is_cut_too(monkeypatch):
    monkeypatch.setattr(limits, "MAX_LENGTH", 20)

    def story():
        x = tg.linspace(0, 1, 5).exp()
        for _ in range(60):
            x = (x * 0.9).sin() + 0.1
        return x.tolist()

    both_ways(story)


def test_a_write_to_an_array_does_not_reach_ops_that_are_waiting():
    array = np.zeros(3, np.float32)
    with replaying():
        for n in range(3):
            array[:] = n
            y = tg.from_numpy(array) * 2
            assert is_waiting(y)
            array[:] = -1
            assert y.tolist() == [2 * n] * 3


@pytest.mark.parametrize("optimizer", [optim.Adam, ByHand])
def test_a_computed_label_that_is_bad_names_its_line_and_changes_nothing(optimizer):
    job, twin = Job(optimizer), Job(optimizer)
    twin.run(8)
    with replaying(patience=1):
        for _ in range(8):
            job.step((job.y * 1.0).long()).item()
        with pytest.raises(IndexError, match="class label") as caught:
            job.step((job.y * 9.0).long())
        assert "return F.cross_entropy(self.logits" in "".join(caught.value.__notes__)
        assert_allclose(job.weights(), twin.weights(), rtol=1e-4, atol=1e-6)
        assert all(p.grad is None for p in job.model.parameters())
        assert np.isfinite(job.run()).all()


@pytest.mark.parametrize("bad", [3, -1])
def test_a_label_or_index_that_is_known_raises_on_its_own_line(bad):
    job = Job()
    with replaying(patience=1):
        job.run()
        with pytest.raises(IndexError, match="class label"):
            job.loss(tg.full((6,), bad))
        for _ in range(4):
            job.model(job.x)[tg.tensor([0, 5])].sum().item()
        with pytest.raises(IndexError):
            job.model(job.x)[tg.tensor([0, 7 * bad])]


def test_ctrl_c_at_any_line_leaves_a_job_that_goes_on():
    def interrupt(after):
        def trace(frame, event, argument):
            nonlocal after
            after -= event == "line"
            if after == 0:
                sys.settrace(None)
                raise KeyboardInterrupt
            return trace if "lazy" in frame.f_code.co_filename else None

        return trace

    job, before = Job(), sys.gettrace()
    with replaying(patience=1):
        job.run()
        for lines in range(1, 500, 3):
            sys.settrace(interrupt(lines))
            try:
                job.step()
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(before)
            with tg.accelerate(False):
                expected = job.loss().item()
            assert job.step().item() == pytest.approx(expected, rel=1e-4, abs=1e-6)
        job.run(20)
        assert is_waiting(job.loss())


def test_ctrl_c_as_any_builtin_returns_leaves_no_layer_open():
    def interrupt(frame, event, argument):
        nonlocal left
        left -= event == "c_return" and frame.f_code.co_name in ("__call__", "scoped")
        if left == 0:
            raise KeyboardInterrupt  # which also removes the profiler

    job, before = Job(), sys.getprofile()
    for calls in range(1, 60):
        left = calls
        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)
            job.loss()
        sys.setprofile(before)
        assert current_scope.get() is None and not turns.calls
    assert left > 0


@pytest.mark.slow
def test_a_debugger_may_show_every_variable_at_every_line():
    class Showing(bdb.Bdb):
        def user_line(self, frame):
            for value in list(frame.f_locals.values()):
                with contextlib.suppress(AttributeError):  # of an object that is half made
                    repr(value) if type(value) in (Pending, tg.Tensor) else None
            self.set_step()

    def story():
        job, before = Job(), sys.gettrace()
        losses = job.run()
        losses.append(Showing().runcall(job.step).item())
        sys.settrace(before)
        return losses + job.run()

    both_ways(story)


def test_another_thread_reads_a_waiting_tensor():
    def story():
        job, seen = Job(), []
        for _ in range(5):
            loss = job.loss()
            thread = threading.Thread(target=lambda x: seen.append(x.item()), args=[loss])
            thread.start()
            thread.join()
            loss.backward()
            job.optimizer.step()
        return [*seen, *job.weights()]

    both_ways(story)


def test_a_thread_with_a_copy_of_the_context_adds_nothing_to_the_stretch():
    async def main():
        job.run(6)  # so that there are shortcuts, both from the start and from the loss on
        for midway in False, True:
            loss = job.loss() if midway else None
            tip = replayer.stretch.tip
            found.extend(await asyncio.to_thread(other.run, 2))
            await asyncio.to_thread(loss.backward if midway else tg.accelerate)
            assert replayer.stretch.tip is tip
        job.optimizer.step()

    job, other, plain, found = Job(), Job(), Job(), []
    with replaying(patience=1) as replayer:
        asyncio.run(main())
    assert_allclose(found, plain.run(7)[:4], rtol=1e-5)
    assert_allclose(job.weights(), plain.weights(), rtol=1e-4, atol=1e-6)


def test_threads_that_watch_a_running_loop_see_only_true_values():
    job, shown, wrong, done = Job(ByHand), [], [], threading.Event()

    def watch():
        while not done.is_set():
            for logits, loss in shown[-1:]:
                again = F.cross_entropy(logits.detach(), job.y).item()
                wrong.extend([loss] * (abs(again - loss.item()) > 1e-5))

    thread, interval = threading.Thread(target=watch), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        with replaying(patience=1):
            for _ in range(200):
                loss = job.step()
                shown.append((job.logits, loss))
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert not wrong
    assert_allclose(shown[-1][1].item(), Job(ByHand).run(200)[-1], rtol=1e-3)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_goes_on_from_the_middle_of_a_step():
    def finish(job, loss):
        loss.backward()
        job.optimizer.step()
        return [loss.item(), *job.run()]

    context = multiprocessing.get_context("fork")
    job, queue = Job(), context.Queue()
    with replaying(patience=1):
        job.run()
        loss = job.loss()
        assert is_waiting(loss)
        child = context.Process(target=lambda: queue.put(finish(job, loss)))
        child.start()
        assert queue.get(timeout=60) == finish(job, loss)
    child.join()


def test_pickles_hold_values_and_nothing_of_replay():
    def story():
        job = Job(ByHand)
        job.run()
        job.step()
        data = pickle.dumps(job.model)
        assert b"lazy" not in data and b"Pending" not in data
        return pickle.loads(data)(job.x).tolist()

    both_ways(story)


def test_the_graph_of_a_native_step_has_all_its_values_and_gradients():
    def story():
        job = Job()
        job.run()
        nodes = [node for node in ancestors([job.step()._node]) if node.op]
        arrays = [x for node in nodes for x in (node.value, node.gradient, *node.args)]
        arrays += [p.grad.numpy() for p in job.model.parameters()]
        return np.concatenate([np.ravel(x) for x in arrays])

    both_ways(story)


def test_pictures_and_findings_are_those_of_eager_mode():
    def story():
        job = Job()
        job.run()
        job.x[0, 0] = np.nan
        loss = job.loss()
        loss.backward()
        findings = str(tg.explain(loss, job.model))
        job = Job()
        job.run()
        return findings, tg.draw(job.step()).source, tg.gradcheck(job.model, (job.x,)).verdict

    expected = story()
    with replaying(patience=1):
        assert story() == expected


def test_a_value_that_is_often_read_comes_to_be_stored():
    job = Job()
    with replaying(patience=1):
        job.run()
        waited = []
        for _ in range(6):
            job.step()
            waited.append(is_waiting(job.logits))
            job.logits.argmax(1).tolist()
    assert waited[0] and not waited[-1]


def test_values_that_are_kept_unread_do_not_keep_old_weights_alive():
    job, kept, weights = Job(), [], []
    with replaying(patience=1):
        job.run()
        for _ in range(60):
            weights.append(weakref.ref(next(job.model.parameters())._array))
            job.step()
            kept.append(job.logits)
    assert sum(ref() is not None for ref in weights) <= 2 * keeper.MAX_KEPT + 1


def test_ever_changing_shapes_use_bounded_memory_and_compile_nothing(own_replayer, monkeypatch):
    monkeypatch.setattr(keeper, "MAX_ENTRIES", 300)
    monkeypatch.setattr("tinygrad_mlp.lazy.budget._SHARE", 100)
    job, sizes = Job(), []
    tracemalloc.start()
    with tg.accelerate():
        for n in range(1, 401):
            job.x, job.y = tg.ones(n, 4), tg.zeros(n, dtype=tg.int64)
            job.step()
            if n % 100 == 0:
                gc.collect()
                sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert max(sizes) - min(sizes) < 500_000
    assert own_replayer._programs == 0


def test_a_program_that_never_repeats_is_mostly_left_alone(own_replayer):
    x, seen = tg.ones(1, requires_grad=True), 0
    with tg.accelerate():
        for n in range(1, 20_000):
            y = x * tg.ones(n % 150 + 1, n // 150 + 1)
            seen += type(y._array) is Pending
            y.sum().item()
    assert 0 < seen < 5000


def test_samples_that_are_changed_at_random_leave_the_steps_native():
    class Flipped(tg.utils.data.Dataset):
        rng = np.random.default_rng(0)

        def __len__(self):
            return 16 * 12

        def __getitem__(self, i):
            x = tg.full((4,), i / 100)
            return -x if self.rng.random() < 0.5 else x

    job = Job()
    with replaying() as replayer:
        for job.x in tg.DataLoader(Flipped(), 16):
            log = replayer.log = {}
            job.step(tg.zeros(16, dtype=tg.int64))
    (end,) = log
    assert log[end] and end.tally.runs > 8


@pytest.mark.parametrize(
    "make", [lambda: nn.Linear(6, 6), lambda: nn.GRUCell(6, 6), lambda: nn.LayerNorm(6)]
)
def test_a_loop_of_inference_that_reads_nothing_runs_natively(make, monkeypatch):
    monkeypatch.setattr(limits, "_TURN", 100)

    def story():
        tg.manual_seed(0)
        layer, x = make(), tg.randn(2, 6)
        with tg.no_grad():
            for _ in range(200):
                x = layer(x).tanh() + 0.1 * x
        return x

    expected = story()
    with replaying() as replayer:
        found = story()
    assert_allclose(found, expected, atol=1e-5)
    assert any(is_native and end.tally.runs > 2 for end, is_native in replayer.log.items())


def test_second_derivatives():
    def story():
        job = Job()
        for _ in range(5):
            job.optimizer.zero_grad()
            x = job.x.detach().requires_grad_()
            (slopes,) = tg.autograd.grad(job.model(x).sum(), x, create_graph=True)
            (bends,) = tg.autograd.grad(slopes[:, 0].sum(), x, create_graph=True)
            ((bends[:, 0] + slopes[:, 1] ** 2) ** 2).mean().backward()
            job.optimizer.step()
        return job.weights()

    both_ways(story)


def test_a_large_array_of_the_users_is_not_copied_so_that_an_op_can_wait():
    x = tg.from_numpy(np.ones((2**13, 2**10), np.float32))
    with replaying():
        tracemalloc.start()
        total = x.sum().item()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert total == 2**23 and peak < 2**22


def test_an_op_that_recurs_on_another_line_has_that_line():
    w, lines = tg.ones(2, requires_grad=True), []

    def one():
        return w.sin()

    def other():
        return (lambda: w.sin())()

    with replaying():
        for f in one, one, one, other, other, one:
            y = f()
            lines.append(y.grad_fn.site.text)
            y.tolist()
    assert ["lambda" in line for line in lines] == [False, False, False, True, True, False]


@pytest.mark.parametrize(
    "change",
    [
        lambda job: job.logits.register_hook(lambda g: g * 3),
        lambda job: job.logits.retain_grad(),
        lambda job: job.first.register_hook(lambda g: -g),
        lambda job: job.first.requires_grad_(False),
    ],
)
def test_a_change_to_a_graph_that_has_recurred(change):
    def story():
        job = Job(optim.SGD)
        job.first = next(job.model.parameters())
        job.run(6)
        loss = job.loss()
        change(job)
        loss.backward()
        kept = job.logits.grad.flatten().tolist() if job.logits.grad_fn.retains_grad else []
        job.optimizer.step()
        return [*kept, *job.run(4), *job.weights()]

    both_ways(story)


def test_the_same_ops_with_other_histories():
    def story():
        a, b, c = (tg.full((3,), n, requires_grad=True) for n in (1.0, 2.0, 3.0))
        twin = a.detach().requires_grad_()
        seen = []
        for x, y in [(a, b)] * 5 + [(b, a), (a, a), (a, twin), (a, c.detach()), (c * 1, b), (a, b)]:
            a.grad = b.grad = c.grad = twin.grad = None
            total = (x * y.sin()).sum()
            total.backward()
            seen += [
                total.item(),
                *[-9 if z.grad is None else z.grad[0].item() for z in (a, b, c, twin)],
            ]
        return seen

    both_ways(story)


def test_a_large_stretch_that_runs_only_a_few_times_is_not_compiled(own_replayer, monkeypatch):
    monkeypatch.setattr("tinygrad_mlp.lazy.entries.PER_ELEMENT", 1000.0)
    x, made = tg.ones(1000), []
    with tg.accelerate():
        for _ in range(15):
            x.sin().sum().item()
            made.append(own_replayer._programs)
    assert made[8] == 0 < made[-1]


def test_a_view_has_the_bits_of_its_base_at_first_sight():
    with replaying():
        x = tg.linspace(0, 9, 1000).exp().log()
        view = x.view(10, 100)
        (view * 2).sum().item()
        assert view.flatten().tolist() == x.tolist()


def test_a_stretch_that_was_cut_before_an_op_may_also_end_by_itself():
    w = tg.ones(2, 3, requires_grad=True)
    with replaying(patience=1):
        for _ in range(4):
            (w.T * 2).sum().backward()
    assert w.grad.tolist() == [[8] * 3] * 2


def test_a_long_step_is_watched_only_now_and_then_until_it_is_compiled():
    made, watched, job = [], [], Job()
    replayer = Replayer(lambda stretch, *_: made.append(stretch.tip.length) or "not now")

    def step():
        h = job.model(job.x)
        for _ in range(500):
            h = h.sin()
        watched.append(type(h._array) is Pending)
        job.optimizer.zero_grad()
        h.sum().backward()
        job.optimizer.step()

    while not made and len(watched) < 100:
        replayer.call(step, (), {})
    assert made[0] > 1000 and 20 < len(watched) < 80
    assert sum(watched) < len(watched) / 5


@pytest.mark.slow
def test_a_program_that_ends_at_once_does_not_load_replay():
    code = """if True:
        import sys, tinygrad_mlp as tg
        tg.accelerate()
        for steps in 100, 20_000:
            kinds = {type(tg.ones(2).sin()._array).__name__ for _ in range(steps)}
            print("tinygrad_mlp.lazy" in sys.modules, "Pending" in kinds)
    """
    shown = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert shown.split() == ["False", "False", "True", "True"]
