"""Putting a model in train or eval mode for a while."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tinygrad_mlp.core.modes import no_grad
from tinygrad_mlp.nn.module import Module


@contextlib.contextmanager
def in_mode(model: Module, training: bool) -> Iterator[None]:
    """Put the model in a mode for a while. Layers that were set apart for training stay so."""
    before = [(layer, layer.training) for layer in model.modules()]
    if not (training and model.training):
        model.train(training)
    try:
        yield
    finally:
        for layer, was_training in before:
            layer.training = was_training


@contextlib.contextmanager
def evaluating(model: object) -> Iterator[None]:
    """Run a model or a function with no dropout, no new running statistics and no graph."""
    with no_grad(), in_mode(model if isinstance(model, Module) else Module(), training=False):
        yield
