"""Functions that run round a module's call, its backward pass, and its saving and loading."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.modes import grad_enabled
from tinygrad_mlp.core.node import Handle
from tinygrad_mlp.core.tensor import Tensor, constant
from tinygrad_mlp.support import tree
from tinygrad_mlp.support.locks import load

Hook: TypeAlias = Callable[..., Any]


class _NoHooks(dict[int, Any]):
    """The empty dict that all modules share, until they register a hook."""

    def __setitem__(self, key: int, hook: Any) -> None:
        raise TypeError("Add a hook with one of the module's register_ methods.")


class _Options(NamedTuple):
    """A forward hook and its options. A module keeps them as a plain tuple, or the hook alone."""

    function: Hook
    with_kwargs: bool = False
    always_call: bool = False


class Hookable:
    """The part of ``Module`` that keeps hooks. Each method returns a handle with ``remove()``."""

    _forward_pre_hooks: dict[int, Any] = _NoHooks()
    _forward_hooks = _backward_pre_hooks = _backward_hooks = _forward_pre_hooks
    _state_dict_pre_hooks = _state_dict_hooks = _forward_pre_hooks
    _load_state_dict_pre_hooks = _load_state_dict_post_hooks = _forward_pre_hooks

    def _add_hook(self, kind: str, hook: Any, prepend: bool = False) -> Handle:
        hooks = vars(self).setdefault(f"_{kind}_hooks", {})
        older = list(hooks)
        handle = Handle(hooks, hook)
        for key in older if prepend else ():
            hooks[key] = hooks.pop(key)
        return handle

    def register_forward_pre_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False
    ) -> Handle:
        """Call ``hook(module, args)`` before ``forward``. What it returns replaces the args.

        ``with_kwargs`` makes that ``hook(module, args, kwargs)``, which may return both.
        """
        return self._add_hook("forward_pre", (hook, True) if with_kwargs else hook, prepend)

    def register_forward_hook(
        self,
        hook: Hook,
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> Handle:
        """Call ``hook(module, args, output)`` after ``forward``. It may return a new output.

        ``with_kwargs`` adds ``kwargs`` after ``args``. ``always_call`` runs it after errors too.
        """
        options = hook, with_kwargs, always_call
        return self._add_hook("forward", options if with_kwargs or always_call else hook, prepend)

    def register_full_backward_pre_hook(self, hook: Hook, prepend: bool = False) -> Handle:
        """Call ``hook(module, grad_output)`` in the backward pass. It may return new gradients."""
        return self._add_hook("backward_pre", hook, prepend)

    def register_full_backward_hook(self, hook: Hook, prepend: bool = False) -> Handle:
        """Call ``hook(module, grad_input, grad_output)`` once the inputs' gradients are known.

        Both are tuples, with None for what is no tensor. It may return a new ``grad_input``.
        """
        return self._add_hook("backward", hook, prepend)

    register_backward_hook = register_full_backward_hook

    def register_state_dict_pre_hook(self, hook: Hook) -> Handle:
        """Call ``hook(module, prefix, keep_vars)`` before the module's state is collected."""
        return self._add_hook("state_dict_pre", hook)

    def register_state_dict_post_hook(self, hook: Hook) -> Handle:
        """Call ``hook(module, state_dict, prefix, local_metadata)``, which may change the dict."""
        return self._add_hook("state_dict", hook)

    def register_load_state_dict_pre_hook(self, hook: Hook) -> Handle:
        """Call ``hook(module, state_dict, prefix, *more)``, which may change what is loaded.

        ``more`` is ``local_metadata, strict, missing_keys, unexpected_keys, error_msgs``.
        """
        return self._add_hook("load_state_dict_pre", hook)

    def register_load_state_dict_post_hook(self, hook: Hook) -> Handle:
        """Call ``hook(module, incompatible_keys)`` after loading. It may change the two lists."""
        return self._add_hook("load_state_dict_post", hook)

    # PyTorch's private forms, which libraries use.

    _register_state_dict_hook = register_state_dict_post_hook

    def _register_load_state_dict_pre_hook(self, hook: Hook, with_module: bool = False) -> Handle:
        whole = hook if with_module else functools.partial(without_module, hook)
        return self.register_load_state_dict_pre_hook(whole)

    def __setstate__(self, state: Any) -> None:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        vars(self).update(attributes or {})
        for name, value in slots.items():
            object.__setattr__(self, name, value)
        # These are the names in pickles of release 0.1.0, unless a subclass has taken them.
        buffers = vars(self).get("_persistent")
        if type(buffers) is dict and all(
            isinstance(vars(self).get(k, 0), Tensor | None) for k in buffers
        ):
            vars(self).setdefault("_buffer_is_saved", buffers)
        for old in "_pre_hooks", "_hooks":
            found = vars(self).get(old)
            if type(found) is dict and found and all(type(key) is int for key in found):
                vars(self)[f"_forward{old}"] = vars(self).pop(old)


