"""``fit``, batches, history and checkpoints."""

from tinygrad_mlp.nn.columns import ColumnCheck
from tinygrad_mlp.support.publishing import publish as _publish
from tinygrad_mlp.training.checkpoints import CheckpointError, load, save
from tinygrad_mlp.training.fitting import fit
from tinygrad_mlp.training.history import History
from tinygrad_mlp.training.metrics.objective import BatchMean
from tinygrad_mlp.training.stopping import EarlyStopping
from tinygrad_mlp.utils.data import DataLoader, TensorDataset

__all__ = [
    "BatchMean",
    "CheckpointError",
    "ColumnCheck",
    "DataLoader",
    "EarlyStopping",
    "History",
    "TensorDataset",
    "fit",
    "load",
    "save",
]
_publish(__name__)
