"""``tg.compile``: trace a function, simplify and fuse its ops, plan memory, emit native code."""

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
