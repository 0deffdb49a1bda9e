"""Where PyTorch keeps its datasets, its loader and ``checkpoint``."""

from tinygrad_mlp.utils import _pytree, checkpoint, data

__all__ = ["checkpoint", "data"]
