"""Datasets, samplers and their loader, with the names and paths of ``torch.utils.data``."""

from tinygrad_mlp.support.publishing import publish as _publish
from tinygrad_mlp.utils.data import dataloader, dataset, sampler
from tinygrad_mlp.utils.data.dataloader import DataLoader, default_collate, get_worker_info
from tinygrad_mlp.utils.data.dataset import (
    ChainDataset,
    ConcatDataset,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    random_split,
)
from tinygrad_mlp.utils.data.distributed import DistributedSampler as DistributedSampler
from tinygrad_mlp.utils.data.sampler import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

__all__ = [
    "BatchSampler",
    "ChainDataset",
    "ConcatDataset",
    "DataLoader",
    "Dataset",
    "IterableDataset",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "Subset",
    "SubsetRandomSampler",
    "TensorDataset",
    "WeightedRandomSampler",
    "default_collate",
    "get_worker_info",
    "random_split",
]
_publish(__name__)
