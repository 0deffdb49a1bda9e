"""The sources of batches for ``fit``: rows of arrays, or any iterable."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.functions.generator import Generator
from tinygrad_mlp.training.data.columns import ColumnOrder
from tinygrad_mlp.utils.data import DataLoader, Subset, TensorDataset
from tinygrad_mlp.utils.data.arrays import (
    DENSE_ELEMENTS,
    SparseRows,
    check_count,
    clean_arrays,
    column_names,
)
from tinygrad_mlp.utils.data.sampler import Shuffler, draw_seed

_LARGEST_COPY = 2**30  # bytes
_EVALUATION_ROWS = 1024  # with no graph to keep, larger batches fit, and they are faster


class BatchGroup(NamedTuple):
    """Consecutive batches of one size: batch ``i`` is ``array[rows[i]]`` of each array."""

    arrays: tuple[np.ndarray, ...]
    rows: np.ndarray

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shape of each array's part of a batch."""
        return [(self.rows.shape[1], *array.shape[1:]) for array in self.arrays]


class ArrayBatches:
    """Batches that are rows of arrays: the inputs, and last the targets."""

    def __init__(
        self,
        data: tuple[Any, ...] | TensorDataset,
        what: str,
        columns: ColumnOrder,
        batch_size: int | None,
        shuffle: bool = False,
        generator: Generator | None = None,
        drop_last: bool = False,
    ) -> None:
        self.where = "" if what == "training" else f" of the {what} data"
        parts = data.arrays if isinstance(data, TensorDataset) else data
        if len(parts) < 2:
            raise TypeError(f"The targets{self.where} are missing: fit needs both X and y.")
        names = data.columns if isinstance(data, TensorDataset) else list(map(column_names, data))
        self.arrays = tuple(map(_in_row_order, clean_arrays(parts, self.where)))
        self.size, self.columns, self._names = len(self.arrays[0]), columns, names
        wanted = self.size if batch_size is None else check_count("batch_size", batch_size)
        if drop_last and wanted > self.size:
            raise ValueError(f"drop_last leaves no batch of {wanted} from {self.size} rows.")
        self.batch_size = min(wanted, self.size)
        #: How many batches have ``batch_size`` rows, and the rows of the one after them.
        self.full, self.last = divmod(self.size, self.batch_size)
        if drop_last:
            self.last = 0
        self.shuffle, self.generator = bool(shuffle) and self.batch_size < self.size, generator
        self._shuffler: Shuffler | None = None
        #: The weight of each row, if there are any. They then come first in each batch.
        self.weights: np.ndarray | None = None

    @property
    def steps(self) -> int:
        """The batches in an epoch."""
        return self.full + bool(self.last)

    def describe(self) -> dict[str, Any]:
        """What must stay the same for a run to be resumed."""
        return {"rows": self.size, "batch size": self.batch_size, "shuffling": self.shuffle}

    def preview(self) -> Iterator[tuple[tuple[np.ndarray, ...], str]]:
        """The data that can be checked before training, with its location for error messages."""
        # Not sooner, as the order of the columns may be set by the first batch of an iterable.
        self.arrays = self.columns.aligned(self.arrays, self._names, self.where)
        self._names = ()
        yield self.arrays, self.where

    def for_evaluation(self, enlarge: bool) -> ArrayBatches:
        """The same rows in their own order; if ``enlarge``, in the batches that are fastest."""
        rows = copy.copy(self)
        rows._shuffler = None
        if enlarge:
            width = sum(math.prod(x.shape[1:]) for x in self.arrays if isinstance(x, SparseRows))
            most = min(_EVALUATION_ROWS, DENSE_ELEMENTS // max(width, 1), self.size)
            rows.batch_size = max(self.batch_size, most)
            rows.full, rows.last = divmod(self.size, rows.batch_size)
        return rows

    def avoid_lone_row(self) -> None:
        """Add a last batch of one row to the batch before it."""
        if self.last == 1:
            self.full, self.last = self.full - 1, self.batch_size + 1

    def start(self, seed: int | None, done: int = 0) -> int | None:
        """Shuffle by ``seed``, or by a new one. Return the seed in use."""
        if self.shuffle:
            seed = draw_seed(self.generator) if seed is None else seed
            self._shuffler = Shuffler(seed)
        return seed

    def groups(self, epoch: int, done: int, most: Callable[[], int]) -> Iterator[BatchGroup]:
        """The batches of an epoch after the first ``done``, no more than ``most()`` at a time."""
        order = self._shuffler.order(self.size, epoch) if self._shuffler else np.arange(self.size)
        end = self.full * self.batch_size
        grid = order[:end].reshape(self.full, self.batch_size)
        arrays = self.arrays if self.weights is None else (self.weights, *self.arrays)
        while done < self.full:
            rows = grid[done : done + most()]
            done += len(rows)
            yield BatchGroup(arrays, rows)
        if done < self.steps:
            yield BatchGroup(arrays, order[None, end:])


class IterableBatches:
    """Batches that an iterable gives, each as ``(input, ..., target)``."""

    def __init__(self, batches: Iterable[Any], what: str, columns: ColumnOrder) -> None:
        self.batches, self.what, self.columns = batches, what, columns
        self._loader_names = _names_behind(batches)
        #: The first batch, once it has come.
        self.first: tuple[np.ndarray, ...] | None = None
        try:
            self.steps = len(batches) if isinstance(batches, Sized) else None
        except TypeError:  # a loader whose dataset has no length
            self.steps = None
        self.generator = _generator_behind(batches)
        self._rest: Iterator[Any] | None = None

    def describe(self) -> dict[str, Any]:
        """What must stay the same for a run to be resumed."""
        return {"batches": self.steps}

    def start(self, seed: int | None, done: int = 0) -> None:
        """Pass over the first ``done`` batches. The order is the iterable's, whatever the seed."""
        if done:
            self._rest = iter(self.batches)
            for number, batch in enumerate(itertools.islice(self._rest, done)):
                if not number:
                    self.first, _ = self._checked(batch, number)

    def groups(self, epoch: int, done: int, most: Callable[[], int]) -> Iterator[BatchGroup]:
        """The batches of an epoch after the first ``done``, one at a time."""
        batches, self._rest = self.batches if self._rest is None else self._rest, None
        for number, batch in enumerate(batches, done):
            done += 1
            arrays, _ = self._checked(batch, number)
            self.first = self.first or arrays
            yield BatchGroup(arrays, np.arange(len(arrays[0]))[None])
        if not done:
            raise ValueError(f"The {self.what} data is empty: no batch came in epoch {epoch + 1}.")

    def preview(self) -> Iterator[tuple[tuple[np.ndarray, ...], str]]:
        """The batches of a list, as for ``ArrayBatches``. Looking at others might use them up."""
        for number, batch in enumerate(self.batches if isinstance(self.batches, list) else ()):
            yield self._checked(batch, number)

    def _checked(self, batch: Any, number: int) -> tuple[tuple[np.ndarray, ...], str]:
        if not isinstance(batch, list | tuple) or len(batch) < 2:
            raise TypeError(
                f"Batch {number} of the {self.what} data is a {type(batch).__name__}, not a "
                "pair (inputs, targets). For plain data, give both X and y."
            )
        where = f" of {self.what} batch {number}"
        names = self._loader_names or list(map(column_names, batch))
        return self.columns.aligned(clean_arrays(batch, where), names, where), where


Batches = ArrayBatches | IterableBatches


def batches_from(
    data: Any, what: str, columns: ColumnOrder, epochs: int, batch_size: int | None, **order: Any
) -> Batches:
    """The batches in ``data``: a tuple of arrays, a TensorDataset, or an iterable of batches."""
    if isinstance(data, tuple | TensorDataset):
        return ArrayBatches(data, what, columns, batch_size, **order)
    if type(data) is DataLoader and data.is_plain:
        order = {"shuffle": data.shuffle, "generator": data.generator, "drop_last": data.drop_last}
        return ArrayBatches(data.dataset, what, columns, data.batch_size, **order)
    if hasattr(data, "shape") or isinstance(data, str) or not isinstance(data, Iterable):
        raise TypeError(
            f"The {what} data must be inputs with their targets, a TensorDataset, or an iterable "
            f"of such batches, not a lone {type(data).__name__}. For an autoencoder, y is X."
        )
    if isinstance(data, Iterator) and epochs > 1:
        raise TypeError(
            f"The {what} data is an iterator, which the first of {epochs} epochs would use up. "
            "Give a list, a DataLoader, or an object whose __iter__ starts afresh."
        )
    return IterableBatches(data, what, columns)


def _generator_behind(batches: Any) -> Generator | None:
    """The generator that an iterable's order comes from, if it or its sampler has its own."""
    sampler = getattr(getattr(batches, "batch_sampler", None), "sampler", None)
    found = (getattr(each, "generator", None) for each in (sampler, batches))
    return next((each for each in found if isinstance(each, Generator)), None)


def _names_behind(batches: Any) -> Any:
    """The column names of the DataFrames behind a DataLoader, if it just takes their rows."""
    dataset = batches.dataset if type(batches) is DataLoader and not batches.collate_fn else None
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return dataset.columns if type(dataset) is TensorDataset else ()


def _in_row_order(array: np.ndarray) -> np.ndarray:
    """Native code gathers rows fastest from C order, but a copy must fit in memory."""
    if isinstance(array, np.memmap | SparseRows) or array.nbytes > _LARGEST_COPY:
        return array
    return np.ascontiguousarray(array)
