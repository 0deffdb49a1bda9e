"""The engine's errors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tinygrad_mlp.ops.indexing import check_range
from tinygrad_mlp.ops.logic import checked
from tinygrad_mlp.ops.op import Array, Op


class ShapeError(ValueError, RuntimeError):
    """Shapes do not fit. NumPy code expects a ValueError here, and PyTorch code a RuntimeError."""


class GradientShapeError(ShapeError):
    """A derivative rule gave a gradient that does not fit its operand."""

    def __init__(self, name: str, found: tuple[int, ...], expected: tuple[int, ...]) -> None:
        super().__init__(name, found, expected)
        self.found = found

    def __str__(self) -> str:
        return "{} gave a gradient of {} to an operand of {}.".format(*self.args)


def explained(error: Exception, op: Op, args: Sequence[Array]) -> Exception:
    """The error again, naming the op, the shapes and the likely fix."""
    if op.family in ("custom", "loop") or op in (checked, check_range):  # already for the user
        return error
    shapes = " and ".join(str(arg.shape) for arg in args[:4])
    message = f"{op.name} of {shapes}: {str(error).strip().rstrip('.')}."
    if type(error) is ValueError:
        return ShapeError(f"{message} {op.hint}".strip())
    return (IndexError if isinstance(error, IndexError) else type(error))(message)


def check_device(device: Any) -> None:
    """Refuse any device but the CPU."""
    if device is not None and str(device) not in ("cpu", "cpu:0"):
        raise ValueError(f"tinygrad_mlp runs on the CPU only, not on {device!r}.")
