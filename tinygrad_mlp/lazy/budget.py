"""When to compile a stretch, and when to stop looking for any. It all goes by counts.

Times are estimates in microseconds, from the number and the sizes of the ops.
"""

from __future__ import annotations

from tinygrad_mlp.lazy.entries import Entry, Tally

_COMPILING, _COMPILING_AN_OP = 40_000.0, 300.0
_FEWEST_RUNS = 10  # even for the largest stretch, as tracing it costs about two runs
_ENOUGH_RUNS = 500  # even for the smallest
_COUNTING_AN_OP, _ADDING_AN_OP = 1.5, 5.0
_MOST_CREDIT, _CREDIT_ON_WAKING, _OPS_ASLEEP = 30_000.0, 10_000.0, 40_000
_RECENT = 32  # a stretch that comes back within this many others is on its way to being compiled
_SPARE_PROGRAMS = 16


class Budget:
    """Keeps what replay costs small beside what it saves.

    A stretch is compiled once NumPy has spent about a quarter of the compiler's time on it. With
    ``patience``, it is compiled after that many runs instead, for as long as that pays.
    """

    def __init__(self, patience: int | None) -> None:
        self.patience = patience
        #: How many ops to let pass at the start, so that a program that ends at once pays nothing.
        self.first_sleep = _OPS_ASLEEP // 20 if patience is None else 0
        self._credit, self._counted = _MOST_CREDIT, 0
        #: How many more programs may be made early, until some of those have been of use.
        self._spare = _SPARE_PROGRAMS

    @property
    def at_first_sight(self) -> bool:
        """Whether even a new stretch is to run natively."""
        return self.patience == 0 and self._spare > 0

    def is_due(self, end: Entry, tally: Tally) -> bool:
        """Whether to compile the stretch that has just ended."""
        if self.patience is not None and tally.runs > self.patience and self._spare > 0:
            self._spare -= 1
            return True
        spent = (tally.runs - _FEWEST_RUNS) * end.cost
        return spent > _COMPILING + end.length * _COMPILING_AN_OP or tally.runs > _ENOUGH_RUNS

    def note_new(self, ops: int) -> None:
        """These many ops had not been seen before."""
        self._credit -= ops * _ADDING_AN_OP

    def note_native(self, end: Entry, tally: Tally) -> None:
        """A stretch has run natively."""
        if self._credit < _MOST_CREDIT:
            self._credit += end.cost / 2
        if tally.runs == 4:
            self._spare = min(self._spare + 1, _SPARE_PROGRAMS)

    def note_counted(self, end: Entry, tally: Tally) -> int:
        """A stretch has run on NumPy. Return how many ops to let pass unseen, as little recurs."""
        self._counted += 1
        if self._counted - tally.latest > _RECENT or tally.runs == 1 or tally.refusal:
            self._credit -= end.length * _COUNTING_AN_OP
        self._credit = min(self._credit + end.cost / 20, _MOST_CREDIT)
        tally.latest = self._counted
        if self._credit >= 0:
            return 0
        self._credit = _CREDIT_ON_WAKING
        return _OPS_ASLEEP
