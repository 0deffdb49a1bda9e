"""Tools for modules and their parameters."""

from tinygrad_mlp.nn.utils import parametrizations, parametrize, prune, rnn, stateless
from tinygrad_mlp.nn.utils.clip_grad import (
    clip_grad_norm,
    clip_grad_norm_,
    clip_grad_value_,
    clip_grads_with_norm_,
    get_total_norm,
)
from tinygrad_mlp.nn.utils.convert_parameters import parameters_to_vector, vector_to_parameters
from tinygrad_mlp.nn.utils.init import skip_init
from tinygrad_mlp.nn.utils.spectral_norm import remove_spectral_norm, spectral_norm
from tinygrad_mlp.nn.utils.weight_norm import remove_weight_norm, weight_norm
from tinygrad_mlp.support.publishing import publish as _publish

__all__ = [
    "clip_grad_norm",
    "clip_grad_norm_",
    "clip_grad_value_",
    "clip_grads_with_norm_",
    "get_total_norm",
    "parameters_to_vector",
    "parametrizations",
    "parametrize",
    "prune",
    "remove_spectral_norm",
    "remove_weight_norm",
    "rnn",
    "skip_init",
    "spectral_norm",
    "vector_to_parameters",
    "weight_norm",
]
_publish(__name__)
