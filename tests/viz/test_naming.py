"""A picture shows the ops, shapes and names that the user wrote, and each input whole and once."""

import gc
import weakref

import numpy as np
import pytest

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tests.viz.reading import Page, Seen, leaf, see
from tinygrad_mlp import nn


def titles(subject, **options):
    lines = tg.draw(subject, **options).text().splitlines()
    return {line.lstrip("│├└─ ").split("  ")[0].split(" #")[0] for line in lines}


def test_variables_name_values_after_their_function_has_returned():
    def network(x, params):
        z = x @ params["W"] + params["b"]
        a = tg.tanh(z)
        a += 1
        return a.view(-1).sum()

    params = {"W": tg.randn(3, 2, requires_grad=True), "b": tg.zeros(2, requires_grad=True)}
    assert titles(network(tg.randn(4, 3), params)) == {
        *("sum", "view", "a = add", "constant", "a = tanh", "z = add", "matmul", "x"),
        *("params['W']", "params['b']"),
    }


def test_the_callers_variable_comes_before_a_helpers_and_a_given_name_before_both():
    def helper(v):
        result = v.exp()
        return result

    weight, bias = tg.ones(2, requires_grad=True), tg.ones(2, requires_grad=True, name="offset")
    growth = helper(weight)
    assert titles(growth + bias) == {"add", "growth = exp", "weight", "offset"}
    assert growth.name is None and weight.name is None


def test_names_need_no_source():
    namespace = {"tg": tg}
    code = "def f(w):\n hidden = w.sin()\n return hidden.sum()\n"
    exec(f"{code}w = tg.ones(2, requires_grad=True)\ntext = tg.draw(f(w)).text()", namespace)
    assert "hidden = sin" in namespace["text"] and "└─ w " in namespace["text"]


def test_a_file_that_has_changed_gives_no_false_names(tmp_path):
    path, namespace = tmp_path / "script.py", {}
    exec(compile("def f(a, b):\n    return a - b\n", str(path), "exec"), namespace)
    path.write_text("def f(p, q):\n    return q - p\n")
    assert titles(namespace["f"](leaf([1.0], None), leaf([2.0], None))) == {"sub", "parameter"}


def test_settings_are_not_taken_for_operands():
    def f(x, dim, keep):
        return tg.sum(x.cumsum(dim), dim) + x.where(keep, x * 2).sum()

    shown = titles(f(leaf([1.0, 2.0], None), 0, tg.tensor([True, False])))
    assert "x" in shown and not any(title.startswith("dim") for title in shown)


def test_the_pieces_of_a_split_are_one_call():
    def f(x):
        q, k, v = x.chunk(3)
        return q * k + v

    x = leaf([1.0, 2.0, 3.0], "x")
    sliced = titles(x[1:])  # not in the assert, whose columns an older pytest does not keep
    assert "q, k, v = chunk" in titles(f(x)) and sliced == {"x[1:]", "x"}


def test_several_models_go_by_their_variables():
    generator, critic = nn.MLP([2, 3, 2]), nn.MLP([2, 3, 1])
    picture = tg.draw(critic(generator(tg.randn(4, 2))))
    assert Seen(picture).frames == ["generator: MLP", "critic: MLP"]
    assert Page(picture).find("critic.0.weight")


def test_a_matrix_times_a_vector_is_one_op_on_a_vector():
    def f(w):
        x = tg.randn(100, 2)[3]
        return w @ x

    seen = see(f(leaf(np.eye(2), "w")))
    assert set(seen.titles) == {"w", "x", "matmul"} and seen.node("x").startswith("x [2] ")
    assert seen.between("x", "matmul") == ["2nd"]


@pytest.mark.parametrize("keeps_input", [True, False])
@pytest.mark.parametrize(
    ("layer", "_data"),
    [
        (lambda: nn.Conv2d(1, 2, 3, padding=1), np.arange(50.0).reshape(2, 1, 5, 5)),
        (lambda: nn.LayerNorm(3), np.eye(3)),
        (lambda: nn.BatchNorm1d(3), np.eye(3)),
        (lambda: nn.Embedding(5, 2), np.array([[1, 4]], np.int32)),
        (lambda: nn.Linear(3, 2, bias=False), np.arange(12.0).reshape(4, 3)),
        (lambda: nn.Linear(3, 2), np.arange(60.0).reshape(5, 4, 3)),
    ],
)
def test_a_layer_is_one_box_and_its_input_is_whole(layer, _data, keeps_input):
    def run(model):
        x = tg.tensor(_data, dtype="float32" if _data.dtype.kind == "f" else None)
        return model(x), x if keeps_input else None

    out, x = run(layer())
    seen, page = see(out), Page(tg.draw(out))
    assert set(seen.titles) == {"x", "out"} and "weight" in seen.node("out")
    assert (x is not None) == keeps_input
    np.testing.assert_array_equal(page.array(page.parts[page.find("x")]["value"]), _data)


