from collections import namedtuple

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tinygrad_mlp as tg
from tinygrad_mlp.utils.data import Dataset, random_split
from tinygrad_mlp.utils.data.sampler import Shuffler


@given(st.integers(0, 40), st.integers(1, 12), st.booleans(), st.booleans(), st.booleans())
def test_a_pass_gives_each_row_once(rows, batch_size, shuffle, drop_last, as_list):
    dataset = tg.TensorDataset(np.arange(rows), -np.arange(rows))
    dataset = list(dataset) if as_list else dataset
    loader = tg.DataLoader(dataset, batch_size, shuffle, drop_last=drop_last)
    batches = list(loader)
    seen = [row for x, _ in batches for row in x.tolist()]
    assert len(batches) == len(loader)
    assert all(len(x) == batch_size for x, _ in batches[:-1])
    assert all((x == -y).all() for x, y in batches)
    assert len(set(seen)) == len(seen) == (rows - rows % batch_size if drop_last else rows)
    assert shuffle or seen == sorted(seen)


def test_the_order_follows_the_seed_and_changes_with_each_pass():
    def two_passes(**settings):
        loader = tg.DataLoader(range(30), 30, shuffle=True, **settings)
        return [batch.tolist() for _ in range(2) for batch in loader]

    tg.manual_seed(5)
    first = two_passes()
    assert first[0] != first[1]
    assert two_passes() != first
    assert two_passes(generator=tg.Generator().manual_seed(5)) == first


def test_each_row_is_as_likely_in_each_place():
    shuffler = Shuffler(0)
    orders = np.array([shuffler.order(4, epoch) for epoch in range(4000)])
    shares = (orders[:, :, None] == np.arange(4)).mean(0)
    assert np.abs(shares - 0.25).max() < 0.03
    assert np.array_equal(Shuffler(0).order(4, 77), orders[77])


def test_samples_are_stacked_through_dicts_or_by_a_given_function():
    samples = [{"x": np.full(2, i), "pair": (0.5 * i, f"row {i}")} for i in range(2)]
    (batch,) = tg.DataLoader(samples, 2)
    assert batch["x"].tolist() == [[0, 0], [1, 1]]
    assert (batch["pair"][0].tolist(), batch["pair"][1]) == ([0, 0.5], ["row 0", "row 1"])
    assert list(tg.DataLoader([1, 2, 3], 2, collate_fn=sum)) == [3, 3]


def test_a_dataset_shares_its_arrays():
    X = np.zeros((2, 2))
    dataset = tg.TensorDataset(X, [0.5, 1.5], pd.Series([1, 2]), tg.tensor([True, False]))
    X[1] = 7
    assert dataset.tensors[0].tolist() == [[0, 0], [7, 7]]
    assert [t.dtype for t in dataset[1]] == [np.float64, np.float32, np.int64, np.bool_]


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="has 2 rows, but Array 1 has 1"):
        tg.TensorDataset([1, 2], [1])
    with pytest.raises(TypeError, match="at least one"):
        tg.TensorDataset()
    with pytest.raises(TypeError, match="__len__"):
        tg.DataLoader(iter([1]))
    with pytest.raises(ValueError, match="batch_size must be at least 1"):
        tg.DataLoader([1], 0)


class Squares(Dataset[tuple[float, float]]):
    def __len__(self):
        return 11

    def __getitem__(self, i):
        return [float(i)], float(i * i)


@pytest.mark.parametrize(
    ("lengths", "sizes"), [([8, 3], [8, 3]), ([0.5, 0.3, 0.2], [6, 3, 2]), ([1.0], [11])]
)
def test_random_split_deals_out_each_sample_once(lengths, sizes):
    parts = random_split(Squares(), lengths, tg.Generator().manual_seed(1))
    again = random_split(Squares(), lengths, tg.Generator().manual_seed(1))
    assert [len(part) for part in parts] == sizes
    assert [part.indices for part in parts] == [part.indices for part in again]
    seen = [y.item() for part in parts for _, y in tg.utils.data.DataLoader(part, num_workers=0)]
    assert seen != sorted(seen) == [i * i for i in range(11)]


@pytest.mark.parametrize("lengths", [[8, 2], [12, -1], [0.5, 0.4], [5.5, 5.5], []])
def test_random_split_refuses_lengths_that_do_not_add_up(lengths):
    with pytest.raises(ValueError, match="add up to 11"):
        random_split(Squares(), lengths)


def test_collation_keeps_named_tuples_and_refuses_tuples_of_different_lengths():
    Sample = namedtuple("Sample", "x y")
    (batch,) = tg.DataLoader([Sample(np.r_[1, 2], 0), Sample(np.r_[3, 4], 1)], batch_size=2)
    assert batch.x.tolist() == [[1, 2], [3, 4]] and batch.y.tolist() == [0, 1]
    with pytest.raises(ValueError, match="different lengths"):
        list(tg.DataLoader([(1.0, 0), (2.0, 1, 5)], batch_size=2))


def test_a_write_to_an_item_reaches_the_data():
    X, y = tg.zeros(3, 2), np.zeros(3, np.int64)
    row, label = tg.TensorDataset(X, y)[1]
    row += 1
    label.fill_(7)
    assert (X.sum(1).tolist(), y.tolist()) == ([0, 2, 0], [0, 7, 0])
