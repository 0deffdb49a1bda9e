"""The less obvious ways in which a function can depend on Python, or change it."""

import array
import copy
import dataclasses
import os
import threading
import types

import numpy as np
import pandas as pd
import pytest

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tests.compiler.test_promises import Job, same_both_ways, story
from tinygrad_mlp import nn, optim

pytestmark = pytest.mark.filterwarnings("error::tinygrad_mlp.compiler.CompileWarning")


@story()
def test_hidden_reads(prepare):
    @dataclasses.dataclass
    class Config:
        scale: float = 1.0

    class Base:
        shift = 1.0

    class Derived(Base):
        pass

    def helper(x, power=1):
        return x**power

    config, steps, numbers = Config(), {"add": tg.add, "mul": tg.mul}, array.array("d", [1])

    @prepare
    def f(x):
        for step in steps.values():
            x = step(x, 3)
        scale = next(iter(dataclasses.asdict(config).values()))
        return helper(x) * scale + Derived.shift + numbers[0]

    for change in [
        lambda: setattr(config, "scale", 2.0),
        lambda: setattr(config, "__dict__", {"scale": 2.5}),
        lambda: setattr(Derived, "shift", 3.0),
        lambda: steps.update(add=steps.pop("add")),
        lambda: numbers.insert(0, 4),
        lambda: setattr(helper, "__defaults__", (2,)),
        lambda: setattr(helper, "__code__", (lambda x, power: x + power).__code__),
        lambda: None,
    ]:
        yield [f(tg.ones(2)) for _ in range(2)]
        change()


@pytest.mark.parametrize("source", ["environment", "thread", "frame"])
def test_state_that_cannot_be_watched(source, monkeypatch):
    def reading(prepare):
        local, frame = threading.local(), pd.Series([1.0])
        read = {
            "environment": lambda: int(os.environ["FACTOR"]),
            "thread": lambda: local.factor,
            "frame": lambda: tg.tensor(frame),
        }[source]
        f = prepare(lambda x: x * read())
        for local.factor in (1, 2, 3):
            monkeypatch.setenv("FACTOR", str(local.factor))
            frame.iloc[0] = local.factor
            yield f(tg.ones(1))

    same_both_ways(reading, "it uses")


@pytest.mark.parametrize("owner", ["parameter", "class", "global"])
def test_a_name_that_the_function_creates(owner, monkeypatch):
    def creating(prepare):
        thing = nn.Parameter(tg.ones(1)) if owner == "parameter" else type("Box", (), {})
        monkeypatch.setitem(globals(), "LAST", None)
        del globals()["LAST"]

        def as_attribute(x):
            thing.last = x * 2

        def as_global(x):
            global LAST
            LAST = x * 2

        f = prepare(as_global if owner == "global" else as_attribute)
        for _ in range(4):
            f(tg.randn(1))
            yield LAST if owner == "global" else thing.last

    same_both_ways(creating, "it changes")


@story()
def test_steps_that_switch_between_train_and_eval(prepare):
    job = Job(lambda step: step, optim.SGD, dropout=0.5)

    def train(x, y):
        job.model.train()
        return job.plain_step(x, y)

    job.step, evaluate = prepare(train), prepare(tg.no_grad()(lambda x: job.model.eval()(x)))
    for _ in range(4):
        yield job.run(steps=2), job.model.training, evaluate(tg.ones(1, 4)), job.model.training


@story()
def test_a_learning_rate_that_the_step_changes_and_restores(prepare):
    job = Job(lambda step: step)

    def step(x, y):
        group = job.optimizer.param_groups[0]
        usual = group["lr"]
        for lr in (usual / 10, usual * 2):
            group.update(lr=lr)
            loss = job.plain_step(x, y)
        group.update(lr=usual)
        return loss.detach()

    job.step = prepare(step)
    yield job.run()


def test_a_user_s_optimiser_follows_a_schedule_with_one_program():
    class SignDescent(optim.Optimizer):
        def __init__(self, params, lr):
            super().__init__(params, {"lr": lr})

        def update(self, param, grad, state, group):
            param -= group["lr"] * np.sign(grad)

    def scheduled(prepare):
        job = Job(prepare, SignDescent)
        scheduler = optim.lr_scheduler.ExponentialLR(job.optimizer, 0.8)
        for _ in range(20):
            yield job.run(steps=1)
            scheduler.step()
        assert not hasattr(job.step, "report") or len(job.step._on_arguments.programs) == 1

    same_both_ways(scheduled)


