"""The columns of DataFrames, which must reach the model in the order that it was trained on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.utils.data.arrays import part_names


class ColumnOrder:
    """The order of the columns in the first DataFrames of a run, which later ones are put in."""

    def __init__(self) -> None:
        #: The names, by the position of their DataFrame in a batch.
        self.first: dict[int, list[Any]] = {}

    def aligned(
        self, arrays: Sequence[np.ndarray], columns: Sequence[Any], where: str
    ) -> tuple[np.ndarray, ...]:
        """The arrays, whose column names are ``columns``, with their columns in that order."""
        result = list(arrays)
        for i, names in enumerate(columns):
            if names is not None and (first := self.first.setdefault(i, names)) != names:
                name = part_names(len(arrays), where)[i]
                result[i] = arrays[i].take(_column_order(names, first, name), axis=1)
        return tuple(result)


def _column_order(names: list[Any], wanted: list[Any], what: str) -> list[int]:
    places, known = {name: i for i, name in enumerate(names)}, set(wanted)
    missing, extra = [n for n in wanted if n not in places], [n for n in names if n not in known]
    problems = [f"it lacks {missing}"] * bool(missing) + [f"it also has {extra}"] * bool(extra)
    if not problems and not len(names) == len(places) == len(wanted):
        problems = ["their order differs, and a name comes twice"]
    if problems:
        raise ValueError(
            f"{what} does not have the columns of the training data: {' and '.join(problems)}. "
            "To pair columns by position, pass .to_numpy()."
        )
    return [places[name] for name in wanted]
