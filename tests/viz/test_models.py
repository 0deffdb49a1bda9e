"""Pictures, tables and plots of models."""

import pickle
from types import SimpleNamespace

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import tinygrad_mlp as tg
from tests.pickles.test_pickles import private_names_in
from tests.viz.reading import Seen, classifier, see
from tinygrad_mlp import nn, viz
from tinygrad_mlp.viz.style import ALARM, BLUE, ORANGE


@pytest.fixture
def ax():
    return Figure().subplots()


class TwoHeads(nn.Module):
    def __init__(self):
        self.norm = nn.BatchNorm1d(3)
        self.drop = nn.Dropout(0.5)
        self.a, self.b, self.tied = nn.Linear(3, 2), nn.Linear(3, 1), nn.Linear(3, 2)
        self.tied.weight = self.a.weight

    def forward(self, x):
        x = self.drop(self.drop(self.norm(x)))
        return self.a(x), self.b(x)


def test_a_small_network_shows_every_weight_on_its_edge():
    model = nn.MLP([2, 2, 1], "tanh")
    model.layers[0].weight.data = [[0.5, -1.5], [2.5, np.nan]]
    model.layers[0].bias.data = [0.25, 0.75]
    picture = tg.draw(model)
    seen = Seen(picture)
    assert len(seen.edges) == 6 and ("n0_1", "n1_0", "-1.5") in seen.edges
    assert seen.nodes["n1_1"] == "0.75" and "Tanh" in seen.all and "9 parameters" in seen.all
    lines = {line.split(" [")[0].strip(): line for line in picture.source.splitlines()}
    assert BLUE in lines["n0_0 -> n1_0"] and ORANGE in lines["n0_1 -> n1_0"]
    assert ALARM in lines["n0_1 -> n1_1"]
    assert str(picture).endswith("2 → 2 Tanh → 1") and "<svg" in picture.html()


def test_wide_and_deep_networks_are_elided():
    wide = see(nn.MLP([784, 128, 10]))
    assert len(wide.edges) == 2 * 64 and wide.all.count("⋮") == 3 and "784 units" in wide.all
    assert "… 43 more layers …" in see(nn.MLP([3] * 51)).all
    assert len(see(nn.MLP([20, 20]), max_neurons=20).edges) == 400


def test_layers_that_do_not_chain_are_not_joined():
    seen = see(TwoHeads())
    assert len(seen.edges) == 6 + 3 + 6
    assert "order of definition" in seen.all and "Not drawn: BatchNorm1d, Dropout" in seen.all


def test_a_model_without_neurons_is_refused():
    with pytest.raises(ValueError, match=r"tg\.draw\(model\(x\)\)"):
        tg.draw(nn.ReLU())
    with pytest.raises(ValueError, match="at least 2"):
        tg.draw(nn.Linear(2, 2), max_neurons=0)


def test_a_compiled_function_shows_its_kernels():
    cube_root = tg.primitive(np.cbrt)
    step = tg.compile(lambda x: cube_root((x * 2).tanh()).exp().sum())
    for _ in range(3):
        step(tg.ones(50))
    kernels, seen = step.report().kernels, see(step)
    assert len(seen.nodes) == len(kernels) >= 3
    assert "mul, tanh" in seen.node("0") and "cbrt" in seen.node("1 · NumPy")
    assert seen.between("0", "1") == [""] and "(test_models.py:" in seen.all
    assert "Left out" in see(step, max_nodes=1).all


def test_a_function_that_was_not_compiled_says_why():
    def step():
        pass

    step.report = lambda: SimpleNamespace(fallback="it branches on <data>", kernels=[])
    assert "it branches on <data>" in see(step).all


def test_summary_lists_shapes_and_counts():
    model = nn.MLP([784, 128, 10])
    model.layers[0].requires_grad_(False)
    table = tg.summary(model, np.zeros((5, 784)))
    assert [(row.name, row.shapes, row.parameters) for row in table.layers] == [
        ("", [(5, 10)], 0),
        ("0", [(5, 128)], 100_480),
        ("1", [(5, 128)], 0),
        ("2", [(5, 10)], 1290),
    ]
    assert str(table).splitlines()[3].split() == ["0", "Linear", "(5,", "128)", "100,480"]
    assert str(table).endswith("101,770 parameters, 1,290 trainable, 407.1 kB")
    assert tg.summary(model).layers[1].shapes == []


