import functools
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tests.training.jobs import bits, blobs, fit, network, stateful_job
from tinygrad_mlp import nn, optim
from tinygrad_mlp.training import EarlyStopping

X, y = blobs()


@settings(max_examples=25)
@given(st.integers(1, 20), st.none() | st.integers(1, 25), st.none() | st.just(0.1))
def test_fit_is_the_loop_that_one_would_write(rows, batch_size, max_grad_norm):
    model, twin = network(dropout=0.2), network(dropout=0.2)
    tg.manual_seed(1)
    given = {"batch_size": batch_size, "max_grad_norm": max_grad_norm}
    history = fit(model, X[:rows], y[:rows], epochs=2, shuffle=False, **given)

    tg.manual_seed(1)
    optimizer, means = optim.Adam(twin.parameters()), [0, 0]
    for epoch in range(2):
        for x, labels in tg.DataLoader(tg.TensorDataset(X[:rows], y[:rows]), batch_size or rows):
            optimizer.zero_grad()
            loss = F.cross_entropy(twin(x), labels)
            loss.backward()
            if max_grad_norm:
                nn.utils.clip_grad_norm_(twin.parameters(), max_grad_norm)
            optimizer.step()
            means[epoch] += loss.item() * len(x) / rows
    assert bits(model) == bits(twin)
    assert history == {"loss": pytest.approx(means)}


def test_native_steps_agree_with_eager_ones():
    outcomes = []
    for compile in False, True:
        model = network(dropout=0.25, norm="layer").double()
        optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        given = {"optimizer": optimizer, "scheduler": scheduler, "compile": compile}
        history = fit(model, X, y, epochs=4, batch_size=8, metrics="accuracy", **given)
        assert history.compiled == compile
        weights = nn.utils.parameters_to_vector(model.parameters()).tolist()
        outcomes.append([*weights, *history["loss"], *history["accuracy"]])
    assert outcomes[1] == pytest.approx(outcomes[0], rel=1e-6)


def test_only_a_long_job_is_compiled():
    assert not fit(network(), X, y, epochs=3).compiled
    assert fit(network(), X, y, epochs=10_000, callbacks=lambda *_: True).compiled


def test_each_epoch_sees_every_row_once_in_an_order_that_follows_the_seed():
    def orders(seed, **settings):
        seen = []

        def loss(output, target):
            if model.training:
                seen.extend(target.tolist())
            return output.sum()

        model = network(seed)
        fit(model, X, np.arange(50), loss=loss, epochs=2, batch_size=8, **settings)
        return seen[:50], seen[50:]

    first, second = orders(0)
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second
    assert orders(0) == (first, second) != orders(1)
    assert orders(0, generator=tg.Generator().manual_seed(3)) == orders(
        1, generator=tg.Generator().manual_seed(3)
    )


def test_validation_is_in_eval_mode_and_weighted_by_rows():
    model, (X_val, y_val) = network(dropout=0.5, norm="batch"), blobs(1500, seed=1)
    y_val[:5] = 0

    def top(output, target):
        return output.numpy()[:, 0].mean()

    history = fit(model, X, y, validation=(X_val, y_val), metrics=["accuracy", top])
    assert model.training
    output = model.eval()(X_val).detach()
    assert history["val_loss"] == [pytest.approx(F.cross_entropy(output, y_val).item())]
    assert history["val_accuracy"] == [pytest.approx((output.numpy().argmax(1) == y_val).mean())]
    assert history["val_top"] == [pytest.approx(top(output, y_val), abs=1e-6)]


ONE_HOT = np.eye(2)[[0, 1, 1, 1]]


