"""``fit``: train a model on data, in one call."""

from __future__ import annotations

import os
import traceback
from collections.abc import Sequence
from typing import Any

from tinygrad_mlp import nn, optim
from tinygrad_mlp.acceleration import accelerate
from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.functions.generator import Generator
from tinygrad_mlp.support.callsite import is_ours
from tinygrad_mlp.training.checkpoints import FilePath, destination
from tinygrad_mlp.training.data.batches import ArrayBatches, Batches, batches_from
from tinygrad_mlp.training.data.columns import ColumnOrder
from tinygrad_mlp.training.data.weights import checked_weights
from tinygrad_mlp.training.history import History
from tinygrad_mlp.training.metrics.objective import Measure, Metrics, Objective
from tinygrad_mlp.training.stopping import EarlyStopping
from tinygrad_mlp.training.trainer import Callback, Trainer
from tinygrad_mlp.utils.data import DataLoader, TensorDataset
from tinygrad_mlp.utils.data.arrays import check_count


class _Default(int):
    """A default that can be told from the same number given by the caller."""


_BATCH_SIZE = _Default(32)


def fit(
    model: nn.Module,
    X: Any,
    y: Any = None,
    *,
    loss: Measure,
    optimizer: optim.Optimizer | None = None,
    epochs: int = 1,
    batch_size: int | None = _BATCH_SIZE,
    shuffle: bool | None = None,
    generator: Generator | None = None,
    sample_weight: Any = None,
    validation: Any = None,
    validation_weight: Any = None,
    metrics: Metrics | None = None,
    scheduler: Any = None,
    early_stopping: int | EarlyStopping | None = None,
    callbacks: Callback | Sequence[Callback] | None = None,
    max_grad_norm: float | None = None,
    checkpoint: FilePath | None = None,
    checkpoint_every: int = 1,
    resume: bool | FilePath | None = False,
    compile: bool | None = None,
    progress: bool = True,
) -> History:
    """Train ``model``, and return the loss and metrics of each epoch.

    Bad data is refused before the first step. A loss that turns NaN raises FloatingPointError.
    Ctrl-C raises KeyboardInterrupt between two updates, so the model stays usable.

    Args:
        model: Any Module. It is left in the mode, train or eval, that it came in.
        X: The inputs, a row for each sample: an array, memory map, tensor, list, DataFrame or
            sparse matrix. Without ``y``: a TensorDataset, or any iterable of batches
            ``(input, ..., target)``.
        y: The targets, likewise.
        loss: ``loss(output, target)``, such as ``F.cross_entropy``.
        optimizer: By default, Adam with its default settings.
        epochs: Passes over the data, those of a resumed checkpoint included.
        batch_size: Rows in a step, or None for all of them.
        shuffle: Whether each epoch takes the rows in a new order, as it does by default.
        generator: Where that order comes from, if not from ``tg.manual_seed``.
        sample_weight: For each row, how many rows it counts as, in the loss and the metrics.
        validation: ``(X, y)``, a TensorDataset or batches, to be measured after each epoch.
        validation_weight: Likewise, for its rows.
        metrics: A list or dict of ``"accuracy"``, ``"mae"``, ``"mse"`` or functions
            ``metric(output, target)``. Like the loss, each is reported for the whole set.
        scheduler: Stepped after each epoch; OneCycleLR and CyclicLR, after each batch.
            ReduceLROnPlateau is given the (validation) loss.
        early_stopping: A patience in epochs, or an ``EarlyStopping``. The best weights are kept.
        callbacks: Called after each epoch as ``callback(epoch, logs)``, with epochs counted from
            0. One that returns True ends the run.
        max_grad_norm: Clip the gradient to this norm before each update.
        checkpoint: A file that the whole run is saved to, on Ctrl-C too.
        checkpoint_every: Epochs between saves. The last epoch is always saved.
        resume: A checkpoint to continue from, or True for ``checkpoint`` if that exists yet.
        compile: Whether to run native code. By default: if the job is long enough to repay it.
        progress: Whether to show a progress bar.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fit needs an nn.Module as its first argument, not {model!r:.60}.")
    epochs = check_count("epochs", epochs, least=0)
    objective = Objective(model, loss, metrics or ())
    optimizer = _checked_optimizer(model, optimizer, scheduler)
    callbacks = [callbacks] if callable(callbacks) else list(callbacks or ())
    if not all(map(callable, callbacks)):
        raise TypeError("Each callback must be a function: callback(epoch, logs).")
    if max_grad_norm is not None and not max_grad_norm > 0:
        raise ValueError(f"max_grad_norm must be positive, not {max_grad_norm}.")
    if isinstance(early_stopping, bool):
        early_stopping = EarlyStopping() if early_stopping else None
    elif not isinstance(early_stopping, EarlyStopping | None):
        early_stopping = EarlyStopping(early_stopping)
    if checkpoint is not None:
        destination(checkpoint)
    if resume is True:
        if checkpoint is None:
            raise ValueError("resume=True needs checkpoint=path. Or give resume=path.")
        resume = os.path.exists(checkpoint) and checkpoint

    columns = ColumnOrder()
    batches = _training_batches(X, y, columns, epochs, batch_size, shuffle, generator)
    has_batch_norm = any(isinstance(layer, nn.BatchNorm1d) for layer in model.modules())
    if has_batch_norm and isinstance(batches, ArrayBatches):
        batches.avoid_lone_row()  # one row has no spread to normalise by
    if validation is not None:
        data = _pair_or_batches(validation)
        validation = batches_from(data, "validation", columns, epochs, batch_size=1)
        if isinstance(validation, ArrayBatches) and not isinstance(data, DataLoader):
            validation = validation.for_evaluation(enlarge=True)
    if sample_weight is not None or validation_weight is not None:
        objective.weigh(_set_weights(batches, sample_weight, "sample_weight"))
        if validation is not None or validation_weight is not None:
            _set_weights(validation, validation_weight, "validation_weight")
    trainer = Trainer(
        objective,
        optimizer,
        batches,
        validation,
        epochs,
        scheduler,
        early_stopping,
        callbacks,
        max_grad_norm,
        checkpoint,
        check_count("checkpoint_every", checkpoint_every),
        compile,
    )
    try:
        with accelerate(False):  # fit makes its own choice, which a resumed run can repeat
            return trainer.train(resume or None, progress)
    except ShapeError as error:
        # The message names the layer. Frames that are all ours would only bury the user's line.
        if all(is_ours[frame.filename] for frame in traceback.extract_tb(error.__traceback__)):
            error.__traceback__ = None
        raise


def _training_batches(
    X: Any,
    y: Any,
    columns: ColumnOrder,
    epochs: int,
    size: int | None,
    shuffle: bool | None,
    generator: Generator | None,
) -> Batches:
    data = _pair_or_batches(X) if y is None else (X, y)
    shuffled = shuffle is None or shuffle
    batches = batches_from(
        data, "training", columns, epochs, size, shuffle=shuffled, generator=generator
    )
    ready_made = not isinstance(data, tuple | TensorDataset)
    if ready_made and (size is not _BATCH_SIZE or shuffle is not None or generator is not None):
        raise TypeError(
            "batch_size, shuffle and generator have no effect on ready-made batches. "
            "Give them to the DataLoader instead."
        )
    return batches


def _set_weights(batches: Batches | None, weights: Any, name: str) -> float:
    """Give the rows their weights, and return the mean."""
    if batches is None:
        raise TypeError(f"{name} needs validation data.")
    if not isinstance(batches, ArrayBatches):
        raise TypeError(
            "With sample weights, all data must be arrays or a TensorDataset, not ready-made "
            "batches. For those, draw the rows with a WeightedRandomSampler."
        )
    batches.weights = checked_weights(weights, batches.size, name)
    return float(batches.weights.mean())


def _pair_or_batches(data: Any) -> Any:
    """``(X, y)`` as a tuple and ``[(X, y), ...]`` as a list, whether given as tuple or list."""
    if not isinstance(data, list | tuple) or not data:
        return data
    first = data[0]
    if hasattr(first, "shape"):
        return tuple(data) if len(data) == 2 else data
    if not (isinstance(first, list | tuple) and first and hasattr(first[0], "shape")):
        return data
    # A list may also be the rows of X, but those are all alike.
    is_batch = isinstance(first, tuple) or first[0].shape != getattr(first[-1], "shape", None)
    return list(data) if is_batch else data


def _checked_optimizer(model: nn.Module, optimizer: Any, scheduler: Any) -> optim.Optimizer:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trainable:
        raise ValueError("The model has no parameters to train: it has none, or all are frozen.")
    if optimizer is None:
        optimizer = optim.Adam(trainable)
    if not isinstance(optimizer, optim.Optimizer):
        raise TypeError(
            f"optimizer must be one such as optim.Adam(model.parameters()), not {optimizer!r}."
        )
    held = {id(p) for group in optimizer.param_groups for p in group["params"]}
    if held.isdisjoint(map(id, trainable)):
        raise ValueError(
            "The optimizer holds none of this model's trainable parameters. Was it made for an "
            "earlier model? Make a new one from model.parameters()."
        )
    if scheduler is not None and getattr(scheduler, "optimizer", None) is not optimizer:
        raise ValueError("The scheduler must be made from the optimizer that is given to fit.")
    return optimizer
