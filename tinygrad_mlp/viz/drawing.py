"""``draw``: one function for every kind of picture."""

from __future__ import annotations

import functools
from numbers import Integral, Real
from typing import Any, Literal

from tinygrad_mlp.check import Explanation, Report
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.nn import Module
from tinygrad_mlp.support.collector import collector_paused
from tinygrad_mlp.support.tree import leaves
from tinygrad_mlp.viz.explorer.page import page
from tinygrad_mlp.viz.graph.dot import GraphDot
from tinygrad_mlp.viz.graph.overview import Options
from tinygrad_mlp.viz.graph.scene import Scene
from tinygrad_mlp.viz.graph.text import tree
from tinygrad_mlp.viz.picture import Picture
from tinygrad_mlp.viz.plots.kernels import draw_kernels
from tinygrad_mlp.viz.plots.network import draw_network


def draw(subject: Any, **options: Any) -> Picture:
    """A picture of a graph, a network, a gradient check or a compiled function.

    It shows itself in a notebook, prints as text, and has ``.save(path)`` and ``.explore()``.

    ``subject`` is one of:

    - a Tensor, or a list or dict of them: the graph behind it, with values and gradients;
    - the result of ``gradcheck`` or ``explain``: the same, with the culprit marked;
    - a Module: its neurons and weights;
    - a function from ``compile`` that has been called: its kernels.

    The options are those of ``draw_graph``, ``draw_network`` and ``draw_kernels``.
    """
    if isinstance(subject, Module):
        return draw_network(subject, **options)
    if callable(subject) and hasattr(subject, "report"):
        return draw_kernels(subject, **options)
    return draw_graph(subject, **options)


@collector_paused()
def draw_graph(
    subject: Any,
    *,
    depth: int | None = None,
    fold: bool | None = None,
    expand: bool = False,
    max_nodes: int | None = None,
    backward: bool = False,
    color: bool = False,
    direction: Literal["LR", "TB"] | None = None,
    max_bytes: float = 5e6,
) -> Picture:
    """The graph behind some tensors, or behind the result of ``gradcheck`` or ``explain``.

    By default it shows as much as fits on a screen. Each of ``depth``, ``fold=False``, ``expand``
    and ``max_nodes`` lifts that limit.

    Args:
        subject: A Tensor, a list or dict of them, a report or an explanation.
        depth: How many levels of modules and backward passes to open. 0 makes a model one box.
        fold: Whether repeated layers and loops are drawn once, marked ×N. In large graphs they
            are by default. False also lifts the default limit on nodes.
        expand: Show the ops within functions such as ``cross_entropy``, and within passes.
        max_nodes: Open boxes, outer ones first, until there are about this many (100).
        backward: Turn the arrows round, and write on each the gradient that it carries.
        color: Colour each node by the size of its gradient.
        direction: "LR" for left to right, "TB" for top to bottom. By default, whichever fits.
        max_bytes: The HTML page holds whole arrays until it is this large, and then summaries.
    """
    for name, value, least in (("depth", depth, 0), ("max_nodes", max_nodes, 1)):
        if value is not None and not (isinstance(value, Integral) and value >= least):
            raise ValueError(f"{name} must be a whole number, at least {least}, not {value!r}.")
    if direction not in (None, "LR", "TB"):
        raise ValueError(f'direction must be "LR" or "TB", not {direction!r}.')

    if not (isinstance(max_bytes, Real) and max_bytes > 0):
        raise ValueError(f"max_bytes must be a positive number, not {max_bytes!r}.")

    report = getattr(subject, "report", subject) if isinstance(subject, AssertionError) else subject
    if isinstance(report, Report | Explanation):
        subject = report.output if isinstance(report, Report) else report.loss
        if subject is None:
            raise ValueError(f"This report has no graph to draw. It says:\n{report}")
    else:
        report = None
    scene = Scene(_tensors(subject), Options(depth, fold, expand, max_nodes), report)
    source, text = GraphDot(scene, backward, color, direction).source, tree(scene)
    return Picture(source, text, page=functools.partial(page, scene, text, color, max_bytes))


def _tensors(subject: Any) -> list[Tensor]:
    tensors = leaves(subject)
    strangers = [type(x).__name__ for x in tensors if not isinstance(x, Tensor)]
    if strangers or not tensors:
        raise TypeError(
            "draw needs a Tensor (or a list or dict of them), a Module, a gradcheck report or a "
            f"compiled function, not {strangers[0] if strangers else repr(subject)}. To see the "
            "graph of a function, call it and draw its result."
        )
    return tensors