@pytest.mark.parametrize(
    ("loss", "outputs", "targets", "expected"),
    [
        (F.binary_cross_entropy_with_logits, [[0.2], [-1], [0.3], [2]], [1, 0, 1, 0], 0.75),
        (nn.BCELoss(), [[0.2], [0.1], [0.3], [0.9]], [1, 0, 1, 0], 0.25),
        (nn.BCEWithLogitsLoss(), [[1, 1], [1, -1]], [[1, 1], [0, 0]], 0.75),
        (F.cross_entropy, [[1, 0], [1, 0], [0, 1], [0, 1]], ONE_HOT, 0.75),
        (F.cross_entropy, [[1, 0], [1, 0], [0, 1], [0, 1]], [0, 1, -100, -100], 0.5),
        (F.cross_entropy, [[1, 0], [1, 0]], np.array([0, 1], np.uint8), 0.5),
        (F.cross_entropy, [[[1, 0], [0, 1]]], [[0, 0]], 0.5),
        (
            functools.partial(F.cross_entropy, ignore_index=0),
            [[1, 0], [1, 0], [0, 1]],
            [0, 1, 1],
            0.5,
        ),
        (nn.CrossEntropyLoss(ignore_index=0), [[1, 0], [1, 0], [0, 1]], [0, 1, 1], 0.5),
    ],
)
def test_accuracy_reads_the_output_as_the_loss_does(loss, outputs, targets, expected):
    class Echo(nn.Module):
        def __init__(self):
            self.gain = nn.Parameter(tg.ones(()))

        def forward(self, x):
            return x * self.gain

    assert fit(Echo(), outputs, targets, loss=loss, metrics="accuracy")["accuracy"] == [expected]


def test_lbfgs_finds_the_least_squares_line():
    model = nn.Linear(4, 1).double()
    optimizer = optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe")
    first = F.mse_loss(model(X), y).item()
    given = {"optimizer": optimizer, "batch_size": None, "metrics": ["mae", "mse"]}
    history = fit(model, X, y, loss=F.mse_loss, epochs=3, **given)
    exact = np.linalg.lstsq(np.c_[X, np.ones(50)], y)[0]
    assert model.weight[0].tolist() == pytest.approx(exact[:4], abs=1e-4)
    assert history["loss"][0] == history["mse"][0] == pytest.approx(first)


def test_iterables_of_batches_train_as_arrays_do():
    batches = [(X[i : i + 16], y[i : i + 16]) for i in range(0, 50, 16)]
    expected = fit(network(), X, y, batch_size=16, shuffle=False, validation=(X, y))
    samples = tg.DataLoader(list(zip(X, y, strict=True)), 16)
    for data in batches, tuple(batches), iter(batches), samples:
        history = fit(network(), data, validation=batches)
        assert history["loss"] == expected["loss"]
        assert history["val_loss"] == pytest.approx(expected["val_loss"])


def test_an_iterable_of_many_shapes_compiles_only_the_first(monkeypatch):
    shapes = set()

    def spy(self, arrays, rows):
        shapes.add(rows.shape)
        return real(self, arrays, rows)

    real = tg.compiler.Compiled.over_batches
    monkeypatch.setattr(tg.compiler.Compiled, "over_batches", spy)
    batches = [(X[:size], y[:size]) for size in range(5, 15)]
    fit(network(), batches, epochs=10_000, callbacks=lambda *_: True)
    assert shapes == {(1, 5)}


def test_an_iterable_may_be_unable_to_tell_its_length():
    class Unknown:
        def __len__(self):
            raise TypeError("the dataset has no length")

        def __iter__(self):
            yield X, y

    assert fit(network(), Unknown(), epochs=2) == fit(network(), X, y, epochs=2, batch_size=None)


def test_a_model_may_take_several_inputs():
    class Pair(nn.Module):
        def __init__(self):
            self.net = network()

        def forward(self, left, right):
            return self.net(tg.cat([left, right], dim=1))

    assert fit(Pair(), tg.TensorDataset(X[:, :1], X[:, 1:], y)) == fit(network(), X, y)


def test_a_last_batch_of_one_row_does_not_break_batch_normalisation():
    model = network(norm="batch")
    fit(model, X[:33], y[:33], batch_size=16)
    assert model[1].num_batches_tracked.item() == 2


def test_modes_are_respected_and_given_back():
    model = network(norm="batch")
    model[1].eval()
    fit(model, X, y, validation=(X, y), epochs=2)
    assert (model.training, model[1].training, model[1].num_batches_tracked.item()) == (1, 0, 0)
    with tg.no_grad():
        fit(model.eval(), X, y)
    assert (model.training, model[1].num_batches_tracked.item()) == (False, 2)
    fit(model, X, y, epochs=2, callbacks=lambda *_: model.eval())
    assert model[1].num_batches_tracked.item() == 6


