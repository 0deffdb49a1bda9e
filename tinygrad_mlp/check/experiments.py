"""Experiments with finite differences. Each returns data, and has a table and a plot."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_mlp.check.complex_step import NotAnalytic, on_complex
from tinygrad_mlp.check.numeric.flat_function import EPS, Subject, norm, weights
from tinygrad_mlp.check.numeric.slopes import Line, judge
from tinygrad_mlp.check.subjects import subject_of
from tinygrad_mlp.check.tables import Table
from tinygrad_mlp.support.imports import require

METHODS = ("forward", "central", "richardson", "complex")


class _Ray:
    """A weighted sum of the outputs, along a random direction from the inputs."""

    def __init__(self, subject: Subject, dtype: Any = np.float64) -> None:
        rng = np.random.default_rng(0)
        self.subject, subject.dtype = subject, dtype
        self.point = subject.at(subject.x)
        if not np.isfinite(self.point.y).all():
            raise ValueError("The result is NaN or infinite at these inputs. See tg.explain.")
        size = self.point.y.size
        self.u = weights(rng, size) if size > 1 else np.ones(size)
        self.gradient, self.noise = subject.pullback(self.point, self.u)
        self.direction = weights(rng, subject.x.size)
        self.direction /= norm(self.direction)
        self.slope = float(self.gradient @ self.direction)
        # One direction can be nearly level by chance, so errors are relative to the usual slope.
        self.usual = norm(self.gradient * self.direction) or 1.0

    def change(self, h: float, direction: np.ndarray | None = None) -> float:
        """How far the sum moves in a step of ``h``."""
        x = self.point.x + h * (self.direction if direction is None else direction)
        return float(self.u @ (self.subject.at(x).y - self.point.y))

    def central(self, h: float) -> float:
        """The central difference."""
        return (self.change(h) - self.change(-h)) / (2 * h)

    def errors(self, estimate: Callable[[float], float], steps: np.ndarray) -> np.ndarray:
        """The relative difference between each step's estimate and the gradient."""
        return abs(np.array([estimate(h) for h in steps]) - self.slope) / self.usual


def _steps(steps: Sequence[float] | None, default: np.ndarray) -> np.ndarray:
    chosen = default if steps is None else np.array(steps, np.float64)
    if chosen.ndim != 1 or not chosen.size or not (np.isfinite(chosen) & (chosen > 0)).all():
        raise ValueError("steps must be a list of positive numbers.")
    return chosen


class _Experiment:
    """The result of an experiment, which prints as its table."""

    table: Any

    def __repr__(self) -> str:
        return repr(self.table)

    def _repr_html_(self) -> str:
        return self.table._repr_html_()


def _draw(ax: Any, x: Any, curves: Mapping[str, np.ndarray], **labels: str) -> Any:
    if ax is None:
        pyplot = require("matplotlib.pyplot", "plot")
        ax = pyplot.subplots(figsize=(6, 4), layout="constrained")[1]
    for (name, y), marker in zip(curves.items(), "os^D", strict=False):
        ax.plot(x, np.where(y > 0, y, np.nan), marker=marker, markersize=3.5, label=name)
    ax.set(yscale="log", **labels)
    ax.grid(alpha=0.3)
    ax.legend(frameon=False)
    return ax


@dataclass(repr=False)
class Sweep(_Experiment):
    """The relative error of some finite differences, at each of ``steps``."""

    steps: np.ndarray
    errors: dict[str, np.ndarray]
    #: Why there is no complex step, if there is none.
    refusal: str = ""

    @property
    def best(self) -> dict[str, tuple[float, float]]:
        """The best step of each curve, and its error."""
        at = {name: np.nan_to_num(e, nan=np.inf).argmin() for name, e in self.errors.items()}
        return {name: (float(self.steps[i]), float(self.errors[name][i])) for name, i in at.items()}

    @property
    def table(self) -> Table:
        """One row for each step."""
        rows = list(zip(self.steps, *self.errors.values(), strict=True))
        return Table(("step", *self.errors), rows, self.refusal)

    def plot(self, ax: Any = None) -> Any:
        """Plot error against step, on ``ax`` or on new axes, and return them."""
        curves = {name: np.maximum(e, EPS / 2) for name, e in self.errors.items()}
        return _draw(ax, self.steps, curves, xscale="log", xlabel="step", ylabel="relative error")


