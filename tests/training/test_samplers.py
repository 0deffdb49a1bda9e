"""Samplers, streams, and the rest of PyTorch's ``DataLoader``."""

import collections
import itertools

import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.training.jobs import bits, blobs, fit, network
from tinygrad_mlp.utils import data
from tinygrad_mlp.utils.data import DataLoader

NUMBERS = data.TensorDataset(np.arange(7))


class Count(data.IterableDataset):
    def __init__(self, stop):
        self.stop = stop

    def __iter__(self):
        return zip(range(self.stop))


def batches(*args, **kwargs):
    return [x.tolist() for (x,) in DataLoader(*args, **kwargs)]


@pytest.mark.parametrize("dataset", [NUMBERS, [(i,) for i in range(7)]])
def test_a_sampler_chooses_the_rows(dataset):
    assert batches(dataset, 2, sampler=[6, 0, 0]) == [[6, 0], [0]]
    assert batches(dataset, batch_sampler=[[1], [5, 2]]) == [[1], [5, 2]]
    assert batches(data.Subset(data.Subset(dataset, [6, 4, 2]), [2, 0]), 2) == [[2, 6]]
    loader = DataLoader(dataset, 3, True, drop_last=True, num_workers=4, pin_memory=True)
    assert (len(loader), len(loader.sampler), len(list(loader))) == (2, 7, 2)


def test_without_a_batch_size_samples_come_as_they_are():
    assert batches(NUMBERS, None, sampler=data.BatchSampler(range(3), 2, False)) == [[0, 1], [2]]
    ((array, text),) = DataLoader([(np.ones(2), "a")], None)
    assert (array.tolist(), text) == ([1, 1], "a") and tg.is_tensor(array)


def test_random_samplers():
    assert sorted(data.RandomSampler(NUMBERS, num_samples=14)) == sorted(2 * list(range(7)))
    drawn = list(data.RandomSampler(NUMBERS, replacement=True, num_samples=701))
    assert len(drawn) == 701 and set(drawn) == set(range(7))
    assert len(set(collections.Counter(drawn).values())) > 2
    assert sorted(data.SubsetRandomSampler([9, 3, 5])) == [3, 5, 9]
    shares = np.bincount(list(data.WeightedRandomSampler([1, 0, 3], 4000))) / 4000
    assert shares == pytest.approx([0.25, 0, 0.75], abs=0.02)
    assert sorted(data.WeightedRandomSampler([1, 0, 3], 2, replacement=False)) == [0, 2]


def test_streams():
    assert batches(Count(3) + Count(2), 2) == [[0, 1], [2, 0], [1]]
    assert batches(Count(3), 2, drop_last=True, num_workers=2) == [[0, 1]]
    assert len(list(itertools.islice(DataLoader(Count(10**12), 4), 3))) == 3
    assert list(DataLoader(Count(2), None)) == [(0,), (1,)] and data.get_worker_info() is None


def test_joined_datasets():
    both = NUMBERS + data.Subset(NUMBERS, []) + data.Subset(NUMBERS, [3])
    assert batches(both, 8) == [[0, 1, 2, 3, 4, 5, 6, 3]] and both[-2][0] == 6
    with pytest.raises(IndexError):
        both[8]


def test_lists_are_collated_part_by_part():
    x, (name,) = data.default_collate([[np.ones(2), ["a"]], [np.zeros(2), ["b"]]])
    assert (x.tolist(), name) == ([[1, 1], [0, 0]], ["a", "b"])


def test_rows_of_a_tensor_that_requires_grad_stay_on_the_graph():
    points = tg.arange(3.0, requires_grad=True)
    for x, _ in DataLoader(data.TensorDataset(points, np.zeros(3)), 2, shuffle=True):
        (x * x).sum().backward()
    assert points.grad.tolist() == [0, 2, 4]


def test_fit_takes_a_loader_s_batches_in_a_tuple():
    made = list(DataLoader(data.TensorDataset(*blobs(20)), 10))
    assert fit(network(), tuple(made)) == fit(network(), made)


def test_fit_resumes_with_a_sampler_that_has_its_own_generator(tmp_path):
    def run(epochs, **settings):
        model, dataset = network(), data.TensorDataset(*blobs(20))
        sampler = data.WeightedRandomSampler(
            np.ones(20), 12, generator=tg.Generator().manual_seed(1)
        )
        fit(model, DataLoader(dataset, 4, sampler=sampler), epochs=epochs, **settings)
        return bits(model)

    run(1, checkpoint=tmp_path / "run")
    assert run(2, resume=tmp_path / "run") == run(2)


@pytest.mark.parametrize(
    ("dataset", "settings"),
    [
        (NUMBERS, {"shuffle": True, "sampler": [0]}),
        (NUMBERS, {"batch_size": 2, "batch_sampler": [[0]]}),
        (NUMBERS, {"batch_size": None, "drop_last": True}),
        (Count(3), {"shuffle": True}),
    ],
)
def test_options_that_contradict_each_other(dataset, settings):
    with pytest.raises(ValueError, match=r"shuffle|batch_size"):
        DataLoader(dataset, **settings)
