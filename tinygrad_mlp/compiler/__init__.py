"""``tg.compile``: trace a function, simplify and fuse its ops, plan memory, emit native code."""

from typing import Any

from tinygrad_mlp.compiler.function import Compiled, compile
from tinygrad_mlp.compiler.report import Kernel, Report
from tinygrad_mlp.compiler.runtime.dispatch import CompileError, CompileWarning, set_num_threads
from tinygrad_mlp.support.publishing import publish as _publish
from tinygrad_mlp.support.threads import get_num_threads

__all__ = [
    "CompileError",
    "CompileWarning",
    "Compiled",
    "Kernel",
    "Report",
    "compile",
    "get_num_threads",
    "set_num_threads",
]
_publish(__name__)


def disable(fn: Any = None, recursive: bool = True, *, reason: str | None = None) -> Any:
    """PyTorch's decorator, which gives ``fn`` itself: whatever cannot be compiled is replayed."""
    return disable if fn is None else fn


def is_compiling() -> bool:
    """False, as code need not act otherwise when it is traced."""
    return False
