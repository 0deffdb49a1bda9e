"""The adding problem: a GRU and a plain RNN must remember two numbers in a long sequence.

Each step holds a random number and a mark. Two steps are marked, one in each half, and the answer
is the sum of their numbers. The gates of a GRU let it keep a number for as long as it likes.
"""

from pathlib import Path

import numpy as np
from common import run, save
from matplotlib.figure import Figure

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp import nn, optim


class Adder(nn.Module):
    def __init__(self, kind, width=16):
        super().__init__()
        self.memory = kind(2, width, batch_first=True)
        self.head = nn.Linear(width, 1)

    def forward(self, sequences):
        _, last = self.memory(sequences)
        return self.head(last[0])


def problems(rng, count, length):
    numbers, marks = rng.uniform(size=(count, length)), np.zeros((count, length))
    for start in 0, length // 2:
        marks[np.arange(count), start + rng.integers(length // 2, size=count)] = 1
    return np.stack([numbers, marks], -1), (numbers * marks).sum(1)


def main(quick=False, out=Path("out")):
    tg.manual_seed(0)
    rng, length = np.random.default_rng(0), 10 if quick else 50
    training, unseen = problems(rng, 4096, length), problems(rng, 512, length)
    figure, errors = Figure(figsize=(6, 4), layout="constrained"), {}
    ax = figure.subplots()
    for kind in nn.RNN, nn.GRU:
        model = Adder(kind)
        history = tg.fit(
            model,
            *training,
            loss=F.mse_loss,
            optimizer=optim.Adam(model.parameters(), lr=1e-2),
            epochs=4 if quick else 15,
            compile=True,
            progress=not quick,
        )
        with tg.no_grad():
            errors[kind.__name__] = F.mse_loss(model(unseen[0]), unseen[1]).item()
        print(f"{kind.__name__}: squared error {errors[kind.__name__]:.4f} on new sequences")
        ax.semilogy(range(1, len(history["loss"]) + 1), history["loss"], label=kind.__name__)

    ax.axhline(1 / 6, color="grey", linestyle=":", label="always answering 1")
    ax.set(title=f"Adding two of {length} numbers", xlabel="epoch", ylabel="squared error")
    ax.legend()
    save(figure, out / "recurrent.png")
    return errors


if __name__ == "__main__":
    run(main)
