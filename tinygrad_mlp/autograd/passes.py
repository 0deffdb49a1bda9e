"""``backward`` and ``grad``, with the arguments of ``torch.autograd``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.core.modes import set_grad_enabled
from tinygrad_mlp.core.passes import add_gradients, nodes_of, run_pass
from tinygrad_mlp.core.tensor import Tensor, as_tensor, constant
from tinygrad_mlp.interop.graph_array import unwrapped
from tinygrad_mlp.support.tree import map_leaves
from tinygrad_mlp.transforms.jacobians import batched


def backward(
    tensors: Tensor | Sequence[Tensor],
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Tensor | Sequence[Tensor] | None = None,
) -> None:
    """Add the gradient of ``tensors`` to the ``.grad`` of every leaf, or only of ``inputs``."""
    tensors, grad_tensors, inputs = map_leaves(unwrapped, (tensors, grad_tensors, inputs))
    add_gradients(*_paired(tensors, grad_tensors), retain_graph, create_graph, inputs)


def grad(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradient of ``outputs`` with respect to each of ``inputs``. No ``.grad`` changes.

    With ``is_grads_batched``, ``grad_outputs`` and the results have one more dimension, in front.
    ``only_inputs`` has no effect, as in PyTorch.
    """
    outputs, inputs = map_leaves(unwrapped, (outputs, inputs))
    inputs = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    if is_grads_batched:
        outputs, stacks = _paired(outputs, grad_outputs)
        if any(stack is None for stack in stacks):
            raise ValueError("is_grads_batched needs a batch in grad_outputs for each output.")

        def for_one(*seeds: Tensor) -> tuple[Any, ...]:
            options = create_graph, True, allow_unused, False, materialize_grads
            return grad(outputs, inputs, seeds, True, *options)

        with set_grad_enabled(create_graph):
            return tuple(batched(for_one, *map(as_tensor, stacks)))
    nodes = nodes_of(inputs)
    results = run_pass(*_paired(outputs, grad_outputs), set(nodes), retain_graph, create_graph)
    for position, (x, node) in enumerate(zip(inputs, nodes, strict=True)):
        if node not in results and materialize_grads:
            results[node] = constant(np.zeros(x.shape, x.dtype)).requires_grad_(create_graph)
        elif node not in results and not allow_unused:
            raise RuntimeError(
                f"Input {position} was not used to compute the outputs. If that is intended, "
                "pass allow_unused=True."
            )
    return tuple(results.get(node) for node in nodes)


def _paired(tensors: Tensor | Sequence[Tensor], gradients: Any) -> tuple[list[Tensor], list[Any]]:
    outputs = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    if gradients is None:
        return outputs, [None] * len(outputs)
    is_list = isinstance(gradients, list | tuple)
    if is_list and isinstance(tensors, Tensor):  # a list of numbers is that tensor's one gradient
        is_list = all(isinstance(g, Tensor | np.ndarray | None) for g in gradients)
    return outputs, list(gradients) if is_list else [gradients]
