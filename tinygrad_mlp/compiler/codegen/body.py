"""What a kernel does at each element, and the code for one vector of elements.

A kernel is described by plain tuples that name no memory, so equal kernels share their code.
It is called as ``kernel(pointers, part)``: ``pointers`` holds the address of each array that it
uses, and ``part`` says which share of the work to do.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.compiler.codegen.builder import I64, POINTER, FunctionBuilder, Var
from tinygrad_mlp.compiler.codegen.elementwise import COSTS, compute

Strides = tuple[int, ...]


class Instr(NamedTuple):
    """One line of a body.

    Beside the elementwise ops there are "literal", "iota", "product" (the finished element of a
    matrix product), "load", "store", "accumulate" and "reduce". The last operand of a load or
    store may be a further offset.
    """

    op: str
    dtype: np.dtype
    #: Earlier lines, by position.
    args: tuple[int, ...] = ()
    #: For memory: which of the kernel's arrays, and its stride along each axis of the loop.
    pointer: int = -1
    strides: Strides | None = None
    #: The bytes of a literal, the start of an iota, or the op of a reduction.
    data: Any = None


Body = tuple[Instr, ...]


def restrided(body: Sequence[Instr], change: Callable[[Strides], Sequence[int]]) -> Body:
    """The body for a loop whose axes have been rearranged."""
    return tuple(
        [i if i.strides is None else i._replace(strides=tuple(change(i.strides))) for i in body]
    )


def cycles(body: Sequence[Instr]) -> float:
    """A rough cost for one vector of elements."""
    return sum(map(_cost, body))


def _cost(instr: Instr) -> float:
    if instr.op == "mul" and instr.dtype.kind in "iu" and instr.dtype.itemsize == 8:
        return 4  # most processors have no instruction for it
    return COSTS.get(instr.op, 0.5) if instr.op != "literal" else 0


def has_long_waits(body: Sequence[Instr]) -> bool:
    """Whether it is mostly a chain of dependent arithmetic, best done two vectors at a time."""
    chains: list[float] = []
    for instr in body:
        chains.append(_cost(instr) + max((chains[i] for i in instr.args), default=0))
    return len(body) < 100 and 12 < max(chains) < 100


def open_kernel(count: int) -> tuple[FunctionBuilder, list[Var], Var]:
    """Start a kernel on ``count`` arrays. Return it, their addresses and its ``part``."""
    f = FunctionBuilder(POINTER, I64)
    return f, [f.args[0].at(i).load(POINTER) for i in range(count)], f.args[1]


def share(count: int, part: Var, parts: int, unit: int = 1) -> tuple[Any, Any]:
    """The stretch of ``range(count)`` that falls to ``part``, cut at multiples of ``unit``."""
    if parts == 1:
        return 0, count
    units = -(-count // unit)
    stop = (part + 1) * units // parts * unit
    return part * units // parts * unit, stop.intrinsic("smin", count) if count % unit else stop


def offset(indices: Sequence[Any], strides: Sequence[Any]) -> Any:
    """The sum of each index times its stride, with no needless instructions."""
    total: Any = 0
    for index, stride in zip(indices, strides, strict=True):
        if stride and (index.name != "0" if isinstance(index, Var) else index):
            term = index if stride == 1 else index * stride
            total = term if isinstance(total, int) and total == 0 else total + term
    return total


class BodyWriter:
    """Emits a body. Whatever is the same for all elements is loaded once, up front."""

    def __init__(self, f: FunctionBuilder, body: Body, pointers: list[Var]) -> None:
        self.f, self.body, self.pointers = f, body, pointers
        self.fixed: dict[int, Var] = {}
        for line, instr in enumerate(body):
            if instr.op == "literal":
                self.fixed[line] = f.number(np.frombuffer(instr.data, instr.dtype)[0], instr.dtype)
            elif instr.op == "load" and not instr.args and not any(instr.strides or ()):
                self.fixed[line] = pointers[instr.pointer].load(instr.dtype)

    def emit(
        self, indices: list[Any], lanes: int, count: int, product: Var | None = None
    ) -> list[Var]:
        """Do ``count`` elements from ``indices`` on, along the last axis. Return every line."""
        values: list[Any] = []
        for line, instr in enumerate(self.body):
            args = [values[i] for i in instr.args]
            value = self.fixed.get(line)
            if value is not None or instr.op == "reduce":
                pass
            elif instr.op == "product":
                value = product
            elif instr.op == "iota":
                value = self._positions(instr, indices, lanes, instr.data).astype(instr.dtype)
            elif instr.op == "load":
                value = self._load(instr, indices, lanes, count, args)
            elif instr.op in ("store", "accumulate"):
                new = args.pop(0).splat(lanes)
                if instr.op == "accumulate":
                    old = self._load(instr, indices, lanes, count, args)
                    new = compute("add", [old, new], instr.dtype)
                self._store(instr, indices, new, count, args)
            else:
                value = compute(instr.op, args, instr.dtype)
            values.append(value)
        return values

    def _positions(self, instr: Instr, indices: list[Any], lanes: int, start: Any) -> Var:
        strides = instr.strides or ()
        first = self.f.number(offset([*indices, start], [*strides, 1]))
        if lanes == 1 or strides[-1] == 0:
            return first
        return first + self.f.vector([lane * strides[-1] for lane in range(lanes)], I64)

    def address(
        self, instr: Instr, indices: list[Any], lanes: int, extra: Sequence[Var] = ()
    ) -> Var:
        """One pointer if the lanes are neighbours in memory (or all the same); else one each."""
        further = extra[0] if extra else self.f.number(0)
        neighbours = further.lanes == 1 and (instr.strides or (0,))[-1] in (0, 1)
        position = self._positions(instr, indices, 1 if neighbours else lanes, further)
        return self.pointers[instr.pointer].at(position, instr.dtype)

    def _load(
        self, instr: Instr, indices: list[Any], lanes: int, count: int, extra: list[Var]
    ) -> Var:
        stride, dtype = (instr.strides or (0,))[-1], instr.dtype
        if stride == 2 and count > 1 and not extra:  # two loads are far quicker than a gather
            first = self.address(instr, indices, 1)
            halves = [load(first.at(at, dtype), dtype, lanes, count) for at in (0, count - 1)]
            picks = [i if i < count else lanes + i - (count - 1) for i in range(0, 2 * count, 2)]
            return halves[0].shuffle(halves[1], picks + [0] * (lanes - count))
        address = self.address(instr, indices, lanes, extra)
        if address.lanes == 1 and stride == 0:
            return address.load(dtype)
        return load(address, dtype, lanes, count)

    def _store(
        self, instr: Instr, indices: list[Any], new: Var, count: int, extra: list[Var]
    ) -> None:
        *outer, stride = instr.strides or (0,)
        lanes, dtype = new.lanes, instr.dtype
        if stride != 2 or count < 2 or extra or any(n % 2 for n in outer):
            store(self.address(instr, indices, lanes, extra), new, count)
            return
        # No other pass writes the elements in between, so they can be read and put back.
        places = {at: self.address(instr, indices, 1).at(at, dtype) for at in (0, count - 1)}
        olds = [load(place, dtype, lanes, count) for place in places.values()]
        for (at, place), old in zip(places.items(), olds, strict=True):
            picks = [i if (at + i) % 2 else lanes + (at + i) // 2 for i in range(lanes)]
            store(place, old.shuffle(new, picks), count)


def load(address: Var, dtype: np.dtype, lanes: int, count: int) -> Var:
    """A vector of which only the first ``count`` lanes are read."""
    mask = address.f.first_lanes(count, lanes) if count < lanes else None
    return address.load(dtype, lanes, mask)


def store(address: Var, values: Var, count: int) -> None:
    """Write the first ``count`` lanes."""
    if count >= values.lanes:
        address.store(values)
    elif address.lanes > 1 or values.lanes * values.dtype.itemsize >= 64:
        address.store(values, address.f.first_lanes(count, values.lanes))
    else:  # masked stores are slow, or missing, before AVX-512
        start = 0
        while start < count:
            stop = start + (1 << (count - start).bit_length() - 1)
            address.at(start, values.dtype).store(values.shuffle(values, range(start, stop)))
            start = stop
