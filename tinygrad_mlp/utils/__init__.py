"""Where PyTorch keeps its datasets, its loader and ``checkpoint``."""

from tinygrad_mlp.support.absent import absent
from tinygrad_mlp.utils import _pytree, checkpoint, data, hooks

__all__ = ["checkpoint", "data"]

backcompat = absent("utils.backcompat")  # old programs turn its warnings on
