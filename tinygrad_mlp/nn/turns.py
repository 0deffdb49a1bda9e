"""``functional_call`` swaps a module's tensors in place, so other threads must take turns."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator

from tinygrad_mlp.support.locks import process_lock

_RETRY = 1e-4  # seconds


class _Turns(threading.Condition):
    """Any number of threads may call a module, or one may hold it."""

    def __init__(self) -> None:
        super().__init__(process_lock())
        #: The thread that holds a module, by the module's id.
        self.holders: dict[int, int] = {}
        #: The thread and module of each call in progress, which adds and removes itself.
        self.calls: list[tuple[int, int]] = []
        self._waiting: set[int] = set()

    def __traced_as__(self) -> None:
        """A compiled call swaps nothing, so it has nothing here to guard."""

    def wait_for_holders(self, modules: Iterable[int] = ()) -> None:
        """Stand still while another thread holds one of these modules, or one being called here."""
        thread = threading.get_ident()
        needed = {*modules, *[module for t, module in [*self.calls] if t == thread]}
        with self:
            self._waiting.add(thread)
            try:
                self.wait_for(lambda: all(self.holders.get(m, thread) == thread for m in needed))
            finally:
                self._waiting.remove(thread)

    @contextlib.contextmanager
    def holding(self, modules: set[int]) -> Iterator[None]:
        """Wait until no other thread uses any of these modules, and hold them for the block."""
        thread, taken = threading.get_ident(), set()
        try:
            with self:
                self.wait_for_holders(modules)
                taken = modules - self.holders.keys()
                self.holders |= dict.fromkeys(taken, thread)
                while {t for t, m in [*self.calls] if m in modules} - self._waiting - {thread}:
                    self.wait(_RETRY)  # a call that ends tells nobody, which keeps calls cheap
            yield
        finally:
            with self:
                self.holders = {m: t for m, t in self.holders.items() if m not in taken}
                self.notify_all()

    def after_fork(self) -> None:
        """Forget the threads that the child does not have."""
        self.calls[:] = [call for call in self.calls if call[0] == threading.get_ident()]
        self.holders = {m: t for m, t in self.holders.items() if t == threading.get_ident()}


turns = _Turns()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=turns.after_fork)
