"""Small training jobs, and ways to compare their outcomes."""

import numpy as np

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp import nn, optim


def blobs(rows=50, seed=0):
    """Three classes in four dimensions, on a grid that every float type holds exactly."""
    rng = np.random.default_rng(seed)
    y = np.arange(rows) % 3
    X = np.eye(3, 4)[y] * 3 + rng.normal(size=(rows, 4))
    return np.round(X * 16).astype(np.float32) / 16, y


def network(seed=0, **settings):
    tg.manual_seed(seed)
    return nn.MLP([4, 8, 3], **settings)


def fit(model, *data, **settings):
    return tg.fit(model, *data, **{"loss": F.cross_entropy, "progress": False, **settings})


def bits(model):
    return {name: value.numpy().tobytes() for name, value in model.state_dict().items()}


def stateful_job(seed=0):
    """A model and the settings of a run in which every kind of state matters."""
    model = network(seed, dropout=0.25, norm="batch")
    optimizer = optim.Adam(model.parameters(), lr=0.02)
    return model, {
        "optimizer": optimizer,
        "scheduler": optim.lr_scheduler.StepLR(optimizer, 2, gamma=0.5),
        "validation": blobs(20, seed=1),
        "metrics": ["accuracy"],
        "early_stopping": 50,
    }
