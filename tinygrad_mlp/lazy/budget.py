"""When to compile a stretch, and when to stop looking for any. It all goes by counts.

Times are estimates in microseconds, from the number and the sizes of the ops.
"""

from __future__ import annotations

from tinygrad_mlp.lazy.entries import Entry, Tally

_COMPILING, _COMPILING_AN_OP = 120_000.0, 80.0
_TRACING = 10  # runs that compiling is worth, even for the largest stretch
_ENOUGH_RUNS = 500  # even for the smallest
_FEWEST_SIGHTINGS = 4
_COUNTING_AN_OP, _ADDING_AN_OP = 3.0, 10.0
_SHARE = 0.1  # of NumPy's time, that counting may take
_MOST_CREDIT, _CREDIT_ON_WAKING = 30_000.0, 3_000.0
_SPARE_PROGRAMS = 16


class Budget:
    """Keeps what replay costs small beside what it saves.

    Counting slows an op down, so replay watches a sample of the stretches, and sleeps in between.
    One is compiled once NumPy is likely to have spent half of the compiler's time on it. With
    ``patience``, it is compiled after that many runs instead, for as long as that pays.
    """

    def __init__(self, patience: int | None) -> None:
        self.patience = patience
        self._credit = _MOST_CREDIT
        #: The time of the stretches that have been watched, and that of the sleeps.
        self._watched = self._slept = 0.0
        #: How many stretches to watch before each sleep, at least, and how many have been.
        self._sample, self._counted = 3 if patience is None else 8, 0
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
        if tally.runs == 1:
            tally.since = self._watched, self._slept
        if tally.runs < _FEWEST_SIGHTINGS:
            return False
        watched, slept = self._watched - tally.since[0], self._slept - tally.since[1]
        runs = (tally.runs - 1) * (1 + slept / max(watched, 1))
        compiling = _COMPILING + end.length * _COMPILING_AN_OP
        return (runs - _TRACING) * end.cost > compiling / 2 or runs > _ENOUGH_RUNS

    def note_new(self, ops: int) -> None:
        """These many ops had not been seen before."""
        self._credit -= ops * _ADDING_AN_OP

    def note_native(self, end: Entry, tally: Tally) -> None:
        """A stretch has run natively."""
        self._watched += end.cost
        if self._credit < _MOST_CREDIT:
            self._credit += end.cost / 2
        if tally.runs == 4:
            self._spare = min(self._spare + 1, _SPARE_PROGRAMS)

    def note_counted(self, end: Entry) -> float:
        """A stretch has run on NumPy. Return for how long to let ops pass unseen."""
        self._watched += end.cost
        self._counted += 1
        self._credit += end.cost * _SHARE - end.length * _COUNTING_AN_OP
        self._credit = min(self._credit, _MOST_CREDIT)
        if self._credit >= 0 or self._counted < self._sample:
            return 0
        sleep = (_CREDIT_ON_WAKING - self._credit) / _SHARE
        self._slept += sleep
        self._credit, self._counted = _CREDIT_ON_WAKING, 0
        return sleep
