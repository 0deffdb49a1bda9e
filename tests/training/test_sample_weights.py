"""A row of weight ``w`` counts as ``w`` rows."""

import numpy as np
import pytest
from sklearn import metrics as sk

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tests.training.jobs import bits, fit, network
from tests.training.test_figures import ADDITIVE, PARAMETERS, REAL, X, still, y
from tinygrad_mlp import nn, optim
from tinygrad_mlp.sklearn import MLPClassifier, MLPRegressor
from tinygrad_mlp.training import BatchMean

COUNTS = np.random.default_rng(1).integers(0, 4, len(X))
ROWS = np.arange(len(X)).repeat(COUNTS)


def model():
    return network().double()


@pytest.mark.parametrize("name", ADDITIVE)
def test_figures_are_those_of_repeated_rows(name):
    (loss, target), net = ADDITIVE[name], model()
    settings = {"loss": loss, "batch_size": 5, "sample_weight": COUNTS}
    history = still(net, X, target, validation=(X, target), **settings)
    assert history["loss"] == pytest.approx([loss(net(X[ROWS]), tg.tensor(target[ROWS])).item()])
    assert history["val_loss"] == pytest.approx([loss(net(X), tg.tensor(target)).item()])


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["plain", "all at once", "sum"])
def test_full_batches_train_as_repeated_rows_do(name, compile, monkeypatch):
    monkeypatch.setattr(tg.compiler, "compile", tg.compile(strict="pure"))
    loss, target = ADDITIVE[name]

    def trained(rows, **settings):
        net = model()
        optimizer = optim.SGD(net.parameters(), lr=0.02)
        settings |= {"loss": loss, "batch_size": None, "epochs": 3, "metrics": "accuracy"}
        history = fit(net, X[rows], target[rows], optimizer=optimizer, **settings)
        return [*nn.utils.parameters_to_vector(net.parameters()).tolist(), *history["accuracy"]]

    weighted = trained(slice(None), sample_weight=COUNTS, compile=compile)
    assert weighted == pytest.approx(trained(ROWS), rel=1e-9)


@pytest.mark.parametrize("scale", [1e-60, 1, 1e60])
def test_probabilities_with_weights_of_any_scale(scale):
    net, target = nn.MLP([4, 1], output_activation="sigmoid"), y > 0
    settings = {"loss": F.binary_cross_entropy, "batch_size": 5, "sample_weight": COUNTS * scale}
    expected = F.binary_cross_entropy(net(X[ROWS]), target[ROWS]).item()
    assert still(net, X, target, **settings)["loss"] == pytest.approx([expected], rel=1e-5)


def test_a_loss_of_values_that_the_model_keeps_aside_is_refused():
    net, aside = model(), {}
    net[0].register_forward_hook(lambda layer, args, hidden: aside.update(size=hidden.abs().mean()))
    with pytest.raises(ValueError, match="cannot apply sample weights"):
        fit(
            net, X, y, loss=lambda o, t: F.cross_entropy(o, t) + aside["size"], sample_weight=COUNTS
        )


def test_weights_count_in_batches_of_one_row():
    line = nn.Linear(1, 1, bias=False)
    settings = {"optimizer": optim.SGD(line.parameters(), lr=0.02), "batch_size": 1, "epochs": 100}
    fit(line, [[1.0], [1.0]], [0.0, 1.0], loss=F.mse_loss, sample_weight=[1, 9], **settings)
    assert line.weight.item() == pytest.approx(0.9, abs=0.02)


def test_functions_that_take_the_weights_themselves():
    def rmse(output, target, sample_weight):
        return (((output - target) ** 2).mean(1) @ sample_weight / sample_weight.sum()).sqrt()

    def r2(output, target, sample_weight=None):
        return sk.r2_score(target, output, sample_weight=sample_weight)

    net, weights = model(), COUNTS + 1
    settings = {"validation": (X, REAL), "validation_weight": weights[::-1], "batch_size": 4}
    history = still(net, X, REAL, loss=rmse, metrics=[r2, "mae"], sample_weight=weights, **settings)
    output = net(X).detach().numpy()
    for prefix, w in ("", weights), ("val_", weights[::-1]):
        found = [history[prefix + name][0] for name in ("loss", "r2", "mae")]
        measures = sk.mean_squared_error, sk.r2_score, sk.mean_absolute_error
        square, *others = [measure(REAL, output, sample_weight=w) for measure in measures]
        assert found == pytest.approx([square**0.5, *others])


