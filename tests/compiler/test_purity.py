"""However a function reaches Python's state, its compiled form sees each change, or is refused."""

import collections
import contextvars
import ctypes
import dis
import functools
import operator
import os
import pathlib
import re
import subprocess
import sys
import types
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tests.compiler import routes
from tests.compiler.routes import ENDS, ENTRANCES, HOLDERS
from tests.compiler.test_promises import Job, same_both_ways, story
from tinygrad_mlp import nn, optim
from tinygrad_mlp.compiler import cpython
from tinygrad_mlp.compiler.frontend import bytecode

pytestmark = pytest.mark.filterwarnings("error::tinygrad_mlp.compiler.CompileWarning")
EXAMPLES = 10 * int(os.environ.get("COMPILER_EXAMPLES", 20))


def results(prepare, chain, entrance, changes, writes_at=None):
    """What a function gives that reads through ``chain``, before and after each change.

    A change is the depth at which to put a new value, and its number. With ``writes_at`` the
    function itself makes one too.
    """

    def made(depth, number):
        for holder in reversed(chain[depth:]):
            number = holder.make.format(number)
        return number

    def path(depth):
        text = "root"
        for holder in chain[:depth]:
            text = f"({holder.read.format(text)})"
        return text

    def write(depth, number):
        return chain[depth].write.format(path(depth), made(depth + 1, number))

    outside = dict(vars(routes))
    exec(f"root = {made(0, 1)}", outside)
    inside = dict(outside)
    effect = "pass" if writes_at is None else write(writes_at, 5)
    exec(ENTRANCES[entrance].format(f"y = x * {path(len(chain))}; {effect}; return y"), inside)
    f, seen = prepare(inside["f"]), []
    for change in [*changes, None]:
        argument = outside["root"] if entrance == "argument" else None
        seen += [f(tg.ones(()), argument).item() for _ in range(3)]
        if change:
            exec(write(*change), outside)
    return seen


def check(*story, strict=False):
    with warnings.catch_warnings(action="ignore"):
        expected = contextvars.copy_context().run(results, lambda f: f, *story)
        prepare = tg.compile(strict=strict)
        assert contextvars.copy_context().run(results, prepare, *story) == expected
    return expected


@pytest.mark.parametrize("name", [*HOLDERS, *ENDS])
def test_each_route(name):
    chain = [HOLDERS[name], ENDS["nothing"]] if name in HOLDERS else [ENDS[name]]
    changes = [(0, 2), (len(chain) - 1, 3), (0, 4)]
    seen = check(chain, "global", changes, strict=chain[0].pure)
    assert len(set(seen)) > 1
    check(chain, "closure", changes, 0)


@settings(max_examples=EXAMPLES)
@given(st.data())
def test_chains_of_routes(data):
    names = data.draw(st.lists(st.sampled_from(list(HOLDERS)), max_size=3))
    chain = [*map(HOLDERS.get, names), ENDS[data.draw(st.sampled_from(list(ENDS)))]]
    depths = st.integers(0, len(chain) - 1)
    entrance = data.draw(st.sampled_from(list(ENTRANCES)))
    changes = data.draw(st.lists(st.tuples(depths, st.integers(1, 9)), min_size=1, max_size=4))
    check(chain, entrance, changes, data.draw(st.one_of(st.none(), st.none(), depths)))


# What is unknown is refused


def test_a_type_written_in_c_is_refused_and_nothing_runs():
    total = tg.zeros(())
    for unknown in (
        re.compile("a"),
        ctypes.c_int(),
        pathlib.Path().iterdir(),
        sys.stdout,
        os.getpid,
    ):
        f = tg.compile(lambda thing=unknown: total.add_(thing is not None), strict="pure")
        with pytest.raises(tg.CompileError, match="it uses"):
            f()
    assert total.item() == 0


