"""The functions on Tensors, with PyTorch's names. Importing them makes them methods too."""

from typing import TYPE_CHECKING

from tinygrad_mlp.functions import (
    arranging,
    casts,
    construction,
    contractions,
    conversion,
    copying,
    creation,
    decompositions,
    devices,
    elementwise,
    elimination,
    indexing,
    joining,
    matrices,
    memory,
    operators,
    pointwise,
    products,
    reductions,
    resizing,
    sampling,
    shape,
    sorting,
    special,
    statistics,
    typed,
)
from tinygrad_mlp.functions.registry import FUNCTIONS

if TYPE_CHECKING:
    from tinygrad_mlp.stubs.functions import *
else:
    globals().update(FUNCTIONS)
    __all__ = sorted(FUNCTIONS)
