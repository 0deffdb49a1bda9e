"""Adam and its family: steps along the gradient's running mean, scaled by its running size."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Unpack

import numpy as np

from tinygrad_mlp.optim.optimizer import Group, State
from tinygrad_mlp.optim.rules import FirstOrder, Hints, downhill


def _update_averages(param: Any, grad: Any, state: State, group: Group) -> None:
    """Decay the weights, and add the gradient to the running means of itself and of its square.

    ``grad`` is scratch space: a step makes no new arrays, and stays in the cache.
    """
    (beta1, beta2), mean, square = group["betas"], state["exp_avg"], state["exp_avg_sq"]
    if group["weight_decay"] and group["decoupled_weight_decay"]:
        param *= 1 - group["lr"] * group["weight_decay"]
    grad *= 1 - beta1
    mean *= beta1
    mean += grad
    grad *= (1 - beta2) ** 0.5 / (1 - beta1)
    grad *= grad
    square *= beta2
    square += grad


class Adam(FirstOrder):
    """Steps along the gradient's running mean, over its root mean square (Kingma and Ba, 2015)."""

    elementwise = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        **hints: Unpack[Hints],
    ) -> None:
        defaults = dict(lr=lr, betas=tuple(betas), eps=eps, weight_decay=weight_decay)
        defaults.update(amsgrad=amsgrad, maximize=maximize)
        super().__init__(
            params, dict(defaults, decoupled_weight_decay=decoupled_weight_decay), hints
        )

    def initial_state(self, group: Group) -> dict[str, float]:
        """The count, and the running means of the gradient and its square."""
        state: dict[str, float] = {"step": 0, "exp_avg": 0, "exp_avg_sq": 0}
        return {**state, "max_exp_avg_sq": 0} if group["amsgrad"] else state

    def update(self, param: Any, grad: Any, state: State, group: Group) -> None:
        """One step."""
        lr, (beta1, beta2) = group["lr"], group["betas"]
        mean, square = state["exp_avg"], state["exp_avg_sq"]
        _update_averages(param, downhill(param, grad, group), state, group)
        if group["amsgrad"]:
            square = state["max_exp_avg_sq"] = np.maximum(state["max_exp_avg_sq"], square)

        # Both averages start at zero. The corrections for that are folded into lr and eps.
        root_correction = (1 - beta2 ** state["step"]) ** 0.5
        spread = np.sqrt(square, out=grad)
        spread += group["eps"] * root_correction
        change = np.divide(mean, spread, out=grad)
        change *= lr * root_correction / (1 - beta1 ** state["step"])
        param -= change


class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly (Loshchilov and Hutter, 2019)."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        **hints: Unpack[Hints],
    ) -> None:
        settings = (lr, betas, eps, weight_decay, amsgrad)
        super().__init__(params, *settings, maximize=maximize, decoupled_weight_decay=True, **hints)


class Adamax(FirstOrder):
    """Adam with a decaying maximum in place of the root mean square (Kingma and Ba, 2015)."""

    elementwise = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **hints: Unpack[Hints],
    ) -> None:
        defaults = dict(lr=lr, betas=tuple(betas), eps=eps, weight_decay=weight_decay)
        super().__init__(params, dict(defaults, maximize=maximize), hints)

    def initial_state(self, group: Group) -> dict[str, float]:
        """The count, the running mean of the gradient, and the decaying maximum of its size."""
        return {"step": 0, "exp_avg": 0, "exp_inf": 0}

    def update(self, param: Any, grad: Any, state: State, group: Group) -> None:
        """One step."""
        grad, (beta1, beta2), mean = downhill(param, grad, group), group["betas"], state["exp_avg"]
        mean *= beta1
        mean += (1 - beta1) * grad
        state["exp_inf"] = np.maximum(state["exp_inf"] * beta2, abs(grad) + group["eps"])
        param -= mean / state["exp_inf"] * (group["lr"] / (1 - beta1 ** state["step"]))


class NAdam(FirstOrder):
    """Adam with Nesterov's momentum, which rises as training goes on (Dozat, 2016)."""

    elementwise = True
    _numbers = ("mu_product",)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        **hints: Unpack[Hints],
    ) -> None:
        defaults = dict(lr=lr, betas=tuple(betas), eps=eps, weight_decay=weight_decay)
        defaults.update(momentum_decay=momentum_decay, maximize=maximize)
        defaults.update(decoupled_weight_decay=decoupled_weight_decay)
        super().__init__(params, defaults, hints)

    def initial_state(self, group: Group) -> dict[str, float]:
        """As Adam's, and the product of the momenta so far."""
        return {"step": 0, "mu_product": 1, "exp_avg": 0, "exp_avg_sq": 0}

    def update(self, param: Any, grad: Any, state: State, group: Group) -> None:
        """One step."""
        grad, (beta1, beta2), step = downhill(param, grad, group), group["betas"], state["step"]
        decay, product = 0.96 ** group["momentum_decay"], state["mu_product"]
        now, ahead = beta1 * (1 - 0.5 * decay**step), beta1 * (1 - 0.5 * decay ** (step + 1))
        product *= now
        change = grad * (1 - now) / (1 - product)
        _update_averages(param, grad, state, group)
        change += state["exp_avg"] * ahead / (1 - product * ahead)
        change /= np.sqrt(state["exp_avg_sq"] / (1 - beta2**step)) + group["eps"]
        param -= group["lr"] * change


class RAdam(FirstOrder):
    """Adam that scales its steps only as far as it can trust the variance (Liu et al., 2020)."""

    elementwise = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        **hints: Unpack[Hints],
    ) -> None:
        defaults = dict(lr=lr, betas=tuple(betas), eps=eps, weight_decay=weight_decay)
        defaults.update(maximize=maximize, decoupled_weight_decay=decoupled_weight_decay)
        super().__init__(params, defaults, hints)

    def initial_state(self, group: Group) -> dict[str, float]:
        """The count, and the running means of the gradient and its square."""
        return {"step": 0, "exp_avg": 0, "exp_avg_sq": 0}

    def update(self, param: Any, grad: Any, state: State, group: Group) -> None:
        """One step. The first few are not scaled at all."""
        (beta1, beta2), step = group["betas"], state["step"]
        _update_averages(param, downhill(param, grad, group), state, group)
        correction = 1 - beta2**step
        longest = 2 / (1 - beta2) - 1  # how many squares the average rests on in the end, and now
        length = longest - 2 * step * beta2**step / correction
        change = state["exp_avg"] * (group["lr"] / (1 - beta1**step))
        trust = np.divide(*[(n - 4) * (n - 2) / n for n in (length, longest)])
        spread = np.sqrt(state["exp_avg_sq"]) + group["eps"]
        change *= np.where(length > 5, np.sqrt(trust * correction) / spread, 1)
        param -= change
