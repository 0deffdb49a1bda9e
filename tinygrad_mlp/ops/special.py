"""The error function, which NumPy lacks, from operations that it has. Neither formula branches."""

import numpy as np

from tinygrad_mlp.ops.op import Array

# Highest power first. tests/ops/fit_erf.py derives them.
# fmt: off
_ERF_SINGLE = (
    1.418746466295661e-07, -5.667756307366995e-06, 8.762579964220884e-05, -0.0006197343894523579,
    -0.00019191204876174782, 0.10276910102632043, 1.1283792686330691,
)
_ERF_DOUBLE = (
    728.2425783835723, -3182.4144694923225, 6169.024276704193, -6843.129616196848,
    4652.270334843644, -1904.6886234035887, 443.47767027317656, -93.24919228611144,
    47.59324489568932, -3.6703958242893986, -9.334608354440373, -0.5417359884284257,
    3.59652233443992, 1.2138906917153731, -0.5784463319207059, 0.15329054364820563,
    1.203147211381479, 1.2332712396234902, 1.1283791670955123,
)
_ERFC_SINGLE = (
    -0.16415181931173423, 0.6172974255964004, -0.597327444327263, -0.5856494709344301,
    1.0055996972824066, 2.1536446022133164, -7.399057884749984, 9.689175862542937,
    -7.155411811883288, 2.9999999907178307,
)
_ERFC_DOUBLE = (
    -0.007181077540324581, 0.07318340445369241, -0.3347180485887629, 0.9092971323492206,
    -1.645415754522109, 2.1272517722595268, -2.073139637284308, 1.5635475121449782,
    -0.894156845506818, 0.40895894271352873, -0.2049074602427758, 0.013629099352600598,
    0.11413134563109102, 0.1928211215658977, -0.2804729819790973, -0.7234145490560133,
    1.041275696514292, 2.1484499595087985, -7.3987125366514, 9.689174992309733, -7.155412503859789,
    3.0,
)
# fmt: on


def _polynomial(coefficients: tuple[float, ...], x: Array) -> Array:
    value = coefficients[0] * x
    for coefficient in coefficients[1:-1]:
        value = (value + coefficient) * x
    return value + coefficients[-1]


def erf(x: Array) -> Array:
    """tanh has nearly the right shape, and a polynomial corrects its argument."""
    if x.dtype.itemsize < 4:
        return erf(x.astype(np.float32)).astype(x.dtype)
    if x.dtype.itemsize == 4:
        return np.tanh(x * _polynomial(_ERF_SINGLE, np.minimum(x * x, 16)))
    square = np.minimum(x * x, 36)
    return np.tanh(x * _polynomial(_ERF_DOUBLE, square / (square + 12)))


def erfc(x: Array) -> Array:
    """The tail is exp(-x²) / x times something smooth, so it keeps its digits however small."""
    if x.dtype.itemsize < 4:
        return erfc(x.astype(np.float32)).astype(x.dtype)
    size = np.minimum(np.abs(x), 28)
    shifted = size + 3
    smooth = _polynomial(_ERFC_SINGLE if x.dtype.itemsize == 4 else _ERFC_DOUBLE, size / shifted)
    tail = np.exp(-size * size) * (smooth / shifted)
    return (x < 0).astype(x.dtype) * (2 - 2 * tail) + tail
