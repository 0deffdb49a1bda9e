"""Special functions, with the names of ``torch.special``."""

from tinygrad_mlp.functions import (
    digamma,
    erf,
    erfc,
    erfinv,
    exp2,
    expm1,
    lgamma,
    log1p,
    log_softmax,
    logit,
    logsumexp,
    polygamma,
    round,
    softmax,
    xlogy,
)
from tinygrad_mlp.functions import digamma as psi
from tinygrad_mlp.functions import igamma as gammainc
from tinygrad_mlp.functions import igammac as gammaincc
from tinygrad_mlp.functions import lgamma as gammaln
from tinygrad_mlp.functions import mvlgamma as multigammaln
from tinygrad_mlp.functions import sigmoid as expit
from tinygrad_mlp.functions.special import entr, erfcx, log_ndtr, ndtr, ndtri, sinc, xlog1py

__all__ = [
    "digamma",
    "entr",
    "erf",
    "erfc",
    "erfcx",
    "erfinv",
    "exp2",
    "expit",
    "expm1",
    "gammainc",
    "gammaincc",
    "gammaln",
    "lgamma",
    "log1p",
    "log_ndtr",
    "log_softmax",
    "logit",
    "logsumexp",
    "multigammaln",
    "ndtr",
    "ndtri",
    "polygamma",
    "psi",
    "round",
    "sinc",
    "softmax",
    "xlog1py",
    "xlogy",
]
