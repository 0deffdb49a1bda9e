"""Each figure that ``fit`` reports is that of the whole set, whatever the batches."""

import functools
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sk

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tests.training.jobs import bits, blobs, fit, network
from tinygrad_mlp import nn, optim
from tinygrad_mlp.training import BatchMean, EarlyStopping
from tinygrad_mlp.training.metrics import planning

X, y = blobs(23)
X = X.astype(float)
RNG = np.random.default_rng(0)
PADDED = np.where((np.arange(23) > 8) & (np.arange(23) != 20), -100, y)
SOFT, REAL = RNG.dirichlet(np.ones(3), 23), RNG.normal(size=(23, 3))
WEIGHTS = tg.tensor([0.0, 1.0, 5.0], tg.float64)
PARAMETERS = []


def still(model, *data, **settings):
    """Fit with a learning rate of 0, so that each batch sees the same weights."""
    PARAMETERS[:] = model.parameters()
    return fit(model, *data, optimizer=optim.SGD(PARAMETERS, lr=0), **settings)


def penalty():
    return 0.1 * sum((p * p).sum() for p in PARAMETERS)


def masked_mean(output, target):
    mask = target != -100
    return (F.cross_entropy(output, target, reduction="none") * mask).sum() / mask.sum()


def contrastive(output, target):
    return F.cross_entropy(output @ target.T, tg.arange(len(output)))


ce, mse = F.cross_entropy, F.mse_loss
#: These add up, so no output needs to be kept.
ADDITIVE = {
    "plain": (ce, y),
    "ignored labels": (ce, PADDED),
    "ignored class": (nn.CrossEntropyLoss(ignore_index=1), y),
    "class weights": (nn.CrossEntropyLoss(WEIGHTS), y),
    "all at once": (lambda o, t: ce(o, t, WEIGHTS, label_smoothing=0.1), PADDED),
    "nll": (lambda o, t: F.nll_loss(o.log_softmax(1), t, WEIGHTS), PADDED),
    "sum": (functools.partial(ce, reduction="sum"), PADDED),
    "scaled sum": (lambda o, t: mse(o, t, reduction="sum") / 100, REAL),
    "sum by len": (lambda o, t: mse(o, t, reduction="sum") / 100 / len(t), REAL),
    "sum by inverse len": (lambda o, t: (1 / len(t)) * ((o - t) ** 2).sum(), REAL),
    "mean by len": (lambda o, t: mse(o, t) * len(t), REAL),
    "batchmean": (lambda o, t: F.kl_div(o.log_softmax(1), t, reduction="batchmean"), SOFT),
    "soft labels": (nn.CrossEntropyLoss(WEIGHTS), SOFT),
    "pos_weight": (nn.BCEWithLogitsLoss(pos_weight=WEIGHTS), SOFT),
    "mask by hand": (masked_mean, PADDED),
    "picked by hand": (lambda o, t: -o.log_softmax(1)[tg.arange(len(t)), t].mean(), y),
    "with a penalty": (lambda o, t: ce(o, t) + penalty(), PADDED),
    "unlike means": (lambda o, t: (ce(o, t) + ce(o, t, WEIGHTS) - (o**2).mean()) / 2, PADDED),
    "learned scale": (lambda o, t: PARAMETERS[1][0].exp() * ce(o, t), PADDED),
}
OTHERS = {
    "rmse": (lambda o, t: mse(o, t).sqrt(), REAL),
    "max": (lambda o, t: (o - t).abs().max(), REAL),
    "sum with a penalty": (lambda o, t: mse(o, t, reduction="sum") + penalty(), REAL),
    "mean and sum": (lambda o, t: mse(o, t) + o.abs().sum(), REAL),
    "centred": (lambda o, t: ((o - o.mean(0)) * t).mean(), REAL),
    "softmax over rows": (lambda o, t: -(o.log_softmax(0) * t).mean(), SOFT),
    "reversed rows": (lambda o, t: mse(o.flip(0), t), REAL),
    "flooded": (lambda o, t: (mse(o, t) - 2).abs() + 2, REAL),
    "dice": (lambda o, t: 1 - (o.sigmoid() * t).sum() / (o.sigmoid() + t).sum(), SOFT),
    "selected rows": (lambda o, t: ce(o[t != -100], t[t != -100]), PADDED),
    "read into Python": (lambda o, t: mse(o, t) / t.abs().max().item(), REAL),
    "contrastive": (contrastive, REAL),
}
LOSSES = ADDITIVE | OTHERS


def batched(form, targets, size):
    if form == "list":
        return [(X[i : i + size], targets[i : i + size]) for i in range(0, len(X), size)]
    dataset = tg.TensorDataset(X, targets)
    return tg.DataLoader(
        dataset if form == "arrays" else tg.utils.data.Subset(dataset, range(23)), size
    )


