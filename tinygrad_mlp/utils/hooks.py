"""PyTorch's name for what registering a hook returns."""

from tinygrad_mlp.core.node import Handle as RemovableHandle

__all__ = ["RemovableHandle"]
