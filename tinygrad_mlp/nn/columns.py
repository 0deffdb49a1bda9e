"""Refusing a DataFrame whose columns are not in the order that a model was trained on."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.nn.module import Module


class ColumnCheck:
    """The forward pre-hook that ``fit`` leaves on a model which it has trained on DataFrames.

    It refuses a DataFrame with the same columns in another order. It never reorders one, as the
    model may since have been loaded with other weights.
    """

    def __init__(self, columns: Mapping[int, list[Any]]) -> None:
        #: The names of the columns, by the position of the argument.
        self.columns = dict(columns)

    def __call__(self, module: Module, args: tuple[Any, ...]) -> None:
        """Look at the arguments of one call."""
        for position, data in enumerate(args):
            if not isinstance(data, Tensor) and hasattr(data, "columns"):
                names, wanted = list(data.columns), self.columns.get(position, [])
                if names != wanted and set(names) == set(wanted):
                    raise ValueError(
                        f"The model was trained on the columns {wanted}, and this DataFrame has "
                        "them in another order. Pass frame[X.columns], with the training data's."
                    )


def expect_columns(model: Module, columns: Mapping[int, list[Any]]) -> None:
    """Give the model a ``ColumnCheck`` in place of any that it has; or with no columns, none."""
    for key, hook in list(model._forward_pre_hooks.items()):
        if isinstance(hook, ColumnCheck):
            del model._forward_pre_hooks[key]
    if columns:
        model.register_forward_pre_hook(ColumnCheck(columns))
