"""A compiled function gives what the plain one gives, and is never silently stale."""

import copy
import dataclasses
import functools
import logging
import pickle
import random
import re
import time
import types
import warnings

import numpy as np
import pytest

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp import nn, optim
from tinygrad_mlp.support import tree

pytestmark = pytest.mark.filterwarnings("error::tinygrad_mlp.compiler.CompileWarning")
SCALE = 2.0


def numbers(results):
    return [
        x.detach().numpy().copy() if isinstance(x, tg.Tensor) else x for x in tree.leaves(results)
    ]


def same_both_ways(story, replayed=None):
    """``story(prepare)`` yields what it sees, when ``prepare`` compiles and when it does not."""

    def told(prepare):
        tg.manual_seed(0)
        np.random.seed(0)  # noqa: NPY002
        random.seed(0)
        return [value for seen in story(prepare) for value in numbers(seen)]

    expected = told(lambda function: function)
    if replayed:
        made = []
        got = told(lambda function: made.append(tg.compile(function, strict=True)) or made[-1])
        (reason,) = filter(None, [function._on_arguments.impurity for function in made])
        assert re.search(replayed, reason)
        assert f"at {story.__code__.co_filename}:" in reason
    else:
        got = told(functools.partial(tg.compile, strict="pure"))
    assert len(got) == len(expected) > 0
    for ours, theirs in zip(got, expected, strict=True):
        assert type(ours) is type(theirs)
        if ours is not None:
            np.testing.assert_allclose(ours, theirs, 2e-4, 1e-5, strict=True)


def story(replayed=None):
    def test_of(function):
        return lambda: same_both_ways(function, replayed)

    return test_of


class Job:
    def __init__(self, prepare, make_optimizer=optim.Adam, **settings):
        self.model = nn.MLP([4, 6, 3], activation="tanh", **settings)
        self.optimizer = make_optimizer(self.model.parameters(), lr=0.05)
        self.losses = []
        self.step = prepare(self.plain_step)

    def plain_step(self, x, y):
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self.model(x), y)
        loss.backward()
        self.optimizer.step()
        return loss

    def run(self, batch=8, steps=3):
        for _ in range(steps):
            self.losses.append(self.step(tg.randn(batch, 4), tg.randint(0, 3, (batch,))))
        return self.losses, self.everything()

    def everything(self):
        gradients = [p.grad for p in self.model.parameters()]
        return self.model.state_dict(), gradients, self.optimizer.state_dict()["state"]


# What may change between calls


@story()
def test_the_short_last_batch_and_other_shapes(prepare):
    job = Job(prepare)
    for batch in (8, 3, 8, 1, 3):
        yield job.run(batch)


@story()
def test_train_and_eval_with_dropout_and_running_statistics(prepare):
    job = Job(prepare, optim.SGD, dropout=0.3, norm="batch")
    for mode in (True, False, True, False):
        job.model.train(mode)
        yield job.run()


@story()
def test_frozen_replaced_and_reloaded_parameters(prepare):
    job = Job(prepare)
    first, *_, last = [layer for layer in job.model.modules() if isinstance(layer, nn.Linear)]
    saved = copy.deepcopy((job.model.state_dict(), job.optimizer.state_dict()))
    changes = [
        lambda: first.weight.requires_grad_(False),
        lambda: first.weight.requires_grad_(True),
        lambda: job.model.load_state_dict(saved[0]),
        lambda: job.optimizer.load_state_dict(saved[1]),
        lambda: setattr(first.bias, "data", tg.ones(6)),
        lambda: first.weight.data.mul_(0.5),
        lambda: first.weight.detach().numpy().fill(0.1),
        lambda: setattr(first.weight, "data", tg.randn(4, 6).T),
        lambda: job.plain_step(tg.randn(8, 4), tg.randint(0, 3, (8,))),
        lambda: setattr(last, "weight", nn.Parameter(tg.randn(3, 6))),
        job.model.double,
    ]
    for change in changes:
        yield job.run()
        change()
    yield job.run()


