"""The arrays of a page: a summary of each, and the elements of as many as there is room for."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tinygrad_mlp.ops.op import Array
from tinygrad_mlp.viz import formatting
from tinygrad_mlp.viz.formatting import number

MOST_ELEMENTS = 10_000  # of an array that is held whole
_CORNER, _BINS = 16, 20
_DETAILS_BYTES = 60  # about what a histogram and its statistics take, once compressed


class Arrays:
    """``found`` describes each array, and says where in ``elements`` its bytes are."""

    def __init__(self) -> None:
        self.found: list[dict[str, Any]] = []
        self.elements = bytearray()
        self._arrays: list[np.ndarray] = []
        self._urgencies: list[float] = []
        self._by_id: dict[tuple[int, bool], tuple[Array, int]] = {}
        self._by_content: dict[object, int] = {}

    def number(self, array: Array, urgency: float, gradient: bool = False) -> int | None:
        """Where ``array`` is in ``found``. The lower its ``urgency``, the sooner it gets room."""
        if not formatting.has_values(array):
            return None
        if (id(array), gradient) not in self._by_id:
            values = np.asarray(array)
            content = values.tobytes() if values.size <= MOST_ELEMENTS else id(array)
            key = content, values.shape, values.dtype, gradient
            if key not in self._by_content:
                self._by_content[key] = len(self.found)
                self.found.append(_summary(values, gradient))
                self._arrays.append(values)
                self._urgencies.append(urgency)
            self._by_id[id(array), gradient] = array, self._by_content[key]
        index = self._by_id[id(array), gradient][1]
        self._urgencies[index] = min(self._urgencies[index], urgency)
        return index

    def add_elements(self, room: float) -> None:
        """Fill about ``room`` bytes. Of a large array the page holds a corner."""
        starts: dict[bytes, int] = {}
        for index in sorted(range(len(self.found)), key=self._urgencies.__getitem__):
            array = held = self._arrays[index]
            if array.size > MOST_ELEMENTS:
                kept = (_CORNER**2,) if array.ndim == 1 else (_CORNER, _CORNER)
                held = array[tuple(slice(n) for n in (1,) * (array.ndim - 2) + kept)]
            has_details = array.size > 12
            cost = held.nbytes + (_DETAILS_BYTES if has_details else 4)
            if cost > room and self._urgencies[index] >= 0:
                continue
            stored = held.astype("<f4" if held.dtype.char == "e" else held.dtype.newbyteorder("<"))
            if (data := stored.tobytes()) not in starts:
                starts[data] = len(self.elements)
                self.elements += data
            else:
                cost -= held.nbytes
            room -= cost
            self.found[index] |= {"start": starts[data], "type": stored.dtype.name}
            self.found[index] |= {"held": held.shape} if held is not array else {}
            self.found[index] |= _details(array) if has_details else {}


def _summary(array: np.ndarray, gradient: bool) -> dict[str, Any]:
    words = {"brief": formatting.brief(array, gradient, most=4), "shape": array.shape}
    if formatting.not_finite(array):
        words["faults"] = formatting.non_finite_counts(array)
    return words


def _details(array: np.ndarray) -> dict[str, Any]:
    """A histogram of the finite elements, and their least, mean, deviation and greatest."""
    flat = formatting.finite(array)
    if not flat.size:
        return {}
    low, high = flat.min(), flat.max()
    places = (flat / 2 - low / 2) / ((high / 2 - low / 2) or 1)  # halves cannot overflow
    counts = np.bincount(np.minimum(places * _BINS, _BINS - 1).astype(int), minlength=_BINS)
    statistics = list(map(number, (low, *formatting.mean_and_std(flat), high)))
    return {"histogram": counts.tolist(), "statistics": statistics}


def magnitude(array: Array) -> float | str | None:
    """The root mean square, for JSON. An array with a NaN has none, and an absent one is None."""
    if not formatting.has_values(array):
        return None
    size = formatting.rms(array)
    is_spoilt = np.isnan(array).any() or (not size and formatting.not_finite(array))
    return "not finite" if is_spoilt or not math.isfinite(size) else float(f"{size:.3g}")