@pytest.mark.parametrize("first", [1.0, -1.0])
def test_an_error_that_the_function_catches(first):
    def catching(prepare):
        @prepare
        def f(a):
            try:
                return tg.linalg.cholesky(a)
            except (np.linalg.LinAlgError, ValueError):
                return a * 0

        yield [f(tg.eye(2) * sign) for sign in (first, -first, first)]

    same_both_ways(catching, "error|failed")


@story()
def test_dataframes_as_arguments(prepare):
    model = nn.Linear(2, 1)
    f = prepare(lambda d: (model(d), model(d.to_numpy(np.float32)), tg.tensor(d.values) * len(d)))
    frame = pd.DataFrame({"a": [1.0, 2.0], "b": [3, 4]})
    for value in range(20):
        frame.iloc[0, 0] = value
        yield f(frame), f(frame + 1)


@story(replayed="array argument")
def test_pandas_code_on_an_argument(prepare):
    f = prepare(lambda d: tg.tensor(d["a"]) + tg.tensor(d.sum()))
    yield [f(pd.DataFrame({"a": [1.0, i], "b": [3.0, 4.0]})) for i in range(3)]


@story(replayed="long list")
def test_a_list_of_numbers_as_data(prepare):
    f = prepare(lambda rows: tg.tensor(rows).sum(0))
    yield [f(np.full((20, 2), i).tolist()) for i in range(3)]


@story(replayed="it changes")
def test_a_kept_array_argument_is_the_caller_s_own(prepare):
    kept = []
    f, x = prepare(lambda x: kept.append(x)), np.ones(2)
    yield f(x), f(x), [item is x for item in kept]


@story(replayed="grad mode")
def test_a_change_of_grad_mode_that_outlasts_the_call(prepare):
    f = prepare(lambda x: tg.set_grad_enabled(False) and x * 2)
    for _ in range(3):
        with tg.enable_grad():
            yield f(tg.ones(1)), tg.is_grad_enabled()


@story()
def test_a_branch_on_a_name(prepare):
    f = prepare(lambda x: x * len(x.name))
    yield [f(tg.tensor(1.0, name=name)) for name in ("a", "bc", "def")]


# Shared memory


@story(replayed="NumPy array")
def test_a_write_to_a_closed_over_array(prepare):
    buffer = np.zeros(2, np.float32)
    f = prepare(lambda x: tg.from_numpy(buffer).add_(x).sum())
    yield [f(tg.ones(2) * i) for i in range(3)], buffer


@story(replayed="another way")
def test_memory_written_as_a_tensor_and_read_as_an_array(prepare):
    w = tg.ones(2)
    same = w.numpy()
    f = prepare(lambda x: (w.add_(x), x * same)[1])
    yield [f(tg.randn(2)) for _ in range(3)]


@story(replayed="shares")
def test_a_strided_argument_that_overlaps_written_state(prepare):
    w = tg.arange(4.0)
    f = prepare(lambda x: w.add_(1) * x)
    yield f(tg.ones(4)), f(tg.ones(8)[::2]), f(w[::-1]), f(w[:1].expand(4))


@story(replayed="share the memory")
def test_a_result_that_became_a_tensor_s_data(prepare):
    w = tg.zeros(2)

    @prepare
    def f(x):
        w.data = doubled = x * 2
        return doubled

    yield [(f(tg.randn(2)).add_(1), w.clone()) for _ in range(3)]


@story()
def test_results_that_are_views_or_new_leaves(prepare):
    w = tg.randn(3, 2, requires_grad=True)
    f = prepare(lambda x: (w.detach()[1], w.T, x[::2], (w.detach() * 2).requires_grad_()))
    for _ in range(3):
        row, turned, halves, leaf = f(x := tg.zeros(4))
        row += 1
        halves += 1
        yield w, x, tg.autograd.grad(turned.sum() + leaf.sum(), (w, leaf)), leaf.is_leaf


# Differentiating results


@story()
def test_a_result_that_another_was_computed_from(prepare):
    first, second = nn.Linear(2, 3), nn.Linear(3, 1)
    f = prepare(lambda x: (second(h := first(x).tanh()), h))
    for _ in range(3):
        y, h = f(x := tg.randn(4, 2, requires_grad=True))
        h.retain_grad()
        h.register_hook(lambda g: g * 2)
        y.sum().backward()
        yield h.grad, x.grad, first.weight.grad


@story()
def test_a_function_whose_backward_reads_python_state(prepare):
    scale = types.SimpleNamespace(factor=1.0)

    class Scaled(tg.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, g: g * scale.factor)

    f = prepare(lambda x: Scaled.apply(x).exp())
    for scale.factor in (1.0, 1.0, 2.0):
        yield tg.autograd.grad(f(x := tg.randn(2, requires_grad=True)).sum(), x)


