"""Optimisers and learning-rate schedules."""

from tinygrad_mlp.optim.optimizer import Optimizer
from tinygrad_mlp.optim.rules import SGD, Adagrad, Adam, AdamW, RMSprop

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Optimizer", "RMSprop"]
