"""Finding a bad label or index before training starts."""

from __future__ import annotations

import numpy as np

from tinygrad_mlp import nn
from tinygrad_mlp.core.tensor import as_tensor
from tinygrad_mlp.nn import functional as F
from tinygrad_mlp.training.metrics.objective import Measure, Objective
from tinygrad_mlp.utils.data.arrays import chunks


def check_labels(objective: Objective, arrays: tuple[np.ndarray, ...], where: str = "") -> None:
    """Try the rows with extreme values, and raise the error of one that fails."""
    *inputs, targets = arrays
    integers = [x for x in inputs if isinstance(x, np.ndarray) and x.dtype.kind in "iu"]
    indices = [row for x in integers for row in _extreme_rows(x, False)]
    suspects = sorted({*indices, *_extreme_rows(targets, True), *_fractional_row(targets)})
    suspects *= 2 if len(suspects) == 1 else 1  # squeeze() would lose the axis of one row
    if _is_binary_cross_entropy(objective.loss):
        _check_probabilities(targets, suspects, where)
    batch = [array[suspects] for array in arrays]
    if _error_from(objective, batch) is None:
        return
    # 0 is a good label and a good index. If even that fails, the cause lies elsewhere: a real
    # batch will show it, unless this model just cannot take a few rows in eval mode.
    control = [x if x.dtype.kind == "f" else np.zeros_like(x) for x in batch[:-1]]
    if _error_from(objective, [*control, np.zeros_like(batch[-1])]) is None:
        for row in suspects:
            if error := _error_from(objective, [array[[row] * len(suspects)] for array in arrays]):
                kind = IndexError if isinstance(error, IndexError) else ValueError
                raise kind(f"At row {row}{where}: {error}")


def _error_from(objective: Objective, batch: list[np.ndarray]) -> Exception | None:
    try:
        objective.loss_on(map(as_tensor, batch))
    except Exception as error:
        return error
    return None


def _is_binary_cross_entropy(loss: Measure) -> bool:
    loss = getattr(loss, "func", loss)  # through functools.partial
    functions = F.binary_cross_entropy, F.binary_cross_entropy_with_logits
    return loss in functions or isinstance(loss, nn.BCELoss | nn.BCEWithLogitsLoss)


def _extreme_rows(array: np.ndarray, are_labels: bool) -> list[int]:
    """The rows where the least and the greatest values first occur."""
    first_row: dict[float, int] = {}
    for first, chunk in chunks(array):
        places = [chunk.argmin(), chunk.argmax()]
        if are_labels:  # the next in line too, as a loss may ignore one label
            low, high = (chunk.flat[place] for place in places)
            places.append(np.where(chunk == low, high, chunk).argmin())
            places.append(np.where(chunk == high, low, chunk).argmax())
        for place in places:
            row = first + int(place) * len(chunk) // chunk.size
            first_row.setdefault(chunk.flat[place].item(), row)
    values = sorted(first_row)
    return [first_row[value] for value in values[:2] + values[-2:]]


def _fractional_row(array: np.ndarray) -> list[int]:
    """The first row with a value that is not a whole number, if there is one."""
    for first, chunk in chunks(array) if array.dtype.kind == "f" else ():
        if (fractional := chunk != np.floor(chunk)).any():
            return [first + int(fractional.argmax()) * len(chunk) // chunk.size]
    return []


def _check_probabilities(targets: np.ndarray, rows: list[int], where: str) -> None:
    for row in rows:
        if np.any((targets[row] < 0) | (targets[row] > 1)):
            raise ValueError(
                f"At row {row}{where}: the label {targets[row]} is out of range. Binary "
                "cross-entropy needs labels from 0 to 1."
            )