def without_module(hook: Hook, module: Any, *args: Any) -> Any:
    """Call a hook that does not take the module."""
    return hook(*args)


def _with_options(hooks: dict[int, Any]) -> list[_Options]:
    return [_Options(*h) if type(h) is tuple else _Options(h) for h in hooks.values()]


def call_with_hooks(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run ``module.forward`` between its hooks."""
    output, waiting = None, None

    def after(hook: _Options) -> Any:
        changed = hook.function(module, args, *[kwargs] * hook.with_kwargs, output)
        return output if changed is None else changed

    try:
        for hook in _with_options(module._forward_pre_hooks):
            changed = hook.function(module, args, *[kwargs] * hook.with_kwargs)
            if changed is not None and hook.with_kwargs:
                args, kwargs = changed
            elif changed is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
        is_watched = (module._backward_hooks or module._backward_pre_hooks) and grad_enabled.get()
        if is_watched:
            watcher = _BackwardHooks(module)
            args = watcher.watch_inputs(args)
        output = module.forward(*args, **kwargs)
        waiting = _with_options(module._forward_hooks)
        while waiting:
            output = after(waiting.pop(0))
    except Exception:
        for hook in _with_options(module._forward_hooks) if waiting is None else waiting:
            if hook.always_call:
                after(hook)
        raise
    return watcher.watch_output(output) if is_watched else output


class _BackwardHooks:
    """The backward hooks of one call: an op on its inputs and one on its outputs run them."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.before = list(module._backward_pre_hooks.values())
        self.after = list(module._backward_hooks.values())
        self.grad_output: tuple[Any, ...] | None = None

    def watch_inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        self.inputs, self.has_variables = len(args), any(map(_needs_gradient, args))
        return _watched(args, self._at_inputs) if self.after else args

    def watch_output(self, output: Any) -> Any:
        if not isinstance(output, tuple):
            return _watched((output,), self._at_outputs)[0]
        return tree.like(output, enumerate(_watched(output, self._at_outputs)))

    def _at_outputs(self, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
        for hook in self.before:
            gradients = _replaced(gradients, hook(self.module, gradients))
        self.grad_output = gradients
        if not self.has_variables:  # so the pass will not reach the inputs
            self._at_inputs((None,) * self.inputs)
        return gradients

    def _at_inputs(self, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
        grad_output, self.grad_output = self.grad_output, None
        for hook in () if grad_output is None else self.after:
            gradients = _replaced(gradients, hook(self.module, gradients, grad_output))
        return gradients


def _needs_gradient(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


def _watched(values: tuple[Any, ...], change: Callable[[Any], Any]) -> tuple[Any, ...]:
    """The same values, whose gradients pass through ``change`` together."""
    places = [i for i, x in enumerate(values) if _needs_gradient(x)]
    tensors = [values[i] for i in places]
    specs = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in values]

    def backward(needed: Any, gradients: list[Tensor], *_: Any) -> list[Any]:
        found = dict(zip(places, gradients, strict=True))
        every = [
            found[i] if i in found else spec and constant(np.zeros(*spec))
            for i, spec in enumerate(specs)
        ]
        changed = change(tuple(every))
        return [changed[i] for i in places]

    attach = load("tinygrad_mlp.transforms.custom").attach
    new = dict(zip(places, attach("backward hook", tensors, tensors, backward), strict=True))
    return tuple(new.get(i, x) for i, x in enumerate(values))


def _replaced(gradients: tuple[Any, ...], returned: Any) -> tuple[Any, ...]:
    """What a hook returned in place of ``gradients``, if anything."""
    if returned is None:
        return gradients
    new = (returned,) if isinstance(returned, Tensor) else tuple(returned)
    if len(new) != len(gradients):
        raise RuntimeError(
            f"A backward hook got {len(gradients)} gradients, but returned {len(new)}."
        )
    for old, g in zip(gradients, new, strict=True):
        if old is not None and g is not None and g.shape != old.shape:
            raise ShapeError(f"A hook turned a gradient of shape {old.shape} into {g.shape}.")
    return new
