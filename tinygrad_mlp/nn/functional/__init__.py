"""Layers and losses as plain functions: ``import tinygrad_mlp.nn.functional as F``."""

from tinygrad_mlp.functions.joining import pad as pad
from tinygrad_mlp.functions.shape import flatten as flatten
from tinygrad_mlp.nn.functional.activations import *
from tinygrad_mlp.nn.functional.adaptive import *
from tinygrad_mlp.nn.functional.attention import *
from tinygrad_mlp.nn.functional.classification import *
from tinygrad_mlp.nn.functional.convolution import *
from tinygrad_mlp.nn.functional.ctc import *
from tinygrad_mlp.nn.functional.distances import *
from tinygrad_mlp.nn.functional.dropouts import *
from tinygrad_mlp.nn.functional.embeddings import *
from tinygrad_mlp.nn.functional.grids import *
from tinygrad_mlp.nn.functional.layers import *
from tinygrad_mlp.nn.functional.losses import *
from tinygrad_mlp.nn.functional.margins import *
from tinygrad_mlp.nn.functional.normalization import *
from tinygrad_mlp.nn.functional.pooling import *
from tinygrad_mlp.nn.functional.resampling import *
from tinygrad_mlp.support.publishing import publish as _publish

__all__ = [name for name, thing in vars().items() if callable(thing) and name[0] != "_"]
_publish(__name__)
