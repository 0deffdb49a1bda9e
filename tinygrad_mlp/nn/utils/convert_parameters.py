"""All the parameters as one vector."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.modes import no_grad, stands_in_for_torch
from tinygrad_mlp.core.mutation import assign, set_data
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.nn.arguments import (
    tensors_of,
)
from tinygrad_mlp.ops.shape import concatenate


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """The parameters end to end. Gradients flow back to them."""
    flat = [p.reshape(-1) for p in tensors_of(parameters)]
    return concatenate(*flat, axis=0) if flat else as_tensor([])


@no_grad()
def vector_to_parameters(vec: Any, parameters: Iterable[Tensor]) -> None:
    """Copy ``vec`` into the parameters: the inverse of ``parameters_to_vector``.

    Under ``python -m tinygrad_mlp`` they become views of it, as in PyTorch.
    """
    params = tensors_of(parameters)
    vector = as_tensor(vec, np.result_type(np.float16, *[p.dtype for p in params]))
    edges = np.cumsum([0, *[math.prod(p.shape) for p in params]]).tolist()
    if vector.shape != (edges[-1],):
        raise ShapeError(f"The parameters need a vector of {edges[-1]}, not shape {vector.shape}.")
    for p, start, stop in zip(params, edges, edges[1:], strict=False):
        part = vector[start:stop].reshape(p.shape)
        if stands_in_for_torch():
            set_data(p, part.astype(p.dtype).detach())
        else:
            assign(p, part.clone())
