"""``functional_call``, at one of PyTorch's paths."""

from tinygrad_mlp.nn.stateless import functional_call

__all__ = ["functional_call"]
