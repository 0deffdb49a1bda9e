"""The distribution of correlation matrices."""

from __future__ import annotations

import math
from typing import Any

from tinygrad_mlp import functions as tg
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.distributions import constraints
from tinygrad_mlp.distributions.distribution import Distribution, Shape
from tinygrad_mlp.distributions.transforms import CorrCholeskyTransform
from tinygrad_mlp.distributions.utils import broadcast_all
from tinygrad_mlp.functions.sampling import log_gamma_draws, without_gradient


class LKJCholesky(Distribution):
    """The Cholesky factors of ``dim`` by ``dim`` correlation matrices.

    A matrix's density goes as its determinant to the power ``concentration - 1`` (Lewandowski,
    Kurowicka and Joe, 2009).
    """

    arg_constraints = {"concentration": constraints.positive}
    support = constraints.corr_cholesky

    def __init__(
        self, dim: int, concentration: Any = 1.0, validate_args: bool | None = None
    ) -> None:
        if dim < 2:
            raise ValueError(f"LKJCholesky needs a dim of at least 2, not {dim}.")
        self.dim, (self.concentration,) = dim, broadcast_all(concentration)
        super().__init__(self.concentration.shape, (dim, dim), validate_args)

    @composite
    def sample(self, sample_shape: Shape = ()) -> Tensor:
        """Each partial correlation is a beta draw, stretched to lie between -1 and 1."""
        columns = tg.tril_indices(self.dim, self.dim, -1)[1]
        a = self.concentration.detach().unsqueeze(-1) + (self.dim - 2 - columns) / 2
        up, down = without_gradient(log_gamma_draws, a, (2, *sample_shape, *a.shape))
        return CorrCholeskyTransform()((up - down) / 2).astype(self.concentration.dtype)

    @composite
    def log_prob(self, value: Any) -> Tensor:
        a, n = self.concentration, self.dim - 1
        diagonal = self._value(value, a).diagonal(0, -2, -1)[..., 1:]
        powers = 2 * a.unsqueeze(-1) + tg.arange(n - 3, -3, -1, dtype=a.dtype)
        volume = (a + (n - 1) / 2).mvlgamma(n) - n * (a + n / 2).lgamma()
        return (powers * diagonal.log()).sum(-1) - volume - n / 2 * math.log(math.pi)
