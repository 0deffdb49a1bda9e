"""Matrix products and factorisations. Operands are matrices, or stacks of them."""

import operator

from tinygrad_mlp.ops.op import Array, declare

matmul = declare(
    "matmul",
    "stacked",
    operator.matmul,
    lambda g, out, a, b: g @ b.mT,
    lambda g, out, a, b: a.mT @ g,
    promotion="common",
    signature="(m,k),(k,n)->(m,n)",
    hint="The last size of the first must equal the second-last size of the second; try .T.",
)


def _linear(x: Array, weight: Array, bias: Array) -> Array:
    return x @ weight.mT + bias.reshape((*bias.shape[:-1], 1, bias.shape[-1]))


# One node instead of three for the commonest step of all.
linear = declare(
    "linear",
    "stacked",
    _linear,
    lambda g, out, x, weight, bias: g @ weight,
    lambda g, out, x, weight, bias: g.mT @ x,
    lambda g, out, x, weight, bias: g.sum(axis=-2),
    signature="(m,k),(n,k),(n)->(m,n)",
    composed=True,
    hint="The input's last size must equal the layer's in_features.",
)
