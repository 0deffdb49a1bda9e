"""Copying a state dict into a module: all of it, or none."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from tinygrad_mlp.core.modes import no_grad
from tinygrad_mlp.core.mutation import assign
from tinygrad_mlp.core.tensor import Tensor, as_tensor


class IncompatibleKeys(NamedTuple):
    """What ``load_state_dict`` did not find, and what it had no place for."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def load_into(
    targets: Mapping[str, Tensor], given: Mapping[str, Any], strict: bool, owner: str
) -> IncompatibleKeys:
    """Write each of ``given`` to the tensor of the same name."""
    if not isinstance(given, Mapping):
        raise TypeError(
            f"load_state_dict needs a dict of tensors, not {type(given).__name__}. "
            "Pass model.state_dict() or tg.load(path)."
        )
    keys = IncompatibleKeys(
        [key for key in targets if key not in given], [key for key in given if key not in targets]
    )
    problems = [
        f"{label} key(s): {', '.join(map(repr, names))}."
        for label, names in zip(("Missing", "Unexpected"), keys, strict=True)
        if strict and names
    ]
    with no_grad():
        values = {}
        for key, target in targets.items():
            if key not in given:
                continue
            try:  # a copy, since one value may share memory with another's target
                values[key] = value = as_tensor(given[key], target.dtype).clone()
            except (TypeError, ValueError) as error:
                problems.append(f"{key!r} is not an array of numbers: {error}")
                continue
            if value.shape != target.shape:
                problems.append(
                    f"size mismatch for {key!r}: the state dict has shape {value.shape}, "
                    f"the model {target.shape}."
                )
        if problems:
            heading = f"The state dict does not fit this {owner}, so nothing was loaded:"
            raise RuntimeError("\n  ".join([heading, *problems]))
        for key, value in values.items():
            assign(targets[key], value)
    return keys
