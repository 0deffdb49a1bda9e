"""The primitives, one file a family, on plain arrays. Nothing here knows of ``Tensor``."""

from tinygrad_mlp.ops import (
    decompositions,
    elementwise,
    erf,
    gamma,
    indexing,
    linalg,
    logic,
    random,
    reductions,
    scans,
    shape,
    softmax,
)
from tinygrad_mlp.ops.op import TABLE, Op