def step_sweep(
    fn: Callable[..., Any],
    inputs: Any = (),
    steps: Sequence[float] | None = None,
    methods: Sequence[str] | None = None,
    *,
    grad: Callable[..., Any] | None = None,
) -> Sweep:
    """The error of each kind of finite difference against the step, along a random direction.

    ``fn``, ``inputs`` and ``grad`` are as for ``gradcheck``. The methods are "forward", "central",
    "richardson" and "complex". If the function is not analytic, the last is left out and
    ``refusal`` says why; asking for it by name then raises ``NotAnalytic``.
    """
    sizes = _steps(steps, np.logspace(-1, -15, 29))
    chosen = METHODS if methods is None else [methods] if isinstance(methods, str) else methods
    if not chosen or not set(chosen) <= set(METHODS):
        raise ValueError(f"methods must be some of {METHODS}, not {methods!r}.")
    with subject_of(fn, inputs, grad) as subject:
        ray, refusal = _Ray(subject), ""
        estimates: dict[str, Callable[[float], float]] = {
            "forward": lambda h: ray.change(h) / h,
            "central": ray.central,
            "richardson": lambda h: (4 * ray.central(h / 2) - ray.central(h)) / 3,
        }
        try:
            if "complex" in chosen:
                f = on_complex(subject, ray.point, ray.direction)
                estimates["complex"] = lambda h: (
                    ray.u @ f(subject.x + 1j * h * ray.direction).imag / h
                )
        except NotAnalytic as error:
            if methods is not None:
                raise
            refusal = str(error)
        errors = {name: ray.errors(estimates[name], sizes) for name in chosen if name in estimates}
    return Sweep(sizes, errors, refusal)


@dataclass(repr=False)
class Taylor(_Experiment):
    """How fast ``f(x + hv) - f(x) - h g·v`` shrinks: as h² if the gradient is right, else as h."""

    steps: np.ndarray
    #: ``|f(x + hv) - f(x)|``
    change: np.ndarray
    remainder: np.ndarray
    #: The remainder's power of h, from the shortest steps that rounding has not reached.
    #: It is infinite if there are none, as for a linear function with the right gradient.
    slope: float

    @property
    def table(self) -> Table:
        """One row for each step."""
        rows = list(zip(self.steps, self.change, self.remainder, strict=True))
        note = f"slope {self.slope:.2f} (2 or more for a right gradient, 1 for a wrong one)"
        return Table(("step", "change", "remainder"), rows, note)

    def plot(self, ax: Any = None) -> Any:
        """Plot the change and the remainder against the step, and return the axes."""
        curves = {"change": self.change, f"remainder (slope {self.slope:.2f})": self.remainder}
        return _draw(ax, self.steps, curves, xscale="log", xlabel="step", ylabel="size")


def taylor_test(
    fn: Callable[..., Any],
    inputs: Any = (),
    steps: Sequence[float] | None = None,
    *,
    grad: Callable[..., Any] | None = None,
) -> Taylor:
    """The slope of the Taylor remainder. The arguments are as for ``step_sweep``."""
    sizes = np.unique(_steps(steps, np.logspace(-1, -9, 17)))[::-1]
    if sizes.size < 2:
        raise ValueError("A slope needs at least two different steps.")
    with subject_of(fn, inputs, grad) as subject:
        ray = _Ray(subject)
        change = np.array([ray.change(h) for h in sizes])
    remainder = abs(change - sizes * ray.slope)
    clear = np.flatnonzero(remainder > 100 * (ray.noise + EPS * sizes * ray.usual))[-4:]
    slope = np.inf if np.isfinite(remainder).any() else np.nan
    if clear.size > 1:
        slope = np.polyfit(np.log(sizes[clear]), np.log(remainder[clear]), 1)[0]
    return Taylor(sizes, abs(change), remainder, float(slope))