def test_every_instruction_that_is_not_listed_is_refused():
    def f():
        return None

    unknown = {name for name in dis.opmap if not bytecode._KNOWN.fullmatch(name)}
    assert {"LOAD_BUILD_CLASS", "LOAD_NAME", "GET_AWAITABLE"} <= unknown
    for name in ("LOAD_BUILD_CLASS", "GET_AWAITABLE", "SETUP_ANNOTATIONS"):
        f.__code__ = f.__code__.replace(co_code=bytes([dis.opmap[name], 0]) + f.__code__.co_code)
        with pytest.raises(tg.CompileError, match=name):
            tg.compile(f, strict="pure")()


def test_code_that_only_leads_to_an_error_does_not_count():
    def f(x):
        if x.ndim != 1:
            print("about to fail")
            raise ValueError(f"{os.getpid()} got {x.shape}")
        return x * 2

    assert tg.compile(f, strict="pure")(tg.ones(1)).item() == 2

    def catching(x):
        try:
            return f(x)
        except ValueError:
            return x

    with pytest.raises(tg.CompileError, match=r"print|getpid"):
        tg.compile(catching, strict="pure")(tg.ones(1, 1))


def test_an_unknown_layout_runs_as_plain_python(monkeypatch):
    monkeypatch.setattr(cpython, "problem", cpython.problem.__wrapped__)
    monkeypatch.setattr(cpython, "ARRAY_DTYPE", cpython.ARRAY_DTYPE + 1)
    with pytest.warns(tg.CompileWarning, match="lays out its objects"):
        assert tg.compile(lambda x: x + 1)(tg.ones(1)).item() == 2


# Our own layers


def test_patched_functions_and_methods(monkeypatch):
    def patching(prepare):
        tg.manual_seed(0)
        layer = nn.Linear(2, 2)
        f = prepare(lambda x: F.gelu(layer(x)).tanh() + tg.exp(x))
        with monkeypatch.context() as patch:
            for owner, name, new in [
                (F, "gelu", tg.sin),
                (tg, "exp", tg.cos),
                (tg.Tensor, "tanh", lambda x: x * 3),
                (F, "linear", lambda x, weight, bias: x * bias),
                (nn.Linear, "forward", lambda self, x: -x),
                (nn.Module, "__call__", lambda self, x: x * 7),
            ]:
                yield f(tg.ones(2)), f(tg.ones(2))
                patch.setattr(owner, name, new)
            yield f(tg.ones(2))

    same_both_ways(patching)


@story()
def test_what_the_step_cannot_reach_may_be_anything(prepare):
    class Net(nn.Module):
        def __init__(self):
            print("made")
            self.parts = nn.ModuleDict({"body": nn.Sequential(nn.Linear(2, 2), nn.GELU())})
            self.history, self.stream = [], sys.stderr

        def forward(self, x):
            assert x.ndim == 1, f"{type(self).__name__} got {x.shape}"
            return self.parts.body(x)

        def report(self):
            print(self.history, file=self.stream)

    net = Net()
    f = prepare(net)
    for _ in range(40):
        net.history.append(f(tg.randn(2)))
    yield net.history


@story()
def test_a_library_that_is_held_as_a_value(prepare):
    f = prepare(lambda x, lib=tg, arrays=np: lib.tanh(x) * arrays.pi)
    yield f(tg.ones(1)), f(tg.zeros(1))


@story(replayed="random")
def test_random_numbers_from_a_library_that_is_held_as_a_value(prepare):
    f = prepare(lambda x, arrays=np: x + arrays.random.normal())
    yield [f(tg.ones(1)) for _ in range(4)]


@story()
def test_a_compiled_module_whose_class_is_assigned(prepare):
    model = nn.Tanh()
    compiled = prepare(model)
    for kind in (nn.Tanh, nn.Sigmoid, nn.Tanh):
        model.__class__ = kind
        yield compiled(tg.ones(1)), compiled(tg.ones(1))


def test_a_callback_that_anneals_the_loss():
    def final_loss(compile):
        tg.manual_seed(0)
        x, model, loss = tg.randn(256, 4), nn.MLP([4, 8, 1]), nn.HuberLoss(delta=4.0)

        def anneal(*_):
            loss.delta /= 2

        settings = {"epochs": 6, "callbacks": [anneal], "progress": False, "compile": compile}
        return tg.fit(model, x, 5 * x.sum(1), loss=loss, **settings)["loss"][-1]

    assert final_loss(True) == pytest.approx(final_loss(False), 1e-4)


