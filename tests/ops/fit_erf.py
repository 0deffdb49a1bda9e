"""Derives the coefficients in ops/erf.py. It needs mpmath: python tests/ops/fit_erf.py"""

import mpmath as mp

mp.mp.dps = 90


def fit(degree, samples):
    """The polynomial with the least worst error over (point, value, weight), by Lawson's method."""
    emphasis = [mp.mpf(1)] * len(samples)
    for _ in range(6):
        scaled = [(t, y, w * mp.sqrt(e)) for (t, y, w), e in zip(samples, emphasis, strict=True)]
        a = mp.matrix([[w * t**k for k in range(degree, -1, -1)] for t, _, w in scaled])
        found = list(mp.lu_solve(a.T * a, a.T * mp.matrix([w * y for _, y, w in scaled])))
        errors = [abs(w * (mp.polyval(found, t) - y)) for t, y, w in samples]
        emphasis = [e * error / max(errors) for e, error in zip(emphasis, errors, strict=True)]
    return tuple(map(float, found))


def nodes(low, high, count=80):
    return [low + (high - low) * (1 - mp.cos(mp.pi * (i + 0.5) / count)) / 2 for i in range(count)]


def erf_samples(top, squeeze):
    """atanh(erf(x)) / x, weighted by how much an error in it moves erf(x), relatively."""
    return [
        (squeeze(x * x), mp.atanh(mp.erf(x)) / x, x * mp.erfc(x) * (1 + mp.erf(x)) / mp.erf(x))
        for x in nodes(0, top)
    ]


def erfc_samples(top):
    """erfc(x) * exp(x²) * (x + 3), against t = x / (x + 3)."""
    points = [(t, 3 * t / (1 - t)) for t in nodes(0, mp.mpf(top) / (top + 3))]
    values = [(t, mp.erfc(x) * mp.exp(x * x) * (x + 3)) for t, x in points]
    return [(t, y, 1 / y) for t, y in values]


def erfinv_samples(top):
    """erfinv(y) / y, against t = 1 - 18 / (w + 12), where w = -log(1 - y²) goes up to ``top``."""
    points = [(t, 18 / (1 - t) - 12) for t in nodes(-0.5, 1 - mp.mpf(18) / (top + 12))]
    values = [(t, mp.erfinv(y := mp.sqrt(-mp.expm1(-w))) / y) for t, w in points]
    return [(t, y, 1 / y) for t, y in values]


if __name__ == "__main__":
    print("_ERF_SINGLE =", fit(6, erf_samples(4, lambda s: s)))
    print("_ERF_DOUBLE =", fit(18, erf_samples(6, lambda s: s / (s + 12))))
    print("_ERFC_SINGLE =", fit(9, erfc_samples(11)))
    print("_ERFC_DOUBLE =", fit(21, erfc_samples(28)))
    print("_ERFINV_SINGLE =", fit(12, erfinv_samples(16)))
    print("_ERFINV_DOUBLE =", fit(36, erfinv_samples(36.1)))
