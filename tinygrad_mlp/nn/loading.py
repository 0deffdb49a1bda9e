"""A module's state as a dict: collecting it, and loading all of it or none."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.core.modes import no_grad
from tinygrad_mlp.core.mutation import assign
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.nn.hooks import Hookable
from tinygrad_mlp.nn.parameter import Parameter
from tinygrad_mlp.support import tree
from tinygrad_mlp.trace.journal import Journal

_EXTRA = "_extra_state"


class IncompatibleKeys(NamedTuple):
    """What ``load_state_dict`` did not find, and what it had no place for."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Stateful(Hookable):
    """The part of ``Module`` that saves and loads. Each module inside handles its own keys."""

    def get_extra_state(self) -> Any:
        """Define this and ``set_extra_state`` to keep more than tensors in the state dict."""
        raise NotImplementedError(f"{type(self).__name__} defines no get_extra_state.")

    def set_extra_state(self, state: Any) -> None:
        """Take back what ``get_extra_state`` gave."""
        raise NotImplementedError(f"{type(self).__name__} defines no set_extra_state.")

    def state_dict(
        self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Tensor]:
        """Parameters and persistent buffers by name. They share the module's memory."""
        state = {} if destination is None else destination
        _collect(self, state, prefix, keep_vars, ())
        return state

    def load_state_dict(
        self: Any, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Copy values in. If anything does not fit, say all that is wrong and change nothing.

        With ``assign`` the module takes the given tensors themselves, dtype and all.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(
                f"load_state_dict needs a dict of tensors, not {type(state_dict).__name__}. "
                "Pass model.state_dict() or tg.load(path)."
            )
        keys, errors, journal = IncompatibleKeys([], []), list[str](), _journal_of(self, assign)
        try:
            with no_grad():
                given = {str(k): x if assign else _copied(x) for k, x in state_dict.items()}
                _load(self, given, "", assign, keys, errors, ())
            problems = [
                f"{label} key(s): {', '.join(map(repr, names))}."
                for label, names in zip(("Missing", "Unexpected"), keys, strict=True)
                if strict and names
            ]
            if problems or errors:
                name = type(self).__name__
                heading = f"The state dict does not fit this {name}, so nothing was loaded:"
                raise RuntimeError("\n  ".join([heading, *problems, *errors]))
        except BaseException:
            journal.undo()
            raise
        return keys

    def _own_state(self: Any) -> dict[str, Tensor]:
        kept = [(name, x) for name, x in self._own_buffers() if self._buffer_is_saved[name]]
        return dict(self._own_parameters() + kept)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, x in self._own_state().items():
            destination[prefix + name] = x if keep_vars else x.detach()
        if type(self).get_extra_state is not Stateful.get_extra_state:
            destination[prefix + _EXTRA] = self.get_extra_state()

    def _load_from_state_dict(
        self: Any,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        for hook in list(self._load_state_dict_pre_hooks.values()):
            hook(
                self,
                state_dict,
                prefix,
                local_metadata,
                strict,
                missing_keys,
                unexpected_keys,
                error_msgs,
            )
        has_extra = type(self).set_extra_state is not Stateful.set_extra_state
        own = [prefix + name for name in [*self._own_state(), *[_EXTRA] * has_extra]]
        inner = tuple(f"{prefix}{name}." for name in self._modules)
        missing_keys += [key for key in own if key not in state_dict]
        unexpected_keys += [
            key
            for key in state_dict
            if key.startswith(prefix) and key not in own and not key.startswith(inner)
        ]
        for name, target in self._own_state().items():
            if (key := prefix + name) in state_dict:
                replace = local_metadata.get("assign_to_params_buffers", False)
                error_msgs += _write(self, name, target, key, state_dict[key], replace)
        if has_extra and prefix + _EXTRA in state_dict:
            self.set_extra_state(state_dict[prefix + _EXTRA])


def _inside(module: Any, prefix: str, above: tuple[int, ...]) -> list[tuple[Any, str]]:
    """The submodules with their prefixes, but for any that the module itself is inside."""
    members = module._modules.items()
    return [(m, f"{prefix}{name}.") for name, m in members if m is not None and id(m) not in above]


def _collect(module: Any, state: Any, prefix: str, keep_vars: bool, above: tuple[int, ...]) -> None:
    for hook in list(module._state_dict_pre_hooks.values()):
        hook(module, prefix, keep_vars)
    module._save_to_state_dict(state, prefix, keep_vars)
    above = (*above, id(module))
    for child, start in _inside(module, prefix, above):
        _collect(child, state, start, keep_vars, above)
    for hook in list(module._state_dict_hooks.values()):
        hook(module, state, prefix, {})


def _load(
    module: Any,
    given: dict[str, Any],
    prefix: str,
    replace: bool,
    keys: IncompatibleKeys,
    errors: list[str],
    above: tuple[int, ...],
) -> None:
    module._load_from_state_dict(
        given, prefix, {"assign_to_params_buffers": replace}, True, *keys, errors
    )
    above = (*above, id(module))
    for child, start in _inside(module, prefix, above):
        part = {key: value for key, value in given.items() if key.startswith(start)}
        _load(child, part, start, replace, keys, errors, above)
    for hook in list(module._load_state_dict_post_hooks.values()):
        hook(module, keys)


def _copied(value: Any) -> Any:
    """One value may share memory with another's target."""
    return (
        value.clone()
        if isinstance(value, Tensor)
        else value.copy()
        if isinstance(value, np.ndarray)
        else value
    )


def _journal_of(model: Any, replace: bool) -> Journal:
    """A journal that can undo a load."""
    journal = Journal()
    for module in model.modules():
        journal.save_attribute(module, "__class__")  # a lazy layer changes it
        for _, part in tree.walk(vars(module)) if replace else [((), vars(module))]:
            if isinstance(part, dict | list):
                journal.save_items(part)
        for x in module._own_state().values():
            journal.save_tensor(x)
    return journal


def _write(
    module: Any, name: str, target: Tensor, key: str, given: Any, replace: bool
) -> list[str]:
    """Load one tensor; or say what is wrong."""
    try:
        value = as_tensor(given, None if replace else target.dtype)
    except (TypeError, ValueError) as error:
        return [f"{key!r} is not an array of numbers: {error}"]
    if value.shape != target.shape:
        return [
            f"size mismatch for {key!r}: the state dict has shape {value.shape}, "
            f"the model {target.shape}."
        ]
    if not replace:
        assign(target, value)
    elif name in module._buffer_is_saved:
        module._buffers[name] = value
    else:
        module._parameters[name] = Parameter(value, target.requires_grad)
    return []