@pytest.mark.parametrize("reader", ["group", "values", "state_dict", "after", "initial_state"])
def test_a_rate_that_the_step_can_read(reader):
    def scheduled(prepare):
        class Descent(optim.SGD):
            def initial_state(self, group):
                self.defaults["seen"][...] = group["lr"]
                return {}

        job = Job(lambda step: step, Descent if reader == "initial_state" else optim.SGD)
        seen = job.optimizer.defaults["seen"] = tg.zeros(())
        group = job.optimizer.param_groups[0]
        group["seen"] = 0
        scheduler = optim.lr_scheduler.StepLR(job.optimizer, 4)
        read = {
            "group": lambda: group["lr"],
            "values": lambda: [x for x in group.values() if isinstance(x, float)][0],  # noqa: RUF015
            "state_dict": lambda: job.optimizer.state_dict()["param_groups"][0]["lr"],
            "after": lambda: scheduler.step() or group["lr"],
            "initial_state": lambda: seen,
        }[reader]
        step = prepare(lambda x, y: job.plain_step(x, y).detach() * 0 + read())
        for _ in range(10):
            yield step(tg.ones(2, 4), tg.tensor([0, 1])).item()
            if reader != "after":
                scheduler.step()

    got, expected = list(scheduled(tg.compile(warn=False))), list(scheduled(lambda f: f))
    assert got == pytest.approx(expected) and len(set(expected)) == 3


@story()
def test_an_eager_step_first(prepare):
    job = Job(lambda step: step)
    job.run()
    name = "MODEL".lower()
    step = job.plain_step
    holder = types.SimpleNamespace(model=job.model, optimizer=job.optimizer)

    def by_name(x, y):
        holder.optimizer.zero_grad()
        loss = F.cross_entropy(getattr(holder, name)(x), y)
        loss.backward()
        holder.optimizer.step()
        return loss

    for job.step in (prepare(by_name), step, prepare(by_name)):
        yield job.run()


# Identity and layout


@story()
def test_which_arguments_are_the_same_object(prepare):
    kept, t, u = tg.ones(2), tg.ones(2), tg.ones(2)
    f = prepare(lambda q, k: q * (1 if q is k else 2) * (3 if k is kept else 5))
    turned = tg.ones(4)[::2]
    for pair in [(t, u), (t, t), (u, t), (u, u), (t, kept), (t, u), (kept, kept), (turned, turned)]:
        yield f(*pair), f(*pair)
    yield f(turned, tg.ones(4)[::2]), f(turned, turned)


@story(replayed="could tell")
def test_the_identity_and_type_of_array_arguments(prepare):
    a, b = np.ones(2), np.ones(2)
    f = prepare(lambda q, k: tg.tensor(q) * (1 if q is k else 2) * (1 + (type(q) is np.ndarray)))
    yield f(a, b), f(a, a), f(a, b)


@story(replayed="outlives the call")
def test_a_returned_argument_is_the_caller_s_own_list(prepare):
    f, batch = prepare(lambda batch: (batch[0] * 2, batch)), [tg.ones(1)]
    yield [f(batch)[1] is batch for _ in range(3)]


@story()
def test_the_strides_of_arguments_and_of_state(prepare):
    state = tg.zeros(3, 3)

    @prepare
    def f(x):
        y, flat = x.contiguous(), state.reshape(-1)
        y += 1
        flat += 1
        return y * x.stride(0)

    for turned in (False, True, False, True, True, False):
        x = tg.zeros(3, 3).T if turned else tg.zeros(3, 3)
        yield f(x), x, state.clone()
        state.data = tg.zeros(3, 3).T if turned else tg.zeros(3, 3)


