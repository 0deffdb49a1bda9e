"""vmap gives what a loop gives: values, gradients, random draws and writes."""

from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tests.graphs import programs
from tinygrad_mlp import nn
from tinygrad_mlp.trace.tracer import Trace
from tinygrad_mlp.transforms import BatchingError

rng = np.random.default_rng(0)
X = rng.normal(size=(4, 3))


def looped(function, in_axes=0):
    def loop(*args):
        axes = in_axes if isinstance(in_axes, tuple) else (in_axes,) * len(args)
        size = next(len(x) for x, axis in zip(args, axes, strict=True) if axis is not None)
        examples = [
            [x if axis is None else tg.as_tensor(x)[i] for x, axis in zip(args, axes, strict=True)]
            for i in range(size)
        ]
        return tg.stack([function(*example) for example in examples])

    return loop


def assert_like_a_loop(function, args, in_axes=0):
    """The same values, and the same gradients for the float arguments."""
    found = []
    for mapped in (tg.vmap(function, in_axes), looped(function, in_axes)):
        tg.manual_seed(1)
        tensors = [tg.tensor(x, requires_grad=np.asarray(x).dtype.kind == "f") for x in args]
        y = mapped(*tensors)
        if y.requires_grad:
            y.backward(np.cos(np.arange(y.numel())).reshape(y.shape))
        grads = [np.zeros(x.shape) if x.grad is None else x.grad.numpy() for x in tensors]
        found.append([y.numpy(), tg.rand(2).numpy(), *grads])
    for ours, expected in zip(*found, strict=True):
        assert_allclose(ours, expected, atol=1e-10, strict=True)


@settings(max_examples=50)
@given(programs(kinks=True, writes=True), st.lists(st.booleans(), min_size=3), st.booleans())
def test_random_programs_and_their_gradients(program, flags, differentiated):
    axes = (0, *[0 if flag else None for flag in flags])[: len(program.inputs)]
    args = [
        x if axis is None else np.stack([x, np.cos(7 * x)])
        for x, axis in zip(program.inputs, axes, strict=True)
    ]
    assert_like_a_loop(tg.grad(program) if differentiated else program, args, axes)


PARTS = [0, -1, slice(None), slice(1, None), None, ..., "mask", (), (2,), (2, 1), (1, 2)]


@settings(max_examples=150)
@given(st.lists(st.sampled_from(PARTS), max_size=4), st.data())
def test_every_form_of_index_read_and_written(parts, data):
    draws = np.random.default_rng(len(parts))
    shapes = [part for part in parts if isinstance(part, tuple)]

    def key(arrays):
        rest, mask = iter(arrays), np.array([True, False, True])
        return tuple(
            next(rest) if isinstance(p, tuple) else mask if p == "mask" else p for p in parts
        )

    try:
        selected = tg.zeros(3, 3, 3)[key(np.zeros(shape, int) for shape in shapes)].shape
    except IndexError:
        return

    def function(x, values, *arrays):
        def written(values):
            y = x.clone()
            y[key(arrays)] = values
            return y

        per_example = tg.grad(lambda x: x[key(arrays)].sin().sum())(x)
        by_values = tg.grad(lambda v: written(v).sin().sum())(values)
        found = [x[key(arrays)], written(values), per_example, by_values]
        return tg.cat([part.reshape(-1) for part in found])

    axes = data.draw(st.tuples(*[st.sampled_from([0, None])] * (2 + len(shapes))))
    axes = axes if 0 in axes else (0, *axes[1:])
    sizes = [(3, 3, 3), selected[data.draw(st.integers(0, 2)) :], *shapes]
    sizes = [size if axis is None else (2, *size) for size, axis in zip(sizes, axes, strict=True)]
    args = [draws.normal(size=s) for s in sizes[:2]] + [draws.integers(-3, 3, s) for s in sizes[2:]]
    assert_like_a_loop(function, args, axes)


def test_the_work_does_not_grow_with_the_batch():
    model = nn.MLP([3, 5, 2], activation="tanh")
    per_example = tg.vmap(tg.grad(lambda x, y: F.cross_entropy(model(x[None]), y[None])))
    counts = []
    for size in (2, 50):
        with Trace() as trace:
            per_example(np.ones((size, 3), np.float32), np.zeros(size, int))
        counts.append(len(trace.steps))
    assert counts[0] == counts[1]


