"""``Tensor``, recording, the backward walk, grad modes and NumPy's protocols."""

from tinygrad_mlp.core import tensor  # isort: skip  (first, as the rest of the engine builds on it)
from tinygrad_mlp.core import functions

__all__ = ["functions", "tensor"]
