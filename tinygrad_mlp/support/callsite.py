"""Finding the user's line: the nearest caller outside this package."""

from __future__ import annotations

import contextlib
import linecache
import os
import sys
import warnings
from types import CodeType, FrameType
from typing import NamedTuple

from numpy.lib import mixins

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
"""The folder that this package is in."""

Position = tuple[CodeType, int]
"""An instruction of some code. It is cheaper to note than a line."""


class Site(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int
    function: str

    @classmethod
    def at(cls, code: CodeType, offset: int) -> Site:
        """The line that holds the instruction at ``offset``."""
        lines = (line for start, stop, line in code.co_lines() if start <= offset < stop)
        return cls(code.co_filename, next(lines, None) or code.co_firstlineno, code.co_name)

    @property
    def text(self) -> str:
        """The source of the line, if it can be found."""
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class _OurFiles(dict[str, bool]):
    def __missing__(self, file: str) -> bool:
        ours = self[file] = file.startswith(PACKAGE)
        return ours


is_ours = _OurFiles()
"""Whether a source file belongs to this package, by file name."""


class _PassedOver(dict[str, bool]):
    def __missing__(self, file: str) -> bool:
        passed = self[file] = is_ours[file] or file in (contextlib.__file__, mixins.__file__)
        return passed


_passed_over = _PassedOver()


def user_position() -> Position:
    """Where the user's code is now. ``Site.at`` makes a line of it."""
    try:  # the caller is ours, and each frame that is looked at costs time
        frame = sys._getframe(2)
    except ValueError:  # nothing in Python has called it
        frame = sys._getframe(1)
    while _passed_over[(code := frame.f_code).co_filename] and (caller := frame.f_back):
        frame = caller
    return code, frame.f_lasti


def user_frame() -> tuple[FrameType, int]:
    """The frame of the user's code, and how many calls above the caller's it is."""
    frame, depth = sys._getframe(1), 0
    while _passed_over[frame.f_code.co_filename] and frame.f_back:
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def user_stack() -> tuple[Position, ...]:
    """Where each of the user's calls in progress is, from the innermost."""
    frame: FrameType | None = user_frame()[0]
    found: list[Position] = []
    while frame is not None:
        if not (found and _passed_over[frame.f_code.co_filename]):
            found.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return tuple(found)


def user_site() -> Site:
    """The line of the user's code that is running."""
    return Site.at(*user_position())


def warn(message: str | Warning) -> None:
    """Warn at the user's line."""
    warnings.warn(message, stacklevel=1 + user_frame()[1])