def test_per_example_gradients_of_a_module():
    model = nn.MLP([3, 5, 2]).double()
    labels = np.array([0, 1, 1, 0])

    def loss(params, x, y):
        return F.cross_entropy(tg.functional_call(model, params, (x[None],)), y[None])

    found = tg.vmap(tg.grad(loss), (None, 0, 0))(dict(model.named_parameters()), X, labels)
    for i in range(4):
        model.zero_grad()
        F.cross_entropy(model(X[i : i + 1]), labels[i : i + 1]).backward()
        for name, p in model.named_parameters():
            assert_allclose(found[name][i].numpy(), p.grad.numpy(), atol=1e-12)


def test_axes_follow_the_containers():
    def function(pair, scale, nothing, shift):
        return {"sum": pair["a"] + pair["b"] * scale + shift, "rest": (scale * 2, None)}

    mapped = tg.vmap(function, ({"b": -1, "a": 0}, None, 0), {"sum": 1, "rest": None})
    found = mapped({"a": X, "b": X.T}, 2.0, None, shift=np.arange(4.0))
    assert_allclose(found["sum"], 3 * X.T + np.arange(4))
    assert found["rest"][0].item() == 4 and found["rest"][1] is None


def test_shared_arguments_arrive_as_they_are():
    seen, settings = [], {"mode": "fast"}
    tg.vmap(lambda x, *rest: seen.extend(rest) or x, (0, None, None))(X, settings, X)
    assert seen[0] is settings and seen[1] is X


def test_results_are_the_callers_own():
    x = tg.tensor(X)
    same, again, constant = tg.vmap(lambda x: (x, x, 1.0))(x)
    same += 1
    constant[0] = 5
    assert_array_equal(x.numpy(), X)
    assert_array_equal(again.numpy(), X)
    assert constant.tolist() == [5, 1, 1, 1]


def test_nesting():
    dot = tg.vmap(tg.vmap(tg.dot, (None, 0)), (0, None))
    assert_allclose(dot(X, X[:2]), X @ X[:2].T)
    assert_like_a_loop(lambda x: tg.vmap(lambda y: (x * y).sum() * y)(x), [X])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + tg.rand(3),
        lambda x: tg.randn(2, 2) * tg.rand(()),
        lambda x: F.dropout(x, 0.5) * F.dropout(x, 0.5),
        tg.vmap(lambda x: x * tg.rand(2)),
        tg.grad(lambda x: F.dropout(x, 0.5).square().sum()),
        lambda x: tg.manual_seed(3) and tg.rand(2),
    ],
)
def test_random_draws_are_those_of_a_loop(function):
    assert_like_a_loop(function, [X])


def test_random_draws_differ_between_examples_and_calls():
    noise = tg.vmap(lambda x: tg.rand(3))
    assert len({*noise(X).flat, *noise(X).flat}) == 24


def rounded_through_data(x):
    y = x * 3
    y.data = y.data.round()
    return y * y


def shifted_unrecorded(x):
    y = x * 3
    row = y[1:]
    with tg.no_grad():
        y += x
    return row * y[0]


def copied_unrecorded(x):
    y = tg.zeros(3, dtype=np.float64)
    with tg.no_grad():
        y.copy_(x)
    return y * x


def hooked(x):
    y = x * 2
    y.register_hook(lambda g: g / g.norm())
    y.register_hook(lambda g: None)
    return y.sin()


def masked_write(x):
    y = x * 2
    y[x > 0] = 1.0
    return y


@pytest.mark.parametrize(
    "function", [rounded_through_data, shifted_unrecorded, copied_unrecorded, hooked, masked_write]
)
def test_history_is_kept_apart_from_values(function):
    assert_like_a_loop(function, [X])
    assert_like_a_loop(tg.vmap(function), [np.stack([X, -X])])


