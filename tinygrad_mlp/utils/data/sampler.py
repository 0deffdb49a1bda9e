"""Samplers: the orders in which a loader takes the samples of a dataset."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, Generic, TypeVar

import numpy as np

from tinygrad_mlp.core.dtypes import float64
from tinygrad_mlp.core.tensor import as_tensor
from tinygrad_mlp.functions.generator import Generator, default_generator
from tinygrad_mlp.functions.sampling import randint
from tinygrad_mlp.utils.data.arrays import check_count

Index = TypeVar("Index")


class Shuffler:
    """An order of the rows for each epoch, which depends only on the seed and the epoch."""

    def __init__(self, seed: int) -> None:
        self._bits = np.random.PCG64(seed)
        self._start = self._bits.state
        self._random = np.random.Generator(self._bits)

    def order(self, rows: int, epoch: int = 0) -> np.ndarray:
        """A permutation of ``range(rows)``."""
        self._bits.state = self._start
        # A stride near the golden ratio of the period keeps the epochs' streams unrelated.
        self._bits.advance(epoch * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128)
        return self._random.permutation(rows).astype(np.int64, copy=False)


def draw_seed(generator: Generator | None) -> int:
    """A seed for a ``Shuffler``, from the generator or else from the default one."""
    return int((generator or default_generator).uniform((), float64).item() * 2**53)


def shuffled(rows: int, generator: Generator | None) -> np.ndarray:
    """A new permutation of ``range(rows)``."""
    return Shuffler(draw_seed(generator)).order(rows)


class Sampler(Generic[Index]):
    """A base for your own samplers, which define ``__iter__`` to give indices."""

    def __init__(self, data_source: Any = None) -> None:
        pass

    def __iter__(self) -> Iterator[Index]:
        raise NotImplementedError(f"{type(self).__name__} needs an __iter__() method.")


class SequentialSampler(Sampler[int]):
    """Each index of ``data_source``, in order."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    """``num_samples`` indices of ``data_source`` at random: by default, each one once."""

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        self.data_source, self.replacement, self.generator = data_source, replacement, generator
        self._num_samples = None if num_samples is None else check_count("num_samples", num_samples)

    @property
    def num_samples(self) -> int:
        """How many indices a pass gives."""
        return self._num_samples or len(self.data_source)

    def __iter__(self) -> Iterator[int]:
        size, count = len(self.data_source), self.num_samples
        if count and not size:
            raise ValueError(f"Cannot draw {count} samples from an empty dataset.")
        for done in range(0, count, size or 1):  # a round at a time, as the count may be huge
            if self.replacement:
                yield from randint(size, (size,), generator=self.generator).tolist()[: count - done]
            else:
                yield from shuffled(size, self.generator).tolist()[: count - done]

    def __len__(self) -> int:
        return self.num_samples


class SubsetRandomSampler(Sampler[int]):
    """The given ``indices``, in a new order on each pass."""

    def __init__(self, indices: Sequence[int], generator: Generator | None = None) -> None:
        self.indices, self.generator = indices, generator

    def __iter__(self) -> Iterator[int]:
        return (self.indices[i] for i in shuffled(len(self), self.generator).tolist())

    def __len__(self) -> int:
        return len(self.indices)


class WeightedRandomSampler(Sampler[int]):
    """``num_samples`` indices, each drawn in proportion to its weight."""

    def __init__(
        self,
        weights: Any,
        num_samples: int,
        replacement: bool = True,
        generator: Generator | None = None,
    ) -> None:
        self.weights = as_tensor(weights, float64)
        if self.weights.ndim != 1:
            raise ValueError(f"weights needs a number for each sample, not {self.weights.shape}.")
        self.num_samples = check_count("num_samples", num_samples)
        self.replacement, self.generator = replacement, generator

    def __iter__(self) -> Iterator[int]:
        draws = self.weights.multinomial(len(self), self.replacement, generator=self.generator)
        return iter(draws.tolist())

    def __len__(self) -> int:
        return self.num_samples


class BatchSampler(Sampler[list[Any]]):
    """What another sampler gives, in lists of ``batch_size``."""

    def __init__(self, sampler: Iterable[Any], batch_size: int, drop_last: bool) -> None:
        self.sampler, self.drop_last = sampler, drop_last
        self.batch_size = check_count("batch_size", batch_size)

    def __iter__(self) -> Iterator[list[Any]]:
        items = iter(self.sampler)
        while batch := list(itertools.islice(items, self.batch_size)):
            if len(batch) == self.batch_size or not self.drop_last:
                yield batch

    def __len__(self) -> int:
        full, left = divmod(len(self.sampler), self.batch_size)  # type: ignore[arg-type]
        return full + bool(left and not self.drop_last)
