"""``draw``: one function for every kind of picture."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.core.tree import leaves
from tinygrad_mlp.viz.dot import GraphDot
from tinygrad_mlp.viz.graph import Graph
from tinygrad_mlp.viz.picture import Picture
from tinygrad_mlp.viz.text import tree
from tinygrad_mlp.viz.view import View


def draw(subject: Any, *, depth=None, fold=None, expand=False, max_nodes=None, backward=False, color=False, direction=None) -> Picture:
    """Draw the graph behind a tensor."""
    culprit, heading = None, []
    if hasattr(subject, "verdict"):
        culprit, subject = subject.culprit and subject.culprit.node, subject.output
    graph = Graph(leaves(subject))
    view = View(graph, depth, fold, expand, max_nodes, graph.vertex_of(culprit))
    return Picture(GraphDot(view, heading, backward, color, direction).source, tree(view))
