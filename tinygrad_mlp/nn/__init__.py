"""Modules, layers, losses and initialisers, all composed from ops."""

from tinygrad_mlp.nn import attention, functional, init, modules, parallel, parameter, utils
from tinygrad_mlp.nn.loading import IncompatibleKeys
from tinygrad_mlp.nn.mlp import MLP, LayerValues
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.nn.modules import *
from tinygrad_mlp.nn.modules.batchnorm import SyncBatchNorm as SyncBatchNorm
from tinygrad_mlp.nn.parallel import DataParallel
from tinygrad_mlp.nn.parameter import Buffer, Parameter
from tinygrad_mlp.nn.parameter import UninitializedParameter as UninitializedParameter
from tinygrad_mlp.nn.stateless import functional_call
from tinygrad_mlp.support.publishing import publish as _publish

__all__ = ["MLP", "IncompatibleKeys", "LayerValues", "Module", "Parameter", "functional_call"]
__all__ += ["Buffer", "DataParallel", "functional", "init", "modules", "parallel", "utils"]
__all__.extend([name for name in dir() if name[0].isupper() and name not in __all__])  # the layers
_publish(__name__)