def test_a_changed_learning_rate_needs_no_new_program():
    def schedule(prepare):
        job = Job(prepare)
        job.run()
        programs = list(job.step._on_arguments.programs if hasattr(job.step, "report") else ())
        for lr in (0.5, 0, np.float32(0.25), *np.linspace(0.1, 0.01, 20)):
            job.optimizer.param_groups[0]["lr"] = lr
            yield job.run(steps=1)
        assert (
            list(job.step._on_arguments.programs if hasattr(job.step, "report") else ()) == programs
        )

    same_both_ways(schedule)


@story()
def test_a_scheduler_inside_the_step(prepare):
    job = Job(lambda step: step)
    scheduler = optim.lr_scheduler.ExponentialLR(job.optimizer, 0.7)

    def step(x, y):
        loss = job.plain_step(x, y)
        scheduler.step()
        return loss

    job.step = prepare(step)
    yield job.run(steps=6), scheduler.last_epoch, scheduler.get_last_lr()


@story()
def test_a_learning_rate_that_the_function_reads_itself(prepare):
    job = Job(lambda step: step)
    job.step = prepare(lambda x, y: job.plain_step(x, y) * job.optimizer.param_groups[0]["lr"])
    for lr in (0.1, 0.2):
        job.optimizer.param_groups[0]["lr"] = lr
        yield job.run()


def scaled(x):
    return x * SCALE


@dataclasses.dataclass(slots=True)
class Slotted:
    factor: float = 1.0


def test_changed_closures_globals_attributes_and_containers(monkeypatch):
    def changes(prepare):
        class Settings:
            shared = 1.0

            @property
            def doubled(self):
                return 2 * self._hidden

        rate, array, tensor = 0.1, np.ones(3, np.float32), tg.ones(3)
        settings, slotted, module = Settings(), Slotted(), types.ModuleType("configuration")
        settings._hidden = settings.by_name = module.factor = 1.0
        table, chosen, name = {"terms": [1.0]}, {1}, "by_" + str.lower("NAME")
        partial = functools.partial(lambda box, x: x * box[0], box := [1.0])

        @prepare
        def f(x):
            numbers = rate + settings.shared + settings.doubled + slotted.factor + module.factor
            numbers += sum(table["terms"]) + sum(chosen) + getattr(settings, name) + array.sum()
            return partial(scaled(x)) * array + tensor + numbers

        def three_calls():
            return [f(tg.ones(3)) for _ in range(3)]

        monkeypatch.setitem(globals(), "SCALE", 2.0)
        yield three_calls()
        rate = 0.5
        yield three_calls()
        tensor = tg.zeros(3)
        for change in [
            lambda: array.fill(4),
            lambda: tensor.fill_(7),
            lambda: monkeypatch.setitem(globals(), "SCALE", 3.0),
            lambda: setattr(Settings, "shared", 5.0),
            lambda: setattr(settings, "shared", 6.0),
            lambda: setattr(settings, "_hidden", 7.0),
            lambda: setattr(settings, name, 8.0),
            lambda: setattr(slotted, "factor", 9.0),
            lambda: setattr(module, "factor", 10.0),
            lambda: table["terms"].append(11.0),
            lambda: table.update(terms=[12.0]),
            lambda: chosen.add(13),
            lambda: box.__setitem__(0, 14.0),
        ]:
            yield three_calls()
            change()
        yield three_calls()

    same_both_ways(changes)


@story()
def test_python_arguments_and_nested_ones(prepare):
    f = prepare(lambda batch, power=1, *, name="x": {"out": (batch[name] ** power, power)})
    batch = {"x": tg.tensor([2, 3]), "y": tg.tensor([4.0, 5.0])}
    for _ in range(2):
        yield f(batch), f(batch, 2), f(batch, 2.0), f(batch, True), f(batch, power=3, name="y")


@story()
def test_arguments_of_any_dtype_order_and_kind(prepare):
    f = prepare(lambda x: tg.as_tensor(x) * 2)
    x = np.arange(6.0).reshape(2, 3)
    kinds = [x, x.astype("f4"), x.astype("u1"), np.asfortranarray(x), x[:, ::-1], x[0, 0, ...]]
    for kind in (*kinds, pickle.loads(pickle.dumps(x))) * 2:
        yield f(kind), f(tg.from_numpy(kind)), f(tg.tensor(kind, name="x"))


