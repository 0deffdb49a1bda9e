"""The types of what functions and methods return, for annotations and ``isinstance``."""

from tinygrad_mlp.core.node import Handle
from tinygrad_mlp.functions.decompositions import QR, SVD, Eigh, LeastSquares, TransposedSVD
from tinygrad_mlp.functions.devices import Device
from tinygrad_mlp.functions.elimination import PLU, PackedLU
from tinygrad_mlp.functions.matrices import CheckedFactor, SignedLog, Solved
from tinygrad_mlp.functions.shape import ElementCount
from tinygrad_mlp.functions.sorting import Picked
from tinygrad_mlp.functions.statistics import Extremes

__all__ = [
    "PLU",
    "QR",
    "SVD",
    "CheckedFactor",
    "Device",
    "Eigh",
    "ElementCount",
    "Extremes",
    "Handle",
    "LeastSquares",
    "PackedLU",
    "Picked",
    "SignedLog",
    "Solved",
    "TransposedSVD",
]
