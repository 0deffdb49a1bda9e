"""Datasets: samples that are found by their index, or that come in a stream."""

from __future__ import annotations

import bisect
import itertools
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from tinygrad_mlp.core.dtypes import to_array
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.functions.construction import tensor
from tinygrad_mlp.functions.generator import Generator
from tinygrad_mlp.utils.data.arrays import as_arrays, column_names
from tinygrad_mlp.utils.data.sampler import shuffled

Sample = TypeVar("Sample")


class Dataset(Generic[Sample]):
    """A base for your own datasets, which define ``__len__`` and ``__getitem__``."""

    def __add__(self, other: Any) -> Dataset[Any]:
        return ConcatDataset([self, other])


class IterableDataset(Dataset[Sample]):
    """A base for your own streams of samples, which define ``__iter__``."""

    def __iter__(self) -> Iterator[Sample]:
        raise NotImplementedError(f"{type(self).__name__} needs an __iter__() method.")

    def __add__(self, other: Any) -> Dataset[Any]:
        return ChainDataset([self, other])


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """Tensors, arrays, memory maps, lists, DataFrames or sparse matrices, indexed together.

    ``dataset[i]`` is a tuple with row ``i`` of each. Neither arrays nor rows are copied.
    """

    #: For each part that was a DataFrame, the names of its columns; None for the others.
    columns: Sequence[list[Any] | None] = ()
    #: The parts that require grad, by position. Their rows stay on the graph.
    _tracked: Mapping[int, Tensor] = {}

    def __init__(self, *tensors: Any) -> None:
        self.tensors = tensors

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """The data, as tensors on the same memory."""
        return tuple(as_tensor(self._tracked.get(i, x)) for i, x in enumerate(self.arrays))

    @tensors.setter
    def tensors(self, tensors: Sequence[Any]) -> None:
        if not tensors:
            raise TypeError("TensorDataset needs at least one array: TensorDataset(X, y).")
        arrays = as_arrays(tensors, [f"Array {i}" for i in range(len(tensors))])
        self.arrays = tuple(
            to_array(data) if isinstance(data, list | tuple) else array
            for data, array in zip(tensors, arrays, strict=True)
        )
        self.columns = list(map(column_names, tensors))
        self._tracked = {
            i: x for i, x in enumerate(tensors) if isinstance(x, Tensor) and x.requires_grad
        }

    def __len__(self) -> int:
        return len(self.arrays[0])

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(
            self._tracked[i][index] if i in self._tracked else _rows(array, index)
            for i, array in enumerate(self.arrays)
        )


def _rows(array: Any, index: Any) -> Tensor:
    """On the array's own memory, if that can be written to."""
    is_view = isinstance(index, int | np.integer | slice)
    if is_view and type(array) is np.ndarray and array.flags.writeable:
        return as_tensor(array[index, ...])
    return tensor(np.asarray(array[index]))


class ConcatDataset(Dataset[Any]):
    """The samples of several datasets, one dataset after another."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if not self.datasets or any(isinstance(x, IterableDataset) for x in self.datasets):
            raise ValueError("ConcatDataset needs datasets with indices, or use ChainDataset.")
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        which = bisect.bisect_right(self.cumulative_sizes, index)
        return self.datasets[which][index - (self.cumulative_sizes[which - 1] if which else 0)]


class ChainDataset(IterableDataset[Any]):
    """The samples of several streams, one stream after another."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self.datasets)

    def __len__(self) -> int:
        return sum(map(len, self.datasets))


class Subset(Dataset[Any]):
    """The samples of ``dataset`` that ``indices`` names, in that order."""

    def __init__(self, dataset: Any, indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        several = isinstance(index, list)
        return self.dataset[[self.indices[i] for i in index] if several else self.indices[index]]


def random_split(
    dataset: Any, lengths: Sequence[float], generator: Generator | None = None
) -> list[Subset]:
    """Split a dataset at random. ``lengths`` are counts, or fractions that add up to 1."""
    size, counts = len(dataset), [int(length) for length in lengths]
    whole = all(isinstance(length, numbers.Integral) for length in lengths)
    if min(lengths, default=0) < 0 or not math.isclose(sum(lengths), size if whole else 1):
        raise ValueError(
            f"The lengths {list(lengths)} must be counts that add up to {size}, or fractions "
            "that add up to 1."
        )
    if not whole:
        counts = [math.floor(size * fraction) for fraction in lengths]
        for i in range(size - sum(counts)):  # what rounding left over
            counts[i % len(counts)] += 1
    order = shuffled(size, generator).tolist()
    edges = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return [Subset(dataset, order[start:stop]) for start, stop in edges]
