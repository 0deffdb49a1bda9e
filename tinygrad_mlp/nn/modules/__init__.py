"""The layers and losses as modules, in files that have PyTorch's names."""

from typing import TYPE_CHECKING

from tinygrad_mlp.nn.modules.activation import *
from tinygrad_mlp.nn.modules.batchnorm import *
from tinygrad_mlp.nn.modules.container import *
from tinygrad_mlp.nn.modules.conv import *
from tinygrad_mlp.nn.modules.distance import *
from tinygrad_mlp.nn.modules.dropout import *
from tinygrad_mlp.nn.modules.flatten import *
from tinygrad_mlp.nn.modules.fold import *
from tinygrad_mlp.nn.modules.instancenorm import *
from tinygrad_mlp.nn.modules.lazy import *
from tinygrad_mlp.nn.modules.linear import *
from tinygrad_mlp.nn.modules.loss import *
from tinygrad_mlp.nn.modules.module import Module as Module
from tinygrad_mlp.nn.modules.normalization import *
from tinygrad_mlp.nn.modules.padding import *
from tinygrad_mlp.nn.modules.pixelshuffle import *
from tinygrad_mlp.nn.modules.pooling import *
from tinygrad_mlp.nn.modules.rnn import *
from tinygrad_mlp.nn.modules.sparse import *
from tinygrad_mlp.nn.modules.transformer import *
from tinygrad_mlp.nn.modules.upsampling import *

if not TYPE_CHECKING:  # a type checker follows the imports
    __all__ = [name for name, thing in vars().items() if isinstance(thing, type)]