def test_a_write_to_an_example_reaches_the_batch():
    batch, doubled = X.copy(), tg.tensor(X, requires_grad=True) * 1
    tg.vmap(lambda x: x[1:].zero_())(batch)
    assert_array_equal(batch, X * [1, 0, 0])
    tg.vmap(lambda x: x.mul_(2), 1)(doubled)
    assert_array_equal(doubled.numpy(), 2 * X)


@pytest.mark.parametrize("make", [tg.tensor, tg.from_numpy, lambda a: tg.tensor(np.r_[a, a])[:3]])
def test_shared_writes_happen_once_and_batched_ones_are_refused(make):
    state = make(np.zeros(3))

    def count(x):
        before = x + state
        state[1:] += 1
        return before + state

    assert_allclose(tg.vmap(count)(X), X + np.array([0, 1, 1]))
    assert state.tolist() == [0, 1, 1]
    with pytest.raises(BatchingError, match="from outside"):
        tg.vmap(state.add_)(X)
    assert state.tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "branch"),
        (lambda x: x[0].item(), r"\.item\(\)"),
        (lambda x: tg.tensor(x.numpy()), r"\.numpy\(\)"),
        (lambda x: x[x > 0].sum(), "another shape"),
        (lambda x: x.nonzero(), "between examples|another shape"),
        (lambda x: tg.rand(()).item(), r"\.item\(\)"),
        (lambda x: tg.vmap(lambda y: y * float(x[0] * 2))(X), r"float\(\)"),
        (lambda x: tg.vmap(lambda y: y[x > 0])(X), "another shape"),
    ],
)
def test_what_cannot_be_batched_is_refused_with_the_line(function, message):
    with pytest.raises(BatchingError, match=message) as caught:
        tg.vmap(function)(X)
    assert __file__ in str(caught.value)


def in_a_thread(work, *args):
    """What ``work`` gives. Its error is dropped, as a plain thread's would be."""
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(work, *args)
    return 0 if done.exception() else done.result()


@pytest.mark.parametrize("prepare", [lambda x: x, lambda x: x[1:] * 2, lambda x: x.mul_(2)[1:]])
@pytest.mark.parametrize(
    "work",
    [
        tg.sum,
        tg.Tensor.tolist,
        tg.Tensor.numpy,
        tg.Tensor.zero_,
        tg.vmap(tg.sin),
        tg.compile(tg.sin),
        lambda x: tg.stack([x, x]),
        lambda x: tg.zeros(x.shape).copy_(x),
    ],
)
def test_another_thread_cannot_use_an_example(prepare, work):
    with pytest.raises(BatchingError, match="another thread"):
        tg.vmap(lambda x: in_a_thread(work, prepare(x)))(tg.ones(2, 3))


def test_another_thread_may_use_what_is_shared_or_run_in_a_copy_of_the_context():
    w = tg.ones(3)
    assert_allclose(tg.vmap(lambda x: x * w + in_a_thread(tg.sum, w))(X), X + 3)
    assert_allclose(tg.vmap(lambda x: in_a_thread(copy_context().run, tg.neg, x))(X), -X)


def test_other_transforms_see_what_another_thread_does_too():
    with pytest.raises(tg.viz.ExportError, match="another thread"):
        tg.viz.to_numpy_source(lambda x: in_a_thread(tg.sum, x) + x.sum(), tg.ones(2))
    with ThreadPoolExecutor(1) as pool, pytest.raises(TypeError, match="would be lost"):
        tg.grad(lambda x: pool.submit(float, x).result() * x)(1.0)


def test_backward_to_a_shared_parameter_is_refused():
    w = tg.ones(3, requires_grad=True)
    with pytest.raises(BatchingError, match=r"vmap\(tg.grad"):
        tg.vmap(lambda x: (w * x).sum().backward())(X)
    with pytest.raises(BatchingError, match=r"vmap\(tg.grad"):
        tg.vmap(lambda x: x.sum().backward())(w * X)
    assert w.grad is None


def test_shared_values_may_be_read():
    w = tg.tensor(2.0)
    assert_allclose(tg.vmap(lambda x: x * w.item() if w > 0 else x)(X), 2 * X)


def test_a_bad_label_in_a_later_example_raises():
    per_example = tg.vmap(tg.grad(lambda x, y: F.cross_entropy(x[None], y[None])))
    with pytest.raises(IndexError, match="7"):
        per_example(X, np.array([0, 1, 7, 0]))


