"""The first-order optimisers, but for Adam's family. Each is one rule, for arrays and Tensors.

Scalars are combined before they meet an array, so that each element costs as little as it can.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict, Unpack

import numpy as np

from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.functions.construction import tensor
from tinygrad_mlp.optim.optimizer import Group, Optimizer, State

_NOT_NEGATIVE = ("lr", "momentum", "weight_decay", "eps", "alpha", "lr_decay", "momentum_decay")


class Hints(TypedDict, total=False):
    """PyTorch's choices of how to run a rule. They have no effect; the last must be False."""

    foreach: bool | None
    fused: bool | None
    capturable: bool
    differentiable: bool


_HINTS = frozenset(Hints.__optional_keys__)


class FirstOrder(Optimizer):
    """What the built-in rules share: the checks of their arguments."""

    #: The state that PyTorch saves as one number. Each element keeps it alike, to stay elementwise.
    _numbers: tuple[str, ...] = ()

    def __init__(self, params: Iterable[Any], defaults: Group, hints: Hints | None = None) -> None:
        name, hints = type(self).__name__, hints or {}
        if unknown := hints.keys() - _HINTS:
            raise TypeError(f"{name} got an unexpected keyword argument {min(unknown)!r}.")
        if hints.get("differentiable"):
            raise NotImplementedError(
                f"{name}'s step is not differentiable. Write it with ops, and use functional_call."
            )
        super().__init__(params, defaults)

    def check_settings(self, group: Group) -> None:
        """Refuse negative settings, and averages that never forget."""
        for key in (*_NOT_NEGATIVE, "initial_accumulator_value"):
            if key in self.defaults and not group[key] >= 0:
                raise ValueError(f"{type(self).__name__} needs {key} >= 0, not {group[key]}.")
        betas = group["betas"] if "betas" in self.defaults else (0, 0)
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers from 0 to below 1, not {betas}.")

    def state_dict(self) -> dict[str, Any]:
        """The state and the settings, with one number for what all elements have in common."""
        saved = super().state_dict()
        for i, key in itertools.product(saved["state"], self._numbers):
            state = saved["state"][i]
            saved["state"][i] = {**state, key: state[key].flatten()[:1].sum()}
        return saved

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take over what ``state_dict()`` gave. If it does not fit, nothing changes."""
        states = {number: dict(state) for number, state in state_dict.get("state", {}).items()}
        for state, key in itertools.product(states.values(), self._numbers):
            if key in state:
                state[key] = as_tensor(state[key]).expand(
                    max(map(np.shape, state.values()), key=len)
                )
        super().load_state_dict({**state_dict, "state": states} if states else state_dict)


def _has_momentum(group: Group) -> bool:
    """A momentum that a scheduler cycles is a Tensor in compiled code, and never 0."""
    return isinstance(group["momentum"], Tensor) or bool(group["momentum"])


def downhill(param: Any, grad: Any, group: Group) -> Any:
    """The gradient of what is minimised, the weight penalty included."""
    if group["maximize"]:
        grad *= -1
    if group["weight_decay"] and not group.get("decoupled_weight_decay"):
        grad += group["weight_decay"] * param
    return grad


class SGD(FirstOrder):
    """Gradient descent, ``w ← w − lr · ∂L/∂w``, with momentum if asked."""

    elementwise = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        **hints: Unpack[Hints],
    ) -> None:
        defaults = dict(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay)
        super().__init__(params, dict(defaults, nesterov=nesterov, maximize=maximize), hints)

    def check_settings(self, group: Group) -> None:
        """Refuse negative settings, and Nesterov's method without plain momentum."""
        super().check_settings(group)
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ValueError("nesterov=True needs momentum > 0 and dampening=0.")

    def initial_state(self, group: Group) -> dict[str, float]:
        """The velocity, if there is momentum. Dampening needs to know the first step."""
        if not _has_momentum(group):
            return {}
        return {"step": 0, "momentum_buffer": 0} if group["dampening"] else {"momentum_buffer": 0}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take over what ``state_dict()`` gave, here or in PyTorch, which keeps no count."""
        super().load_state_dict(state_dict)
        for group in self.param_groups:
            for p in group["params"] if "step" in self.initial_state(group) else ():
                if self.state[p].get("momentum_buffer") is not None:
                    self.state[p].setdefault("step", tensor(1, np.float64))

    def update(self, param: Any, grad: Any, state: State, group: Group) -> None:
        """One step."""
        grad = downhill(param, grad, group)
        if _has_momentum(group):
            momentum = group["momentum"]
            if group["dampening"]:  # the first gradient is not dampened
                grad *= 1 - group["dampening"] * np.minimum(state["step"] - 1, 1)
            velocity = state["momentum_buffer"]
            velocity *= momentum
            velocity += grad
            grad = grad + momentum * velocity if group["nesterov"] else velocity
        param -= group["lr"] * grad


class ASGD(FirstOrder):
    """Descent at a falling rate. ``state["ax"]`` averages the weights from step ``t0`` on."""

    elementwise = True
    _numbers = ("eta", "mu")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **hints: Unpack[Hints],
    ) -> None:
        defaults = dict(lr=lr, lambd=lambd, alpha=alpha, t0=t0, weight_decay=weight_decay)
        super().__init__(params, dict(defaults, maximize=maximize), hints)

    def initial_state(self, group: Group) -> dict[str, float]:
        """The count, the next step's rate and its share in the average, and the average."""
        return {"step": 0, "eta": 0, "mu": 1, "ax": 0}

    def update(self, param: Any, grad: Any, state: State, group: Group) -> None:
        """One step."""
        grad, lr, step = downhill(param, grad, group), group["lr"], state["step"]
        rate = state["eta"]
        rate += lr * np.maximum(2 - step, 0)  # it starts at lr
        grad += group["lambd"] * param
        param -= rate * grad
        state["ax"] += (param - state["ax"]) * state["mu"]
        state["eta"] = lr / (1 + group["lambd"] * lr * step) ** group["alpha"]
        state["mu"] = 1 / np.maximum(step - group["t0"], 1)


