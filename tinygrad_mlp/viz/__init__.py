"""Pictures of graphs and networks, plots of training, and gradients written out as NumPy."""

from tinygrad_mlp.viz.drawing import draw, draw_graph
from tinygrad_mlp.viz.kernels import draw_kernels
from tinygrad_mlp.viz.layers import Summary, summary
from tinygrad_mlp.viz.network import draw_network
from tinygrad_mlp.viz.picture import Picture
from tinygrad_mlp.viz.plots import plot_decision_boundary, plot_gradient_flow, plot_history
from tinygrad_mlp.viz.source import to_numpy_source
from tinygrad_mlp.viz.standalone import ExportError

__all__ = [
    "ExportError",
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
