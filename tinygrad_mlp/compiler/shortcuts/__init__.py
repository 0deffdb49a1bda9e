"""Native routines that do replay's own bookkeeping, along the stretches that have a program.

Each does again what Python has just done, once it has checked that everything is as it was. It
gives None, and changes nothing, if anything differs. That is then left to Python.
"""

from tinygrad_mlp.compiler.shortcuts.calls import for_call
from tinygrad_mlp.compiler.shortcuts.ops import for_op, for_update
from tinygrad_mlp.compiler.shortcuts.passes import for_pass

__all__ = ["for_call", "for_op", "for_pass", "for_update"]
