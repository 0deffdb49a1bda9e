"""Pictures of graphs and networks, plots of training, and gradients written out as NumPy."""

from tinygrad_mlp.export.source import to_numpy_source
from tinygrad_mlp.export.standalone import ExportError
from tinygrad_mlp.support.publishing import publish as _publish
from tinygrad_mlp.viz.drawing import draw, draw_graph
from tinygrad_mlp.viz.model_summary import Layer, Summary, summary
from tinygrad_mlp.viz.picture import Explorer, Picture
from tinygrad_mlp.viz.plots.kernels import draw_kernels
from tinygrad_mlp.viz.plots.network import draw_network
from tinygrad_mlp.viz.plots.training import plot_decision_boundary, plot_gradient_flow, plot_history

__all__ = [
    "Explorer",
    "ExportError",
    "Layer",
    "Picture",
    "Summary",
    "draw",
    "draw_graph",
    "draw_kernels",
    "draw_network",
    "plot_decision_boundary",
    "plot_gradient_flow",
    "plot_history",
    "summary",
    "to_numpy_source",
]
_publish(__name__)
