"""Writing LLVM's assembly language with Python's operators.

This builds text directly, which is several times faster than ``llvmlite.ir``. Only numbers and
names of our own ever go into it.
"""

from __future__ import annotations

import functools
import hashlib
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

BOOL, I32, I64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)
F32, F64 = np.dtype(np.float32), np.dtype(np.float64)
POINTER = np.dtype(object)
EXTERNAL = "c."  # starts the symbol of a C function

_FLOATS = {2: "i16", 4: "float", 8: "double"}  # float16 is only ever moved


@functools.cache
def type_name(dtype: np.dtype, lanes: int = 1) -> str:
    """LLVM's name for a scalar or vector type."""
    special = {"b": "i1", "O": "ptr", "f": _FLOATS.get(dtype.itemsize)}
    scalar = special.get(dtype.kind) or f"i{8 * dtype.itemsize}"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def _arithmetic(floating: str, signed: str, unsigned: str = "", swap: bool = False) -> Any:
    def operator(self: Var, other: Any) -> Var:
        name = {"f": floating, "i": signed}.get(self.dtype.kind, unsigned or signed)
        a, b = self.f.alike(other, self) if swap else self.f.alike(self, other)
        return self.f.emit(BOOL if "cmp" in name else a.dtype, a.lanes, f"{name} {a}, {b.name}")

    return operator