def test_a_bad_probability_in_a_later_example_raises():
    per_example = tg.vmap(tg.grad(lambda p: F.binary_cross_entropy(p, tg.ones_like(p))))
    with pytest.raises(ValueError, match=r"^binary_cross_entropy"):
        per_example(np.array([[0.5], [2.0]]))


def test_a_primitive_is_looped():
    sort = tg.primitive(lambda x, w: np.cumsum(x * w))
    sort.defvjp(lambda g, out, x, w: np.cumsum(g[::-1])[::-1] * w, None)
    assert_like_a_loop(lambda x: sort(x, np.arange(3.0)), [X])
    assert_like_a_loop(tg.grad(lambda x: sort(x, 2.0).sin().sum()), [X])
    assert tg.vmap(lambda x: sort(x, 2.0))(X[:0]).shape == (0, 3)


def test_an_empty_batch():
    state = tg.default_generator.get_state()
    assert tg.vmap(lambda x: x[:2] @ tg.rand(2, 5).double())(X[:0]).shape == (0, 5)
    assert tg.default_generator.get_state() == state


@pytest.mark.parametrize(
    ("options", "args", "message"),
    [
        ({}, (X, X[:2]), r"one size.*args\[1\]"),
        ({"in_axes": None}, (X, X), "none"),
        ({}, (X, 2.0), r"axis 0 of args\[1\]"),
        ({"in_axes": (0,)}, (X, X), "in_axes has a sequence of 1"),
        ({"in_axes": (0, (0, 0))}, (X, X), r"in_axes\[1\]"),
        ({"out_axes": None}, (X, X), "differs between examples"),
        ({"out_axes": 2}, (X, X), "out_axes is 2"),
    ],
)
def test_bad_axes(options, args, message):
    with pytest.raises(ValueError, match=message):
        tg.vmap(tg.add, **options)(*args)


def test_no_grad_is_respected():
    w = tg.ones(3, requires_grad=True)
    assert tg.vmap(lambda x: x * w)(X).requires_grad
    with tg.no_grad():
        assert not tg.vmap(lambda x: x * w)(tg.tensor(X)).requires_grad
        assert not tg.vmap(tg.grad(lambda x: (x * x * w).sum()))(tg.tensor(X)).requires_grad


@pytest.mark.parametrize("wrapped", [tg.from_numpy, lambda a: tg.as_tensor(a[::2])[None][0]])
def test_a_write_to_an_array_from_outside_is_refused_and_undone(wrapped):
    outside = np.zeros(4, np.float32)

    def logging(x):
        wrapped(outside)[0] = x
        return x

    with pytest.raises(RuntimeError, match="one NumPy array from outside"):
        tg.vmap(logging)(tg.tensor([1.0, 2.0]))
    assert not outside.any()


def test_each_example_may_write_to_an_array_of_its_own():
    def filled(x):
        own = tg.from_numpy(np.zeros(2, np.float32))
        own[1] = x
        return own

    assert tg.vmap(filled)(tg.tensor([1.0, 2.0])).tolist() == [[0, 1], [0, 2]]


@pytest.mark.parametrize("replayed", [False, True])
def test_an_example_that_is_stored_away_cannot_pass_for_the_batch(replayed):
    w, kept = tg.ones(2, requires_grad=True), []

    def function(x):
        kept[:] = w * 2, x, (x * w).sum()
        return x * w

    with tg.accelerate(replayed):
        assert tg.vmap(function)(tg.eye(2)).tolist() == [[1, 0], [0, 1]]
        assert kept[0].tolist() == [2, 2]
        for leaked in kept[1:]:
            with pytest.raises(tg.BatchingError, match="stored away"):
                (leaked * w).tolist()


def test_the_first_examples_error_does_not_choose_the_branch_for_all():
    def factor(a):
        try:
            return a.cholesky()
        except tg.linalg.LinAlgError:
            return 0 * a

    with pytest.raises(tg.BatchingError, match="cholesky_ex"):
        tg.vmap(factor)(tg.tensor([[[-1.0]], [[4.0]]]))
