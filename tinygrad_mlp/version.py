"""What this package was built for, with the names of ``torch.version``."""

from tinygrad_mlp import __version__

__all__ = ["__version__", "cuda", "hip"]

cuda = hip = None
