"""``Optimizer``: parameter groups, state, and running an update rule eagerly or traced."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from tinygrad_mlp.core.modes import (
    active_replayer,
    active_trace,
    enable_grad,
    no_grad,
    quiet,
    run_fallible_ops,
    stands_in_for_torch,
)
from tinygrad_mlp.core.mutation import assign
from tinygrad_mlp.core.passes import clear_gradients
from tinygrad_mlp.core.storage import store, writable
from tinygrad_mlp.core.tensor import Tensor, as_tensor, constant
from tinygrad_mlp.functions.construction import tensor
from tinygrad_mlp.optim import advice
from tinygrad_mlp.optim.flat import (
    FlatBuffers,
    can_move,
    flush_subnormals,
    share_memory,
    working_dtype,
)
from tinygrad_mlp.support.tree import map_leaves
from tinygrad_mlp.trace.hooks import live_setting, setting_up, untraced

Group = dict[str, Any]
State = dict[str, Any]
ParamsT = Iterable[Any]  # PyTorch's name, for other people's annotations

required: Any = object()
"""PyTorch's default for a setting that the caller, or else each group, must give."""


class Optimizer:
    """The base of all optimisers. A subclass writes one rule, ``update``, or overrides ``step``.

    Args:
        params: Tensors, ``(name, tensor)`` pairs, or dicts with "params" and their own settings.
        defaults: The settings of groups that do not give their own.
    """

    #: Whether ``update`` treats each element on its own. It may then be given many parameters
    #: joined end to end, or part of one, which is much faster in eager mode.
    elementwise: ClassVar[bool] = False
    #: The floats, or tuples of them, that compiled code reads on each call. A change to any other
    #: setting recompiles.
    live_settings: tuple[str, ...] = ("lr",)
    _flat = FlatBuffers()  # for a subclass that wraps another optimiser, and calls no __init__

    def __init_subclass__(cls) -> None:
        if "update" in vars(cls):  # a new rule does not inherit the promise of the old one
            cls.elementwise = vars(cls).get("elementwise", False)

    def __init__(self, params: Iterable[Any], defaults: Mapping[str, Any]) -> None:
        listing = isinstance(params, Iterable) and not isinstance(params, Tensor | Mapping)
        if not listing or (callable(params) and not all(isinstance(p, Tensor) for p in params)):
            raise TypeError(
                f"An optimiser takes a list of tensors or groups, not a {type(params).__name__}. "
                "Pass model.parameters(), or [tensor]."
            )
        self.defaults = dict(defaults)
        self.param_groups: list[Group] = []
        self.state: defaultdict[Tensor, State] = defaultdict(dict)
        self._flat = FlatBuffers()
        given = _ordered(params)
        if not given:
            raise ValueError(
                "The optimiser got no parameters. Wrap each weight in nn.Parameter, and call "
                "model.parameters() afresh: its result can be read only once."
            )
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def __getstate__(self) -> dict[str, Any]:
        # In a copy the state is no longer a view of the flat buffers, so those start again.
        return {name: value for name, value in vars(self).items() if name != "_flat"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _flat=FlatBuffers())
        for entries in state.get("state", {}).values():  # in a pickle of 0.1.0, counts are shared
            if isinstance(entries, dict) and isinstance(entries.get("step"), Tensor):
                entries["step"] = entries["step"].clone()

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Optimise more parameters: ``{"params": [...]}``, with any settings of their own."""
        given = param_group["params"]
        params = [given] if isinstance(given, Tensor) else _ordered(given)
        group = map_leaves(_plain, {**self.defaults, **param_group, "params": params})
        if params and all(isinstance(p, tuple) for p in params):
            group["param_names"], group["params"] = map(list, zip(*params, strict=True))
        taken = {id(p) for other in self.param_groups for p in other["params"]}
        for p in group["params"]:
            if not isinstance(p, Tensor):
                raise TypeError(
                    f"An optimiser changes Tensors, not {type(p).__name__}. To train several "
                    "models, pass [*a.parameters(), *b.parameters()]."
                )
            if not p.is_leaf:
                raise ValueError(
                    f"Only a leaf can be optimised, but this tensor was made by {p.grad_fn}. "
                    "Use nn.Parameter(tensor), or tensor.detach().requires_grad_()."
                )
            if id(p) in taken:
                raise ValueError(f"A parameter of shape {p.shape} was given more than once.")
            taken.add(id(p))
        if missing := [key for key, value in group.items() if value is required]:
            raise ValueError(f"{type(self).__name__} needs a value for {missing[0]!r}.")
        self.check_settings(group)
        self.param_groups.append(group)

    # What a subclass defines

    def check_settings(self, group: Group) -> None:
        """Raise a ValueError if a group's settings make no sense."""

    def initial_state(self, group: Group) -> Mapping[str, float]:
        """The arrays that ``update`` keeps for a parameter, and the number that fills each.

        "step" is special: one number, which has gone up by 1 each time that ``update`` sees it.
        """
        return {}

    if TYPE_CHECKING:
        update: Callable[..., None]
    else:

        def update(self, param: Any, grad: Any, state: State, group: Group) -> None:
            """The rule: change ``param`` and ``state`` in place. ``grad`` is a copy, free to use.

            Write it with operators and ``np.*`` functions. It gets arrays in eager mode, and
            Tensors when it is being compiled. For a float16 parameter, all are float32.
            """
            raise NotImplementedError(f"{type(self).__name__} needs an update() or step() method.")

    # Stepping

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the gradients, which backward passes would otherwise add to."""
        self._flat._was_zeroed = True  # a loop that only drives a scheduler never gets here
        for group in self.param_groups:
            clear_gradients(group["params"], set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. Return what ``closure`` gives, if any."""
        loss = None if closure is None else enable_grad(closure)()
        traced = active_trace.get() is not None
        replayer = active_replayer.get()
        if not traced:
            advice.note_step()
            if self._flat._checked_steps < 2:
                self._check_loop(self._flat._checked_steps)
        for index, group in enumerate(self.param_groups):
            if traced:  # a trace must see which gradients are looked at
                params = [p for p in group["params"] if p.grad is not None]
            else:
                params = [p for p in group["params"] if p._node and p._node.grad is not None]
            settings = dict(group)
            for key in self.live_settings:
                if key in group and (traced or not isinstance(group[key], tuple | list)):
                    settings[key] = live_setting(group, key) if traced else float(group[key])
            fills = self.initial_state(settings)
            if traced:
                if self.elementwise:
                    setting_up(partial(self._prepare_state, params, fills))
                else:  # the rule may add to the new state, so the compiler must see a change
                    with untraced():
                        self._prepare_state(params, fills)
                states = [self.state.get(p, {}) for p in params]
                for count in [state["step"] for state in states if "step" in state]:
                    count += 1
                added = self._step_traced(params, [p.grad for p in params], states, settings)
                for p, entries in zip(params, added, strict=True):
                    self._keep(p, entries)
            elif (self.elementwise or replayer) and self._has_buckets(index, params, fills):
                for bucket in self._flat.buckets(index):
                    if replayer and bucket.replayed(replayer, self, settings):
                        continue
                    run_fallible_ops()
                    if self.elementwise:
                        quiet.copy().run(bucket.step, self, settings)
                    else:
                        quiet.copy().run(self._step_each, bucket.params, settings)
            else:
                run_fallible_ops()
                self._prepare_state(params, fills)
                quiet.copy().run(self._step_each, params, settings)
        return loss

    def _has_buckets(self, group: int, params: list[Tensor], fills: Mapping[str, float]) -> bool:
        """Bring a group's buckets up to date, if its parameters can be updated all at once."""
        if not self._flat.is_current(group, params, self.state, fills):
            self._prepare_state(params, fills)
            state = [self.state[p][key] for p in params for key in fills]
            if share_memory(params) or not can_move(state):
                return False
            self._flat.build(group, params, self.state, fills)
        return True

    def _check_loop(self, steps: int) -> None:
        """Warn of a training loop whose calls are missing or out of order."""
        params = self._listed_params()
        if any(p.grad is not None for p in params):
            self._flat._checked_steps = steps + 1
            advice.check_gradients(params, first=not steps)
        elif not steps and self._flat._was_zeroed and any(p.requires_grad for p in params):
            self._flat._checked_steps = 2
            advice.warn(
                "step() changed nothing, as no parameter has a gradient. The order is zero_grad(), "
                "backward(), step(), with an optimiser made from this very model's parameters()."
            )

    def _prepare_state(self, params: list[Tensor], fills: Mapping[str, float]) -> None:
        """Make the state that is missing, and follow a parameter that has changed its dtype."""
        for p, (key, fill) in itertools.product(params, fills.items()):
            shape, dtype = _layout(key, p)
            old = self.state[p].get(key)
            new = constant(np.full(shape, fill, dtype)) if old is None else old
            self.state[p][key] = as_tensor(new, dtype)

    def _run_rule(self, param: Any, grad: Any, state: State, settings: Group) -> State:
        """Run ``update``, and return the entries that it added to the state."""
        after = dict(state)
        result = self.update(param, grad, after, settings)  # type: ignore[func-returns-value]
        if result is not None and result is not param:
            raise TypeError("update() returns nothing. It changes param in place: param -= ...")
        added = {}
        for key, value in after.items():
            if key not in state:
                added[key] = value
            elif value is not state[key]:  # ``state[key] = ...`` counts as a write
                if key == "step":
                    raise ValueError('update() must not change state["step"]: it counts by itself.')
                state[key][...] = value
        return added

    def _keep(self, p: Tensor, added: State) -> None:
        for key, value in added.items():
            self.state[p][key] = tensor(value, np.float64 if type(value) is float else None)

    @no_grad()
    def _step_traced(self, params: Any, grads: Any, states: Any, settings: Group) -> list[State]:
        """The rule as ops on Tensors. Return the entries that the rule adds to each state."""
        added = []
        for p, grad, state in zip(params, grads, states, strict=True):
            dtype = working_dtype(p)
            new = p.astype(dtype)
            added.append(self._run_rule(new, grad.astype(dtype).clone(), state, settings))
            if new is not p:
                assign(p, new)
            if self.elementwise:  # in compiled code this joins the rule's own loop
                flush_subnormals(x for key, x in state.items() if key != "step")
        return added

    def _step_each(self, params: list[Tensor], settings: Group) -> None:
        for p in params:
            state: State = {key: writable(value) for key, value in self.state.get(p, {}).items()}
            if "step" in state:
                state["step"] += 1
                state["step"] = state["step"].item()
            # These are copies, as the last graph still holds the old values.
            new, grad = (np.array(x._array, working_dtype(p)) for x in (p, p.grad))
            self._keep(p, self._run_rule(new, grad, state, settings))
            store(p, new.astype(p.dtype, copy=False))

    # Saving and showing

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state and the settings, with parameters numbered in order.

        Under ``python -m tinygrad_mlp`` the state is the optimiser's own, as in PyTorch.
        """
        if trace := active_trace.get():
            trace.escape("it reads the optimiser's settings with state_dict()")
        numbers = {p: i for i, p in enumerate(self._listed_params())}
        states = {i: self.state[p] for p, i in numbers.items() if self.state.get(p)}
        return {
            "state": states if stands_in_for_torch() else _copied(states),
            "param_groups": [
                _copied({**group, "params": [numbers[p] for p in group["params"]]})
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take over what ``state_dict()`` gave. If it does not fit, nothing changes."""
        if not {"state", "param_groups"} <= set(state_dict):
            raise ValueError('An optimiser\'s state dict has the keys "state" and "param_groups".')
        saved = _copied(list(state_dict["param_groups"]))
        sizes = [[len(group["params"]) for group in gs] for gs in (saved, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"The state dict has groups of {sizes[0]} parameters, the optimiser of {sizes[1]}."
            )
        given = {int(number): state for number, state in state_dict["state"].items()}
        states: dict[Tensor, State] = {}
        for group, own in zip(saved, self.param_groups, strict=True):
            if missing := [key for key in self.defaults if key not in group]:
                raise ValueError(
                    f"The state dict lacks the settings {missing}. "
                    f"Is it from another optimiser than {type(self).__name__}?"
                )
            self.check_settings(group)
            fills = self.initial_state(group)
            for number, p in zip(group["params"], own["params"], strict=True):
                if number in given:
                    states[p] = _loaded(given[number], p, fills)
        for group, own in zip(saved, self.param_groups, strict=True):
            tuples = {k: tuple(v) for k, v in group.items() if isinstance(own.get(k), tuple)}
            own.update(group | tuples, params=own["params"])
        self.state.clear()
        self.state.update(states)

    def _listed_params(self) -> list[Tensor]:
        return [p for group in self.param_groups for p in group["params"]]

    def __repr__(self) -> str:
        lines = [
            f"  group {i} ({len(group['params'])} tensors): "
            + ", ".join(f"{k}={v!r}" for k, v in group.items() if not k.startswith("param"))
            for i, group in enumerate(self.param_groups)
        ]
        return "\n".join([f"{type(self).__name__}(", *lines, ")"])


def _ordered(params: Iterable[Any]) -> list[Any]:
    if isinstance(params, set | frozenset):
        raise TypeError("Parameters must come in a fixed order, which a set lacks. Use a list.")
    return list(params)


def _plain(setting: Any) -> Any:
    """A NumPy scalar would widen float32 arithmetic, and JSON cannot hold it."""
    return setting.item() if isinstance(setting, np.generic) else setting


def _copied(tree: Any) -> Any:
    with no_grad():
        return map_leaves(lambda x: x.clone() if isinstance(x, Tensor) else _plain(x), tree)


def _loaded(saved: State, p: Tensor, fills: Mapping[str, float]) -> State:
    """A copy of one parameter's saved state."""
    state = _copied(map_leaves(lambda x: as_tensor(x) if hasattr(x, "shape") else x, saved))
    for key in fills:
        if state.get(key) is None:
            continue
        shape, dtype = _layout(key, p)
        state[key] = as_tensor(state[key], dtype)
        if state[key].shape != shape:
            raise ValueError(
                f"The saved {key!r} has shape {state[key].shape}, but must have {shape}. "
                "Is the state dict from another model?"
            )
    return state


def _layout(key: str, p: Tensor) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and dtype of an entry in the state of ``p``."""
    return ((), np.dtype(np.float64)) if key == "step" else (p.shape, working_dtype(p))