def test_summary_counts_shared_weights_once_and_changes_nothing():
    model, x = TwoHeads(), tg.randn(4, 3)
    model.b.eval()
    random_state = tg.default_generator.get_state().item()
    table = tg.summary(model, x)
    assert table.parameters == sum(row.parameters for row in table.layers) == 6 + 8 + 4 + 2
    assert "(4, 2), (4, 1)" in str(table) and "(4, 3) ×2" in str(table)
    with pytest.raises(ValueError):
        tg.summary(model, tg.zeros(4, 7))
    assert model.training and not model.b.training and not model.a._forward_hooks
    assert not model.norm.running_mean.any()
    assert tg.default_generator.get_state().item() == random_state
    with pytest.raises(TypeError, match="needs a Module"):
        tg.summary(len, x)


def test_history_puts_losses_and_metrics_on_their_own_axes(ax):
    history = tg.History(loss=[9, 1, 0.1], val_loss=[9, 2, 1], lr=[1, 1, 1])
    history["_top$^$"] = [0.1, 0.5, 0.9]
    assert history.plot(ax) is ax and ax.get_yscale() == "log"
    train, validation = ax.lines
    assert train.get_xydata().tolist() == [[1, 9], [2, 1], [3, 0.1]]
    assert validation.get_color() == train.get_color() and validation.get_linestyle() == "--"
    assert ax.figure.axes[1].lines[0].get_ydata().tolist() == [0.1, 0.5, 0.9]
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert labels == ["loss", "val_loss", r"_top\$^\$"]
    ax.figure.draw_without_rendering()
    with pytest.raises(ValueError, match="empty"):
        viz.plot_history({})


def test_a_plot_makes_its_own_axes_if_it_is_given_none():
    matplotlib.use("agg")
    ax = viz.plot_history({"lr": [0.1, 0.05]})
    assert ax.get_ylabel() == "lr" and ax.get_yscale() == "linear"
    matplotlib.pyplot.close(ax.figure)


def test_gradient_flow_plots_each_layers_size(ax):
    model, loss = classifier([4, 8, 8, 3])
    with pytest.raises(ValueError, match="backward"):
        viz.plot_gradient_flow(model, ax)
    loss.backward()
    model.layers[0].bias.grad[0] = np.inf
    model.layers[2].bias.grad.zero_()
    lines = {line.get_label(): line for line in viz.plot_gradient_flow(model, ax).lines}
    sizes = [layer.weight.grad.square().mean().sqrt().item() for layer in model.layers]
    np.testing.assert_allclose(lines["weight"].get_ydata(), sizes, rtol=1e-5)
    assert list(lines["NaN or inf"].get_xdata()) == [0] and list(lines["zero"].get_xdata()) == [2]


@pytest.mark.parametrize(
    "model",
    [
        lambda p: p[:, 0] - 0.3,
        lambda p: (p[:, :1] - 0.3).sigmoid(),
        lambda p: tg.stack([0.3 - p[:, 0], p[:, 0] - 0.3, p[:, 0] - 99], 1),
    ],
)
def test_the_decision_boundary_is_where_the_choice_changes(ax, model):
    X = pd.DataFrame({"width": [-1, 0, 1, 2], "height": [0, 3, 1, 2]})
    viz.plot_decision_boundary(model, X, ["no", "no", "yes", "yes"], ax, resolution=40)
    boundaries = [c for c in ax.collections if getattr(c, "filled", None) is False]
    assert boundaries and ax.get_xlabel() == "width"
    for boundary in boundaries:
        np.testing.assert_allclose(boundary.get_paths()[0].vertices[:, 0], 0.3, atol=1e-3)
    assert ax.collections[-1].get_offsets().tolist() == [[1, 1], [2, 2]]


def test_the_decision_boundary_takes_a_module_and_one_hot_labels(ax):
    model = nn.MLP([2, 4, 3], dropout=0.5)
    viz.plot_decision_boundary(model, tg.randn(6, 2), np.eye(3)[[0, 1, 2] * 2], ax, resolution=20)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["0", "1", "2"]
    assert model.training
    with pytest.raises(tg.ShapeError, match=r"\(n, 2\)"):
        viz.plot_decision_boundary(model, np.ones((6, 3)), np.zeros(6), ax)


def test_pictures_and_summaries_pickle_under_public_names():
    model, x = nn.MLP([2, 3, 1]), tg.randn(4, 2)
    picture = tg.draw(model(x))
    for result in picture, tg.draw(model), tg.summary(model, x), viz.ExportError("why"):
        assert not private_names_in(result)
        assert str(pickle.loads(pickle.dumps(result))) == str(result)
    assert pickle.loads(pickle.dumps(picture)).html() == picture.html()
