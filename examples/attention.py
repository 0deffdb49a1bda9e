"""A character model with attention, which learns to spell words backwards.

Its text is generated: lines such as `fbdach>hcadbf.`. The words are random, so nothing can be
learnt by heart. To get a letter right, the model has to look back at the right place.
"""

import math
from pathlib import Path

import numpy as np
from common import run, save
from matplotlib.figure import Figure

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp import nn, optim

LETTERS, WORD = "abcdefghijklmnopqrstuvwxyz", 6
ALPHABET, LINE = LETTERS + ">.", 2 * WORD + 2


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.query_key_value = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)

    def look(self, x):
        """How much each position attends to each earlier one, and what it finds there."""
        batch, length, _ = x.shape
        parts = self.query_key_value(x).view(batch, length, 3, self.heads, -1)
        query, key, value = parts.permute(2, 0, 3, 1, 4)
        scores = query @ key.transpose(-2, -1) / math.sqrt(key.size(-1))
        future = tg.ones(length, length).triu(1).bool()
        return scores.masked_fill(future, -math.inf).softmax(-1), value

    def forward(self, x):
        weights, value = self.look(x)
        return self.mix((weights @ value).transpose(1, 2).flatten(2))


class CharacterModel(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.characters = nn.Embedding(len(ALPHABET), width)
        self.positions = nn.Parameter(tg.randn(LINE, width))
        self.attention = Attention(width, heads=2)
        self.think = nn.Sequential(
            nn.LayerNorm(width), nn.MLP([width, 64, width], activation="gelu")
        )
        self.head = nn.Linear(width, len(ALPHABET))

    def embed(self, text):
        return self.characters(text) + self.positions[: text.size(1)]

    def forward(self, text):
        x = self.embed(text)
        x = x + self.attention(x)
        return self.head(x + self.think(x))


def next_character_loss(logits, target):
    return F.cross_entropy(logits.flatten(0, 1), target.flatten())


def write_lines(rng, count):
    words = ["".join(letters) for letters in rng.choice(list(LETTERS), (count, WORD))]
    return tg.tensor([[ALPHABET.index(c) for c in f"{word}>{word[::-1]}."] for word in words])


def main(quick=False, out=Path("out")):
    tg.manual_seed(0)
    rng = np.random.default_rng(0)
    lines, unseen = write_lines(rng, 4096), write_lines(rng, 200)
    model = CharacterModel()
    tg.fit(
        model,
        lines[:, :-1],
        lines[:, 1:],
        loss=next_character_loss,
        optimizer=optim.AdamW(model.parameters(), lr=5e-3),
        epochs=2 if quick else 10,
        progress=not quick,
    )

    with tg.no_grad():
        text = unseen[:, : WORD + 1]
        while text.size(1) < LINE:
            text = tg.cat([text, model(text)[:, -1].argmax(-1, keepdim=True)], dim=1)
        weights, _ = model.attention.look(model.embed(text[:1, :-1]))
    shown = ["".join(ALPHABET[i] for i in line) for line in text[:4].tolist()]
    right = (text == unseen).all(dim=1).float().mean().item()
    print(f"{' '.join(shown)}\n{right:.0%} of new words come out right")

    figure = Figure(figsize=(5, 5), layout="constrained")
    ax = figure.subplots()
    ax.imshow(weights[0].mean(0), cmap="Blues")
    ax.set_xticks(range(LINE - 1), shown[0][:-1])
    ax.set_yticks(range(LINE - 1), shown[0][1:])
    ax.set(title="Attention, averaged over the heads", xlabel="looking at", ylabel="to predict")
    save(figure, out / "attention.png")
    return {"words_right": right}


if __name__ == "__main__":
    run(main)
