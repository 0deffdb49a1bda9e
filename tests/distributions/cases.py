"""Each distribution as an expression that runs on this package or on PyTorch.

``d`` is the package of distributions and ``m`` the library. ``x`` and ``y`` hold real numbers,
``a`` and ``b`` positive ones, ``p`` probabilities, and ``f`` and ``g`` Cholesky factors.
"""

# ruff: noqa: E501

import re

import numpy as np

_rng = np.random.default_rng(0)
ARRAYS = {
    "x": _rng.normal(size=(2, 3)),
    "y": _rng.normal(size=3),
    "a": _rng.uniform(0.6, 4, (2, 3)),
    "b": _rng.uniform(0.6, 2, 3),
    "p": _rng.uniform(0.15, 0.85, (2, 3)),
    "f": _rng.normal(size=(3, 3)) / 2 + 2 * np.eye(3),
    "g": _rng.normal(size=(2, 3, 3)) / 2 + 2 * np.eye(3),
}

DISTRIBUTIONS = [
    "d.Normal(x, b)",
    "d.LogNormal(x / 4, b / 4)",
    "d.HalfNormal(a)",
    "d.Laplace(x, b)",
    "d.Cauchy(x, b)",
    "d.HalfCauchy(a)",
    "d.Gumbel(x, b)",
    "d.StudentT(a + 8, y, b)",
    "d.Uniform(y - a, y + b)",
    "d.Exponential(a)",
    "d.Gamma(a, b)",
    "d.Chi2(a)",
    "d.Beta(a, b)",
    "d.Dirichlet(a)",
    "d.Pareto(b, a + 8)",
    "d.Weibull(b, a + 1)",
    "d.InverseGamma(a + 8, b)",
    "d.Kumaraswamy(a + 1, b + 1)",
    "d.ContinuousBernoulli(logits=2 * x + x.sign())",
    "d.ContinuousBernoulli(p / 3)",
    "d.VonMises(y / 2, a / 2)",
    "d.LogisticNormal(x, b)",
    "d.LKJCholesky(4, b + 1)",
    "d.LowRankMultivariateNormal(y, g[..., :2], b)",
    "d.Bernoulli(p)",
    "d.Bernoulli(logits=x)",
    "d.Binomial(5, p)",
    "d.Binomial(5, logits=x)",
    "d.NegativeBinomial(a, logits=y)",
    "d.Geometric(p)",
    "d.Geometric(logits=x)",
    "d.Poisson(a)",
    "d.Categorical(p)",
    "d.Categorical(logits=x)",
    "d.OneHotCategorical(logits=x)",
    "d.OneHotCategoricalStraightThrough(p)",
    "d.Multinomial(4, p)",
    "d.RelaxedBernoulli(b[0], logits=x)",
    "d.RelaxedOneHotCategorical(b[0], p)",
    "d.MultivariateNormal(x, f @ f.mT)",
    "d.MultivariateNormal(y, precision_matrix=g @ g.mT)",
    "d.MultivariateNormal(x[:, None], scale_tril=g.tril())",
    "d.Independent(d.Normal(x, b), 1)",
    "d.Independent(d.Bernoulli(p), 2)",
    "d.MixtureSameFamily(d.Categorical(p), d.Normal(x, b))",
    "d.MixtureSameFamily(d.Categorical(p[:, 0]), d.Independent(d.Gamma(a, b), 1))",
    "d.TransformedDistribution(d.Normal(x / 2, b / 2), [d.TanhTransform(1), d.AffineTransform(y, -2.0)])",
    "d.TransformedDistribution(d.Normal(y, b), [d.AffineTransform(x, a, 1), d.SoftplusTransform()])",
    "d.TransformedDistribution(d.Exponential(a), d.PowerTransform(b).inv)",
    "d.TransformedDistribution(d.Normal(x, b), d.StickBreakingTransform())",
    "d.TransformedDistribution(d.Laplace(x, b), [d.ReshapeTransform((2, 3), (6,)), d.SigmoidTransform()])",
]

