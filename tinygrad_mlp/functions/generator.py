"""Random state. It is one counter, so it is easy to save, to restore and to compile."""

from __future__ import annotations

import math
import operator
import os
from typing import Any

import numpy as np

from tinygrad_mlp.core.errors import check_device
from tinygrad_mlp.core.record import apply
from tinygrad_mlp.core.tensor import Tensor, as_tensor, wrap
from tinygrad_mlp.ops import random
from tinygrad_mlp.support.locks import process_lock

_turn = process_lock()  # two threads must not take the same stretch of the stream


class Generator:
    """A stream of random numbers."""

    def __init__(self, device: Any = None) -> None:
        check_device(device)
        self.counter = wrap(np.zeros((), np.int64))
        self.seed()

    def manual_seed(self, seed: int) -> Generator:
        """Start the stream that belongs to ``seed``."""
        self._seed = operator.index(seed)
        # Neighbouring seeds must start far apart.
        scrambled = (self._seed * 0xD1342543DE82EF95 + 0x2545F4914F6CDD1D) % 2**64
        return self.set_state(np.uint64(scrambled).view(np.int64))

    def seed(self) -> int:
        """Start a stream that the operating system chooses, and return its seed."""
        self.manual_seed(int.from_bytes(os.urandom(8)))
        return self._seed

    def initial_seed(self) -> int:
        """The seed of the stream."""
        return self._seed

    def get_state(self) -> Tensor:
        """The position in the stream, for ``set_state``."""
        return self.counter.clone()

    def set_state(self, state: Any) -> Generator:
        """Go back to a position that ``get_state`` gave."""
        self.counter[...] = as_tensor(state, np.int64)
        return self

    def uniform(self, shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
        """The next draws from [0, 1). Every other distribution is made from these."""
        with _turn:
            draws = apply(random.uniform, self.counter, shape=shape, dtype=dtype)
            self.counter += math.prod(shape)
        return draws


default_generator = Generator()


def manual_seed(seed: int) -> Generator:
    """Seed the default generator: initial weights, dropout, shuffling and all other draws."""
    return default_generator.manual_seed(seed)


def seed() -> int:
    """Seed the default generator from the operating system, and return the seed."""
    return default_generator.seed()


def initial_seed() -> int:
    """The seed of the default generator."""
    return default_generator.initial_seed()


def get_rng_state() -> Tensor:
    """The position of the default generator, for ``set_rng_state``."""
    return default_generator.get_state()


def set_rng_state(new_state: Any) -> None:
    """Take the default generator back to a position that ``get_rng_state`` gave."""
    default_generator.set_state(new_state)