@story()
def test_attributes_and_classes_of_arguments(prepare):
    class Scaled(tg.Tensor):
        scale = 1

    class Batch(dict):
        pass

    x, batch = Scaled([1.0]), Batch(y=tg.ones(1))
    f, g = prepare(lambda x: x * x.scale), prepare(lambda b: b["y"] * getattr(b, "scale", 1))
    for owner, scale in [(Scaled, 2), (x, 3), (x, 4), (Batch, 5), (batch, 6), (batch, 7), (x, 8)]:
        yield f(x), f(x), g(batch), g(batch)
        owner.scale = scale


# Debuggers and profilers


def test_a_first_call_inside_a_trace_function():
    scale = [1]
    f = tg.compile(lambda x: (lambda: x * scale[0])(), strict="pure")

    def debugger(frame, event, argument):
        f(tg.ones(1))

    before = sys.gettrace()
    sys.settrace(debugger)
    (lambda: None)()
    sys.settrace(before)
    scale[0] = 2
    assert f(tg.ones(1)).item() == 2


def test_a_profiler_goes_on_and_sees_the_first_call():
    def step(x):
        return x * 2

    seen, before = [], sys.getprofile()
    sys.setprofile(profiler := lambda frame, event, argument: seen.append(frame.f_code))
    try:
        tg.compile(step, strict="pure")(tg.ones(1))
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(before)
    assert step.__code__ in seen


@pytest.mark.skipif(sys.platform != "linux", reason="it needs prctl")
def test_without_executable_memory_training_runs_on_numpy_and_says_so():
    script = """if True:
        import ctypes, sys
        if ctypes.CDLL(None).prctl(65, 1, 0, 0, 0):  # PR_SET_MDWE, from Linux 6.3 on
            sys.exit(77)
        import tinygrad_mlp as tg
        x, model = tg.randn(6400, 2), tg.nn.MLP([2, 4, 1])
        history = tg.fit(model, x, x.sum(1), epochs=10, loss=tg.nn.MSELoss(), progress=False)
        assert history["loss"][-1] < history["loss"][0]
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    if done.returncode == 77:
        pytest.skip("this kernel cannot deny executable memory")
    assert done.returncode == 0 and done.stderr.count("does not allow executable memory") == 1


# What may be returned


def total(x):
    return x.sum().item()


class Totals:
    def __call__(self, x):
        return x.sum().item()


@pytest.mark.parametrize(
    "function", [total, tg.no_grad(total), functools.partial(total), Totals(), Totals().__call__]
)
def test_an_item_that_is_returned(function):
    f = tg.compile(function, strict="pure")
    assert [f(tg.ones(2) * n) for n in range(4)] == [0, 2, 4, 6]


def recursive(x, depth=1):
    if depth:
        return 2 * recursive(x, 0)
    return x.sum().item()


def disguised(x):
    doubled = map(operator.mul, map(tg.Tensor.item, [x.sum()]), [2])
    return types.SimpleNamespace(item=functools.partial(next, doubled)).item()


@pytest.mark.parametrize(
    "function",
    [
        recursive,
        lambda x: 2 * total(x),
        disguised,
        lambda x: max([x], key=total),
    ],
)
def test_an_item_that_is_worked_on_before_it_is_returned(function):
    f = tg.compile(function, warn=False)
    for n in (1, 2, 3):
        assert float(np.sum(f(tg.ones(1) * n))) == float(np.sum(function(tg.ones(1) * n)))
    assert "item" in f.report().impurity


def test_an_item_that_a_builtin_is_given():
    f = tg.compile(functools.partial(max, key=total), warn=False)
    for n in (1, 2, 3):
        x = tg.ones(1) * n
        assert f([x]) is x


@pytest.mark.parametrize(
    "kind", [collections.OrderedDict, routes.AttributeDict, routes.new_class(list)]
)
def test_a_container_that_is_returned_keeps_its_class(kind):
    f = tg.compile(lambda x: kind({"a": x * 2}), warn=False)
    assert [type(f(tg.ones(1))) for _ in range(3)] == [kind] * 3


def test_a_list_from_outside_is_returned_as_itself():
    weights = [tg.ones(1)]
    f = tg.compile(lambda x: (x * 2, weights), warn=False)
    assert all(f(tg.ones(1))[1] is weights for _ in range(3))
