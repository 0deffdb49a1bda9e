"""What a compiled function does, for people."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from tinygrad_mlp.compiler.ir.lower import NumpyCall
from tinygrad_mlp.compiler.runtime.dispatch import Replayed
from tinygrad_mlp.compiler.runtime.program import Program
from tinygrad_mlp.compiler.schedule.plan import Buffer, Task
from tinygrad_mlp.lazy.entries import Call, Entry


@dataclass(frozen=True)
class Kernel:
    """One step of a compiled program."""

    #: "native" or "numpy".
    kind: str
    #: The ops that were fused into it.
    ops: list[str]
    shape: tuple[int, ...]
    #: Why it is a NumPy call.
    reason: str | None
    #: The earlier kernels whose results it reads.
    needs: list[int]
    threads: int = 1


@dataclass(frozen=True, repr=False)
class Report:
    """How the latest call of a compiled function ran."""

    kernels: list[Kernel]
    #: Why it ran as plain Python, if it did.
    fallback: str | None = None
    #: Why it was replayed, and so what to change to make it pure.
    impurity: str | None = None
    #: The lines at which a replayed call waited for a value.
    pauses: list[str] = field(default_factory=list)

    @property
    def way(self) -> Literal["pure", "replayed", "eager"]:
        """Which of the three ways to run it took."""
        return "eager" if self.fallback else "replayed" if self.impurity else "pure"

    @classmethod
    def of(cls, latest: Program | Replayed | str) -> Report:
        """Describe a program, a replayed call, or the reason for neither."""
        if isinstance(latest, str):
            return cls([], latest)
        if isinstance(latest, Program):
            return cls(_kernels(latest.executable.tasks, 0))
        kernels: list[Kernel] = []
        pauses = []
        for end, native in latest.stretches.items():
            if (tally := end.tally) and tally.site:
                pauses.append(f"{tally.site}: {tally.site.text}".removesuffix(": "))
            if native and tally:
                kernels += _kernels(tally.program.executable.tasks, len(kernels))
            else:
                kernels.append(_on_numpy(end))
        return cls(kernels, None, latest.reason, pauses)

    def __repr__(self) -> str:
        if self.fallback:
            return f"Runs as plain Python: {self.fallback}"
        calls = sum(kernel.kind == "numpy" for kernel in self.kernels)
        lines = [
            f"{self.way.title()}: {len(self.kernels) - calls} native kernels, {calls} NumPy calls"
        ]
        lines += [f"It would be pure, but {self.impurity}"] if self.impurity else []
        lines += [f"It pauses for a value at {pause}" for pause in self.pauses]
        for index, kernel in enumerate(self.kernels):
            ops = ", ".join(op if n == 1 else f"{op} ×{n}" for op, n in Counter(kernel.ops).items())
            shape = "×".join(map(str, kernel.shape)) or "scalar"
            note = kernel.reason or (f"{kernel.threads} threads" if kernel.threads > 1 else "")
            lines.append(
                f"{index:>4}  {kernel.kind:<6}  {shape:<12}  {ops}" + f"  [{note}]" * bool(note)
            )
        return "\n".join(lines)


def _kernels(tasks: list[Task], first: int) -> list[Kernel]:
    """A program's tasks, numbered from ``first`` on."""
    writers: dict[Buffer, int] = {}
    kernels = []
    for index, task in enumerate(tasks, first):
        needs = sorted({writers[a.buffer] for a in task.arrays if a.buffer in writers})
        writers.update({task.arrays[position].buffer: index for position in task.writes})
        ops = [op for op in task.ops if op != "copy"] or ["copy"]
        if isinstance(task.work, NumpyCall):
            reason = f"{task.work.reason} ({task.work.step.site})"
            kernels.append(Kernel("numpy", ops, task.shape, reason, needs))
        else:
            parts = task.work.parts if task.work else 1
            kernels.append(Kernel("native", ops, task.shape, None, needs, parts))
    return kernels


def _on_numpy(end: Entry) -> Kernel:
    """A whole stretch that has no program."""
    ops = [
        f.op.name if isinstance(f := entry.function, Call) else "backward" if f else "update"
        for entry in end.path()
    ]
    reason = (end.tally and end.tally.refusal) or "it has not recurred often enough"
    return Kernel("numpy", ops, (), reason, [])
