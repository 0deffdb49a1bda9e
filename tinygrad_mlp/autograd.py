"""Differentiation as ``torch.autograd`` spells it."""

from tinygrad_mlp.core.passes import backward, grad

__all__ = ["backward", "grad"]
