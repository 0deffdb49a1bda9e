"""The complex step: ``f'(x) = Im f(x + ih) / h``, which subtracts nothing and so loses nothing."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tinygrad_mlp.check.by_hand.subject import HandWritten
from tinygrad_mlp.check.layer_names import owners
from tinygrad_mlp.check.numeric.flat_function import GraphSubject, Point, Subject
from tinygrad_mlp.ops.elementwise import abs_, astype
from tinygrad_mlp.ops.op import Array
from tinygrad_mlp.support.signatures import name_of
from tinygrad_mlp.trace.expansion import expanded
from tinygrad_mlp.trace.script import Script, on_arrays
from tinygrad_mlp.trace.steps import Step
from tinygrad_mlp.transforms.custom import Attached

_TINY = 1e-30


class NotAnalytic(ValueError):
    """The complex step cannot be used on this function."""

    def __str__(self) -> str:
        return f"The complex step needs an analytic function, but {self.args[0]}."


def on_complex(subject: Subject, point: Point, direction: np.ndarray) -> Callable[..., np.ndarray]:
    """The subject as a function of a complex vector. Raises ``NotAnalytic`` if it is none."""
    probe = point.x + 1j * _TINY * direction
    if isinstance(subject, GraphSubject):
        _replay(subject, point, probe, vet=True)
        return partial(_replay, subject, point)
    if not isinstance(subject, HandWritten):
        raise NotAnalytic("only NumPy code and tinygrad_mlp's own ops are run on complex numbers")

    def function(z: np.ndarray) -> np.ndarray:
        y = np.concatenate([y.ravel() for y in subject.outputs(z)])
        return y if subject.weighable else y.sum(keepdims=True)

    _vetted(function, [probe], name_of(subject.program.convention.fn))
    return function


def _replay(subject: GraphSubject, point: Point, z: np.ndarray, vet: bool = False) -> np.ndarray:
    trace: Any = point.trace
    moving = dict(zip(subject.tensors, subject.variables, strict=True))
    values = {v: moving[x].of(z) if x in moving else x._array for v, x in trace.inputs.items()}
    results = [trace.known(y._array) for y in point.outputs]
    reads = [escape for escape in trace.escapes if escape.value is not None]

    def run(step: Step, args: list[Array]) -> Array:
        if step.out.dtype == bool and "softplus" in owners(step.scope):  # a shortcut, not a kink
            args = [np.real(arg) for arg in args]
        if not any(map(np.iscomplexobj, args)):
            return on_arrays(step, args)
        forward = _forward(step)
        return _vetted(forward, args, f"{step.op.name} at {step.site}") if vet else forward(*args)

    found = trace.script([*results, *(read.value for read in reads)]).replay(values, run)
    for read, value in zip(reads, found[len(results) :], strict=True):
        if np.iscomplexobj(value):
            raise NotAnalytic(f"{read.reason} at {read.site}")
    return np.concatenate([np.ravel(value) for value in found[: len(results)]])


def _forward(step: Step) -> Callable[..., Array]:
    op = step.op
    if op.kinks is not None or step.out.dtype.kind != "f":
        flaw = "has kinks" if op.kinks else "makes a decision from the values"
        raise NotAnalytic(f"{op.name} at {step.site} {flaw}")
    if op.family == "custom" and not isinstance(op, Attached):
        return partial(inspect.unwrap(op.forward), **step.params)
    script = Script(list(expanded([step])), [step.out])
    return lambda *args: script.replay(dict(zip(step.args, args, strict=True)), _one_sided)[0]


def _one_sided(step: Step, args: list[Array]) -> Array:
    """Do a step from the expansion of an analytic op, which may have kinks that cancel out.

    NumPy orders complex numbers by real part first. So a maximum picks the piece that real numbers
    would, and on a tie all steps pick the same side.
    """
    if step.op is abs_:
        return np.maximum(args[0], -args[0])
    if step.op is astype and np.iscomplexobj(args[0]):
        return args[0]
    return on_arrays(step, args)


def _vetted(function: Callable[..., Array], args: list[Array], name: str) -> Array:
    """``function(*args)``, if its slope in the imaginary direction is that in the real one."""
    try:
        with warnings.catch_warnings(action="error", category=np.exceptions.ComplexWarning):
            result = function(*args)
    except (TypeError, ValueError, KeyError, np.exceptions.ComplexWarning) as error:
        raise NotAnalytic(f"{name} does not work on complex numbers") from error

    def moved(h: float) -> Array:
        return function(*[a.real + h / _TINY * a.imag if np.iscomplexobj(a) else a for a in args])

    slope, size = np.imag(result) / _TINY, np.nanmax(abs(np.real(result)), initial=0)
    for h in (1e-5, 1e-7):
        miss = abs(slope - (moved(h) - moved(-h)) / (2 * h))
        if not (miss > 1e-5 * abs(slope).max(initial=0) + 1e-13 * size / h).any():
            return result
    raise NotAnalytic(f"{name} is not: it may use abs, a comparison or the real part")
