"""``DataLoader``, as PyTorch has it, in one process."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic

import numpy as np

from tinygrad_mlp.core.modes import active_replayer, run_fallible_ops, stands_in_for_torch
from tinygrad_mlp.core.tensor import as_tensor
from tinygrad_mlp.functions.generator import Generator
from tinygrad_mlp.support import tree
from tinygrad_mlp.utils.data.arrays import check_count
from tinygrad_mlp.utils.data.dataset import Dataset, IterableDataset, Sample, Subset, TensorDataset
from tinygrad_mlp.utils.data.sampler import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
)

__all__ = ["DataLoader", "Dataset", "Sampler", "default_collate", "get_worker_info"]


class DataLoader(Generic[Sample]):
    """Batches from a dataset: an ``IterableDataset``, or anything with ``len`` and indexing.

    All is done in this process, so the options for workers and pinned memory have no effect.

    Args:
        dataset: Its samples are numbers, arrays or tensors, or lists, tuples or dicts of those.
        batch_size: The samples in a batch, or None to give the samples themselves.
        shuffle: Whether each pass takes a new order. It follows ``tg.manual_seed``.
        sampler: The indices to take, in place of ``shuffle``.
        batch_sampler: A list of indices for each batch, in place of all the above.
        collate_fn: Makes a batch from a list of samples. By default, ``default_collate``.
        drop_last: Whether to leave out a last batch that is short.
        generator: Where the order comes from, if not from the default generator.
    """

    _sampler: Iterable[Any] | None = None
    _batch_sampler: Iterable[Any] | None = None
    num_workers, pin_memory = 0, False

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        orders = bool(shuffle) + (sampler is not None) + (batch_sampler is not None)
        if isinstance(dataset, IterableDataset):
            if orders:
                raise ValueError("An IterableDataset has its own order: no shuffle or sampler.")
        elif orders > 1:
            raise ValueError("Give only one of shuffle, sampler and batch_sampler.")
        elif not hasattr(dataset, "__getitem__") or not (
            hasattr(dataset, "__len__") or (orders and not shuffle)
        ):
            raise TypeError(
                f"A dataset needs __len__ and __getitem__, which {type(dataset).__name__} lacks. "
                "For arrays, use TensorDataset(X, y); for a stream, an IterableDataset."
            )
        if batch_sampler is not None and (batch_size != 1 or drop_last):
            raise ValueError("A batch_sampler makes the batches: no batch_size or drop_last.")
        if batch_size is None and drop_last:
            raise ValueError("With batch_size=None there is no last batch to drop.")
        is_sized = batch_size is not None and batch_sampler is None
        self.dataset, self.shuffle, self.drop_last = dataset, bool(shuffle), drop_last
        self.batch_size = check_count("batch_size", batch_size) if is_sized else None
        self._sampler, self._batch_sampler = sampler, batch_sampler
        self.collate_fn, self.generator = collate_fn, generator
        self.num_workers, self.pin_memory = check_count("num_workers", num_workers, 0), pin_memory

    @property
    def sampler(self) -> Any:
        """What gives the index of each sample. An iterable dataset gives the samples itself."""
        if self._sampler is not None:
            return self._sampler
        if isinstance(self.dataset, IterableDataset):
            return self.dataset
        if self.shuffle:
            return RandomSampler(self.dataset, generator=self.generator)
        return SequentialSampler(self.dataset)

    @property
    def batch_sampler(self) -> Any:
        """What gives the indices of each batch, or None if there are no batches."""
        if self.batch_size is None:
            return self._batch_sampler
        return BatchSampler(self.sampler, self.batch_size, self.drop_last)

    @property
    def is_plain(self) -> bool:
        """Whether the batches are just the rows of ``dataset.arrays``, in order or shuffled."""
        by_default = self.collate_fn is None and self._sampler is None
        return type(self.dataset) is TensorDataset and by_default and self.batch_size is not None

    def __len__(self) -> int:
        batches = self.batch_sampler
        return len(self.sampler if batches is None else batches)

    def __iter__(self) -> Iterator[Any]:
        dataset, batches = self.dataset, self.batch_sampler
        is_stream = isinstance(dataset, IterableDataset)
        if batches is None:
            samples = dataset if is_stream else map(dataset.__getitem__, self.sampler)
            return _Eager(self.collate_fn or _converted, samples)
        collate = self.collate_fn or default_collate
        return _Eager(collate if is_stream else self._batch_at, batches)

    def _batch_at(self, indices: Any) -> Any:
        dataset = self.dataset
        while type(dataset) is Subset:
            dataset, indices = dataset.dataset, [dataset.indices[i] for i in indices]
        is_plain = type(dataset) is TensorDataset and self.collate_fn is None
        if is_plain and (rows := np.asarray(indices)).ndim == 1:  # so all can be taken at once
            return list(dataset[rows])
        fetch = getattr(dataset, "__getitems__", None)
        samples = fetch(indices) if fetch else [dataset[i] for i in indices]
        return (self.collate_fn or default_collate)(samples)


class _Eager(map):  # type: ignore[type-arg]
    """Makes each batch outside replay. Ops on single samples are small, and vary at random."""

    def __next__(self) -> Any:
        run_fallible_ops()
        token = active_replayer.set(None)
        try:
            return super().__next__()
        finally:
            active_replayer.reset(token)


def default_collate(batch: Sequence[Any]) -> Any:
    """Make a batch of samples: lists, tuples and dicts part by part, and numbers into a tensor."""
    first = dict(batch[0]) if isinstance(batch[0], Mapping) else batch[0]
    if isinstance(first, float) and stands_in_for_torch():
        return as_tensor(list(batch), np.float64)
    if not isinstance(first, tree.CONTAINERS):
        return list(batch) if isinstance(first, str | bytes) else as_tensor(list(batch))
    if not isinstance(first, dict) and any(len(sample) != len(first) for sample in batch):
        raise ValueError("The samples of a batch have different lengths. Pad them in a collate_fn.")
    parts = [(key, default_collate([x[key] for x in batch])) for key, _ in tree.items(first)]
    return tree.like([] if type(first) is tuple else first, parts)


def _converted(sample: Any) -> Any:
    """A sample with tensors in place of its arrays of numbers."""

    def convert(x: Any) -> Any:
        is_numeric = isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "biuf"
        return as_tensor(x) if is_numeric else x

    return tree.map_leaves(convert, sample)


def get_worker_info() -> None:
    """None, which says that this is the main process. There are no others."""
