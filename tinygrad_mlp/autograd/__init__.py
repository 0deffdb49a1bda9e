"""Differentiation as ``torch.autograd`` spells it."""

from typing import TYPE_CHECKING, Any

from tinygrad_mlp.autograd import forward_ad, functional
from tinygrad_mlp.autograd.function import Function, FunctionCtx
from tinygrad_mlp.autograd.passes import backward, grad
from tinygrad_mlp.core.modes import enable_grad, inference_mode, no_grad, set_grad_enabled
from tinygrad_mlp.functions.switches import detect_anomaly, set_detect_anomaly
from tinygrad_mlp.functions.typed import Variable
from tinygrad_mlp.support.locks import load
from tinygrad_mlp.support.publishing import publish as _publish

__all__ = [
    "Function",
    "FunctionCtx",
    "Variable",
    "backward",
    "detect_anomaly",
    "enable_grad",
    "forward_ad",
    "functional",
    "grad",
    "inference_mode",
    "no_grad",
    "set_detect_anomaly",
    "set_grad_enabled",
]
_publish(__name__)

if TYPE_CHECKING:
    from tinygrad_mlp.check.torch_names import gradcheck as gradcheck
    from tinygrad_mlp.check.torch_names import gradgradcheck as gradgradcheck
else:  # to a type checker, this would make every name valid

    def __getattr__(name: str) -> Any:
        if name not in ("gradcheck", "gradgradcheck"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(load("tinygrad_mlp.check.torch_names"), name)  # which loads on first use
