"""Plots of training, with matplotlib. Each draws on ``ax``, or on new axes, and returns them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.nn import Module
from tinygrad_mlp.nn.modes import evaluating
from tinygrad_mlp.nn.preserving import preserved
from tinygrad_mlp.support.imports import require
from tinygrad_mlp.viz.formatting import not_finite, printable, rms
from tinygrad_mlp.viz.style import ALARM

# The palette of Okabe and Ito (2008), which people with any colour vision can tell apart.
_COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442")
_MARKERS = "os^Dv"


def _axes(ax: Any) -> Any:
    if ax is None:
        pyplot = require("matplotlib.pyplot", "plot")
        ax = pyplot.subplots(figsize=(6, 4), layout="constrained")[1]
        ax.spines[["top", "right"]].set_visible(False)
    return ax


def _plain_text(name: object) -> str:
    return printable(name).replace("$", r"\$")  # or matplotlib would read it as maths


def _legend(ax: Any, handles: list[Any], **place: Any) -> None:
    # Before 3.10, matplotlib drops an entry whose label starts with "_", so the texts come later.
    legend = ax.legend(handles, ["entry"] * len(handles), **place)
    for text, handle in zip(legend.get_texts(), handles, strict=True):
        text.set_text(handle.get_label())


def plot_history(history: Mapping[str, Sequence[float]], ax: Any = None) -> Any:
    """Plot values by epoch. ``val_name`` is dashed, in the colour of ``name``.

    Losses go on the left axis, and metrics on the right. The learning rate, whose scale is its
    own, is drawn only if there is nothing else.
    """
    names = [name for name in history if name != "lr"] or list(history)
    if not names:
        raise ValueError("The history is empty: there is nothing to plot.")
    ax = _axes(ax)
    quantities = list(dict.fromkeys(name.removeprefix("val_") for name in names))
    left = [quantity for quantity in quantities if "loss" in quantity] or quantities[:1]
    right = [quantity for quantity in quantities if quantity not in left]
    twin = ax.twinx() if right else None
    lines = []
    for name in sorted(names, key=lambda name: quantities.index(name.removeprefix("val_"))):
        quantity, values = name.removeprefix("val_"), np.asarray(history[name], np.float64)
        lines += (ax if quantity in left or twin is None else twin).plot(
            np.arange(1, len(values) + 1),
            values,
            color=_COLORS[quantities.index(quantity) % len(_COLORS)],
            linestyle="-" if name == quantity else "--",
            marker="." if len(values) < 30 else "",
            label=_plain_text(name),
        )
    losses = np.concatenate([line.get_ydata() for line in lines if line.axes is ax])
    if losses.size and losses.min() > 0 and losses.max() > 50 * losses.min():
        ax.set_yscale("log")
    ax.set(xlabel="epoch", ylabel=_plain_text(", ".join(left)))
    ax.xaxis.get_major_locator().set_params(integer=True)
    if twin is not None:
        twin.set_ylabel(_plain_text(", ".join(right)))
        twin.spines["top"].set_visible(False)
    _legend(
        ax,
        lines,
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        ncols=min(len(quantities), 3),
        frameon=False,
    )
    return ax


def plot_gradient_flow(model: Module, ax: Any = None) -> Any:
    """Plot the size of each layer's gradient after ``backward()``, to see it vanish or explode."""
    gradients = {
        name: parameter.grad._array
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }
    if not gradients:
        raise ValueError("No parameter has a gradient yet. Call loss.backward() first.")
    ax = _axes(ax)
    layers: dict[str, int] = {}
    series: dict[str, dict[int, np.ndarray]] = {}
    for name, gradient in gradients.items():
        layer, _, role = name.rpartition(".")
        series.setdefault(role, {})[layers.setdefault(layer, len(layers))] = gradient
    lines = []
    for i, (role, arrays) in enumerate(series.items()):
        sizes = [math.nan if not_finite(a) else rms(a) or math.nan for a in arrays.values()]
        look = {"color": _COLORS[i % len(_COLORS)], "marker": _MARKERS[i % len(_MARKERS)]}
        lines += ax.plot(list(arrays), sizes, label=_plain_text(role), markersize=4, **look)
    # A log scale has no place for these, so they go on its edges.
    extremes = ("NaN or inf", 1, not_finite), ("zero", 0, lambda a: not a.any())
    for label, height, test in extremes:
        places = [x for arrays in series.values() for x, array in arrays.items() if test(array)]
        if places:
            look = {"color": ALARM, "transform": ax.get_xaxis_transform(), "label": label}
            lines += ax.plot(places, [height] * len(places), "vX"[height], clip_on=False, **look)
    ax.set(xlabel="layer", ylabel="gradient size (rms)", yscale="log")
    ticks = list(layers.items())[:: math.ceil(len(layers) / 20)]
    slant = {"rotation": 45, "ha": "right"} if max(map(len, layers)) > 3 else {}
    ax.set_xticks([x for _, x in ticks], [_plain_text(name) for name, _ in ticks], **slant)
    ax.grid(axis="y", alpha=0.3)
    _legend(ax, lines, frameon=False)
    return ax


