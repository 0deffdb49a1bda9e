"""Random programs that try the compiler on every size, stride and special value."""

import ctypes
import mmap
import os
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

import tinygrad_mlp as tg

MOVES = [
    "{a}.mT",
    "{a}[None]",
    "{a}[..., ::-1]",
    "{a}[1:]",
    "{a}[..., 1::2]",
    "{a}[-1]",
    "{a}[..., :1]",
    "{a}.reshape(-1)",
    "{a}.reshape({a}.shape[::-1])",
    "{a}.movedim(0, -1)",
    "{a}.expand(2, *{a}.shape)",
    "{a}[rows % len({a})]",
    "{a}[..., rows % {a}.shape[-1] - 1]",
    "{a}[rows % len({a}), ..., (3 * rows) % {a}.shape[-1]]",
    "tg.cat([{a}, {b}], -1)",
    "tg.stack([{a}, {b}])",
    "{a}.clone(); {new}[..., ::2] = 1.5",
    "{a}.clone(); {new}[rows % len({a})] = {b}",
]
# Both ways give the very same bits, so any input is fair.
EXACT = [
    *MOVES,
    "{a} + {b}",
    "{a} - {b}",
    "{a} * {b}",
    "{a} / {b}",
    "-{a}",
    "{a} ** 2",
    "{a}.abs().sqrt()",
    "{a}.sign() + {b}.floor() + {a}.round()",
    "{a}.relu()",
    "tg.maximum({a}, {b})",
    "tg.minimum({a}, {b})",
    "tg.where({a} > {b}, {a}, 2.0)",
    "(({a} <= 0) ^ ({b} != 1) | ({a} >= {b})).to({a}.dtype)",
    "{a}.amax(-1)",
    "{a}.amin(0, keepdim=True)",
    "{a}.amax()",
    "{a}.argmax(-1).to({a}.dtype)",
    "{a}.argmin(0).to({a}.dtype)",
    "({a} > 0).sum(0).to({a}.dtype)",
    "({a} > 0).any(-1) * {b}",
    "{a}.double().float().to({a}.dtype)",
    "{a}.cumsum(0)",
]
# These round differently, so their inputs are tame.
ROUNDED = [
    *MOVES,
    "{a} + {b}",
    "{a} * {b}",
    "{a} / (1 + {b} * {b})",
    "{a}.tanh()",
    "{a}.sigmoid()",
    "{a}.erf()",
    "({a} * {a} + 1).log()",
    "(-{a} * {a}).expm1()",
    "{a}.softmax(-1)",
    "{a}.log_softmax(0) / 4",
    "{a}.logsumexp(-1) / 4",
    "{a}.mean(0)",
    "{a}.mean(-1, keepdim=True)",
    "{a}.mean((0, -1))",
    "{a}.var(-1, correction=0)",
    *3
    * ["{a} @ {b} / 8", "{a} @ {b}.mT / 8", "{a}.mT @ {b} / 8", "({a} @ {b}.mT / 8 + {c}).tanh()"],
]
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, 1.0, 1e-40, 1e30]


@dataclass
class Program:
    inputs: list
    rows: np.ndarray
    lines: list
    returned: list
    #: If it is small, even these arrays are cut into blocks.
    block_bytes: int = 2**16

    def __repr__(self):
        inputs = ", ".join(f"v{i}: {x.dtype}{x.shape}" for i, x in enumerate(self.inputs))
        return "\n".join([f"{inputs}, rows: {self.rows.shape}", *self.lines, str(self.returned)])

    def function(self):
        names = ", ".join(f"v{i}" for i in range(len(self.inputs)))
        result = f"return [{', '.join(f'v{i}' for i in self.returned)}]"
        namespace = {"tg": tg}
        exec("\n    ".join([f"def program(rows, {names}):", *self.lines, result]), namespace)
        return namespace["program"]

    def arguments(self):
        return [tg.tensor(x) for x in (self.rows, *self.inputs)]


@st.composite
def programs(draw, templates, special=False):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    dtype = rng.choice([np.float32, np.float64])
    sizes = [draw(st.integers(0, 70)), *rng.integers(1, 71, 2).tolist(), int(rng.integers(1, 5))]
    inputs = []
    for _ in range(3):
        shape = rng.choice(sizes, rng.choice(4, p=[0.05, 0.15, 0.6, 0.2]))
        x = np.asarray(rng.uniform(-1, 1, shape), dtype)
        if special:
            x = np.where(rng.random(x.shape) < 0.05, rng.choice(SPECIAL, x.shape), x).astype(dtype)
        inputs.append(np.asfortranarray(x) if x.ndim > 1 and rng.random() < 0.2 else x)
    program = Program(inputs, rng.integers(0, 100, rng.choice(sizes)), [], [])
    values = dict(zip(("rows", "v0", "v1", "v2"), program.arguments(), strict=True), tg=tg)
    for new in range(3, 3 + draw(st.integers(1, 8))):
        for _ in range(200):
            operands = {name: f"v{max(rng.integers(0, new, 2))}" for name in "abc"}
            line = f"v{new} = " + str(rng.choice(templates)).format(new=f"v{new}", **operands)
            try:
                exec(line, values)
            except (ValueError, IndexError, TypeError, RuntimeError):
                continue
            if values[f"v{new}"].numel() < 50_000:
                program.lines.append(line)
                break
        else:
            break
    last = 2 + len(program.lines)
    program.returned = sorted({last, *rng.integers(0, last + 1, 2).tolist()})
    program.block_bytes = int(rng.choice([4, 64, 2**16]))
    return program


def fenced(array):
    """A tensor that ends where a forbidden page starts, so that reading past it crashes."""
    if os.name != "posix" or not array.flags.c_contiguous:
        return tg.tensor(array)
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    fence = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return tg.from_numpy(copy)