def scripted(scores, **settings):
    """Train with a metric that follows ``scores``. Give the weights of each epoch too."""
    model, weights = network(norm="batch"), []
    history = fit(
        model,
        X[:8],
        y[:8],
        epochs=len(scores),
        validation=(X[:2], y[:2]),
        metrics={"score": lambda output, target: float(scores[len(weights)])},
        callbacks=lambda epoch, logs: weights.append(bits(model)),
        **settings,
    )
    return history, weights, bits(model)


@settings(max_examples=25)
@given(st.lists(st.integers(0, 5), min_size=1, max_size=8), st.integers(1, 3), st.booleans())
def test_early_stopping_ends_with_the_best_weights(scores, patience, restore):
    rule = EarlyStopping(patience, "val_score", "max", restore_best=restore)
    history, weights, final = scripted(scores, early_stopping=rule)
    stalls = (n for n in range(1, len(scores)) if n - 1 - np.argmax(scores[:n]) >= patience)
    assert history.epochs == next(stalls, len(scores))
    assert history.stopped_early == (history.epochs < len(scores))
    assert history.best_epoch == np.argmax(scores[: history.epochs])
    assert final == weights[history.best_epoch if restore else -1]


def test_small_gains_count_as_best_but_do_not_renew_patience():
    rule = EarlyStopping(2, "val_score", "min", min_delta=1)
    history, *_ = scripted([5, 4.75, 4.5, 0], early_stopping=rule)
    assert (history.epochs, history.best_epoch) == (3, 2)


def test_schedulers_step_once_an_epoch():
    model, given = stateful_job()
    assert fit(model, X, y, epochs=5, **given)["lr"] == [0.02, 0.02, 0.01, 0.01, 0.005]
    for mode, name in ("min", "val_loss"), ("max", "val_accuracy"):
        given["scheduler"] = optim.lr_scheduler.ReduceLROnPlateau(given["optimizer"], mode)
        history = fit(model, X, y, **given)
        assert given["scheduler"].best == history[name][0]
    with pytest.raises(ValueError, match="first metric"):
        fit(model, X, y, **given | {"metrics": None})


@pytest.mark.parametrize(("setting", "value"), [("reduction", "sum"), ("ignore_index", 0)])
def test_a_callback_cannot_change_how_the_loss_adds_up(setting, value):
    loss = nn.CrossEntropyLoss()
    with pytest.raises(ValueError, match="call fit again"):
        fit(
            network(), X, y, loss=loss, epochs=2, callbacks=lambda *_: setattr(loss, setting, value)
        )


def test_callbacks_see_each_epoch_and_only_true_stops():
    seen = []
    callbacks = [lambda *args: seen.append(args) or 7, lambda epoch, logs: np.int64(epoch) == 2]
    history = fit(network(), X, y, epochs=9, callbacks=callbacks, early_stopping=True)
    assert seen == [(epoch, {"loss": history["loss"][epoch]}) for epoch in range(3)]
    assert history.stopped_early


@pytest.mark.parametrize("compile", [False, True])
def test_a_nan_loss_says_when_and_what_to_try(compile):
    targets = np.ones(48)
    targets[20] = -1

    def loss(output, target):
        return (output.mean(1) * target.sqrt()).mean()

    with pytest.raises(FloatingPointError, match=r"NaN in epoch 1, batch 3.*lower learning rate"):
        fit(network(), X[:48], targets, loss=loss, batch_size=8, shuffle=False, compile=compile)


def test_a_last_update_that_ruins_the_weights_is_reported_and_not_saved(tmp_path):
    model = network()
    given = {"optimizer": optim.SGD(model.parameters(), lr=1e38), "batch_size": None}
    with pytest.raises(FloatingPointError, match=r"parameter \d.weight is NaN or infinite"):
        fit(model, X * 100, y, checkpoint=tmp_path / "run", **given)
    assert not list(tmp_path.iterdir())


def test_progress_history_and_plot(capsys):
    assert fit(network(), X, y, epochs=0) == {"loss": []}
    assert capsys.readouterr() == ("", "")
    history = fit(network(), X, y, epochs=3, progress=True)
    bar = capsys.readouterr().err
    assert "epoch 3/3" in bar and "6/6" in bar and "loss=" in bar
    assert repr(history) == f"History(epochs=3, loss={history['loss'][-1]:.4g})"
    ax = Figure().subplots()
    history.plot(ax)
    assert list(ax.lines[0].get_ydata()) == history["loss"]


