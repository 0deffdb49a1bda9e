"""A variational autoencoder, which lays handwritten digits out on a plane and draws new ones.

The data is scikit-learn's copy of the UCI optical digits (E. Alpaydin and C. Kaynak).
"""

from pathlib import Path

import numpy as np
from common import run, save
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp import nn, optim


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.MLP([64, 128, 64, 4], activation="silu")
        self.decoder = nn.MLP([2, 64, 128, 64], activation="silu")

    def forward(self, x):
        mean, log_variance = self.encoder(x).chunk(2, dim=1)
        # The noise is an input like any other, so the gradient passes through the sample.
        z = mean + (0.5 * log_variance).exp() * tg.randn_like(mean)
        return self.decoder(z), mean, log_variance


def negative_elbo(output, x):
    logits, mean, log_variance = output
    reconstruction = F.binary_cross_entropy_with_logits(logits, x, reduction="sum")
    divergence = 0.5 * (mean**2 + log_variance.exp() - 1 - log_variance).sum()
    return (reconstruction + divergence) / len(x)


def main(quick=False, out=Path("out")):
    tg.manual_seed(0)
    X, y = load_digits(return_X_y=True)
    X = X > 7  # ink or paper
    train, test = X[:1536].astype(np.float32), X[1536:].astype(np.float32)
    model = VAE()
    history = tg.fit(
        model,
        train,
        train,
        loss=negative_elbo,
        optimizer=optim.Adam(model.parameters(), lr=3e-3),
        epochs=20 if quick else 80,
        batch_size=64,
        validation=(test, test),
        progress=not quick,
    )

    with tg.no_grad():
        codes = model(X)[1].numpy()
        axis = np.linspace(-2, 2, 9)
        plane = np.stack(np.meshgrid(axis, axis[::-1]), axis=-1)
        drawn = model.decoder(plane).sigmoid().reshape(9, 9, 8, 8)
    # The labels took no part in training. How well do two numbers tell the digits apart?
    accuracy = KNeighborsClassifier().fit(codes[:1536], y[:1536]).score(codes[1536:], y[1536:])
    loss = history["val_loss"][-1]
    print(f"Held-out loss {loss:.1f} nats; {accuracy:.0%} of digits lie among their own kind")

    figure = Figure(figsize=(10, 4.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    points = left.scatter(*codes.T, c=y, s=6, cmap="tab10", vmin=-0.5, vmax=9.5)
    figure.colorbar(points, ticks=range(10))
    left.set(title="Where the encoder puts each digit")
    sheet = F.pad(drawn, (2, 2, 2, 2)).permute(0, 2, 1, 3).reshape(108, 108)
    right.imshow(sheet, cmap="gray_r", extent=(-2.25, 2.25, -2.25, 2.25))
    right.set(title="What the decoder draws at each point")
    save(figure, out / "autoencoder.png")
    return {"loss": loss, "neighbour_accuracy": accuracy}


if __name__ == "__main__":
    run(main)
