"""Functions of functions, as JAX spells them. They nest with each other and with ``compile``."""

from tinygrad_mlp.support.publishing import publish as _publish
from tinygrad_mlp.transforms.checkpoint import checkpoint
from tinygrad_mlp.transforms.derivatives import grad, hvp, jvp, value_and_grad, vjp
from tinygrad_mlp.transforms.jacobians import hessian, jacobian
from tinygrad_mlp.transforms.scan import scan
from tinygrad_mlp.transforms.vmap import BatchingError, vmap

__all__ = [
    "BatchingError",
    "checkpoint",
    "grad",
    "hessian",
    "hvp",
    "jacobian",
    "jvp",
    "scan",
    "value_and_grad",
    "vjp",
    "vmap",
]
_publish(__name__)