@story()
def test_numpy_code_on_array_arguments_keeps_numpy_s_meaning(prepare):
    model = nn.Linear(6, 2)

    @prepare
    def f(x):
        assert isinstance(x, np.ndarray)
        flat = (x / 255).reshape(len(x), -1)
        return model(flat[1:]), x.std(axis=0), x.astype(np.float32).T, tg.ones(3) * x, x

    for seed in range(3):
        yield f(np.random.default_rng(seed).integers(0, 255, (4, 2, 3), np.uint8))


@story()
def test_arguments_that_are_the_same_tensor(prepare):
    def bump(a, b):
        a += 1
        return a * b

    f, a, b = prepare(bump), tg.ones(3), tg.ones(3)
    for _ in range(2):
        yield f(a, a), f(a, b), f(b, a), f(b, b), a, b


@story(replayed="memory that")
def test_arguments_that_overlap(prepare):
    def bump(a, b):
        a += 1
        return a[:2] * b

    f, a = prepare(bump), tg.arange(4.0)
    for _ in range(2):
        yield f(a, tg.ones(2)), f(a, tg.ones(2)), f(a, a[1:3]), a


@story()
def test_tensors_that_swap_and_views_that_follow(prepare):
    a, b = tg.randn(5, 5), tg.randn(5, 5)
    row = a[2]

    @prepare
    def swap():
        old = a.clone()
        a.copy_(b.T @ a / 3)
        b.copy_(old.T)

    for _ in range(4):
        yield swap(), a, b, row


@story()
def test_hand_written_updates(prepare):
    w, v = tg.randn(3, requires_grad=True), tg.randn(3, requires_grad=True)

    @prepare
    def step(x):
        loss = ((w * x + v) ** 2).sum()
        loss.backward()
        w.data -= 0.1 * w.grad
        v.data = v.data - 0.1 * v.grad
        w.grad.zero_()
        v.grad = None
        return loss.item()

    for _ in range(5):
        old = v.data
        yield step(tg.randn(3)), w, v, old, w.grad, v.grad


@story()
def test_gradients_that_add_up_and_are_used_outside(prepare):
    job = Job(lambda step: step)
    backward = prepare(lambda x: job.model(x).square().mean().backward())
    for i in range(8):
        backward(tg.randn(5, 4))
        yield job.everything()
        if i % 3 == 2:
            job.optimizer.step()
            job.optimizer.zero_grad(set_to_none=i == 2)


@story()
def test_an_argument_that_the_function_makes_a_leaf(prepare):
    def slope(x):
        x.requires_grad_().sin().sum().backward()
        return x.grad

    f = prepare(slope)
    for x in (tg.randn(3), tg.randn(3), *[tg.randn(3)] * 3):
        yield f(x), x.requires_grad, x.grad


@story()
def test_hooks_added_later(prepare):
    job = Job(prepare, optim.SGD)
    yield job.run()
    handle = next(job.model.parameters()).register_hook(lambda g: g * 3)
    yield job.run()
    handle.remove()
    job.model.register_forward_hook(lambda module, inputs, output: output * 2)
    yield job.run()


@story()
def test_our_random_draws(prepare):
    own = tg.Generator().manual_seed(1)
    f = prepare(lambda: (tg.rand(5, 3), tg.randn(7), tg.randint(0, 9, (4,), generator=own)))
    yield f(), tg.rand(2), f(), f()
    tg.manual_seed(3)
    yield f()


# Whose the results are


@story()
def test_results_and_gradients_that_are_kept(prepare):
    job = Job(prepare)
    bias = list(job.model.parameters())[-1]
    kept = []
    for keep in (lambda g: g, lambda g: g.detach(), lambda g: g.numpy(), lambda g: g[1:]) * 2:
        job.run(steps=2)
        kept.append(keep(bias.grad))
    yield kept, job.losses


@story()
def test_a_graph_from_before_a_compiled_step_keeps_its_values(prepare):
    job = Job(prepare)
    job.run()
    x = tg.randn(2, 4, requires_grad=True)
    earlier = job.model(x).sum()
    job.run()
    yield tg.autograd.grad(earlier, x)


