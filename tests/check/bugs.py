"""The programs of programs.py, each with one line spoilt as its comment says."""

import inspect
import linecache
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import tinygrad_mlp as tg
from tests.check import programs


class Bug(NamedTuple):
    program: str
    line: int
    #: The line as it is with the bug.
    text: str
    #: Makes the spoilt program.
    load: Callable

    def __str__(self):
        return f"{self.program}: {self.text.strip()}"


def as_cell(source, name):
    """Run source that is in no file, as a notebook does, and give its variables."""
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    variables = {"__name__": "__main__"}
    exec(compile(source, name, "exec"), variables)
    return variables


def bugs_of(program):
    lines, start = inspect.getsourcelines(program)
    for number, line in enumerate(lines, start):
        code, _, comment = line.partition("  # bug: ")
        for change in filter(None, comment.partition("  # noqa")[0].strip().split(" ;; ")):
            old, new = map(str.strip, change.split("=>"))
            assert old in code, (number, old)
            text = new.join(code.rsplit(old, 1))

            def load(number=number, text=text):
                source = inspect.getsource(programs).splitlines()
                source[number - 1] = text
                return as_cell("\n".join(source), f"<cell {number} {text}>")[program.__name__]

            yield Bug(program.__name__, number, text, load)


def check(program, seed=0):
    fn, inputs, options = program(np.random.default_rng(seed))
    return tg.gradcheck(fn, inputs, raise_exception=False, **options)


BUGS = [bug for program in programs.PROGRAMS for bug in bugs_of(program)]
