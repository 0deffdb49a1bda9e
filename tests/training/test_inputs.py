"""Data in any form trains as clean data does, and bad data is refused before the first step."""

import functools
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tests.training.jobs import bits, blobs, fit, network
from tinygrad_mlp import nn
from tinygrad_mlp.utils.data import Subset
from tinygrad_mlp.utils.data import arrays as inputs

X, y = blobs()


def mapped(array, folder):
    np.save(folder / "X.npy", array)
    return np.load(folder / "X.npy", mmap_mode="r")


FORMS = {
    "float64 and uint8": lambda _: (X.astype(float), y.astype(np.uint8)),
    "float16": lambda _: (X.astype(np.float16), y),
    "lists": lambda _: (X.tolist(), y.tolist()),
    "lists of rows": lambda _: (list(X), tuple(y)),
    "tensors": lambda _: (tg.tensor(X, requires_grad=True), tg.tensor(y)),
    "frames": lambda _: (pd.DataFrame(X, index=-np.arange(50)), pd.Series(y, dtype="category")),
    "nullable frames": lambda _: (pd.DataFrame(X, dtype="Float64"), pd.Series(y, dtype="Int64")),
    "sparse": lambda _: (scipy.sparse.coo_array(X), y),
    "strided": lambda _: (np.asfortranarray(X), np.repeat(y, 2)[::2]),
    "big-endian": lambda _: (X.astype(">f4"), y.astype(">i2")),
    "memory map": lambda folder: (mapped(X, folder), y),
    "columns of a memory map": lambda folder: (mapped(np.c_[X, y], folder)[:, :-1], y),
    "dataset": lambda _: (tg.TensorDataset(X, y),),
    "loader": lambda _: (tg.DataLoader(tg.TensorDataset(X, y), 32, shuffle=True),),
    "pair": lambda _: ([X, y],),
}


def outcome(*data, **settings):
    model = network()
    return fit(model, *data, epochs=2, **settings), bits(model)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_bits(form, tmp_path):
    assert outcome(*FORMS[form](tmp_path)) == outcome(X, y)


@pytest.mark.parametrize("form", ["frames", "columns of a memory map", "big-endian"])
def test_and_so_it_does_in_native_code(form, tmp_path):
    assert outcome(*FORMS[form](tmp_path), compile=True) == outcome(X, y, compile=True)


def test_lists_keep_their_precision_for_a_float64_model():
    models = network().double(), network().double()
    precise = X.astype(float) / 3
    fit(models[0], precise, y, shuffle=False)
    fit(models[1], precise.tolist(), y, shuffle=False)
    assert bits(models[0]) == bits(models[1])


@pytest.mark.parametrize(("first_column", "compile"), [(1, False), (1, True), (0, True)])
def test_a_memory_map_is_never_read_in_whole(tmp_path, first_column, compile):
    np.lib.format.open_memmap(tmp_path / "big.npy", "w+", np.float64, (4000, 4000 + first_column))
    big = np.load(tmp_path / "big.npy", mmap_mode="r")
    model, labels = nn.Linear(4000, 2), np.zeros(4000, int)
    fit(model, np.zeros((2, 4000)), labels[:2], compile=compile)  # so that imports do not count
    tracemalloc.start()
    fit(model, big[:, first_column:], labels, compile=compile)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < big.nbytes / 5


FRAME = pd.DataFrame(X, columns=list("abcd"))
TARGETS = pd.DataFrame(X[:, :3] * 2, columns=list("uvw"))
HOLDERS = {
    "pair": lambda *frames: frames,
    "dataset": tg.TensorDataset,
    "loader": lambda *frames: tg.DataLoader(tg.TensorDataset(*frames), 50),
    "subset": lambda *frames: tg.DataLoader(Subset(tg.TensorDataset(*frames), range(50)), 50),
    "list": lambda *frames: [frames],
    "iterator": lambda *frames: iter([frames]),
}


@pytest.mark.parametrize("training", HOLDERS)
@pytest.mark.parametrize("validation", HOLDERS)
def test_columns_pair_up_by_name(training, validation):
    def score(frame, targets):
        held_out = HOLDERS[validation](frame, targets)
        data = HOLDERS[training](FRAME, TARGETS)
        return fit(network(), data, loss=F.mse_loss, validation=held_out)["val_loss"]

    assert score(FRAME[list("cadb")], TARGETS[list("wuv")]) == score(FRAME, TARGETS)
    with pytest.raises(ValueError, match=r"X of .*validation.* lacks \['b'\] and .* \['e'\]"):
        score(FRAME.rename(columns={"b": "e"}), TARGETS)
    with pytest.raises(ValueError, match=r"y of .*validation.* also has \['x'\]"):
        score(FRAME, TARGETS.assign(x=1))


def test_training_batches_pair_up_by_name_too_unless_a_name_repeats():
    assert outcome([(FRAME, y), (FRAME[list("dcba")], y)]) == outcome([(X, y), (X, y)])
    twice = FRAME.set_axis(list("aabc"), axis=1)
    assert outcome(twice, y, validation=(twice, y)) == outcome(X, y, validation=(X, y))
    refused("comes twice", twice, y, validation=(twice.iloc[:, ::-1], y))


@pytest.mark.parametrize("compile", [False, True])
def test_a_sparse_matrix_made_dense_by_the_batch_gives_the_same_bits(monkeypatch, compile):
    monkeypatch.setattr(inputs, "DENSE_ELEMENTS", 0)
    sparse = scipy.sparse.csc_matrix(X)
    assert outcome(sparse, y, compile=compile) == outcome(X, y, compile=compile)
    assert tg.TensorDataset(sparse)[-1][0].tolist() == X[-1].tolist()
    refused("NaN at row 7, column 2", scipy.sparse.csr_array(changed(X, (7, 2), np.nan)), y)