@dataclass(eq=False, slots=True)
class Var:
    """A scalar or vector in generated code. Its operators emit instructions."""

    f: FunctionBuilder
    name: str
    dtype: np.dtype
    lanes: int = 1

    @property
    def type(self) -> str:
        """LLVM's name for the type."""
        return type_name(self.dtype, self.lanes)

    @property
    def suffix(self) -> str:
        """The type as the names of intrinsics spell it."""
        scalar = type_name(self.dtype)
        scalar = {"float": "f32", "double": "f64", "ptr": "p0"}.get(scalar, scalar)
        return scalar if self.lanes == 1 else f"v{self.lanes}{scalar}"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", swap=True)
    __floordiv__ = _arithmetic("", "udiv")
    __and__, __or__ = _arithmetic("", "and"), _arithmetic("", "or")
    __xor__ = _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr", "lshr")
    __lt__ = _arithmetic("fcmp olt", "icmp slt", "icmp ult")
    __le__ = _arithmetic("fcmp ole", "icmp sle", "icmp ule")
    __gt__ = _arithmetic("fcmp ogt", "icmp sgt", "icmp ugt")
    __ge__ = _arithmetic("fcmp oge", "icmp sge", "icmp uge")
    eq, ne = _arithmetic("fcmp oeq", "icmp eq"), _arithmetic("fcmp une", "icmp ne")

    def __neg__(self) -> Var:
        floating = self.dtype.kind == "f"
        return self.f.emit(self.dtype, self.lanes, f"fneg {self}") if floating else 0 - self

    def __invert__(self) -> Var:
        return self ^ ~self.dtype.type(0)

    def select(self, if_true: Any, if_false: Any) -> Var:
        """Choose by this condition, lane by lane."""
        a, b = self.f.alike(if_true, if_false)
        a, b = a.splat(self.lanes), b.splat(self.lanes)
        return self.f.emit(a.dtype, a.lanes, f"select {self}, {a}, {b}")

    def intrinsic(self, name: str, *others: Any) -> Var:
        """One of LLVM's functions whose operands and result all have this type."""
        args = [self, *[self.f.alike(self, other)[1] for other in others]]
        return self.f.call(f"llvm.{name}.{self.suffix}", args, self.dtype, self.lanes)

    def fma(self, factor: Any, term: Any) -> Var:
        """``self * factor + term``, with one rounding where the machine can."""
        return self.intrinsic("fmuladd", factor, term)

    def convert(self, instruction: str, dtype: np.dtype) -> Var:
        """Apply a conversion, unless LLVM sees no difference between the types."""
        name = type_name(dtype, self.lanes)
        if name == self.type:
            return Var(self.f, self.name, dtype, self.lanes)
        return self.f.emit(dtype, self.lanes, f"{instruction} {self} to {name}")

    def view(self, dtype: np.dtype) -> Var:
        """The same bits as another type."""
        return self.convert("bitcast", dtype)

    def astype(self, dtype: np.dtype) -> Var:
        """The same number as another type, as NumPy would convert it."""
        source, wider = self.dtype.kind, dtype.itemsize >= self.dtype.itemsize
        if dtype.kind == "b":
            return self if source == "b" else self.ne(0)
        if dtype.kind == "f":
            between_floats = "fpext" if wider else "fptrunc"
            return self.convert({"f": between_floats, "i": "sitofp"}.get(source, "uitofp"), dtype)
        if source == "f":  # out of range, LLVM's result is poison until it is frozen
            whole = self.convert("fptoui" if dtype == np.uint64 else "fptosi", I64)
            return self.f.emit(I64, self.lanes, f"freeze {whole}").astype(dtype)
        return self.convert(("sext" if source == "i" else "zext") if wider else "trunc", dtype)

    def splat(self, lanes: int) -> Var:
        """A scalar in every lane. A vector stays as it is."""
        if self.lanes > 1 or lanes == 1:
            return self
        vector = type_name(self.dtype, lanes)
        if not self.name.startswith("%"):
            return Var(self.f, f"splat ({self})", self.dtype, lanes)
        first = self.f.emit(self.dtype, lanes, f"insertelement {vector} poison, {self}, i32 0")
        spread = f"shufflevector {first}, {vector} poison, <{lanes} x i32> zeroinitializer"
        return self.f.emit(self.dtype, lanes, spread)

    def shuffle(self, other: Var, picks: Sequence[int]) -> Var:
        """The lanes ``picks`` of this vector followed by ``other``."""
        if len(picks) == 1:
            return self.f.emit(self.dtype, 1, f"extractelement {self}, i32 {picks[0]}")
        mask = self.f.vector(picks, I32)
        return self.f.emit(self.dtype, len(picks), f"shufflevector {self}, {other}, {mask}")

    def at(self, offset: Any, dtype: np.dtype = I64) -> Var:
        """This pointer, moved on by ``offset`` elements of ``dtype``."""
        if not isinstance(offset, Var) and offset == 0:
            return self
        index = self.f.number(offset, I64)
        element = f"i{8 * dtype.itemsize}"
        return self.f.emit(POINTER, index.lanes, f"getelementptr {element}, {self}, {index}")

    def load(self, dtype: np.dtype = I64, lanes: int = 1, mask: Var | None = None) -> Var:
        """Read from this pointer, or from each of these. Lanes outside ``mask`` are zero."""
        if dtype.kind == "b":
            return self.load(np.dtype(np.uint8), lanes, mask).ne(0)
        if mask is None and self.lanes == 1:
            return self.f.emit(dtype, lanes, f"load {type_name(dtype, lanes)}, {self}, align 1")
        zero = self.f.number(0, dtype, lanes)
        name = f"llvm.masked.{'gather' if self.lanes > 1 else 'load'}.{zero.suffix}.{self.suffix}"
        return self.f.call(name, [*self._masked(dtype, lanes, mask), zero], dtype, lanes)

    def store(self, value: Any, mask: Var | None = None) -> None:
        """Write to this pointer, or to each of these, in the lanes of ``mask``."""
        value = self.f.number(value, I64)
        if value.dtype.kind == "b":
            value = value.astype(np.dtype(np.uint8))
        if mask is None and self.lanes == 1:
            self.f.lines.append(f"store {value}, {self}, align 1")
        else:
            name = f"llvm.masked.{'scatter' if self.lanes > 1 else 'store'}"
            args = [value, *self._masked(value.dtype, value.lanes, mask)]
            self.f.call(f"{name}.{value.suffix}.{self.suffix}", args)

    def _masked(self, dtype: np.dtype, lanes: int, mask: Var | None) -> list[Var]:
        return [self, self.f.number(dtype.itemsize, I32), mask or self.f.number(1, BOOL, lanes)]


@dataclass
class Loop:
    """A loop being written. Replace ``carried`` with the values for the next pass."""

    index: Var
    carried: list[Var]


