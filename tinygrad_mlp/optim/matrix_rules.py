"""The optimisers that treat a weight as a matrix, and not element by element."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.optim.optimizer import Group, Optimizer, State
from tinygrad_mlp.optim.rules import FirstOrder


def _root_mean_square(x: Any) -> Any:
    return np.sqrt(np.sum(x * x) / max(math.prod(x.shape), 1))


class Adafactor(Optimizer):
    """Keeps a matrix's mean squares only by row and by column (Shazeer and Stern, 2018).

    A step's size is relative to the weights' own. ``lr`` is its upper limit.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
    ) -> None:
        defaults = dict(lr=lr, beta2_decay=beta2_decay, eps=tuple(eps), d=d)
        super().__init__(params, dict(defaults, weight_decay=weight_decay, maximize=maximize))

    def check_settings(self, group: Group) -> None:
        """Refuse negative settings, averages that grow, and clipping below 1."""
        sizes = [group["lr"], group["weight_decay"], group["eps"][0] or 0, group["eps"][1]]
        if not all(size >= 0 for size in sizes):
            raise ValueError(f"Adafactor needs lr, weight_decay and both eps >= 0, not {sizes}.")
        if not (group["beta2_decay"] <= 0 and group["d"] >= 1):
            raise ValueError("Adafactor needs beta2_decay <= 0 and d >= 1.")

    def initial_state(self, group: Group) -> dict[str, float]:
        """The count. The first step adds the running means, whose shapes vary."""
        return {"step": 0}

    def update(self, param: Any, grad: Any, state: State, group: Group) -> None:
        """One step."""
        (eps, least_scale), step = group["eps"], state["step"]
        eps = float(np.finfo(param.dtype).eps) if eps is None else eps

        def running(key: str, latest: Any) -> Any:
            old = state.get(key, 0)
            state[key] = old + (latest - old) * step ** group["beta2_decay"]
            return state[key]

        square = grad * grad
        if param.ndim < 2 or 0 in param.shape:
            variance = running("variance", square)
        else:
            rows = running("row_var", np.mean(square, -1, keepdims=True))
            columns = running("col_var", np.mean(square, -2, keepdims=True))
            variance = rows * columns / np.maximum(np.mean(rows, -2, keepdims=True), eps)
        grad /= np.sqrt(np.maximum(variance, eps * eps))
        grad /= np.maximum(_root_mean_square(grad) / group["d"], 1)
        grad *= np.maximum(_root_mean_square(param), least_scale)
        grad *= np.minimum(group["lr"], step**-0.5) * (-1 if group["maximize"] else 1)
        param *= 1 - group["lr"] * group["weight_decay"]
        param -= grad


class Muon(FirstOrder):
    """Steps along the momentum, with its singular values brought near 1 (Jordan et al., 2024).

    It takes only matrices. Give biases and embeddings to another optimiser.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        defaults = dict(lr=lr, weight_decay=weight_decay, momentum=momentum, nesterov=nesterov)
        more = dict(ns_coefficients=tuple(ns_coefficients), eps=eps, ns_steps=ns_steps)
        super().__init__(params, dict(defaults, **more, adjust_lr_fn=adjust_lr_fn))

    def check_settings(self, group: Group) -> None:
        """Refuse negative settings, and parameters that are not matrices."""
        super().check_settings(group)
        if group["adjust_lr_fn"] not in (None, "original", "match_rms_adamw"):
            raise ValueError('adjust_lr_fn is None, "original" or "match_rms_adamw".')
        if len(group["ns_coefficients"]) != 3:
            raise ValueError(f"Muon needs three ns_coefficients, not {group['ns_coefficients']}.")
        for p in group["params"]:
            if isinstance(p, Tensor) and p.ndim != 2:  # a saved group has numbers instead
                raise ValueError(
                    f"Muon takes only matrices, not a parameter of shape {p.shape}. Give that to "
                    "another optimiser, such as AdamW."
                )

    def initial_state(self, group: Group) -> dict[str, float]:
        """The running mean of the gradient."""
        return {"momentum_buffer": 0}

    def update(self, param: Any, grad: Any, state: State, group: Group) -> None:
        """One step."""
        mean, momentum, (rows, columns) = state["momentum_buffer"], group["momentum"], param.shape
        mean += (1 - momentum) * (grad - mean)
        direction = grad + momentum * (mean - grad) if group["nesterov"] else mean
        if group["adjust_lr_fn"] == "match_rms_adamw":
            scale = 0.2 * max(rows, columns) ** 0.5
        else:
            scale = max(1, rows / max(columns, 1)) ** 0.5
        param *= 1 - group["lr"] * group["weight_decay"]
        param -= group["lr"] * scale * _orthogonalised(direction, group)


def _orthogonalised(x: Any, group: Group) -> Any:
    """Newton and Schulz's iteration, which applies an odd polynomial to each singular value."""
    if x.shape[0] > x.shape[1]:  # the Gram matrix is then the smaller one
        return _orthogonalised(x.T, group).T
    a, b, c = group["ns_coefficients"]
    x = x / np.maximum(np.linalg.norm(x), group["eps"])
    for _ in range(group["ns_steps"]):
        gram = x @ x.T
        x = a * x + (b * gram + c * (gram @ gram)) @ x
    return x
