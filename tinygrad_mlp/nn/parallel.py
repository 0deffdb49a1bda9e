"""``DataParallel``, as PyTorch runs it on a machine with no GPU."""

from __future__ import annotations

from typing import Any

from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.support.absent import absent

__all__ = ["DataParallel"]

DistributedDataParallel = absent("nn.parallel.DistributedDataParallel")


class DataParallel(Module):
    """Calls ``module``. The keys of its state dict start with ``module.``."""

    def __init__(
        self, module: Module, device_ids: Any = None, output_device: Any = None, dim: int = 0
    ) -> None:
        self.module, self.device_ids, self.dim = module, list[int](), dim

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        """Call the module."""
        return self.module(*inputs, **kwargs)