@pytest.mark.parametrize("make", [tg.tensor, np.array, lambda x: tg.tensor(x, name="x")])
def test_an_input_that_several_layers_read_appears_once(make):
    x, layers = make(np.arange(24.0).reshape(2, 3, 4)), [nn.Linear(4, 4) for _ in range(3)]
    seen = see(sum(layer(x) for layer in layers))
    assert seen.node("x").startswith("x [2×3×4] float64")
    assert sum(tail == seen.key("x") for tail, *_ in seen.edges) == 3 == seen.all.count("Linear")
    assert not any(words.startswith("input") for words in seen.nodes.values())


def test_the_slices_of_a_loop_come_from_the_whole_input():
    x, h, W = tg.randn(4, 20, 3), tg.zeros(4, 3), leaf(np.eye(3), "W")
    for t in range(20):
        h = (h @ W + x[:, t]).tanh()
    seen = see(h)
    assert seen.node("x").startswith("x [4×20×3]")
    assert seen.between("x", "add") == ["[:, 0] … [:, 19]"]


def test_equal_values_do_not_make_two_inputs_one():
    x, w = tg.randn(3), leaf([1.0, 2.0, 3.0], "w")
    seen = see(F.mse_loss(w * x, x.clone()))
    assert seen.between("x", "mse_loss") == [] and seen.between("x.clone()", "mse_loss")


def test_what_a_function_makes_for_itself_stays_inside_it():
    x, labels = leaf(np.eye(3), "x"), tg.tensor([0, 2, 1])
    loss = F.nll_loss(F.dropout(x.sort().values), labels)
    assert titles(loss) == {"loss = nll_loss", "dropout", "sort", "x", "labels"}
    assert {"mask", "indices"} <= titles(loss, expand=True)


def test_the_noted_input_is_as_it_was_and_goes_with_the_graphs_arrays():
    layer, x = nn.LayerNorm(3), tg.eye(3)
    out = layer(x).sum()
    original = weakref.ref(x._array)
    x += 5
    assert "value 1 0 0 0 1 0 0 0 1" in see(out).all
    out.backward()
    layer(x).sum().backward()
    gc.collect()
    assert original() is None


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 3, 2, batch_first=True),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
    ],
)
def test_a_layer_of_many_ops_shows_its_input_and_no_other_data(make):
    def run(layer):
        x = tg.randn(2, 5, 4)
        return layer(x)[0]

    inputs = [part for part in Page(tg.draw(run(make()))).parts if part["kind"] == "input"]
    assert [part["shape"] for part in inputs if part["parent"] == 0] == ["[2×5×4] float32"]


def test_what_is_no_tensor_names_none():
    class Pair(tg.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2, x * 3

    layer, normal = nn.Linear(2, 2), tg.distributions.Normal(leaf([0.0], None), 1.0)
    outputs = [
        tg.functional_call(layer, {}, (tg.randn(1, 2),)),
        Pair.apply(leaf([1.0], None))[0],
        normal.log_prob(tg.ones(1)),
    ]
    shown = titles(outputs)
    assert {"Pair", "log_prob"} <= shown and not {"layer", "normal"} & shown
    assert tg.draw(outputs).text().count("Pair") == 1


def test_a_transforms_derivative_is_named_by_its_function():
    def energy(q):
        return q.sin().sum()

    assert "∂energy/∂q" in titles(tg.grad(energy)(leaf([1.0], None)))


def test_an_input_that_a_layer_reads_both_as_a_view_and_as_it_is():
    def run(w, layer):
        x = tg.randn(2, 3)
        return (w * x).sum() + layer(w, x.view(2, 3), x).sum()

    seen = see(run(leaf(tg.randn(2, 3), "w"), nn.TripletMarginLoss()))
    assert seen.titles["x"] == 1 and "input" not in seen.titles