def plot_decision_boundary(
    model: Callable[..., Any],
    X: Any,
    y: Any,
    ax: Any = None,
    *,
    threshold: float | None = None,
    resolution: int = 200,
) -> Any:
    """Shade the plane by the class that ``model`` chooses, under points ``X`` with labels ``y``.

    Several outputs are a score for each class. One output chooses the higher of two labels when it
    is above ``threshold``: by default 0.5 if it stays within [0, 1], and otherwise 0.
    """
    points = as_tensor(X)._array.astype(np.float64)
    labels = np.asarray(y._array if isinstance(y, Tensor) else y)
    if labels.ndim == 2:
        labels = labels.argmax(1) if labels.shape[1] > 1 else labels[:, 0]
    if points.ndim != 2 or points.shape[1] != 2 or labels.shape != points.shape[:1]:
        raise ShapeError(
            "A decision boundary needs X of shape (n, 2) and n labels, not "
            f"{points.shape} and {labels.shape}."
        )
    low, high = np.nanmin(points, 0), np.nanmax(points, 0)
    margin = np.where(high > low, (high - low) / 10, 1)
    xs, ys = np.meshgrid(*np.linspace(low - margin, high + margin, resolution).T)
    with preserved(model), evaluating(model):
        grid = as_tensor(np.c_[xs.ravel(), ys.ravel()])
        scores = as_tensor(model(grid))._array.reshape(*xs.shape, -1).astype(np.float64)
    if scores.shape[-1] == 1:
        if threshold is None:
            threshold = 0.5 if scores.min() >= 0 and scores.max() <= 1 else 0.0
        scores = np.concatenate([np.full_like(scores, threshold), scores], axis=-1)

    ax = _axes(ax)
    classes = np.unique(labels).tolist()
    by_number = set(classes) <= set(range(scores.shape[-1]))
    for k in range(scores.shape[-1]):
        lead = scores[..., k] - np.delete(scores, k, -1).max(-1)
        if lead.max() > 0:
            ax.contourf(xs, ys, lead, [0, np.inf], colors=[_COLORS[k % len(_COLORS)]], alpha=0.2)
        if lead.max() > 0 > lead.min():
            ax.contour(xs, ys, lead, [0], colors="#55616e", linewidths=0.8)
    dots = []
    for i, label in enumerate(classes):
        k = int(label) if by_number else i
        look = {"color": _COLORS[k % len(_COLORS)], "marker": _MARKERS[k % len(_MARKERS)], "s": 20}
        mine = points[labels == label].T
        dots.append(ax.scatter(*mine, edgecolors="white", lw=0.4, label=_plain_text(label), **look))
    across, up = map(_plain_text, getattr(X, "columns", ("x₁", "x₂")))
    ax.set(xlabel=across, ylabel=up)
    _legend(ax, dots, loc="upper right")
    return ax
