"""A module as a pure function of its parameters."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Mapping, Sequence
from typing import Any

from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.nn.arguments import suggestion
from tinygrad_mlp.nn.members import dotted, members_of
from tinygrad_mlp.nn.module import ITEMS, Module, stand_ins
from tinygrad_mlp.nn.turns import turns
from tinygrad_mlp.support import tree


def functional_call(
    module: Module,
    parameter_and_buffer_dicts: Mapping[str, Any] | Sequence[Mapping[str, Any]],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """Call ``module(*args, **kwargs)`` with other tensors in the places of its own.

    Tensors that are not named keep their values, unless ``strict`` asks for them all. A tied
    weight is replaced under all its names. Afterwards the module is as it was.

    The tensors are swapped in place, so other threads that call the module wait their turn.
    """
    owners = list(module.named_modules(remove_duplicate=False))
    with turns.holding({id(owner) for _, owner in owners}), contextlib.ExitStack() as undo:
        parameters = dict(module.named_parameters(remove_duplicate=False))
        own = parameters | dict(module.named_buffers(remove_duplicate=False))
        new = _replacements(own, parameter_and_buffer_dicts, tie_weights)
        if strict and (missing := [name for name in own if name not in new]):
            raise ValueError(f"functional_call(strict=True) is missing {missing}.")

        ids = {id(new[name]) for name in new if name in parameters}
        undo.callback(stand_ins.reset, stand_ins.set(stand_ins.get() | ids))
        for path, owner in owners:
            for attribute, value in list(vars(owner).items()):
                name = path if attribute == ITEMS else dotted(path, attribute)
                if (swapped := _swapped(value, name, new)) is not value:
                    undo.callback(vars(owner).update, {attribute: value})
                    vars(owner)[attribute] = swapped
        return module(*(args if isinstance(args, tuple) else (args,)), **(kwargs or {}))


def _replacements(own: dict[str, Tensor], dicts: Any, tie_weights: bool) -> dict[str, Tensor]:
    """The new tensor for each name."""
    new: dict[str, Tensor] = {}
    for given in [dicts] if isinstance(dicts, Mapping) else dicts:
        for name, value in given.items():
            if name not in own:
                raise ValueError(
                    f"There is no parameter or buffer {name!r}.{suggestion(name, own)}"
                )
            if name in new:
                raise ValueError(f"functional_call got {name!r} in more than one dict.")
            new[name] = as_tensor(value)
    if not tie_weights:
        return new
    first_names: dict[int, str] = {}
    for name, value in new.items():
        first = first_names.setdefault(id(own[name]), name)
        if new[first] is not value:
            raise ValueError(
                f"{first!r} and {name!r} are tied, but got different tensors. Pass only one, as "
                "dict(module.named_parameters()) does, or tie_weights=False."
            )
    return {name: new[first_names[id(old)]] for name, old in own.items() if id(old) in first_names}


def _swapped(value: Any, name: str, new: Mapping[str, Tensor]) -> Any:
    """``value`` with the new tensors in it. Containers are copied, never changed."""
    if not isinstance(value, tree.CONTAINERS):
        return new.get(name, value) if isinstance(value, Tensor) else value
    if not any(key in new for key, _ in members_of(value, name, Tensor)):
        return value
    pairs = [(key, _swapped(item, dotted(name, key), new)) for key, item in tree.items(value)]
    if not isinstance(value, dict):
        return tree.like(value, pairs)
    result = copy.copy(value)  # of the same subclass
    result.update(pairs)
    return result
