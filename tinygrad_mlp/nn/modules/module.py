"""``Module``, at PyTorch's path."""

from tinygrad_mlp.nn.loading import IncompatibleKeys as _IncompatibleKeys
from tinygrad_mlp.nn.module import Module

__all__ = ["Module", "_IncompatibleKeys"]
