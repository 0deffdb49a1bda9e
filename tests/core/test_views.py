"""Views share memory and history in both directions: eagerly, compiled and batched."""

import copy

import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.view_programs import assert_same, function_of, outcome, program
from tinygrad_mlp import nn, optim

VIEWS = {
    "tensor index": lambda x: x[tg.tensor(1)],
    "two tensor indices": lambda x: x[tg.tensor(-1), ..., tg.tensor(0, dtype=tg.int32)],
    "0-d array index": lambda x: x[np.array(1)],
    "diagonal of a slice": lambda x: x[:2, :2].diagonal(),
    "diagonal with an offset": lambda x: x[:, ::2].diagonal(-1),
    "view across strides": lambda x: x.T.view(-1),
    "part of such a view": lambda x: x[:, 1:].view(3, 3)[1].view(-1),
    "row of an expansion": lambda x: x[0].expand(2, 4)[1],
    "expansion with no repeats": lambda x: x.expand(1, 3, 4),
    "constructor": tg.Tensor,
    "NumPy's rot90": lambda x: np.rot90(x, -1)[1:],
    "NumPy's diag": lambda x: np.diag(x, 1),
    "windows": lambda x: x.unfold(1, 2, 2),
    "NumPy's windows": lambda x: np.lib.stride_tricks.sliding_window_view(x, (3, 1))[0, ::2],
    "strided": lambda x: x.as_strided((3,), (5,)),
    "strided in a transpose": lambda x: x.T.as_strided((2, 2), (1, 4), 2),
    "strided in a column": lambda x: x[:, 1].as_strided((2,), (8,)),
    "strided across gaps": lambda x: x[:, 1:].as_strided((3,), (5,)),
}


def grid():
    return tg.arange(12.0).reshape(3, 4).clone()


@pytest.mark.parametrize("name", VIEWS)
def test_values_and_gradients_go_both_ways(name):
    x, w = grid(), tg.tensor(2.0, requires_grad=True)
    view = VIEWS[name](x)
    places = view.long().flatten().tolist()
    x *= w
    assert view.flatten().tolist() == [2 * n for n in places]
    assert tg.autograd.grad(view.sum(), w, retain_graph=True)[0] == sum(places)
    view[...] = w * w
    assert x.flatten().tolist() == [4 if n in places else 2 * n for n in range(12)]
    assert tg.autograd.grad(x.sum(), w)[0] == 66 - sum(places) + 4 * len(places)


def test_a_loop_over_a_tensor_of_indices_fills_a_matrix():
    def filled(w):
        M = tg.zeros(2, 2)
        for i in tg.arange(2):
            M[i][i] = 3 * w[i]
        return M

    slope = tg.grad(lambda w: filled(w).sum())
    assert filled(tg.tensor([1.0, 2.0])).tolist() == [[3, 0], [0, 6]]
    assert slope(tg.ones(2)).tolist() == [3, 3]
    assert tg.vmap(slope)(tg.ones(2, 2)).tolist() == [[3, 3]] * 2


@pytest.mark.parametrize("view", ["s.unsqueeze(0)", "s.view(1, 1)", "s[None]", "s.expand(1)"])
def test_views_of_a_computed_number(view):
    s = tg.ones(2).sum()
    row = eval(view)
    row[0] = 9
    assert s == 9
    s += 1
    assert row == 10


@pytest.mark.parametrize("transform", [lambda f: f, tg.compile, tg.checkpoint])
def test_a_view_stays_where_it_was_when_its_index_changes(transform):
    @transform
    def mark(x, i):
        x, i = x.clone(), i.clone()
        row = x[i]
        i += 1
        row[0] = 5
        return x

    for i in 0, 1, 0:
        assert mark(tg.zeros(3, 1), tg.tensor(i)).flatten().tolist() == [
            5 * (n == i) for n in range(3)
        ]