TRANSFORMS = [
    "d.ExpTransform()",
    "d.SigmoidTransform()",
    "d.SoftplusTransform()",
    "d.TanhTransform()",
    "d.PowerTransform(y)",
    "d.AffineTransform(y, -b, event_dim=1)",
    "d.AffineTransform(1, 2.5).inv",
    "d.StickBreakingTransform()",
    "d.CorrCholeskyTransform()",
    "d.ReshapeTransform((2, 3), (3, 1, 2))",
    "d.CumulativeDistributionTransform(d.Normal(y, b))",
    "d.IndependentTransform(d.ExpTransform(), 2)",
    "d.ComposeTransform([d.ExpTransform(), d.StickBreakingTransform(), d.AffineTransform(2, 1)])",
    "d.CatTransform([d.ExpTransform(), d.TanhTransform()], -1, [1, 2])",
    "d.CatTransform([d.ExpTransform(), d.AffineTransform(0, b[:2], 1)], -1, [1, 2])",
    "d.StackTransform([d.ExpTransform(), d.TanhTransform()])",
    "d.biject_to(d.constraints.interval(-b, b))",
    "d.biject_to(d.constraints.less_than(y))",
    "d.biject_to(d.constraints.independent(d.constraints.greater_than(1.5), 1))",
]

DIVERGENCES = [
    "d.Normal(x, a), d.Normal(y, b)",
    "d.Normal(x, a), d.Laplace(y, b)",
    "d.LogNormal(x, a), d.LogNormal(y, b)",
    "d.HalfNormal(a), d.HalfNormal(b)",
    "d.Laplace(x, a), d.Laplace(y, b)",
    "d.Cauchy(x, a), d.Cauchy(y, b)",
    "d.Gumbel(x, p), d.Gumbel(y, b + 1)",
    *[f"{p}, d.Normal(y, b)" for p in ("d.Laplace(x, a)", "d.Gumbel(x, a)", "d.Uniform(x, x + a)")],
    *[
        f"{p}, {q}"
        for p in ("d.Beta(a, 1 + p)", "d.Exponential(a)", "d.Gamma(a, p)")
        for q in ("d.Normal(y, b)", "d.Exponential(b)")
    ],
    "d.Uniform(-p, p), d.Uniform(-1 - b, 1 + b)",
    "d.Beta(a, 1 + p), d.Uniform(-p, 1 + b)",
    "d.Gamma(a, p), d.Gamma(b, 1 + b)",
    "d.Exponential(a), d.Gamma(b, 1 + b)",
    "d.Beta(a, 1 + p), d.Beta(b, 2 * b)",
    "d.Dirichlet(a), d.Dirichlet(b)",
    "d.Bernoulli(p), d.Bernoulli(logits=x)",
    "d.Binomial(3, logits=x), d.Binomial(3, p)",
    "d.Geometric(p), d.Geometric(logits=y)",
    "d.Poisson(a), d.Poisson(b)",
    "d.Pareto(b + 1, a), d.Pareto(p, b)",
    "d.ContinuousBernoulli(p / 3), d.ContinuousBernoulli(logits=b + 1)",
    "d.LowRankMultivariateNormal(x, g[..., :2], b), d.MultivariateNormal(y, scale_tril=f.tril())",
    "d.Categorical(p), d.Categorical(logits=y)",
    "d.OneHotCategorical(logits=x), d.OneHotCategorical(b)",
    "d.MultivariateNormal(x, g @ g.mT), d.MultivariateNormal(y, scale_tril=f.tril())",
    "d.Independent(d.Normal(x, a), 1), d.Independent(d.Normal(y, b), 1)",
]


def names_in(expression):
    return sorted(set(re.findall(r"(?<![\w.])\w(?![\w=])", expression)) & set(ARRAYS))


def builder(expression, m):
    """The function from the arrays that ``expression`` names, in order, to its value."""
    source = f"lambda {', '.join(names_in(expression))}: ({expression})"
    return eval(source, {"m": m, "d": m.distributions})


def tensors(expression, m, dtype="float64"):
    return [m.tensor(ARRAYS[n].astype(dtype), requires_grad=True) for n in names_in(expression)]


def available(function):
    """The result, or None where the distribution has no such thing."""
    try:
        return function()
    except NotImplementedError:
        return None
