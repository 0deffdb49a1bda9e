"""Linear algebra, with the names of ``torch.linalg``."""

from numpy.linalg import LinAlgError

from tinygrad_mlp.functions.decompositions import (
    eigh,
    eigvalsh,
    lstsq,
    matrix_rank,
    pinv,
    qr,
    svd,
    svdvals,
)
from tinygrad_mlp.functions.elimination import lu, lu_factor, lu_solve
from tinygrad_mlp.functions.matrices import (
    cholesky,
    cholesky_ex,
    cond,
    det,
    matrix_exp,
    matrix_norm,
    matrix_power,
    norm,
    slogdet,
    solve,
    solve_triangular,
    vector_norm,
)
from tinygrad_mlp.functions.matrices import inverse as inv
from tinygrad_mlp.functions.products import linalg_cross as cross
from tinygrad_mlp.functions.products import matmul, multi_dot, vecdot

__all__ = [
    "LinAlgError",
    "cholesky",
    "cholesky_ex",
    "cond",
    "cross",
    "det",
    "eigh",
    "eigvalsh",
    "inv",
    "lstsq",
    "lu",
    "lu_factor",
    "lu_solve",
    "matmul",
    "matrix_exp",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "multi_dot",
    "norm",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
    "vecdot",
    "vector_norm",
]