def test_compiled_reads_and_writes_follow_the_index():
    Q = tg.zeros(3, 2)

    @tg.compile(strict="pure")
    def update(s):
        Q[s][0] += s + 1

    read = tg.compile(lambda s: Q[s] * 2, strict="pure")
    for s in 0, 2, 1, 2:
        update(tg.tensor(s))
    assert [read(tg.tensor(s)).tolist() for s in range(3)] == [[2, 0], [4, 0], [12, 0]]


def test_views_that_compiled_code_returns_are_views():
    x, w = tg.zeros(3, 2), tg.tensor(1.0, requires_grad=True)
    row = tg.compile(lambda x, i: x[i + 1], strict="pure")
    for i in 0, 1, -1:
        row(x, tg.tensor(i))[0] = w * (i + 2)
    assert x.tolist() == [[1, 0], [2, 0], [3, 0]] and tg.autograd.grad(x.sum(), w)[0] == 6

    x, columns = tg.zeros(2, 2), tg.compile(lambda x: x.T.view(-1), strict="pure")
    for _ in range(3):
        columns(x)[1] += 1
    assert x.tolist() == [[0, 0], [3, 0]]


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_follows_the_writes_of_compiled_code(name):
    x = grid()
    double = tg.compile(lambda: x.mul_(2), strict="pure")
    double(), double()
    view = VIEWS[name](x)
    double(), double()
    assert view.tolist() == VIEWS[name](16 * grid()).tolist()


def test_each_example_writes_at_its_own_index():
    def one_hot(i):
        x = tg.zeros(3, 1)
        x[i][0] = 1
        return x[:, 0]

    assert tg.vmap(one_hot)(tg.tensor([2, 0])).tolist() == [[0, 0, 1], [1, 0, 0]]
    shared = tg.zeros(3, 1)
    with pytest.raises(tg.BatchingError, match="outside"):
        tg.vmap(lambda i: shared[i].add_(1))(tg.tensor([2, 0]))
    assert not shared.any()


@pytest.mark.parametrize("seed", range(24))
def test_random_programs_give_the_same_under_each_transform(seed):
    lines = program(seed, tg)
    plain = function_of(lines, tg)

    def batched(a, w, i, j):
        pairs = tg.stack([j, i]), tg.stack([i, j])
        return [y[1] for y in tg.vmap(plain, (None, None, 0, 0))(a, w, *pairs)]

    for way in batched, tg.checkpoint(plain), *[tg.compile(plain, strict="pure")] * (seed < 3):
        for indices in (0, 1), (1, 0), (-1, -1):
            assert_same(outcome(way, tg, *indices), outcome(plain, tg, *indices), lines)


def test_one_element_of_an_expansion_can_be_written():
    x = tg.zeros(2)
    expanded = x.expand(3, 2)
    expanded[1, 0] = 7
    assert x.tolist() == [7, 0] and expanded.tolist() == [[7, 0]] * 3


def test_numpy_cannot_write_behind_a_view_that_has_no_strides():
    array = np.zeros((2, 2))
    with pytest.raises(tg.ShapeError, match="reshape"):
        tg.from_numpy(array).T.view(-1)
    x = tg.zeros(2, 2)
    columns = x.T.view(-1)
    with pytest.raises(ValueError, match="read-only"):
        x.numpy()[0] = 1
    del columns
    x.numpy()[0] = 1
    assert x.tolist() == [[1, 1], [0, 0]]


def test_a_diagonal_shares_the_memory_of_an_array():
    array = np.zeros((3, 3))
    diagonal = tg.from_numpy(array)[:2, :2].diagonal()
    array[0, 0] = 4
    diagonal[1] = 5
    assert diagonal.tolist() == array.diagonal()[:2].tolist() == [4, 5]


