"""The functions on Tensors, with PyTorch's names. Importing them makes them methods too."""

from tinygrad_mlp.core.functions import operators
from tinygrad_mlp.core.functions.basics import *
from tinygrad_mlp.core.functions.linalg import matmul
