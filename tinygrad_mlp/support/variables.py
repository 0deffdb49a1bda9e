"""The variables that a user's code assigns its results to."""

from __future__ import annotations

import dis
from types import CodeType
from typing import Any

_STORES = ("STORE_FAST", "STORE_DEREF", "STORE_NAME", "STORE_GLOBAL")


def stored_names(code: CodeType) -> dict[int, str]:
    """The variable that an instruction's result goes straight into, by the instruction's offset."""
    found: dict[int, Any] = {}
    instructions = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
    for i, store in enumerate(instructions):
        if store.opname.startswith(_STORES) and i > 1:
            start = instructions[i - 2 if instructions[i - 2].opname == "PRECALL" else i - 1]
            name = store.argval[0] if isinstance(store.argval, tuple) else store.argval
            if start.opname != "FOR_ITER":
                found.update(dict.fromkeys(range(start.offset, store.offset), name))
    return found