def test_fit_runs_outside_the_main_thread():
    results = []
    thread = threading.Thread(target=lambda: results.append(fit(network(), X, y)))
    thread.start()
    thread.join()
    assert results == [fit(network(), X, y)]


def other_optimizer():
    return optim.SGD(network().parameters(), lr=0.1)


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("nn.Module", lambda: {"model": print}),
        ("frozen", lambda: {"model": network().requires_grad_(False)}),
        ("loss must be a function", lambda: {"loss": "mse"}),
        ("loss must be a function", lambda: {"loss": nn.MSELoss}),
        ("return a Tensor", lambda: {"loss": lambda output, target: 1.0}),
        ("one number", lambda: {"loss": nn.CrossEntropyLoss(reduction="none")}),
        ("optimizer must be", lambda: {"optimizer": optim.Adam}),
        ("earlier model", lambda: {"optimizer": other_optimizer()}),
        ("scheduler must", lambda: {"scheduler": optim.lr_scheduler.StepLR(other_optimizer(), 1)}),
        ("epochs must be a whole", lambda: {"epochs": 1.5}),
        ("batch_size must be at least", lambda: {"batch_size": 0}),
        ("Unknown metric 'acc'", lambda: {"metrics": ["acc"]}),
        ("is taken", lambda: {"metrics": {"loss": F.l1_loss}}),
        ("callback", lambda: {"callbacks": [1]}),
        ("max_grad_norm", lambda: {"max_grad_norm": 0}),
        ("cannot monitor", lambda: {"early_stopping": EarlyStopping(monitor="val_loss")}),
        ("mode must", lambda: {"early_stopping": EarlyStopping(mode="up")}),
        ("min_delta", lambda: {"early_stopping": EarlyStopping(min_delta=-1)}),
        ("Say which", lambda: {"metrics": {"a": "mae"}, "early_stopping": EarlyStopping(1, "a")}),
        ("needs checkpoint", lambda: {"resume": True}),
        ("does not exist", lambda: {"checkpoint": "no/such/folder/run"}),
        ("validation data must", lambda: {"validation": 0.2}),
        ("use up", lambda: {"X": iter([(X, y)]), "y": None, "epochs": 2}),
        ("ready-made", lambda: {"X": [(X, y)], "y": None, "batch_size": 32}),
    ],
)
def test_bad_arguments_are_refused(message, arguments):
    with pytest.raises((TypeError, ValueError, OSError), match=message):
        fit(**{"model": network(), "X": X, "y": y} | arguments())


@pytest.mark.parametrize("compile", [False, True])
def test_one_cycle_is_stepped_after_each_batch(compile, monkeypatch):
    monkeypatch.setattr(tg.compiler, "compile", tg.compile(strict="pure"))
    model, by_hand = network(), network()
    optimizers = [optim.Adam(each.parameters()) for each in (model, by_hand)]
    cycles = [optim.lr_scheduler.OneCycleLR(each, 0.1, total_steps=10) for each in optimizers]
    inputs, labels = blobs(50)
    settings = {"optimizer": optimizers[0], "scheduler": cycles[0], "batch_size": 10}
    with pytest.raises(ValueError, match="total_steps=15"):
        fit(model, inputs, labels, epochs=3, **settings)
    fit(model, inputs, labels, epochs=2, shuffle=False, compile=compile, **settings)
    for rows in np.arange(100).reshape(10, 10) % 50:
        optimizers[1].zero_grad()
        F.cross_entropy(by_hand(inputs[rows]), labels[rows]).backward()
        optimizers[1].step()
        cycles[1].step()
    np.testing.assert_allclose(model[0].weight.detach(), by_hand[0].weight.detach(), atol=1e-5)


def test_a_small_model_of_many_ops_is_compiled_sooner():
    def is_compiled(depth):
        model = nn.Sequential(nn.Linear(4, 3), *[nn.Tanh()] * depth)
        return fit(model, X, y, batch_size=None, epochs=200, callbacks=lambda *_: True).compiled

    assert is_compiled(100) and not is_compiled(1)