@dataclass(repr=False)
class Precision(Sweep):
    """The error of central differences in float32 and in float64."""

    #: How far the gradient itself, computed in float32, is from that in float64.
    gradient_error: float = 0.0

    @property
    def table(self) -> Table:
        """One row for each step."""
        table = super().table
        table.note = f"The float32 gradient itself is off by {self.gradient_error:.1e}."
        return table


def _relative(rough: np.ndarray, exact: np.ndarray) -> float:
    return float(np.linalg.norm(rough - exact)) / (norm(exact) or 1.0)


def precision_sweep(
    fn: Callable[..., Any],
    inputs: Any = (),
    steps: Sequence[float] | None = None,
    *,
    grad: Callable[..., Any] | None = None,
) -> Precision:
    """Central differences in float32 against float64. The arguments are as for ``step_sweep``."""
    sizes, errors, gradients = _steps(steps, np.logspace(0, -12, 25)), {}, []
    with subject_of(fn, inputs, grad) as subject:
        for dtype in ("float32", "float64"):
            ray = _Ray(subject, dtype)
            errors[dtype] = ray.errors(ray.central, sizes)
            gradients.append(ray.gradient)
    return Precision(sizes, errors, gradient_error=_relative(*gradients))


@dataclass(repr=False)
class ByLayer(_Experiment):
    """For each layer: the size of its gradient, and two relative errors."""

    layers: list[str]
    norms: np.ndarray
    #: Of the gradient against the best finite difference, along a random direction.
    errors: np.ndarray
    #: Of the gradient computed in float32 against that in float64.
    float32_errors: np.ndarray

    @property
    def table(self) -> Table:
        """One row for each layer."""
        rows = list(zip(self.layers, self.norms, self.errors, self.float32_errors, strict=True))
        return Table(("layer", "gradient norm", "error", "float32 error"), rows)

    def plot(self, ax: Any = None) -> Any:
        """Plot both errors by layer, and return the axes."""
        curves = {
            "against finite differences": np.maximum(self.errors, EPS / 2),
            "float32 against float64": self.float32_errors,
        }
        places = np.arange(len(self.layers))
        ax = _draw(ax, places, curves, xlabel="layer", ylabel="relative error of the gradient")
        names = [name.replace("$", r"\$") for name in self.layers]  # or it would be read as maths
        every = len(names) // 20 + 1
        slant = {"rotation": 45, "ha": "right"} if max(map(len, names)) > 3 else {}
        ax.set_xticks(places[::every], names[::every], **slant)
        return ax


def error_by_layer(
    fn: Callable[..., Any], inputs: Any = (), *, grad: Callable[..., Any] | None = None
) -> ByLayer:
    """The gradient's error in each layer of a Module, or in each input of a function.

    A wrong rule spoils every layer before it and none after it, so the jump shows where it is.
    """
    with subject_of(fn, inputs, grad) as subject:
        rough = _Ray(subject, np.float32).gradient
        ray = _Ray(subject)
        spans: dict[str, list[np.ndarray]] = {}
        for variable in subject.variables:
            elements = np.arange(variable.span.start, variable.span.stop)
            spans.setdefault(variable.name.rpartition(".")[0] or variable.name, []).append(elements)
        layers = [np.concatenate(parts) for parts in spans.values()]
        return ByLayer(
            list(spans),
            np.array([norm(ray.gradient[layer]) for layer in layers]),
            np.array([_layer_error(ray, layer) for layer in layers]),
            np.array([_relative(rough[layer], ray.gradient[layer]) for layer in layers]),
        )


def _layer_error(ray: _Ray, elements: np.ndarray) -> float:
    direction = np.zeros_like(ray.direction)
    direction[elements] = ray.direction[elements] / (norm(ray.direction[elements]) or 1.0)
    line = Line(lambda h: np.array([ray.change(h, direction)]), np.array([ray.noise]), 1e-12, 0.1)
    claim, usual = np.array([ray.gradient @ direction]), norm(ray.gradient * direction)
    slope = judge(line, claim, np.zeros(1), np.array([usual])).slope[0]
    return float(abs(slope - claim[0]) / (max(usual, abs(slope)) or 1.0))
