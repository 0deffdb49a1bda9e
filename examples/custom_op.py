"""A custom op inside a network: first wrong, then found by gradcheck, and mended."""

import argparse
from pathlib import Path

import numpy as np

import tinygrad_mlp as tg
from tinygrad_mlp import nn


@tg.primitive
def snake(x):
    """An activation for periodic data."""
    return x + np.sin(x) ** 2


class Snake(nn.Module):
    def forward(self, x):
        return snake(x)


def main(quick=False, out=Path("out")):
    tg.manual_seed(0)
    out.mkdir(parents=True, exist_ok=True)
    model = nn.Sequential(nn.Linear(2, 8), Snake(), nn.Linear(8, 1))
    x = tg.randn(4, 2)

    # The derivative is right, but the chain rule is missing.
    snake.defvjp(lambda g, out, x: 1 + np.sin(2 * x))
    wrong = tg.gradcheck(model, x, raise_exception=False)
    tg.draw(wrong).save(out / "custom_op.svg")  # the culprit is highlighted

    snake.defvjp(lambda g, out, x: g * (1 + np.sin(2 * x)))
    mended = tg.gradcheck(model, x, order=1 if quick else 2)
    print(wrong, mended, sep="\n\n")
    return {"wrong": wrong, "mended": mended}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("out"))
    main(**vars(parser.parse_args()))
