"""Pictures of graphs and networks, plots of training, and gradients written out as NumPy."""

from tinygrad_mlp.viz.drawing import draw
from tinygrad_mlp.viz.picture import Picture

__all__ = ["Picture", "draw"]
