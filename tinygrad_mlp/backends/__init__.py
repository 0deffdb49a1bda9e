"""The switches of ``torch.backends``. They are all for GPUs, so setting one changes nothing."""

from types import SimpleNamespace

from tinygrad_mlp.backends import cudnn, mps

__all__ = ["cuda", "cudnn", "mps", "xpu"]

xpu = SimpleNamespace(is_available=mps.is_available)
cuda = SimpleNamespace(is_built=lambda: False, matmul=SimpleNamespace(allow_tf32=False))
