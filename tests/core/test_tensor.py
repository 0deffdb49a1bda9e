"""What a Tensor takes in and gives out, and the habits of real scripts."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest

import tinygrad_mlp as tg
from tinygrad_mlp import nn

CLEAN = np.array([[1.0, 2.0], [3.0, 4.0]])
AS_PEOPLE_HOLD_IT = {
    "list": CLEAN.tolist(),
    "tuples": ((1, 2), (3, 4)),
    "rows": list(CLEAN),
    "tensors": [tg.tensor([1.0, 2.0]), [tg.tensor(3.0), 4.0]],
    "fortran": np.asfortranarray(CLEAN),
    "reversed": CLEAN[::-1].copy()[::-1],
    "big-endian": CLEAN.astype(">f8"),
    "pixels": CLEAN.astype(np.uint8),
    "half": CLEAN.astype(np.float16),
    "objects": CLEAN.astype(object),
    "frame": pd.DataFrame({"a": [1, 3], "b": [2.0, 4.0]}),
    "nullable frame": pd.DataFrame({"a": [1, 3], "b": [2.0, 4.0]}).convert_dtypes(),
}


@pytest.mark.parametrize("kind", AS_PEOPLE_HOLD_IT)
def test_data_in_any_form_gives_the_same(kind):
    data, layer = AS_PEOPLE_HOLD_IT[kind], nn.Linear(2, 1)
    assert tg.tensor(data).tolist() == CLEAN.tolist()
    assert layer(data).dtype == np.float32 and layer(data).tolist() == layer(CLEAN).tolist()
    w = tg.ones(2, 2, requires_grad=True)
    (w * data + data * w).sum().backward()
    assert w.grad.tolist() == (2 * CLEAN).tolist() and w.grad.dtype == np.float32


def test_dtypes():
    assert [tg.tensor(x).dtype for x in (1.0, [1.0], 1, True, CLEAN)] == ["f", "f", "i8", "?", "d"]
    assert (tg.tensor([1]) / 2).dtype == (tg.tensor([1]) + 0.5).dtype == np.float32
    assert (tg.tensor([1.0], np.float64) * [0.1]).item() == 0.1
    tg.set_default_dtype(np.float64)
    assert tg.tensor(1.0).dtype == tg.zeros(1).dtype == nn.Linear(1, 1).weight.dtype == np.float64


@pytest.mark.parametrize("scalar", [0.5, 2, True, np.float64(0.5), np.int64(2)])
@pytest.mark.parametrize("shape", [(), (2,)])
def test_a_scalar_never_widens_a_tensor(scalar, shape):
    x = tg.ones(shape, requires_grad=True)
    assert (x * scalar).dtype == (scalar * x).dtype == tg.maximum(x, scalar).dtype == np.float32


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: tg.tensor([1j]), TypeError, "Complex"),
        (lambda: tg.ones(1) * 1j, TypeError, "Complex"),
        (lambda: tg.tensor(["a"]), TypeError, "text"),
        (lambda: tg.tensor([1], requires_grad=True), TypeError, "1.0 rather than 1"),
        (lambda: tg.tensor([1.0], device="cuda"), ValueError, "CPU"),
        (lambda: tg.from_numpy([1.0]), TypeError, "tg.tensor"),
        (lambda: np.array(tg.ones(1, requires_grad=True)), RuntimeError, "drop its gradient"),
        (lambda: tg.ones(2) + tg.ones(3), ValueError, r"add of \(2,\) and \(3,\).*unsqueeze"),
        (lambda: tg.ones(2, 3) @ tg.ones(2, 3), RuntimeError, r"matmul of \(2, 3\).*\.T"),
        (lambda: bool(tg.ones(2)), ValueError, r"\.any\(\)"),
        (lambda: len(tg.tensor(1)), TypeError, "item"),
        (lambda: range(tg.tensor(1.0)), TypeError, "integer"),
        (lambda: tg.ones(1).retain_grad(), RuntimeError, "requires grad"),
        (lambda: tg.ones(1, requires_grad=True).exp().requires_grad_(False), RuntimeError, "leaf"),
        (lambda: setattr(tg.ones(1), "grad", tg.ones(2)), ValueError, "shape"),
    ],
)
def test_errors_name_the_cause(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_tensor_copies_and_as_tensor_shares():
    array, source = CLEAN.copy(), tg.tensor(CLEAN, requires_grad=True)
    made = [tg.tensor(array), tg.as_tensor(array), tg.as_tensor(array, "f"), tg.tensor(source)]
    array[0, 0] = source.numpy()[0, 0] = 9
    assert [x[0, 0].item() for x in made] == [1, 9, 1, 1] and not made[-1].requires_grad


def test_a_training_loop_by_hand():
    w = tg.empty(2).requires_grad_()
    with tg.no_grad():
        w.uniform_()
    losses, total = [], 0
    for step in range(40):
        loss = sum((w[i] - i) ** 2 for i in range(len(w)))
        w.grad = None
        loss.backward()
        if step % 2:
            w.data -= 0.25 * w.grad
        else:
            w.data.add_(w.grad, alpha=-0.25)
        total += loss
        losses.append(loss.item())
    assert f"{loss:.3f} {w.to('cpu')[1]:.2f}" == "0.000 1.00"
    assert float(total) == pytest.approx(sum(losses))


def test_python_conversions_and_repr():
    assert [10, 20][tg.tensor(1)] == 20 and int(tg.tensor([2.7])) == 2 and f"{tg.tensor(2)}" == "2"
    w = tg.tensor([1.5], requires_grad=True, name="w")
    assert f"{w}" == "tensor([1.5], requires_grad=True, name='w')"
    assert repr(w.double() * 2) == "tensor([3.], dtype=float64, grad_fn=<mul>)"
    assert repr(tg.zeros(0, 2)) == "tensor([], shape=(0, 2))"
    assert len({w, w, w.detach()}) == 2


def test_detach_in_place():
    y = (tg.ones(2, requires_grad=True) * 2).named("y")
    assert y.detach_() is y and y.is_leaf and not y.requires_grad and y.name == "y"
    assert not y[0].detach_().requires_grad


def test_a_named_input_keeps_its_name_through_a_cast():
    y = tg.ones(1, requires_grad=True) * tg.tensor([2], name="x")
    assert y.grad_fn.parents[1].name == "x"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_independent_leaves(duplicate):
    w = nn.Parameter(tg.ones(2)).named("w")
    y = w * 2
    y.sum().backward()
    first, again, result = duplicate([w, w, y])
    assert first is again and type(first) is nn.Parameter and first.name == "w"
    assert result.is_leaf and result.tolist() == [2, 2]
    (first * 3).sum().backward()
    first.data.zero_()
    assert (first.grad.tolist(), w.grad.tolist(), w.tolist()) == ([5, 5], [2, 2], [1, 1])


def test_grad_modes():
    w = tg.ones(1, requires_grad=True)

    def recorded():
        return (w * 2).requires_grad

    assert not tg.no_grad()(recorded)() and not tg.no_grad(recorded)()
    assert not tg.set_grad_enabled(False)(recorded)() and recorded()
    with pytest.raises(KeyError), tg.no_grad():
        assert tg.enable_grad()(recorded)() and not recorded()
        raise KeyError
    tg.set_grad_enabled(False)
    off = recorded()
    tg.set_grad_enabled(True)
    assert recorded() and not off


def test_no_grad_on_a_generator_holds_only_while_it_runs():
    @tg.no_grad()
    def modes():
        yield tg.is_grad_enabled()
        yield tg.is_grad_enabled()

    assert [(inner, tg.is_grad_enabled()) for inner in modes()] == [(False, True)] * 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / 100_000,
        lambda x: 1e-7 * x,
        lambda x: tg.mul(x / 16384, np.float64(1e5)),
        lambda x: x.clone().div_(1e5),
        lambda x: (x - 7e4) / 2,
    ],
)
def test_a_number_that_float16_cannot_hold_is_not_rounded_to_it(function):
    half, single = (tg.tensor([6e3, 8e3], dtype) for dtype in (tg.float16, tg.float32))
    assert function(half).dtype == tg.float16
    np.testing.assert_allclose(function(half).tolist(), function(single).tolist(), 2e-3)


def test_a_tensor_takes_attributes_and_its_copies_keep_them():
    x = tg.ones(2)
    x.tags = ["frozen"]
    for twin in copy.copy(x), copy.deepcopy(x), pickle.loads(pickle.dumps(x)):
        assert twin.tags == ["frozen"]
    assert not hasattr(x + 1, "tags") and not hasattr(x.detach(), "tags")


def test_a_subclass_from_a_tensor():
    class Marked(tg.Tensor):
        pass

    x = tg.ones(2, requires_grad=True)
    view, leaf = x.as_subclass(Marked), tg.Tensor._make_subclass(Marked, x, True)
    (view * 2 + leaf).sum().backward()
    assert type(view) is type(leaf) is Marked and leaf.data_ptr() == x.data_ptr()
    assert (x.grad.tolist(), leaf.grad.tolist()) == ([2, 2], [1, 1])


@pytest.mark.parametrize("join", [tg.stack, tg.as_tensor])
def test_stacked_data_is_a_copy_in_order(join):
    x = tg.arange(6, dtype=tg.int16).view(2, 3)
    rows, numbers = join([x.T, x.T + 1]), join([x[0, 0], x[1, 1]])
    x.zero_()
    assert rows[1].tolist() == [[1, 4], [2, 5], [3, 6]] and numbers.tolist() == [0, 4]
    assert rows[0].any() and rows.dtype == numbers.dtype == tg.int16
    assert join([x[0], x[0].half()]).dtype == tg.float16


def test_what_a_subclasses_new_has_made_is_left_as_it_is():
    class Scaled(tg.Tensor):
        def __new__(cls, values, *, by, requires_grad=False):
            return tg.Tensor._make_subclass(cls, tg.tensor(values) * by, requires_grad)

    class Weight(Scaled, tg.nn.Parameter):
        def __new__(cls, values):
            return super().__new__(cls, values, by=3, requires_grad=True)

    assert Scaled([1.0, 2.0], by=2).tolist() == [2, 4]
    assert Weight([1.0]).tolist() == [3] and Weight([1.0]).requires_grad


def test_set_takes_the_memory_of_another_tensor():
    weight, source = tg.zeros(2, requires_grad=True), tg.ones(3)
    with pytest.raises(RuntimeError, match="no_grad"):
        weight.set_(source)
    with tg.no_grad():
        with pytest.raises(TypeError, match="float64"):
            weight.set_(source.double())
        assert weight.set_(source) is weight
    source[0] = 5
    weight.square().sum().backward()
    assert weight.grad.tolist() == [10, 2, 2]