def check_loss(name, size, form, compile):
    (loss, targets), model = LOSSES[name], network().double()
    data, before = batched(form, targets, size), bits(model)
    history = still(model, data, loss=loss, validation=data, compile=compile)
    expected = [pytest.approx(loss(model(X), tg.tensor(targets)).item(), rel=1e-9)]
    assert history == {"loss": expected, "val_loss": expected}
    assert bits(model) == before  # a batch with nothing to count gave no NaN gradient


@pytest.mark.parametrize("name", LOSSES)
@settings(max_examples=6)
@given(st.integers(1, 24), st.sampled_from(["arrays", "list", "iterable"]))
def test_the_loss_is_the_same_for_any_batch_size(name, size, form):
    check_loss(name, size, form, compile=False)


@pytest.mark.usefixtures("pure_steps")
@pytest.mark.parametrize("name", ["plain", "all at once", "sum", "unlike means", "rmse"])
@settings(max_examples=2)
@given(st.integers(1, 12))
def test_and_so_it_is_in_native_code(name, size):
    check_loss(name, size, "arrays", compile=True)


@pytest.mark.parametrize("name", LOSSES)
def test_only_what_does_not_add_up_needs_room_for_the_outputs(name, monkeypatch):
    monkeypatch.setattr(planning, "_LARGEST_ARRAY", 100)
    if name in ADDITIVE:
        check_loss(name, 4, "arrays", compile=False)
    else:
        with pytest.raises(ValueError, match=r"'loss' for the whole set.*memory.*BatchMean"):
            check_loss(name, 4, "arrays", compile=False)


METRICS = {
    "rmse": lambda o, t: ((o[:, 0] - t) ** 2).mean().sqrt(),
    "r2": lambda o, t: 1 - ((o[:, 0] - t) ** 2).sum() / ((t - t.double().mean()) ** 2).sum(),
    "f1": lambda o, t: sk.f1_score(t, o.argmax(1), average="macro"),
    "auc": lambda o, t: sk.roc_auc_score(t == 1, o[:, 1]),
    "recall": lambda o, t: ((o.argmax(1) == 1) & (t == 1)).sum() / (t == 1).sum(),
    "largest": lambda o, t: o.max(),
    "median": lambda o, t: float(np.median(o.numpy())),
    "errors": lambda o, t: (o.argmax(1) != t).sum(),
    "rows": lambda o, t: len(t),
    "mean": lambda o, t: o.mean(),
    "item": lambda o, t: o.std().item(),
}


def check_metrics(size, form, compile):
    model, data = network().double(), batched(form, y, size)
    pair = {"pair": lambda o, t: ((o[:, 0] * (t == 2)).sum(), (t == 2).sum()), "hits": "accuracy"}
    with warnings.catch_warnings(action="error"):
        history = still(model, data, validation=data, metrics=METRICS | pair, compile=compile)
    output = model(X).detach()
    expected = {name: float(metric(output, tg.tensor(y))) for name, metric in METRICS.items()}
    expected["pair"] = output.numpy()[y == 2, 0].mean()
    expected["hits"] = sk.accuracy_score(y, output.argmax(1))
    for name, value in expected.items():
        assert history[name] + history[f"val_{name}"] == pytest.approx([value] * 2), name


@settings(max_examples=15)
@given(st.integers(1, 24), st.sampled_from(["arrays", "list", "iterable"]))
def test_metrics_are_the_same_for_any_batch_size(size, form):
    check_metrics(size, form, compile=False)


def test_metrics_written_in_numpy_leave_the_step_compiled():
    check_metrics(5, "arrays", compile=True)


def test_validation_arrays_with_whole_batches_of_ignored_labels():
    model, (X_val, y_val) = network(), blobs(3000)
    y_val[1000:] = -100
    history = fit(model, X, y, validation=(X_val, y_val), metrics="accuracy")
    output = model(X_val[:1000]).detach()
    assert history["val_loss"] == [pytest.approx(ce(output, y_val[:1000]).item())]
    assert history["val_accuracy"] == [sk.accuracy_score(y_val[:1000], output.argmax(1))]


@pytest.mark.parametrize("size", [1, 2, 4])
def test_sequences_that_each_batch_pads_to_its_own_length(size):
    lengths, model = [2, 9, 3, 1, 6], network().double()
    edges = np.cumsum([0, *lengths])

    def padded(rows):
        inputs = np.zeros((len(rows), max(lengths[row] for row in rows), 4))
        labels = np.full(inputs.shape[:2], -100)
        for i, row in enumerate(rows):
            part = slice(edges[row], edges[row + 1])
            inputs[i, : lengths[row]], labels[i, : lengths[row]] = X[part], y[part]
        return inputs, labels

    data = tg.DataLoader(range(5), size, collate_fn=padded)
    given = {"loss": lambda o, t: ce(o.transpose(1, 2), t), "validation": data}
    history = still(model, data, metrics="accuracy", **given)
    output = model(X[:21]).detach()
    assert history["loss"] + history["val_loss"] == pytest.approx([ce(output, y[:21]).item()] * 2)
    assert history["accuracy"] == [sk.accuracy_score(y[:21], output.argmax(1))]
    with pytest.raises(ValueError, match=r"'top'.*differ in shape"):
        still(model, data, metrics={"top": lambda o, t: o.max()}, **given)