class TestViewsMadeUnderNoGrad:
    def test_a_plain_buffer_takes_the_history_of_a_write(self):
        buffer, w = tg.zeros(2, 2), tg.ones(2, requires_grad=True)
        with tg.no_grad():
            row = buffer[0]
        row.copy_(3 * w)
        assert tg.autograd.grad(buffer.sum(), w)[0].tolist() == [3, 3]

    def test_a_write_that_would_falsify_a_history_raises(self):
        y = tg.ones(2, 2, requires_grad=True) * 1
        with tg.no_grad():
            row = y[0]
        with pytest.raises(RuntimeError, match="made under no_grad"):
            row *= 2
        y += 1
        assert row.tolist() == [2, 2] and not row.requires_grad

    def test_a_parameter_can_be_written_but_takes_no_history(self):
        w = tg.ones(2, 2, requires_grad=True)
        with tg.no_grad():
            row = w[0]
        row *= 2
        assert w.tolist() == [[2, 2], [1, 1]] and w.is_leaf
        with pytest.raises(RuntimeError, match="made under no_grad"):
            row += w[1]


@pytest.mark.parametrize("transform", [lambda f: f, tg.compile(strict="pure")])
@pytest.mark.parametrize("kept", ["all", "transposed", "nothing"])
def test_a_parameter_trains_the_tensor_that_it_was_made_from(kept, transform):
    data = tg.ones(2, 3)
    p = nn.Parameter({"all": data, "transposed": data.T, "nothing": tg.ones(6).view(2, 3)}[kept])
    optimizer = optim.SGD([p], lr=1)

    def step():
        optimizer.zero_grad()
        p.sum().backward()
        optimizer.step()

    data += 1
    step = step if kept == "transposed" else transform(step)
    for _ in range(3):
        step()
    assert p.unique().tolist() == [-2 if kept == "nothing" else -1]
    assert data.unique().tolist() == [2 if kept == "nothing" else -1]


def test_copies_share_memory_as_their_originals_do():
    flat = tg.zeros(4)
    whole, head, corner = copy.deepcopy([flat, flat[:2], flat.view(2, 2).T.view(-1)])
    head += 1
    copy.copy(whole)[3] = 2
    assert (whole.tolist(), corner.tolist()) == ([1, 1, 0, 2], [1, 0, 1, 2]) and not flat.any()


def test_views_that_a_checkpoint_returns_are_views():
    def pieces(x):
        doubled = 2 * x
        return x[0], doubled, doubled[1]

    w = tg.ones(2, requires_grad=True)
    x = w * 1
    first, doubled, last = tg.checkpoint(pieces, x)
    first *= 3
    last *= 5
    assert (x.tolist(), doubled.tolist()) == ([3, 1], [2, 10])
    assert tg.autograd.grad((x + doubled).sum(), w)[0].tolist() == [5, 11]


def test_exported_source_follows_an_index_and_a_diagonal():
    def total(x, i):
        x = x * x
        x[i][0] = 0
        x[:2, :2].diagonal().mul_(3)
        return x.sum()

    namespace, x = {}, np.arange(9.0).reshape(3, 3) + 1
    exec(tg.to_numpy_source(total, x, tg.tensor(0)), namespace)
    for i in map(np.array, range(3)):
        value, (gradient, _) = namespace["total"](x, i)
        expected = tg.value_and_grad(total)(x, tg.tensor(i))
        assert (value, gradient.tolist()) == (expected[0].item(), expected[1].tolist())


@pytest.mark.parametrize("prepare", [lambda f: f, tg.compile, tg.checkpoint])
def test_a_write_to_a_window_reaches_the_whole(prepare):
    @prepare
    def scaled(x):
        y = x * 1
        y.unfold(0, 2, 3).mul_(10)
        return y

    for _ in range(3):
        x = tg.ones(5, requires_grad=True)
        y = scaled(x)
        y.sum().backward()
        assert y.tolist() == x.grad.tolist() == [10, 10, 1, 10, 10]


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.unfold(0, 2, 3),
        lambda x: x.unfold(0, 3, 1),
        lambda x: x[::2].as_strided((2, 2), (2, 2)),
        lambda x: x[1:].storage(),
    ],
)
@pytest.mark.parametrize("lent_first", [True, False])
def test_strided_views_and_numpy_see_each_others_writes(view, lent_first):
    x = tg.arange(6.0)
    array = x.numpy() if lent_first else None
    found = view(x)
    array, places = array if lent_first else x.numpy(), found.long().flatten().tolist()
    array += 10
    assert found.flatten().tolist() == [n + 10 for n in places]
    found.neg_()
    assert array.tolist() == [-n - 10 if n in places else n + 10 for n in range(6)]


