"""The normal distribution of vectors."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tinygrad_mlp import functions as tg
from tinygrad_mlp.core.dtypes import common_dtype
from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.distributions import constraints
from tinygrad_mlp.distributions.distribution import Distribution, Shape
from tinygrad_mlp.distributions.utils import derived, given_once
from tinygrad_mlp.functions.matrices import solve_triangular


def squared_distance(factor: Tensor, vectors: Tensor) -> Tensor:
    """Mahalanobis's: the squared length of ``inv(factor) @ vector``, for each of the vectors.

    Those that share a factor become the columns of one system, which is solved once.
    """
    batch = np.broadcast_shapes(factor.shape[:-2], vectors.shape[:-1])
    sizes = (1,) * (len(batch) + 2 - factor.ndim) + tuple(factor.shape[:-2])
    own = [i for i, size in enumerate(sizes) if size != 1]
    front, stack, n = list(range(len(own))), [sizes[i] for i in own], factor.shape[-1]
    grouped = vectors.expand(*batch, n).movedim(own, front)
    columns = grouped.reshape(*stack, math.prod(grouped.shape[len(own) : -1]), n).mT
    factor = factor.reshape(*stack, n, n)
    if columns.shape[-1] > n:  # a product is quicker, and unlike solving it has a native form
        solved = _inverse(factor) @ columns
    else:
        solved = solve_triangular(factor, columns, upper=False)
    return solved.square().sum(-2).reshape(grouped.shape[:-1]).movedim(front, own)


def _inverse(factor: Tensor) -> Tensor:
    return solve_triangular(factor, tg.eye(factor.shape[-1], dtype=factor.dtype), upper=False)


def half_log_det(factor: Tensor) -> Tensor:
    """Half the log determinant of the matrix that has this Cholesky factor."""
    return factor.diagonal(0, -2, -1).log().sum(-1)


class MultivariateNormal(Distribution):
    """The normal distribution of vectors with the mean ``loc``.

    Give one of the covariance, its inverse, and its Cholesky factor ``scale_tril``, which is the
    quickest.
    """

    arg_constraints = {
        "loc": constraints.real_vector,
        "covariance_matrix": constraints.positive_definite,
        "precision_matrix": constraints.positive_definite,
        "scale_tril": constraints.lower_cholesky,
    }
    support = constraints.real_vector
    has_rsample = True

    def __init__(
        self,
        loc: Any,
        covariance_matrix: Any = None,
        precision_matrix: Any = None,
        scale_tril: Any = None,
        validate_args: bool | None = None,
    ) -> None:
        name, matrix = given_once(
            self,
            covariance_matrix=covariance_matrix,
            precision_matrix=precision_matrix,
            scale_tril=scale_tril,
        )
        loc, matrix = as_tensor(loc), as_tensor(matrix)
        n = matrix.shape[-1] if matrix.ndim > 1 else None
        if not loc.ndim or matrix.shape[-2:] != (n, n) or loc.shape[-1] not in (1, n):
            raise ShapeError(
                f"MultivariateNormal needs vectors and square matrices of their size, but loc is "
                f"{tuple(loc.shape)} and {name} is {tuple(matrix.shape)}."
            )
        dtype = common_dtype([loc, matrix], floating=True)
        batch, matrix = np.broadcast_shapes(loc.shape[:-1], matrix.shape[:-2]), matrix.astype(dtype)
        self.loc = loc.astype(dtype).expand(*batch, n)
        super().__init__(batch, self.loc.shape[-1:], validate_args)
        if self._validate_args:  # factoring a matrix will show whether it is positive definite
            form = constraints.symmetric if scale_tril is None else constraints.lower_cholesky
            self._validate(name, matrix, form)
        if precision_matrix is not None:  # reversed, its factor is the inverse of the one we need
            upper = matrix.flip(-2, -1).cholesky().flip(-2, -1)
            matrix = _inverse(upper.mT)
        self._unbroadcasted_scale_tril = matrix if covariance_matrix is None else matrix.cholesky()

    @derived
    def scale_tril(self) -> Tensor:
        """The lower triangular factor of the covariance."""
        return self._per_distribution(self._unbroadcasted_scale_tril)

    @derived
    def covariance_matrix(self) -> Tensor:
        """The covariance of each pair of elements."""
        factor = self._unbroadcasted_scale_tril
        return self._per_distribution(factor @ factor.mT)

    @derived
    def precision_matrix(self) -> Tensor:
        """The inverse of the covariance."""
        return self._per_distribution(self._unbroadcasted_scale_tril.cholesky_inverse())

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return self._unbroadcasted_scale_tril.square().sum(-1).expand(self.loc.shape)

    @composite
    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        noise = tg.randn(self._extended_shape(sample_shape), dtype=self.loc.dtype)
        return self.loc + (noise.unsqueeze(-2) @ self._unbroadcasted_scale_tril.mT).squeeze(-2)

    @composite
    def log_prob(self, value: Any) -> Tensor:
        size, distance = self._spread(self._value(value, self.loc) - self.loc)
        return (distance + self.event_shape[0] * math.log(2 * math.pi)) / -2 - size

    @composite
    def entropy(self) -> Tensor:
        standard = self.event_shape[0] * (1 + math.log(2 * math.pi)) / 2
        return (self._spread()[0] + standard).expand(self.batch_shape)

    def _spread(self, shift: Tensor | None = None) -> tuple[Tensor, Any]:
        """Half the log determinant of the covariance, and the squared distance of any ``shift``."""
        factor = self._unbroadcasted_scale_tril
        return half_log_det(factor), None if shift is None else squared_distance(factor, shift)

    def _per_distribution(self, matrix: Tensor) -> Tensor:
        return matrix.expand(*self.batch_shape, *matrix.shape[-2:])


class LowRankMultivariateNormal(MultivariateNormal):
    """The normal distribution whose covariance is ``cov_factor @ cov_factor.mT`` plus a diagonal.

    Its draws and densities cost time in proportion to the length of a vector.
    """

    arg_constraints = {
        "loc": constraints.real_vector,
        "cov_factor": constraints.independent(constraints.real, 2),
        "cov_diag": constraints.independent(constraints.positive, 1),
    }

    def __init__(
        self, loc: Any, cov_factor: Any, cov_diag: Any, validate_args: bool | None = None
    ) -> None:
        given = [as_tensor(x) for x in (loc, cov_factor, cov_diag)]
        loc, factor, diagonal = (x.astype(common_dtype(given, floating=True)) for x in given)
        if not (loc.ndim and loc.shape[-1:] == factor.shape[-2:-1] == diagonal.shape[-1:]):
            raise ShapeError(
                f"LowRankMultivariateNormal needs a row of cov_factor and an element of cov_diag "
                f"for each element of loc, but the shapes are {[tuple(x.shape) for x in given]}."
            )
        shape = np.broadcast_shapes(loc.shape, factor.shape[:-1], diagonal.shape)
        self.loc, self.cov_diag = loc.expand(shape), diagonal.expand(shape)
        self.cov_factor = factor.expand(*shape, factor.shape[-1])
        self._unbroadcasted_cov_factor, self._unbroadcasted_cov_diag = factor, diagonal
        Distribution.__init__(self, shape[:-1], shape[-1:], validate_args)

    @derived
    def _unbroadcasted_scale_tril(self) -> Tensor:  # type: ignore[override]
        factor = self._unbroadcasted_cov_factor
        return (factor @ factor.mT + self._unbroadcasted_cov_diag.diag_embed()).cholesky()

    @property
    def variance(self) -> Tensor:
        return self.cov_factor.square().sum(-1) + self.cov_diag

    @composite
    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        shape, factor = self._extended_shape(sample_shape), self._unbroadcasted_cov_factor
        shared = tg.randn(*shape[:-1], 1, factor.shape[-1], dtype=factor.dtype) @ factor.mT
        own = tg.randn(shape, dtype=factor.dtype) * self._unbroadcasted_cov_diag.sqrt()
        return self.loc + shared.squeeze(-2) + own

    def _spread(self, shift: Tensor | None = None) -> tuple[Tensor, Any]:
        """By Woodbury's identity, only a matrix of the rank's size has to be factored."""
        factor, diagonal = self._unbroadcasted_cov_factor, self._unbroadcasted_cov_diag
        scaled = factor / diagonal.unsqueeze(-1)
        small = (tg.eye(factor.shape[-1], dtype=factor.dtype) + factor.mT @ scaled).cholesky()
        size = half_log_det(small) + diagonal.log().sum(-1) / 2
        if shift is None:
            return size, None
        explained = squared_distance(small, (shift.unsqueeze(-2) @ scaled).squeeze(-2))
        return size, (shift.square() / diagonal).sum(-1) - explained