def refused(message, *data, model=None, **settings):
    model = model or network(norm="batch")
    before = bits(model)
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        fit(model, *data, **settings)
    assert bits(model) == before
    assert model.training


def changed(array, index, value, dtype=None):
    array = array.astype(dtype or array.dtype)
    array[index] = value
    return array


@settings(max_examples=25)
@given(st.integers(0, 49), st.integers(0, 3), st.sampled_from([np.nan, np.inf, -np.inf]))
def test_a_value_that_is_not_finite_is_located(row, column, value):
    bad = changed(X, (row, column), value)
    refused(f"X has .* at row {row}, column {column}", bad, y)
    refused(f"row {row}, column '{'abcd'[column]}'", pd.DataFrame(bad, columns=list("abcd")), y)
    refused(f"X of the validation data .* row {row},", X, y, validation=(bad, y))


@settings(max_examples=25)
@given(st.integers(1, 49), st.sampled_from([-1, 3, 1000, -101]))
def test_a_label_out_of_range_is_located_even_beside_the_ignored_one(row, label):
    bad = changed(changed(y, 0, -100), row, label)
    refused(f"row {row}: .*{label}", X, bad)
    refused(f"row {row} of the validation data: .*{label}", X, y, validation=(X, bad))


def test_validation_data_of_the_wrong_width_is_refused_at_once():
    refused(r"\b3\b", X, y, validation=(X[:, :3], y))


def test_a_model_that_needs_all_the_rows_is_not_refused():
    class Neighbours(nn.Module):
        def __init__(self):
            self.net = network()

        def forward(self, x):
            return self.net(x + x[np.arange(-3, 47)])

    losses = fit(Neighbours(), X, y, batch_size=None, epochs=2)["loss"]
    assert losses[1] < losses[0]


def test_rows_are_counted_across_chunks():
    long, labels = np.zeros((300_000, 4), np.float32), np.zeros(300_000, int)
    refused("row 299999, column 2", changed(long, (-1, 2), np.nan), labels)
    refused("row 299998: ", long, changed(labels, -2, 7))


def test_other_labels_and_indices_are_located():
    refused("row 7: .*whole numbers", X, changed(y, 7, 0.5, float))
    for loss in nn.BCEWithLogitsLoss(), functools.partial(F.binary_cross_entropy_with_logits):
        refused("row 2: the label 2", X, y, model=nn.Linear(4, 1), loss=loss)
    model = nn.Sequential(nn.Embedding(5, 3), nn.Flatten())
    refused("row 9: .*5", changed(np.zeros((50, 2), int), (9, 1), 5), y, model=model)


@pytest.mark.parametrize(
    ("message", "data"),
    [
        ("X has 50 rows, but y has 49", (X, y[1:])),
        ("X is empty", ([], [])),
        ("X is empty", (X[:, :0], y)),
        (r"text \('red'\) at row 0, column 'colour'", (pd.DataFrame(X).assign(colour="red"), y)),
        ("y has text .* row 0", (X, y.astype(str))),
        ("text .* row 1, column 0", ([[1.0], ["2"]], [0, 1])),
        ("column 'day'", (pd.DataFrame(X).assign(day=pd.Timestamp(2020, 1, 1)), y)),
        ("missing value at row 3, column 1", (changed(X, (3, 1), None, object), y)),
        ("row 3", (X, pd.Series(changed(y, 3, pd.NA, object), dtype="Int64"))),
        ("row 0, column 0", (np.ma.masked_equal(X, X[0, 0]), y)),
        (r"row 1, position \(0, 1\)", (changed(X, (1, 1), np.nan).reshape(50, 2, 2), y)),
        (r"row 0 has \(2,\), but row 2 has \(1,\)", ([[1, 2], [3, 4], [5]], [0, 1, 2])),
        ("row 0, column 0", (X + 1j, y)),
        ("not dict", ({"a": 1}, y)),
        ("single number", (X, 1)),
        (r"\b5\b", (np.c_[X, y], y)),
        ("lone ndarray", (X,)),
        ("needs both X and y", (tg.TensorDataset(X),)),
        ("no batch", (tg.DataLoader(tg.TensorDataset(X, y), 51, drop_last=True),)),
        ("empty", ([],)),
        ("not a pair", ([{"x": X, "y": y}],)),
        ("training batch 0 has NaN at row 4", ([(changed(X, 4, np.nan), y)],)),
        ("training batch 1 has NaN at row 4", ([(X, y), (changed(X, 4, np.nan), y)],)),
        ("row 4 of training batch 1", ([(X, y), (X, changed(y, 4, 9))],)),
    ],
)
def test_bad_data_is_refused(message, data):
    refused(message, *data)


def test_a_model_refuses_its_training_columns_in_another_order():
    model, swapped = network(), FRAME[list("bacd")]
    fit(model, FRAME, y)
    for twin in model, pickle.loads(pickle.dumps(model)), tg.compile(model, warn=False):
        for same in FRAME, X, FRAME.set_axis(list("wxyz"), axis=1):
            np.testing.assert_allclose(twin(same).detach(), model(X).detach(), atol=1e-5)
        with pytest.raises(ValueError, match="another order"):
            twin(swapped)
    tg.compile(model, strict="pure")(tg.tensor(X))
    fit(model, swapped, y)  # the latest fit decides
    with pytest.raises(ValueError, match="another order"):
        model(FRAME)
    fit(model, X, y)
    assert model(FRAME).shape == model(swapped).shape and not model._forward_pre_hooks