def test_a_weighted_run_resumes(tmp_path):
    def run(epochs, weights=COUNTS, **settings):
        net = model()
        fit(net, X, y, epochs=epochs, batch_size=5, sample_weight=weights, **settings)
        return bits(net)

    saving = {"checkpoint": tmp_path / "run", "resume": True}
    run(1, **saving)
    with pytest.raises(tg.CheckpointError, match="sample weight"):
        run(2, None, **saving)
    assert run(2, **saving) == run(2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sample_weight": COUNTS[1:]}, "each of 23 rows"),
        ({"sample_weight": COUNTS - 1}, r"row \d+ has -1"),
        ({"sample_weight": COUNTS * np.nan}, "row 0 has nan"),
        ({"sample_weight": COUNTS * 0}, "zero for all rows"),
        ({"validation_weight": COUNTS}, "needs validation data"),
        ({"validation": [(X, y)]}, "ready-made"),
        ({"loss": lambda o, t: F.cross_entropy(o, t).sqrt()}, "'loss', as it is not a mean"),
        ({"loss": BatchMean(F.cross_entropy)}, "parameter sample_weight"),
        ({"metrics": {"top": lambda o, t: o.max()}}, "'top'"),
    ],
)
def test_refusals_change_nothing(settings, message):
    net = model()
    PARAMETERS[:], before = net.parameters(), bits(net)
    with pytest.raises((TypeError, ValueError), match=message):
        fit(net, X, y, **{"sample_weight": COUNTS} | settings)
    assert bits(net) == before


@pytest.mark.filterwarnings("ignore:Training had not converged")
@pytest.mark.parametrize("solver", ["sgd", "lbfgs"])
@pytest.mark.parametrize(
    ("kind", "target"),
    [(MLPClassifier, y), (MLPClassifier, y > 0), (MLPClassifier, REAL > 0), (MLPRegressor, REAL)],
)
def test_estimators(kind, target, solver):
    def fitted(*data):
        settings = {"solver": solver, "alpha": 0.5, "max_iter": 4, "random_state": 0}
        estimator = kind((4,), **settings).fit(*data)
        return [estimator.loss_, *estimator.coefs_[0].ravel()]

    assert fitted(X, target, COUNTS) == pytest.approx(fitted(X[ROWS], target[ROWS]))


@pytest.mark.filterwarnings("ignore:Training had not converged")
def test_rows_of_no_weight_teach_an_estimator_nothing():
    inputs, labels = np.tile(X, (4, 1)), np.r_[y, y, (y + 1) % 3, (y + 1) % 3]
    weights = np.arange(len(labels)) < 2 * len(y)
    settings = {"learning_rate_init": 0.05, "batch_size": 4, "random_state": 0, "max_iter": 5}
    stopping = MLPClassifier(early_stopping=True, validation_fraction=0.3, **settings)
    assert stopping.fit(inputs, labels, weights).best_validation_score_ > 0.7
    stepping = MLPClassifier(**settings)
    for _ in range(4):
        stepping.partial_fit(inputs, labels, [0, 1, 2], sample_weight=weights)
    assert stepping.score(X, y) > 0.9


@pytest.mark.parametrize(
    "loss",
    [
        lambda out, y: (out - y).square().mean(),
        lambda out, y: (out - y).square().T.mean(),
        lambda out, y: (out - y).square().mean(0).mean(),
        lambda out, y: (out - y).abs().sum(0).sum(),
    ],
)
def test_rows_are_not_mistaken_for_as_many_columns(loss):
    X, counts, losses = np.arange(16.0).reshape(4, 4) % 7, np.array([3, 0, 1, 2]), []
    for rows, weights in (X, counts), (X.repeat(counts, 0), None):
        tg.manual_seed(0)
        job = {"loss": loss, "sample_weight": weights, "compile": False, "progress": False}
        losses += tg.fit(nn.Linear(4, 4), rows, rows, **job)["loss"]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
