"""``summary``: a table of a model's layers, their output shapes and their parameters."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.nn import Module
from tinygrad_mlp.nn.modes import evaluating
from tinygrad_mlp.nn.preserving import preserved
from tinygrad_mlp.support.tree import leaves
from tinygrad_mlp.viz.formatting import for_console, printable


@dataclass
class Layer:
    """One module of a summary. ``parameters`` leaves out those that an earlier row counts."""

    name: str
    type: str
    #: The shape of each tensor that its first call returned.
    shapes: list[tuple[int, ...]]
    parameters: int
    calls: int = 0


@dataclass(repr=False)
class Summary:
    """What ``summary`` returns. It prints as a table."""

    layers: list[Layer]
    parameters: int
    trainable: int
    bytes: int

    def __repr__(self) -> str:
        rows = [("Layer", "Type", "Output shape", "Parameters")]
        for layer in self.layers:
            shapes = ", ".join(map(str, layer.shapes)) or "-"
            shapes += f" ×{layer.calls}" if layer.calls > 1 else ""
            count = f"{layer.parameters:,}" if layer.parameters else "-"
            rows.append((printable(layer.name) or "(model)", printable(layer.type), shapes, count))
        a, b, c, d = (max(map(len, column)) for column in zip(*rows, strict=True))
        head, *body = (f"{r[0]:<{a}}  {r[1]:<{b}}  {r[2]:<{c}}  {r[3]:>{d}}" for r in rows)
        total = f"{self.parameters:,} parameters, {self.trainable:,} trainable, "
        total += f"{self.bytes / 1e6:.1f} MB" if self.bytes >= 1e6 else f"{self.bytes / 1e3:.1f} kB"
        return for_console("\n".join([head, "─" * len(head), *body, "─" * len(head), total]))


def summary(model: Module, *inputs: Any, **keywords: Any) -> Summary:
    """A table of the layers of ``model``, with the shapes that they give on ``inputs``.

    The model runs once, in eval mode, and is left as it was. Without inputs it does not run.
    """
    if not isinstance(model, Module):
        raise TypeError(f"summary needs a Module, not {type(model).__name__}.")
    layers: dict[int, Layer] = {}
    counted: set[int] = set()
    for name, module in model.named_modules():
        own = [p for p in module.parameters(recurse=False) if id(p) not in counted]
        counted.update(map(id, own))
        layers[id(module)] = Layer(name, type(module).__name__, [], sum(p.numel() for p in own))

    def note(module: Module, args: Any, output: Any) -> None:
        layer = layers[id(module)]
        layer.shapes = layer.shapes or [x.shape for x in leaves(output) if isinstance(x, Tensor)]
        layer.calls += 1

    if inputs or keywords:
        with preserved(model, inputs, keywords), evaluating(model):
            for module in model.modules():
                module.register_forward_hook(note)  # undone with the rest
            model(*inputs, **keywords)
    parameters = list(model.parameters())
    return Summary(
        list(layers.values()),
        sum(p.numel() for p in parameters),
        sum(p.numel() for p in parameters if p.requires_grad),
        sum(p.numel() * p.dtype.itemsize for p in parameters),
    )
