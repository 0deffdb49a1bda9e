"""Where PyTorch keeps its datasets and loader."""

from tinygrad_mlp.utils import data

__all__ = ["data"]