def test_a_mean_over_sequences_of_unequal_length_counts_each_element():
    model = network().double()
    data = [(X[None, :3], REAL[None, :3]), (X[None, 3:], REAL[None, 3:])]
    history = still(model, data, loss=mse, metrics="mae")
    assert history["loss"] == [pytest.approx(mse(model(X), REAL).item())]
    assert history["mae"] == [pytest.approx(F.l1_loss(model(X), REAL).item())]


class Aside(nn.Module):
    """Keeps its hidden values for the loss, and returns what ``pack`` makes of its output."""

    def __init__(self, pack=lambda self, output: output):
        self.net, self.pack = network().double(), pack

    def forward(self, x):
        self.hidden = self.net[0](x)
        return self.pack(self, self.net[1:](self.hidden))


def test_a_loss_may_use_what_the_model_keeps_aside():
    model = Aside()

    def loss(output, target):
        return ce(output, target) + (model.hidden**2).mean()

    history = still(model, X, PADDED, loss=loss, batch_size=4, validation=(X, PADDED))
    assert history["loss"] + history["val_loss"] == pytest.approx(
        [loss(model(X), PADDED).item()] * 2
    )

    def spread(output, target):
        return ce(output, target) + model.hidden.std()

    with pytest.raises(ValueError, match="keeps aside"):
        still(model, X, y, loss=spread, batch_size=4)
    assert still(model, X, y, loss=spread)["loss"] == [pytest.approx(spread(model(X), y).item())]
    parts = [spread(model(X[rows]), y[rows]).item() for rows in (slice(20), slice(20, 23))]
    history = still(model, X, y, loss=BatchMean(spread), batch_size=20, shuffle=False)
    assert history["loss"] == [pytest.approx(np.average(parts, weights=[20, 3]))]


@pytest.mark.parametrize("compile", [False, True])
def test_outputs_of_several_parts_are_joined_along_their_batch_axes(compile):
    model = Aside(lambda self, output: {"by column": output.T, "rest": (output, self.net[0].bias)})
    model.forward = lambda x: model.pack(model, model.net(x))

    def loss(output, target):
        first, (second, bias) = output.values()
        return (mse(first.T, target) + second.std() + bias.sum()).sqrt()

    history = still(model, X, REAL, loss=loss, batch_size=6, compile=compile)
    assert history["loss"] == [pytest.approx(loss(model(X), REAL).item())]


def test_a_compiled_loss_and_one_that_writes_to_the_output():
    def shifted(output, target):
        output -= 1
        return ce(output, target)

    model, compiled = network().double(), tg.compile(ce)
    data = batched("arrays", np.where(y == 0, -100, y), 6)
    expected = still(model, data, validation=data, metrics="accuracy")
    for loss in shifted, lambda o, t: compiled(o, t) * 1:
        history = still(model, data, loss=loss, validation=data, metrics="accuracy")
        assert history == {name: pytest.approx(values) for name, values in expected.items()}


def test_a_loss_that_takes_one_batch_size_only_gives_the_mean_of_its_batches():
    model = network().double()
    history = still(model, X[:20], y[:20], loss=lambda o, t: ce(o.view(4, 3), t), batch_size=4)
    assert history["loss"] == [pytest.approx(ce(model(X[:20]), y[:20]).item())]


def test_a_loss_over_all_pairs_of_a_large_set_is_refused_before_the_first_step():
    model, (inputs, _) = network(), blobs(20_000)
    before = bits(model)
    with pytest.raises(ValueError, match="too much memory"):
        fit(model, inputs, inputs[:, :3], loss=contrastive)
    assert bits(model) == before


@pytest.mark.parametrize("size", [None, 5])
@pytest.mark.parametrize("form", ["arrays", "iterable"])
@pytest.mark.parametrize("validation", [None, (X[:4], y[:4])])
def test_stopping_on_the_training_loss_restores_the_weights_that_had_it(size, form, validation):
    def run(**settings):
        model, weights = network(dropout=0.2), []
        data = batched(form, y, size or 23)
        data.shuffle = True
        settings |= {"optimizer": optim.Adam(model.parameters(), lr=1.0), "validation": validation}
        history = fit(
            model, data, epochs=9, callbacks=lambda *_: weights.append(bits(model)), **settings
        )
        return model, history, weights

    model, history, weights = run(early_stopping=EarlyStopping(2, "loss"))
    assert ce(model.eval()(X), y).item() == pytest.approx(min(history["loss"]), rel=1e-5, abs=1e-7)
    assert weights == run()[2][: history.epochs]  # measuring does not disturb the training