def test_a_random_primitive_cannot_be_played_again():
    rng = np.random.default_rng(0)
    noisy = tg.primitive(lambda x: x + rng.normal(size=x.shape)).defvjp(lambda g, out, x: g)
    f, x = tg.compile(lambda x: noisy(x) ** 2, strict="pure"), tg.ones(3, requires_grad=True)
    f(x)
    with pytest.raises(RuntimeError, match="other values this time"):
        f(x).sum().backward()


def test_a_compiled_module_is_a_module():
    inner = nn.MLP([2, 4, 2], dropout=0.5)
    model = nn.Sequential(tg.compile(inner, strict="pure"), nn.Linear(2, 2))
    assert list(model.state_dict()) == list(nn.Sequential(inner, nn.Linear(2, 2)).state_dict())
    assert not model.eval()[0].training and not inner.training
    model[0].note = "shared"
    assert inner.note == "shared"
    x, y = tg.randn(8, 2), tg.randint(0, 2, (8,))
    assert copy.deepcopy(model)(x).tolist() == model(x).tolist()
    before = inner.layers[0].weight.tolist()
    tg.fit(tg.compile(model), x, y, loss=F.cross_entropy, progress=False)
    assert inner.layers[0].weight.tolist() != before


def test_hooks_see_the_compiled_module():
    model = tg.compile(nn.MLP([2, 3, 1]), warn=False)
    assert "Linear" in str(tg.summary(model, tg.ones(1, 2)))


@story()
def test_reading_the_gradient_of_a_plain_argument(prepare):
    f = prepare(lambda x: x * 2 if x.grad is None else x.grad * 1)
    for x in (tg.ones(1), tg.ones(1)):
        yield f(x), f(x)
        x.grad = tg.zeros(1)
        yield f(x)


def test_loading_a_file(tmp_path):
    def loading(prepare):
        path = str(tmp_path / "x.safetensors")
        f = prepare(lambda: tg.load(path)["x"] * 2)
        for _ in range(3):
            tg.save({"x": tg.randn(1)}, path)
            yield f()

    same_both_ways(loading, "load")


@story(replayed="passed to it")
def test_a_key_that_is_renamed(prepare):
    f = prepare(lambda batch: batch.update(y=batch.pop("x")))
    for _ in range(3):
        yield f(batch := {"x": tg.ones(1)}), batch["y"]


def test_kept_losses_do_not_keep_old_parameters():
    model, x = nn.Linear(300, 300), tg.randn(2, 300)
    optimizer = optim.SGD(model.parameters())

    @tg.compile(strict="pure")
    def gradients():
        optimizer.zero_grad()
        loss = model(x).sum()
        loss.backward()
        return loss

    losses = [(gradients(), optimizer.step())[0] for _ in range(5)]
    assert [loss.grad_fn.released for loss in losses] == [True] * 4 + [False]


@story()
def test_a_list_where_the_last_call_had_a_tensor(prepare):
    w = tg.ones(2, requires_grad=True)
    f = prepare(lambda x: (tg.cat(x) if isinstance(x, list) else x).sum() * w)
    yield f(tg.ones(2)), f(tg.ones(2)), f([w * 2, w[:1] * 3])


@story()
def test_attributes_of_tensors(prepare):
    held, weight = tg.ones(2), tg.ones(2, requires_grad=True)
    weight.grad = tg.ones(2)

    def scaled(x):
        return sum(t * getattr(t, "scale", 1) for t in (x, held, weight.grad))

    f = prepare(scaled)
    for x in tg.ones(2), tg.ones(2, requires_grad=True):
        for owner in x, held:
            yield f(x), f(x), f(x)
            for owner.scale in 2, 3:
                yield f(x), f(x), f(x), f(tg.ones(2))
            del owner.scale


@pytest.mark.parametrize("place", ["x", "held", "y", "w.grad"])
def test_setting_an_attribute_of_a_tensor_is_an_effect(place):
    names = {"held": tg.ones(2), "w": tg.ones(2, requires_grad=True)}
    body = f"y = x * 2; w.grad = None; (w * held).sum().backward(); {place}.tag = 1; return y"
    exec(f"def f(x): {body}", names)
    f = tg.compile(names["f"])
    for _ in range(4):
        names["y"] = f(x := tg.ones(2))
        assert vars(eval(place, names, {"x": x})).pop("tag") == 1