class RMSprop(FirstOrder):
    """Steps along the gradient, over its running root mean square."""

    elementwise = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
        **hints: Unpack[Hints],
    ) -> None:
        defaults = dict(lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum)
        super().__init__(params, dict(defaults, centered=centered, maximize=maximize), hints)

    def initial_state(self, group: Group) -> dict[str, float]:
        """The count, the running mean square, and what the options need."""
        options = {"momentum_buffer": _has_momentum(group), "grad_avg": group["centered"]}
        return {"step": 0, "square_avg": 0} | {key: 0 for key, used in options.items() if used}

    def update(self, param: Any, grad: Any, state: State, group: Group) -> None:
        """One step."""
        grad = downhill(param, grad, group)
        square = state["square_avg"]
        square *= group["alpha"]
        square += grad * (1 - group["alpha"]) * grad
        if group["centered"]:
            mean = state["grad_avg"]
            mean += (1 - group["alpha"]) * (grad - mean)
            square = np.maximum(square - mean * mean, 0)  # rounding can take it below zero
        grad /= np.sqrt(square) + group["eps"]
        if _has_momentum(group):
            velocity = state["momentum_buffer"]
            velocity *= group["momentum"]
            velocity += grad
            grad = velocity
        param -= group["lr"] * grad


class Adagrad(FirstOrder):
    """Steps along the gradient, over the root of all its squares so far (Duchi et al., 2011)."""

    elementwise = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        **hints: Unpack[Hints],
    ) -> None:
        defaults = dict(lr=lr, lr_decay=lr_decay, weight_decay=weight_decay, eps=eps)
        defaults.update(initial_accumulator_value=initial_accumulator_value, maximize=maximize)
        super().__init__(params, defaults, hints)

    def initial_state(self, group: Group) -> dict[str, float]:
        """The count, and the sum of squares."""
        return {"step": 0, "sum": group["initial_accumulator_value"]}

    def update(self, param: Any, grad: Any, state: State, group: Group) -> None:
        """One step."""
        grad = downhill(param, grad, group)
        state["sum"] += grad * grad
        grad /= np.sqrt(state["sum"]) + group["eps"]
        grad *= group["lr"] / (1 + (state["step"] - 1) * group["lr_decay"])
        param -= grad


class Adadelta(FirstOrder):
    """Scales the gradient by the running sizes of past steps and gradients (Zeiler, 2012)."""

    elementwise = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **hints: Unpack[Hints],
    ) -> None:
        defaults = dict(lr=lr, rho=rho, eps=eps, weight_decay=weight_decay, maximize=maximize)
        super().__init__(params, defaults, hints)

    def check_settings(self, group: Group) -> None:
        """Refuse negative settings, and a ``rho`` that is no share."""
        super().check_settings(group)
        if not 0 <= group["rho"] <= 1:
            raise ValueError(f"Adadelta needs rho from 0 to 1, not {group['rho']}.")

    def initial_state(self, group: Group) -> dict[str, float]:
        """The count, and the running mean squares of the gradient and of the step."""
        return {"step": 0, "square_avg": 0, "acc_delta": 0}

    def update(self, param: Any, grad: Any, state: State, group: Group) -> None:
        """One step."""
        grad, rho, eps = downhill(param, grad, group), group["rho"], group["eps"]
        square, moved = state["square_avg"], state["acc_delta"]
        square *= rho
        square += grad * (1 - rho) * grad
        grad *= np.sqrt(moved + eps) / np.sqrt(square + eps)
        moved *= rho
        moved += grad * (1 - rho) * grad
        param -= group["lr"] * grad


class Rprop(FirstOrder):
    """Steps by the gradient's sign, further while that holds (Riedmiller and Braun, 1993)."""

    elementwise = True
    live_settings = ()  # lr is only the first step size

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        maximize: bool = False,
        **hints: Unpack[Hints],
    ) -> None:
        defaults = dict(lr=lr, etas=tuple(etas), step_sizes=tuple(step_sizes), maximize=maximize)
        super().__init__(params, defaults, hints)

    def check_settings(self, group: Group) -> None:
        """Refuse a negative rate, and factors that do not shrink and grow."""
        super().check_settings(group)
        if len(group["etas"]) != 2 or not 0 < group["etas"][0] < 1 < group["etas"][1]:
            raise ValueError(f"Rprop needs 0 < etas[0] < 1 < etas[1], not {group['etas']}.")

    def initial_state(self, group: Group) -> dict[str, float]:
        """The count, the last gradient, and each element's step size."""
        return {"step": 0, "prev": 0, "step_size": group["lr"]}

    def update(self, param: Any, grad: Any, state: State, group: Group) -> None:
        """One step. Where the sign has turned, it only shrinks the next one."""
        grad = -grad if group["maximize"] else grad
        (shrink, grow), size = group["etas"], state["step_size"]
        trend = grad * state["prev"]
        size = np.where(trend > 0, size * grow, np.where(trend < 0, size * shrink, size))
        state["step_size"] = np.clip(size, *group["step_sizes"])
        state["prev"] = grad * (trend >= 0)
        param -= np.sign(state["prev"]) * state["step_size"]