@story()
def test_differentiating_a_result_to_second_order(prepare):
    model = nn.MLP([3, 5, 2], activation="tanh", dropout=0.2)
    f = prepare(lambda x, scale: (model(x * scale), x.detach().sum()))
    for _ in range(3):
        x, scale = tg.randn(4, 3, requires_grad=True), np.ones(3, np.float32)
        y, constant = f(x * 2, scale)
        scale[0] = 9
        (slope,) = tg.autograd.grad(y.sum(), x, create_graph=True)
        (slope.square().sum() + y.sum()).backward()
        yield y, constant.requires_grad, x.grad, [p.grad for p in model.parameters()]


@story()
def test_a_compiled_module_in_an_eager_loop(prepare):
    job = Job(lambda step: step)
    job.model = prepare(job.model)
    yield job.run(steps=5)
    with tg.no_grad():
        yield job.model(tg.ones(8, 4)).requires_grad


def test_a_result_of_overwritten_parameters_says_so():
    losses, _ = Job(tg.compile).run()
    with pytest.raises(RuntimeError, match="overwrote the parameters"):
        losses[-1].backward()


@story()
def test_transforms_inside_and_outside(prepare):
    def energy(w, x):
        return (w * x).tanh().sum() ** 2

    inside = prepare(tg.vmap(tg.grad(energy), in_axes=(None, 0)))
    compiled = prepare(energy)
    for _ in range(3):
        w, xs = tg.randn(3), tg.randn(4, 3)
        yield inside(w, xs), tg.vmap(compiled, in_axes=(None, 0))(w, xs)
        yield tg.grad(compiled)(w, xs[0]), tg.hessian(compiled)(w, xs[0])


# What cannot be compiled


@story(replayed="branch")
def test_a_branch_on_data(prepare):
    f = prepare(lambda x: 2 * x if x.sum() > 0 else 3 * x)
    yield [f(tg.tensor(sign)) for sign in (1.0, -1.0) * 20]


@story(replayed="array argument")
def test_a_branch_on_an_array(prepare):
    f = prepare(lambda x: tg.tensor(x) * (2 if x.sum() > 0 else 3))
    yield [f(np.array([sign])) for sign in (1.0, -1.0) * 2]


@story(replayed="array argument")
def test_a_write_to_an_array_argument(prepare):
    def f(x):
        x[0] += 1
        return tg.tensor(x) * 2

    f, x = prepare(f), np.zeros(2)
    yield f(x), f(x), f(x), x


@story(replayed="item")
def test_item_in_the_middle(prepare):
    f = prepare(lambda x: abs(x.sum().item()))
    yield [f(tg.randn(3)) for _ in range(4)]


@story(replayed="numpy")
def test_a_write_through_numpy(prepare):
    x = tg.zeros(2)

    @prepare
    def f():
        x.add_(1).numpy()[0] += 1
        return x * 2

    yield f(), f(), f(), x


@story(replayed="mask")
def test_a_shape_that_depends_on_data(prepare):
    f = prepare(lambda x: x[x > 0] * 2)
    yield [f(tg.randn(6)) for _ in range(4)]


@pytest.mark.parametrize("source", ["global", "generator", "python"])
def test_other_random_draws(source):
    def noisy(prepare):
        generator = np.random.default_rng(0)
        draw = {
            "global": lambda: np.random.normal(),  # noqa: NPY002
            "generator": lambda: generator.normal(),
            "python": lambda: random.gauss(),
        }[source]
        f = prepare(lambda x: x + draw())
        yield [f(tg.zeros(2)) for _ in range(5)]

    same_both_ways(noisy, "random|generator")


@pytest.mark.parametrize("draw", [time.perf_counter, lambda: np.random.default_rng().normal()])
def test_the_clock_and_unseeded_generators(draw):
    f = tg.compile(lambda x: x + draw())
    assert len({f(tg.zeros(1, dtype=tg.float64)).item() for _ in range(5)}) == 5
    assert f.report().way == "replayed"


