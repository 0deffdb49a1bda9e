"""Fit a damped wave with SciPy, from exact derivatives of plain NumPy code.

Least squares takes the Jacobian of the residuals, and L-BFGS the gradient of the likelihood. The
Hessian at the optimum gives the error bars.
"""

from pathlib import Path

import numpy as np
from common import run, save
from matplotlib.figure import Figure
from scipy.optimize import least_squares, minimize

import tinygrad_mlp as tg

TRUTH = {"amplitude": 2.0, "decay": 0.3, "frequency": 3.0, "phase": 0.5, "offset": -0.2}
NOISE = 0.2


def wave(parameters, t):
    amplitude, decay, frequency, phase, offset = parameters
    return amplitude * np.exp(-decay * t) * np.cos(frequency * t + phase) + offset


def residuals(parameters, t, y):
    return (wave(parameters, t) - y) / NOISE


def negative_log_likelihood(parameters, t, y):
    return np.sum(residuals(parameters, t, y) ** 2) / 2


def main(quick=False, out=Path("out")):
    truth, guess = np.array(list(TRUTH.values())), np.array([1.0, 0.5, 2.8, 0.0, 0.0])
    t = np.linspace(0, 10, 400 if quick else 4000)
    y = wave(truth, t) + np.random.default_rng(0).normal(scale=NOISE, size=len(t))

    fit = least_squares(residuals, guess, jac=tg.jacobian(residuals), args=(t, y))
    both = tg.value_and_grad(negative_log_likelihood)
    other = minimize(both, guess, args=(t, y), jac=True, method="L-BFGS-B")

    covariance = np.linalg.inv(tg.hessian(negative_log_likelihood)(fit.x, t, y))
    errors = np.sqrt(np.diag(covariance))
    for name, found, error in zip(TRUTH, fit.x, errors, strict=True):
        print(f"{name:>9}: {found:6.3f} +- {error:.3f}, and the truth is {TRUTH[name]}")

    # The uncertainty of the curve is that of the parameters, carried through its Jacobian.
    curve, slopes = wave(fit.x, t), tg.jacobian(wave)(fit.x, t)
    band = 3 * np.sqrt(np.sum(slopes @ covariance * slopes, axis=1))
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    axes.scatter(t, y, s=4, color="lightgray", label="data")
    axes.plot(t, curve, linewidth=1, label="fit")
    axes.fill_between(t, curve - band, curve + band, alpha=0.4, label="3 standard errors")
    axes.set(title="A damped wave", xlabel="t")
    axes.legend()
    save(figure, out / "curve_fitting.png")
    gauss_newton = np.sqrt(np.diag(np.linalg.inv(fit.jac.T @ fit.jac)))
    return {
        "sigmas_off": np.max(np.abs(fit.x - truth) / errors),
        "disagreement": np.max(np.abs(fit.x - other.x)),
        "error_bar_ratio": errors / gauss_newton,
    }


if __name__ == "__main__":
    run(main)
