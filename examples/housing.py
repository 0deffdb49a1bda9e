"""Predict house prices, with an estimator in a scikit-learn pipeline.

The data is the Boston table (Harrison and Rubinfeld, 1978) that mlxtend ships. Its column B is
derived from the race of a town's residents, and is left out.
"""

from pathlib import Path

import numpy as np
from common import run, save
from matplotlib.figure import Figure
from mlxtend.data import boston_housing_data
from sklearn.compose import TransformedTargetRegressor
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tinygrad_mlp.sklearn import MLPRegressor

COLUMN_B = 11


def main(quick=False, out=Path("out")):
    X, y = boston_housing_data()
    X = np.delete(X, COLUMN_B, axis=1)
    network = MLPRegressor(
        (64, 64), alpha=0.1, learning_rate_init=3e-3, tol=3e-3 if quick else 5e-4, random_state=0
    )
    folds = KFold(5, shuffle=True, random_state=0)

    results = {}
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    axes = figure.subplots(1, 2, sharex=True, sharey=True)
    for ax, (name, model) in zip(
        axes, [("linear", LinearRegression()), ("MLP", network)], strict=True
    ):
        scaled = TransformedTargetRegressor(model, transformer=StandardScaler())
        predicted = cross_val_predict(make_pipeline(StandardScaler(), scaled), X, y, cv=folds)
        results[name] = r2_score(y, predicted)
        print(f"{name}: cross-validated R² {results[name]:.3f}")
        ax.scatter(y, predicted, s=8)
        ax.axline((0, 0), slope=1, color="black")
        ax.set(title=f"{name}, R² {results[name]:.2f}", xlabel="median price, thousand dollars")
    axes[0].set(ylabel="prediction, when held out")
    save(figure, out / "housing.png")
    return results


if __name__ == "__main__":
    run(main)
