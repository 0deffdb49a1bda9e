"""The picture of a compiled function: which ops were fused into which kernel."""

from __future__ import annotations

import re
import textwrap
from collections import Counter
from typing import Any

from tinygrad_mlp.viz import style
from tinygrad_mlp.viz.formatting import counted
from tinygrad_mlp.viz.picture import Picture
from tinygrad_mlp.viz.style import MUTED, NODES, text

_WIDTH = 34  # characters


def draw_kernels(compiled: Any, *, max_nodes: int = 60) -> Picture:
    """The first ``max_nodes`` kernels of a compiled function, and the results that pass between."""
    report = compiled.report()
    if report.fallback is not None:
        reason = f"Not compiled. It runs as plain Python: {report.fallback}"
        dot = style.canvas("TB", [])
        dot.node("reason", style.lines(map(text, textwrap.wrap(reason, 60))), **NODES["gap"])
        return Picture(dot.source, reason)

    kernels = report.kernels
    native = [kernel for kernel in kernels if kernel.kind == "native"]
    caption = [
        f"{counted(sum(len(kernel.ops) for kernel in native), 'op')} fused into "
        f"{counted(len(native), 'native kernel')}; "
        f"{counted(len(kernels) - len(native), 'NumPy call')}"
    ]
    if report.impurity is not None:
        caption.append("Replayed: its Python runs on every call.")
    if len(kernels) > max_nodes:
        caption.append(f"Left out the last {len(kernels) - max_nodes:,}; max_nodes= shows more.")
    dot = style.canvas("TB", [text(line) for line in caption])
    listing = []
    for i, kernel in enumerate(kernels[:max_nodes]):
        is_native = kernel.kind == "native"
        shape = "×".join(map(str, kernel.shape)) or "scalar"
        title = f"{i} · {'native' if is_native else 'NumPy'} · {shape}"
        ops = ", ".join(op if n == 1 else f"{op}×{n}" for op, n in Counter(kernel.ops).items())
        reason = re.sub(r"\([^()]*[/\\]", "(", kernel.reason or "")  # a file's name, not its path
        rows = [text(title, MUTED, 10)]
        rows += [text(line, bold=True) for line in textwrap.wrap(ops, _WIDTH)]
        rows += [text(line, MUTED, 10) for line in textwrap.wrap(reason, _WIDTH)]
        dot.node(f"k{i}", style.lines(rows), **NODES["native" if is_native else "op"])
        for earlier in kernel.needs:
            dot.edge(f"k{earlier}", f"k{i}")
        listing.append(f"{title}: {ops}" + (f" [{reason}]" if reason else ""))
    return Picture(dot.source, "\n".join([*listing, *caption]))
