"""The types of what functions and methods return, for annotations and ``isinstance``."""

from tinygrad_mlp.core.node import Handle
from tinygrad_mlp.functions.decompositions import QR, SVD, Eigh, LeastSquares, TransposedSVD
from tinygrad_mlp.functions.devices import Device
from tinygrad_mlp.functions.matrices import SignedLog
from tinygrad_mlp.functions.shape import ElementCount
from tinygrad_mlp.functions.sorting import Picked
from tinygrad_mlp.functions.statistics import Extremes

__all__ = [
    "QR",
    "SVD",
    "Device",
    "Eigh",
    "ElementCount",
    "Extremes",
    "Handle",
    "LeastSquares",
    "Picked",
    "SignedLog",
    "TransposedSVD",
]
