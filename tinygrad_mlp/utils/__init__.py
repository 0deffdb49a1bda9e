"""Where PyTorch keeps its datasets, its loader and ``checkpoint``."""

from tinygrad_mlp.utils import checkpoint, data

__all__ = ["checkpoint", "data"]
