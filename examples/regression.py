"""Linear and logistic regression are networks with no hidden layer.

Gradient descent arrives where the closed form and scikit-learn do.
"""

from pathlib import Path

import numpy as np
from common import run, save
from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp import nn, optim


def descend(model, X, y, loss, epochs):
    """Train on the full batch, and return the weights with the bias last."""
    optimizer = optim.SGD(model.parameters(), lr=0.3, momentum=0.9)
    settings = {"epochs": epochs, "batch_size": None, "progress": False}
    tg.fit(model, X, y, loss=loss, optimizer=optimizer, **settings)
    return nn.utils.parameters_to_vector(model.parameters()).detach().numpy()


def main(quick=False, out=Path("out")):
    tg.manual_seed(0)
    rng = np.random.default_rng(0)
    epochs = 300 if quick else 1000
    X = rng.normal(size=(200, 2))
    signal = X @ [1.5, -2.0] + 0.5

    y = signal + rng.normal(scale=0.5, size=200)
    linear = descend(nn.MLP([2, 1]), X, y, F.mse_loss, epochs)
    closed_form = np.linalg.lstsq(np.c_[X, np.ones(200)], y)[0]
    print(f"Linear:   {linear.round(4)}, and least squares gives {closed_form.round(4)}")

    labels = (signal + rng.logistic(size=200) > 0).astype(float)
    neuron = nn.MLP([2, 1], output_activation="sigmoid")
    logistic = descend(neuron, X, labels, F.binary_cross_entropy, epochs)
    peer = LogisticRegression(C=1e12, tol=1e-10).fit(X, labels)  # no penalty to speak of
    expected = np.r_[peer.coef_[0], peer.intercept_]
    print(f"Logistic: {logistic.round(4)}, and scikit-learn gives {expected.round(4)}")

    figure = Figure(figsize=(9, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.scatter(X @ linear[:2] + linear[2], y, s=10)
    left.axline((0, 0), slope=1, color="black")
    left.set(title="Linear regression", xlabel="prediction", ylabel="target")
    right.scatter(*X.T, c=labels, s=10, cmap="coolwarm")
    right.axline((0, -logistic[2] / logistic[1]), slope=-logistic[0] / logistic[1], color="black")
    right.set(title="Logistic regression: the line where p = 0.5", xlabel="$x_1$", ylabel="$x_2$")
    save(figure, out / "regression.png")
    return {
        "linear_error": np.abs(linear - closed_form).max(),
        "logistic_error": np.abs(logistic - expected).max(),
    }


if __name__ == "__main__":
    run(main)