class FunctionBuilder:
    """One function being written."""

    def __init__(self, *parameters: np.dtype, returns: str = "void") -> None:
        self.args = [Var(self, f"%a{i}", dtype) for i, dtype in enumerate(parameters)]
        self.returns = returns
        self.lines = ["start:"]
        self.block = "start"
        #: What the module must hold besides: declarations, and functions that this one calls.
        self.needs: dict[str, None] = {}

    def text(self, name: str) -> str:
        """The finished definition."""
        end = "ret void" if self.returns == "void" else "unreachable"
        head = f"define {self.returns} @{name}({', '.join(map(str, self.args))}) #0 {{"
        return "\n".join([head, *self.lines, end, "}"])

    def emit(self, dtype: np.dtype, lanes: int, instruction: str) -> Var:
        """Add an instruction that has a result."""
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return Var(self, name, dtype, lanes)

    def number(self, value: Any, dtype: np.dtype = I64, lanes: int = 1) -> Var:
        """A constant. A Var is passed through."""
        if isinstance(value, Var):
            return value
        if dtype == np.float16:
            name = str(np.float16(value).view(np.int16))
        elif dtype.kind == "f":
            name = f"0x{struct.pack('>d', dtype.type(value)).hex()}"
        else:
            name = "null" if dtype == POINTER else str(int(value))
        return Var(self, name, dtype).splat(lanes)

    def vector(self, values: Sequence[Any], dtype: np.dtype) -> Var:
        """A constant vector of integers or booleans."""
        scalar = type_name(dtype)
        return Var(self, f"<{', '.join(f'{scalar} {int(v)}' for v in values)}>", dtype, len(values))

    def first_lanes(self, count: Any, lanes: int) -> Var:
        """A mask of the first ``count`` lanes."""
        if isinstance(count, Var):
            return self.vector(range(lanes), I32) < count.astype(I32)
        return self.vector([lane < count for lane in range(lanes)], BOOL)

    def alike(self, a: Any, b: Any) -> tuple[Var, Var]:
        """Two operands with one type. A plain number takes the other's."""
        dtype = a.dtype if isinstance(a, Var) else b.dtype if isinstance(b, Var) else I64
        a, b = self.number(a, dtype), self.number(b, dtype)
        return a.splat(b.lanes), b.splat(a.lanes)

    def call(
        self, callee: Any, args: Sequence[Any], dtype: np.dtype | None = None, lanes: int = 1
    ) -> Any:
        """Call an intrinsic, a C function or one of this module by name, or any by address."""
        values = [self.number(arg) for arg in args]
        result = "void" if dtype is None else type_name(dtype, lanes)
        if isinstance(callee, str):
            if callee.startswith(("llvm.", EXTERNAL)):
                self.needs[f"declare {result} @{callee}({', '.join(v.type for v in values)})"] = (
                    None
                )
            target = f"@{callee}"
        else:
            target = self.pointer(callee).name
        text = f"call {result} {target}({', '.join(map(str, values))})"
        return self.lines.append(text) if dtype is None else self.emit(dtype, lanes, text)

    def include(self, other: FunctionBuilder) -> str:
        """Have ``other`` defined in the same module, and return its name. Equal code is shared."""
        name = f"f{hashlib.sha256(other.text('').encode()).hexdigest()[:32]}"
        self.needs.update({**other.needs, other.text(name): None})
        return name

    def pointer(self, address: Any) -> Var:
        """An address as a pointer."""
        return self.number(address).convert("inttoptr", POINTER)

    def scratch(self, dtype: np.dtype, count: int) -> Var:
        """Memory on the stack."""
        name = f"%s{len(self.lines[0])}"
        self.lines[0] += f"\n{name} = alloca {type_name(dtype)}, i32 {count}, align 64"
        return Var(self, name, POINTER)

    def _label(self, role: str) -> str:
        return f"{role}{len(self.lines)}"

    def _jump(self, branch: str, label: str) -> None:
        self.lines.append(f"{branch}\n{label}:")
        self.block = label

    def give(self, value: Any = None) -> None:
        """Return."""
        result = "void" if value is None else self.number(value)
        self._jump(f"ret {result}", self._label("dead"))

    @contextmanager
    def when(self, condition: Var) -> Iterator[None]:
        """Run the block only if ``condition`` holds."""
        then, after = self._label("then"), self._label("after")
        self._jump(f"br {condition}, label %{then}, label %{after}", then)
        yield
        self._jump(f"br label %{after}", after)

    @contextmanager
    def loop(
        self, start: Any, stop: Any, step: int = 1, carried: Sequence[Var] = ()
    ) -> Iterator[Loop]:
        """``for index in range(start, stop, step)``. It is right for zero passes too."""
        known = not isinstance(start, Var) and not isinstance(stop, Var)
        if known and start < stop <= start + step:
            yield Loop(self.number(start), list(carried))
            return
        first, body, done = self.block, self._label("body"), self._label("done")
        start, stop = self.alike(start, stop)
        self._jump(f"br {start < stop}, label %{body}, label %{done}", body)
        initial, phis_at = [start, *carried], len(self.lines)
        phis = [self.emit(value.dtype, value.lanes, "") for value in initial]
        loop = Loop(phis[0], phis[1:])
        yield loop
        following = [loop.index + step, *loop.carried]
        merges = [
            f"phi {old.type} [{old.name}, %{first}], [{new.name}, %{self.block}]"
            for old, new in zip(initial, following, strict=True)
        ]
        for i, merge in enumerate(merges):
            self.lines[phis_at + i] += merge
        self._jump(f"br {following[0] < stop}, label %{body}, label %{done}", done)
        results = zip(carried, merges[1:], strict=True)
        loop.carried = [self.emit(value.dtype, value.lanes, merge) for value, merge in results]