def test_of_two_writes_through_overlapping_windows_the_last_gets_the_gradient():
    x, w = tg.zeros(3), tg.tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True)
    x.unfold(0, 2, 1).copy_(w)
    assert x.tolist() == [1, 3, 4] and tg.autograd.grad(x.sum(), w)[0].tolist() == [[1, 0], [1, 1]]


def test_a_view_that_numpy_could_write_behind_is_refused():
    with pytest.raises(tg.ShapeError, match="clone"):
        tg.from_numpy(np.zeros((3, 4)))[:, 1:].as_strided((3,), (5,))


@pytest.mark.parametrize("prepare", [lambda f: f, tg.compile, tg.checkpoint])
def test_a_new_shape_keeps_a_tensor_with_a_history_tied_to_its_views(prepare):
    @prepare
    def scaled(w):
        whole = w * 1
        first, second = whole[0], whole[1]
        second.unsqueeze_(0).mul_(3)
        whole.t_().mul_(2)
        first.mul_(5)
        return whole * 1, second * 1

    for _ in range(3):
        w = tg.ones(2, 1, requires_grad=True)
        whole, second = scaled(w)
        (whole.sum() + second.sum()).backward()
        assert (whole.tolist(), second.tolist()) == ([[10, 6]], [[6]])
        assert w.grad.tolist() == [[10], [12]]


@pytest.mark.parametrize("prepare", [lambda f: f, tg.compile(strict="pure")])
def test_integers_go_before_arrays_as_in_pytorch(prepare):
    x, rows = tg.arange(18.0).reshape(2, 3, 3), tg.tensor([2, 0, 1])

    @prepare
    def picked(x, i):
        y = x.clone()
        y[i, :, rows] = x[0]
        return x[i, :, rows], x[None, 1, ..., [0, 2]], y[1][:, rows]

    for _ in range(3):
        found = [part.tolist() for part in picked(x, tg.tensor(1))]
        assert found == [x[1][:, rows].tolist(), x[1:, :, ::2].tolist(), x[0].tolist()]


def test_an_array_under_a_transform_keeps_numpys_order_of_axes():
    def function(x):
        y = x * 1
        y[0, :, [2, 0, 1]] = x[1]
        np.add.at(y, (1, slice(None), [1, 1, 0]), x[0])
        return (y[1, :, [2, 0, 1]] * y[0] * [1, 2, 5]).sum()

    x = np.arange(18.0).reshape(2, 3, 3)
    assert tg.value_and_grad(function)(x)[0] == function(x)


@pytest.mark.parametrize("prepare", [lambda f: f, tg.compile])
@pytest.mark.parametrize("tied_at", [0, 2])
def test_parameters_on_the_same_memory_both_update_it(tied_at, prepare):
    a, b = nn.Parameter(tg.zeros(2, 3)), nn.Parameter(tg.zeros(3, 2))
    optimizer = optim.SGD([a, b], lr=1)

    @prepare
    def step():
        optimizer.zero_grad()
        (a.sum() + 10 * b.sum()).backward()
        optimizer.step()

    for i in range(6):
        if i == tied_at:
            b.data = a.data.T
        step()
    assert a.unique().tolist() == b.unique().tolist() == [-6 - 10 * (6 - tied_at)]


def test_a_view_of_an_optimisers_state_outlasts_a_change_of_its_parameters():
    a, b = nn.Parameter(tg.zeros(2)), nn.Parameter(tg.zeros(2))
    optimizer = optim.SGD([a, b], lr=1, momentum=0.5)
    a.grad = tg.ones(2)
    optimizer.step()
    first = optimizer.state[a]["momentum_buffer"][0]
    a.grad, b.grad = tg.ones(2), tg.ones(2)
    optimizer.step()
    assert first == 1.5
    first.zero_()
    assert optimizer.state[a]["momentum_buffer"].tolist() == [0, 1.5]
