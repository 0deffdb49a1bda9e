"""For libraries that ask whether a tensor has a tangent. None has: forward mode is ``tg.jvp``."""

from typing import NamedTuple

from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.support.absent import absent_from


class UnpackedDualTensor(NamedTuple):
    """A tensor and its tangent."""

    primal: Tensor
    tangent: None


def unpack_dual(tensor: Tensor, *, level: int | None = None) -> UnpackedDualTensor:
    """The tensor itself, and None."""
    return UnpackedDualTensor(tensor, None)


__getattr__ = absent_from("autograd.forward_ad")