@pytest.mark.parametrize("kind", ["list", "counter", "attribute", "argument", "iterator", "array"])
def test_python_side_effects(kind):
    def effects(prepare):
        log, count, box = [], 0, types.SimpleNamespace(last=None)
        counting, tally = iter(range(99)), np.zeros(1)

        def to_list(x, given):
            log.append(x * 2)

        def to_counter(x, given):
            nonlocal count
            count += 1

        def to_attribute(x, given):
            box.last = x * 2

        def to_argument(x, given):
            given.append(given.pop() + 1)

        def to_iterator(x, given):
            return x * next(counting)

        def to_array(x, given):
            tally[0] += 1

        f, given = prepare(locals()[f"to_{kind}"]), [1000.5]
        for _ in range(5):
            yield f(tg.randn(2), given), log, count, box.last, given, tally.copy()

    same_both_ways(effects, "changes|iterator")


def test_printing_and_logging_happen_on_every_call(capsys, caplog):
    printing = tg.compile(lambda x: print("step") or x * 2)
    logged = tg.compile(lambda x: logging.getLogger("job").warning("step") or x * 2)
    for _ in range(5):
        printing(tg.ones(1)), logged(tg.ones(1))
    assert capsys.readouterr().out.count("step") == len(caplog.records) == 5


@story(replayed="keeps changing")
def test_a_number_that_changes_on_every_call(prepare):
    f = prepare(lambda x, weight: x * weight)
    yield [f(tg.ones(2), i / 7) for i in range(60)]


@story(replayed="built before the call")
def test_backward_through_an_outer_graph(prepare):
    w = tg.ones(2, requires_grad=True)
    f = prepare(lambda h: (h * h).sum().backward())
    for i in range(3):
        yield f(w * i), w.grad


@story(replayed="history")
def test_history_added_to_an_outer_tensor(prepare):
    w, total = tg.ones(2, requires_grad=True), tg.zeros(2)
    f = prepare(lambda: total.add_(w * w))
    yield f(), f(), f(), tg.autograd.grad(total.sum(), w)


@story(replayed="returns a")
def test_a_result_that_is_some_other_object(prepare):
    f = prepare(lambda x: types.SimpleNamespace(y=x * 2))
    yield [f(tg.randn(2)).y for _ in range(3)]


def test_strict_raises_with_the_line_and_changes_nothing():
    total = tg.zeros(1)

    @tg.compile(strict="pure")
    def f(x):
        total.add_(1)
        return x if total > 0 else -x

    with pytest.raises(tg.CompileError, match=r"branch.*test_promises.py:\d+: return x if total"):
        f(tg.ones(1))
    assert total.item() == 0
    assert "branch" in f.report().fallback


def test_warn_false_is_quiet():
    with warnings.catch_warnings(action="error"):
        assert tg.compile(lambda x: x.item() + 1, warn=False)(tg.ones(1)) == 2


# Errors


@pytest.mark.parametrize("label", [-1, 3, 2**40])
def test_a_bad_label_raises_before_anything_changes(label):
    job = Job(tg.compile, dropout=0.1)
    job.run()
    x, y = tg.randn(8, 4), tg.tensor([0] * 7 + [label])
    before = numbers(job.everything()[::2])
    with pytest.raises(IndexError, match=str(label)):
        job.step(x, y)
    np.testing.assert_equal(numbers(job.everything()[::2]), before)
    job.run()
    assert job.step.report().way == "pure"


@pytest.mark.parametrize("index", [3, -4, 2**62, -(2**63)])
def test_a_bad_index_raises_for_reads_and_writes(index):
    def write(x, i):
        x[i] = 1.0

    for f in (tg.compile(lambda x, i: x[i], strict="pure"), tg.compile(write, strict="pure")):
        x = tg.zeros(3, 2)
        f(x, tg.tensor([-3, 0]))
        before = x.tolist()
        with pytest.raises(IndexError):
            f(x, tg.tensor([0, index]))
        assert x.tolist() == before


def test_only_callables_compile():
    with pytest.raises(TypeError, match="function or a module"):
        tg.compile(3)
    with pytest.raises(ValueError, match="from 1 to"):
        tg.set_num_threads(0)


