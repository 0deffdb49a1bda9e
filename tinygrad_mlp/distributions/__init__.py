"""Probability distributions, with the names of ``torch.distributions``."""

import sys

from tinygrad_mlp.distributions import (
    bounded,
    categorical,
    combined,
    constraint_registry,
    constraints,
    continuous,
    correlations,
    counts,
    distribution,
    gamma,
    kl,
    multivariate_normal,
    powers,
    relaxed,
    transformed,
    transforms,
    utils,
)
from tinygrad_mlp.distributions.bounded import ContinuousBernoulli, VonMises
from tinygrad_mlp.distributions.categorical import (
    Categorical,
    Multinomial,
    OneHotCategorical,
    OneHotCategoricalStraightThrough,
)
from tinygrad_mlp.distributions.combined import Independent, MixtureSameFamily
from tinygrad_mlp.distributions.constraint_registry import biject_to, transform_to
from tinygrad_mlp.distributions.continuous import (
    Cauchy,
    Exponential,
    Gumbel,
    Laplace,
    Normal,
    Uniform,
)
from tinygrad_mlp.distributions.correlations import LKJCholesky
from tinygrad_mlp.distributions.counts import (
    Bernoulli,
    Binomial,
    Geometric,
    NegativeBinomial,
    Poisson,
)
from tinygrad_mlp.distributions.distribution import Distribution
from tinygrad_mlp.distributions.gamma import Beta, Chi2, Dirichlet, Gamma, StudentT
from tinygrad_mlp.distributions.kl import kl_divergence, register_kl
from tinygrad_mlp.distributions.multivariate_normal import (
    LowRankMultivariateNormal,
    MultivariateNormal,
)
from tinygrad_mlp.distributions.powers import InverseGamma, Kumaraswamy, Pareto, Weibull
from tinygrad_mlp.distributions.relaxed import RelaxedBernoulli, RelaxedOneHotCategorical
from tinygrad_mlp.distributions.transformed import (
    HalfCauchy,
    HalfNormal,
    LogisticNormal,
    LogNormal,
    TransformedDistribution,
)
from tinygrad_mlp.distributions.transforms import *
from tinygrad_mlp.support.publishing import publish

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Cauchy",
    "Chi2",
    "ContinuousBernoulli",
    "Dirichlet",
    "Distribution",
    "Exponential",
    "Gamma",
    "Geometric",
    "Gumbel",
    "HalfCauchy",
    "HalfNormal",
    "Independent",
    "InverseGamma",
    "Kumaraswamy",
    "LKJCholesky",
    "Laplace",
    "LogNormal",
    "LogisticNormal",
    "LowRankMultivariateNormal",
    "MixtureSameFamily",
    "Multinomial",
    "MultivariateNormal",
    "NegativeBinomial",
    "Normal",
    "OneHotCategorical",
    "OneHotCategoricalStraightThrough",
    "Pareto",
    "Poisson",
    "RelaxedBernoulli",
    "RelaxedOneHotCategorical",
    "StudentT",
    "TransformedDistribution",
    "Uniform",
    "VonMises",
    "Weibull",
    "biject_to",
    "kl_divergence",
    "register_kl",
    "transform_to",
]
__all__ += transforms.__all__
publish(__name__)

# PyTorch has a module for each distribution. Those names lead to the module that holds it here.
for _module, _names in {
    bounded: "continuous_bernoulli von_mises",
    categorical: "multinomial one_hot_categorical",
    combined: "independent mixture_same_family",
    continuous: "cauchy exponential gumbel laplace normal uniform",
    correlations: "lkj_cholesky",
    counts: "bernoulli binomial geometric negative_binomial poisson",
    gamma: "beta chi2 dirichlet studentT",
    multivariate_normal: "lowrank_multivariate_normal",
    powers: "inverse_gamma kumaraswamy pareto weibull",
    relaxed: "relaxed_bernoulli relaxed_categorical",
    transformed: "half_cauchy half_normal log_normal logistic_normal transformed_distribution",
}.items():
    for _name in _names.split():
        globals()[_name] = sys.modules[f"{__name__}.{_name}"] = _module