# NumPy calls between segments


def test_a_primitive_runs_on_every_call_between_native_kernels():
    calls = []

    @tg.primitive
    def cube(x):
        calls.append(x.shape)
        return x**3

    cube.defvjp(lambda g, out, x: g * 3 * x**2)
    f = tg.compile(tg.grad(lambda x: cube(x.sin()).exp().sum()), strict="pure")
    for x in np.random.default_rng(0).normal(size=(3, 5)):
        slope = np.exp(np.sin(x) ** 3) * 3 * np.sin(x) ** 2 * np.cos(x)
        np.testing.assert_allclose(f(tg.tensor(x)), slope)
    assert len(calls) == 3
    report = f.report()
    assert [k.ops for k in report.kernels if k.kind == "numpy"] == [["cube"], ["cube_vjp"]]
    assert "written in NumPy" in repr(report)


@story(replayed="another shape")
def test_a_primitive_whose_shape_depends_on_data(prepare):
    positive = tg.primitive(lambda x: x[x > 0])
    f = prepare(lambda x: positive(x) * 2)
    yield f(tg.tensor([1.0, -1])), f(tg.tensor([1.0, 2])), f(tg.tensor([-1.0, 3]))


def test_methods_and_copies():
    class Net(nn.Linear):
        @tg.compile(strict="pure")
        def forward(self, x):
            return super().forward(x).relu()

    x, first, second = tg.randn(2, 3), Net(3, 2), Net(3, 2)
    for net in (first, second, first):
        np.testing.assert_allclose(net(x).detach(), nn.Linear.forward(net, x).relu().detach(), 1e-5)
    compiled = tg.compile(nn.Linear(3, 2))
    assert pickle.loads(pickle.dumps(compiled))(x).tolist() == compiled(x).tolist()


@story()
def test_parameters_that_are_views_of_one_vector(prepare):
    job = Job(prepare)
    flat = tg.randn(sum(p.numel() for p in job.model.parameters())) / 3
    pieces = flat.split([p.numel() for p in job.model.parameters()])
    for p, piece in zip(job.model.parameters(), pieces, strict=True):
        p.data = piece.view(p.shape)
    yield job.run(), flat
    p.data = p.data.clone()
    yield job.run(), flat


@story()
def test_state_in_memory_that_numpy_shares(prepare):
    array = np.ones(3, np.float32)
    total = tg.from_numpy(array)
    f = prepare(lambda x: total.mul_(2).add_(x).sum())
    for _ in range(4):
        yield f(tg.randn(3)), array.copy()
        array[0] = 5


def test_steady_calls_stay_on_the_quick_path(monkeypatch):
    job = Job(tg.compile, dropout=0.1)
    job.run()
    monkeypatch.setattr(job.step._on_arguments, "_dispatch", None)
    before = len(job.losses)
    for _ in range(3):
        job.losses.append(job.step(tg.randn(8, 4), tg.randint(0, 3, (8,))))
    assert len({loss.item() for loss in job.losses}) == before + 3


class Gate(tg.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        is_open = x > 0
        ctx.rule = lambda g: g * is_open
        return x * 1

    @staticmethod
    def backward(ctx, g):
        return ctx.rule(g)


def gated_by_a_mask(x):
    y, is_open = x * 1, x > 0
    y.register_hook(lambda g: g * is_open)
    return y


def gated_by_the_argument(x):
    y = x * 1
    y.register_hook(lambda g, x=x: g * (x > 0))
    return y


@pytest.mark.parametrize("gated", [Gate.apply, gated_by_a_mask, gated_by_the_argument])
@pytest.mark.parametrize("looped", [False, True])
def test_a_backward_function_sees_the_tensors_of_its_own_call(gated, looped):
    def each_row(x):
        return tg.scan(lambda carry, row: (carry, gated(row)), None, x)[1]

    function = tg.compile(each_row if looped else lambda x: gated(x))
    for sign in 1, 1, -1, 1:
        x = (sign * (tg.arange(80.0) % 3 - 1)).view(40, 2).requires_grad_()
        function(x).sum().backward()
        assert x.grad.equal((x > 0).float())
